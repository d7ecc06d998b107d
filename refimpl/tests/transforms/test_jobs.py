"""Transforms and other tools' files in a PyTorch job's load."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import anyshard
import anyshard.torch
from support.helpers import refused
from support.torch_ranks import assert_equal, on_ranks, state_by_name, take_steps, whole

FUSE = {"concatenate": ["gate.*", "up.*"], "to": "both.*", "sizes": [4, 4]}


class Gated(nn.Module):
    def __init__(self, fused):
        super().__init__()
        torch.manual_seed(fused)
        for name, rows in ({"both": 8} if fused else {"gate": 4, "up": 4}).items():
            self.add_module(name, nn.Linear(5, rows))

    def forward(self, inputs):
        gate, up = torch.cat([layer(inputs) for layer in self.children()], 1).chunk(2, 1)
        return gate * up


def job(fused, kind=torch.optim.AdamW):
    model = Gated(fused)
    return {"model": model, "optimizer": kind(model.parameters())}


def test_training_goes_on_in_a_model_that_fuses_two_layers(path):
    apart, fused = job(False), job(True)
    take_steps(*apart.values())
    anyshard.torch.save(path, apart)
    anyshard.torch.load(path, fused, transform=FUSE)
    for each in apart, fused:
        take_steps(*each.values())
    anyshard.torch.save(path, fused, overwrite=True)
    anyshard.torch.load(path, back := job(False), transform={"inverse": FUSE})
    torch.testing.assert_close(back["model"].state_dict(), apart["model"].state_dict())
    states = [each["optimizer"].state_dict()["state"] for each in (back, apart)]
    torch.testing.assert_close(*states)


@pytest.mark.skipif(not hasattr(torch.optim, "Adafactor"), reason="needs Adafactor")
def test_factored_moments_stop_only_a_job_that_asks_for_them(path):
    apart, fused = job(False, torch.optim.Adafactor), job(True, torch.optim.Adafactor)
    take_steps(*apart.values())
    anyshard.torch.save(path, apart)
    before = copy.deepcopy(fused["model"].state_dict())
    for strict in True, False:
        with refused("invalid_argument", "optimizer/gate.weight/", "cannot follow"):
            anyshard.torch.load(path, fused, transform=FUSE, strict=strict)
    assert_equal(fused["model"].state_dict(), before)
    anyshard.torch.load(path, fused["model"], transform=FUSE)
    assert_equal(fused["model"].both.weight[4:], apart["model"].up.weight)


def test_another_tools_file_loads_with_its_optimizer(tmp_path):
    saved, fresh = job(False), job(False)
    take_steps(*saved.values())
    torch.save({name: each.state_dict() for name, each in saved.items()}, file := tmp_path / "a.pt")
    with refused("not_a_checkpoint", "format='auto'"):
        anyshard.torch.load(file, fresh)
    with pytest.warns(UserWarning):
        anyshard.torch.load(file, fresh, format="auto")
    assert_equal(state_by_name(*fresh.values()), state_by_name(*saved.values()))


def squares(*names):
    return nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in names})


def trained(model, parameters=None):
    optimizer = torch.optim.Adam(parameters or model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.rand(4, 4)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def moment(state, layer):
    return state["optimizer"].state[state["model"][layer].weight]["exp_avg"]


def turned(pattern):
    return {"permute": pattern, "dims": [1, 0]}


@pytest.mark.filterwarnings("ignore:optimizer")
def test_numbered_state_goes_with_its_weight_into_a_model_of_another_order(tmp_path):
    saved, fresh = trained(squares("a", "b")), trained(squares("y", "x"))
    torch.save({name: each.state_dict() for name, each in saved.items()}, file := tmp_path / "a.pt")
    steps = [{"rename": "a.*", "to": "x.*"}, {"rename": "b.*", "to": "y.*"}]
    anyshard.torch.load(file, fresh, format="auto", transform=steps)
    assert_equal(moment(fresh, "x"), moment(saved, "a"))


@pytest.mark.filterwarnings("ignore:optimizer")
def test_state_whose_weight_is_not_known_is_not_left_behind(tmp_path):
    saved = trained(model := squares("a", "b"), [model.a.weight])
    model.wide = nn.Linear(4, 2, bias=False)
    torch.save({name: each.state_dict() for name, each in saved.items()}, file := tmp_path / "a.pt")
    with refused("invalid_argument", "optimizer/0/exp_avg", "'a.weight'", "does not say"):
        anyshard.torch.load(file, saved, format="auto", transform=turned("a.weight"))
    anyshard.open(file, format="auto", transform=turned("wide.weight"))
    before = whole(model.a.weight)
    anyshard.torch.load(file, model, format="auto", transform=turned("a.weight"))
    assert_equal(model.a.weight, before.T)


@pytest.mark.filterwarnings("ignore:optimizer")
def test_state_without_its_weights_wrapper_moves_with_it_or_is_refused(tmp_path):
    saved, fresh = trained(squares("a", "b")), trained(squares("a", "b"))
    weights = {f"_orig_mod.{n}": each for n, each in saved["model"].state_dict().items()}
    by_name = get_optimizer_state_dict(*saved.values())
    torch.save({"model": weights, "optimizer": by_name}, file := tmp_path / "a.pt")
    for pattern, words in ("a.weight", "matches none"), ("_orig_mod.a.weight", "does not say"):
        with refused("invalid_argument", words, "'_orig_mod.a.weight'"):
            anyshard.torch.load(file, fresh, format="auto", transform=turned(pattern))
    anyshard.torch.load(file, fresh, format="auto", transform=turned("*a.weight"))
    assert_equal(moment(fresh, "a"), moment(saved, "a").T)


def test_one_vector_for_all_parameters_cannot_follow(path):
    def loss():
        (value := model.b(model.a(torch.ones(4))).square().sum()).backward()
        return value

    (optimizer := torch.optim.LBFGS((model := squares("a", "b")).parameters(), max_iter=1)).step(
        loss
    )
    anyshard.torch.save(path, state := {"model": model, "optimizer": optimizer})
    with refused("invalid_argument", "'b.weight'", "one vector"):
        anyshard.torch.load(path, state, transform=turned("b.weight"))


@pytest.mark.parametrize(
    ("old", "new", "step"),
    [
        ("ema", "model", {"rename": "ema.*", "to": "*"}),
        ("model", "policy", {"rename": "*", "to": "policy.*"}),
        ("ema", "policy", {"rename": "ema.*", "to": "policy.*"}),
    ],
)
def test_a_load_is_strict_about_tensors_that_were_moved_to_its_key(path, old, new, step):
    anyshard.torch.save(path, {old: squares("a", "b")})
    anyshard.torch.load(path, {new: squares("a", "b")}, transform=step)
    with refused("mismatch", "b.weight", "not asked for"):
        anyshard.torch.load(path, {new: squares("a")}, transform=step)


class OwnLoading(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)


@pytest.mark.parametrize("kind", [nn.Linear, OwnLoading])
def test_new_rows_stay_as_the_job_made_them_and_start_with_no_moments(path, kind):
    small, large = nn.Linear(5, 3), kind(5, 7)
    take_steps(small, optimizer := torch.optim.Adam(small.parameters()))
    anyshard.torch.save(path, {"model": small, "optimizer": optimizer})
    made = whole(large.weight)
    state = {"model": large, "optimizer": torch.optim.Adam(large.parameters())}
    anyshard.torch.load(path, state, transform={"grow": ["weight", "bias"], "size": 7})
    assert_equal(large.weight, torch.cat([small.weight, made[3:]]))
    moment = torch.cat([optimizer.state[small.weight]["exp_avg"], torch.zeros(4, 5)])
    assert_equal(state["optimizer"].state[large.weight]["exp_avg"], moment)


def _rename_own_buffers(rank, path):
    saved, fresh = nn.Module(), nn.Module()
    saved.register_buffer("old", torch.arange(4.0).view(2, 2) + rank)
    fresh.register_buffer("new", torch.zeros(2, 2))
    anyshard.torch.save(path, saved, buffers="per_rank")
    anyshard.torch.load(path, fresh, transform={"rename": "old", "to": "new"})
    assert_equal(fresh.new, saved.old)


def test_each_ranks_own_buffer_follows_a_rename_and_nothing_else(path):
    on_ranks(2, _rename_own_buffers, path)
    with refused("invalid_argument", "'old'", "only be renamed"):
        anyshard.open(path, transform=turned("old"))


def _fuse_into_shards(rank, file, path):
    model = fully_shard(Gated(True))
    with refused("disagreement", "transform the checkpoint in different ways"):
        order = ["gate.*", "up.*"][:: -1 if rank == 2 else 1]
        anyshard.torch.load(file, model, format="auto", transform=FUSE | {"concatenate": order})
    anyshard.torch.load(file, model, format="auto", transform=FUSE)
    anyshard.torch.save(path, model)
    return whole(model.both.weight)


def test_three_ranks_load_a_file_fused_and_it_comes_back(path, tmp_path):
    model, file, back = Gated(False), tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file(model.state_dict(), file)
    for found in on_ranks(3, _fuse_into_shards, file, path):
        assert_equal(found, torch.cat([model.gate.weight, model.up.weight]))
    anyshard.export(path, back, to="safetensors", transform={"inverse": FUSE})
    assert_equal(load_file(back), load_file(file))


QKV = {
    "config": {"width": "head_dim or hidden_size / num_attention_heads"},
    "concatenate": [f"*.self_attn.{each}_proj.weight" for each in "qkv"],
    "to": "*.self_attn.qkv_proj.weight",
    "sizes": [f"num_{kind}_heads * width" for kind in ("attention", "key_value", "key_value")],
}


def _fused_smollm(rank, folder, path):
    """Phi-3's classes are Llama's with Q, K and V in one matrix, and gate and up in another."""
    from transformers import AutoConfig, Phi3Config, Phi3ForCausalLM

    settings = AutoConfig.from_pretrained(folder).to_dict()
    settings = {k: v for k, v in settings.items() if k not in ("model_type", "architectures")}
    with torch.device("meta"):
        model = Phi3ForCausalLM(Phi3Config(**settings)).bfloat16()
    for layer in [*model.model.layers, model]:
        fully_shard(layer)
    model.to_empty(device="cpu")
    anyshard.torch.load(folder, model, format="auto", transform=[QKV, GATE_UP])
    anyshard.torch.save(path, model)
    dist.barrier()
    return model.model.layers[7].self_attn.qkv_proj.weight.to_local()


GATE_UP = {
    "concatenate": ["*.gate_proj.weight", "*.up_proj.weight"],
    "to": "*.gate_up_proj.weight",
    "sizes": ["intermediate_size"] * 2,
}


@pytest.mark.download
def test_smollm2_goes_into_three_ranks_fused_and_back_bit_for_bit(path, tmp_path):
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
    original = load_file(f"{folder}/model.safetensors")
    shards = on_ranks(3, _fused_smollm, folder, path)
    parts = [original[f"model.layers.7.self_attn.{each}_proj.weight"] for each in "qkv"]
    assert_equal(torch.cat(shards), torch.cat(parts))
    back = {"inverse": [QKV, GATE_UP]}
    anyshard.export(path, tmp_path / "hf", to="huggingface", transform=back, config=folder)
    exported = load_file(tmp_path / "hf/model.safetensors")
    head = exported.pop("lm_head.weight", original["model.embed_tokens.weight"])  # It is tied.
    assert_equal(head, original["model.embed_tokens.weight"])
    assert_equal(exported, original)


@pytest.mark.parametrize("option", [{"transform": "hf-to-torchtitan"}, {"config": "config.json"}])
def test_a_resume_takes_no_transform_even_at_the_first_launch(path, option):
    manager, state = anyshard.torch.Manager(path), {"model": nn.Linear(2, 2)}
    for step in (1, 2):
        with refused("invalid_argument", f"no {min(option)}=", "anyshard.torch.load"):
            manager.resume(state, **option)
        manager.save(step, state)
