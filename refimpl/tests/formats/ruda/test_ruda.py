"""ruda: import at three ranks, reshard, and export what ruda itself would hold at two."""

import json
import sys
import tempfile
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import anyshard
from anyshard import Accumulation, Mesh, Optimizer, ParameterGroup, Shard
from support import ruda_writer as ruda
from support.helpers import assert_same, random_bits, refused, save_ranks
from support.ruda_examples import BIG_ID, STATES, adam, adapted, imported, model, numbers, trained
from support.ruda_writer import Param, idstr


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


def test_half_precision_gets_a_warning(tmp_path):
    value = numbers((5,))
    build = partial(ruda.module, [Param(1, value)], record=lambda a: ruda.exact(a.astype("f2")))
    with pytest.warns(UserWarning, match="half precision"):
        ckpt = imported(ruda.write_job(tmp_path / "old", 2, precision="Half", model=build))
    assert_same(ckpt.read(idstr(1)), value.astype("f2").astype("f4"))


def packed_model():
    words = [((8, 2), "int32"), ((7,), "uint8"), ((3,), "int64"), ((2, 16), "float16")]
    return [*model(), *(Param(50 + n, random_bits(*w), False) for n, w in enumerate(words))]


def no_scalar(params):
    return [p for p in params if p.value.ndim]


def test_storage_words_are_never_repacked(resharded):
    ckpt = resharded(model=partial(ruda.storage, packed_model()))
    for p in packed_model():
        assert_same(ckpt.read(idstr(p.id)), p.value)


@pytest.mark.parametrize(
    ("params", "inner"), [(no_scalar(model()), ruda.module), (packed_model(), ruda.storage)]
)
def test_a_delta_keeps_its_base_id_and_every_signature(resharded, tmp_path, params, inner):
    ckpt = resharded(model=partial(ruda.delta, params, params[:2], inner=inner))
    assert set(ckpt.tensors) == {idstr(1), idstr(123456)}
    with refused("invalid_argument", "delta needs", idstr(1)):
        anyshard.export(ckpt.path, tmp_path / "part", to="ruda", exclude=idstr(1))


def test_a_delta_beside_its_base_is_applied(tmp_path):
    base, update = no_scalar(model()), Param(1, numbers((5, 3), "bfloat16", seed=5))
    builders = {"base": partial(ruda.module, base), "lora": partial(ruda.delta, base, [update])}
    ckpt = imported(ruda.write_job(tmp_path / "old", 3, **builders))
    for p in [update, *base[1:]]:
        assert_same(ckpt.read(idstr(p.id)), p.value)


@pytest.mark.parametrize("algorithm", STATES)
def test_an_elementwise_optimizer(resharded, algorithm):
    params = [*model(algorithm), trained(77, (4,), algorithm=algorithm, trainable=False)]
    ckpt = resharded(
        model=partial(ruda.module, params), optimizer=partial(ruda.elementwise, params)
    )
    assert len(ckpt.slots(idstr(1))) == len(params[0].buffers)
    assert ckpt.slots(idstr(2**53 + 1)) == {}
    assert idstr(2**53 + 1) not in ckpt.optimizers["optimizer"].state


def test_slots_get_their_real_dtypes_and_pytorchs_names(resharded):
    ckpt = resharded(optimizer=partial(ruda.elementwise, model("amsgrad")))
    assert ckpt.optimizers["optimizer"].state[idstr(1)] == {"step": 7}
    for seed, slot in enumerate(["exp_avg", "exp_avg_sq", "max_exp_avg_sq"], start=1):
        assert_same(ckpt.read(ckpt.slots(idstr(1))[slot].name), numbers((5, 3), "bfloat16", seed))


def test_a_master_gets_the_name_that_other_formats_give_it(resharded):
    ckpt = resharded(optimizer=partial(ruda.elementwise, model("master alone")))
    assert list(ckpt.slots(idstr(1))) == ["fp32_master"]


def test_a_grouped_optimizer_keeps_its_routes_and_empty_groups(resharded):
    groups = resharded(optimizer=partial(ruda.grouped, model())).optimizers["optimizer"].groups
    assert [len(group.parameters) for group in groups.values()] == [2, 0, 3]


