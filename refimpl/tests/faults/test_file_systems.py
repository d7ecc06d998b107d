"""Full disks, shared file systems, and mounts that lack what a commit needs."""

import errno
import fcntl
import os
import stat
import threading
import time

import pytest

import anyshard
from anyshard._storage import mounts
from anyshard._storage.local import LocalStore
from anyshard._storage.locks import locked
from support.faults.disk import Disk
from support.faults.scenarios import write_parts
from support.faults.suite import save_step, step_at
from support.helpers import data_files, files_under, refused


def no_room(code):
    def before(name, path):
        if name in ("open", "writev", "mkdir", "link"):
            raise OSError(code, os.strerror(code))

    return before


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_gc_frees_space_without_needing_any(top, code):
    save_step(top, 1)
    write_parts(top, "dead")
    with Disk(top).watching(no_room(code)):
        assert [each.save_id for each in anyshard.gc(top, min_age=0)] == ["dead"]
    assert not list(top.glob("dead/**/c.*"))
    with refused("missing_object"):
        anyshard.commit(top, save_id="dead", overwrite=True)
    anyshard.gc(top, min_age=0)
    assert (step_at(top), os.listdir(top / "dead")) == (1, ["zarr.json"])


def test_gc_on_a_full_disk_gives_way_to_a_commit(top, monkeypatch):
    write_parts(top, "slow")
    create = LocalStore.create

    def full(store, key, data):
        monkeypatch.setattr(LocalStore, "create", create)
        anyshard.commit(top, save_id="slow")
        raise anyshard.Error("storage", "full") from OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(LocalStore, "create", full)
    assert (anyshard.gc(top, min_age=0), step_at(top)) == ([], 2)


def test_pruning_needs_no_space(top):
    for step in (1, 2):
        save_step(top / f"step-{step}", step)
    write_parts(top / "step-1", "dead")
    with Disk(top).watching(no_room(errno.ENOSPC)):
        assert anyshard.Manager(top, keep_last=1).prune() == [1]
    assert os.listdir(top) == ["step-2"]


def test_an_overwrite_locks_a_regular_file_that_is_open_for_writing(top, monkeypatch):
    """NFS and Lustre share no other lock between machines."""
    save_step(top, 1)
    flock, seen = fcntl.flock, []

    def recording(descriptor, operation):
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        seen.append(stat.S_ISREG(os.fstat(descriptor).st_mode) and mode != os.O_RDONLY)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", recording)
    save_id = save_step(top, 2, overwrite=True)
    assert (set(seen), sorted(os.listdir(top))) == ({True}, [save_id, "zarr.json"])


def test_the_lock_excludes_though_each_holder_removes_its_file(top):
    counter = top / "counter"
    counter.write_text("0")

    def count():
        for _ in range(100):
            with locked(str(top / "lock")):
                counter.write_text(str(int(counter.read_text()) + 1))

    threads = [threading.Thread(target=count) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert (counter.read_text(), os.listdir(top)) == ("400", ["counter"])


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM])
def test_a_mount_that_cannot_commit_says_so_before_the_data(top, monkeypatch, code):
    def unsupported(*arguments):
        raise OSError(code, os.strerror(code))

    save_step(source := top / "source", 1)
    for name in ("link", "replace"):
        monkeypatch.setattr(os, name, unsupported)
    for write in (
        lambda: save_step(top / "mount", 1, progress=pytest.fail),
        lambda: anyshard.copy(source, top / "mount", progress=pytest.fail),
    ):
        with refused("storage", "cannot rename", "bucket's URL"):
            write()
        assert not files_under(top / "mount")


@pytest.mark.parametrize("how", ["its type is known", "its calls are slow"])
def test_metadata_calls_overlap_on_a_network_file_system(top, tmp_path, monkeypatch, how):
    save_id = save_step(top, 1, world_size=8, commit=False)
    kind = "nfs4" if how == "its type is known" else "novel"
    (table := tmp_path / "mounts").write_text(f"/dev/a / ext4 rw 0 0\nh:/ {top} {kind} rw 0 0\n")
    monkeypatch.setattr(mounts, "_TABLE", str(table))
    assert LocalStore(str(top / "below")).lookups == (16 if kind == "nfs4" else 1)
    assert LocalStore(str(tmp_path)).lookups == 1
    waiting, most, lstat = [], [], os.lstat

    def slow(path):
        waiting.append(path)
        time.sleep(0.01)
        most.append(len(waiting))
        waiting.pop()
        return lstat(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", slow)
        anyshard.commit(top, save_id=save_id)
    assert max(most) >= 4 and step_at(top) == 1 and len(data_files(top)) == 1
