"""The operations that change a checkpoint. Each ends at step 2."""

from collections.abc import Callable
from typing import NamedTuple

import anyshard
from anyshard import Mesh, Shard
from support.faults.suite import save_step, tensors_of
from support.helpers import chunk

FOREIGN = {"config.json": b"{}", "logs/events": b"loss 2.3", "rank-00000/zarr.json": b"{}"}


class Scenario(NamedTuple):
    prepare: Callable
    run: Callable
    before: int | None  # the step that is there at the start


def write_parts(path, save_id, step=2, ranks=(0, 1), **options):
    rows = Mesh(dp=2).split("dp")
    for rank in ranks:
        state = {n: Shard(chunk(a, 2, rank), a.shape, rows) for n, a in tensors_of(step).items()}
        anyshard.save_part(
            path, state, rank=rank, world_size=2, save_id=save_id, threads=1, **options
        )


def old_checkpoint(path):
    save_step(path, 1)
    for name, data in FOREIGN.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_bytes(data)


def foreign_files_remain(path):
    return all((path / name).read_bytes() == data for name, data in FOREIGN.items())


def _source(path):
    save_step(path.parents[1] / "source", 2, world_size=3)


def _old_and_source(path):
    old_checkpoint(path)
    _source(path)


def _litter(path):
    """Step 2, with an abandoned save and a replaced one beside it."""
    old_checkpoint(path)
    replaced = {file: file.read_bytes() for file in path.glob("2*/**/*") if file.is_file()}
    save_step(path, 2, overwrite=True)
    for file, data in replaced.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    save_step(path, 3, commit=False)


def _save(path, **options):
    anyshard.save(path, tensors_of(2), threads=1, **options)


def _parts_and_commit(path):
    save_id = anyshard.new_save_id()
    write_parts(path, save_id)
    anyshard.commit(path, save_id=save_id, overwrite=True)


def _reshard(path, **options):
    anyshard.reshard(path.parents[1] / "source", path, world_size=2, threads=1, **options)


def _old_and_foreign(path):
    _old_and_source(path)
    anyshard.export(path.parents[1] / "source", path.parents[1] / "foreign", to="safetensors")


def _import(path):
    anyshard.import_checkpoint(path.parents[1] / "foreign", path, overwrite=True, threads=1)


def _copy(path):
    anyshard.copy(path.parents[1] / "source", path, overwrite=True, threads=1)


def _workers(path):
    for number in range(2):
        _reshard(path, worker=(number, 2), overwrite=True)


def collect(path):
    for _ in range(2):  # The second removes the tombstones of the first.
        anyshard.gc(path, min_age=0)


SCENARIOS = {
    "save": Scenario(lambda path: None, _save, None),
    "overwrite": Scenario(old_checkpoint, lambda path: _save(path, overwrite=True), 1),
    "parts and commit": Scenario(old_checkpoint, _parts_and_commit, 1),
    "reshard": Scenario(_source, _reshard, None),
    "reshard by workers": Scenario(_old_and_source, _workers, 1),
    "import": Scenario(_old_and_foreign, _import, 1),
    "copy": Scenario(_old_and_source, _copy, 1),
    "gc": Scenario(_litter, collect, 2),
}
