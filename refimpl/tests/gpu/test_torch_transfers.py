"""PyTorch's tensors on an accelerator, moved by PyTorch alone."""

import sys

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import anyshard
import anyshard.torch
from anyshard import Mesh, Shard
from anyshard._devices import torch_device
from anyshard._dtypes import NAMES
from anyshard_conformance.reference import Reference
from anyshard_conformance.runner import Runner
from support.helpers import arange, assert_same, data_files, random_bits, refused

MIB = 2**20
DTYPES = [name for name in NAMES if hasattr(torch, name)]
VIEWS = {
    "contiguous": lambda a: a,
    "columns": lambda a: a[:, 3:-2],
    "transposed": lambda a: a.T,
    "every other": lambda a: a[1::2, ::3],
}


@pytest.fixture(autouse=True)
def _without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


def save(path, state, **options):
    anyshard.save(path, state, fsync=False, overwrite=True, **options)


def save_async(path, state, **options):
    with anyshard.AsyncSaver() as saver:
        saver.save(path, state, fsync=False, overwrite=True, **options)


both_ways = pytest.mark.parametrize("saving", [save, save_async])


def round_trip(on, path, arrays, saving=save, view=lambda a: a, **options):
    """Through a view of each array into a checkpoint, and back into a view of zeros."""
    saving(path, {name: view(on.put(array)) for name, array in arrays.items()}, **options)
    checkpoint = anyshard.open(path, threads=options.get("threads"))
    rooms = {name: on.put(np.zeros_like(array)) for name, array in arrays.items()}
    checkpoint.load_into({name: view(room) for name, room in rooms.items()})
    for name, array in arrays.items():
        assert_same(checkpoint.read(name), view(array))
        expected = np.zeros_like(array)
        view(expected)[...] = view(array)
        assert_same(on.get(rooms[name]), expected)


@both_ways
def test_every_dtype_keeps_its_bits(accelerator, path, saving):
    shapes = [(), (0, 3), (7, 5)]
    arrays = {f"{name}{shape}": random_bits(shape, name) for name in DTYPES for shape in shapes}
    round_trip(accelerator, path, arrays, saving)
    strided = {name: random_bits((7, 5), name) for name in DTYPES}
    round_trip(accelerator, path, strided, saving, lambda a: a[1:, ::2].T)


