"""Select, rename and cast the tensors of any Source, by pattern."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from anyshard import _dtypes
from anyshard._documents.catalog import (
    Catalog,
    Optimizer,
    ParameterGroup,
    TensorInfo,
    check_catalog,
    slot_name,
    usual_name,
)
from anyshard._documents.conventions import QUANTIZED
from anyshard._documents.schemes import check_component
from anyshard._errors import Code, Error, blame, list_some, option
from anyshard._sources.adapted import AdaptedSource, is_float
from anyshard._sources.problems import refused, report
from anyshard._sources.source import Source

Patterns = str | Iterable[str]
_NewName = Callable[[str], str]
NewNames = Mapping[str, str] | _NewName  # from the source's names, which is not a load's direction

WEIGHT_ROLES = ("parameter", "buffer")

_ANY_SLOT = slot_name("any", "any")
_FLOATS = [name for name in _dtypes.NAMES if "float" in name]


class _Renaming:
    """Each rule in turn. A `*` in the new name stands for what its pattern's `*` matched."""

    def __init__(self, given: NewNames) -> None:
        self._function = given if callable(given) else None
        rules = {} if callable(given) else given
        self.idle = set(rules)
        self._rules = []
        for old, new in rules.items():
            if not isinstance(old, str) or not isinstance(new, str):
                raise refused(f"rename takes text for text, not {new!r} for {old!r}")
            if new.count("*") > old.count("*"):
                raise refused(option("rename") + f" has more stars in {new!r} than in {old!r}")
            pattern = re.compile("(.*?)".join(map(re.escape, old.split("*"))), re.DOTALL)
            self._rules.append((old, pattern, new.split("*")))

    def __call__(self, name: str) -> str:
        if self._function is not None:
            if not isinstance(new := self._function(name), str):
                raise refused(f"the function for rename= gave {new!r}, not a name", tensor=name)
            return new
        for old, pattern, (first, *rest) in self._rules:
            if match := pattern.fullmatch(name):
                self.idle.discard(old)
                name = first + "".join(match[n + 1] + text for n, text in enumerate(rest))
        return name


