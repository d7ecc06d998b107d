"""Sources that change while they are read, or that other tools have left their files in."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import anyshard
from anyshard._formats.registry import open_foreign
from anyshard._sources.source import in_batches, nbytes_of
from anyshard._storage.versions import FileVersions
from fuzz.importers import FIXTURES
from support.helpers import arange, data_files, files_under, refused, save_rows

NAMES = [
    "dcp-fsdp2",
    "deepspeed-zero1-fp32",
    "orbax-folders",
    "orbax-folders-zarr3",
    *(next(FIXTURES.glob(f"{kind}*")).name for kind in ("deepspeed-universal", "megatron")),
    next(FIXTURES.glob("orbax*/checkpoint/**/manifest.ocdbt")).relative_to(FIXTURES).parts[0],
]
MADE = ["huggingface", "boostr", "ruda", "ruda-gz"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 123456\n"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=NAMES + MADE)
def source(request, tmp_path):
    if request.param in NAMES:
        return shutil.copytree(FIXTURES / request.param / "checkpoint", tmp_path / "source")
    state = {"w": anyshard.Shard(arange(4, 2, dtype=np.float32), trainable=False)}
    anyshard.save(tmp_path / "made", state, values={"step": 1}, fsync=False)
    anyshard.export(tmp_path / "made", tmp_path / "source", to=request.param)
    return tmp_path / "source"


def content(source):
    batches = in_batches(list(source.catalog.tensors.values()), 2**20)
    buffers = [bytearray(nbytes_of(reads)) for reads in batches]
    for reads, buffer in zip(batches, buffers, strict=True):
        source.read_regions(reads, memoryview(buffer))
    return buffers


def rename_into_place(file, data):
    (new := file.with_name("next")).write_bytes(data)
    new.replace(file)


def write_and_hide_it(file, data):
    status = file.stat()
    while file.stat().st_ctime_ns == status.st_ctime_ns:  # The kernel's clock is coarse.
        file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", [rename_into_place, write_and_hide_it, lambda f, _: f.unlink()])
def test_a_read_gives_what_was_opened_or_fails(source, change):
    expected, refusals = content(open_foreign(source)), 0
    files = sorted(files_under(source).items(), key=lambda each: -len(each[1]))
    for name, data in files[:: len(files) // 8 + 1] + [f for f in files if "manifest" in f[0].name]:
        opened = open_foreign(source)
        change(source / name, bytes(len(data)))
        try:
            assert content(opened) == expected
        except anyshard.Error as error:
            assert (error.code, error.file) == ("conflict", str(source / name))
            refusals += 1
        (source / name).write_bytes(data)
    assert refusals or files[0][0].suffix == ".gz"  # That is unpacked when it is opened.


@pytest.mark.parametrize("operation", ["import", "export"])
@pytest.mark.parametrize("share", [0, 1], ids=["at once", "after the last read"])
def test_a_trainer_saves_again_during_a_conversion(tmp_path, path, operation, share):
    for name, step in (("model.safetensors", 1), ("next", 2)):
        save_file({"w": np.full(2**20, step, np.float32)}, tmp_path / name)

    def trainer(done, total):
        if done >= share * total and (tmp_path / "next").exists():
            (tmp_path / "next").replace(tmp_path / "model.safetensors")

    options = {"progress": trainer, "max_memory": "1MiB"}
    with refused("conflict", "model.safetensors", "changed"):
        if operation == "import":
            anyshard.import_checkpoint(tmp_path, path, **options)
        else:
            anyshard.export(tmp_path, path, to="dcp", **options)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_file_is_replaced_while_the_others_are_opened(tmp_path, path, monkeypatch):
    save_rows(path, {"a": arange(4), "b": arange(4)}, 1)
    anyshard.export(path, hub := tmp_path / "hub", to="huggingface", max_file_size=16)
    first, note = hub / "model-00001-of-00002.safetensors", FileVersions.note

    def noting(versions, file, status):
        if "00002-of" in file:
            rename_into_place(first, first.read_bytes())
        note(versions, file, status)

    monkeypatch.setattr(FileVersions, "note", noting)
    with refused("conflict", first):
        open_foreign(hub)


def test_a_run_may_go_on_beside_the_step_that_is_read(path, tmp_path):
    shutil.copytree(FIXTURES / "dcp-fsdp2/checkpoint", tmp_path / "run/step-1")

    def trainer(done, total):
        (tmp_path / "run/step-1/train.log").write_text(str(done))
        (tmp_path / "run/step-2").mkdir(exist_ok=True)

    anyshard.import_checkpoint(tmp_path / "run", path, progress=trainer)
    assert anyshard.diff(path, tmp_path / "run/step-1") == []


def test_what_macos_leaves_is_skipped(source, recwarn):
    expected = content(open_foreign(source))
    for folder, folders, names in list(os.walk(source)):
        for name in [".DS_Store", *(f"._{name}" for name in (*folders, *names))]:
            with open(f"{folder}/{name}", "wb") as file:
                file.write(b"\0\5\26\7\0\2\0\0Mac OS X".ljust(4096, b"\0"))
    assert content(open_foreign(source)) == expected
    assert not [each for each in recwarn if "._" in str(each.message) or "DS_" in str(each.message)]
    with refused("invalid_source", "macOS"):
        open_foreign(next(file for file in source.rglob("._*")))


def test_git_lfs_pointers_are_named(source, path):
    for name, data in files_under(source).items():
        if not data.isascii() or b"\0" in data:
            (source / name).write_text(POINTER)
    with refused("invalid_source", "git lfs pull"):
        anyshard.import_checkpoint(source, path)


@pytest.mark.parametrize("name", ["model.pt", "pytorch_model.bin", "weights"])
def test_a_lone_pointer_is_named(tmp_path, path, name):
    (tmp_path / name).write_text(POINTER)
    with refused("invalid_source", name, "git lfs pull"):
        anyshard.import_checkpoint(tmp_path / name, path)


def test_a_pointer_in_a_checkpoint_of_ours_is_named(path):
    anyshard.save(path, {"w": arange(4)}, fsync=False)
    for file in (data_files(path)[0], next(path.glob("*/*/index*/c.0")), path / "zarr.json"):
        file.write_text(POINTER)
        with pytest.raises(anyshard.Error, match="git lfs pull") as caught:
            anyshard.open(path).read("w")
        assert caught.value.file == str(file)
