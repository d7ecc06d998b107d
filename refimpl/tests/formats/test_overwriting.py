"""An export replaces an earlier export's files, and nothing else."""

import os
import shutil

import numpy as np
import pytest
import zarr

import anyshard
from fuzz.importers import FIXTURES
from support.helpers import arange, files_under, refused, save_rows

W = arange(4, 2, dtype=np.float32) / 3

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


@pytest.mark.parametrize(
    ("source", "destination", "to"),
    [
        ("hf/model.safetensors", "hf", "huggingface"),
        ("hf", "hf/model.safetensors", "safetensors"),
        ("hf", "link/model.safetensors", "safetensors"),
        ("link/model.safetensors", "run/../hf", "huggingface"),
        ("shards/model.safetensors.index.json", "shards", "huggingface"),
        ("shards", "shards/model-00002-of-00002.safetensors", "safetensors"),
        ("cache/model.safetensors", "hf", "huggingface"),
        ("cache/model.safetensors", "cache", "huggingface"),
        ("hf", "absent/../hf/model.safetensors", "safetensors"),
        ("base", "absent/../base/zarr.json", "safetensors"),
        ("run", "run/step-100", "dcp"),
        ("run", "run/step-100/.metadata", "safetensors"),
        ("delta", "base", "zarr"),
        ("delta", "base/zarr.json", "safetensors"),
        ("base", "base/s/rank-00000/zarr.json", "safetensors"),
    ],
)
def test_it_never_replaces_a_file_that_it_reads(tmp_path, monkeypatch, source, destination, to):
    monkeypatch.chdir(tmp_path)
    anyshard.save_part("base", {"w": W, "v": W}, rank=0, world_size=1, save_id="s", fsync=False)
    anyshard.commit("base", save_id="s")
    anyshard.save("delta", {"l": W}, base="base", fsync=False)
    anyshard.export("base", "hf", to="huggingface")
    anyshard.export("base", "shards", to="huggingface", max_file_size=W.nbytes)
    anyshard.export("base", "run/step-100", to="dcp")
    os.symlink("hf", "link")
    os.mkdir("cache")
    os.symlink("../hf/model.safetensors", "cache/model.safetensors")
    before = files_under(tmp_path)
    with refused("invalid_argument", "is the source"):
        anyshard.export(source, destination, to=to, cast="bfloat16", overwrite=True)
    assert files_under(tmp_path) == before


def test_a_copy_made_of_hard_links_is_not_the_source(path, tmp_path):
    anyshard.save(path, {"w": W}, fsync=False)
    anyshard.export(path, hub := tmp_path / "hf", to="huggingface")
    copy = shutil.copytree(hub, tmp_path / "copy", copy_function=os.link)
    anyshard.export(hub, copy, to="huggingface", cast="bf16", overwrite=True)
    assert anyshard.diff(path, hub, tensors_only=True) == [] != anyshard.diff(hub, copy)


@pytest.mark.parametrize("length", [60, 240])
def test_exports_whose_long_names_differ_only_at_the_end(path, tmp_path, length):
    anyshard.save(path, {"w": W}, fsync=False)
    one, other = (tmp_path / f"{'x' * length}{number}" for number in (1, 2))
    anyshard.export(path, one, to="dcp", progress=lambda *_: anyshard.export(path, other, to="dcp"))
    assert files_under(one) == files_under(other)


@pytest.mark.parametrize("name", ["deepspeed-zero1-fp32", "orbax-folders", "dcp-fsdp2"])
def test_every_importer_knows_its_files(tmp_path, name):
    source = shutil.copytree(FIXTURES / name / "checkpoint", tmp_path / name)
    largest = max(files_under(source).items(), key=lambda each: len(each[1]))[0]
    with refused("invalid_argument", "is the source"):
        anyshard.export(source, source / largest, to="safetensors", overwrite=True)


