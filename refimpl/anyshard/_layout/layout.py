"""Meshes, and layouts: a mesh with ordered steps (spec/layouts.md)."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import Any

from anyshard import _limits
from anyshard._errors import Code, Error
from anyshard._layout.integers import Shape, as_shape, integer, integers, unravel
from anyshard._layout.region import Region
from anyshard._layout.steps import Axes, Flatten, Member, Own, Pad, Split, Step
from anyshard._layout.view import view_on_rank

Axis = str | Sequence[str]

_AXIS_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_STEP_LETTERS = {Own: "o", Split: "s", Pad: "p", Flatten: "f", Member: "m"}
_STEP_ORDER = re.compile(r"o*[ps]*(f[ps]*m?)?")


class _Steps(ABC):
    """The methods that add a step. Each returns a new Layout."""

    @abstractmethod
    def _then(self, step: Step) -> Layout: ...

    def own(self, axis: Axis, indices: int | Iterable[int]) -> Layout:
        """Only the ranks at these coordinates of `axis` hold the tensor."""
        return self._then(Own.of(axis, indices))

    def split(
        self,
        axis: Axis,
        dim: int = 0,
        rule: str | Sequence[int] = "ceil",
        *,
        unit: int = 1,
        parts: int | None = None,
        sections: int | Sequence[int] = 1,
    ) -> Layout:
        """Cut dimension `dim` among the ranks of `axis`.

        Args:
            rule: "ceil" (as torch.chunk), "balanced" (as numpy.array_split), "even" (refuses a
                remainder), or one size per rank.
            unit: cut only at multiples of this, such as the width of a head.
            parts: make at most this many cuts, so that neighbouring ranks hold the same one.
            sections: a number of equal sections, or their sizes. Each is cut by itself and a
                rank's cuts are joined, as for a fused QKV.
        """
        return self._then(Split.of(axis, dim, rule, unit, parts, sections))

    def pad(
        self, dim: int = 0, multiple: int = 1, *, axis: Axis | None = None, per_rank: int = 1
    ) -> Layout:
        """Extend `dim` with zeros to a multiple of lcm(multiple, per_rank * size of `axis`)."""
        return self._then(Pad.of(dim, multiple, axis, per_rank))

    def flatten(self) -> Layout:
        """Make the view one-dimensional, in C order."""
        return self._then(Flatten())


class Mesh(_Steps):
    """Named axes over ranks, in row-major order: `Mesh(dp=2, tp=4)`.

    A mesh spans the whole job, unless `ranks` lists the ones that it spans.

    Attributes:
        size: the number of ranks that it spans.
        ranks: those ranks in row-major order, or None for the whole job.
    """

    def __init__(
        self,
        axes: Mapping[str, int] | None = None,
        /,
        *,
        ranks: Iterable[int] | None = None,
        **sizes: int,
    ) -> None:
        self._axes = {
            name: integer(size, f"the size of axis {name!r}", least=1)
            for name, size in {**(axes or {}), **sizes}.items()
        }
        self.size: int = math.prod(self._axes.values())
        self.ranks = None if ranks is None else integers(ranks, "a mesh's ranks")
        self._key = (tuple(self._axes.items()), self.ranks)
        _limits.check("the number of mesh axes", len(self._axes), _limits.MESH_AXES)
        _limits.check("the size of a mesh", self.size, _limits.RANKS)
        if not self._axes:  # LAY-1
            raise Error(Code.INVALID_LAYOUT, "a mesh needs an axis, as in Mesh(dp=4)")
        for name in self._axes:
            if not (isinstance(name, str) and _AXIS_NAME.fullmatch(name)):  # LAY-1
                raise Error(Code.INVALID_LAYOUT, f"axis name {name!r} is not an ASCII identifier")
        if self.ranks is not None and not len(self.ranks) == len(self._positions) == self.size:
            raise Error(Code.INVALID_LAYOUT, f"{self} needs {self.size} distinct ranks")  # LAY-1

    @property
    def axes(self) -> Mapping[str, int]:
        return MappingProxyType(self._axes)

    def coordinates(self, rank: int) -> dict[str, int] | None:
        """Where `rank` lies along each axis, or None if the mesh does not span it."""
        position = rank if self.ranks is None else self._positions.get(rank, -1)
        if not 0 <= position < self.size:
            return None
        return dict(zip(self._axes, unravel(position, list(self._axes.values())), strict=True))

    def _size_of(self, axes: Axes) -> int:
        for name in axes:
            if name not in self._axes:  # LAY-4
                raise Error(Code.INVALID_LAYOUT, f"{self} has no axis {name!r}")
        return math.prod([self._axes[name] for name in axes])

    def _along(self, axes: Axes, coordinates: Mapping[str, int]) -> int:
        """The coordinate along a tuple of axes, the first of which varies slowest."""
        combined = 0
        for name in axes:
            combined = combined * self._axes[name] + coordinates[name]
        return combined

    def _check_world(self, world_size: int) -> None:  # LAY-2
        if self.ranks is None and self.size != world_size:
            raise Error(
                Code.INVALID_LAYOUT,
                f"{self} has {self.size} ranks but the world size is {world_size};"
                " a mesh over part of the job needs ranks=",
            )
        if self.ranks is not None and self._last_rank >= world_size:
            raise Error(Code.INVALID_LAYOUT, f"{self} reaches past world size {world_size}")

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.ranks or ())}

    @cached_property
    def _last_rank(self) -> int:
        return max(self._positions)

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def _then(self, step: Step) -> Layout:
        return Layout(self, [step])

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Mesh) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached hash must not travel: string hashes differ between processes.
        return _unpickle_mesh, (self._axes, self.ranks)

    def __repr__(self) -> str:
        arguments = [f"{name}={size}" for name, size in self._axes.items()]
        if self.ranks is not None:
            arguments.append(f"ranks={list(self.ranks)}")
        return f"Mesh({', '.join(arguments)})"


def _unpickle_mesh(axes: Mapping[str, int], ranks: Iterable[int] | None) -> Mesh:
    return Mesh(axes, ranks=ranks)


class Layout(_Steps):
    """How a tensor is spread over a mesh. Axes that no step names hold replicas.

    Build one from a mesh: `mesh.split("tp", dim=1).split("dp", dim=0)`. `Layout(mesh)` has no
    steps, so every rank holds a replica.

    Attributes:
        mesh: the ranks that it spreads the tensor over.
    """

    def __init__(self, mesh: Mesh, steps: Iterable[Step] = ()) -> None:
        self.mesh = mesh
        self.steps = tuple(steps)
        _check_steps(mesh, self.steps)
        sections = [step.sections for step in self.steps if isinstance(step, Split)]
        product = math.prod(each if isinstance(each, int) else len(each) for each in sections)
        _limits.check("the product of a layout's sections", product, _limits.SECTIONS)
        self._hash = hash((mesh, self.steps))

    def local_shape(self, shape: Sequence[int], rank: int) -> Shape:
        """The shape of the array that `rank` holds, padding included."""
        return view_on_rank(as_shape(shape), self, check_rank(self.mesh, rank)).shape

    def region(self, shape: Sequence[int], rank: int) -> Region:
        """The elements that `rank` holds."""
        return view_on_rank(as_shape(shape), self, check_rank(self.mesh, rank)).region

    def _then(self, step: Step) -> Layout:
        return Layout(self.mesh, (*self.steps, step))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self is other or (self.mesh == other.mesh and self.steps == other.steps)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.mesh, self.steps)

    def __repr__(self) -> str:
        return ".".join([repr(self.mesh), *map(describe_step, self.steps)])


@lru_cache(maxsize=4096)
def interned(layout: Layout) -> Layout:
    """One object for equal layouts, so that the caches keyed by them compare by identity."""
    return layout


def as_layout(layout: Any) -> Layout:
    """A bare mesh stands for replicas on all of its ranks."""
    if isinstance(layout, Mesh):
        return Layout(layout)
    if not isinstance(layout, Layout):
        raise Error(Code.INVALID_ARGUMENT, f"a layout is a Layout or a Mesh, not {layout!r}")
    return layout


def check_rank(mesh: Mesh, rank: Any) -> int:
    if rank is None:
        raise Error(Code.INVALID_ARGUMENT, "a sharded target needs rank=")
    checked = integer(rank, "rank", code=Code.INVALID_ARGUMENT)
    if mesh.ranks is None and checked >= mesh.size:
        raise Error(Code.INVALID_ARGUMENT, f"rank {rank} is outside {mesh}")
    return checked


def describe_step(step: Step) -> str:
    """A step as the call that would add it."""
    if isinstance(step, Flatten):
        return "flatten()"
    if isinstance(step, Member):
        return f"member({step.buffer.name!r}, {step.buffer.members[step.index].name!r})"
    axis = step.axes[0] if len(step.axes) == 1 else step.axes
    if isinstance(step, Own):
        return f"own({axis!r}, {list(step.indices)})"
    plain = Split(step.axes, step.dim) if isinstance(step, Split) else Pad(step.dim, 1, step.axes)
    options = [f"dim={step.dim}"] + [
        f"{name}={getattr(step, name)!r}"
        for name in step.__dataclass_fields__
        if getattr(step, name) != getattr(plain, name)
    ]
    if isinstance(step, Split):
        return f"split({axis!r}, {', '.join(options)})"
    return f"pad({', '.join([*options, f'axis={axis!r}'] if axis else options)})"


def _check_steps(mesh: Mesh, steps: tuple[Step, ...]) -> None:
    _limits.check("the number of steps", len(steps), _limits.STEPS)
    if not _STEP_ORDER.fullmatch("".join(_STEP_LETTERS[type(step)] for step in steps)):  # LAY-3
        raise Error(
            Code.INVALID_LAYOUT,
            f"steps {', '.join(map(describe_step, steps))} are out of order: own comes first,"
            " flatten at most once, and member last, after flatten",
        )
    used: list[str] = []
    flat = False
    for step in steps:
        if isinstance(step, Flatten):
            flat = True
            continue
        size = mesh._size_of(step.axes)
        named = list(step.axes) if isinstance(step, Pad) else [*used, *step.axes]
        used = used if isinstance(step, Pad) else named
        if len(set(named)) < len(named):  # LAY-4
            problem = "uses an axis for the second time"
        elif isinstance(step, Own | Split) and not step.axes:  # LAY-4
            problem = "names no axis"
        elif isinstance(step, Own) and step.indices[-1] >= size:  # LAY-5
            problem = f"names an owner past the axis, whose size is {size}"
        elif isinstance(step, Split) and size % step.cut_count(size):  # LAY-6
            problem = f"needs parts to divide the axis, whose size is {size}"
        elif isinstance(step, Split) and isinstance(step.rule, tuple) and len(step.rule) != size:
            problem = f"needs {size} sizes"  # LAY-6
        elif isinstance(step, Split) and flat and step.sections != 1:  # LAY-6
            problem = "has sections, which cannot follow flatten"
        else:
            continue
        raise Error(Code.INVALID_LAYOUT, f"{describe_step(step)} on {mesh} {problem}")
