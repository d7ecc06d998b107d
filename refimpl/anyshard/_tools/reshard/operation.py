"""Offline resharding: the same logical content, laid out for other ranks."""

from __future__ import annotations

import warnings
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from typing import Unpack

from anyshard._documents.catalog import Catalog
from anyshard._errors import Code, Error, option
from anyshard._layout.integers import integer
from anyshard._layout.layout import Mesh
from anyshard._options import DEFAULT_MAX_MEMORY, WriteOptions, listing_options
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import Location, open_store
from anyshard._tools.materialize import standing_alone
from anyshard._tools.reshard.device_source import on_device
from anyshard._tools.reshard.order import OrderChoice, order_of
from anyshard._tools.reshard.relayout import Resize, relayout
from anyshard._tools.reshard.rules import PRESETS, LayoutChoice, Rule, as_mesh, rules_for
from anyshard._tools.reshard.workers import SharedReshard
from anyshard._tools.rewrite import Conversion, settings_for
from anyshard._tools.tasks import check_executor
from anyshard._transforms.dry_run import print_origins
from anyshard._transforms.parsing import TransformChoice
from anyshard._transforms.transform import Transform
from anyshard._write.delta import Inheritance
from anyshard._write.dependents import notes_in


@listing_options(WriteOptions)
def reshard(
    source: Location,
    destination: Location,
    *,
    world_size: int | None = None,
    mesh: Mesh | None = None,
    layout: LayoutChoice | None = None,
    rebalance: bool = False,
    order: OrderChoice | None = None,
    split_rule: str | None = None,
    align: int | None = None,
    transform: TransformChoice | None = None,
    config: Location | None = None,
    base: Location | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    device: str = "cpu",
    overwrite: bool = False,
    executor: Executor | None = None,
    worker: tuple[int, int] | None = None,
    job: str = "",
    dry_run: bool = False,
    **options: Unpack[WriteOptions],
) -> str:
    """Write `source` again for another number or arrangement of ranks, and return the save id.

    A load needs none of this: it reads any layout from any other. Resharding ahead of time makes
    each rank's load one sequential read.

    Args:
        world_size: the new size of every one-axis mesh.
        mesh: the new mesh. Tensors keep their steps unless `layout` gives them new ones.
        layout: "fsdp2", "flat", "replicated", a rules file's path, or Layouts by name pattern.
        rebalance: choose new owners for tensors that only some ranks hold.
        order: the parameters' names as the model made them, or a file of those. Owned tensors are
            dealt to ranks in that order, as boostr's ZeRO deals them.
        split_rule: the rule that replaces explicit split sizes.
        align: the alignment that replaces a flat buffer's explicit offsets.
        transform, config: as for `import_checkpoint`. `layout` goes by the results' names.
        base: where a delta's base is, if it has moved. The result is a delta on the same base,
            unless it is transformed or has patches.
        max_memory: the most to hold in data buffers, however large a tensor is.
        device: "cuda" or "cuda:N" puts the pieces together on that GPU, within `max_memory` there.
        executor: write the ranks as its tasks, each within `max_memory`. Its workers must see
            both checkpoints at the same paths.
        worker: `(i, n)` for process i of n that all make this call. Each writes its share of the
            ranks, and the last to finish commits. Running one again does no harm.
        job: the same on all those workers. A job takes up the work that one of its name has left.
        dry_run: print each result with its sources, write nothing, and return "".
    """
    check_executor(executor)
    _check_worker(worker, job, executor)
    change, reader = Transform.of(transform, config), SaveReader(open_store(source), base=base)
    settings = settings_for(reader, options)
    reader.check_claims()
    # With an executor, it is the tasks that need the device.
    feed = on_device(reader, device, settings, max_memory) if executor is None else reader
    changed = change.apply(feed)
    store = open_store(destination, fsync=settings.fsync)
    rules = rules_for(layout, as_mesh(mesh))
    if layout not in PRESETS:
        _warn_of_idle_rules(rules, changed.catalog)
    size = _world_size(world_size, mesh, rules, changed.catalog)
    names = None if order is None else order_of(order)
    resize = Resize(size, mesh, rules, rebalance, split_rule, align, names)
    alone = standing_alone(reader, store) if reader.has_patches else None  # RES-5
    catalog = relayout(alone if alone and changed is feed else changed.catalog, resize)
    inheritance = None
    if (base_reader := reader.base()) is not None and changed is feed and not alone:
        inherited = tuple(info for info in catalog.tensors.values() if info.layout is None)
        inheritance = Inheritance.of(base_reader, store, inherited)
        # A base that no delta has written to, as in an archive, is only read by a reshard.
        inheritance = replace(inheritance, leaves_note=bool(notes_in(base_reader)))
    conversion = Conversion(changed, catalog, settings, max_memory)
    if dry_run:
        print_origins(changed, conversion.catalog.tensors.values())
        return ""
    progress = options.get("progress")
    shared = SharedReshard(reader, change, conversion, store, inheritance, overwrite, progress)
    if executor is not None:
        return shared.on_executor(executor, settings, max_memory, device)
    if worker is not None:
        return shared.as_worker(*worker, job)
    with suppress(Error):  # The read that needs it names the tensor.
        reader.prefetch()
    return conversion.write(store, overwrite=overwrite, inheritance=inheritance, progress=progress)


def _check_worker(worker: object, job: object, executor: Executor | None) -> None:
    match worker:
        case None if not job:
            return
        case None:
            cause: str = option("job") + " needs " + option("worker")
        case _ if executor is not None:
            cause = "give executor= or worker=, not both"
        case (int(number), int(count)) if 0 <= number < count and isinstance(job, str):
            return
        case _:
            cause = f"worker must be (i, n) with 0 <= i < n, and job a str: {worker!r}, {job!r}"
    raise Error(Code.INVALID_ARGUMENT, cause)


def _world_size(
    world_size: int | None, mesh: Mesh | None, rules: list[Rule], catalog: Catalog
) -> int:
    if world_size is not None:
        world_size = integer(world_size, option("world_size"), least=1, code=Code.INVALID_ARGUMENT)
        if mesh is not None and mesh.ranks is None and mesh.size != world_size:
            cause = option("mesh") + f" has {mesh.size} ranks but "
            cause += option("world_size") + f" is {world_size}; give just one"
            raise Error(Code.INVALID_ARGUMENT, cause)
        return world_size
    meshes = (mesh, *(rule.mesh for rule in rules))
    return next((each.size for each in meshes if each and each.ranks is None), catalog.world_size)


def _warn_of_idle_rules(rules: list[Rule], catalog: Catalog) -> None:
    for rule in rules:
        if not any(map(rule.matches, catalog.tensors.values())):
            warnings.warn(
                f"the rule for {', '.join(rule.patterns)} matches no tensor", stacklevel=3
            )
