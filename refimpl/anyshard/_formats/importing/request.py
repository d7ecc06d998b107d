"""What the caller of an import has said, for the importers that can use it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import named
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Mesh
from anyshard._options import DEFAULT_MAX_MEMORY, Meter, Progress
from anyshard._sources.selection import Selection
from anyshard._storage.locations import Location
from anyshard._tools.reshard.rules import Rule


class Stages:
    """One count of progress for two stages: unpacking the source, and then converting it."""

    def __init__(self, progress: Progress | None = None) -> None:
        self._progress, self._unpacked = progress, 0

    def unpacking(self, nbytes: int) -> Meter:
        """What follows is not known yet, so it counts as much again."""
        self._unpacked = nbytes
        return Meter(self._progress, 2 * nbytes)

    @property
    def converting(self) -> Progress | None:
        progress, before = self._progress, self._unpacked
        return progress and (lambda done, total: progress(before + done, before + total))


@dataclass(frozen=True)
class Request:
    """Attributes:
    mesh, rules: how tensors were cut, where the files do not say.
    needs_state: whether the optimizer's state is to be converted too.
    excludes_state: whether the caller has asked to leave it out.
    skips_state: set for a second try, once that state has proved faulty.
    weights_only: whether nothing but the model's weights will be used.
    as_model_folder: whether a trainer's folder stands for the model in it, as any other does.
    selection: set by a conversion, which has to be complete in all that it selects.
    config: the model's config.json, if the caller has named one.
    has_groups: whether the caller names the members of the optimizer's groups.
    names_format: whether the caller has named the format, which was then not detected.
    used_rules: the numbers of the rules that have matched.
    """

    max_memory: int = DEFAULT_MAX_MEMORY
    stages: Stages = field(default_factory=Stages)
    mesh: Mesh | None = None
    rules: Sequence[Rule] = ()
    needs_state: bool = True
    excludes_state: bool = False
    skips_state: bool = False
    weights_only: bool = False
    as_model_folder: bool = False
    selection: Selection | None = None
    config: Location | None = None
    has_groups: bool = False
    names_format: bool = False
    used_rules: set[int] = field(default_factory=set)

    @property
    def is_for_first_model(self) -> bool:
        """After a fault, a conversion may drop the optimizers alone, and a load all but this."""
        return self.weights_only or (self.skips_state and self.selection is None)

    def rule_for(self, names: Sequence[str], shape: Shape) -> Rule | None:
        """Of a parameter, whose dtype no rule asks for."""
        info = TensorInfo(names[0], shape, named("uint8"), None, aliases=tuple(names[1:]))
        for number, rule in enumerate(self.rules):
            if rule.matches(info):
                self.used_rules.add(number)
                return rule
        return None
