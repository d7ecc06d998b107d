"""ruda: sizes, groups and states that no real file has, and checkpoints from elsewhere."""

import json
import tempfile
import tracemalloc
from functools import partial

import numpy as np
import pytest

import anyshard
from anyshard import Accumulation, Mesh, Optimizer, ParameterGroup, Shard
from support import ruda_writer as ruda
from support import rust
from support.helpers import assert_same, random_bits, refused, save_ranks
from support.ruda_examples import STATES, adam, imported, model, numbers, trained
from support.ruda_writer import Param, idstr
from support.rust import read_record, records_in


def test_the_writer_agrees_with_the_worked_examples():
    assert (idstr(1), idstr(123456)) == ("0400000000000", "83h0200000000")
    payload = {"bytes": np.array([4, 5, 0], "f4").tobytes(), "shape": [3], "dtype": "F32"}
    assert ruda.module([Param(1, np.arange(1, 6).astype("bfloat16"))], 1, 2) == [
        1, [[1, [5], 1, 2, "BF16", True, {"id": "0400000000000", "param": payload}]],
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("old", "new", "suffix"), [(3, 2, ".mpk"), (3, 2, ".mpk.gz"), (1, 4, ".mpk")]
)
def test_a_module(resharded, tmp_path, old, new, suffix):
    params = [*model(), Param(9, numbers((0, 4))), Param(10, random_bits((600,), "bfloat16"))]
    ckpt = resharded(old, new, suffix, model=partial(ruda.module, params))
    for p in params:
        info = ckpt.tensors[idstr(p.id)]
        assert (info.attributes["ruda_id"], info.trainable) == (p.id, p.trainable)
        assert_same(ckpt.read(info.name), p.value)
    if suffix == ".mpk":
        written, expected = (tmp_path / each / "rank-1/model.mpk" for each in ("new", "expected"))
        assert written.read_bytes() == expected.read_bytes()


def test_float64_is_exported_at_double_precision(resharded):
    resharded(precision="Double", model=partial(ruda.module, [Param(1, numbers((5,), "float64"))]))


@pytest.mark.parametrize("algorithm", STATES)
def test_an_elementwise_optimizer(resharded, algorithm):
    params = [*model(algorithm), trained(77, (4,), algorithm=algorithm, trainable=False)]
    ckpt = resharded(
        model=partial(ruda.module, params), optimizer=partial(ruda.elementwise, params)
    )
    assert len(ckpt.slots(idstr(1))) == len(params[0].buffers)
    assert ckpt.slots(idstr(2**53 + 1)) == {}
    assert idstr(2**53 + 1) not in ckpt.optimizers["optimizer"].state


def test_several_optimizers_are_named_by_their_files(resharded):
    first, second = model()[:1], model("choice")[1:]
    builders = {"optimizer=a%2Fb": first, "optimizer=critic": second}
    ckpt = resharded(**{stem: partial(ruda.elementwise, each) for stem, each in builders.items()})
    assert list(ckpt.optimizers) == ["a/b", "critic"]


def test_an_unsharded_optimizer_beside_a_sharded_module_stays_whole(tmp_path):
    p = Param(1, numbers((5, 3)))
    whole = {idstr(1): {"V1": {"Rank2": adam(lambda: ruda.exact(numbers((5, 3), seed=1)))}}}
    for name, world in (("old", 3), ("expected", 2)):
        ruda.write_job(tmp_path / name, world, model=partial(ruda.module, [p]))
        ruda.write(tmp_path / name / "full.mpk", whole)
    new = rust.resized(tmp_path / "old", tmp_path, "ruda", world_size=2)
    assert records_in(new) == records_in(tmp_path / "expected")


def test_a_window_keeps_a_count_past_63_bits(resharded):
    ckpt = resharded(gradients=partial(ruda.gradients, model()))
    assert Accumulation.from_values(ckpt.values) == Accumulation(3, 1024, 2**63 + 5)