@dataclass(frozen=True)
class Selection:
    """Patterns go by the source's names. A parameter's optimizer state goes where it goes."""

    select: Sequence[str]
    exclude: Sequence[str]
    rename: NewNames
    cast: _dtypes.DType | None
    spent: set[str] = field(default_factory=set)  # patterns that matched what was never read

    @classmethod
    def of(
        cls, select: Patterns, exclude: Patterns, rename: NewNames | None, cast: Any
    ) -> Selection:
        try:
            rename = rename if callable(rename) else dict(rename or {})
        except (TypeError, ValueError):
            raise refused(f"rename= takes a dict or a function, not {rename!r}") from None
        return cls(as_patterns(select), as_patterns(exclude), rename, float_type(cast, "cast"))

    @property
    def excludes_state(self) -> bool:
        return matches(_ANY_SLOT, self.exclude)

    def leaves_out(self, name: str) -> bool:
        """For what an importer cannot read, and so is in no catalog."""
        self.spent.update(found := [each for each in self.exclude if matches(name, [each])])
        return bool(found or (self.select and not matches(name, self.select)))

    def keeps(self, catalog: Catalog, info: TensorInfo) -> bool:
        return bool(self._kept_names(catalog, info))

    def apply(self, source: Source) -> Source:
        if not (self.select or self.exclude or self.rename or self.cast is not None):
            return source
        old, renaming = source.catalog, _Renaming(self.rename)
        self._check_patterns(old)
        # Where a tied tensor's first name is left out, the next stands for it.
        kept = {name: self._kept_names(old, info) for name, info in old.tensors.items()}
        stand_ins = {name: names[0] for name, names in kept.items() if names}

        def parameter_name(name: str) -> str:
            return renaming(stand_ins.get(name, name))

        tensors: dict[str, TensorInfo] = {}
        origins: dict[str, TensorInfo] = {}
        for info in old.tensors.values():
            if kept[info.name]:
                new = self._changed(info, kept[info.name], renaming, parameter_name)
                if new.name in tensors:
                    cause = f"{origins[new.name].name!r} and {info.name!r} both get this name"
                    raise refused(cause, tensor=new.name)
                tensors[new.name], origins[new.name] = new, info
        if old.tensors and not tensors:
            raise refused(option("select") + " and " + option("exclude") + " leave no tensor")
        gone = {name for name, names in kept.items() if not names}
        gone -= {info.parameter for info in origins.values()}
        optimizers = {
            name: _narrowed(optimizer, gone, parameter_name)
            for name, optimizer in old.optimizers.items()
        }
        for pattern in sorted(renaming.idle):
            report(f"the pattern {pattern!r} of " + option("rename") + " matches no tensor")
        catalog = replace(old, tensors=tensors, optimizers=optimizers)
        check_catalog(catalog)
        return AdaptedSource(source, catalog, origins)

    def _kept_names(self, catalog: Catalog, info: TensorInfo) -> list[str]:
        parameters = catalog.names_of(info.parameter) if info.parameter else ()
        spared = [name for name in parameters if not matches(name, self.exclude)]
        if parameters and not spared:
            return []
        chosen = not self.select or any(matches(name, self.select) for name in spared)
        return [
            name
            for name in (info.name, *info.aliases)
            if (chosen or matches(name, self.select)) and not matches(name, self.exclude)
        ]

    def _changed(
        self, info: TensorInfo, names: list[str], renaming: _NewName, parameter_name: _NewName
    ) -> TensorInfo:
        parameter = info.parameter and parameter_name(info.parameter)
        if parameter and info.name == usual_name(info):
            name = usual_name(replace(info, parameter=parameter))
            aliases = list(map(renaming, names[1:]))
        else:
            name, *aliases = dict.fromkeys(map(renaming, names))
        is_weight = info.role in WEIGHT_ROLES and is_float(info.dtype)
        dtype = self.cast if is_weight and self.cast is not None else info.dtype
        if dtype != info.dtype and QUANTIZED in info.attributes:
            with blame(tensor=info.name):
                check_component(replace(info, dtype=dtype))
        return replace(info, name=name, aliases=tuple(aliases), parameter=parameter, dtype=dtype)

    def _check_patterns(self, catalog: Catalog) -> None:
        names = [
            name
            for info in catalog.tensors.values()
            for name in (info.name, *info.aliases, info.parameter)
            if name
        ]
        for pattern in (*self.select, *self.exclude):
            if pattern in self.spent or any(matches(name, [pattern]) for name in names):
                continue
            if pattern in self.select:
                cause = (
                    option("select")
                    + f" {pattern!r} matches none of {list_some(catalog.tensors, 3)}"
                )
                raise Error(Code.UNKNOWN_TENSOR, cause)
            # Faulty optimizer state is dropped before it gets here, if this pattern says so.
            if catalog.optimizers or not matches(_ANY_SLOT, [pattern]):
                report(f"the pattern {pattern!r} of " + option("exclude") + " matches no tensor")


def _narrowed(optimizer: Optimizer, gone: set[str], name_of: _NewName) -> Optimizer:
    groups = {
        label: ParameterGroup(
            [name_of(name) for name in group.parameters if name not in gone], group.hyperparameters
        )
        for label, group in optimizer.groups.items()
    }
    state = {name_of(name): held for name, held in optimizer.state.items() if name not in gone}
    return replace(optimizer, groups=groups, state=state)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def as_patterns(given: Patterns) -> list[str]:
    patterns = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise refused(f"patterns are text, not {patterns!r}")
    return patterns


def float_type(cast: Any, argument: str) -> _dtypes.DType | None:
    if cast is None:
        return None
    name = _dtypes.spelled(cast)
    if name is None or name not in _FLOATS:
        raise refused(option(argument) + f" {cast!r} is not one of {', '.join(_FLOATS)}")
    return _dtypes.named(name)
