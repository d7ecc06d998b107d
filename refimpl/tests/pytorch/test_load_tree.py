"""The load with no template returns what was saved."""

import argparse
import enum
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import anyshard
import anyshard.torch
from anyshard.torch import PerRank, load_tree
from support.torch_ranks import assert_equal, layers, on_ranks, take_steps, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*(only numbers|is taken for the model)")


class Stage(enum.Enum):
    WARM = 1


@dataclass
class Settings:
    width: int


class WithExtra(torch.nn.Linear):
    def get_extra_state(self):
        return {"calls": 3, "scale": torch.ones(2)}

    def set_extra_state(self, state):
        pass


def trained(kind=torch.optim.AdamW, count=2):
    model = layers(count=count)
    groups = [{"params": [p], "lr": 0.1 / n} for n, p in enumerate(model.parameters(), 1)]
    optimizer = kind(model.parameters() if kind is torch.optim.LBFGS else groups[::-1])
    take_steps(model, optimizer)
    return model, optimizer


def plain_values():
    return {
        "step": 7,
        "a.b": {"t": torch.arange(3), "deep": [{"x": torch.tensor(0.5), "y": None}, (1, 2)]},
        "best": torch.tensor(0.25),
        "empty": {},
        "kinds": [torch.bfloat16, Path("runs"), argparse.Namespace(rate=0.1)],
    }


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.LBFGS, torch.optim.NAdam])
def test_live_objects_come_back_as_their_state_dicts(tmp_path, kind):
    model, optimizer = trained(kind, count=6)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    live = {"model": model, "ema": layers(1), "adam": optimizer, "scheduler": scheduler}
    anyshard.torch.save(tmp_path, live | plain_values())
    expected = {key: dict(each.state_dict()) for key, each in live.items()}
    assert_equal(tree := load_tree(tmp_path), expected | plain_values())
    assert tree["scheduler"]["milestones"] == Counter([3])


def test_ties_and_extra_state_are_in_each_module(tmp_path):
    model, other = (torch.nn.Sequential(WithExtra(2, 2), WithExtra(2, 2)) for _ in range(2))
    model[1].weight = other[0].weight = model[0].weight
    anyshard.torch.save(tmp_path, {"model": model, "other": other})
    tree = load_tree(tmp_path)
    assert_equal(tree, {"model": dict(model.state_dict()), "other": dict(other.state_dict())})
    assert tree["model"]["1.weight"] is tree["model"]["0.weight"]


@pytest.mark.parametrize("place", ["model", "state_dict", "nested", "listed"])
def test_an_import_is_the_tree_that_torch_saved(tmp_path, place):
    model, optimizer = trained()
    weights = dict(model.state_dict())
    places = {"nested": {"a.b": {"net": weights, "n": 1}}, "listed": [weights]}
    saved = {place: places.get(place, weights), "states": [optimizer.state_dict()]}
    torch.save(saved := saved | plain_values(), tmp_path / "a.pt")
    anyshard.import_checkpoint(tmp_path / "a.pt", tmp_path / "imported")
    assert_equal(load_tree(tmp_path / "imported"), saved)
    assert_equal(load_tree(tmp_path / "a.pt", format="auto"), saved)


def test_an_import_of_two_models_keeps_them_apart(tmp_path):
    saved = {}
    for key, seed in ("actor", 0), ("critic", 1):
        model = layers(seed)
        take_steps(model, optimizer := torch.optim.Adam(model.named_parameters()))
        saved |= {key: dict(model.state_dict()), f"{key}_optimizer": optimizer.state_dict()}
    torch.save(saved, tmp_path / "a.pt")
    assert_equal(load_tree(tmp_path / "a.pt", format="auto"), saved)


def test_a_save_of_bare_arrays_loses_nothing(tmp_path):
    ones = np.ones(2, np.float32)
    state = {
        "w": ones,
        "m": anyshard.Shard(ones * 2, parameter="w", slot="moment"),
        "g": anyshard.Shard(ones * 3, parameter="w", role="gradient"),
    }
    anyshard.save(tmp_path, state, values={"model": "tiny"})
    expected = {
        "model": "tiny",
        "parameter/w": torch.ones(2),
        "g": torch.ones(2) * 3,
        "optimizer": {"state": {"w": {"moment": torch.ones(2) * 2}}, "param_groups": []},
    }
    assert_equal(load_tree(tmp_path), expected)


def test_the_jobs_own_classes_become_dicts_with_a_warning(tmp_path, caplog):
    anyshard.torch.save(
        tmp_path, {"a": [Settings(3), Stage.WARM, {Stage.WARM: 2}, torch.optim.SGD]}
    )
    stage = {"__class__": "Stage", "args": (1,)}
    assert load_tree(tmp_path)["a"] == [
        {"__class__": "Settings", "state": {"width": 3}},
        stage,
        {"__class__": "pairs", "items": [[stage, 2]]},
        {"__class__": "code", "args": ("SGD",)},
    ]
    assert "a.0, a.1, a.2" in caplog.text


def test_keys_choose_what_is_read(tmp_path):
    anyshard.torch.save(tmp_path, {"model": layers(), "best": torch.ones(2)})
    totals = set()
    tree = load_tree(tmp_path, keys=["best"], progress=lambda _, total: totals.add(total))
    assert_equal(tree, {"best": torch.ones(2)})
    assert totals == {8}
    with pytest.raises(anyshard.Error, match=r"nothing was saved under 'bets'.*'best'"):
        load_tree(tmp_path, keys=["bets"])


def test_what_a_save_adds_for_itself_does_not_show(tmp_path):
    state = {"step": 1, "huggingface_files": {"config.json": "{}"}}
    with anyshard.torch.Manager(tmp_path) as manager:
        manager.save(1, state, metric=0.5)
    assert load_tree(tmp_path / "step-1") == {"step": 1}


def save_sharded(rank, path):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(layers(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    anyshard.torch.save(path, {"model": model, "place": PerRank(rank * 10)})
    weights = {name: whole(each) for name, each in model.state_dict().items()}
    if rank:
        assert_equal(load_tree(path, rank=1), {"model": weights, "place": 10})


@pytest.mark.integration
def test_one_rank_of_a_job_reads_whole_tensors_alone(tmp_path):
    on_ranks(2, save_sharded, tmp_path)
    assert load_tree(tmp_path)["place"] == 0
    with pytest.raises(anyshard.Error, match="rank 2"):
        load_tree(tmp_path, rank=2)