def test_each_parameter_moves_with_its_own_group(tmp_path):
    def job(name, world, *groups):
        params = [trained(n, (5, 3), ranks=ranks) for n, ranks in enumerate([None, *groups])]
        records = {"model": ruda.module, "optimizer": ruda.elementwise, "gradients": ruda.gradients}
        builders = {stem: partial(record, params) for stem, record in records.items()}
        return ruda.write_job(tmp_path / name, world, **builders)

    def flat(mesh):
        return mesh.flatten().pad(axis="dp").split("dp")

    ckpt = imported(job("old", 4, [0, 2], [3, 1]))
    assert ckpt.tensors[idstr(2)].layout == flat(Mesh(dp=2, ranks=[3, 1]))
    layouts = {idstr(1): flat(Mesh(dp=1, ranks=[2])), idstr(2): flat(Mesh(dp=3))}
    anyshard.reshard(ckpt.path, tmp_path / "moved", world_size=3, layout=layouts, fsync=False)
    anyshard.export(tmp_path / "moved", tmp_path / "new", to="ruda")
    assert records_in(tmp_path / "new") == records_in(job("expected", 3, [2], None))


def test_copies_of_a_group_are_stored_once_whatever_their_padding(tmp_path):
    def build(rank, world):
        item = ruda.module([Param(1, np.arange(3, dtype="f4"))], rank % 2, 2)
        if rank == 3:
            item[1][0][6]["param"] = ruda.exact(np.array([2, np.nan], "f4"))
        return item

    ckpt = imported(ruda.write_job(tmp_path / "old", 4, model=build))
    assert ckpt.tensors[idstr(1)].layout.mesh == Mesh(replica=2, dp=2)
    anyshard.export(ckpt.path, tmp_path / "new", to="ruda")
    assert read_record(tmp_path / "new/rank-3/model.mpk")["item"] == build(1, 4)


def test_files_need_no_ranks_in_their_names(tmp_path, cli):
    for name, rank in {"c": 0, "a": 1, "b": 2}.items():
        ruda.write(tmp_path / "old" / f"{name}.mpk", ruda.module(model(), rank, 3))
    (tmp_path / "old" / ".a.ruda-1-0.tmp").write_bytes(b"unfinished")
    cli("import", tmp_path / "old", tmp_path / "new")
    assert_same(anyshard.open(tmp_path / "new").read(idstr(1)), model()[0].value)


def plain(rank, world):
    first, second = (
        {"id": idstr(p.id), "param": ruda.converted(p.cut(p.value, rank, world))}
        for p in model()[:2]
    )
    return {"embed": {"weight": first, "rank": None}, "layers": [{"b": second}], "head": first}


@pytest.mark.parametrize("record", [ruda.module, ruda.elementwise])
def test_a_plain_record_gives_names_and_ties(tmp_path, record):
    source = ruda.write_job(tmp_path / "old", 3, plain=plain, other=partial(record, model()))
    ckpt = imported(source)
    assert (ckpt.tensors["head"].name, ckpt.tensors["head"].aliases) == ("embed.weight", ("head",))
    assert_same(ckpt.read("head"), model()[0].value)
    anyshard.export(ckpt.path, tmp_path / "new", to="ruda")
    assert records_in(tmp_path / "new") == records_in(source)
    assert anyshard.diff(tmp_path / "new", ckpt.path, tensors_only=True) == []


def test_a_plain_record_alone_holds_whole_tensors(tmp_path):
    item = {"w": {"id": "04", "param": ruda.exact(numbers((2, 3)))}}  # a short, legacy id
    ckpt = imported(ruda.write(tmp_path / "model.mpk.gz", item))
    assert_same(ckpt.read("w"), numbers((2, 3)))
    assert ckpt.tensors["w"].attributes == {"ruda_id": 1}