@pytest.mark.parametrize(
    ("to", "mine"),
    [
        ("huggingface", ["tokenizer.json", "model-00001-of-00009.safetensors"]),
        ("dcp", ["notes.distcp", "__7_0.distcp"]),
        ("zarr", ["g/adam.py", "g/w/notes.txt", "old/notes.txt"]),
        ("boostr", ["rank_0/log.txt", "rank_2/log.txt", "rank_9/log.txt"]),
        ("ruda", ["rank-0/log.txt", "rank-2/scheduler.mpk", "rank-9/log.txt"]),
    ],
)
def test_the_old_export_goes_and_the_users_files_stay(tmp_path, to, mine):
    state = {name: anyshard.Shard(W, trainable=False) for name in ("g/w", "old")}
    anyshard.save(tmp_path / "one", state, values={"step": 1}, fsync=False)
    layout = "flat" if to == "ruda" else "fsdp2"
    for name, world_size in (("old", 3), ("new", 2)):
        anyshard.reshard(tmp_path / "one", tmp_path / name, world_size=world_size, layout=layout)
    small = {"max_file_size": W.nbytes} if to in ("huggingface", "dcp") else {}
    anyshard.export(tmp_path / "old", out := tmp_path / "out", to=to, **small)
    anyshard.export(tmp_path / "new", fresh := tmp_path / "fresh", to=to, select="g/w")
    put(out, *mine)
    put(fresh, *mine)
    anyshard.export(tmp_path / "new", out, to=to, select="g/w", overwrite=True)
    assert files_under(out) == files_under(fresh)


def test_a_zarr_export_keeps_arrays_and_exports_that_were_put_in_it(path, tmp_path):
    anyshard.save(path, {"w": W}, fsync=False)
    anyshard.export(path, out := tmp_path / "out", to="zarr")
    anyshard.export(path, out / "earlier", to="zarr")
    zarr.open_group(out, mode="r+").create_array("norms", data=arange(3))
    before = files_under(out)
    anyshard.export(path, out, to="zarr", overwrite=True)
    assert files_under(out) == before
    with refused("exists", "norms/zarr.json", "no earlier export"):
        anyshard.export(path, out, to="zarr", rename={"w": "norms"}, overwrite=True)
    assert files_under(out) == before


@pytest.mark.parametrize("obstacle", ["checkpoint", "file", "link"])
def test_what_is_in_the_way_is_named_before_any_data_is_read(path, tmp_path, obstacle):
    anyshard.save(path, {"params/w": W}, fsync=False)
    put(tmp_path, "out/notes.txt", "elsewhere/w/zarr.json")
    if obstacle == "checkpoint":
        anyshard.save(tmp_path / "out/params", {"w": W}, fsync=False)
    elif obstacle == "file":
        put(tmp_path, "out/params")
    else:
        (tmp_path / "out/params").symlink_to(tmp_path / "elsewhere")
    before = files_under(tmp_path)
    with refused("exists", "out/params"):
        anyshard.export(path, tmp_path / "out", to="zarr", overwrite=True, progress=pytest.fail)
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("exists", [True, False])
def test_it_is_written_on_the_disk_of_the_destination(path, tmp_path, top, exists):
    """`top` is on another file system, where there is shared memory."""
    save_rows(path, {"w": W}, 2)
    (tmp_path / "small").mkdir()
    (link := tmp_path / "small/out").symlink_to(top if exists else top / "new")

    def progress(done, total):
        assert (os.listdir(link.parent), len(os.listdir(top))) == (["out"], 1)

    anyshard.export(path, link, to="huggingface", overwrite=True, progress=progress)
    assert link.is_symlink() and anyshard.diff(path, link, tensors_only=True) == []


@pytest.mark.parametrize("text", ["", '{"model_type": "gpt2",}', "[]"])
def test_a_config_that_transformers_cannot_read(path, tmp_path, text):
    anyshard.save(path, {"w": W}, values={"huggingface_files": {"config.json": text}})
    (config := tmp_path / "config.json").write_text(text)
    with refused("invalid_argument", config, "JSON"):
        anyshard.export(path, tmp_path / "hf", to="huggingface", config=config)
    with pytest.warns(UserWarning, match="cannot read the config.json"):
        anyshard.export(path, tmp_path / "hf", to="huggingface")
