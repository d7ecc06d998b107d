"""Optimizer state of any algorithm: saved on three ranks, and resumed on two."""

import numpy as np
import pytest
import torch

import anyshard
from anyshard import Mesh, Optimizer, ParameterGroup, Shard, slot_name
from support.helpers import arange, assert_same, chunk, random_bits, refused, save_ranks

SHAPES = {"a": (5, 3), "b": (7, 2), "unused": (3, 2)}
TORCH = {
    "Adam": {},
    "AdamW": {"amsgrad": True},
    "SGD": {"momentum": 0.9},
    "Adagrad": {"lr_decay": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Muon": {},
    "Adafactor": {},
}


def flat(world_size):
    return Mesh(dp=world_size).flatten().pad(axis="dp").split("dp")


def rows(world_size):
    return Mesh(dp=world_size).split("dp")


def flat_cut(array, world_size, rank):
    padded = np.append(array, np.zeros(-array.size % world_size, array.dtype))
    return np.split(padded, world_size)[rank]


def slot(array, parameter, name, world_size, rank):
    local = flat_cut(array, world_size, rank)
    return Shard(local, array.shape, flat(world_size), parameter=parameter, slot=name)


def fresh(algorithm, seed):
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: torch.randn(shape, generator=generator).requires_grad_()
        for name, shape in SHAPES.items()
    }
    groups = [
        {"params": [weights["a"], weights["unused"]], "lr": 0.1 + seed},
        {"params": [weights["b"]], "lr": 0.01 + seed, "weight_decay": 0.2},
    ]
    return weights, getattr(torch.optim, algorithm)(groups, **TORCH[algorithm])