@both_ways
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("threads", [1, 3])
def test_many_batches_through_any_view(accelerator, path, saving, view, threads):
    arrays = {"w": random_bits((1301, 1501), np.float64), "b": random_bits((33, 9), "bfloat16")}
    options = {"threads": threads, "object_bytes": 16 * MIB // threads}
    round_trip(accelerator, path, arrays, saving, view, **options)


@pytest.mark.parametrize("options", [{"compression": "zstd"}, {"chunk_bytes": 9 * MIB}], ids=str)
def test_compressed_and_large_chunks(accelerator, path, options):
    round_trip(accelerator, path, {"w": arange(1100, 2000)}, view=VIEWS["columns"], **options)


def test_conformance_properties(accelerator):
    """Dtypes that PyTorch lacks stay on the host."""
    reference = Reference()
    reference.to_device = lambda a: accelerator.put(a) if a.dtype.name in DTYPES else a
    reference.to_host = lambda a: a if isinstance(a, np.ndarray) else accelerator.get(a)
    results = Runner(reference).properties(15 if accelerator.is_simulated else 250, seed=0)
    assert {each.outcome for each in results} == {"passed"}, [each.message for each in results]


def test_padding_is_checked_and_cleared_and_targets_are_cast(accelerator, path):
    layout = Mesh(tp=1).pad(1, 8)
    padded = np.pad(arange(3, 5) + 1, [(0, 0), (0, 3)])
    save(path, {"w": Shard(accelerator.put(padded), (3, 5), layout)})
    for dtype in ("int32", "bfloat16"):
        target = accelerator.put(np.ones((8, 3), dtype)).T
        anyshard.open(path).load_into({"w": Shard(target, layout=layout)}, rank=0, cast=True)
        assert_same(accelerator.get(target), padded.astype(dtype))
    padded[2, 7] = 1
    with refused("nonzero_padding", "'w'"):
        save(path, {"w": Shard(accelerator.put(padded), (3, 5), layout)})


@both_ways
def test_a_save_and_a_load_come_after_the_callers_stream(accelerator, path, saving):
    whole, options = arange(8, MIB // 4), {"threads": 4, "object_bytes": MIB}
    tensor, values, negated = map(accelerator.put, (np.zeros_like(whole), whole, -whole))
    saving(path, {"w": tensor}, **options)  # Allocating can wait for all streams.
    with accelerator.late_write(tensor, values):
        saving(path, {"w": tensor}, **options)
    assert_same(anyshard.open(path).read("w"), whole)
    with accelerator.late_write(tensor, negated):
        anyshard.open(path, threads=4).load_into({"w": tensor})
    assert_same(accelerator.get(tensor), whole)


def test_lazy_views_parameters_and_inference_tensors(accelerator, path):
    conjugate = accelerator.put(np.complex64([1 + 2j])).conj()
    save(path, {"w": conjugate})
    assert anyshard.open(path).read("w").tolist() == [1 - 2j]
    with refused("invalid_argument", "'w'", "conjugate"):
        anyshard.open(path).load_into({"w": conjugate})
    save(path, {"w": torch.nn.Parameter(accelerator.put(np.float32([1, 2])))})
    with torch.inference_mode():
        frozen = torch.zeros(2, device=accelerator.device)
    for target in (frozen, torch.nn.Parameter(torch.zeros(2, device=accelerator.device))):
        anyshard.open(path).load_into({"w": target})
        assert target.tolist() == [1, 2]


def test_damaged_bytes_never_reach_the_device(accelerator, path):
    save(path, {"w": np.ones((1536, 1536), np.int32)}, threads=1)
    (file,) = data_files(path)
    data = bytearray(file.read_bytes())
    data[5 * MIB : 5 * MIB + 64] = b"\x07" * 64
    file.write_bytes(data)
    target = accelerator.put(np.zeros((1536, 1536), np.int32))
    with refused("corrupt", "'w'", file):
        anyshard.open(path, threads=1).load_into({"w": target})
    assert (target.min(), target.max()) == (0, 1)


class Wrapper(torch.Tensor):
    """Built as torchao's float8 weights are. `inner` gives the tensor that it stands for."""

    def __new__(cls, inner):
        like = inner()
        made = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        if operation is torch.ops.aten.detach.default:
            return cls(arguments[0].inner)
        return operation(*tree_map_only(cls, lambda each: each.inner(), arguments), **options or {})


class Opaque(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return cls(arguments[0].inner)


@pytest.fixture(
    params=["host", "torch_simulated", pytest.param("torch_cuda", marks=pytest.mark.gpu)]
)
def device(request):
    return request.getfixturevalue(request.param).device


def test_a_wrapper_gives_what_it_wraps_or_is_refused(device, path):
    inner = torch.arange(6.0, device=device).bfloat16()
    save(path, {"w": Wrapper(lambda: inner)})
    inner.zero_()
    anyshard.open(path).load_into({"w": Wrapper(lambda: inner)})
    assert inner.tolist() == [*range(6)]
    with refused("invalid_argument", "'w'", "only copies"):
        anyshard.open(path).load_into({"w": Wrapper(inner.clone)})
    with refused("invalid_argument", "'w'", "Opaque"):
        save(path, {"w": Opaque(lambda: inner)})


@pytest.mark.parametrize(("start", "kept_bytes"), [(0, 0), (1024, 0), (1024, 4096)])
def test_freed_storage_is_refused(device, path, start, kept_bytes):
    view = torch.ones(2048, device=device)[start : start + 8]
    anyshard.torch.save(path, {"w": view})
    anyshard.torch.save_async(path, {"w": view, "v": anyshard.torch.PerRank(view)}, overwrite=True)
    anyshard.torch.load(path, {"w": view})
    view.untyped_storage().resize_(kept_bytes)  # None of those has made it unresizable.
    for call in (anyshard.torch.save, anyshard.torch.save_async):
        with refused("invalid_argument", "'w'", "freed"):
            call(path, {"w": view}, overwrite=True)
    with refused("invalid_argument", "'w'", "freed"):
        anyshard.torch.load(path, {"w": view})


@both_ways
def test_small_tensors_cross_in_large_transfers(torch_simulated, path, saving):
    state = {f"w{n}": torch_simulated.put(arange(10, 10) + n) for n in range(400)}
    saving(path, state, threads=1)
    anyshard.open(path).load_into(state)
    assert torch_simulated.transfers == [400 * 400] * 2


@both_ways
@pytest.mark.parametrize("lack", ["streams", "device memory"])
def test_a_device_that_lacks_something_is_only_slower(torch_simulated, path, saving, lack):
    if lack == "streams":
        torch_simulated.streams = None
    torch_simulated.is_full = lack == "device memory"
    arrays = {f"w{n}": random_bits((30, 20), np.float32, n) for n in range(9)}
    for view in VIEWS.values():
        round_trip(torch_simulated, path, arrays, saving, view)


def test_a_new_run_learns_at_once_that_it_cannot_pin_memory(torch_simulated, path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, device="meta"), torch.nn.Linear(2, 2))
    assert anyshard.torch.Manager(path).resume(model) is None
    torch_simulated.can_pin = False
    with refused("device", "'1.weight'", "out of memory"):
        anyshard.torch.Manager(path).resume(model)


def test_a_new_run_takes_a_state_that_is_not_ready(path):
    for state in ({"model": torch.nn.LazyLinear(3)}, {"w": torch.eye(2).to_sparse()}, None):
        assert anyshard.torch.Manager(path).resume(state) is None


def test_another_librarys_memory_is_read_in_aligned_words(accelerator, path):
    whole = random_bits((129,), np.float16)
    foreign = torch.from_dlpack(accelerator.put(whole)[1:]).view(8, 16)[:, :8]
    assert (foreign.storage_offset(), torch_device.widest_word(foreign, 0, 16)) == (0, 2)
    save(path, {"w": foreign})
    assert_same(anyshard.open(path).read("w"), whole[1:].reshape(8, 16)[:, :8])


def test_a_host_tensor_cannot_be_freed_under_a_plan():
    source, target = torch.arange(4), torch.zeros(4, dtype=torch.int64)
    plan = anyshard.ReshardPlan([{"w": source}], [{"w": target}])
    for tensor in (source, target):
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
    plan.run()
    assert target.tolist() == [0, 1, 2, 3]


def test_a_snapshot_pins_little_more_than_it_holds_and_only_once(torch_simulated, path):
    sizes = [5 * MIB, *[3 * MIB // 2] * 8, *[1000] * 50]  # just over a power of two in all
    state = {f"w{n}": torch.full((size,), n, dtype=torch.uint8) for n, size in enumerate(sizes)}
    with anyshard.AsyncSaver() as saver:
        for _ in range(2):
            saver.save(path, state, fsync=False, overwrite=True)
    assert torch_simulated.pinned == [16 * MIB, 2 * MIB]
    for name, tensor in state.items():
        assert_same(anyshard.open(path).read(name), tensor.numpy())


def test_the_simulator_notices_a_missing_wait(torch_simulated, path, monkeypatch):
    tensor = torch_simulated.put(arange(100))
    with monkeypatch.context() as patch:
        patch.setattr(torch_device._TorchLane, "wait", lambda lane: None)
        save(path, {"w": tensor})
    assert not np.array_equal(anyshard.open(path).read("w"), arange(100))
    save(path, {"w": tensor})
    assert_same(anyshard.open(path).read("w"), arange(100))
