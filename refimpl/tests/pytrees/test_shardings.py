"""Shardings as layouts and regions, what is written and read, async saves, and the manager."""

import gc
import itertools
import threading
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

import anyshard
import anyshard.jax
from support.helpers import arange, assert_same, data_files, record_reads, refused
from support.jax_jobs import abstract, assert_same_tree, mesh_of, placed

pytestmark = pytest.mark.integration

WHOLE = arange(8, 16)


def shardings():
    devices = np.array(jax.devices())
    grid, shuffled = mesh_of(a=2, b=4), mesh_of(devices[[5, 1, 7, 2]], a=2, b=2)
    specs = [(), ("a",), (None, "b"), ("b", "a"), (("b", "a"),), (None, ("a", "b"))]
    named = [NamedSharding(m, PartitionSpec(*spec)) for m in (grid, shuffled) for spec in specs]
    unnamable = NamedSharding(
        Mesh(devices.reshape(4, 2), ("data-parallel", "x")), PartitionSpec("data-parallel")
    )
    explicit = jax.make_mesh((8,), ("x",), axis_types=(AxisType.Explicit,))
    many = mesh_of(**{f"idle{n}": 1 for n in range(20)}, x=2)
    others = [NamedSharding(mesh, PartitionSpec("x")) for mesh in (explicit, many)]
    return [*named, unnamable, *others, SingleDeviceSharding(devices[3])]


def test_from_every_sharding_to_every_other(path):
    every = shardings()
    anyshard.jax.save(path, [jax.device_put(WHOLE + n, each) for n, each in enumerate(every)])
    anyshard.verify(path)
    for sharding in every:
        like = [jax.ShapeDtypeStruct(WHOLE.shape, WHOLE.dtype, sharding=sharding)] * len(every)
        for number, array in enumerate(anyshard.jax.load(path, like)):
            assert array.sharding == sharding
            for shard in array.addressable_shards:
                assert_same(np.asarray(shard.data), (WHOLE + number)[shard.index])


def test_a_layout_gives_each_rank_what_its_device_held(tmp_path):
    for number, sharding in enumerate(shardings()[:12]):
        anyshard.jax.save(path := tmp_path / str(number), {"w": jax.device_put(WHOLE, sharding)})
        layout = anyshard.open(path).tensors["w"].layout
        assert layout.mesh == anyshard.Mesh(dict(sharding.mesh.shape))
        for rank, device in enumerate(sharding.mesh.devices.flat):
            held = WHOLE[sharding.devices_indices_map(WHOLE.shape)[device]]
            assert_same(anyshard.open(path).read("w", layout=layout, rank=rank), held)


def test_any_other_sharding_is_stored_as_regions_once(path):
    from jax._src.sharding_impls import GSPMDSharding

    named = NamedSharding(mesh_of(a=2, b=4), PartitionSpec(None, "b"))
    opaque = GSPMDSharding(jax.devices(), named._to_xla_hlo_sharding(2))
    tree = {"w": jax.make_array_from_callback(WHOLE.shape, opaque, WHOLE.__getitem__)}
    anyshard.jax.save(path, tree)
    assert isinstance(anyshard.open(path).tensors["w"].layout, anyshard.Explicit)
    assert [len(data_files(path, rank)) for rank in range(8)] == [1] * 4 + [0] * 4
    assert_same_tree(anyshard.jax.load(path, tree), tree)


def test_reshard_and_the_map_understand_it(path, tmp_path, cli):
    tree = {
        "params": {"w": placed(WHOLE, mesh_of(dp=2, tp=2), "dp", "tp")},
        "key": jax.random.key(1),
    }
    anyshard.jax.save(path, tree)
    assert (
        "mesh dp=2,tp=2: split('dp', dim=0).split('tp', dim=1)"
        in cli("inspect", path, "--map", "w").output
    )
    cli("reshard", path, tmp_path / "new", "--mesh", "dp=1, tp=4")
    resharded = anyshard.open(tmp_path / "new")
    layout = resharded.tensors["w"].layout
    assert_same(resharded.read("w", layout=layout, rank=1), WHOLE[:, 4:8])
    assert_same_tree(anyshard.jax.load(tmp_path / "new", tree), tree)


