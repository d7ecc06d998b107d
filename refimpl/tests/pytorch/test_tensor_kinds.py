"""Tensor subclasses, FP4 and lazy views."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn

import anyshard
from anyshard.torch import load, save
from support.helpers import refused
from support.resuming import ROUTES, Holder, check_resumes, flattened, mlp, write
from support.subclasses import Momentum8, Packed
from support.torch_ranks import assert_equal, needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("route", ROUTES)
def test_an_optimizer_whose_state_is_a_subclass_resumes(path, route):
    def make():
        return {"model": (model := mlp()), "optimizer": Momentum8(model.parameters())}

    check_resumes(make, route, path)


def holding(tensor):
    module = nn.Module()
    module.register_buffer("weight", tensor)
    module.register_buffer("tied", tensor)
    return module


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("levels", [127, 7])
def test_a_subclass_is_filled_in_place_and_keeps_its_context(path, route, levels):
    saved = Packed.of(torch.rand(2, 3), levels)
    write(route, path, {"model": holding(saved), "loose": saved, "object": Holder([saved])})
    model, loose = holding(Packed.of(torch.rand(2, 3))), Packed.of(torch.rand(2, 3))
    codes = model.weight.codes
    load(path, {"model": model, "loose": loose, "object": (holder := Holder([]))})
    for each in (model.weight, loose, holder.state[0]):
        assert_equal([flattened(each), each.levels], [flattened(saved), levels])
    assert model.weight.codes is codes


def test_a_plain_tensor_loads_into_a_subclass_but_not_the_reverse(path, tmp_path):
    save(path, holding(plain := torch.rand(2, 3)))
    load(path, model := holding(Packed.of(torch.rand(2, 3))))
    assert_equal(flattened(model.weight), flattened(Packed.of(plain)))
    save(path, model, overwrite=True)
    assert list(anyshard.open(path).tensors) == ["weight.codes", "weight.scale"]
    with refused("mismatch", "'weight'", "saved as a Packed"):
        load(path, holding(plain))


def fp4(start):
    return (
        torch.arange(start, start + 16, dtype=torch.uint8).view(2, 8).view(torch.float4_e2m1fn_x2)
    )


@needs_torch("2.8")
@pytest.mark.parametrize("route", ROUTES)
def test_fp4_is_stored_as_labelled_bytes(path, route):
    write(route, path, {"model": {"w": fp4(0)}, "object": Holder([fp4(1)])})
    info = anyshard.open(path).tensors["w"]
    assert (info.dtype, info.attributes["anyshard.quantized"]["shape"]) == ("uint8", [2, 16])
    load(path, state := {"model": {"w": fp4(50)}, "object": Holder([])})
    assert_equal([state["model"]["w"], *state["object"].state], [fp4(0), fp4(1)])
    with refused("mismatch", "'w'", "cannot be converted"):
        load(path, {"model": {"w": torch.zeros(2, 8)}}, cast=True)


@needs_torch("2.10")
def test_fp4_goes_through_safetensors_and_dcp(path, tmp_path):
    save_file({"w": fp4(0)}, tmp_path / "in.safetensors")
    anyshard.import_checkpoint(tmp_path / "in.safetensors", path)
    anyshard.export(path, tmp_path / "out.safetensors", to="safetensors")
    anyshard.export(path, tmp_path / "dcp", to="dcp")
    dcp.load(state := {"model": {"w": fp4(9)}}, checkpoint_id=tmp_path / "dcp")
    assert_equal([load_file(tmp_path / "out.safetensors"), state["model"]], [{"w": fp4(0)}] * 2)
    save(path, {"w": torch.zeros(2, 8, dtype=torch.uint8)}, overwrite=True)
    with refused("mismatch", "is FP4"):
        load(path, {"w": fp4(0)})


@pytest.mark.parametrize("route", ROUTES)
def test_conjugate_and_negative_views_are_saved_and_loaded_as_they_read(path, route):
    def views(start):
        memory = torch.tensor([start + 2j, 3 + start * 4j])
        return {"conj": memory.conj(), "neg": memory.clone().conj().imag, "plain": memory.clone()}

    write(route, path, {"model": views(1)})
    load(path, {"model": (loaded := views(5))})
    assert {k: v.tolist() for k, v in loaded.items()} == {
        k: v.tolist() for k, v in views(1).items()
    }


@pytest.mark.parametrize("route", ROUTES[:3])
def test_a_subclass_inside_a_subclass(path, route):
    def make():
        return Packed(torch.randint(9, (2,), dtype=torch.int8), Packed.of(torch.rand(2)), 7)

    write(route, path, {"model": mlp(), "live": (saved := make()), "new": Holder([saved])})
    assert "live.scale.codes" in anyshard.open(path).tensors
    load(path, state := {"model": mlp(), "live": make(), "new": Holder([])})
    assert_equal(
        [flattened(state["live"]), flattened(state["new"].state[0])], [flattened(saved)] * 2
    )
