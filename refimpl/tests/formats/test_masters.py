"""Masters are held against their weights, whatever the format."""

import warnings

import numpy as np
import pytest

import anyshard
from support.foreign import FIXTURES, as_numpy, flip_bit, imported
from support.helpers import assert_same, refused

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:Megatron does not save", "ignore:torch.distributed"
)

SHIFTED = FIXTURES / "megatron-distopt-fully-reshardable-shifted/checkpoint"
EMBEDDING = "embedding.word_embeddings.weight"
RATE = 1e-3
MASTER = 0.02 * torch.randn(300, 70, generator=torch.Generator().manual_seed(0))
SIGNS = MASTER.flip(0).sign()


def state_of(weight, master, slot="fp32_master"):
    state = {"w": {slot: master, "exp_avg": SIGNS, "exp_avg_sq": SIGNS.abs(), "step": 1}}
    groups = [{"params": ["w"], "lr": RATE}]
    return {"model": {"w": weight}, "optim": {"state": state, "param_groups": groups}}


def saved(tmp_path, *arguments):
    torch.save(state_of(*arguments), tmp_path / "state.pt")
    return tmp_path / "state.pt"


def rounded_at_random(master):
    noise = torch.randint(2**16, master.shape, generator=torch.Generator().manual_seed(1))
    return ((master.view(torch.int32) + noise.int()) & -(2**16)).view(torch.float32).bfloat16()


def with_row(tensor, row):
    return torch.cat([tensor[:150], torch.as_tensor(row).expand(5, 70).to(tensor), tensor[155:]])


FLOAT8 = (MASTER * 4096).to(torch.float8_e4m3fn)
SOUND = {
    "bfloat16": (MASTER.bfloat16(), MASTER),
    "float16 that underflows": ((MASTER / 2**20).half(), MASTER / 2**20),
    "float16 that overflows": ((MASTER * 2**22).half(), MASTER * 2**22),
    "stochastic rounding": (rounded_at_random(1 + MASTER / 64), 1 + MASTER / 64),
    "scaled float8": (FLOAT8, MASTER),
    "float8 that was saved as bfloat16": ((FLOAT8.float() / 4096).bfloat16(), MASTER),
    "a step apart": (MASTER.bfloat16(), MASTER + RATE * SIGNS),
    "a step from zero": (torch.zeros_like(MASTER), RATE * SIGNS),
    "the second step": (RATE * SIGNS, RATE * (SIGNS + MASTER.sign())),
    "pruned": (MASTER * (SIGNS > 0), MASTER),
    "diverged": (with_row(MASTER, np.nan).bfloat16(), with_row(MASTER, np.nan)),
    "a clamped scalar": (torch.tensor([4.6]), torch.tensor([9.0])),
    "only the bits that bfloat16 lacks": (MASTER.bfloat16(), MASTER.view(torch.int32).short()),
}
UNSOUND = {
    "shifted": (MASTER.bfloat16(), MASTER.flatten().roll(64).view_as(MASTER)),
    "another norm's": ((1 + MASTER).bfloat16(), 1 + MASTER.flip(0)),
    "a few rows of another save": (MASTER.half(), with_row(MASTER, MASTER[0])),
    "zeros": (MASTER, with_row(MASTER, 0.0)),
    "not numbers": (MASTER, with_row(MASTER, np.nan)),
    "float8": (FLOAT8, MASTER.flip(0)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_run_raises_no_alarm(tmp_path, path, name):
    checkpoint = imported(saved(tmp_path, *SOUND[name]), path)
    assert_same(checkpoint.read("optimizer/w/fp32_master"), as_numpy(SOUND[name][1]))


@pytest.mark.parametrize("name", UNSOUND)
def test_unrelated_masters_are_refused(tmp_path, path, name):
    with refused("corrupt", "optimizer/w/fp32_master", "state.pt", "exclude='optimizer/*'"):
        imported(saved(tmp_path, *UNSOUND[name]), path)
    assert not path.exists()


def test_a_script_may_have_its_own_name_for_them(tmp_path, path):
    dcp.save(state_of(*UNSOUND["shifted"], "master_param"), checkpoint_id=tmp_path / "dcp")
    with refused("corrupt", "optimizer/w/master_param"):
        imported(tmp_path / "dcp", path)


@pytest.mark.parametrize("to", ["boostr", "dcp", "megatron", "ruda"])
def test_a_format_that_we_write_is_checked_too(tmp_path, path, to):
    weight, master = map(as_numpy, UNSOUND["shifted"])
    slots = {"fp32_master": master, "exp_avg": master, "exp_avg_sq": master}
    state = {
        anyshard.slot_name("w", slot): anyshard.Shard(array, parameter="w", slot=slot)
        for slot, array in slots.items()
    }
    group = anyshard.ParameterGroup(["w"], {"lr": RATE})
    optimizer = anyshard.Optimizer("AdamW", {"0": group}, {"w": {"step": 1}})
    anyshard.save(path, state | {"w": weight}, optimizers={"optimizer": optimizer})
    with warnings.catch_warnings(action="ignore"):
        anyshard.export(path, tmp_path / "theirs", to=to)
    finding = "master copies are not their weights"
    with pytest.warns(match=finding) if to == "ruda" else refused("corrupt", finding):
        imported(tmp_path / "theirs", tmp_path / "again")


def test_one_weight_among_many_is_a_warning_except_in_megatrons_files(tmp_path, path):
    state = state_of(*UNSOUND["shifted"])
    for name in "abcdefgh":
        state["model"][name] = MASTER.bfloat16()
        state["optim"]["state"][name] = {"fp32_master": MASTER.clone(), "step": 1}
        state["optim"]["param_groups"][0]["params"].append(name)
    torch.save(state, tmp_path / "state.pt")
    with pytest.warns(
        UserWarning, match="1 of 9 master copies are not their weights: those of 'w'"
    ):
        imported(tmp_path / "state.pt", path)
    anyshard.export(path, tmp_path / "megatron", to="megatron")
    with refused("corrupt", "1 of 9"):
        imported(tmp_path / "megatron", tmp_path / "again")


def test_a_damaged_file_is_named_as_that(tmp_path, path):
    file = saved(tmp_path, *UNSOUND["shifted"])
    flip_bit(file, as_numpy(UNSOUND["shifted"][1][100]).tobytes())
    with refused("corrupt", "do not match their CRC"):
        imported(file, path)


def test_the_weights_are_still_to_be_had(tmp_path, path):
    with refused("corrupt", "7 of 8 master copies are not their weights"):
        anyshard.export(SHIFTED, tmp_path / "dcp", to="dcp")
    weights = imported(SHIFTED, path, exclude="optimizer/*")
    assert {info.role for info in weights.tensors.values()} == {"parameter"}
    written = anyshard.export(SHIFTED, tmp_path / "w.safetensors", to="safetensors")
    assert written == list(weights.tensors)


def test_moments_without_their_masters_come_with_a_warning(path):
    with pytest.warns(UserWarning, match="may be corrupt, since 7 of 8 master copies"):
        checkpoint = imported(SHIFTED, path, exclude="*/fp32_master")
    assert {info.slot for info in checkpoint.tensors.values()} == {None, "exp_avg", "exp_avg_sq"}


def test_a_load_in_place_gets_weights_and_no_state():
    checkpoint = anyshard.open(SHIFTED, format="auto")
    for slot in ("exp_avg", "fp32_master"):
        with refused("corrupt", "master copies are not their weights"):
            checkpoint.read(anyshard.slot_name(EMBEDDING, slot))
        assert checkpoint.read(EMBEDDING).shape == (61, 18)
