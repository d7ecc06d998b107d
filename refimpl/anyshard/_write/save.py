"""Save from one process, or one rank's part of many."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from anyshard import _limits
from anyshard._documents import keys
from anyshard._errors import Code, Error
from anyshard._layout.integers import integer
from anyshard._options import Meter, WriteOptions, WriteSettings, listing_options
from anyshard._state.shards import State
from anyshard._storage.locations import Location, open_store
from anyshard._write.commit import commit_save, new_save
from anyshard._write.delta import inherit_from
from anyshard._write.part_writer import PartContent, Receipt, write_part
from anyshard._write.prepare import Optimizers, prepare_part


@listing_options(WriteOptions)
def save(
    path: Location,
    state: State,
    *,
    optimizers: Optimizers | None = None,
    values: Mapping[str, Any] | None = None,
    rank_values: Mapping[str, Any] | None = None,
    base: Location | None = None,
    inherit: Iterable[str] | None = None,
    overwrite: bool = False,
    **options: Unpack[WriteOptions],
) -> str:
    """Save and commit a checkpoint from one process, and return its save id.

    Args:
        state, optimizers, values, rank_values: as for `save_part`.
        base, inherit, overwrite: as for `commit`.
    """
    settings = WriteSettings.of(options)
    store = open_store(path, fsync=settings.fsync)
    content = prepare_part(state, 0, 1, settings, optimizers, values, rank_values)
    inheritance = inherit_from(base, inherit, store)
    with new_save(store, overwrite=overwrite) as save_id:
        receipt = write_part(store, save_id, content, settings, _meter(content, options))
        commit_save(store, save_id, [receipt], inheritance, overwrite=overwrite)
    return save_id


@listing_options(WriteOptions)
def save_part(
    path: Location,
    state: State,
    *,
    rank: int,
    world_size: int,
    save_id: str,
    optimizers: Optimizers | None = None,
    values: Mapping[str, Any] | None = None,
    rank_values: Mapping[str, Any] | None = None,
    spread_replicas: bool = True,
    **options: Unpack[WriteOptions],
) -> Receipt:
    """Write what one rank holds, with no communication. Nothing is visible until `commit`.

    Args:
        state: arrays (replicated on every rank), Shards and FlatShards, by name.
        save_id: from `new_save_id()`, the same on all ranks.
        optimizers: an Optimizer, or several by name, as far as this rank knows them.
        values: values that all ranks agree on, such as the step.
        rank_values: values of this rank alone, such as its RNG state.
        spread_replicas: share the writing of replicated tensors among their ranks. Pass False
            where another implementation of the format writes some of the save's parts.
    """
    settings = WriteSettings.of(options)
    keys.check_save_id(save_id)
    world_size = integer(world_size, "world_size", least=1, code=Code.INVALID_ARGUMENT)
    _limits.check("the world size", world_size, _limits.RANKS)
    rank = integer(rank, "rank", code=Code.INVALID_ARGUMENT)
    if rank >= world_size:
        raise Error(Code.INVALID_ARGUMENT, f"rank {rank} is not below world size {world_size}")
    store = open_store(path, fsync=settings.fsync)
    described = optimizers, values, rank_values
    content = prepare_part(
        state, rank, world_size, settings, *described, spread_replicas=spread_replicas
    )
    return write_part(store, save_id, content, settings, _meter(content, options))


def _meter(content: PartContent, options: WriteOptions) -> Meter:
    progress = options.get("progress")
    return Meter(progress, sum(piece.nbytes for piece in content.pieces) if progress else 0)
