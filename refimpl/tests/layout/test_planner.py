"""The copy planner and the coverage check, against element-by-element answers."""

import math
from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard import Mesh, Region
from anyshard._devices.host import run_copy
from anyshard._layout.copies import clip, packed_placement, plan_copies, without_gaps
from anyshard._layout.coverage import check_cover
from anyshard._layout.holders import pieces_near
from anyshard._layout.region import whole
from support.helpers import arange, refused

shapes = st.lists(st.integers(1, 6), max_size=4).map(tuple)


@st.composite
def regions(draw, shape):
    intervals = []
    for extent in shape:
        edges = sorted({0, extent, *draw(st.lists(st.integers(0, extent), max_size=3))})
        spans = draw(st.permutations(list(pairwise(edges))))
        intervals.append(spans[: draw(st.integers(1, len(spans)))])
    size = Region(intervals).size
    flat = sorted(draw(st.tuples(st.integers(0, size), st.integers(0, size))))
    return Region(intervals, flat if draw(st.booleans()) else None)


def elements(region, shape):
    indices = [np.r_[tuple(slice(*span) for span in dim)] for dim in region.intervals]
    return np.ravel(arange(*shape)[np.ix_(*indices)])[slice(*region.flat)].copy()


def addresses(copy):
    """The (source, target) pair of every byte."""
    return [
        (
            copy.source + int(np.dot(index, copy.source_strides)) + byte,
            copy.target + int(np.dot(index, copy.target_strides)) + byte,
        )
        for index in np.ndindex(copy.shape)
        for byte in range(copy.width)
    ]


@settings(max_examples=500)
@given(st.data(), shapes)
def test_a_plan_moves_exactly_the_common_elements(data, shape):
    source, target = data.draw(regions(shape)), data.draw(regions(shape))
    have, want = elements(source, shape), elements(target, shape)
    copies = plan_copies(packed_placement(source, 4), packed_placement(target, 4), 4)
    result = np.full(want.shape, -1, np.int32)
    for copy in copies:
        run_copy(have.view(np.uint8), result.view(np.uint8), copy)
    assert result.tolist() == np.where(np.isin(want, have), want, -1).tolist()
    assert sum(copy.nbytes for copy in copies) == 4 * np.isin(want, have).sum()


@given(st.data(), shapes.filter(len))
def test_flat_ranges_of_rows_meet_in_one_plain_copy(data, shape):
    def some_rows():
        rows = sorted(data.draw(st.sets(st.integers(0, shape[0]), min_size=2, max_size=2)))
        intervals = [rows, *((0, extent) for extent in shape[1:])]
        ends = st.integers(0, Region(intervals).size)
        return Region(intervals, sorted(data.draw(st.tuples(ends, ends))))

    source, target = some_rows(), some_rows()
    have, want = elements(source, shape).tolist(), elements(target, shape).tolist()
    common = [each for each in have if each in want]
    copies = plan_copies(packed_placement(source, 4, 100), packed_placement(target, 4, 200), 4)
    assert [copy[:4] for copy in copies] == [
        (100 + 4 * have.index(first), 200 + 4 * want.index(first), 4 * len(common), ())
        for first in common[:1]
    ]


@settings(max_examples=300)
@given(st.data(), shapes, st.integers(0, 200), st.integers(1, 60))
def test_copies_are_cut_without_loss(data, shape, start, length):
    for copy in plan_copies(
        packed_placement(whole(shape), 2), packed_placement(data.draw(regions(shape)), 2), 2
    ):
        pairs = addresses(copy)
        clipped = [pair for part in clip(copy, start, start + length) for pair in addresses(part)]
        assert clipped == [pair for pair in pairs if start <= pair[0] < start + length]
        parts = [addresses(part) for part in without_gaps(copy, length)]
        assert [pair for part in parts for pair in part] == pairs
        assert all(np.diff([s for s, _ in part]).max(initial=0) <= length for part in parts)


@settings(max_examples=500)
@given(st.data(), shapes)
def test_coverage_finds_the_first_wrong_element(data, shape):
    pieces = data.draw(st.lists(regions(shape), max_size=3))
    counts = np.zeros(math.prod(shape), int)
    for region in pieces:
        counts[elements(region, shape)] += 1
    if data.draw(st.booleans()):
        for at in np.flatnonzero(counts == 0).tolist():
            pieces.append(Region([(0, n) for n in shape], (at, at + 1)))
            counts[at] = 1
    wrong = np.flatnonzero(counts != 1)
    if not len(wrong):
        check_cover(shape, list(enumerate(pieces)))
    elif counts[wrong[0]]:
        with refused("overlap", [int(i) for i in np.unravel_index(wrong[0], shape)]):
            check_cover(shape, list(enumerate(pieces)))
    else:
        with refused("gap"):
            check_cover(shape, list(enumerate(pieces)))


def test_a_large_mesh_yields_only_the_overlapping_ranks():
    layout = Mesh(dp=4096, tp=4).split("tp", 1).split("dp", 0)
    found = pieces_near((8192, 64), layout, 0, Region([(100, 104), (0, 16)]))
    assert [rank for rank, _ in found] == [200, 204]


def test_a_flat_range_onto_rows_is_one_plain_copy():
    flat = Region([(0, 100), (0, 7), (0, 5)], flat=(13, 2001))
    (copy,) = plan_copies(packed_placement(flat, 4), packed_placement(whole((100, 7, 5)), 4), 4)
    assert tuple(copy) == (0, 13 * 4, (2001 - 13) * 4, (), (), ())
