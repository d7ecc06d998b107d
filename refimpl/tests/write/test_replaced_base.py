"""A base is not replaced unnoticed, and a delta can move onto one that is equal."""

import os
import shutil

import pytest

import anyshard
from support.helpers import arange, assert_same, files_under, refused

FROZEN, LORA = arange(7, 3), arange(2)


@pytest.fixture
def base(tmp_path):
    anyshard.save(tmp_path / "models/base", {"frozen": FROZEN, "lora": LORA + 9}, fsync=False)
    return tmp_path / "models/base"


@pytest.fixture
def delta(tmp_path, base):
    anyshard.save(tmp_path / "run/step-1", {"lora": LORA}, base=base, values={"step": 1})
    return tmp_path / "run/step-1"


def assert_intact(delta, **options):
    checkpoint = anyshard.open(delta, **options)
    assert_same(checkpoint.read("frozen"), FROZEN)
    assert_same(checkpoint.read("lora"), LORA)
    assert checkpoint.values == {"step": 1}


def test_an_overwrite_keeps_the_save_while_a_delta_needs_it(base, delta, caplog):
    save_id = anyshard.save(base, {"frozen": FROZEN + 1}, overwrite=True)
    assert f"may be the base of {delta}" in caplog.text
    assert anyshard.gc(base, min_age=0) == []
    with refused("base_mismatch", "has been replaced", "base=", "rebase"):
        anyshard.open(delta)
    assert_intact(delta, base=base)
    anyshard.verify(delta, base=base)
    with refused("base_mismatch", "'frozen'", base):
        anyshard.rebase(delta, base, base=base)
    shutil.rmtree(delta)
    assert len(anyshard.gc(base, min_age=0)) == 1
    assert sorted(os.listdir(base)) == [save_id, "zarr.json"]


def test_a_run_of_deltas_leaves_one_note(base, delta):
    before = files_under(base)
    anyshard.save(delta.with_name("step-2"), {"lora": LORA}, base=base)
    assert files_under(base) == before


def test_a_resharded_delta_keeps_its_base_too(tmp_path, base, delta):
    anyshard.reshard(delta, resharded := tmp_path / "elsewhere/two", world_size=2)
    shutil.rmtree(delta)
    anyshard.save(base, {}, overwrite=True)
    assert_intact(resharded, base=base)


def test_a_base_that_is_resharded_in_place(cli, base, delta):
    anyshard.reshard(base, base, world_size=2, layout="fsdp2", overwrite=True)
    cli("rebase", delta, base)
    assert len(anyshard.gc(base, min_age=0)) == 1
    assert_intact(delta)
    assert anyshard.open(delta).tensors["frozen"].layout is None


def test_a_base_that_is_made_anew(tmp_path, base, delta):
    """Only what the delta inherits has to be equal."""
    anyshard.save(new := tmp_path / "new", {"frozen": FROZEN})
    base.rename(tmp_path / "moved")
    with refused("base_mismatch", "base=", "unchecked=True"):
        anyshard.rebase(delta, new)
    anyshard.rebase(delta, new, base=tmp_path / "moved")
    assert_intact(delta)
    anyshard.save(newer := tmp_path / "newer", {"frozen": FROZEN})
    shutil.rmtree(new)
    anyshard.rebase(delta, newer, unchecked=True)
    assert_intact(delta)


def test_what_rebase_refuses_even_unchecked(tmp_path, base, delta):
    anyshard.save(other := tmp_path / "other", {"frozen": FROZEN[:2]})
    before = files_under(delta)
    with refused("base_mismatch", "'frozen'", "shape"):
        anyshard.rebase(delta, other, unchecked=True)
    with refused("base_mismatch", "delta itself"):
        anyshard.rebase(delta, delta, unchecked=True)
    with refused("invalid_argument", "not a delta"):
        anyshard.rebase(base, other)
    assert files_under(delta) == before


def test_a_base_that_is_replaced_while_the_delta_is_saved(path, base):
    def replace_it(done, total):
        anyshard.save(base, {"frozen": FROZEN + 1}, overwrite=True)

    with refused("base_mismatch", base, "while the delta"):
        anyshard.save(path, {"lora": LORA}, base=base, progress=replace_it)
    assert not path.exists()


def test_a_job_does_not_inherit_from_a_base_that_it_never_compared(path, tmp_path):
    import torch

    import anyshard.torch

    model = torch.nn.Linear(2, 2)
    anyshard.torch.save(base := tmp_path / "base", {"model": model})
    model.weight.requires_grad_(False)

    def replace_it(done, total):
        anyshard.save(base, {"weight": arange(2, 2, dtype="float32")}, overwrite=True)

    with refused("base_mismatch", "while the delta"):
        anyshard.torch.save(path, {"model": model}, base=base, progress=replace_it)


def test_diff_takes_the_base_of_a_moved_delta(cli, tmp_path, base, delta):
    anyshard.materialize(delta, tmp_path / "whole")
    moved = delta.rename(tmp_path / "moved")
    assert "--base" in cli("diff", moved, tmp_path / "whole", status=2).stderr
    cli("diff", moved, tmp_path / "whole", "--base", base)


@pytest.mark.parametrize("hidden", ["run", "run/step-1"])
def test_a_place_that_cannot_be_read_may_hold_a_delta(tmp_path, base, delta, monkeypatch, hidden):
    def guarded(call):
        def refusing(path, *rest):
            if str(path).startswith(str(tmp_path / hidden)):
                raise PermissionError(13, "Permission denied")
            return call(path, *rest)

        return refusing

    with monkeypatch.context() as patch:
        for name in ("open", "listdir"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        anyshard.save(base, {}, overwrite=True)
        assert anyshard.gc(base, min_age=0) == []
    assert_intact(delta, base=base)


def test_a_copied_base_knows_its_copied_deltas(tmp_path, base, delta):
    for each in (delta, base):
        anyshard.copy(each, tmp_path / "backup" / each.relative_to(tmp_path))
    anyshard.save(copied := tmp_path / "backup/models/base", {}, overwrite=True)
    assert_intact(tmp_path / "backup/run/step-1", base=copied)
    with refused("invalid_argument", "its own base"):
        anyshard.copy(delta, base, overwrite=True)


@pytest.mark.parametrize("name", ["\udcff", "back\\slash"])
def test_a_base_whose_path_no_manifest_can_hold(path, tmp_path, name):
    anyshard.save(base := tmp_path / name, {"frozen": FROZEN})
    anyshard.save(path, {"lora": LORA}, base=base, values={"step": 1})
    assert_intact(path, base=base)
