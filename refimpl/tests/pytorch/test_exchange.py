"""`exchange=True` on real ranks. PyTorch's own sharding gives the expected values."""

import itertools
import logging
import os
import signal
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import anyshard
from anyshard._job.exchange import rounds, schedule
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import open_store
from anyshard.torch import Manager, Publisher, load, save
from anyshard.torch._loading import sharing
from support.gpu.torch_backends import TorchSimulator
from support.helpers import data_files, record_reads, refused
from support.torch_ranks import assert_equal, layers, on_ranks, state_by_name, take_steps

ROWS, COLUMNS, ALL = Shard(0), Shard(1), Replicate()
CHUNK, ROUND = 2**10, 2**16  # Small tensors then take many rounds.


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def grid():
    return init_device_mesh("cpu", (2, 2))


def weights(count=4, shape=(250, 258)):
    """Matrices with small tensors between them, which share their chunks."""
    torch.manual_seed(0)
    sizes = {"weight": shape, "bias": (shape[1], 1)}
    return {f"{n}.{name}": torch.randn(size) for n in range(count) for name, size in sizes.items()}


def spread(tensors, mesh, *placements):
    return {
        name: distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)
        for name, tensor in tensors.items()
    }


def spoiled(state):
    return {name: torch.full_like(tensor, 7) for name, tensor in state.items()}


def local(state):
    return {n: each.to_local() if hasattr(each, "to_local") else each for n, each in state.items()}


def bytes_to_load(path, expected, group=None, **options):
    """Check a load, and give the tensor bytes that each rank has read for it."""
    with pytest.MonkeyPatch.context() as patch:
        reads = record_reads(patch)
        load(path, state := spoiled(expected), group=group, **options)
    assert_equal(local(state), local(expected))
    own = sum(size for key, size in reads if "/c." in key and "index" not in key)
    dist.all_gather_object(counts := [None] * dist.get_world_size(group), own, group)
    return np.array(counts)


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def onto_columns(rank, path):
    schedule.ROUND_BYTES = 2**20  # 128 chunks, as by default
    tensors = weights(shape=(1024, 2048))
    save(path, spread(tensors, line(), ROWS), chunk_bytes=2**13)
    wanted = spread(tensors, line(), COLUMNS)
    return [bytes_to_load(path, wanted, exchange=each) / nbytes(tensors) for each in (False, True)]


@pytest.mark.integration
def test_rows_onto_eight_columns_are_read_once(path):
    plain, exchanged = on_ranks(8, onto_columns, path)[0]
    assert plain.sum() > 7.9
    assert 1 <= exchanged.sum() < 1.05 and exchanged.max() < 0.14


def between_layouts(rank, folder):
    schedule.ROUND_BYTES = ROUND
    tensors, mesh = weights(), grid()
    places = [(line(), ROWS), (line(), COLUMNS), (mesh, ALL, ROWS), (mesh, COLUMNS, ROWS)]
    for number, place in enumerate(places):
        save(folder / str(number), spread(tensors, *place), chunk_bytes=CHUNK)
    for number, place in itertools.product(range(len(places)), [*places, (mesh, ALL, ALL)]):
        counts = bytes_to_load(folder / str(number), spread(tensors, *place), exchange=True)
        assert 1 <= counts.sum() / nbytes(tensors) < 1.1, (number, place)

    odd = {"one row": torch.rand(1, 3), "none": torch.rand(0, 3), "cube": torch.rand(3, 5, 7)}
    odd |= {"flags": torch.rand(5, 3) > 0.5, "wide": torch.rand(2, 9, dtype=torch.complex128)}
    save(folder / "odd", spread(odd, line(), ROWS) | {"scalar": torch.tensor(3)})
    schedule.ROUND_BYTES = 24  # Batches then end in the middle of rows.
    for place in places[1:]:
        wanted = spread(odd, *place) | {"scalar": torch.tensor(3)}
        bytes_to_load(folder / "odd", wanted, exchange=True)

    schedule.ROUND_BYTES = ROUND  # As for NCCL, but with the host as the device.
    sharing.link_on = lambda device, *others: sharing.DeviceLink(*others, device)
    for place in places:
        bytes_to_load(folder / "0", spread(tensors, *place), exchange=True)


@pytest.mark.integration
def test_any_layout_is_exchanged_into_any_other(tmp_path):
    on_ranks(4, between_layouts, tmp_path)


