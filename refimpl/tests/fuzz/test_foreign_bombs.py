"""Other tools' files that ask for much time or memory, or point outside their folder."""

import json
import pickle
import pickletools
import shutil
import zipfile

import pytest
import torch

import anyshard
from fuzz.importers import FIXTURES
from fuzz.runner import capped
from support.helpers import refused

ONE_HASH = [pickle.dumps(n * (2**61 - 1), 2)[2:-1] + b"N" for n in range(1, 40_000)]
PICKLES = {
    "keys with one hash": b"}(" + b"".join(ONE_HASH) + b"u",
    "deep tuples": b"}K\x00)" + b"\x85" * 100_000 + b"s",
    "deep calls": b"}K\x00ca\nb\n" + b")R" * 50_000 + b"s",
}


@pytest.mark.parametrize("bomb", PICKLES)
def test_a_pickle(tmp_path, path, bomb):
    with zipfile.ZipFile(tmp_path / "state.pt", "w") as archive:
        archive.writestr("state/data.pkl", b"\x80\x02" + PICKLES[bomb] + b".")
        archive.writestr("state/version", "3\n")
    with capped(4, 2**29), pytest.raises(anyshard.Error, match=r"state\.pt"):
        anyshard.import_checkpoint(tmp_path / "state.pt", path)


def test_an_orbax_array_that_claims_a_huge_shape(tmp_path, path):
    source = shutil.copytree(FIXTURES / "orbax-folders-zarr3/checkpoint", tmp_path / "orbax")
    file = source / "params.scale/zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"shape": [2**46]}))
    with capped(4, 2**31), pytest.raises(anyshard.Error, match=r"params\.scale"):
        anyshard.import_checkpoint(source, path)


def test_an_orbax_array_that_claims_a_huge_chunk(tmp_path, path):
    source = shutil.copytree(FIXTURES / "orbax-folders/checkpoint", tmp_path / "orbax")
    file = source / "key/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chunks": [2**31 - 1]}))
    with capped(4, 2**31), pytest.raises(anyshard.Error, match="key"):
        anyshard.import_checkpoint(source, path)


def test_a_dcp_item_outside_the_folder(tmp_path, path):
    source = shutil.copytree(FIXTURES / "dcp-3x2/checkpoint", tmp_path / "dcp")
    (source / "__0_0.distcp").rename(tmp_path / "00.distcp")
    metadata = source / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__0_0.distcp", b"../00.distcp"))
    with refused("invalid_source", "outside"):
        anyshard.import_checkpoint(source, path)


def test_ranks_that_boostr_only_claims(tmp_path, path):
    meta = {"version": 2, "world_size": 2**20, "strategy": "Replicated"}
    (tmp_path / "sharding_meta.json").write_text(json.dumps(meta))
    with capped(2, 2**29), refused("invalid_source", "sharding_meta.json", "1,048,576 ranks"):
        anyshard.import_checkpoint(tmp_path, path)


def test_ranks_that_a_dcp_file_name_claims(tmp_path, path):
    source = shutil.copytree(FIXTURES / "dcp-fsdp2/checkpoint", tmp_path / "dcp")
    (source / "__2_0.distcp").rename(source / "__999999_0.distcp")
    data = (source / ".metadata").read_bytes()
    for at in [at for op, _, at in pickletools.genops(data) if op.name == "FRAME"][::-1]:
        data = data[:at] + data[at + 9 :]
    renamed = data.replace(b"\x0c__2_0.distcp", b"\x11__999999_0.distcp")
    (source / ".metadata").write_bytes(renamed)
    with capped(2, 2**29), refused("limit_exceeded", "__999999_0.distcp", "1,000,000 ranks"):
        anyshard.import_checkpoint(source, path)


@pytest.mark.parametrize(
    ("length", "chunk", "what"), [(2**28, 1, "chunks"), (2**30, 2**20, "bytes")]
)
def test_chunks_that_orbax_only_claims(tmp_path, path, length, chunk, what):
    source = shutil.copytree(FIXTURES / "orbax-folders/checkpoint", tmp_path / "orbax")
    file = source / "params.scale/.zarray"
    claim = {"shape": [length], "chunks": [chunk], "dtype": "<f4"}
    file.write_text(json.dumps(json.loads(file.read_text()) | claim))
    with capped(2, 2**31), refused("limit_exceeded", "scale", what):
        anyshard.import_checkpoint(source, path)


def test_thousands_of_views_of_one_storage(tmp_path, path):
    storage = torch.ones(2**20)
    torch.save({f"w{n}": storage[n:] for n in range(4000)}, tmp_path / "state.pt")
    with capped(4, 2**29), refused("limit_exceeded", "state.pt", "bytes of tensors"):
        anyshard.import_checkpoint(tmp_path / "state.pt", path)
