"""Flat buffers: many tensors end to end in one array, as ZeRO, FSDP1 and Megatron keep them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anyshard._errors import Code, Error, blame
from anyshard._layout.integers import Shape, as_shape, integer, integers, round_up
from anyshard._layout.layout import Axis, Layout, Mesh, as_layout, check_rank
from anyshard._layout.region import Interval
from anyshard._layout.steps import Flatten, Member, Own, Split, as_axes, padded_extent
from anyshard._layout.view import check_fit, view_on_rank


class BufferMember(NamedTuple):
    name: str
    shape: Shape
    layout: Layout  # the steps that come before the member step


class _Arrangement(NamedTuple):
    """The whole buffer as one rank sees it, before the axis cuts it."""

    spans: list[Interval]
    length: int


class FlatBuffer:
    """The layout of a flat array that holds several tensors. All of its slots share it.

    Args:
        name: a label. It need not be unique: every pipeline stage may have a "bucket0".
        mesh: the ranks that hold the buffer.
        members: each member's name and logical shape, in the buffer's order.
        axis: the mesh axis that cuts the joined buffer into equal pieces. None for ZeRO-3, which
            cuts each member (in `layouts`) and then joins.
        layouts: the steps that a member takes before it joins: one layout for all, or one per
            name. A flatten step is added where there is none.
        align: each member takes up a multiple of this many elements.
        multiple, per_rank: the end is padded to a multiple of lcm(multiple, per_rank * axis size).
        offsets: where each member starts, in place of `align`.
        length: with `offsets`, where the buffer ends before that padding.
    """

    def __init__(
        self,
        name: str,
        mesh: Mesh,
        members: Mapping[str, Sequence[int]],
        *,
        axis: Axis | None = None,
        layouts: Layout | Mapping[str, Layout] | None = None,
        align: int = 1,
        multiple: int = 1,
        per_rank: int = 1,
        offsets: Sequence[int] | None = None,
        length: int | None = None,
    ) -> None:
        given = dict.fromkeys(members, layouts) if isinstance(layouts, Layout) else layouts or {}
        self.name = name
        self.mesh = mesh
        self.members = tuple(
            _member(member, shape, given.get(member, mesh)) for member, shape in members.items()
        )
        self.axes = as_axes(axis)
        self.align = integer(align, "align", least=1)
        self.multiple = integer(multiple, "multiple", least=1)
        self.per_rank = integer(per_rank, "per_rank", least=1)
        self.offsets = None if offsets is None else integers(offsets, "offsets")
        self.length = None if length is None else integer(length, "length")

        # Layouts are compared and hashed all the time, and a buffer may have thousands of members.
        self._digest = hashlib.sha256(repr(list(vars(self).values())).encode()).digest()
        self._numbers = {member.name: number for number, member in enumerate(self.members)}
        self._arrangements: dict[tuple[int, ...], _Arrangement] = {}
        self._shaping_axes = sorted(
            {
                axis
                for member in self.members
                for step in member.layout.steps
                if isinstance(step, Own | Split)
                for axis in step.axes
            }
        )
        self._check(set(given))

    def layout(self, member: str) -> Layout:
        """The layout of any tensor that sits at this member's place."""
        if member not in self._numbers:
            raise Error(Code.INVALID_ARGUMENT, f"buffer {self.name!r} has no member {member!r}")
        number = self._numbers[member]
        return self.members[number].layout._then(Member(self, number))

    def local_length(self, rank: int) -> int:
        """The length of the flat array that `rank` holds, end padding included."""
        start, stop = self._cut(check_rank(self.mesh, rank))
        return stop - start

    def local_slices(self, rank: int) -> dict[str, slice]:
        """Where each member's share lies in the flat array that `rank` holds."""
        start, stop = self._cut(check_rank(self.mesh, rank))
        return {
            member.name: slice(*_within(span, start, stop))
            for member, span in zip(self.members, self._arrangement(rank).spans, strict=True)
        }

    def _local_lengths(self, rank: int) -> list[int]:
        """The lengths that a caller's array may have: with the end padding, and without."""
        start, stop = self._cut(rank)
        end = self._arrangement(rank).spans[-1][1]
        ends = (stop, self.length or round_up(end, self.align), end)
        return sorted({_within((0, each), start, stop)[1] for each in ends}, reverse=True)

    def _held(self, number: int, rank: int) -> Interval:
        """The positions of a member's flat view that fall in the cut of `rank`."""
        return _within(self._cut(rank), *self._arrangement(rank).spans[number])

    def _cuts_over(self, number: int, rank: int, wanted: Interval) -> range:
        """The cuts that hold positions `wanted` of a member, on the mesh line through `rank`."""
        spans, length = self._arrangement(rank)
        each, start = length // self.mesh._size_of(self.axes), spans[number][0]
        return range((start + wanted[0]) // each, (start + wanted[1] - 1) // each + 1)

    def _cut(self, rank: int) -> Interval:
        coordinates = self.mesh.coordinates(rank)
        if coordinates is None:
            return 0, 0
        each = self._arrangement(rank).length // self.mesh._size_of(self.axes)
        start = each * self.mesh._along(self.axes, coordinates)
        return start, start + each

    def _arrangement(self, rank: int) -> _Arrangement:
        coordinates = self.mesh.coordinates(rank)
        key = (
            (-1,)
            if coordinates is None
            else tuple(map(coordinates.__getitem__, self._shaping_axes))
        )
        if key not in self._arrangements:
            self._arrangements[key] = self._arrange(rank)
        return self._arrangements[key]

    def _arrange(self, rank: int) -> _Arrangement:
        spans, end = [], 0
        for number, member in enumerate(self.members):
            start = round_up(end, self.align) if self.offsets is None else self.offsets[number]
            if start < end:  # LAY-8
                raise self._invalid(f"puts {member.name!r} at {start}, inside the member before it")
            end = start + view_on_rank(member.shape, member.layout, rank).shape[0]
            spans.append((start, end))
        if self.length is not None and self.length < end:  # LAY-8
            raise self._invalid(f"has length {self.length}, but its last member ends at {end}")
        end = round_up(end, self.align) if self.length is None else self.length
        size = self.mesh._size_of(self.axes)
        return _Arrangement(spans, padded_extent(end, self.multiple, self.per_rank, size))

    def _check(self, laid_out: set[str]) -> None:  # LAY-8
        if not isinstance(self.name, str) or not self.members:
            raise self._invalid("needs a name and at least one member")
        if strangers := laid_out - set(self._numbers):
            raise self._invalid(f"has layouts for {sorted(strangers)}, which are not members")
        for member in self.members:
            if member.layout.mesh != self.mesh:
                raise self._invalid(
                    f"is on {self.mesh}, but {member.name!r} on {member.layout.mesh}"
                )
            with blame(tensor=member.name):
                self.layout(member.name)
        if self.offsets is None:
            if self.length is not None:
                raise self._invalid("takes a length only with explicit offsets")
        elif len(self.offsets) != len(self.members) or self.align != 1:
            raise self._invalid("needs one explicit offset per member, and then no alignment")
        else:
            for rank in self.mesh.ranks or range(self.mesh.size):
                self._arrangement(rank)

    def _invalid(self, problem: str) -> Error:
        return Error(Code.INVALID_LAYOUT, f"buffer {self.name!r} {problem}")

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, FlatBuffer) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<FlatBuffer {self.name!r}: {len(self.members)} members on {self.mesh}>"


def _member(name: str, shape: Sequence[int], given: Layout | Mesh) -> BufferMember:
    with blame(tensor=name):
        layout = as_layout(given)
        member = BufferMember(
            name, as_shape(shape), layout if Flatten() in layout.steps else layout.flatten()
        )
        check_fit(member.shape, member.layout)
    return member


def _within(span: Interval, start: int, stop: int) -> Interval:
    """The part of `span` between `start` and `stop`, counted from `start`."""
    return min(max(span[0], start), stop) - start, min(max(span[1], start), stop) - start