def from_any_source(rank, folder):
    schedule.ROUND_BYTES = ROUND
    tensors, mesh, path = weights(), line(), folder / "rows"
    save(path, spread(tensors, mesh, ROWS), chunk_bytes=CHUNK)

    def check(path, expected, **options):
        counts = bytes_to_load(path, spread(expected, mesh, COLUMNS), exchange=True, **options)
        return counts.sum() / nbytes(tensors)

    for dtype in (torch.bfloat16, torch.float64):
        assert check(path, {n: t.to(dtype) for n, t in tensors.items()}, cast=True) < 1.1

    changed = dict(tensors)
    changed["fused"] = torch.cat([changed.pop("0.weight"), changed.pop("1.weight")])
    changed["2.weight"] = changed["2.weight"].T.contiguous()
    changed["3.weight"] = changed["3.weight"].reshape(258, 250)
    steps = [
        {"concatenate": ["0.weight", "1.weight"], "to": "fused"},
        {"permute": "2.weight", "dims": [1, 0]},
        {"reshape": "3.weight", "shape": [258, 250]},
    ]
    assert check(path, changed, transform=steps) < 1.15
    check(path, {n: t.half() for n, t in changed.items()}, transform=steps, cast=True)
    cropped = tensors | {"0.weight": tensors["0.weight"][:10]}
    assert check(path, cropped, transform={"crop": "0.weight", "size": 10}) < 0.85
    grown = tensors | {"0.weight": torch.cat([tensors["0.weight"], torch.full((6, 258), 7.0)])}
    check(path, grown, transform={"grow": "0.weight", "size": 256})

    newer = tensors | {"0.weight": -tensors["0.weight"]}
    kept = [name for name in tensors if name != "0.weight"]
    save(folder / "delta", spread(newer, mesh, ROWS), base=path, inherit=kept, chunk_bytes=CHUNK)
    assert 1 <= check(folder / "delta", newer) < 1.1

    publisher, patched = Publisher(folder / "steps", chunk_bytes=CHUNK), dict(tensors)
    for step in range(3):
        patched[f"{step}.weight"] = patched[f"{step}.weight"].index_fill(1, torch.tensor(5), step)
        publisher.publish(step, spread(patched, mesh, ROWS))
    (last,) = (folder / "steps").glob("*2")
    assert SaveReader(open_store(last)).manifest.patched
    check(last, patched)

    if rank == 0:
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        matrix, halves = tensors["0.weight"].numpy(), (np.s_[:, 100:], np.s_[:, :100])
        pieces = [anyshard.Shard(matrix[at], matrix.shape, region=at) for at in halves]
        anyshard.save(folder / "regions", {"w": pieces})
    dist.barrier()
    check(folder / "model.safetensors", tensors, format="auto")
    check(folder / "regions", {"w": tensors["0.weight"]})
    check(folder / "regions", {"w": grown["0.weight"]}, transform={"grow": "w", "size": 256})


@pytest.mark.integration
def test_casts_transforms_deltas_patches_and_other_formats_are_exchanged(tmp_path):
    on_ranks(3, from_any_source, tmp_path)


def on_a_device(rank, path):
    schedule.ROUND_BYTES = ROUND
    tensors = weights(2)
    save(path, spread(tensors, line(), ROWS))
    wanted = spread(tensors | {"0.weight": tensors["0.weight"].half()}, line(), COLUMNS)
    with pytest.MonkeyPatch.context() as patch:
        (simulator := TorchSimulator()).install(patch)
        load(path, state := spoiled(wanted), exchange=True, cast=True)
        assert not simulator.in_flight() and sum(simulator.transfers) == nbytes(local(wanted))
    assert_equal(local(state), local(wanted))


def test_targets_may_be_on_a_simulated_accelerator(path):
    on_ranks(2, on_a_device, path)


def tied(seed):
    model = layers(seed, 3)
    model[2].weight = model[0].weight
    return model


