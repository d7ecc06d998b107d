"""Values come back in the job's own types, even into containers that are still empty."""

import argparse
import collections
import dataclasses
import enum
import functools
import io
import pathlib
import types

import numpy as np
import pytest
import torch
from torch import nn

import anyshard
from anyshard.torch import PerRank, load, save
from support.helpers import refused
from support.resuming import ROUTES, Holder, mlp, with_optimizer, write
from support.torch_ranks import assert_equal


class Phase(enum.Enum):
    WARM, COOL = "warm", "cool"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


@dataclasses.dataclass
class Progress:
    step: int = 0
    phase: Phase = Phase.WARM
    best: torch.Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Frozen:
    rate: float = 0.0


Point = collections.namedtuple("Point", "x y")


def objects(n):
    return {
        "path": pathlib.Path(f"/data/{n}"),
        "phase": [Phase.WARM, Phase.COOL][n],
        "level": Level(n + 1),
        "progress": Progress(n, Phase.COOL if n else Phase.WARM),
        "frozen": Frozen(n / 2),
        "arguments": argparse.Namespace(rate=n / 4, out=pathlib.PurePosixPath(str(n))),
        "namespace": types.SimpleNamespace(n=n),
        "point": Point(n, 2),
        "history": [Progress(step) for step in range(1 + 2 * n)],
        "seen": {n},
        "window": collections.deque([n], 3),
        "dtype": [torch.half, torch.bfloat16][n],
        "device": torch.device("cuda", n),
    }


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("wrap", [dict, Holder])
def test_objects_are_rebuilt_from_the_jobs_types(path, route, wrap):
    write(route, path, {"model": mlp(), "extra": wrap(objects(1))})
    load(path, state := {"model": mlp(), "extra": wrap(objects(0))})
    assert_equal(getattr(state["extra"], "state", state["extra"]), objects(1))


def test_so_are_those_of_a_rank_and_the_job_keeps_its_own_objects(path):
    saved = {"counts": collections.defaultdict(int, a=1), "file": io.BytesIO(b"ab")}
    save(path, {"own": PerRank(Holder(objects(1))), "shared": Holder(saved)} | objects(1))
    fresh = {"counts": collections.defaultdict(int), "file": None}
    state = {"own": PerRank(Holder(objects(0))), "shared": Holder(fresh)} | objects(0)
    arguments = state["arguments"]
    load(path, state)
    assert_equal(state["own"].value.state, objects(1))
    assert arguments.rate == 0.25 and state["arguments"] is arguments
    assert state["shared"].state["counts"]["b"] == 0
    assert state["shared"].state["file"].read() == b"ab"


def test_a_class_that_the_job_has_no_example_of_is_refused_and_never_looked_up(path):
    save(path, {"phase": Phase.COOL, "history": [Progress()], "code": Holder({"f": len})})
    state = {"phase": None, "history": [], "code": Holder({"f": max})}
    with refused("mismatch", "'phase'", "a Phase", "'history'", "a Progress", "'len'"):
        load(path, state)
    assert state["history"] == []


def test_a_dataclass_may_hold_the_whole_job(path):
    @dataclasses.dataclass
    class Job:
        model: nn.Module
        optimizer: torch.optim.Optimizer
        progress: Progress

    first, second = (Job(*with_optimizer(mlp()).values(), Progress()) for _ in range(2))
    first.progress = Progress(3, Phase.COOL, torch.ones(2))
    save(path, {"job": first})
    load(path, {"job": second})
    assert_equal(second.model.state_dict(), first.model.state_dict())
    assert_equal(vars(second.progress), vars(first.progress))


FILLED = [
    [torch.ones(2), 3, {"k": torch.zeros(3), "n": None}],
    {"0.weight": torch.ones(2), "a": {"b.c": (torch.zeros(1), "x")}, "n": 1},
    {10: torch.ones(1), 20: 0.5},
]


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("saved", FILLED)
def test_a_container_that_is_empty_until_the_load_is_filled(path, route, saved):
    write(route, path, {"model": mlp(), "a": saved, "b": saved, "c": Holder({"v": saved})})
    empty = type(saved)()
    load(path, state := {"model": mlp(), "a": empty, "b": None, "c": Holder({"v": type(saved)()})})
    assert_equal([empty, state["b"], state["c"].state["v"]], [saved] * 3)


