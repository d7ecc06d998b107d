"""boostr: what no real file shows. Inputs are written here byte by byte."""

import json
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

import anyshard
from anyshard import Mesh, Shard
from support.helpers import arange, assert_same, refused, save_ranks

ZERO3 = {"ZeroPartitioned": {"stage": 3}}
CODES = {"float32": "F32", "bfloat16": "BF16", "int64": "I64"}


def f32(*values):
    return np.array(values, np.float32)


def grid(*shape):
    return arange(*shape, dtype=np.float32) + 1


def write_tensors(file, tensors):
    """As boostr writes: sorted by name, with a compact header and no padding."""
    header, data = {}, b""
    for name, array in sorted(tensors.items()):
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {
            "dtype": CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": offsets,
        }
        data += array.tobytes()
    text = json.dumps(header, separators=(",", ":")).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_plain(folder, model, optimizer=None, **state):
    folder.mkdir(parents=True)
    write_tensors(folder / "model.safetensors", model)
    if optimizer:
        write_tensors(folder / "optimizer.safetensors", optimizer)
    state = {"version": 2, "step": 1, "epoch": 0, "learning_rate": 0.0, "metadata": {}} | state
    (folder / "training_state.json").write_text(json.dumps(state, indent=2))
    return folder


@pytest.fixture(params=["0.1.0", "0.2.0"])
def write(request, tmp_path):
    def write_ranks(strategy, models, optimizers=None, split_dims=None, **state):
        root, size = tmp_path / "boostr", len(models)
        for rank, model in enumerate(models):
            write_plain(root / f"rank_{rank}", model, optimizers and optimizers[rank], **state)
        common = {"world_size": size, "strategy": strategy, "split_dims": split_dims or {}}
        meta = {"version": 2, **common}
        if request.param == "0.1.0":
            shards = [
                common | {"rank": n, "owned_params": [], "split_dims": {}} for n in range(size)
            ]
            shards[0] |= common | {"owned_params": list(models[0])}
            meta = {"version": 2, "world_size": size, "shards": shards}
        (root / "sharding_meta.json").write_text(json.dumps(meta, indent=2))
        return root

    return write_ranks


@pytest.fixture
def imported(path):
    def run(source):
        anyshard.import_checkpoint(source, path, fsync=False, overwrite=True)
        return anyshard.open(path)

    return run


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def read_plain(folder):
    files = [folder / "model.safetensors", folder / "optimizer.safetensors"]
    model, optimizer = (
        {name: array.tolist() for name, array in load_file(file).items()} if file.exists() else None
        for file in files
    )
    return model, optimizer, json.loads((folder / "training_state.json").read_text())


def test_zero3_ranks_keep_their_own_names(write, imported, tmp_path):
    source = write(ZERO3, [{"embed.weight": f32(1, 2, 3)}, {"head.weight": f32(4, 5)}], step=100)
    ckpt = imported(source)
    assert ckpt.values["step"] == 100
    assert ckpt.tensors["head.weight"].layout == Mesh(dp=2).own("dp", 1)
    anyshard.export(ckpt.path, tmp_path / "again", to="boostr")
    for rank in ("rank_0", "rank_1"):
        assert read_plain(tmp_path / "again" / rank) == read_plain(source / rank)
    meta = json.loads((tmp_path / "again" / "sharding_meta.json").read_text())
    assert (meta["version"], meta["world_size"], meta["strategy"]) == (2, 2, ZERO3)
    assert meta["shards"][1] == {
        "world_size": 2, "rank": 1, "owned_params": ["head.weight"], "strategy": ZERO3,
        "split_dims": {},
    }  # fmt: skip


def test_zero3_consolidates(write, cli, path):
    source = write(ZERO3, [{"embed.weight": f32(1, 2)}, {"head.weight": f32(3, 4)}], step=200)
    cli("export", source, path, "--to", "boostr-consolidated")
    model, optimizer, state = read_plain(path)
    assert (model, optimizer) == ({"embed.weight": [1, 2], "head.weight": [3, 4]}, None)
    assert state["step"] == 200
    assert not (path / "sharding_meta.json").exists()