def unlike_ranks(rank, folder):
    schedule.ROUND_BYTES = ROUND
    tensors, path = weights(), folder / "rows"
    save(path, spread(tensors, line(), ROWS), chunk_bytes=CHUNK)

    stage = {name: each for name, each in tensors.items() if int(name[0]) // 2 == rank // 2}
    stage = spread(stage, init_device_mesh("cpu", (2, 2), mesh_dim_names="pt")["t"], COLUMNS)
    assert bytes_to_load(path, stage, exchange=True).sum() < 1.1 * nbytes(tensors)
    assert bytes_to_load(path, tensors if rank == 2 else {}, exchange=True)[[0, 1, 3]].sum() == 0

    strided = {"0.weight": torch.empty(258, 500)[:, ::2].T, "twice": torch.empty(250, 258)}
    load(path, strided, rename={"twice": "0.weight"}, exchange=True)
    assert all(torch.equal(each, tensors["0.weight"]) for each in strided.values())

    group = dist.new_group([1, 2, 3])
    if rank:
        assert bytes_to_load(path, tensors, group, exchange=True).sum() < 1.1 * nbytes(tensors)
    bytes_to_load(path, tensors, exchange=True, distributed=False)

    heard = []
    logging.getLogger("anyshard").warning = heard.append
    assert bytes_to_load(path, tensors, exchange=rank != 2).min() >= nbytes(tensors)
    assert len(heard) == (rank == 0)
    assert rank or "rank 0 loads with exchange=True, but rank 2 with neither" in heard[0]
    mixed = bytes_to_load(path, tensors, **{"exchange" if rank else "broadcast": True})
    assert mixed.sum() < 1.1 * nbytes(tensors)

    for option in ("exchange", "broadcast"):
        reports, both = [], spread(tensors, line(), COLUMNS) | {"0.weight": tensors["0.weight"]}
        options = {option: True, "progress": lambda *report, to=reports: to.append(report)}
        bytes_to_load(path, both, **options)
        assert reports == sorted(reports) and {total for _, total in reports} == {reports[-1][0]}

    def job(model):
        return {"model": model, "optimizer": optim.AdamW(model.parameters())}

    first, second = job(fully_shard(tied(0))), job(fully_shard(tied(1), mesh=hybrid()))
    take_steps(*first.values())
    Manager(folder / "run").save(2, first)
    assert Manager(folder / "run").resume(second, exchange=True) == 2
    assert_equal(state_by_name(*second.values()), state_by_name(*first.values()))
    assert second["model"][2].weight is second["model"][0].weight


def hybrid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


@pytest.mark.integration
def test_ranks_may_want_and_ask_for_different_things(tmp_path):
    on_ranks(4, unlike_ranks, tmp_path)


def in_little_memory(rank, path):
    schedule.ROUND_BYTES = 2**18
    tensors, sizes = weights(1, (2048, 1024)), []
    save(path, spread(tensors, line(), ROWS), chunk_bytes=CHUNK)
    buffers = sharing.HostLink.buffers
    sharing.HostLink.buffers = lambda link, *both: (sizes.extend(both), buffers(link, *both))[1]
    state = {name: torch.empty_like(each, dtype=torch.float64) for name, each in tensors.items()}
    load(path, state, exchange=True, cast=True)  # The first imports modules.
    tracemalloc.start()  # It sees NumPy's memory. PyTorch's is in `sizes`.
    load(path, state, exchange=True, cast=True)
    assert torch.equal(state["0.weight"], tensors["0.weight"].double())
    return tracemalloc.get_traced_memory()[1], max(sizes)


def test_memory_follows_the_round_and_not_the_tensors(path):
    for peak, message in on_ranks(3, in_little_memory, path):
        assert peak < 6 * 2**18 and message <= 2**18 + 16  # The matrix is 32 rounds' worth.


def failing(rank, path):
    schedule.ROUND_BYTES = ROUND
    tensors = weights()
    save(path, spread(tensors, line(), ROWS), chunk_bytes=CHUNK)
    wanted = spread(tensors, line(), COLUMNS)

    def fails_later(function, error):
        calls = itertools.count()

        def failing(*arguments):
            result = function(*arguments)
            if rank == 1 and next(calls) == 3:
                raise error
            return result

        return failing

    for name in ("read_end_to_end", "_pack", "deliver_arrivals"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rounds, name, fails_later(getattr(rounds, name), MemoryError("no room")))
            others = refused("missing_rank", "no room", "on rank 1")
            with pytest.raises(MemoryError) if rank == 1 else others:
                load(path, spoiled(wanted), exchange=True)
    with pytest.MonkeyPatch.context() as patch:
        lost = rounds.LinkLost("send to rank 2")
        patch.setattr(sharing.HostLink, "swap", fails_later(sharing.HostLink.swap, lost))
        with refused("missing_rank", "rank 1 failed to send to rank 2"):
            load(path, spoiled(wanted), exchange=True)
    bytes_to_load(path, wanted, exchange=True)  # No message was left on its way.

    if rank == 0:
        (file,) = data_files(path, 2)
        data = bytearray(file.read_bytes())
        data[len(data) * 7 // 8] ^= 1
        file.write_bytes(data)
    dist.barrier()
    with refused("corrupt", "'3.weight'", "rank-00002") as caught:
        load(path, state := spoiled(wanted), exchange=True)
    changed = {name for name, each in local(state).items() if (each != 7).any()}
    assert changed and changed <= set(caught.value.touched)
    load(path, spoiled(wanted), exchange=True, verify=False)
    return caught.value.tensor, caught.value.file


def test_a_failure_in_mid_exchange_reaches_every_rank(path):
    assert len(set(on_ranks(3, failing, path))) == 1


def dying(rank, path):
    schedule.ROUND_BYTES = ROUND
    save(path, spread(weights(), line(), ROWS))

    def die(done, total):
        if rank == 2 and done > total // 3:
            os.kill(os.getpid(), signal.SIGKILL)

    with refused("missing_rank", "rank 2 did not read and send its share"):
        load(path, spread(weights(), line(), COLUMNS), exchange=True, progress=die, timeout=5)


@pytest.mark.integration
def test_a_rank_that_dies_in_mid_exchange_is_named(path):
    on_ranks(4, dying, path, dead=[2], tcp=True)