def test_an_empty_dict_takes_a_modules_state_dict(path):
    save(path, {"model": (first := mlp()), "ema": (average := mlp())})
    load(path, state := {"model": {}, "ema": {}})
    assert_equal(state, {"model": dict(first.state_dict()), "ema": dict(average.state_dict())})


def test_an_object_inside_a_state_dict_is_loaded_by_its_own_method(path):
    save(path, {"outer": Holder({"inner": Holder({"t": torch.ones(2), "n": 1})})})
    load(path, {"outer": (outer := Holder({"inner": (inner := Holder())}))})
    assert outer.state["inner"] is inner
    assert_equal(inner.state, {"t": torch.ones(2), "n": 1})


def test_a_rename_that_does_nothing_is_reported(path, caplog):
    save(path, {"model": mlp(), "ema": mlp()})
    load(path, mlp(), rename={"0.weight": "ema.0.weight", "0.wieght": "x"}, partial=True)
    assert "no effect for '0.wieght':" in caplog.text
    with refused("invalid_argument", "pattern '*'"):
        load(path, mlp(), rename={"*": "ema.*"})
    caplog.clear()
    anyshard.open(path).load_into({"0.bias": torch.ones(6)}, rename={"b": "0.bias"}, partial=True)
    assert "no effect for 'b':" in caplog.text
    anyshard.ReshardPlan([{"a": np.ones(1)}], [{"a": np.ones(1)}], rename={"c": "a"})
    assert "no effect for 'c':" in caplog.text


def test_a_base_that_supplies_nothing_is_reported(tmp_path, caplog):
    save(tmp_path / "base", model := mlp().requires_grad_(False))
    save(tmp_path / "delta", model, base=tmp_path / "base")
    assert not caplog.text
    save(tmp_path / "whole", nn.Sequential(model), base=tmp_path / "base")
    assert "supplies nothing" in caplog.text and "'0.0.weight'" in caplog.text


@pytest.mark.parametrize("route", ROUTES[:3])
def test_keys_scalars_partials_and_later_members_keep_their_types(path, route):
    def make(n):
        return Holder(
            {
                "by phase": {Phase.WARM: n} | ({Phase.COOL: torch.ones(1)} if n else {}),
                "points": [Point(0, 0)] * (1 + n),
                "levels": [Level.HIGH] * (1 + n),
                "rate": np.float32(n / 10),
                "rounding": functools.partial(round, ndigits=n),
            }
        )

    write(route, path, {"model": mlp(), "object": make(1)})
    load(path, {"model": mlp(), "object": (loaded := make(0))})
    expected = make(1).state
    assert loaded.state.pop("rounding").keywords == expected.pop("rounding").keywords
    assert_equal(loaded.state, expected)


def test_our_own_values_are_never_taken_for_what_an_import_made(path):
    saved = {"text": {"1": 5}, "keys": {0: 5}, "config": {"__class__": "argparse.Namespace"}}
    save(path, {"model": mlp(), "object": Holder(saved)} | saved)
    fresh = {"text": {0: 0}, "keys": [0], "config": None}
    load(path, state := {"model": mlp(), "object": Holder(dict(fresh))} | fresh)
    assert_equal([state["object"].state, {key: state[key] for key in saved}], [saved, saved])


def test_values_beside_tensors_keep_their_keys_and_tensors_their_order(path):
    saved = {"z": {"t": torch.ones(1)}, "z.mean": 1.0, 3: 1, "2": 2, "a": torch.ones(1)}
    save(path, {"best": saved, "best.score": 9})
    load(path, state := {"best": {}, "best.score": 0})
    assert_equal(state, {"best": saved, "best.score": 9})
    save(path, model := nn.Sequential(*(nn.Linear(1, 1) for _ in range(11))), overwrite=True)
    load(path, state := {"model": {}})
    assert list(state["model"]) == list(model.state_dict())


@pytest.mark.parametrize(
    ("kind", "content"), [("device", "zz"), ("deque", [[], -1]), ("set", [[1]]), ("pairs", [1])]
)
def test_a_damaged_tag_is_an_invalid_document(path, kind, content):
    anyshard.save(path, {}, values={"v": {"anyshard.torch": kind, "value": content}})
    with refused("invalid_document", "restored"):
        load(path, {"v": None})
