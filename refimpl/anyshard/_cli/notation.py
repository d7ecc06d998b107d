"""Short text for shapes, runs of numbers, meshes and layouts."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from anyshard._documents.catalog import Explicit
from anyshard._errors import list_some
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Layout, Mesh, describe_step
from anyshard._layout.steps import Member, Own

_MOST_RUNS = 6


def shape_text(shape: Shape) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def ranges(numbers: Iterable[int]) -> str:
    """As in `0..3,8`, or `0,8,..,1016` for a long run of equal steps. Three dots hide runs."""
    present = set(numbers)
    ordered = sorted(present)
    if len(ordered) > 4 and (step := ordered[1] - ordered[0]) > 1:
        run = range(ordered[0], ordered[-1] + 1, step)
        if len(run) == len(ordered) and list(run) == ordered:
            return f"{run[0]},{run[1]},..,{run[-1]}"
    starts = [number for number in ordered if number - 1 not in present]
    stops = [number for number in ordered if number + 1 not in present]
    runs = [f"{a}..{b}" if a < b else str(a) for a, b in zip(starts, stops, strict=True)]
    return ",".join(runs if len(runs) <= _MOST_RUNS else [*runs[:3], "...", runs[-1]])


def axes_text(mesh: Mesh) -> str:
    """As `--mesh` takes it."""
    return ",".join(f"{name}={size}" for name, size in mesh.axes.items())


def layout_kind(layout: Layout | Explicit | None) -> object:
    """Equal for layouts that differ only in who holds the tensor, as pipeline stages' do."""
    if not isinstance(layout, Layout):
        return type(layout)
    steps = [
        (type(step), step.axes) if isinstance(step, Own | Member) else step for step in layout.steps
    ]
    return tuple(layout.mesh.axes.items()), layout.mesh.ranks is None, *steps


def layout_text(layouts: Collection[Layout | Explicit | None]) -> str:
    """For layouts of one kind, with the owners, buffers and ranks of them all."""
    alike = [layout for layout in layouts if isinstance(layout, Layout)]
    if not alike:
        return "in the base" if None in layouts else "explicit regions"
    parts = []
    for steps in zip(*(layout.steps for layout in alike), strict=True):
        if owns := [step for step in steps if isinstance(step, Own)]:
            axes, indices = owns[0].axes, ranges(n for own in owns for n in own.indices)
            parts.append(f"own({axes[0] if len(axes) == 1 else axes!r}, [{indices}])")
        elif buffers := {step.buffer.name: None for step in steps if isinstance(step, Member)}:
            parts.append(f"member({list_some(map(repr, buffers), 2)})")
        else:
            parts.append(describe_step(steps[0]))
    ranks = {rank for mesh in {layout.mesh for layout in alike} for rank in mesh.ranks or ()}
    return (".".join(parts) or "replicated") + (f" on ranks {ranges(ranks)}" if ranks else "")
