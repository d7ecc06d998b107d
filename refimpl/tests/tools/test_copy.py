"""A copy is verified, can be taken up again, and gets its root last."""

import os
import shutil

import pytest

import anyshard
from anyshard._storage.local import LocalStore
from support.helpers import (
    arange,
    assert_same,
    data_files,
    files_under,
    refused,
    rewrite,
    save_rows,
)

W = arange(64, 8)


@pytest.fixture
def source(tmp_path):
    save_rows(tmp_path / "source", {"w": W}, 3, compression="zstd")
    return tmp_path / "source"


@pytest.fixture
def written(monkeypatch):
    """The keys, in the order of their writing."""
    keys = []

    def recording(method):
        return lambda store, key, *rest: keys.append(key) or method(store, key, *rest)

    for name in ("write", "create", "swap"):
        monkeypatch.setattr(LocalStore, name, recording(getattr(LocalStore, name)))
    return keys


def flip(file):
    data = bytearray(file.read_bytes())
    data[5] ^= 1
    file.write_bytes(data)


def test_the_very_bytes_arrive_and_the_root_last(source, path, written, caplog):
    expected, reports = files_under(source), []
    save_rows(source, {"w": W}, 1, commit=False)
    (source / "tokenizer.json").touch()
    written.clear()
    save_id = anyshard.copy(source, path, progress=lambda *each: reports.append(each))
    assert files_under(path) == expected
    assert written[-2:] == [f"{save_id}/zarr.json", "zarr.json"]
    assert "also holds tokenizer.json; not copied" in caplog.text
    assert reports == sorted(reports) and reports[-1][0] == reports[-1][1]


def test_it_sends_again_only_what_is_absent_or_wrong(source, path, written):
    shutil.copytree(source, path)
    (path / "zarr.json").unlink()
    absent, cut, wrong = (data_files(path, rank)[0] for rank in range(3))
    absent.unlink()
    os.truncate(cut, 3)
    flip(wrong)
    flip(part := wrong.parents[1] / "zarr.json")  # It hides the fault in its array.
    save_id = anyshard.copy(source, path)
    sent = {absent, cut, wrong, part, path / save_id / "zarr.json", path / "zarr.json"}
    assert sorted(path / key for key in written if "declaration" not in key) == sorted(sent)
    assert files_under(path) == files_under(source)


def test_it_mends_a_finished_copy(source, path):
    save_id = anyshard.copy(source, path)
    flip(data_files(path)[0])
    flip(path / save_id / "zarr.json")
    anyshard.copy(source, path)
    assert files_under(path) == files_under(source)


@pytest.mark.parametrize("member", ["save", "manifest_sha256", None])
def test_it_mends_a_root(source, path, member):
    anyshard.copy(source, path)
    if member:
        rewrite(path / "zarr.json", lambda root: root.update({member: "0" * 64}))
    else:
        os.truncate(path / "zarr.json", 20)
    anyshard.copy(source, path)
    assert anyshard.diff(source, path) == []


def test_it_goes_on_after_gc_has_cleared_an_earlier_try(source, path):
    with pytest.raises(ZeroDivisionError):
        anyshard.copy(source, path, progress=lambda *_: 1 / 0)
    assert len(anyshard.gc(path, min_age=0)) == 1
    anyshard.copy(source, path)
    assert files_under(path) == files_under(source)


@pytest.mark.parametrize(("damage", "code"), [(flip, "corrupt"), (os.unlink, "missing_object")])
def test_a_damaged_source_never_replaces_a_good_checkpoint(source, path, damage, code):
    anyshard.save(path, {"w": W + 1})
    damage(file := data_files(source, 1)[0])
    with refused(code, file):
        anyshard.copy(source, path, overwrite=True)
    assert_same(anyshard.open(path).read("w"), W + 1)


def test_bytes_that_go_wrong_on_the_way_are_not_committed(source, path, monkeypatch):
    def progress(done, total):
        if (files := data_files(path)) and files[0].stat().st_size and not flipped:
            flipped.append(flip(files[0]))

    flipped = []
    with refused("corrupt", path, "not committed"):
        anyshard.copy(source, path, threads=1, progress=progress)
    assert not (path / "zarr.json").exists()
    anyshard.copy(source, path)
    anyshard.verify(path)


def test_another_checkpoint_is_replaced_only_if_asked(cli, source, path):
    anyshard.save(path, {"w": W + 1})
    assert "--overwrite" in cli("copy", source, path, status=2).stderr
    cli("copy", source, path, "--overwrite")
    assert anyshard.diff(source, path) == [] and len(os.listdir(path)) == 2
    assert "is the source" in cli("copy", path, f"{path}/.", "--overwrite", status=2).stderr


def test_another_save_of_the_same_id_is_left_alone(tmp_path):
    for number, name in enumerate("ab"):
        anyshard.save_part(tmp_path / name, {"w": W + number}, rank=0, world_size=1, save_id="s")
        anyshard.commit(tmp_path / name, save_id="s")
    before = files_under(tmp_path)
    with refused("conflict", "another save with the id s"):
        anyshard.copy(tmp_path / "a", tmp_path / "b", overwrite=True)
    assert files_under(tmp_path) == before


def test_a_delta_finds_the_copy_of_its_base(source, tmp_path, caplog):
    anyshard.save(tmp_path / "delta", {"lora": arange(2)}, base=source)
    anyshard.copy(tmp_path / "delta", tmp_path / "backup/delta")
    assert "its base is not copied" in caplog.text
    anyshard.copy(source, tmp_path / "backup/source")
    shutil.rmtree(source)
    assert_same(anyshard.open(tmp_path / "backup/delta").read("w"), W)


def sync_by_size(source, target):
    """As `aws s3 sync` does from a bucket to a folder."""
    for name, data in files_under(source).items():
        if not (target / name).exists() or (target / name).stat().st_size != len(data):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(data)


def test_a_sync_that_goes_by_size_gets_each_new_root(path, tmp_path):
    sizes = set()
    for step in range(20):
        anyshard.save(path, {"w": W + step}, overwrite=True, fsync=False)
        sizes.add((path / "zarr.json").stat().st_size)
        if step % 3 == 0:
            sync_by_size(path, tmp_path / "local")
            assert_same(anyshard.open(tmp_path / "local").read("w"), W + step)
    assert len(sizes) == 20


def test_a_stale_root_is_loud(path, tmp_path, caplog):
    anyshard.save(path, {"w": W})
    local = shutil.copytree(path, tmp_path / "local")
    anyshard.open(local)
    assert not caplog.text
    save_id = anyshard.save(path, {"w": W + 1}, overwrite=True)
    shutil.copytree(path / save_id, local / save_id)
    anyshard.verify(local)
    assert f"the newer save {save_id} lies beside it" in caplog.text