def test_zero1_keeps_parameters_everywhere_and_state_with_its_owner(write, imported, tmp_path):
    model, stage = {"a": f32(1), "b": f32(2)}, {"ZeroPartitioned": {"stage": 1}}
    ckpt = imported(write(stage, [model, model], [{"a.m": f32(3)}, {"b.m": f32(4)}]))
    anyshard.reshard(ckpt.path, tmp_path / "three", world_size=3, rebalance=True, fsync=False)
    anyshard.export(tmp_path / "three", tmp_path / "out", to="boostr")
    ranks = [read_plain(tmp_path / "out" / f"rank_{rank}") for rank in range(3)]
    assert [each[0] for each in ranks] == [{"a": [1], "b": [2]}] * 3
    assert [each[1] for each in ranks if each[1]] == [{"a.m": [3]}, {"b.m": [4]}]
    assert json.loads((tmp_path / "out" / "sharding_meta.json").read_text())["strategy"] == stage


def test_replicas_are_stored_once_and_a_rank_must_be_in_range(write, imported):
    ckpt = imported(write("Replicated", [{"w": f32(1, 2)}] * 2))
    layout = ckpt.tensors["w"].layout
    assert_same(ckpt.read("w", layout=layout, rank=1), f32(1, 2))
    with refused("invalid_argument", "rank 3 is outside"):
        ckpt.read("w", layout=layout, rank=3)


def test_tensor_parallel_pieces_join(write, imported):
    models = [{"attn.wq": half, "norm.weight": f32(1, 1)} for half in np.split(grid(4, 4), 2)]
    ckpt = imported(write("TensorParallel", models, split_dims={"attn.wq": 0}, step=300))
    assert_same(ckpt.read("attn.wq"), grid(4, 4))
    assert_same(ckpt.read("norm.weight"), f32(1, 1))
    assert ckpt.values["step"] == 300


@pytest.mark.parametrize(
    ("edges", "rule"), [([3, 6], "ceil"), ([3, 5], "balanced"), ([1, 1], (1, 0, 6))]
)
def test_what_consolidation_would_drop_is_kept(write, imported, tmp_path, edges, rule):
    """Moments that split_dims does not list, and tensors that rank 0 lacks."""
    whole = grid(2, 7)
    models = [{"w": piece} for piece in np.split(whole, edges, axis=1)]
    optimizers = [{"w.m": -model["w"], "w.row": f32(5, 6)} for model in models]
    models[2]["bias"], optimizers[1]["timestep"] = f32(9), np.array(12)
    ckpt = imported(write("TensorParallel", models, optimizers, {"w": 1}))
    assert ckpt.tensors["w"].layout == Mesh(tp=3).split("tp", 1, rule)
    assert_same(ckpt.read(ckpt.slots("w")["m"].name), -whole)

    anyshard.export(ckpt.path, tmp_path / "out", to="boostr")
    meta = json.loads((tmp_path / "out" / "sharding_meta.json").read_text())
    assert meta["split_dims"] == meta["shards"][0]["split_dims"] == {"w": 1, "w.m": 1}
    model, optimizer, _ = read_plain(tmp_path / "out" / "rank_0")
    assert model == {"w": models[0]["w"].tolist(), "bias": [9]}
    assert optimizer == {"w.m": optimizers[0]["w.m"].tolist(), "w.row": [5, 6], "timestep": 12}
    assert anyshard.diff(tmp_path / "out", tmp_path / "boostr") == []


def test_optimizer_state_that_rank_0_lacks_is_kept(write, imported):
    models = [{"w": f32(rank), "b": f32(0)} for rank in range(2)]
    ckpt = imported(write("TensorParallel", models, [None, {"b.m": f32(7)}], {"w": 0}))
    assert_same(ckpt.read("optimizer/b/m"), f32(7))


def test_a_plain_checkpoint_round_trips(tmp_path, imported, cli):
    model = {"layers.0.weight": grid(2, 2), "layers.0.bias": f32(0.1, 0.2)}
    moments = {"layers.0.weight.m": grid(2, 2) / 100, "layers.0.weight.v": grid(2, 2) / 1000}
    state = {"step": 1000, "epoch": 2, "learning_rate": 3e-4, "metadata": {"run": "é"}}
    ckpt = imported(write_plain(tmp_path / "plain", model, moments, **state))
    assert ckpt.values == state | {"boostr_version": 2}
    assert list(ckpt.slots("layers.0.weight")) == ["m", "v"]
    cli("export", ckpt.path, tmp_path / "again", "--to", "boostr")
    assert read_plain(tmp_path / "again") == read_plain(tmp_path / "plain")


