"""A reshard on several machines: as tasks of an executor, or as workers that a launcher started.

What a rank's part holds follows from the source and the declaration alone. So whichever try of a
task creates the part is as good as any other, and a task can always run again (WRI-6).
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from anyshard._documents import keys
from anyshard._documents.envelope import dump_json, parsing, sha256
from anyshard._documents.manifest import seal_of
from anyshard._errors import Code, Error, option
from anyshard._options import Meter, Progress, WriteSettings
from anyshard._read.documents import current_root, read_declaration, read_if_present
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import open_store, relative_locator
from anyshard._storage.store import Store
from anyshard._threads import map_threads
from anyshard._tools.reshard.device_source import on_device
from anyshard._tools.rewrite import Conversion
from anyshard._tools.tasks import PinnedSave, rank_share, rank_shares, run_tasks
from anyshard._transforms.transform import Transform
from anyshard._write.commit import check_destination, commit_save, new_save
from anyshard._write.delta import Inheritance
from anyshard._write.part_writer import Receipt


class _ReshardTask(NamedTuple):
    source: PinnedSave
    transform: Transform
    destination: str
    save_id: str
    declaration: str  # its digest: the plan is read from the destination, not sent with each task
    settings: WriteSettings
    max_memory: int | str
    device: str
    ranks: range


@dataclass(frozen=True)
class SharedReshard:
    reader: SaveReader
    transform: Transform
    conversion: Conversion
    store: Store
    inheritance: Inheritance | None
    overwrite: bool
    progress: Progress | None

    def on_executor(
        self, executor: Executor, settings: WriteSettings, max_memory: int | str, device: str
    ) -> str:
        store, declaration = self.store, self.conversion.declaration
        source, digest = PinnedSave.of(self.reader), sha256(declaration)
        with new_save(store, overwrite=self.overwrite) as save_id:
            store.create(keys.declaration(save_id, digest), declaration)
            task = partial(_ReshardTask, source, self.transform, store.location, save_id, digest)
            tasks = [
                task(settings, max_memory, device, ranks)
                for ranks in rank_shares(self.conversion.catalog.world_size)
            ]
            total = self.conversion.nbytes
            written = run_tasks(executor, _run, tasks, Meter(self.progress, total), total)
            receipts = [receipt for each in written for receipt in each]
            commit_save(store, save_id, receipts, self.inheritance, overwrite=self.overwrite)
        return save_id

    def as_worker(self, number: int, count: int, job: str) -> str:
        """Write one share of the ranks. Whoever then finds them all written commits."""
        store, world_size = self.store, self.conversion.catalog.world_size
        if relative_locator(store, self.reader.store) == ".":
            cause = (
                "workers cannot reshard in place: a late one would take the result as its source"
            )
            raise Error(Code.INVALID_ARGUMENT, cause, file=store.location)
        plan = [self.reader.root.manifest_sha256, sha256(self.conversion.declaration), ascii(job)]
        plan += [ascii(self.transform)] * bool(self.transform.steps)
        save_id = f"reshard-{sha256(dump_json(plan))[:32]}"  # WRI-1, with no communication
        check_destination(store, overwrite=self.overwrite, own=save_id)
        _check_alive(store, save_id)
        ranks = rank_share(world_size, number, count)
        meter = Meter(self.progress, self.conversion.nbytes * len(ranks) // world_size)
        _write_ranks(self.conversion, store, save_id, ranks, meter)
        parts = sum(keys.rank_of_part(entry.key) is not None for entry in store.entries(save_id))
        if parts == world_size:
            commit_save(store, save_id, None, self.inheritance, overwrite=self.overwrite)
        return save_id


def is_committed(store: Store, save_id: str) -> bool:
    current = current_root(store)
    return current is not None and current[0].save_id == save_id


def _check_alive(store: Store, save_id: str) -> None:
    key = keys.manifest(save_id)
    with parsing(store.locate(key)):
        if (manifest := read_if_present(store, key)) is not None and seal_of(manifest) is None:
            cause = "gc has removed this job's earlier work; give it a new name with "
            cause += option("job")
            raise Error(Code.CONFLICT, cause, file=store.location)


def _run(task: _ReshardTask) -> list[Receipt]:
    store = open_store(task.destination, fsync=task.settings.fsync)
    catalog = read_declaration(store, task.save_id, task.declaration).catalog
    source = on_device(task.source.open(), task.device, task.settings, task.max_memory)
    conversion = Conversion(task.transform.apply(source), catalog, task.settings, task.max_memory)
    return _write_ranks(conversion, store, task.save_id, task.ranks, Meter())


def _write_ranks(
    conversion: Conversion, store: Store, save_id: str, ranks: range, meter: Meter
) -> list[Receipt]:
    receipts: dict[int, Receipt] = {}
    found: list[str] = []

    def unsaved(some: Sequence[int]) -> list[int]:
        own = [keys.part(save_id, rank) for rank in some]
        parts = map_threads(partial(read_if_present, store), own, store.lookups)
        for rank, key, part in zip(some, own, parts, strict=True):
            if part is not None:
                found.append(key)
                receipts[rank] = Receipt(save_id, rank, sha256(part))
        return [rank for rank in some if rank not in receipts]

    for group in conversion.groups(store, ranks):
        waiting = unsaved(group)
        while waiting:
            try:
                written = conversion.write_ranks(store, save_id, waiting, meter)
                receipts |= {each.rank: each for each in written}
                break
            except Error:
                # Another try got there first. Its commit may even have swept these arrays away.
                tried, waiting = waiting, unsaved(waiting)
                if waiting == tried:
                    raise
    store.flush(found)  # WRI-7
    return [receipts[rank] for rank in ranks]
