"""A transform as a user gave it, ready to be applied to any Source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from anyshard._documents.catalog import Catalog, slot_name
from anyshard._errors import list_some
from anyshard._sources.problems import refused
from anyshard._sources.source import Source
from anyshard._storage.locations import Location
from anyshard._transforms.expressions import Expressions
from anyshard._transforms.following import transformed
from anyshard._transforms.parsing import TransformChoice, explained, parse_steps
from anyshard._transforms.sizes import Config, carried_config, read_config
from anyshard._transforms.steps import TransformStep


@dataclass(frozen=True)
class Transform:
    """With no `config`, its sizes come from the one that the source carries."""

    steps: Sequence[TransformStep] = ()
    config: Config | None = None

    @classmethod
    def of(cls, given: TransformChoice | None, config: Location | None = None) -> Transform:
        steps = [] if given is None else parse_steps(given)
        return cls(steps, read_config(config) if steps and config is not None else None)

    def apply(self, source: Source, *, with_optimizers: bool = True) -> Source:
        if not self.steps:
            return source
        config = self.config or carried_config(source.catalog.values)
        steps = []
        for step in self.steps:
            with explained(step.label):
                if step.applies(config):
                    step.check(config, source.catalog.values)
                    steps.append(step)
        catalog, idle = _less_dropped_state(source.catalog, steps)
        change = partial(_run, steps, config, idle)
        return transformed(source, change, catalog, with_optimizers=with_optimizers)


def _less_dropped_state(
    catalog: Catalog, steps: Sequence[TransformStep]
) -> tuple[Catalog, list[bool]]:
    """State is dropped by its name in the source. With it comes whether each step dropped none."""
    state = [name for name, info in catalog.tensors.items() if info.parameter is not None]
    wholes = {name: slot_name("any", "any", name) for name in catalog.optimizers}
    found = [
        {name for name in (*state, *wholes.values()) for p in step.sources if p.matches(name)}
        if step.operation == "drop"
        else set()
        for step in steps
    ]
    gone = set[str]().union(*found)
    tensors = {name: info for name, info in catalog.tensors.items() if name not in gone}
    optimizers = {name: catalog.optimizers[name] for name in wholes if wholes[name] not in gone}
    return replace(catalog, tensors=tensors, optimizers=optimizers), [not each for each in found]


def _run(
    steps: Sequence[TransformStep], config: Config, idle: list[bool], tensors: Expressions
) -> Expressions:
    """A step that finds nothing is an error, since a misspelt one could leave elements astray."""
    is_used = not all(idle)
    for step, dropped_no_state in zip(steps, idle, strict=True):
        with explained(step.label):
            if (changed := step.run(tensors, config)) is not None:
                tensors, is_used = changed, True
            elif dropped_no_state and not step.is_optional:
                cause = f"{step.sources[0]} matches none of {_some_of(tensors)}"
                raise refused(f'{cause}; mark the step "optional" if that is as it should be')
    if not is_used:
        raise refused(f"no step of the transform applies to any of {_some_of(tensors)}")
    if not tensors:
        raise refused("the transform leaves no tensor")
    return tensors


def _some_of(tensors: Expressions) -> str:
    return list_some(map(repr, tensors), 3) or "the tensors, as there are none"
