"""What ranks write through a Converter is a plain save, transformed and cast."""

import gc
import json
import os
import tempfile
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import anyshard
from anyshard import Mesh, Region, Shard
from anyshard._documents import keys
from anyshard._documents.tags import HUGGINGFACE_FILES, PER_RANK_ATTRIBUTE
from anyshard._job.publishing import rearranging
from anyshard._job.publishing.converting import Converter
from anyshard._job.team import Membership, Team
from anyshard._options import MIB, Meter, WriteSettings
from anyshard._storage.locations import open_store
from anyshard._transforms.transform import Transform
from anyshard._write.commit import commit_save
from anyshard._write.part_writer import declare, write_together
from anyshard._write.prepare import pieces_by_rank, replica_crcs
from anyshard_conformance import oracle, strategies
from anyshard_conformance.reference import _layout
from anyshard_conformance.strategies.choices import one_in, pick
from anyshard_conformance.strategies.layouts import partitions
from support.chains import Chain
from support.dict_store import DictStore
from support.helpers import arange, assert_same, chunk, random_bits, refused, save_ranks

EXAMPLES = int(os.environ.get("ANYSHARD_EXAMPLES", 60))
TRANSPOSE = {"permute": "w", "dims": [1, 0]}
FUSE = {"concatenate": ["a", "b"], "to": "ab"}


class Job:
    """Ranks that are threads, each with a Converter that lasts from step to step."""

    def __init__(self, size, transform=None, dtype=None):
        store = DictStore()
        self.members = [Membership(store, rank, size) for rank in range(size)]
        self.converters = [Converter(dtype, Transform.of(transform)) for _ in range(size)]

    def convert(self, states, optimizers=None, values=None, rank_values=None):
        def work(rank):
            own = rank_values and rank_values[rank]
            (held,) = pieces_by_rank({rank: states[rank]}, len(states), optimizers, values, own)
            team = Team("publish", self.members[rank], 60)
            with team.reporting():
                result = self.converters[rank].convert(team, held)
                team.barrier("finish")  # It fails unless all have held as many meetings.
            return result

        with ThreadPoolExecutor(len(states)) as threads:
            return list(threads.map(work, range(len(states))))

    def publish(self, path, states, batch_bytes=96, **described):
        """In batches so small that they cut most pieces."""
        options = WriteSettings.of({"chunk_bytes": batch_bytes, "threads": 2, "fsync": False})
        options = replace(options, batch_bytes=batch_bytes)
        store, save_id, receipts = open_store(path, fsync=False), keys.new_save_id(), []
        for held in self.convert(states, **described):
            content = held.content(declare(held.catalog, options), replica_crcs(held.compared, 2))
            receipts += write_together(store, save_id, [content], options, Meter())
        commit_save(store, save_id, receipts, None, overwrite=True)
        return anyshard.open(path)


def rows(tensors, size, dim=0):
    layout = Mesh(dp=size).split("dp", dim)
    return [
        {name: Shard(chunk(a, size, rank, dim), a.shape, layout) for name, a in tensors.items()}
        for rank in range(size)
    ]


def assert_as_saved(folder, states, transform, dtype=None, batch_bytes=96, **described):
    save_ranks(f"{folder}/plain", states, **described)
    expected = anyshard.open(f"{folder}/plain", transform=transform)
    job = Job(len(states), transform, dtype)
    found = job.publish(f"{folder}/published", states, batch_bytes, **described)
    assert found.tensors.keys() == expected.tensors.keys()
    for name, info in expected.tensors.items():
        array = expected.read(name)
        assert_same(found.read(name), array.astype(dtype) if dtype and not info.slot else array)
        assert found.tensors[name].aliases == info.aliases
    assert (found.optimizers, found.values) == (expected.optimizers, expected.values)
    return found


def place(draw, states, name, array, mesh):
    """In any layout, or in any explicit regions. Only its holders know of it."""
    if one_in(draw, 4):
        for each in draw(partitions(array.shape, len(states)))["regions"]:
            region = Region(each["intervals"], each["flat"])
            local = oracle.take(array, oracle.region_view(array.shape, each))
            local = local if region.is_flat else local.reshape(region.shape)
            shard = Shard(local, array.shape, region=region)
            states[each["rank"]].setdefault(name, []).append(shard)
        return
    layout = draw(strategies.layouts(array.shape, mesh))
    for rank, state in enumerate(states):
        if (positions := oracle.view(array.shape, layout, rank)) is not None:
            state[name] = Shard(oracle.take(array, positions), array.shape, _layout(layout))