def test_several_optimizers_are_named_by_their_files(resharded):
    first, second = model()[:1], model("sgd")[1:]
    builders = {"optimizer=a%2Fb": first, "optimizer=critic": second}
    ckpt = resharded(**{stem: partial(ruda.elementwise, each) for stem, each in builders.items()})
    assert list(ckpt.optimizers) == ["a/b", "critic"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_unsharded_optimizer_is_cut_like_its_module(tmp_path, dtype):
    p = Param(1, numbers((5, 3), dtype), state=lambda cut: adam(lambda: cut(numbers((5, 3)))))
    source = ruda.write_job(tmp_path / "old", 3, model=partial(ruda.module, [p]))
    ruda.write(source / "full.mpk", adapted(1, adam, (5, 3)))
    anyshard.export(source, tmp_path / "new", to="ruda")
    for rank in range(3):
        item = ruda.read(tmp_path / f"new/rank-{rank}/optimizer.mpk")["item"]
        assert item == ruda.elementwise([replace(p, buffers=[p.code] * 2)], rank, 3)


@pytest.mark.parametrize("record", [ruda.gradients, ruda.weighted])
def test_pending_gradients_and_their_window_are_copied(resharded, record):
    ckpt = resharded(gradients=partial(record, model()))
    weight = float(np.float32(0.1)) if record is ruda.weighted else None
    assert Accumulation.from_values(ckpt.values) == Accumulation(3, 1024, 2**63 + 5, weight)
    assert_same(ckpt.read(f"gradient/{idstr(1)}"), numbers((5, 3), seed=99))
    assert len(ckpt.tensors) == 3


def test_unreduced_gradients_keep_every_addend(resharded, tmp_path):
    def addend(rank, world):
        window = {"dtype": "F32", "loss_scale": 2.0, "total_weight": rank + 1.5, "microbatches": 2}
        return [{"gradients": [[BIG_ID, "F32", ruda.exact(numbers((2, 3), seed=rank))]]}, window]

    ckpt = resharded(3, 3, gradients=addend)
    total = sum(numbers((2, 3), seed=rank) for rank in range(3))
    assert_same(ckpt.read(f"gradient/{idstr(BIG_ID)}", reduce=True), total)
    assert Accumulation.from_values(ckpt.rank_values(2, 3)).weight == 3.5
    anyshard.reshard(ckpt.path, tmp_path / "two", world_size=2, fsync=False)
    with refused("resize_refused", "reduce"):
        anyshard.export(tmp_path / "two", tmp_path / "out", to="ruda")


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
    assert ruda.read_job(tmp_path / "new") == ruda.read_job(job("expected", 3, [2], None))


def test_copies_of_a_group_are_stored_once_whatever_their_padding(tmp_path):
    def build(rank, world):
        item = ruda.module([Param(1, np.arange(3, dtype="f4"))], rank % 2, 2)
        if rank == 3:
            item[1][0][6]["param"] = ruda.exact(np.array([2, np.nan], "f4"))
        return item

    ckpt = imported(ruda.write_job(tmp_path / "old", 4, model=build))
    assert ckpt.tensors[idstr(1)].layout.mesh == Mesh(replica=2, dp=2)
    anyshard.export(ckpt.path, tmp_path / "new", to="ruda")
    assert ruda.read(tmp_path / "new/rank-3/model.mpk")["item"] == build(1, 4)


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
    names = json.loads((tmp_path / "new" / "names.json").read_text())
    assert names == {idstr(1): ["embed.weight", "head"], idstr(123456): ["layers.0.b"]}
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
    p.id = ruda.read(tmp_path / "new/rank-0/optimizer.mpk")["item"][1][0][0]
    builders = {"model": partial(ruda.module, [p]), "optimizer": partial(ruda.elementwise, [p])}
    assert ruda.read_job(tmp_path / "new") == ruda.read_job(
        ruda.write_job(tmp_path / "x", 2, **builders)
    )
    assert json.loads((tmp_path / "new/names.json").read_text()) == {idstr(p.id): ["w", "tied"]}


def test_a_tensor_parallel_partition_is_a_parameter_of_its_own_shape(tmp_path, path):
    whole, layout = numbers((3, 5)), Mesh(dp=2, tp=2).split("tp", 1).flatten().pad(axis="dp")
    details = {"attributes": {"ruda_id": 8}}
    save_ranks(
        path, [{"w": anyshard.cut(whole, layout.split("dp"), rank=n, **details)} for n in range(4)]
    )
    anyshard.export(path, tmp_path / "new", to="ruda")
    item = ruda.read(tmp_path / "new/rank-3/model.mpk")["item"]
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


def test_only_the_export_needs_msgpack(tmp_path, monkeypatch):
    source = ruda.write_job(tmp_path / "old", 1, model=partial(ruda.module, model()))
    monkeypatch.setitem(sys.modules, "msgpack", None)
    ckpt = imported(source)
    with refused("invalid_argument", "anyshard[formats]"):
        anyshard.export(ckpt.path, tmp_path / "new", to="ruda")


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
    records = {"model": ruda.module, "optimizer": ruda.grouped, "gradients": ruda.gradients}
    job = ruda.write_job(
        tmp_path / "old", 2, **{k: partial(v, model()) for k, v in records.items()}
    )
    ckpt = imported(job, rename={idstr(1): "embed.weight"})
    anyshard.export(ckpt.path, tmp_path / "new", to="ruda")
    assert list(ckpt.slots("embed.weight")) == ["exp_avg", "exp_avg_sq"]
    assert ruda.read_job(tmp_path / "new") == ruda.read_job(job)


@pytest.mark.parametrize("to", ["ruda", "boostr"])
def test_an_anyshard_delta_is_exported_with_its_base(tmp_path, path, to):
    anyshard.save(tmp_path / "base", {"frozen": numbers((5, 3))})
    save_id = save_ranks(path, [{"lora": numbers((2,))}] * 2, commit=False)
    anyshard.commit(path, save_id=save_id, base=tmp_path / "base")
    anyshard.export(path, tmp_path / "new", to=to)
    assert anyshard.diff(path, tmp_path / "new", tensors_only=True) == []
