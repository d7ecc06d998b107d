"""One step of a transform: pick tensors by name, run an operation on them, and name the results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from anyshard._errors import blame
from anyshard._sources.problems import refused
from anyshard._transforms.expressions import Expression, Expressions
from anyshard._transforms.operations import DEFAULTS, OPERATIONS, Settings, Side, undoing
from anyshard._transforms.patterns import Captures, Pattern
from anyshard._transforms.sizes import Config, Scope

_Picked = tuple[Captures, list[str]]  # what its patterns captured, and the tensors in order


@dataclass(frozen=True)
class TransformStep:
    """Attributes:
    label: where it was written, for errors.
    configs: those of the transforms that it lies in, innermost first.
    conditions: it runs only if each of these names has one of its values in the config.
    requirements: likewise, but any other value is an error.
    """

    operation: str
    sources: tuple[Pattern, ...]
    results: tuple[Pattern, ...]
    settings: Settings
    label: str = field(repr=False)
    is_optional: bool = False
    configs: tuple[Config, ...] = ()
    conditions: tuple[tuple[str, list[Any]], ...] = ()
    requirements: tuple[tuple[str, list[Any]], ...] = ()

    def __post_init__(self) -> None:
        operation = OPERATIONS[self.operation]
        if operation.sources is Side.SAME:
            return
        for patterns in (self.sources, self.results):
            if any(each.fields != patterns[0].fields for each in patterns):
                raise refused(f"{list(patterns)} must all have the same stars and numbers")
        old, new = self.sources[0].fields, self.results[0].fields
        if Side.NUMBERED in (operation.sources, operation.results):
            more, fewer = (old, new) if operation.sources is Side.NUMBERED else (new, old)
            if not fewer < more or len(more - fewer) > 1 or self._counter[0] != "{":
                side = self.sources[0] if more is old else self.results[0]
                raise refused(f"{side} must have one number, such as {{n}}, more than the other")
        elif new - old:
            raise refused(f"{self.results[0]} has {min(new - old)}, which {self.sources[0]} lacks")

    def inverse(self) -> TransformStep:
        settings = undoing(self.operation, self.settings)
        name, label = OPERATIONS[self.operation].inverse, f"the inverse of {self.label}"
        step = replace(self, label=label, settings=settings)
        if not self.results:
            return replace(step, operation=name)
        return replace(step, operation=name, sources=self.results, results=self.sources)

    def applies(self, config: Config) -> bool:
        scope = Scope((*self.configs, config))
        return all(scope.is_among(name, values) for name, values in self.conditions)

    def check(self, config: Config, saved: Config) -> None:
        """`saved` are the source's values, among which a trainer may have kept its settings."""
        scope = Scope((*self.configs, saved, config))
        for name, values in self.requirements:
            scope.require(name, values)

    def run(self, tensors: Expressions, config: Config) -> Expressions | None:
        """None if it matches nothing. Results take the place of their first source."""
        if not (picks := list(self._picks(tensors))):
            return None
        settings, made = self._worked_out(config), dict[str, list[tuple[str, Expression]]]()
        for captures, names in picks:
            with blame(tensor=names[0]):
                results = OPERATIONS[self.operation].run([tensors[n] for n in names], settings)
            new_names = self._names(self.results, captures, len(results)) or names[: len(results)]
            made |= {name: [] for name in names}
            made[names[0]] = list(zip(new_names, results, strict=True))
        changed: Expressions = {}
        for old, tensor in tensors.items():
            for name, each in made.get(old, [(old, tensor)]):
                if name in changed and changed[name] != each:  # Tied names may become one.
                    raise refused("two tensors get this name", name)
                changed[name] = each
        return changed

    @property
    def _counter(self) -> str:
        """The field that numbers the tensors of a stack."""
        return min(self.sources[0].fields ^ self.results[0].fields)

    def _picks(self, tensors: Expressions) -> Iterator[_Picked]:
        kind = OPERATIONS[self.operation].sources
        found: defaultdict[frozenset[tuple[str, str]], dict[int, str]] = defaultdict(dict)
        for name in tensors:
            for place, pattern in enumerate(self.sources):
                if (captures := pattern.match(name)) is None:
                    continue
                if kind in (Side.ONE, Side.SAME):
                    yield captures, [name]
                else:
                    place = int(captures.pop(self._counter)) if kind is Side.NUMBERED else place
                    found[frozenset(captures.items())][place] = name
                break
        for key, names in found.items():
            count = len(self.sources) if kind is Side.LISTED else len(names)
            if absent := set(self._names(self.sources, dict(key), count)) - set(names.values()):
                cause = f"it goes with {min(absent)!r}, which is not there"
                raise refused(cause, min(names.values()))
            yield dict(key), [names[place] for place in range(count)]

    def _names(self, patterns: tuple[Pattern, ...], captures: Captures, count: int) -> list[str]:
        """One for each pattern, or for each number of a stack."""
        if not patterns or patterns[0].fields <= captures.keys():
            return [pattern.filled(captures) for pattern in patterns]
        return [patterns[0].filled(captures | {self._counter: str(n)}) for n in range(count)]

    def _worked_out(self, config: Config) -> Settings:
        size = Scope((*self.configs, config)).size
        settings = {
            name: list(map(size, value)) if isinstance(value, list) else size(value)
            for name, value in self.settings.items()
        }
        count = {"count": len(self.results)} if self.operation in ("split", "tie") else {}
        return DEFAULTS | count | settings


def within(
    step: TransformStep, is_optional: bool, config: Config, when: Config, require: Config
) -> TransformStep:
    """As part of a transform that has these members."""
    return replace(
        step,
        is_optional=step.is_optional or is_optional,
        configs=(*step.configs, config),
        conditions=(*when.items(), *step.conditions),
        requirements=(*require.items(), *step.requirements),
    )