def test_one_name_for_several_ids_loses_neither(tmp_path):
    def expert(rank, world):
        return {"e": {"id": idstr(rank), "param": ruda.exact(numbers((2,), seed=rank))}}

    ckpt = imported(ruda.write_job(tmp_path / "old", 2, model=expert))
    assert_same(ckpt.read(f"e@{idstr(1)}"), numbers((2,), seed=1))
    assert len(ckpt.tensors) == 2


def test_a_stages_plain_module_is_not_torn_apart(tmp_path):
    def stage(rank, world):
        value = ruda.exact(numbers((2,)))
        return {f"w{n}": {"id": idstr(n), "param": value} for n in (2 * rank, 2 * rank + 1)}

    job = ruda.write_job(tmp_path / "old", 2, model=stage)
    assert records_in(rust.resized(job, tmp_path / "same", "ruda")) == records_in(job)
    with refused("resize_refused", "no rank's module"):
        rust.resized(job, tmp_path, "ruda", world_size=4, rebalance=True)


def test_partitions_of_any_sizes_join(tmp_path):
    whole = numbers((6, 2))

    def owner(rank, world):
        return {"e": {"id": idstr(1), "param": ruda.exact(np.split(whole, [1, 1])[rank])}}

    job = ruda.write_job(tmp_path / "old", 3, model=owner)
    ckpt = imported(job, layout={"e": Mesh(ep=3).split("ep", 0)})
    assert_same(ckpt.read("e"), whole)
    anyshard.export(ckpt.path, tmp_path / "new", to="ruda")
    assert records_in(tmp_path / "new") == records_in(job)


def test_a_checkpoint_from_elsewhere_is_cut_as_ruda_cuts(tmp_path, path):
    """Rows in place of flat shards, and a step count that is a float tensor, as in PyTorch."""
    p, rows = trained(0, (5, 3)), Mesh(dp=2).split("dp")

    def state(rank):
        slots = {"exp_avg": numbers((5, 3), seed=1), "exp_avg_sq": numbers((5, 3), seed=2)}
        return {
            "w": anyshard.cut(p.value, rows, rank=rank, aliases=["tied"]),
            "step": Shard(np.array(7, "f4"), parameter="w", slot="step"),
            **{
                k: anyshard.cut(a, rows, rank=rank, parameter="w", slot=k) for k, a in slots.items()
            },
        }

    groups = {"all": ParameterGroup(["w"], {"lr": 0.1})}
    save_ranks(
        path, [state(0), state(1)], optimizers=Optimizer("Adam", groups), values={"epoch": 1}
    )
    with pytest.warns(UserWarning, match="'epoch', the hyperparameters"):
        anyshard.export(path, tmp_path / "new", to="ruda")
    p.id = read_record(tmp_path / "new/rank-0/optimizer.mpk")["item"][1][0][0]
    builders = {"model": partial(ruda.module, [p]), "optimizer": partial(ruda.elementwise, [p])}
    assert records_in(tmp_path / "new") == records_in(ruda.write_job(tmp_path / "x", 2, **builders))
    assert json.loads((tmp_path / "new/names.json").read_text()) == {idstr(p.id): ["w", "tied"]}


def test_a_tensor_parallel_partition_is_a_parameter_of_its_own_shape(tmp_path, path):
    whole, layout = numbers((3, 5)), Mesh(dp=2, tp=2).split("tp", 1).flatten().pad(axis="dp")
    details = {"attributes": {"ruda_id": 8}}
    save_ranks(
        path, [{"w": anyshard.cut(whole, layout.split("dp"), rank=n, **details)} for n in range(4)]
    )
    anyshard.export(path, tmp_path / "new", to="ruda")
    item = read_record(tmp_path / "new/rank-3/model.mpk")["item"]
    assert item == ruda.module([Param(8, whole[:, 3:])], 1, 2)


