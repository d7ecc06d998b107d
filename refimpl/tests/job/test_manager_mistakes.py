"""The manager never costs a run its last good step, and never starts afresh in silence."""

import os
import shutil
import threading

import numpy as np
import pytest

import anyshard
from anyshard._storage import files
from support.helpers import data_files, files_under, refused, save_ranks
from support.steps import state_at


def saved(path, steps, **keep):
    manager = anyshard.Manager(path, **keep)
    for step in steps:
        manager.save(step, state_at(step))
    return manager


@pytest.mark.parametrize("is_restarted", [False, True])
def test_prune_after_a_rollback_counts_back_from_the_last_save(path, caplog, is_restarted):
    manager = saved(path, (900, 1000, 100, 200), keep_last=2)
    os.utime(path / "step-200/zarr.json", (2**32, 2**32))  # The kernel's clock is coarse.
    manager = anyshard.Manager(path, keep_last=2) if is_restarted else manager
    assert (manager.prune(), manager.steps()) == ([], [100, 200, 900, 1000])
    assert "step 200 was saved last" in caplog.text
    assert anyshard.Manager(path, keep_last=1).prune() == [100]


@pytest.mark.parametrize("keep", [{}, {"keep_last": 2}, {"keep_last": 1, "keep_every": 100}])
@pytest.mark.parametrize("to_come", ["zarr.json", "*/zarr.json", "*/*/param*/c.0"])
def test_a_step_that_is_being_copied_in_stays(tmp_path, keep, to_come):
    """Its files have their old times, as `aws s3 sync` and `rsync -a` leave them."""
    anyshard.save(step := tmp_path / "run/step-100", state_at(100))
    next(step.glob(to_come)).unlink()
    if to_come == "*/zarr.json":
        (step / "zarr.json").unlink()
    for name in (before := files_under(step)):
        os.utime(step / name, (0, 0))
    saved(tmp_path / "run", [200], **keep).prune()
    assert files_under(step) == before


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 1)])
def test_a_step_that_lacks_data_is_not_one_of_those_kept(path, caplog, damage):
    manager = saved(path, (1, 2, 3, 4), keep_last=3)
    damage(data_files(path / "step-3")[0])
    manager.save(5, state_at(5))
    assert manager.steps() == [2, 3, 4, 5] and "step 3 is damaged" in caplog.text
    damage(data_files(path / "step-5")[0])
    assert anyshard.Manager(path, keep_last=1).prune() == [2]


@pytest.mark.parametrize("root", [b"", b"{", b"{}", b"\0" * 200])
def test_a_step_with_a_damaged_root_can_be_saved_again(path, root):
    manager = saved(path, (20, 30))
    (path / "step-30/zarr.json").write_bytes(root)
    with pytest.raises(anyshard.Error):
        manager.save(30, state_at(31))
    with pytest.raises(ZeroDivisionError):
        manager.save(30, state_at(31), overwrite=True, progress=lambda *_: 1 / 0)
    assert manager.latest() == 30  # So a resume still fails, and does not go back.
    save_id = manager.save(30, state_at(31), overwrite=True)
    assert anyshard.open(manager.path(30)).read("w")[0] == 31
    assert sorted(os.listdir(manager.path(30))) == [save_id, "zarr.json"]


@pytest.mark.parametrize("root", ['{"zarr_format": 3, "node_type": "group"}', "notes"])
def test_another_tools_file_is_not_taken_for_a_damaged_root(path, root):
    (path / "step-1").mkdir(parents=True)
    (path / "step-1/zarr.json").write_text(root)
    with pytest.raises(anyshard.Error):
        anyshard.Manager(path).save(1, state_at(1), overwrite=True)
    assert (path / "step-1/zarr.json").read_text() == root


def test_a_step_that_a_link_names_stays(path):
    manager = saved(path, [1], keep_last=1)
    (path / "best").symlink_to("step-1")
    assert saved(path, (2, 3), keep_last=1).steps() == [1, 3]
    (path / "best").unlink()
    assert manager.prune() == [1]


def test_a_base_stays_for_a_delta_in_another_run(tmp_path):
    saved(tmp_path / "run", [1])
    anyshard.save(tmp_path / "tuning/step-1", {"lora": np.ones(2)}, base=tmp_path / "run/step-1")
    assert saved(tmp_path / "run", [2], keep_last=1).steps() == [1, 2]
    shutil.rmtree(tmp_path / "tuning")
    saved(tmp_path / "run", [3], keep_last=1)
    assert os.listdir(tmp_path / "run") == ["step-3"]


