"""Packed weights are cut by storage word, and their components stay together."""

from dataclasses import replace

import numpy as np
import pytest

import anyshard
from anyshard import Mesh, Quantized, Shard
from anyshard._documents.schemes import SCHEMES
from support.helpers import assert_same, random_bits, refused, save_ranks
from support.rust import read_record

AWQ = Quantized("q", "awq", (8, 16), ["qweight", "qzeros", "scales"], {"group_size": 4})
NF4 = Quantized("k", "nf4", (3, 5), ["packed", "scales", "codebook"], {"block_size": 4})
WORDS = {
    "q": {
        "qweight": ((8, 2), "int32"),
        "qzeros": ((2, 2), "int32"),
        "scales": ((2, 16), "float16"),
    },
    "k": {"packed": ((8,), "uint8"), "scales": ((4,), "float32"), "codebook": ((16,), "float32")},
}


def words(weight, component):
    return random_bits(*WORDS[weight.name][component], seed=len(component))


def state_of(weight, layout=None, rank=0):
    return {
        f"{weight.name}.{each}": anyshard.cut(
            words(weight, each), layout or Mesh(dp=1), rank=rank, attributes=weight.attributes(each)
        )
        for each in weight.components
    }


def flat(world_size):
    return Mesh(dp=world_size).flatten().pad(axis="dp").split("dp")


def test_words_and_labels_survive_cuts_inside_a_group(tmp_path):
    states = [state_of(AWQ, flat(3), rank) | state_of(NF4, flat(3), rank) for rank in range(3)]
    save_ranks(tmp_path / "three", states)
    anyshard.reshard(tmp_path / "three", tmp_path / "five", world_size=5, fsync=False)
    anyshard.save(tmp_path / "adapter", {"lora": np.ones(2)}, base=tmp_path / "five")

    ckpt = anyshard.open(tmp_path / "adapter")
    assert [weight for weight, _ in ckpt.quantized.values()] == [AWQ, NF4]
    for weight, tensors in ckpt.quantized.values():
        assert tuple(tensors) == weight.components
        for component, info in tensors.items():
            expected = words(weight, component).ravel()
            pieces = [ckpt.read(info.name, layout=flat(5), rank=rank) for rank in range(5)]
            assert_same(np.concatenate(pieces)[: expected.size], expected)


def test_new_owners_keep_the_components_together(tmp_path):
    mesh = Mesh(dp=2)
    save_ranks(
        tmp_path / "two", [state_of(AWQ, mesh.own("dp", 0)), state_of(NF4, mesh.own("dp", 1), 1)]
    )
    anyshard.reshard(tmp_path / "two", tmp_path / "six", world_size=6, rebalance=True, fsync=False)
    for _, tensors in anyshard.open(tmp_path / "six").quantized.values():
        assert len({info.layout for info in tensors.values()}) == 1


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({}, ["'q'", "lacks 'scales'"]),
        (AWQ.attributes("qzeros"), ["q.scales", "'qzeros' to be int32"]),
        (
            replace(AWQ, settings={"group_size": 4, "v": 2}).attributes("scales"),
            ["q.scales", "'v'"],
        ),
        ({"anyshard.quantized": "awq"}, ["q.scales", "must be a map"]),
    ],
)
def test_an_incomplete_or_inconsistent_weight_is_not_committed(path, attributes, words):
    state = state_of(AWQ)
    state["q.scales"] = replace(state["q.scales"], attributes=attributes)
    with refused("invalid_argument", *words):
        anyshard.save(path, state)
    assert not path.exists()


def test_a_component_is_one_tensor(path):
    state = state_of(AWQ)
    with refused("invalid_argument", "'q.qzeros' is the 'qzeros'"):
        anyshard.save(path, state | {"again": state["q.qzeros"]})


def test_a_load_refuses_other_settings_and_never_casts_words(path):
    anyshard.save(path, state_of(AWQ))
    ckpt = anyshard.open(path)
    assert ckpt.check(state_of(AWQ)) == []
    with refused("mismatch", "q.qweight", "'group_size': 8"):
        ckpt.load_into(state_of(replace(AWQ, settings={"group_size": 8})))
    with refused("mismatch", "q.qweight", "packed words"):
        ckpt.load_into({"q.qweight": Shard(np.zeros((8, 2), np.int64))}, partial=True, cast=True)


