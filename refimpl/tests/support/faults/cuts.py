"""Stop an operation at each of its system calls."""

import itertools
import random
import shutil

from support.faults.disk import Disk, image_of, restore
from support.faults.suite import SEED, effort

PLACE = "run/checkpoint"  # Two levels, so that a first save has a folder to make above its own.


def images_after_cuts(top, run, **options):
    """What a cut could leave at each system call of `run`, and at its end."""
    disk, chance, during = Disk(top, **options), random.Random(SEED), {}

    def images():
        choices = [lambda: True, lambda: False, *[lambda: chance.random() < 0.5] * effort(1, 8)]
        return dict.fromkeys(map(disk.after_cut, choices))

    with disk.watching(lambda name, path: during.update(images())):
        run(top / PLACE)
    assert disk.after_cut(lambda: True) == image_of(top), "the model missed a change"
    return during, images()


def restored(image, top):
    shutil.rmtree(top)
    restore(image, top)
    return top / PLACE


def failing_from(number, error, *, once=False):
    calls = itertools.count()

    def before(name, path):
        call = next(calls)
        if call == number or (call > number and not once):
            before.fired = True
            raise error

    before.fired = False
    return before
