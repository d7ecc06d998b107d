"""Which saved tensor a name in the job stands for, through renames and ties."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Callable, Iterable, Mapping

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, TensorInfo, as_names
from anyshard._errors import Code, Error, list_some, log
from anyshard._state.shards import Shard

Rename = Mapping[str, str] | Callable[[str], str]


_MOST_NAMES_TO_SUGGEST_FROM = 5000


class SavedNames:
    """A catalog, as a job that may have other names sees it."""

    def __init__(self, catalog: Catalog, rename: Rename | None = None) -> None:
        self.catalog = catalog
        self._rename = rename or {}
        self._asked: set[str] = set()

    def renamed(self, name: str) -> str:
        if callable(self._rename):
            return self._rename(name)
        if not self._rename:
            return name
        self._asked.add(name)
        return self._rename.get(name, name)

    def rename_keys(self) -> dict[str, bool]:
        """Whether each key of a dict of renames has matched. A pattern that would is refused."""
        keys = [] if callable(self._rename) else self._rename
        matched = {str(key): key in self._asked for key in keys}
        for key in matched:
            if "*" in key and not matched[key] and fnmatch.filter(self._asked, key):
                raise Error(
                    Code.INVALID_ARGUMENT,
                    f"rename= has the pattern {key!r}, but a load takes whole names; pass a"
                    " function from a name in the job to the saved name",
                )
        return matched

    def find(self, name: str) -> TensorInfo | None:
        return self.catalog.find(self.renamed(name))

    def owners(self, names: Iterable[str]) -> list[str]:  # READ-7
        """Every name under which the state of a parameter with these names may have been saved."""
        own = [self.renamed(name) for name in names]
        return own + [tied for name in own for tied in self.catalog.names_of(name)]

    def find_state(
        self, optimizer: str | None, names: Iterable[str], slot: str | None
    ) -> TensorInfo | None:
        """A slot of the parameter with these names. With no optimizer and slot, its gradient."""
        found = (self.catalog.find_state(optimizer, owner, slot) for owner in self.owners(names))
        return next(filter(None, found), None)

    def source_of(self, name: str, shard: Shard) -> TensorInfo | None:
        """By its name or its aliases, unless that gives other state than the Shard says it is."""
        for each in (name, *as_names(shard.aliases, "an alias")) if shard.aliases else (name,):
            if (by_name := self.catalog.find(renamed := self.renamed(each))) is not None:
                if shard.parameter is None or by_name.parameter is None or renamed != each:
                    return by_name
                break
        if shard.parameter is None:
            return None
        optimizer = shard.optimizer or (DEFAULT_OPTIMIZER if shard.slot else None)
        return self.find_state(optimizer, [shard.parameter], shard.slot)


def report_idle_renames(keys: Iterable[str]) -> None:
    if listed := list_some(map(repr, keys)):
        log.warning(
            "rename= has no effect for %s: its keys are whole names in the state that is loaded,"
            " and its values are the saved names",
            listed,
        )


def check_tied_state(catalog: Catalog, tensors: Iterable[TensorInfo]) -> None:
    """Refuse state that is there twice, under two names of one parameter. Either could be meant."""
    seen: dict[object, TensorInfo] = {}
    for info in tensors:
        if info.parameter is not None:
            key = info.optimizer, catalog.names_of(info.parameter)[0], info.slot
            if (twin := seen.setdefault(key, info)) is not info:
                cause = f"{twin.name!r} is the same state, under a name that is tied to its own"
                raise Error(Code.INVALID_ARGUMENT, cause, tensor=info.name)


class UnknownTensor(Error, KeyError):
    """Also a KeyError, so that `in` and `get` work on a checkpoint's tensors."""


def require_tensor(catalog: Catalog, name: str, file: str | None = None) -> TensorInfo:
    if (info := catalog.find(name)) is not None:
        return info
    names = list(catalog.tensors)[:_MOST_NAMES_TO_SUGGEST_FROM]
    close = difflib.get_close_matches(name, names, n=1) if isinstance(name, str) else []
    cause = "not in this checkpoint" + (f"; did you mean {close[0]!r}?" if close else "")
    raise UnknownTensor(Code.UNKNOWN_TENSOR, cause, tensor=name, file=file)
