"""Real checkpoints of other tools, held against the tensors of the runs that wrote them."""

import json
import subprocess
import sys
import warnings

import pytest

import anyshard
from anyshard import Mesh
from anyshard._formats.registry import open_foreign
from support.foreign import FIXTURES, NAMES, assert_holds_expected, facts_of, imported
from support.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error", "ignore:reading", "ignore:Megatron does not save")

BY_ORDER = "the optimizer only numbers"  # DeepSpeed without ZeRO


@pytest.fixture(scope="module", params=NAMES)
def case(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param) / "checkpoint"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "Megatron does not save which group|reading .* newest")
        warnings.filterwarnings("ignore", BY_ORDER)
        return request.param, imported(FIXTURES / request.param / "checkpoint", path)


def test_every_tensor_comes_out_bit_for_bit(case):
    name, checkpoint = case
    seen = assert_holds_expected(checkpoint, name)
    assert {checkpoint.tensors[other].role for other in checkpoint.tensors.keys() - seen} <= {
        "other"
    }
    anyshard.verify(checkpoint.path)


def test_steps_and_groups(case):
    name, checkpoint = case
    facts, optimizer = facts_of(name), checkpoint.optimizers["optimizer"]
    assert optimizer.state == {key: {"step": n} for key, n in facts["optimizer_steps"].items()}
    assert {type(state["step"]) for state in optimizer.state.values()} == {int}
    if not facts["param_groups"]:
        return
    for group, expected in zip(optimizer.groups.values(), facts["param_groups"], strict=True):
        assert set(group.parameters) == set(expected["params"])
        if not name.startswith(("orbax", "deepspeed-zero2-elastic")):  # They save no settings.
            for key in ("lr", "betas", "eps", "weight_decay"):
                assert json.loads(json.dumps(group.hyperparameters[key])) == expected[key]


def test_values_ties_and_frozen_parameters(case):
    name, checkpoint = case
    facts, values = facts_of(name), checkpoint.values
    step = {"deepspeed": "global_steps", "megatron": "iteration"}.get(name.split("-")[0], "step")
    assert (values if step in values else values["optimizer"])[step] == facts["step"]
    assert all(checkpoint.tensors[trained].trainable for trained in facts["optimizer_steps"])
    frozen = {checkpoint.tensors[each].trainable for each in facts["frozen"]}
    if name.startswith("deepspeed") and "pipeline" not in name:  # That is another model.
        assert frozen == {False}
        assert checkpoint.tensors["embed.weight"].aliases == ("head.weight",)
        assert checkpoint.tensors["scale"].role == checkpoint.tensors["calls"].role == "buffer"
    else:
        assert frozen <= {None}


def test_the_result_can_be_resharded(case, path):
    name, checkpoint = case
    two_axes = name in ("dcp-fsdp2-tp", "dcp-3x2", "orbax-ocdbt-bf16")
    two_axes |= name in ("deepspeed-autotp-zero2-bf16", "deepspeed-universal-autotp")
    size = (
        {"mesh": Mesh(dp=1, tp=3)}
        if two_axes
        else {"world_size": 2 if checkpoint.world_size == 3 else 3}
    )
    anyshard.reshard(checkpoint.path, path, fsync=False, **size)
    assert_holds_expected(anyshard.open(path), name)


ONLY_ZERO = ("deepspeed-zero", "deepspeed-universal-zero")
GRID, ROWS = Mesh(dp=2, tp=2), Mesh(dp=3)
FC1, FC2 = (f"decoder.layers.mlp.linear_fc{number}.weight" for number in (1, 2))


@pytest.mark.parametrize(
    ("name", "tensor", "layout"),
    [
        ("dcp-fsdp2", "gate", ROWS.split("dp")),
        ("dcp-fsdp2", "temperature", ROWS.split("dp")),
        ("dcp-fsdp2", "scale", anyshard.Layout(Mesh(world=3))),
        ("dcp-fsdp2-tp", "blocks.0.up.weight", GRID.split("tp").split("dp")),
        ("dcp-fsdp2-tp", "embed.weight", GRID.split("dp")),
        ("dcp-3x2", "blocks.0.down.weight", Mesh(dp=3, tp=2).split("tp", 1).split("dp")),
        ("megatron-tp4", FC2, Mesh(tp=4).split("tp", 2)),
        ("megatron-torch-dist", FC1, Mesh(tp=2).split("tp", 1, sections=2)),
        ("deepspeed-zero3-bf16", "pos", ROWS.flatten().pad(axis="dp").split("dp")),
        ("orbax-ocdbt-bf16", "embed", GRID.split("tp", 1)),
        ("orbax-manager", "dense.kernel", Mesh(fsdp=4).split("fsdp", 1)),
    ],
)
def test_ownership_becomes_a_layout(name, tensor, layout):
    assert open_foreign(FIXTURES / name / "checkpoint").catalog.tensors[tensor].layout == layout


@pytest.mark.parametrize(
    "name",
    ["deepspeed-zero1-bf16-aligned", "deepspeed-zero2-bf16-roundrobin", "deepspeed-zero1-fp32"],
)
def test_a_zero_partition_is_what_its_rank_holds(name):
    source = open_foreign(FIXTURES / name / "checkpoint")
    slots = [info for info in source.catalog.tensors.values() if info.slot]
    assert slots
    for info in slots:
        for piece in source.pieces[info.name]:
            assert info.layout.region(info.shape, piece.rank) == piece.placement.region


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(ONLY_ZERO)])
def test_state_belongs_to_its_parameter(name, path):
    """Needs no expected file, whose makers in DeepSpeed are wrong under round robin."""
    checkpoint = imported(FIXTURES / name / "checkpoint", path)
    assert not checkpoint.read("optimizer/unused/exp_avg").any()
    for parameter in checkpoint.optimizers["optimizer"].state:
        weight, master = map(checkpoint.read, (parameter, f"optimizer/{parameter}/fp32_master"))
        assert_same(master.astype(weight.dtype), weight)


def test_no_framework_is_imported(tmp_path):
    script = """
import sys, anyshard
for number, source in enumerate(sys.argv[2:]):
    anyshard.import_checkpoint(source, f"{sys.argv[1]}/{number}", fsync=False)
anyshard.export(f"{sys.argv[1]}/0", f"{sys.argv[1]}/back", to="dcp")
print(sorted({"torch", "deepspeed", "megatron", "jax", "orbax"} & set(sys.modules)))
"""
    names = ("dcp-3x2", "deepspeed-zero3-fp16", "megatron-tp4", "orbax-nnx")
    sources = [FIXTURES / name / "checkpoint" for name in names]
    command = [sys.executable, "-c", script, tmp_path, *sources]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"
