"""Save from one process, or one rank's part of many."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from anyshard import _limits
from anyshard._documents import keys
from anyshard._errors import Code, Error
from anyshard._layout.integers import integer
from anyshard._options import Meter, Progress, WriteOptions, WriteSettings, listing_options
from anyshard._state.shards import State
from anyshard._storage.locations import Location, open_store
from anyshard._storage.store import Store
from anyshard._write.commit import commit_save, new_save
from anyshard._write.delta import inherit_from
from anyshard._write.part_writer import PartContent, Receipt, check_unsaved, write_together
from anyshard._write.prepare import Optimizers, prepare_parts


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
    contents = prepare_parts({0: state}, 1, settings, optimizers, values, rank_values)
    inheritance = inherit_from(base, inherit, store)
    with new_save(store, overwrite=overwrite) as save_id:
        receipts = write_parts(store, save_id, contents, settings, options.get("progress"))
        commit_save(store, save_id, receipts, inheritance, overwrite=overwrite)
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
    contents = prepare_parts(
        {rank: state}, world_size, settings, *described, spread_replicas=spread_replicas
    )
    check_unsaved(store, save_id, rank)
    return write_parts(store, save_id, contents, settings, options.get("progress"))[0]


def write_parts(
    store: Store,
    save_id: str,
    contents: Sequence[PartContent],
    settings: WriteSettings,
    progress: Progress | None,
) -> list[Receipt]:
    """The parts of one process."""
    meter = Meter(progress, sum(each.nbytes for each in contents) if progress else 0)
    return write_together(store, save_id, contents, settings, meter) if contents else []