def test_no_optimizer_file_appears_or_survives(tmp_path, imported):
    write_plain(tmp_path / "out", {"w": f32(0)}, {"w.m": f32(0)})
    ckpt = imported(write_plain(tmp_path / "plain", {"w": f32(1)}, step=42))
    assert list(ckpt.tensors) == ["w"]
    anyshard.export(ckpt.path, tmp_path / "out", to="boostr", overwrite=True)
    assert read_plain(tmp_path / "out") == read_plain(tmp_path / "plain")


def test_a_state_without_a_version_is_version_1(tmp_path, imported):
    source = write_plain(tmp_path / "plain", {"w": f32(1)})
    (source / "training_state.json").write_text('{"step": 100, "epoch": 5, "learning_rate": 0.001}')
    ckpt = imported(source)
    assert (ckpt.values["boostr_version"], ckpt.values["epoch"]) == (1, 5)
    anyshard.export(ckpt.path, tmp_path / "out", to="boostr")
    assert read_plain(tmp_path / "out")[2]["version"] == 2


def test_successive_saves_both_import(tmp_path, imported):
    sources = {n: write_plain(tmp_path / str(n), {"w": f32(n)}, step=n) for n in (1, 2, 2**64 - 1)}
    for step, source in sources.items():
        assert imported(source).values["step"] == step


def test_dtypes_are_kept(tmp_path, imported):
    model = {"f32": grid(2, 3), "bf16": grid(2, 3).astype("bfloat16")}
    ckpt = imported(write_plain(tmp_path / "plain", model))
    for name, array in model.items():
        assert_same(ckpt.read(name), array)
    with refused("unknown_tensor"):
        ckpt.read("f16")


def test_state_that_differs_by_rank_stays_with_its_rank(write, imported, tmp_path):
    source = write("Replicated", [{"w": f32(1)}] * 2)
    edit(source / "rank_1" / "training_state.json", lambda state: state.update(epoch=9))
    ckpt = imported(source)
    assert [ckpt.rank_values(rank, 2) for rank in range(2)] == [{"epoch": 0}, {"epoch": 9}]
    anyshard.export(ckpt.path, tmp_path / "out", to="boostr")
    assert read_plain(tmp_path / "out" / "rank_1")[2]["epoch"] == 9


@pytest.mark.parametrize(
    ("strategy", "models", "optimizers", "words"),
    [
        ("Replicated", [{"w": f32(1)}, {"w": f32(2)}], None, ["'w'", "ranks 0 and 1"]),
        (ZERO3, [{"w": f32(1)}, {"w": f32(1, 1)}], None, ["'w'", "different data"]),
        ("TensorParallel", [{"w": f32(1)}, {"x": f32(1)}], None, ["'w'", "rank 1 has no piece"]),
        ("TensorParallel", [{"w": grid(1, 2)}, {"w": grid(1, 3)}], None, ["'w'", "do not join"]),
        ("TensorParallel", [{"w": grid()}, {"w": grid()}], None, ["'w'", "do not join"]),
        ("TensorParallel", [{"w": f32(1)}, {"w": np.array([1])}], None, ["'w'", "int64"]),
        ("TensorParallel", [{"w": f32(1)}] * 2, [None, {"w.m": f32(1)}], ["'w.m'", "rank 0"]),
        ("TensorParallel", [{"w": f32(1)}] * 2, [{"w.m": f32(1)}, {"w.m": grid(1, 2)}], ["'w.m'"]),
        ("Pipelined", [{}], None, ["sharding_meta.json", "Pipelined"]),
    ],
)
def test_inconsistent_ranks_are_refused(write, path, strategy, models, optimizers, words):
    with refused("invalid_source", *words):
        anyshard.import_checkpoint(write(strategy, models, optimizers, {"w": 0}), path)
    assert not path.exists()