def test_few_files_hold_each_replica_once_and_a_load_reads_it_once(path, monkeypatch):
    mesh = mesh_of(dp=4, tp=2)
    specs = itertools.cycle([(), ("tp",), (None, "tp"), ("dp", "tp")])
    tree = [placed(arange(256, 256) + n, mesh, *next(specs)) for n in range(100)]
    nbytes = sum(array.nbytes for array in tree)
    anyshard.jax.save(path, tree)
    files = [file for rank in range(8) for file in data_files(path, rank)]
    assert len(files) == 8
    assert nbytes <= sum(file.stat().st_size for file in files) < 1.01 * nbytes

    reads = record_reads(monkeypatch)
    for spec in [(), (None, "x")]:
        like = [placed(np.zeros((256, 256), np.int32), mesh_of(x=4, y=2), *spec)] * len(tree)
        assert_same_tree(anyshard.jax.load(path, like), tree, like)
        assert nbytes <= sum(size for _, size in reads) < 1.02 * nbytes
        reads.clear()


def test_shapes_from_eval_shape_take_the_current_mesh(path):
    anyshard.jax.save(path, {"w": WHOLE})
    with jax.set_mesh(mesh := jax.make_mesh((8,), ("x",), axis_types=(AxisType.Explicit,))):
        like = jax.eval_shape(
            lambda: {"w": jnp.zeros((8, 16), int, out_sharding=PartitionSpec("x"))}
        )
        assert_same_tree(anyshard.jax.load(path, like), {"w": placed(WHOLE, mesh, "x")})
    with refused("mismatch", "'w'", "jax.set_mesh"):
        anyshard.jax.load(path, like)


def test_the_current_mesh_changes_no_sharding_memory_kind_or_weak_type(path):
    rows = NamedSharding(mesh_of(a=2), PartitionSpec("a"))
    tree = {
        "weak": jax.device_put(jnp.full(4, 0.5), rows),
        "one device": jax.device_put(3, jax.devices()[5]),
        "offloaded": jax.device_put(WHOLE, rows.with_memory_kind("pinned_host")),
        "keys": jax.device_put(jax.random.split(jax.random.key(0)), rows),
    }
    with jax.set_mesh(jax.make_mesh((8,), ("x",), axis_types=(AxisType.Explicit,))):
        anyshard.jax.save(path, tree)
        loaded = anyshard.jax.load(path, tree)
    assert_same_tree(loaded, tree)
    assert jax.tree.map(jax.typeof, loaded) == jax.tree.map(jax.typeof, tree)
    assert loaded["offloaded"].sharding.memory_kind == "pinned_host"


def test_a_sharding_that_does_not_divide_is_named(path):
    anyshard.jax.save(path, {"w": WHOLE})
    rows = NamedSharding(mesh_of(x=3), PartitionSpec("x"))
    with refused("mismatch", "'w'", "does not fit"):
        anyshard.jax.load(path, {"w": jax.ShapeDtypeStruct((8, 16), np.int32, sharding=rows)})


@partial(jax.jit, donate_argnums=0)
def donate(arrays):
    return jax.tree.map(lambda array: array + 1, arrays)


