"""A job's later saves and loads take the plans of its first, with the tensors that it has then."""

from unittest.mock import patch

import torch

import anyshard.torch
from anyshard._read.save_reader import SaveReader
from anyshard._state.matching import Matching
from anyshard._write import shares


def job(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (seed + 1))
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def round_trip(path, saved):
    loaded = job(99)
    anyshard.torch.save(path, saved)
    anyshard.torch.load(path, loaded)
    torch.testing.assert_close(*(x["model"].state_dict() for x in (loaded, saved)), rtol=0, atol=0)
    ours, theirs = (each["optimizer"].state_dict() for each in (loaded, saved))
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
    assert ours["param_groups"] == theirs["param_groups"]


def test_plans_are_kept_until_the_job_changes(tmp_path):
    round_trip(tmp_path / "first", job(0))
    with (
        patch.object(shares, "resolve_state", side_effect=AssertionError),
        patch.object(Matching, "add", side_effect=AssertionError),
        patch.object(SaveReader, "plan_stored", side_effect=AssertionError),
    ):
        round_trip(tmp_path / "second", changed := job(1))
    layer = changed["model"][0]
    layer.weight.data = layer.weight.data.T
    layer.bias.requires_grad_(False)
    round_trip(tmp_path / "third", changed)
    assert anyshard.open(tmp_path / "third").tensors["0.bias"].trainable is False