@pytest.mark.parametrize("has_arrived", [True, False], ids=["its manifest", "no manifest"])
def test_a_base_with_no_root_stays(path, has_arrived):
    manager = saved(path, [0], keep_last=2)
    for step in (10, 20):
        manager.save(step, {"lora": np.ones(2)}, base=manager.path(0))
    for file in [path / "step-0/zarr.json", *path.glob("step-0/*/zarr.json")][: 2 - has_arrived]:
        file.unlink()
    before = files_under(path)
    assert (manager.prune(), files_under(path)) == ([], before)


def test_an_idle_dead_save_of_another_step_goes_before_the_writing(path):
    manager = saved(path, [100])
    save_ranks(manager.path(200), [state_at(0)], commit=False)
    for file in path.rglob("*"):
        os.utime(file, (0, 0))
    left = []
    manager.save(150, state_at(1), progress=lambda *_: left.append([*path.glob("step-200/*/r*")]))
    assert left == [[]]


def test_a_retry_first_frees_what_the_last_try_wrote(path):
    manager = anyshard.Manager(path)
    dead = save_ranks(manager.path(1), [state_at(0)], commit=False)
    left = []
    manager.save(1, state_at(1), progress=lambda *_: left.append(list(path.glob(f"*/{dead}/r*"))))
    assert left == [[]]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_an_array_that_changes_during_a_save_is_readable(path, monkeypatch, compression):
    array, write_all, stop = np.zeros(2**20), files.write_all, threading.Event()

    def change():
        while not stop.is_set():
            np.add(array, 1, out=array)

    def after_a_change(descriptor, buffers):
        array[:] += 1
        write_all(descriptor, buffers)

    monkeypatch.setattr(files, "write_all", after_a_change)
    (thread := threading.Thread(target=change)).start()
    try:
        anyshard.Manager(path).save(1, {"w": array}, compression=compression)
    finally:
        stop.set()
        thread.join()
    anyshard.verify(path / "step-1")


@pytest.mark.parametrize(
    ("checkpoint", "given", "words"),
    [
        ("run/step-000100", "run", "step-000100"),
        ("run/step_100", "run", "step_100"),
        ("run/checkpoint-100", "run", "checkpoint-100"),
        ("run/100", "run", "at 100/zarr.json"),
        ("run/last", "run", "at last/zarr.json"),
        ("run/checkpoints/step-100", "run", "at checkpoints/step-100"),
        ("run/a/b/step-100", "run", "at a/b/step-100"),
        ("run/step-100", "run/step-100", "is a checkpoint itself"),
        ("run/step-100", "run/checkpoints", "run has;"),
        ("run/step-100", "$SCRATCH/run", "'$S'"),
        ("run/step-100", "None/run", "None"),
    ],
)
def test_starting_afresh_in_the_wrong_place_is_logged(tmp_path, caplog, checkpoint, given, words):
    anyshard.save(tmp_path / checkpoint, state_at(1), fsync=False)
    (tmp_path / given).mkdir(parents=True, exist_ok=True)
    for number in range(70):
        (tmp_path / given / f"events.{number}").touch()
    assert anyshard.Manager(tmp_path / given).resume(state_at(0)) is None
    assert words in caplog.text and "starting afresh" in caplog.text


def test_a_later_step_under_another_name_is_logged(path, caplog):
    manager = saved(path, [100])
    anyshard.save(path / "step_200", state_at(200))
    assert manager.resume(state_at(0)) == 100 and "step_200" in caplog.text


def test_a_new_run_starts_quietly(tmp_path, caplog):
    saved(tmp_path / "runs/other", [1])
    (tmp_path / "runs/new/logs").mkdir(parents=True)
    (tmp_path / "runs/new/config.yaml").touch()
    for name in ("runs/new", "runs/newer", "more/new"):
        assert anyshard.Manager(tmp_path / name).resume(state_at(0)) is None
    (tmp_path / "runs/other/4812733.out").touch()
    (tmp_path / "runs/other/20261229").mkdir()
    assert anyshard.Manager(tmp_path / "runs/other").resume(state_at(0)) == 1
    assert not caplog.text


@pytest.mark.parametrize("below", ["", "run"])
def test_a_link_to_a_disk_that_is_not_mounted(tmp_path, below):
    (tmp_path / "link").symlink_to("not-mounted")
    with refused("not_found", "link", "not-mounted"):
        anyshard.Manager(tmp_path / "link" / below).resume(state_at(0))
