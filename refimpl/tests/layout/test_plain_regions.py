"""The quick ways to make and check regions accept and refuse just what the general ones do."""

import itertools

import numpy as np
import pytest

import anyshard
from anyshard import Region, Shard
from anyshard._layout import region as regions
from anyshard._layout.coverage import check_cover
from support.helpers import arange, refused


def outcome(make, *arguments):
    try:
        made = make(*arguments)
    except anyshard.Error as error:
        return error.code, error.cause
    return made and (made.intervals, made.flat, made.shape, made.size, hash(made))


def test_slices_give_the_same_region_either_way(monkeypatch):
    bounds = [None, -1, 0, 1, 3, 4, True, 1.0, np.int64(2)]
    items = [
        *bounds,
        ...,
        slice(0, 2, 2),
        *itertools.starmap(slice, itertools.product(bounds, bounds)),
    ]
    selections = [(), *items, *itertools.product(items, items[::7])]
    cases = list(itertools.product(selections, [(), (3,), (3, 4), (3, 0)]))
    quick = [outcome(regions.as_region, *case) for case in cases]
    assert sum(regions._of_plain_slices(*case) is not None for case in cases) > 20
    monkeypatch.setattr(regions, "_of_plain_slices", lambda *_: None)
    assert quick == [outcome(regions.as_region, *case) for case in cases]


@pytest.mark.parametrize("pair", [(0, True), (-1, 2), (2, 1), (0, 2.0), (0, 2**53), (0, 1, 2)])
def test_a_bad_interval_is_refused_in_both_forms(pair):
    for dimension in (pair, [pair]):
        with pytest.raises(anyshard.Error):
            Region([dimension])


def test_every_few_boxes_cover_a_tensor_only_if_each_element_is_held_once():
    spans = [(0, 1), (1, 2), (0, 2)]
    boxes = list(itertools.product(spans, spans))
    for chosen in itertools.chain(*(itertools.product(boxes, repeat=n) for n in range(5))):
        counts = np.zeros((2, 2), int)
        for rows, columns in chosen:
            counts[slice(*rows), slice(*columns)] += 1
        first = next((count for count in counts.flat if count != 1), None)
        found = outcome(check_cover, (2, 2), [(0, Region(box)) for box in chosen])
        assert (found and found[0]) == (first if first is None else "overlap" if first else "gap")


@pytest.mark.parametrize(
    "change",
    [
        {"role": "buffer"},
        {"trainable": False},
        {"aliases": ["v"]},
        {"attributes": {"a": 1}},
        {"shape": (3, 2)},
        {"array": np.zeros((1, 2), np.float32)},
    ],
)
def test_regions_of_one_tensor_must_say_the_same_of_it(path, change):
    first = Shard(arange(1, 2), (2, 2), region=np.s_[:1])
    second = Shard(**{"array": arange(1, 2), "shape": (2, 2), "region": np.s_[1:2], **change})
    with refused("invalid_argument", "'w'", "twice"):
        anyshard.save(path, {"w": [first, second]})