def test_an_async_save_is_safe_from_donation_deletion_and_changes(path, monkeypatch):
    mesh, host, whole = mesh_of(a=2, b=4), arange(5), arange(512, 512)
    arrays = donate([placed(whole - 1, mesh, "a", "b"), placed(whole - 1, mesh)] * 1)
    doomed, may_write = jnp.asarray(whole) * 1, threading.Event()
    agree = anyshard.jax._saving.TreeDescription.agree
    monkeypatch.setattr(
        anyshard.jax._saving.TreeDescription, "agree", lambda own: may_write.wait() and agree(own)
    )
    pending = anyshard.jax.save_async(path, tree := {"a": arrays, "b": doomed, "c": host, "n": [1]})
    try:
        host[:], tree["n"][0] = 0, 2
        doomed.delete()
        for _ in range(3):
            arrays = jax.block_until_ready(donate(arrays))
        assert (arrays[0] == whole + 3).all()
    finally:
        may_write.set()
    pending.wait()
    expected = {"a": [whole, whole], "b": whole, "c": arange(5), "n": [1]}
    assert_same_tree(anyshard.jax.load(path), expected)


def test_no_array_is_kept_after_a_save_or_a_load(path):
    gc.disable()
    try:
        array = donate(jnp.ones(2**16))
        anyshard.jax.save(path, [array])
        address = array.unsafe_buffer_pointer()
        assert donate(array).unsafe_buffer_pointer() == address  # So nothing held on to it.
        loaded = weakref.ref(anyshard.jax.load(path)[0].base)
        assert loaded() is None
    finally:
        gc.enable()


def test_donating_a_loaded_replica_changes_no_other(path):
    anyshard.jax.save(path, tree := [placed(WHOLE, mesh_of(a=8))])
    (stepped,) = donate(donate(anyshard.jax.load(path, tree)))
    for shard in stepped.addressable_shards:
        assert_same(np.asarray(shard.data), WHOLE + 2)


def test_the_manager_keeps_mirrors_and_resumes(path, tmp_path):
    options = {"keep_last": 1, "keep_best": 1, "mirror": tmp_path / "mirror", "save_minutes": 60}
    first = {"w": placed(WHOLE, mesh_of(a=8), "a")}
    with anyshard.jax.Manager(path, **options) as manager:
        step, tree = manager.resume(first)
        assert step is None and tree is first and not manager.should_save()
        for step, loss in enumerate([3, 1, 2, 4], 1):
            manager.save_async(step, tree := donate(tree), metric=jnp.float32(loss))
    assert (manager.steps(), manager.best()) == ([2, 4], 2)

    like = abstract({"w": placed(WHOLE, mesh_of(a=2), None, "a")})
    step, resumed = anyshard.jax.Manager(tmp_path / "new", mirror=tmp_path / "mirror").resume(like)
    assert step == 4
    assert_same_tree(resumed, tree, like)
    data_files(path / "step-4")[0].write_bytes(b"damaged")
    step, resumed = anyshard.jax.Manager(path).resume(fallback=True)
    assert step == 2
    assert_same_tree(resumed, {"w": WHOLE + 2})
    with refused("invalid_argument", "no transform=", "anyshard.jax.load"):
        manager.resume(like, transform=[])


def test_a_delta_leaves_the_named_tensors_to_its_base(path, tmp_path):
    def tree(step):
        frozen = placed(WHOLE[0, :8], mesh_of(a=8), "a")
        return {"params": {"frozen": frozen, "lora": jnp.full(99, step)}, "step": jnp.int32(step)}

    anyshard.jax.save(path, tree(1))
    anyshard.jax.save(tmp_path / "delta", tree(2), base=path, inherit=["frozen"])
    assert anyshard.open(tmp_path / "delta").tensors["frozen"].layout is None
    assert_same_tree(anyshard.jax.load(tmp_path / "delta", tree(0)), tree(2))
    with refused("invalid_argument", "inherit="):
        anyshard.jax.save(tmp_path / "other", tree(2), base=path)


def test_a_grown_vocabulary_keeps_the_new_rows(path):
    anyshard.jax.save(path, {"params": {"embed": WHOLE[:5]}})
    like = {"params": {"embed": placed(-WHOLE, mesh_of(a=4), "a")}}
    loaded = anyshard.jax.load(path, like, transform={"grow": "embed", "size": 8})
    assert_same(np.asarray(loaded["params"]["embed"]), np.concatenate([WHOLE[:5], -WHOLE[5:]]))
