"""A folder is one whole save, or the import says why not."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import anyshard
from support import rust
from support.foreign import copy_of, imported, read_safetensors
from support.helpers import refused
from support.rust import edit_record, said

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ZERO3 = "0.10.0-zero3"


@pytest.fixture
def ruda(tmp_path):
    return lambda case: rust.copied("ruda", case, tmp_path / "job")


@pytest.fixture
def boostr(tmp_path):
    return lambda case: rust.copied("boostr", case, tmp_path / "job")


def edit_tensors(file, change):
    save_file(change(read_safetensors(file)), file)


def edit_json(file, **members):
    file.write_text(json.dumps(json.loads(file.read_text()) | members))


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-9])


def dangle(file):
    file.unlink()
    file.symlink_to("../cache/0123abcd")


@pytest.mark.parametrize(("framework", "case"), [("ruda", "fsdp-adam"), ("boostr", ZERO3)])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_run_means_its_latest_step(tmp_path, path, framework, case, is_named):
    shutil.copytree(rust.saved(framework, case), tmp_path / "run/step-900")
    shutil.copytree(rust.saved(framework, case, 2), tmp_path / "run/step-1000")
    words = said(imported, tmp_path / "run", path, format=framework if is_named else None)
    assert "step-1000" in words and anyshard.open(path).world_size == 2


@pytest.mark.parametrize(
    ("framework", "case", "name"),
    [
        ("ruda", "fsdp-adam", "rank-2/.model.mpk.ruda-4100-0.tmp"),
        ("boostr", ZERO3, "rank_2/.model.safetensors.tmp-4100-0"),
    ],
)
def test_an_unfinished_write_is_named(tmp_path, path, framework, case, name):
    job = rust.copied(framework, case, tmp_path / "job")
    (job / name).write_bytes(b"half")
    with refused("invalid_source", name, "not finished"):
        imported(job, path)
    os.utime(job / name, (0, 0))  # A whole save has followed it.
    assert name in said(imported, job, path)


@pytest.mark.parametrize("case", ["dcp-fsdp2", "orbax-nnx", "deepspeed-zero1-fp32"])
def test_every_importer_names_what_it_leaves(tmp_path, path, case):
    job = copy_of(case, tmp_path)
    for name in ("ema.safetensors", "optimizer.pt.part"):
        (job / name).write_bytes(b"")
    (job / "rng.pt").symlink_to("gone")
    words = said(imported, job, path, format=case.split("-")[0])
    assert all(name in words for name in ("ema.safetensors", "optimizer.pt.part", "rng.pt"))


@pytest.mark.parametrize("name", ["model.bpk", "rust_model.ot"])
@pytest.mark.parametrize("case", ["dcp-fsdp2", "orbax-nnx", "fsdp-adam"])
def test_a_file_that_is_only_refused_hides_no_save(ruda, tmp_path, path, case, name):
    job = ruda(case) if case == "fsdp-adam" else copy_of(case, tmp_path)
    imported(job, tmp_path / "alone")
    (job / name).write_bytes(b"NRUB")
    assert f"also holds {name}" in said(imported, job, path)
    assert anyshard.diff(path, tmp_path / "alone") == []


@pytest.mark.parametrize(("framework", "case"), [("ruda", "fsdp-adam"), ("boostr", ZERO3)])
def test_steps_beside_the_chosen_weights_are_named(tmp_path, path, framework, case):
    rust.copied(framework, case, tmp_path / "run/step-900")
    save_file({"w": np.ones(1)}, tmp_path / "run/final.safetensors")
    assert "also holds step-900; not imported" in said(imported, tmp_path / "run", path)


def test_an_unfinished_write_of_another_framework_gets_a_warning(tmp_path, path):
    ((job := copy_of("dcp-fsdp2", tmp_path)) / ".metadata.tmp").write_bytes(b"half")
    assert ".metadata.tmp, of a save that did not finish" in said(imported, job, path)


def test_other_weights_beside_the_chosen_ones_are_named(boostr, tmp_path, path):
    job = boostr(ZERO3)
    shutil.copytree(rust.saved("boostr", "0.10.0-plain"), job, dirs_exist_ok=True)
    assert "also holds model.safetensors" in said(imported, job, path)
    save_file(
        {"w": np.ones(1)},
        (folder := rust.copied("ruda", "single-lion", tmp_path / "hf/old").parent)
        / "model.safetensors",
    )
    assert "old/model.mpk" in said(imported, folder, tmp_path / "other")
    assert list(anyshard.open(tmp_path / "other").tensors) == ["w"]


@pytest.mark.parametrize("damage", [cut_short, dangle, os.remove])
@pytest.mark.parametrize(
    ("framework", "case", "name"),
    [
        ("ruda", "fsdp-adamw", "rank-1/optimizer.mpk"),
        ("boostr", ZERO3, "rank_1/optimizer.safetensors"),
    ],
)
def test_faulty_moments_are_named_and_do_not_block_the_weights(
    tmp_path, path, cli, framework, case, name, damage
):
    job = rust.copied(framework, case, tmp_path / "job")
    damage(job / name)
    if (framework, damage) == ("boostr", os.remove):  # A rank with only frozen weights has none.
        assert "rank_1 has no optimizer" in said(imported, job, tmp_path / "all")
    else:
        words = cli("import", job, path, status=1).output
        assert name in words and "--exclude 'optimizer/*'" in words
    assert "matches no" not in said(imported, job, path, exclude="optimizer/*")
    anyshard.export(job, tmp_path / "w.safetensors", to="safetensors")
    weights = {k[6:]: v for k, v in rust.expected(framework, case).items() if k[:6] == "param:"}
    found = read_safetensors(tmp_path / "w.safetensors")
    assert {k: v.tobytes() for k, v in found.items()} == {
        k: v.tobytes() for k, v in weights.items()
    }


def test_stale_copies_of_moments_do_not_block_the_weights(tmp_path, path):
    source = rust.saved("boostr", "0.10.0-stale-copies")
    with refused("invalid_source", "only its owner's is current", "weights alone"):
        imported(source, path)
    assert "has a fault" in said(anyshard.export, source, tmp_path / "hf", to="huggingface")
    assert len(read_safetensors(tmp_path / "hf/model.safetensors")) == 10


def test_halves_of_two_steps_put_the_weights_in_doubt(ruda, tmp_path, path):
    def advance(item):
        for state in item[2].values():
            state["momentum"]["time"] += 100

    edit_record((job := ruda("fsdp-adam")) / "rank-0/optimizer.mpk", advance)
    with refused("invalid_source", "two saves", "102", "If you trust the weights"):
        anyshard.export(job, tmp_path / "hf", to="huggingface")
    assert "two saves" in said(imported, job, path, exclude="optimizer/*")


def test_a_plain_record_of_another_step_is_named(ruda, path):
    def zero(item):
        tensor = item["position"]["local"]["param"]
        tensor["bytes"] = bytes(len(tensor["bytes"]))

    edit_record((job := ruda("job-parts")) / "rank-1/module.mpk", zero)
    assert "another 'position'" in said(imported, job, path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state | {"__step": np.array([9.0])}, "several saves"),
        (lambda state: state | {"__step": np.array([2.5])}, "not one count"),
        (lambda state: {k: v for k, v in state.items() if k != "__step"}, "no '__step'"),
        (lambda state: {k: v[:1] for k, v in state.items()}, "another run"),
    ],
)
def test_one_ranks_optimizer_of_another_save_is_refused(boostr, path, change, words):
    edit_tensors((job := boostr(ZERO3)) / "rank_1/optimizer.safetensors", change)
    with refused("invalid_source", words):
        imported(job, path)


def test_an_optimizer_left_from_another_run_is_named(boostr, path):
    edit_json((job := boostr("0.10.0-plain")) / "training_state.json", step=500)
    assert "counts 3 steps" in said(imported, job, path)
    edit_tensors(job / "model.safetensors", lambda model: {"other": model["pos"]})
    with refused("invalid_source", "optimizer.safetensors", "another run"):
        imported(job, path, overwrite=True)


def test_metadata_that_lists_too_few_ranks_is_refused(boostr, path):
    edit_json((job := boostr(ZERO3)) / "sharding_meta.json", world_size=2)
    with refused("invalid_source", "sharding_meta.json", "rank_2 holds more"):
        imported(job, path)
    assert "rank_3" in said(imported, rust.saved("boostr", "0.10.0-stale-ranks"), path)


def test_one_rank_of_a_job_is_not_taken_for_all_of_it(path):
    rank = rust.saved("boostr", "0.10.0-tp") / "rank_1"
    assert "only the rank's own pieces" in said(imported, rank, path)
    assert anyshard.open(path).tensors["embed.weight"].shape == (4, 5)


def test_fields_that_boostr_does_not_have_are_named(boostr, path):
    edit_json((job := boostr(ZERO3)) / "sharding_meta.json", pipeline=2, version=3)
    words = said(imported, job, path)
    assert "'pipeline'" in words and "version 3" in words


def test_a_configuration_beside_boostrs_files_is_kept(boostr, tmp_path):
    ((job := boostr("0.10.0-plain")) / "config.json").write_text('{"model_type": "llama"}')
    anyshard.export(job, tmp_path / "hf", to="huggingface")
    assert json.loads((tmp_path / "hf/config.json").read_text()) == {"model_type": "llama"}


@pytest.mark.parametrize(
    ("case", "gone", "words"),
    [
        ("ddp", "rank-1", "none of rank 1"),
        ("ddp", "rank-2/optimizer.mpk", "lacks rank-2/optimizer.mpk"),
        ("zero2", "rank-2", "is of 3 ranks"),
        ("zero1", "rank-2", "is of 3 ranks"),
        ("fsdp-adam", "rank-2", "missing for 2"),
        ("job-parts", "rank-1/sampler.mpk", "lacks rank-1/sampler.mpk"),
    ],
)
def test_a_missing_rank_is_refused(ruda, path, case, gone, words):
    target = (job := ruda(case)) / gone
    shutil.rmtree(target) if target.is_dir() else target.unlink()
    with refused("invalid_source", words):
        imported(job, path)


@pytest.mark.parametrize(
    "spelling",
    [
        *("rank-{next}/{0}", "gpu{rank}/{0}", "{0}/rank_{rank:03}", "{0}.{back}"),
        *("{rank:02}/{0}", "{next}/{0}", "ckpt{rank}/{0}"),  # These could be steps.
    ],
)
def test_ranks_come_from_the_records_first(tmp_path, path, spelling):
    source = rust.saved("ruda", "fsdp-adam")
    for file in source.glob("*/*"):
        rank = int(file.parent.name[-1])
        name = spelling.format(file.stem, rank=rank, next=rank + 1, back=2 - rank)
        (target := tmp_path / f"job/{name}.mpk").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    assert imported(tmp_path / "job", path).world_size == 3
    assert anyshard.diff(path, source, tensors_only=True) == []


@pytest.mark.parametrize("case", ["fsdp-adam", "single-adamw"])
def test_folders_that_each_hold_a_whole_job_are_steps(tmp_path, path, case):
    for step in (1, 2, 3):
        (folder := tmp_path / f"run/ckpt{step}").mkdir(parents=True)
        for file in rust.saved("ruda", case).rglob("*.mpk"):
            shutil.copy(file, folder / f"{file.parent.name}-{file.name}")
    assert "ckpt3, the newest" in said(imported, tmp_path / "run", path)


def test_weights_beside_numbered_ranks_do_not_take_their_place(ruda, path):
    for folder in [*(job := ruda("fsdp-adam")).iterdir()]:
        folder.rename(job / folder.name.replace("rank", "shard"))
    save_file({"w": np.ones(1)}, job / "final.safetensors")
    assert "also holds final.safetensors" in said(imported, job, path)
    assert anyshard.open(path).world_size == 3


def test_a_rank_in_a_lone_files_name_makes_no_job(tmp_path, path):
    shutil.copy(rust.saved("ruda", "single-lion") / "model.mpk", tmp_path / "lora_rank16.mpk")
    assert imported(tmp_path / "lora_rank16.mpk", path).world_size == 1


def test_a_spare_copy_of_a_rank_is_named(ruda, path):
    shutil.copytree((job := ruda("fsdp-adam")) / "rank-0", job / "rank-0.bak")
    with refused("invalid_source", "rank-0.bak", "twice"):
        imported(job, path)


def test_a_folder_that_cannot_be_listed_is_named(ruda, path, monkeypatch):
    def listdir(folder, usual=os.listdir):
        if str(folder).endswith(("rank-2", "closed")):  # Permissions would not bind root.
            raise PermissionError(13, "Permission denied")
        return usual(folder)

    ((job := ruda("ddp")) / "closed").mkdir()
    monkeypatch.setattr(os, "listdir", listdir)
    with refused("storage", "rank-2", "Permission denied"):
        imported(job, path)
    (job / "rank-2").rename(job.with_name("away"))
    assert "job/closed cannot be read" in said(imported, job, path)


def test_a_tch_archive_is_refused_by_name(tmp_path, path):
    with zipfile.ZipFile(tmp_path / "model.ot", "w") as archive:
        for name in ("data.pkl", "constants.pkl"):
            archive.writestr(f"model/{name}", b"\x80\x02).")
    for source in (tmp_path, tmp_path / "model.ot"):
        with refused("unsupported_source", "tch-rs", ".safetensors"):
            anyshard.import_checkpoint(source, path)


def test_unpacking_reports_progress_and_follows_the_check_of_the_destination(path):
    calls, source = [], rust.saved("ruda", "recorder-gz")
    anyshard.import_checkpoint(source, path, progress=lambda *call: calls.append(call))
    assert calls[0][1] == 2 * sum(file.stat().st_size for file in source.glob("*/*"))
    assert calls == sorted(calls, key=lambda call: call[0]) and calls[-1][0] == calls[-1][1]
    with refused("exists"):
        anyshard.import_checkpoint(source, path, progress=lambda *_: pytest.fail("it has begun"))


def test_a_killed_import_leaves_nothing_unpacked(tmp_path, path):
    program = """import os, sys, anyshard
anyshard.import_checkpoint(*sys.argv[1:], progress=lambda done, _: done > 3000 and os._exit(9))"""
    (tmp_path / "spool").mkdir()
    command = [sys.executable, "-c", program, rust.saved("ruda", "recorder-gz"), path]
    done = subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path / "spool")})
    assert (done.returncode, list((tmp_path / "spool").iterdir())) == (9, [])
