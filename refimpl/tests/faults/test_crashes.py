"""A crash, a power cut or a failing disk at every system call leaves the old or the new step."""

import errno
import itertools
import os
import random
import resource
import subprocess
import sys
import time

import pytest

import anyshard
from support.faults.cuts import PLACE, failing_from, images_after_cuts, restored
from support.faults.disk import Disk, Killed, image_of
from support.faults.scenarios import (
    SCENARIOS,
    collect,
    foreign_files_remain,
    old_checkpoint,
    write_parts,
)
from support.faults.suite import SEED, effort, save_step, step_at, tensors_of
from support.helpers import files_under, random_bits, refused


def assert_recovers(path, scenario):
    """The job can go on, and gc then leaves nothing but the checkpoint and others' files."""
    found = step_at(path)
    if path.exists():
        collect(path)
        assert step_at(path) == found
    save_id = anyshard.save(path, tensors_of(4), overwrite=found is not None, threads=1)
    collect(path)
    assert step_at(path) == 4
    assert scenario.before is None or foreign_files_remain(path)
    others = {name.parts[0] for name in files_under(path)} - {save_id, "zarr.json"}
    assert others == (set() if scenario.before is None else {"config.json", "logs", "rank-00000"})


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_power_cut_at_every_system_call(top, name):
    scenario = SCENARIOS[name]
    scenario.prepare(top / PLACE)
    during, after = images_after_cuts(top, scenario.run)
    seen = set()
    for number, image in enumerate(during):
        path = restored(image, top)
        seen.add(step_at(path))
        if number % effort(4, 1) == 0:
            assert_recovers(path, scenario)
    assert seen == {scenario.before, 2}
    assert {step_at(restored(image, top)) for image in after} == {2}


def test_the_model_catches_a_writer_that_does_not_sync(top):
    old_checkpoint(top / PLACE)
    during, _ = images_after_cuts(top, lambda path: save_step(path, 2, overwrite=True, fsync=False))
    with pytest.raises(anyshard.Error):
        for image in during:
            step_at(restored(image, top))


@pytest.mark.parametrize("dying", ["rank", "commit"])
def test_a_process_dies_others_carry_on_and_then_the_power_fails(top, dying):
    """What the dead process made is visible, but the others must not take it for durable."""
    old_checkpoint(top / PLACE)
    write_parts(top / PLACE, "s", ranks=[0] if dying == "rank" else [0, 1])
    start, chance = image_of(top), random.Random(SEED)
    for number in itertools.count():
        path = restored(start, top)
        disk, before = Disk(top), failing_from(number, Killed())
        try:
            with disk.watching(before):
                if dying == "rank":
                    write_parts(path, "s", ranks=[1])
                else:
                    anyshard.commit(path, save_id="s", overwrite=True)
            break
        except Killed:
            pass
        with disk.watching(lambda name, path: None):
            if dying == "commit":
                anyshard.gc(path, min_age=0)
            elif (path / "s/rank-00001/zarr.json").exists():
                anyshard.commit(path, save_id="s", overwrite=True)
        choices = [lambda: False, *[lambda: chance.random() < 0.5] * effort(4, 30)]
        for image in set(map(disk.after_cut, choices)):
            assert step_at(restored(image, top)) in (1, 2)
    assert number > 20


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("once", effort([True], [True, False]))
def test_an_error_from_every_system_call(top, name, once):
    scenario = SCENARIOS[name]
    scenario.prepare(top / PLACE)
    start, refusals = image_of(top), 0
    for number in itertools.count():
        path = restored(start, top)
        before = failing_from(number, OSError(errno.EIO, "Input/output error"), once=once)
        try:
            with Disk(top).watching(before):
                scenario.run(path)
            assert step_at(path) == 2
        except anyshard.Error as error:
            assert (error.code, "Input/output error" in str(error)) == ("storage", True), error
            assert step_at(path) in (scenario.before, 2)
            refusals += 1
        if not before.fired:
            break
    assert refusals > 20


@pytest.mark.parametrize("name", ["save", "overwrite", "reshard", "import"])
def test_a_full_disk_gets_its_space_back(top, name):
    scenario = SCENARIOS[name]
    scenario.prepare(top / PLACE)
    start, files = image_of(top), files_under(top)
    for room in itertools.count():
        path, full = (
            restored(start, top),
            failing_from(room, OSError(errno.ENOSPC, "No space left")),
        )
        try:
            with Disk(top).watching(
                lambda name, file, full=full: name == "writev" and full(name, file)
            ):
                scenario.run(path)
            break
        except anyshard.Error as error:
            assert (error.code, "No space left" in str(error)) == ("storage", True), error
            if error.file != str(path / "zarr.json"):  # By then the save is kept, to commit again.
                assert files_under(top) == files
        assert step_at(path) == scenario.before
    assert room > 5
    assert step_at(path) == 2


def test_the_kernel_refuses_a_file_halfway(path):
    old_checkpoint(path)
    files, limits = files_under(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with refused("storage", "too large", "c.0"):
            anyshard.save(path, {"w": random_bits((200_000,), "uint8")}, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_under(path) == files


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_short_reads_and_writes(top, monkeypatch, compression):
    chance, writev, preadv = random.Random(SEED), os.writev, os.preadv

    def shortened(buffers):
        *whole, last = buffers[: chance.randint(1, len(buffers))]
        return [*whole, last[: chance.randint(1, min(len(last), 30))]]

    monkeypatch.setattr(os, "writev", lambda file, buffers: writev(file, shortened(buffers)))
    monkeypatch.setattr(os, "preadv", lambda file, into, at: preadv(file, shortened(into), at))
    for step in range(effort(5, 200)):
        save_step(top, step, overwrite=True, chunk_bytes=16, compression=compression)
        assert step_at(top) == step

    monkeypatch.setattr(os, "writev", lambda file, buffers: 0)
    with refused("storage", "no progress"):
        save_step(top, 0, overwrite=True)


@pytest.mark.parametrize("lacking", ["link", "flock"])
def test_file_systems_without_hard_links_or_locks(top, monkeypatch, lacking):
    def unsupported(*arguments):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr("os.link" if lacking == "link" else "fcntl.flock", unsupported)
    save_step(top, 1)
    with refused("exists"):
        save_step(top, 2)
    save_step(top, 3, overwrite=True)
    assert step_at(top) == 3


KEEP_OVERWRITING = """
import itertools, sys, anyshard, numpy
for step in itertools.count(int(sys.argv[2])):
    state = {name: numpy.full(250_000, step) for name in "ab"}
    anyshard.save(sys.argv[1], state, overwrite=True)
    print(step, flush=True)
"""


def test_sigkill_while_overwriting(path):
    chance, step = random.Random(SEED), 0
    for _ in range(effort(6, 200)):
        command = [sys.executable, "-c", KEEP_OVERWRITING, path, str(step + 1)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            reported = [writer.stdout.readline()]
            time.sleep(chance.uniform(0, 0.05))
            writer.kill()
            reported += writer.stdout.read().split()
        anyshard.verify(path)
        checkpoint = anyshard.open(path)
        (step,) = {*checkpoint.read("a").tolist(), *checkpoint.read("b").tolist()}
        assert step - int(reported[-1]) in (0, 1)
    save_id = anyshard.save(path, {}, overwrite=True)
    collect(path)
    assert {name.parts[0] for name in files_under(path)} == {save_id, "zarr.json"}
