"""demo: real processes save a small transformer on a 2 x 2 mesh, and three others load it."""

from __future__ import annotations

import math
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, TypeVar

import click
import numpy as np

import anyshard
from anyshard._cli.terminal import INVALID, say, size_text
from anyshard._dtypes import Array, named
from anyshard._layout.layout import Mesh

Result = TypeVar("Result")

# None of these divides evenly by 3, and two do not by 2.
_VOCABULARY, _WIDTH, _HIDDEN, _LAYERS = 1001, 128, 347, 4
_SLOTS = ("exp_avg", "exp_avg_sq", "fp32_master")
_STEP = 1000
_SAVERS, _LOADERS = Mesh(dp=2, tp=2), Mesh(dp=3)


class _Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    tp_dim: int | None = None
    sections: int = 1


@click.command()
@click.option("--keep", metavar="FOLDER", help="Leave the checkpoints here, replacing a demo's.")
def demo(keep: str | None) -> None:
    """Save on 4 processes, reshard to 3, and compare every element."""
    import tempfile

    with ExitStack() as stack:
        folder = keep or stack.enter_context(tempfile.TemporaryDirectory(prefix="anyshard-demo-"))
        saved, resharded = os.path.join(folder, "dp2-tp2"), os.path.join(folder, "dp3")
        tensors = [array for _, _, _, array in _training_state()]
        size = size_text(sum(array.nbytes for array in tensors))
        say(f"A {_LAYERS}-layer transformer with Adam state: {len(tensors)} tensors, {size}\n")

        def save() -> None:
            save_id = anyshard.new_save_id()
            receipts = _on_each_rank(partial(_save_rank, saved, save_id), _SAVERS.size)
            anyshard.commit(saved, save_id=save_id, receipts=receipts, overwrite=True)

        _timed("1. Save from 4 processes: FSDP2 over tensor parallel, dp=2 x tp=2", save)
        _timed(
            "2. Reshard to 3 ranks",
            lambda: anyshard.reshard(
                saved, resharded, mesh=_LOADERS, layout="fsdp2", overwrite=True
            ),
        )
        counts = _timed(
            "3. Load in 3 processes, and compare with the original",
            lambda: _on_each_rank(partial(_check_rank, resharded), _LOADERS.size),
        )
    matched, total = sum(counts), sum(array.size for array in tensors)
    say(f"\n{matched:,} of {total:,} elements match bit for bit.")
    if keep:
        say(f"Next: anyshard inspect {saved}")
    sys.exit(0 if matched == total else INVALID)


def _weights() -> Iterator[_Weight]:
    yield _Weight("embed.weight", (_VOCABULARY, _WIDTH), tp_dim=0)
    for layer in range(_LAYERS):
        yield _Weight(f"layers.{layer}.norm.weight", (_WIDTH,))
        yield _Weight(f"layers.{layer}.qkv.weight", (3 * _WIDTH, _WIDTH), tp_dim=0, sections=3)
        yield _Weight(f"layers.{layer}.out.weight", (_WIDTH, _WIDTH), tp_dim=1)
        yield _Weight(f"layers.{layer}.gate_up.weight", (2 * _HIDDEN, _WIDTH), tp_dim=0, sections=2)
        yield _Weight(f"layers.{layer}.down.weight", (_WIDTH, _HIDDEN), tp_dim=1)


def _training_state() -> Iterator[tuple[str, _Weight, str | None, Array]]:
    """Every process makes the same whole tensors, each from a seed of its name."""
    for weight in _weights():
        for slot in (None, *_SLOTS):
            name = anyshard.slot_name(weight.name, slot) if slot else weight.name
            values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(weight.shape)
            yield name, weight, slot, values.astype(named("float32" if slot else "bfloat16"))


def _chunk(array: Array, count: int, number: int, dim: int = 0) -> Array:
    """As torch.chunk cuts. This is plain NumPy, so anyshard does not mark its own work."""
    each = math.ceil(array.shape[dim] / count)
    return np.split(array, [number * each, (number + 1) * each], axis=dim)[1]


def _save_rank(path: str, save_id: str, rank: int) -> anyshard.Receipt:
    dp, tp = divmod(rank, 2)
    state = {}
    for name, weight, slot, whole in _training_state():
        local, layout = whole, anyshard.Layout(_SAVERS)
        if (dim := weight.tp_dim) is not None:
            sections = np.split(whole, weight.sections, axis=dim)
            local = np.concatenate([_chunk(section, 2, tp, dim) for section in sections], axis=dim)
            layout = layout.split("tp", dim, sections=weight.sections)
        state[name] = anyshard.Shard(
            _chunk(local, 2, dp),
            weight.shape,
            layout.split("dp", 0),
            parameter=weight.name if slot else None,
            slot=slot,
            aliases=["head.weight"] if name == "embed.weight" else [],
        )
    names = [weight.name for weight in _weights()]
    group = anyshard.ParameterGroup(names, {"lr": 3e-4, "betas": (0.9, 0.95)})
    adam = anyshard.Optimizer("Adam", {"all": group}, {name: {"step": _STEP} for name in names})
    return anyshard.save_part(
        path,
        state,
        rank=rank,
        world_size=4,
        save_id=save_id,
        optimizers=adam,
        values={"step": _STEP},
    )


def _check_rank(path: str, rank: int) -> int:
    """How many elements this rank loads with exactly the original's bits."""
    expected = {name: _chunk(whole, 3, rank) for name, _, _, whole in _training_state()}
    loaded = {name: np.zeros_like(array) for name, array in expected.items()}
    rows = _LOADERS.split("dp", 0)
    with anyshard.open(path) as checkpoint:
        state = {name: anyshard.Shard(array, layout=rows) for name, array in loaded.items()}
        checkpoint.load_into(state, rank=rank)
    return sum(int((_bits(loaded[name]) == _bits(array)).sum()) for name, array in expected.items())


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _on_each_rank(function: Callable[[int], Result], world_size: int) -> list[Result]:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(world_size, context, max_tasks_per_child=1) as processes:
        return list(processes.map(function, range(world_size)))


def _timed(label: str, work: Callable[[], Result]) -> Result:
    click.echo(f"{label:<68}", nl=False)
    start = time.perf_counter()
    try:
        return work()
    finally:  # An error starts on a line of its own.
        click.echo(f"{time.perf_counter() - start:5.2f} s")
