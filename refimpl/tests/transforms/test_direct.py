"""Other tools' checkpoints, opened where they lie."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import anyshard
from anyshard._storage import files
from support.foreign import FIXTURES, NAMES, assert_holds_expected
from support.helpers import arange, assert_same, chunk, refused

pytestmark = pytest.mark.filterwarnings("ignore:reading", "ignore:Megatron does not save")

WEIGHT = arange(300, 512)


@pytest.fixture
def file(tmp_path):
    save_file({"w": WEIGHT, "other": -WEIGHT}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", NAMES)
def test_every_fixture_opens_in_place(name):
    assert assert_holds_expected(anyshard.open(FIXTURES / name / "checkpoint", format="auto"), name)


def test_without_the_keyword_the_error_names_it(file):
    for location, name in (file, "safetensors"), (FIXTURES / "dcp-fsdp2/checkpoint", "dcp"):
        with refused("not_a_checkpoint", name, "format='auto'"):
            anyshard.open(location)


def test_a_format_can_be_named_and_auto_takes_our_own(file, path):
    assert_same(anyshard.open(file.parent, format="safetensors").read("w"), WEIGHT)
    save_id = anyshard.save(path, {"w": WEIGHT})
    assert anyshard.open(path, format="auto").id == save_id
    with refused("invalid_argument", "'hf'", "auto", "safetensors"):
        anyshard.open(file, format="hf")
    with refused("invalid_source", "a dcp checkpoint is a folder"):
        anyshard.open(file, format="dcp")
    with refused("not_found"):
        anyshard.open(path / "absent", format="auto")


def test_a_rank_reads_only_its_share(file, monkeypatch):
    checkpoint, read_into, sizes = anyshard.open(file, format="auto"), files.read_into, []

    def counting(path, offset, buffers):
        sizes.extend(map(len, buffers))
        read_into(path, offset, buffers)

    monkeypatch.setattr(files, "read_into", counting)
    share = checkpoint.read("w", layout=anyshard.Mesh(dp=3).split("dp", 0), rank=1)
    assert_same(share, chunk(WEIGHT, 3, 1))
    assert sum(sizes) == share.nbytes


def test_copies_have_one_id_and_a_later_save_has_another(file, tmp_path):
    (tmp_path / "copy").mkdir()
    checkpoint = anyshard.open(file, format="auto")
    anyshard.open(shutil.copy(file, tmp_path / "copy"), format="auto", id=checkpoint.id)
    save_file({"w": WEIGHT + 1, "other": -WEIGHT}, file)
    with refused("conflict"):
        anyshard.open(file, format="auto", id=checkpoint.id)
    with refused("conflict", "changed while it was being read"):
        checkpoint.read("w")


def test_damage_is_found_where_the_format_has_a_checksum(tmp_path):
    import torch

    torch.save({"w": torch.from_numpy(WEIGHT)}, file := tmp_path / "model.pt")
    data = bytearray(file.read_bytes())
    data[data.index(WEIGHT[299].tobytes())] ^= 1
    file.write_bytes(data)
    with refused("corrupt", "'w'", "model.pt"):
        anyshard.open(file, format="auto").read("w", region=np.s_[:10])