def no_split_dims(meta):
    meta.get("shards", [meta])[0].pop("split_dims")


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("sharding_meta.json", None, ["no sharding_meta.json"]),
        ("sharding_meta.json", b"{", ["sharding_meta.json"]),
        ("sharding_meta.json", lambda meta: meta.update(world_size=0), ["world_size"]),
        ("sharding_meta.json", lambda meta: meta.update(shards=[]), ["'shards' is empty"]),
        ("sharding_meta.json", no_split_dims, ["'split_dims' is empty"]),
        ("rank_1", None, ["rank_1/model.safetensors"]),
        ("rank_1/training_state.json", None, ["rank_1/training_state.json"]),
        ("rank_1/training_state.json", b"step", ["rank_1/training_state.json"]),
        ("rank_1/training_state.json", lambda state: state.pop("step"), ["'step' is missing"]),
        ("rank_1/training_state.json", lambda state: state.update(step=2), ["two saves"]),
        ("rank_1/model.safetensors", b"\xff" * 9, ["rank_1/model.safetensors"]),
        ("rank_1/model.safetensors", b"\2" + bytes(7) + b"[]", ["rank_1/model.safetensors"]),
        ("rank_1/model.safetensors", b"\x08" + bytes(7) + b'{"w":{}}', ["'w'", "dtype"]),
        ("rank_1/model.safetensors", -1, ["'w'", "cut short"]),
    ],
)
def test_a_damaged_save_is_refused(write, path, file, change, words):
    source = write("TensorParallel", [{"w": f32(1)}, {"w": f32(2)}], split_dims={"w": 0})
    target = source / file
    if change is None:
        shutil.rmtree(target) if target.is_dir() else target.unlink()
    elif callable(change):
        edit(target, change)
    else:
        target.write_bytes(target.read_bytes()[:-1] if change == -1 else change)
    with refused("invalid_source", *words):
        anyshard.import_checkpoint(source, path)


def test_an_export_says_what_it_cannot_carry(path, tmp_path):
    state = {"embed": Shard(grid(2), aliases=["head"]), "wide": np.ones(1)}
    anyshard.save(path, state, optimizers=anyshard.Optimizer("AdamW"), values={"rng": b"1"})
    with pytest.warns(UserWarning, match="boostr") as caught:
        anyshard.export(path, tmp_path / "out", to="boostr")
    text = " ".join(str(each.message) for each in caught)
    assert all(word in text for word in ("'rng'", "'optimizer'", "narrows", "'wide'"))
    assert read_plain(tmp_path / "out")[0] == {"embed": [1, 2], "head": [1, 2], "wide": [1]}


def test_an_export_refuses_what_boostr_cannot_hold(tmp_path, path):
    flat = Mesh(dp=2).flatten().split("dp")
    save_ranks(tmp_path / "flat", [{"w": anyshard.cut(grid(3, 3), flat, rank=n)} for n in range(2)])
    anyshard.save(tmp_path / "u64", {"w": np.ones(1, np.uint64)})
    anyshard.save(tmp_path / "step", {}, values={"step": -1})
    for source, word in [("flat", "layout='fsdp2'"), ("u64", "uint64"), ("step", "'step'")]:
        with refused("invalid_argument", word):
            anyshard.export(tmp_path / source, path, to="boostr")
    assert not path.exists()
    anyshard.export(tmp_path / "flat", path, to="boostr-consolidated")
    assert read_plain(path)[0] == {"w": grid(3, 3).tolist()}


def test_memory_follows_the_budget(tmp_path, path):
    """A split tensor and a replicated one of 16 MiB each, within 2 MiB."""
    whole, columns = grid(2048, 2048), Mesh(tp=2).split("tp", 1)
    save_ranks(path, [{"w": anyshard.cut(whole, columns, rank=n), "r": whole} for n in range(2)])
    tracemalloc.start()
    try:
        anyshard.export(path, tmp_path / "boostr", to="boostr", max_memory="2MiB")
        anyshard.import_checkpoint(tmp_path / "boostr", tmp_path / "back", max_memory="2MiB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2**20
    assert anyshard.diff(path, tmp_path / "back", tensors_only=True) == []


def test_a_learning_rate_must_fit_a_float(tmp_path, path):
    anyshard.save(path, {"w": np.ones(2, "f4")}, values={"learning_rate": 10**400})
    with refused("invalid_argument", "learning_rate"):
        anyshard.export(path, tmp_path / "out", to="boostr")
    anyshard.save(path, {"w": np.ones(2, "f4")}, values={"learning_rate": 1}, overwrite=True)
    anyshard.export(path, tmp_path / "out", to="boostr")
    (tmp_path / "out/training_state.json").write_text(f'{{"step": 1, "learning_rate": {10**400}}}')
    with refused("invalid_source", "learning_rate"):
        anyshard.import_checkpoint(tmp_path / "out", tmp_path / "back")


def test_an_export_says_that_a_gradient_is_no_longer_marked(tmp_path, path):
    addends = anyshard.Shard(np.ones((1, 2), "f4"), role="gradient", parameter="w", reduction="sum")
    anyshard.save(path, {"g": addends})
    with pytest.warns(UserWarning, match="'g' is an unreduced gradient"):
        anyshard.export(path, tmp_path / "out", to="boostr")
