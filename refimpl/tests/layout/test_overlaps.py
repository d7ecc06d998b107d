"""Common regions and hulls, against sets of elements."""

import math
import random

import numpy as np

from anyshard._layout.overlaps import common_regions, hull_of
from anyshard._layout.region import Region, index_at


def any_region(choose, shape):
    dims = []
    for extent in shape:
        edges = sorted(choose.choices(range(extent + 1), k=4))
        dims.append(choose.sample([edges[:2], edges[2:]], 2))
    size = math.prod(Region(dims).shape)
    return Region(dims, choose.choice([None, sorted(choose.choices(range(size + 1), k=2))]))


def elements(*regions):
    return [index_at(region, at) for region in regions for at in range(region.size)]


def test_common_regions_and_hulls_hold_the_right_elements():
    choose, met = random.Random(0), 0
    for _ in range(1000):
        shape = [6] * choose.randrange(4)
        first, second = any_region(choose, shape), any_region(choose, shape)
        common = common_regions(first, second)
        assert sorted(elements(*common)) == sorted({*elements(first)} & {*elements(second)})
        assert all(region.size for region in common)
        met += bool(common and shape)
        if both := elements(first, second):
            along = [sorted(set(dim)) for dim in np.array(both).T.tolist()]
            hull = hull_of([first, second])
            assert [[n for span in dim for n in range(*span)] for dim in hull.intervals] == along
    assert met > 100