def slot(name, shape=(2,), dtype="f4"):
    return {name: Shard(np.ones(shape, dtype), parameter="w", slot=name)}


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"mask": np.ones(2, bool)}, ["'mask'", "bool"]),
        (slot("row_var"), ["'w'", "row_var"]),
        (slot("sum"), ["'w'", "step count"]),
        (slot("momentum_buffer", shape=(3,)), ["momentum_buffer", "shape"]),
        (slot("momentum_buffer", dtype="f2"), ["momentum_buffer", "float32"]),
        ({"m": Shard(np.ones(2), parameter="other", slot="m")}, ["'other'"]),
        ({"g": Shard(np.ones(2), parameter="w", role="gradient")}, ["'g'", "Accumulation"]),
    ],
)
def test_an_export_refuses_what_ruda_would(tmp_path, path, state, words):
    anyshard.save(path, {"w": np.ones(2, "f4"), **state}, fsync=False)
    with refused("invalid_argument", *words):
        anyshard.export(path, tmp_path / "new", to="ruda")
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize(
    ("reduction", "trainable", "window", "words"),
    [
        (None, False, Accumulation(1), "frozen"),
        ("sum", False, Accumulation(1), "frozen"),
        (None, True, Accumulation(1, count=2**64), "64-bit"),
        (None, True, Accumulation(1, loss_scale=1e39), "float32"),
        ("sum", True, Accumulation(1, weight=0), "weight 0"),
    ],
)
def test_an_export_refuses_gradients_that_ruda_would(path, reduction, trainable, window, words):
    gradient = np.ones((1, 2) if reduction else 2, "f4")
    state = {
        "w": Shard(np.ones(2, "f4"), trainable=trainable),
        "g": Shard(gradient, role="gradient", parameter="w", reduction=reduction),
    }
    anyshard.save(path, state, **{"rank_values" if reduction else "values": window.to_values()})
    with refused("invalid_argument", words):
        anyshard.export(path, path.with_name("new"), to="ruda")


@pytest.mark.parametrize("to", ["ruda", "ruda-gz"])
def test_memory_follows_the_budget(tmp_path, path, monkeypatch, to):
    """32 MiB of bfloat16 on each rank once widened, within 2 MiB, and no spool left behind."""
    value = np.resize(numbers((1001,), "bfloat16"), (4096, 4096))
    rows = Mesh(dp=2).split("dp")
    save_ranks(path, [{"w": anyshard.cut(value, rows, rank=rank)} for rank in range(2)])
    (tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spool"))
    tracemalloc.start()
    try:
        anyshard.export(path, tmp_path / "ruda", to=to, max_memory="2MiB")
        ckpt = imported(tmp_path / "ruda", max_memory="2MiB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2**20
    assert_same(ckpt.read("w"), value)
    assert list((tmp_path / "spool").iterdir()) == []


def test_renaming_changes_no_record(tmp_path):
    records = {"model": ruda.module, "optimizer": ruda.elementwise, "gradients": ruda.gradients}
    job = ruda.write_job(
        tmp_path / "old", 2, **{k: partial(v, model()) for k, v in records.items()}
    )
    ckpt = imported(job, rename={idstr(1): "embed.weight"})
    anyshard.export(ckpt.path, tmp_path / "new", to="ruda")
    assert list(ckpt.slots("embed.weight")) == ["exp_avg", "exp_avg_sq"]
    assert json.loads((tmp_path / "new/names.json").read_text()) == {idstr(1): ["embed.weight"]}
    assert records_in(tmp_path / "new") == records_in(job)


@pytest.mark.parametrize("to", ["ruda", "boostr"])
def test_an_anyshard_delta_is_exported_with_its_base(tmp_path, path, to):
    anyshard.save(tmp_path / "base", {"frozen": numbers((5, 3))})
    save_id = save_ranks(path, [{"lora": numbers((2,))}] * 2, commit=False)
    anyshard.commit(path, save_id=save_id, base=tmp_path / "base")
    anyshard.export(path, tmp_path / "new", to=to)
    assert anyshard.diff(path, tmp_path / "new", tensors_only=True) == []