@pytest.mark.parametrize(
    ("weight", "component", "shape", "dtype"),
    [
        (AWQ, "qweight", (2, 8), "int32"),
        (AWQ, "qweight", (8, 2), "uint8"),
        (AWQ, "qzeros", (8, 2), "int32"),
        (AWQ, "scales", (2, 2), "float16"),
        (AWQ, "scales", (2, 16), "float64"),
        (replace(AWQ, components=[*AWQ.components, "bias"]), "bias", (8,), "float16"),
        (NF4, "packed", (7,), "uint8"),
        (NF4, "packed", (8,), "int8"),
        (NF4, "scales", (3,), "float32"),
        (NF4, "scales", (4,), "float16"),
        (NF4, "codebook", (15,), "float32"),
        (replace(NF4, components=[*NF4.components, "bias"]), "bias", (5,), "float32"),
    ],
)
def test_a_component_must_fit_its_scheme(path, weight, component, shape, dtype):
    array, label = np.zeros(shape, dtype), weight.attributes(component)
    state = {"t": anyshard.cut(array, flat(3), rank=2, attributes=label)}
    with refused("invalid_argument", "'t'", component, f"not {dtype} {shape}"):
        anyshard.save_part(path, state, rank=2, world_size=3, save_id=anyshard.new_save_id())
    assert not path.exists()


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        (replace(AWQ, settings={}), "'group_size'"),
        (replace(AWQ, settings={"group_size": 0}), "'group_size'"),
        (replace(AWQ, settings={"group_size": 3}), "multiple of 3"),
        (replace(AWQ, shape=(8, 12)), "out of 8"),
        (replace(AWQ, shape=(0, 16)), "none of them 0"),
        (replace(AWQ, components=["qweight", "scales"]), "'qzeros'"),
        (replace(NF4, settings={"block_size": 3}), "even"),
        (replace(NF4, shape=(15,)), "two dimensions"),
    ],
)
def test_a_weight_must_fit_its_scheme_unless_that_has_another_name(path, weight, words):
    with refused("invalid_argument", words):
        anyshard.save(path, state_of(weight))
    anyshard.save(path, state_of(replace(weight, scheme="ours")))


def test_experts_are_a_leading_dimension(path):
    experts = replace(AWQ, shape=(3, 8, 16))
    state = {
        each: Shard(np.stack([words(AWQ, each)] * 3), attributes=experts.attributes(each))
        for each in AWQ.components
    }
    anyshard.save(path, state)
    assert anyshard.open(path).quantized["q"][0] == experts


def test_reading_and_resharding_do_not_depend_on_the_scheme(tmp_path, path, monkeypatch):
    odd = replace(AWQ, settings={"group_size": 3})
    with monkeypatch.context() as another_writer:
        another_writer.delitem(SCHEMES, "awq")
        anyshard.save(path, state_of(odd))
    anyshard.reshard(path, tmp_path / "two", world_size=2, layout="flat", fsync=False)
    assert anyshard.open(tmp_path / "two").check(state_of(odd)) == []


def test_components_go_to_ruda_frozen(tmp_path, path):
    anyshard.save(path, state_of(AWQ) | state_of(NF4))
    with pytest.warns(UserWarning, match="attributes"):
        anyshard.export(path, tmp_path / "ruda", to="ruda")
    _, floats, packed = read_record(tmp_path / "ruda/rank-0/model.mpk")["item"]
    assert ([entry[5] for entry in floats], len(packed)) == ([False] * 3, 3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"trainable": True}, ["q.bias", "frozen"]),
        ({"layout": Mesh(dp=2)}, ["q.bias", "same ranks"]),
        ({"array": np.ones(16, "f4")}, ["q.bias", "dtype of its scales"]),
    ],
)
def test_an_export_refuses_a_layer_that_ruda_would(tmp_path, path, changes, words):
    biased = replace(AWQ, components=[*AWQ.components, "bias"])
    bias = {"array": np.ones(16, "f2"), "layout": flat(2), "attributes": biased.attributes("bias")}
    states = [
        {"q.bias": anyshard.cut(**bias | changes, rank=rank)}
        | {
            name: replace(shard, attributes=biased.attributes(name[2:]))
            for name, shard in state_of(AWQ, flat(2), rank).items()
        }
        for rank in range(2)
    ]
    save_ranks(path, [dict(reversed(state.items())) for state in states])
    with refused("invalid_argument", *words):
        anyshard.export(path, tmp_path / "ruda", to="ruda")


def test_an_export_to_ruda_does_not_cast_scales_out_of_their_scheme(tmp_path, path):
    anyshard.save(path, state_of(NF4))
    with refused("invalid_argument", "k.scales", "float32"):
        anyshard.export(path, tmp_path / "ruda", to="ruda", cast="bf16")