@settings(max_examples=EXAMPLES)
@given(st.data())
def test_any_chain_from_any_layouts(data):
    chain, size = Chain(data.draw, lossless=False), pick(data.draw, (1, 2, 3, 4))
    states = [{} for _ in range(size)]
    for name, array in chain.source.items():
        mesh = data.draw(strategies.meshes(size, listed=one_in(data.draw, 3)))
        place(data.draw, states, name, array.astype(np.float32), mesh)
    dtype, batch_bytes = pick(data.draw, (None, np.float16)), pick(data.draw, (52, 200, 4096))
    with tempfile.TemporaryDirectory() as folder:
        found = assert_as_saved(folder, states, chain.steps, dtype, batch_bytes)
        for name, array in chain.tensors.items():
            assert_same(found.read(name), array.astype(dtype or np.float32))


def hugging_face_model(model_type):
    """Its config, and its tensors."""
    config = {"model_type": model_type, "num_hidden_layers": 2, "hidden_size": 16}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 6}
    config |= {"num_experts": 3, "moe_intermediate_size": 6, "tie_word_embeddings": False}
    config |= {"vocab_size": 13, "padded_vocab_size": 16}
    layer = {f"self_attn.{n}_proj": (16 if n in "qo" else 8, 16) for n in "qkvo"}
    layer |= {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    blocks = ["mlp"]
    if model_type == "qwen3_moe":
        layer |= {"self_attn.q_norm": (4,), "self_attn.k_norm": (4,), "mlp.gate": (3, 16)}
        blocks = [f"mlp.experts.{number}" for number in range(3)]
    for block in blocks:
        layer |= {f"{block}.{n}_proj": (6, 16) for n in ("gate", "up")}
        layer[f"{block}.down_proj"] = (16, 6)
    shapes = {f"model.layers.{n}.{name}": shape for n in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (13, 16), "lm_head": (13, 16), "model.norm": (16,)}
    normal = np.random.default_rng(0).standard_normal
    return config, {f"{name}.weight": normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("trainer", ["torchtitan", "megatron"])
@pytest.mark.parametrize(("model_type", "dim"), [("llama", 0), ("qwen3_moe", -1)])
def test_the_presets_there_and_back(tmp_path, trainer, model_type, dim):
    config, tensors = hugging_face_model(model_type)
    values = {HUGGINGFACE_FILES: {"config.json": json.dumps(config)}}
    states = rows(tensors, 3, dim)
    there = assert_as_saved(tmp_path / "a", states, f"hf-to-{trainer}", values=values)
    states = rows({name: there.read(name) for name in there.tensors}, 3, dim)
    transform = {"steps": [f"{trainer}-to-hf"], "config": config}
    back = assert_as_saved(tmp_path / "b", states, transform, bfloat16)
    for name, array in tensors.items():
        assert_same(back.read(name), array.astype(bfloat16))


def test_a_rank_stores_one_region_for_each_fused_or_rotated_tensor():
    tensors = {"a": arange(32, 4), "b": arange(32, 4), "q": arange(32, 4)}
    results = Job(2, [FUSE, {"deinterleave": "q", "groups": 4}]).convert(rows(tensors, 2))
    assert [(piece.tensor.name, piece.region) for piece in results[1].stored] == [
        ("ab", Region([[(16, 32), (48, 64)], (0, 4)])),
        ("q", Region([(16, 32), (0, 4)])),
    ]


def test_pipeline_stages_join_their_tensors_and_a_step_may_match_on_one(tmp_path):
    first, last = (Mesh(pp=2).own("pp", stage) for stage in range(2))
    states = [
        {"a": Shard(arange(2, 3), (2, 3), first)},
        {"b": Shard(-arange(4, 3), (4, 3), last), "head": Shard(arange(5), (5,), last)},
    ]
    found = assert_as_saved(tmp_path, states, [FUSE, {"rename": "head", "to": "out"}])
    assert found.tensors["out"].layout == last


def test_optimizer_state_follows_and_its_scalars_are_compared_at_each_step(tmp_path):
    def states(count):
        state = {name: arange(4, 3, dtype=np.float32) for name in "ab"}
        for name, step in ("a", 1), ("b", count):
            for slot, array in ("m", -state[name]), ("step", np.array(step, np.float32)):
                state[anyshard.slot_name(name, slot)] = Shard(array, parameter=name, slot=slot)
        return [state, state]

    optimizer = anyshard.Optimizer("Adam", {"0": anyshard.ParameterGroup(["a", "b"])})
    assert_as_saved(tmp_path, states(1), FUSE, bfloat16, optimizers=optimizer)
    job = Job(2, FUSE)
    job.convert(states(1))
    with refused("invalid_argument", "differs between 'a', 'b'"):
        job.convert(states(2))


def test_a_renamed_buffer_of_each_rank_is_renamed_among_its_values(path):
    shard = Shard(arange(2), role="buffer", attributes={PER_RANK_ATTRIBUTE: True})
    job, own = Job(2, {"rename": "old", "to": "new"}), [{"old": 0}, {"old": 1, "seed": 7}]
    found = job.publish(path, [{"old": shard}] * 2, rank_values=own)
    assert found.rank_values(1, 2) == {"new": 1, "seed": 7}


@pytest.mark.parametrize("transform", [None, TRANSPOSE, {"rename": "w", "to": "w2"}])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_replicas_that_differ_are_refused_at_any_step(path, transform, dtype):
    job, w = Job(2, transform, dtype), arange(2, 3, dtype=np.float32)
    job.publish(path, [{"w": w}, {"w": w.copy()}])
    with refused("disagreement", "'w", "ranks 0 and 1 hold different data"):
        job.publish(path, [{"w": w}, {"w": w + 1}])


def test_the_replica_of_a_source_rank_is_stored_and_not_compared(path):
    states = [{"w": Shard(arange(2, 3) + rank, source_rank=1)} for rank in range(2)]
    assert_same(Job(2, TRANSPOSE).publish(path, states).read("w"), arange(2, 3).T + 1)


def test_a_plan_is_kept_until_any_rank_changes(path, monkeypatch):
    plans, plan = [], rearranging._Rearrangement
    monkeypatch.setattr(rearranging, "_Rearrangement", lambda *a: plans.append(1) or plan(*a))
    job, stages = Job(2, FUSE), [Mesh(pp=2).own("pp", stage) for stage in range(2)]

    def count_after(step, extent):
        a, b = arange(2, 3) + step, arange(extent, 3) - step
        states = [{"a": Shard(a, a.shape, stages[0])}, {"b": Shard(b, b.shape, stages[1])}]
        found = job.publish(path, states, values={"step": step})
        assert_same(found.read("ab"), np.concatenate([a, b]))
        assert found.values == {"step": step}
        return len(plans)

    assert [count_after(1, 4), count_after(2, 4), count_after(3, 5)] == [2, 2, 4]
    job.converters[1] = Converter(None, Transform.of(FUSE))
    assert [count_after(4, 5), count_after(5, 5)] == [6, 6]


def test_a_plan_is_outdated_by_other_regions_a_config_or_a_required_value(path):
    step = {"deinterleave": "w", "groups": "heads", "require": {"args.fast": [False, None]}}
    job, w = Job(2, step), arange(8)

    def publish(cut, heads, **values):
        states = [{"w": Shard(w[at], (8,), region=at)} for at in (np.s_[:cut], np.s_[cut:])]
        values[HUGGINGFACE_FILES] = {"config.json": json.dumps({"heads": heads})}
        return job.publish(path, states, values=values).read("w").tolist()

    assert publish(4, 1) == publish(3, 1) == [0, 2, 4, 6, 1, 3, 5, 7]
    assert publish(3, 2) == [0, 2, 1, 3, 4, 6, 5, 7]
    with refused("invalid_argument", "args.fast to be false"):
        publish(3, 2, args={"fast": True})


def test_a_plan_keeps_no_array_alive():
    job, w = Job(1, TRANSPOSE, "bfloat16"), np.ones((2, 3), np.float32)
    job.convert([{"w": w}])
    alive = weakref.ref(w)
    del w
    gc.collect()
    assert alive() is None


def test_ranks_with_different_transforms_are_refused():
    job = Job(2, {"deinterleave": "w", "groups": 2})
    job.converters[1] = Converter(None, Transform.of({"deinterleave": "w", "groups": 4}))
    with refused("disagreement", "ranks 0 and 1 differ in their transforms"):
        job.convert(rows({"w": arange(16)}, 2))


def test_only_a_transform_needs_a_process_for_each_rank():
    (held,) = pieces_by_rank({0: {"w": arange(2, 3)}}, 2, None, None, None)
    assert Converter(None, Transform()).convert(Team("publish", None), held) is held
    with refused("invalid_argument", "one process for each rank"):
        Converter(None, Transform.of(TRANSPOSE)).convert(Team("publish", None), held)


@pytest.mark.parametrize("dtype", ["int8", "bfloat", 16])
def test_a_bad_dtype_is_refused_at_once(dtype):
    with refused("invalid_argument", "dtype", repr(dtype), "bfloat16"):
        Converter(dtype, Transform())


def test_only_wider_float_weights_are_cast_and_they_keep_their_layouts(path):
    floats = arange(4, 2, dtype=np.float32)
    label = anyshard.Quantized("q", "ours", (4, 2), ["scales"]).attributes("scales")
    kept = {"half": floats.astype(np.float16), "counts": arange(4, 2), "z": floats + 1j}
    others = {"q.scales": Shard(floats, attributes=label), "other": Shard(floats, role="other")}
    others["buffer"] = Shard(floats, role="buffer")
    states = [own | others for own in rows(kept | {"w": floats, "d": floats.astype(float)}, 2)]
    found = Job(2, dtype=bfloat16).publish(path, states)
    assert {n for n, i in found.tensors.items() if i.dtype == bfloat16} == {"w", "d", "buffer"}
    assert found.tensors["w"].layout == Mesh(dp=2).split("dp")
    for name, array in (kept | dict.fromkeys(["w", "d"], floats.astype(bfloat16))).items():
        assert_same(found.read(name), array)


@pytest.mark.filterwarnings("ignore:tensor .* too large")
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_it_rounds_as_pytorch_does(path, name):
    torch = pytest.importorskip("torch")
    high = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    single = (high | np.uint32([0, 0xFFF, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001])).view(np.float32)
    single = single[~np.isnan(single)]
    tensors = {"single": single, "double": single.astype(float) * (1 + 2**-40)}
    dtype = getattr(torch, name)
    found = Job(1, dtype=dtype).publish(path, [tensors | {"nan": np.float32([np.nan])}], MIB)
    for key, array in tensors.items():
        expected = torch.from_numpy(array).to(dtype).view(torch.int16).numpy()
        assert_same(found.read(key).view(np.int16), expected)
    assert np.isnan(found.read("nan")).all()


def test_an_overflow_is_reported_once(path):
    state = {"w": np.full(500, 1e6, np.float32), "fits": np.float32([1, np.inf])}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Job(1, dtype="float16").publish(path, [state])
    messages = [str(each.message) for each in caught]
    assert messages == ["tensor 'w' has numbers that are too large for float16"]


@pytest.mark.parametrize("transform", [None, TRANSPOSE])
def test_arrays_on_a_gpu(path, gpu, transform):
    tensors = {"w": arange(30, 7, dtype=np.float32) / 7, "d": arange(90, dtype=np.float64) / 7}
    state = {name: gpu.put(array) for name, array in tensors.items()}
    found = Job(1, transform, bfloat16).publish(path, [state])
    assert_same(found.read("w"), (tensors["w"].T if transform else tensors["w"]).astype(bfloat16))
    assert_same(found.read("d"), tensors["d"].astype(bfloat16))


def test_memory_is_a_few_batches(path):
    state = {"w": random_bits((2048, 4096), np.float32)}
    job = Job(1, TRANSPOSE, bfloat16)
    tracemalloc.start()
    try:
        job.publish(path, [state], MIB // 4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * MIB


def test_a_publisher_patches_the_converted_tensors(path):
    w = arange(40, 50, dtype=np.float32)
    with anyshard.Publisher(path, dtype="bfloat16", transform=TRANSPOSE, fsync=False) as publisher:
        for step in range(3):
            w[step, 7] = -1.1
            publisher.publish(step, {"w": w})
            assert_same(anyshard.open(publisher.path(step)).read("w"), w.T.astype(bfloat16))
