"""A checkpoint's tensors by the names that a job has for them, though an import had others."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.tags import KEY_ATTRIBUTE, MODEL, PART, ROOT, ROUTE
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._state.names import Rename, SavedNames

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


class SavedTensor(NamedTuple):
    """What was one tensor in the job that saved it."""

    name: str
    parts: dict[str, TensorInfo]  # by what follows `name`, which for most is only ""

    @property
    def info(self) -> TensorInfo:
        return next(iter(self.parts.values()))


def part_suffix(info: TensorInfo) -> str:
    suffix = info.attributes.get(PART)
    return suffix if isinstance(suffix, str) and info.name.endswith(suffix) else ""


def whole_name(info: TensorInfo) -> str:
    return info.name.removesuffix(part_suffix(info)) if PART in info.attributes else info.name


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def keys_of(info: TensorInfo) -> set[object]:
    """The keys of a state that it may belong to."""
    if KEY_ATTRIBUTE in info.attributes:
        return {str(info.attributes[KEY_ATTRIBUTE])}
    if info.role == "other":
        return {info.name.split(".")[0]}
    if (root := info.attributes.get(ROOT)) is None:
        return {MODEL}
    return {MODEL, str(root).split(".")[0]} if root else {info.name.split(".")[0]}


class JobNames(SavedNames):
    """Attributes:
    roots: the keys that an imported model's entries may have lain under.
    """

    def __init__(self, catalog: Catalog, rename: Rename | None = None) -> None:
        super().__init__(catalog, rename)
        self.roots = {MODEL: None}
        self._parted: dict[str, SavedTensor] = {}
        self._saved_as: dict[str, str] = {}
        spelled_apart = []
        for info in catalog.tensors.values():
            names = info.name, *info.aliases
            if suffix := info.attributes and part_suffix(info):
                names = tuple(name.removesuffix(suffix) for name in names)
                for name in names:
                    self._parted.setdefault(name, SavedTensor(names[0], {})).parts[suffix] = info
            root = info.attributes.get(ROOT)
            if root is not None or "_orig_mod." in info.name or "_wrapped_module." in info.name:
                spelled_apart += [(name, root) for name in names]
        for name, root in spelled_apart:
            self._respell(name, without_wrappers(name))
            if root is not None:
                whole = f"{root}.{name}" if root else name
                self.roots[str(root or MODEL)] = None
                self._respell(name, whole.removeprefix(f"{MODEL}."))
                self._respell(name, without_wrappers(whole).removeprefix(f"{MODEL}."))

    @property
    def is_by_function(self) -> bool:
        """If so, the job's name for a saved tensor cannot be known."""
        return callable(self._rename)

    def renamed(self, name: str) -> str:
        name = super().renamed(name)
        return self._saved_as.get(name, name)

    def asked_for(self, name: str) -> str:
        """What rename= alone makes of it."""
        return super().renamed(name)

    def owners(self, names: Iterable[str]) -> list[str]:
        """DCP names an optimizer's parameters without wrappers, even where the model has them."""
        owners = super().owners(names)
        return [*owners, *map(without_wrappers, owners)] if self._saved_as else owners

    def drop_prefix(self, raw: str, clean: str) -> None:
        """The job has a wrapper whose prefix an imported checkpoint may have kept."""
        if found := list(self._starting_with(raw)):
            for tail, saved_name, _ in found:
                self._respell(saved_name, clean + tail)
            del self._by_job_name

    def tensor(self, name: str) -> SavedTensor | None:
        """By a name in the job."""
        name = self.renamed(name)
        return self.stored(name) or self.stored(self._in_pickled_objects.get(name, ""))

    def stored(self, saved_name: str) -> SavedTensor | None:
        if (info := self.catalog.find(saved_name)) is not None:
            return SavedTensor(info.name, {"": info})
        return self._parted.get(saved_name)

    def under(self, name: str) -> Iterator[tuple[str, SavedTensor]]:
        """The tensors below a name in the job, each with the rest of its name."""
        prefix = "" if name == MODEL else f"{super().renamed(name)}."
        for tail, saved_name, _ in sorted(self._starting_with(prefix), key=itemgetter(2)):
            saved = self.stored(saved_name)
            assert saved is not None
            if prefix or (saved.info.role in WEIGHT_ROLES and MODEL in keys_of(saved.info)):
                yield tail, saved

    def _respell(self, saved_name: str, job_name: str) -> None:
        if self.stored(job_name) is None:
            self._saved_as.setdefault(job_name, saved_name)

    def _starting_with(self, prefix: str) -> Iterator[tuple[str, str, int]]:
        pairs = self._by_job_name
        for at in range(bisect_left(pairs, (prefix,)), len(pairs)):
            if not pairs[at][0].startswith(prefix):
                return
            yield pairs[at][0].removeprefix(prefix), *pairs[at][1:]

    @cached_property
    def _in_pickled_objects(self) -> dict[str, str]:
        """An import has an object's attributes below the key `state`."""
        imported = (i for i in self.catalog.tensors.values() if KEY_ATTRIBUTE not in i.attributes)
        return {i.name.replace(".state.", "."): i.name for i in imported if ROUTE in i.attributes}

    @cached_property
    def _by_job_name(self) -> list[tuple[str, str, int]]:
        """With each saved name and its place in the checkpoint, since a job may zip a dict."""
        whole = (info for info in self.catalog.tensors.values() if not part_suffix(info))
        names = [name for i in whole if i.parameter is None for name in (i.name, *i.aliases)]
        names += [name for name, saved in self._parted.items() if saved.info.parameter is None]
        in_the_job = {saved: job for job, saved in self._saved_as.items()}
        return sorted((in_the_job.get(name, name), name, at) for at, name in enumerate(names))
