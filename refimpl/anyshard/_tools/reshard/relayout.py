"""Give every tensor its layout on a new mesh (spec/resharding.md). No I/O."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from anyshard._documents.catalog import Catalog, Explicit, TensorInfo, check_catalog, everywhere
from anyshard._documents.conventions import quantized_weight_of
from anyshard._errors import Code, Error, blame, option
from anyshard._layout.buffer import FlatBuffer
from anyshard._layout.layout import Layout, Mesh, describe_step
from anyshard._layout.steps import Axes, Flatten, Member, Own, Split, Step
from anyshard._tools.reshard.order import Dealer
from anyshard._tools.reshard.rules import Rule

_LAYOUT, _MESH, _REBALANCE = option("layout"), option("mesh"), option("rebalance", True)
_OR_NEW_STEPS = ", or give it new steps with " + _LAYOUT


@dataclass(frozen=True)
class Resize:
    """What was asked for. `mesh` is None where only the world size was given."""

    world_size: int
    mesh: Mesh | None = None
    rules: Sequence[Rule] = ()
    rebalance: bool = False
    split_rule: str | None = None
    align: int | None = None
    order: Sequence[str] | None = None


def relayout(catalog: Catalog, resize: Resize) -> Catalog:
    planner = _Planner(catalog, resize)
    tensors = {}
    for name, info in catalog.tensors.items():
        with blame(tensor=name):
            tensors[name] = planner.placed(info)
    if planner.dealer is not None:
        planner.dealer.report_idle()
    result = replace(catalog, world_size=resize.world_size, tensors=tensors)
    check_catalog(result)
    return result


class _Planner:
    def __init__(self, catalog: Catalog, resize: Resize) -> None:
        self._catalog = catalog
        self._resize = resize
        self._same_world = resize.world_size == catalog.world_size
        self._buffers: dict[tuple[FlatBuffer, Mesh], FlatBuffer] = {}
        self._owners: dict[tuple[Axes, int], dict[str, int]] = {}
        self.dealer = None if resize.order is None else Dealer(resize.order, catalog)

    def placed(self, info: TensorInfo) -> TensorInfo:
        if self.dealer is None:
            return replace(info, layout=self._layout_of(info, info.layout), replica=0)
        layout = self._layout_of(info, self.dealer.saved_layout(info))
        return self.dealer.dealt(replace(info, layout=layout, replica=0))

    def _layout_of(
        self, info: TensorInfo, old: Layout | Explicit | None
    ) -> Layout | Explicit | None:
        rule = self._rule_for(info)
        if old is None:
            return None
        if rule is not None and rule.steps is not None:
            return Layout(rule.mesh or self._mesh_for_steps(rule.steps, old), rule.steps)
        if isinstance(old, Explicit):
            if self._same_world:
                return Explicit()
            raise _refused(
                "it has explicit regions, which follow no formula; give it steps with " + _LAYOUT
            )
        mesh = (rule and rule.mesh) or self._mesh_for_kept(old)
        if old.steps and isinstance(last := old.steps[-1], Member):
            return self._buffer(last.buffer, mesh).layout(last.buffer.members[last.index].name)
        return self._moved(old, mesh, _unit_of(info, self._catalog))

    def _rule_for(self, info: TensorInfo) -> Rule | None:
        """The first that matches. State that lay as its parameter did goes by the parameter's."""
        owner = self._catalog.find(info.parameter) if info.parameter else None
        if owner is None or (owner.shape, owner.layout) != (info.shape, info.layout):
            return next((rule for rule in self._resize.rules if rule.matches(info)), None)
        rules = self._resize.rules
        return next((rule for rule in rules if rule.matches(info if rule.roles else owner)), None)

    def _mesh_for_steps(self, steps: Sequence[Step], old: Layout | Explicit) -> Mesh:
        if self._resize.mesh is not None:
            return self._resize.mesh
        named = {axis for step in steps if not isinstance(step, Flatten) for axis in step.axes}
        if len(named) <= 1:
            return Mesh({min(named, default="world"): self._resize.world_size})
        if self._same_world and isinstance(old, Layout) and named <= old.mesh.axes.keys():
            return old.mesh
        raise _refused(
            f"its new steps name the axes {sorted(named)}; give their sizes with " + _MESH
        )

    def _mesh_for_kept(self, old: Layout) -> Mesh:
        resize = self._resize
        if self._same_world and (resize.mesh is None or old.mesh.ranks is not None):
            return old.mesh
        is_everyone = old.mesh.ranks is None or [*old.mesh.ranks] == [
            *range(self._catalog.world_size)
        ]
        if not is_everyone and not resize.rebalance:  # RES-3
            raise _refused(
                f"it lies on {old.mesh}, a chosen part of the job; give it a mesh with "
                + _LAYOUT
                + ", or pass "
                + _REBALANCE
                + " to spread it over all ranks"
            )
        if resize.mesh is not None:
            return resize.mesh
        if not old.steps:
            return everywhere(resize.world_size).mesh
        if len(old.mesh.axes) > 1:
            raise _refused(
                option("world_size")
                + f" is for one axis, and it lies on {old.mesh}; size each axis with "
                + _MESH
                + _OR_NEW_STEPS
            )
        return Mesh(dict.fromkeys(old.mesh.axes, resize.world_size))

    def _moved(self, old: Layout, mesh: Mesh, unit: str) -> Layout:  # RES-2
        steps, owns = [], [step for step in old.steps if isinstance(step, Own)]
        for step in old.steps:
            if not isinstance(step, Flatten):
                if absent := [axis for axis in step.axes if axis not in mesh.axes]:
                    raise _refused(
                        f"{describe_step(step)} needs an axis that {mesh} lacks;"
                        f" add {absent[0]}=1 to " + _MESH + _OR_NEW_STEPS
                    )
                old_size, size = old.mesh._size_of(step.axes), mesh._size_of(step.axes)
                if size != old_size:
                    step = self._resized(step, old_size, size, unit, owns)
            steps.append(step)
        return Layout(mesh, steps)

    def _resized(
        self, step: Step, old_size: int, size: int, unit: str, owns: list[Own]
    ) -> Step:  # RES-3
        change = f"{describe_step(step)} cannot follow its axis from {old_size} to {size} ranks"
        if isinstance(step, Own):
            if self.dealer is not None and len(step.indices) == 1 == len(owns):
                return Own(step.axes, (0,))  # until it is dealt
            if not self._resize.rebalance:
                ways = option("order") + " if the job deals its tensors in turn, as boostr does,"
                raise _refused(f"{change}; pass " + ways + " or " + _REBALANCE + _OR_NEW_STEPS)
            if len(step.indices) == old_size > 1:
                return Own(step.axes, tuple(range(size)))
            return Own(step.axes, (self._owners_along(step.axes, size)[unit],))
        if isinstance(step, Split) and not isinstance(step.rule, str):
            if self._resize.split_rule is None:
                raise _refused(f"{change}; replace its sizes with " + option("split_rule"))
            return Split.of(step.axes, step.dim, self._resize.split_rule, 1, None, 1)
        return step

    def _buffer(self, old: FlatBuffer, mesh: Mesh) -> FlatBuffer:
        if self.dealer is not None:
            raise _refused(
                f"it lies in buffer {old.name!r}, which cannot follow " + option("order")
            )
        if (old, mesh) not in self._buffers:
            layouts = {name: self._moved(layout, mesh, name) for name, _, layout in old.members}
            if absent := [axis for axis in old.axes if axis not in mesh.axes]:
                raise _refused(
                    f"buffer {old.name!r} is cut along an axis that {mesh} lacks;"
                    f" add {absent[0]}=1 to " + _MESH + _OR_NEW_STEPS
                )
            align, offsets, length = old.align, old.offsets, old.length
            axes = (*old.axes, *old._shaping_axes)
            if offsets is not None and any(old.mesh.axes[axis] != mesh.axes[axis] for axis in axes):
                if self._resize.align is None:  # RES-3
                    raise _refused(
                        f"buffer {old.name!r} has explicit offsets; replace them with "
                        + option("align")
                    )
                align, offsets, length = self._resize.align, None, None
            self._buffers[old, mesh] = FlatBuffer(
                old.name,
                mesh,
                {member.name: member.shape for member in old.members},
                axis=old.axes,
                layouts=layouts,
                align=align,
                multiple=old.multiple,
                per_rank=old.per_rank,
                offsets=offsets,
                length=length,
            )
        return self._buffers[old, mesh]

    def _owners_along(self, axes: Axes, size: int) -> dict[str, int]:
        """Deal out parameters with their state, in their old owners' order, evenly by bytes."""
        if (axes, size) not in self._owners:
            weights: defaultdict[str, int] = defaultdict(int)
            old_owner: dict[str, int] = {}
            for unit, layout, nbytes in self._units():
                for step in layout.steps:
                    if isinstance(step, Own) and step.axes == axes:
                        weights[unit] += max(nbytes, 1)
                        old_owner.setdefault(unit, step.indices[0])
            owners, before, total = {}, 0, sum(weights.values())
            for unit in sorted(weights, key=lambda unit: (old_owner[unit], natural_sort_key(unit))):
                owners[unit] = (2 * before + weights[unit]) * size // (2 * total)
                before += weights[unit]
            self._owners[axes, size] = owners
        return self._owners[axes, size]

    def _units(self) -> Iterator[tuple[str, Layout, int]]:
        buffers: dict[FlatBuffer, None] = {}
        for info in self._catalog.tensors.values():
            if isinstance(info.layout, Layout):
                unit = _unit_of(info, self._catalog)
                if info.layout.steps and isinstance(last := info.layout.steps[-1], Member):
                    unit, buffers[last.buffer] = last.buffer.members[last.index].name, None
                yield unit, info.layout, info.nbytes
        for buffer in buffers:  # A member keeps its place even where no tensor fills it.
            yield from ((name, layout, 0) for name, _, layout in buffer.members)


def _unit_of(info: TensorInfo, catalog: Catalog) -> str:
    """What stays with one owner: a parameter and its state, or a quantized weight's components."""
    owner = catalog.find(info.parameter) if info.parameter else info  # Perhaps by an alias.
    return quantized_weight_of(info) or (owner.name if owner else info.parameter or info.name)


def natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Sorts layer 2 before layer 10."""
    return [(len(run) if run.isdigit() else 0, run) for run in re.split(r"([0-9]+)", name)]


def _refused(cause: str) -> Error:
    return Error(Code.RESIZE_REFUSED, cause)