def train(weights, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        sum((weights[name] * step).sin().sum() for name in ["a", "b"][: 1 + step % 2]).backward()
        optimizer.step()


def save_torch(path, algorithm, weights, optimizer, world_size):
    names = {weight: name for name, weight in weights.items()}
    groups = {
        f"group{number}": ParameterGroup(
            [names[weight] for weight in group["params"]],
            {key: value for key, value in group.items() if key != "params"},
        )
        for number, group in enumerate(optimizer.param_groups)
    }
    states = []
    for rank in range(world_size):
        state = {}
        for name, weight in weights.items():
            array = weight.detach().numpy()
            state[name] = Shard(flat_cut(array, world_size, rank), array.shape, flat(world_size))
            for key, value in optimizer.state.get(weight, {}).items():
                if key != "step":
                    state[slot_name(name, key)] = slot(value.numpy(), name, key, world_size, rank)
        states.append(state)
    steps = {
        names[weight]: {"step": own["step"].numpy()}
        for weight, own in optimizer.state.items()
        if "step" in own
    }
    save_ranks(path, states, optimizers=Optimizer(algorithm, groups, steps))


def joined(ckpt, name, world_size):
    pieces = [ckpt.read(name, layout=rows(world_size), rank=rank) for rank in range(world_size)]
    return torch.from_numpy(np.concatenate(pieces))


@pytest.mark.parametrize("algorithm", TORCH)
def test_a_torch_optimizer_resumes_bit_for_bit(tmp_path, algorithm):
    weights, optimizer = fresh(algorithm, seed=0)
    train(weights, optimizer, [1, 2, 3])
    save_torch(tmp_path / "three", algorithm, weights, optimizer, 3)
    anyshard.reshard(tmp_path / "three", tmp_path / "two", world_size=2, fsync=False)

    ckpt = anyshard.open(tmp_path / "two")
    resumed, second = fresh(algorithm, seed=1)
    saved = ckpt.optimizers["optimizer"]
    assert saved.algorithm == algorithm
    for group, stored in zip(second.param_groups, saved.groups.values(), strict=True):
        group.update(stored.hyperparameters)
    for name, weight in resumed.items():
        weight.data.copy_(joined(ckpt, name, 2))
        state = {key: joined(ckpt, info.name, 2) for key, info in ckpt.slots(name).items()}
        state |= {key: torch.from_numpy(value) for key, value in saved.state.get(name, {}).items()}
        assert state.keys() == optimizer.state.get(weights[name], {}).keys()
        second.state[weight] = state

    train(weights, optimizer, [4, 5, 6])
    train(resumed, second, [4, 5, 6])
    for name in SHAPES:
        assert_same(resumed[name].detach().numpy(), weights[name].detach().numpy())


def test_each_slot_keeps_its_own_dtype_and_shape(path):
    """Adan's four buffers under an fp32 master, and a second optimizer of the same parameter."""
    slots = {
        "master": random_bits((5, 3), "float32", 1),
        "exp_avg": random_bits((5, 3), "bfloat16", 2),
        "exp_avg_sq": random_bits((5, 3), "float64", 3),
        "exp_avg_diff": random_bits((5, 3), "float8_e4m3fn", 4),
        "neg_pre_grad": random_bits((5, 3), "float16", 5),
        "scale": random_bits((), "float32", 6),
    }
    average = Shard(arange(5, 3), parameter="w", slot="master", optimizer="ema")
    states = [
        {"w": random_bits((5, 3), "bfloat16"), "average": average}
        | {slot_name("w", key): slot(array, "w", key, 4, rank) for key, array in slots.items()}
        for rank in range(4)
    ]
    adan = Optimizer("Adan", {"all": ParameterGroup(["w"], {"betas": (0.98, 0.92, 0.99)})})
    save_ranks(path, states, optimizers={"optimizer": adan, "ema": Optimizer("EMA")})

    ckpt = anyshard.open(path)
    assert ckpt.optimizers["optimizer"] == adan
    assert {key: info.name for key, info in ckpt.slots("w", "ema").items()} == {"master": "average"}
    assert ckpt.slots("w").keys() == slots.keys()
    for key, info in ckpt.slots("w").items():
        for rank in range(3):
            local = ckpt.read(info.name, layout=flat(3), rank=rank)
            assert_same(local, flat_cut(slots[key], 3, rank))


def test_absent_empty_and_frozen_state_stay_as_they_were(tmp_path):
    zeros, values = np.zeros(5, np.float32), arange(5, dtype=np.float32)
    held = {"a": {"m": values, "v": zeros}, "frozen_later": {"m": values}}
    trainable = {"a": True, "never": True, "empty": True, "frozen_later": False, "frozen": False}
    states = [
        {
            name: Shard(chunk(values, 2, rank), (5,), rows(2), trainable=flag)
            for name, flag in trainable.items()
        }
        | {
            slot_name(name, key): slot(array, name, key, 2, rank)
            for name, slots in held.items()
            for key, array in slots.items()
        }
        for rank in range(2)
    ]
    scalars = {"a": {"step": 7}, "empty": {"m": None}}
    save_ranks(tmp_path / "two", states, optimizers=Optimizer("", state=scalars))
    anyshard.reshard(tmp_path / "two", tmp_path / "three", world_size=3, fsync=False)

    ckpt = anyshard.open(tmp_path / "three")
    assert ckpt.optimizers["optimizer"].state == scalars
    for name, flag in trainable.items():
        assert ckpt.tensors[name].trainable is flag
        assert_same(ckpt.read(name), values)
        assert ckpt.slots(name).keys() == held.get(name, {}).keys()
    assert_same(ckpt.read(slot_name("a", "v")), zeros)
    with refused("mismatch", "not in the checkpoint", "optimizer/never/m"):
        ckpt.load_into({slot_name("never", "m"): zeros.copy()}, partial=True)


def test_groups_are_matched_by_name_across_stages(path):
    def stage(number, order):
        groups = {
            "decay": ParameterGroup([f"{number}.weight"], {"weight_decay": 0.1}),
            "no_decay": ParameterGroup([f"{number}.bias"], {"weight_decay": 0.0}),
        }
        return {"optimizers": Optimizer("AdamW", {name: groups[name] for name in order})}

    per_rank = [stage(0, ["decay", "no_decay"]), stage(1, ["no_decay", "decay"])]
    save_ranks(path, [{}, {}], per_rank=per_rank)
    groups = anyshard.open(path).optimizers["optimizer"].groups.values()
    decay = {p: group.hyperparameters["weight_decay"] for group in groups for p in group.parameters}
    assert decay == {"0.weight": 0.1, "1.weight": 0.1, "0.bias": 0.0, "1.bias": 0.0}


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"step": 8}, "disagreement", ["state of parameter 'w'", "7", "8"]),
        ({"step": 7.0}, "disagreement", ["state of parameter 'w'"]),
        ({"dtype": np.float16}, "disagreement", ["optimizer/w/m", "float16"]),
        ({"slots": ["m"]}, "gap", ["optimizer/w/v", "rank 1"]),
        ({"slots": ["m", "v", "max_v"]}, "gap", ["optimizer/w/max_v", "rank 0"]),
        ({"lr": 0.2}, "disagreement", ["hyperparameters", "0.2"]),
        ({"group": "other"}, "disagreement", ["the group of 'w'"]),
        ({"algorithm": "Adam"}, "disagreement", ["algorithm"]),
    ],
)
def test_ranks_that_disagree_are_refused(path, change, code, words):
    def part(rank, step=7, dtype=np.float32, slots="mv", lr=0.1, group="all", algorithm="AdamW"):
        state = {slot_name("w", k): slot(arange(6, dtype=dtype), "w", k, 2, rank) for k in slots}
        groups = {group: ParameterGroup(["w"], {"lr": lr})}
        return state, {"optimizers": Optimizer(algorithm, groups, {"w": {"step": step}})}

    states, per_rank = zip(part(0), part(1, **change), strict=True)
    with refused(code, *words):
        save_ranks(path, states, per_rank=per_rank)
    with refused("not_a_checkpoint"):
        anyshard.open(path)


def test_flat_arrays_are_saved_and_loaded_whole_at_any_world_size(path):
    shapes = {"a": (5, 3), "b": (), "c": (2, 4)}
    wholes = {
        key: {n: random_bits(s, np.float32, ord(n) + len(key)) for n, s in shapes.items()}
        for key in ("m", "variance")
    }

    def flat_array(key, world_size, rank):
        aligned = [np.append(a, np.zeros(-a.size % 4, a.dtype)) for a in wholes[key].values()]
        return flat_cut(np.concatenate(aligned), world_size, rank)

    def state(world_size, make):
        buffer = anyshard.FlatBuffer("bucket", Mesh(dp=world_size), shapes, axis="dp", align=4)
        return {key: anyshard.FlatShard(make(key), buffer, slot=key) for key in wholes}

    save_ranks(path, [state(3, lambda key, r=r: flat_array(key, 3, r)) for r in range(3)])
    ckpt = anyshard.open(path)
    assert_same(ckpt.read(ckpt.slots("a")["m"].name), wholes["m"]["a"])
    for world_size, atomic in [(1, False), (2, True), (5, False), (8, True)]:
        for rank in range(world_size):
            targets = state(world_size, lambda _, n=world_size: np.ones(-(-28 // n), np.float32))
            ckpt.load_into(targets, rank=rank, atomic=atomic)
            for key, target in targets.items():
                assert_same(target.array, flat_array(key, world_size, rank))
