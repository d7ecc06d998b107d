"""A module's own loading code has its say, and what it does not restore is never passed over."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import anyshard
from anyshard.torch import load, save
from support.helpers import refused
from support.resuming import WithExtra, mlp, write
from support.torch_ranks import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def with_load_hook(model, hook):
    model.register_load_state_dict_pre_hook(lambda module, entries, *_: hook(module, entries))
    return model


def test_a_load_hook_sees_the_old_weights_beside_the_new(path):
    def blend(module, entries):
        entries["weight"] = (entries["weight"] + module.weight) / 2

    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    expected = (first.weight + second.weight) / 2
    save(path, first)
    load(path, with_load_hook(second, blend))
    assert_equal(second.weight, expected)


def test_a_load_hook_can_take_old_keys_and_supply_new_ones(path):
    def upgrade(module, entries):
        entries["weight"] = entries.pop("kernel").T
        entries.setdefault("bias", torch.zeros(3))

    save(path, {"model": {"kernel": (kernel := torch.rand(2, 3))}})
    report = load(path, model := with_load_hook(nn.Linear(2, 3), upgrade))
    assert_equal([model.weight, model.bias], [kernel.T, torch.zeros(3)])
    assert report.missing == report.unused == ()


def test_what_a_hook_does_not_mend_is_refused_as_by_a_strict_load(path):
    def idle(*shape, **options):
        return with_load_hook(nn.Linear(*shape, **options), lambda *_: None)

    save(path, first := nn.Linear(2, 3))
    with refused("mismatch", "size mismatch for weight", "may have changed"):
        load(path, idle(4, 3))
    with refused("mismatch", "saved but not asked for: 'bias'"):
        load(path, idle(2, 3, bias=False))
    assert load(path, idle(2, 3, bias=False), partial=True).unused == ("bias",)

    save(path, nn.Linear(2, 3, bias=False), overwrite=True)
    with refused("mismatch", "not in the checkpoint: 'bias'"):
        load(path, idle(2, 3))
    assert load(path, idle(2, 3), strict=False).missing == ("bias",)
    with refused("mismatch", "needs 'bias'"):
        load(path, with_load_hook(first, lambda _, entries: entries["bias"]))


class Quantized(nn.Module):
    def __init__(self, entry):
        super().__init__()
        self.entry, self.scale = entry, torch.rand(2)
        self.weight = nn.Parameter(torch.rand(2), requires_grad=False)

    def _save_to_state_dict(self, entries, prefix, keep_vars):
        super()._save_to_state_dict(entries, prefix, keep_vars)
        entries[prefix + "weight.scale"] = self.entry(self)


@pytest.mark.parametrize("entry", [lambda m: m.scale, lambda m: m.weight * 2, lambda m: "nf4"])
def test_an_entry_that_cannot_be_read_back_is_fine_if_it_comes_back(path, entry):
    save(path, first := Quantized(entry))
    load(path, second := Quantized(entry))
    assert_equal(second.state_dict(), first.state_dict())


@pytest.mark.parametrize("entry", [lambda m: m.scale.clone(), lambda m: m.scale.tolist()])
def test_an_entry_that_does_not_come_back_is_refused(path, entry):
    save(path, Quantized(entry))
    with refused("mismatch", "'weight.scale'", "does not read it back"):
        load(path, Quantized(entry))
    assert load(path, Quantized(entry), strict=False).unused == ("weight.scale",)


def test_weights_that_a_state_dict_leaves_out_are_reported(path, caplog):
    def without_first():
        model = mlp()
        model.register_state_dict_post_hook(lambda _, d, *__: d.__delitem__("0.weight"))
        return model

    save(path, without_first())
    with refused("mismatch", "not in the checkpoint: '0.weight'"):
        load(path, without_first())
    load(path, without_first().requires_grad_(False))
    assert "leaves out '0.weight'" in caplog.text


def test_a_lazy_module_that_never_ran_stays_lazy(path):
    def make():
        return nn.ModuleList([nn.LazyLinear(2), nn.LazyLinear(2)])

    (first := make())[0](torch.ones(3))
    save(path, first)
    load(path, second := make())
    assert_equal(second[0].state_dict(), first[0].state_dict())
    assert second[1].has_uninitialized_params()
    with refused("mismatch", "not in the checkpoint"):
        load(path, {"other": make()})


@pytest.mark.parametrize("extra", [torch.arange(3), {"count": 2, "history": torch.ones(2)}, 7])
def test_extra_state_is_exported_as_pytorch_has_it_and_needs_a_place(path, tmp_path, extra):
    save(path, first := nn.Sequential(WithExtra(2, 2, extra=extra)))
    anyshard.export(path, tmp_path / "dcp", to="dcp")
    blank = torch.utils._pytree.tree_map(lambda each: each * 0, extra)
    state = {"model": nn.Sequential(WithExtra(2, 2, extra=blank)).state_dict()}
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    assert_equal(state["model"], first.state_dict())
    if isinstance(extra, torch.Tensor):
        anyshard.export(path, file := tmp_path / "out.safetensors", to="safetensors")
        assert_equal(load_file(file), dict(first.state_dict()))
    else:
        with pytest.warns(match="'0._extra_state' is left out"):
            anyshard.export(path, tmp_path / "out.safetensors", to="safetensors")
    with refused("mismatch", "saved but not asked for", "0._extra_state"):
        load(path, nn.Sequential(nn.Linear(2, 2)))


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("rates", 0.5 ** torch.arange(16.0), persistent=False)
        self.register_buffer("mask", torch.full((4,), -torch.inf), persistent=False)
        self.register_buffer("scratch", torch.zeros(4), persistent=False)


@pytest.mark.parametrize(("route", "junk"), [("blocking", 0.25), ("torch.save", torch.nan)])
def test_a_buffer_that_to_empty_left_unwritten_gets_a_warning(path, caplog, route, junk):
    (first := Rotary()).scratch.add_(1)
    write(route, path, {"model": first})
    load(path, Rotary())
    assert not caplog.text
    with torch.device("meta"):
        model = Rotary()
    model.to_empty(device="cpu").rates.fill_(junk)
    model.mask.fill_(-torch.inf)
    load(path, model)
    assert "'rates'" in caplog.text and "'mask'" not in caplog.text


def test_the_gradient_of_a_parameter_that_a_hook_hides_is_saved(path):
    def make():
        model = nn.Linear(2, 2)
        model.register_state_dict_post_hook(lambda _, d, *__: d.update(q=d.pop("weight") * 1))
        return with_load_hook(model, lambda _, entries: entries.update(weight=entries.pop("q")))

    (first := make())(torch.rand(2)).sum().backward()
    save(path, first, gradients=True)
    load(path, second := make())
    assert_equal(second.weight.grad, first.weight.grad)


def test_a_buffer_takes_the_saved_dtype_only_through_the_modules_own_code(path):
    def make(dtype, hook):
        model = nn.Module()
        model.register_buffer("table", torch.ones(2, dtype=dtype))
        return with_load_hook(model, hook)

    save(path, make(torch.float64, None))
    load(path, model := make(torch.half, lambda module, d: setattr(module, "table", d["table"])))
    assert model.table.dtype == torch.float64
    with refused("mismatch", "'table'", "cast=True"):
        load(path, make(torch.half, lambda *_: None))


def test_a_submodule_may_have_the_name_of_a_stateful_object(path):
    def job(seed):
        torch.manual_seed(seed)
        model = nn.ModuleDict({"scaler": nn.Linear(2, 2)})
        return {"model": model, "scaler": torch.amp.GradScaler("cpu", 2.0 + seed)}

    anyshard.torch.save(path, saved := job(0))
    anyshard.torch.load(path, loaded := job(1))
    assert_equal(*([each.state_dict() for each in state.values()] for state in (loaded, saved)))
