"""Import a checkpoint of torch.distributed.checkpoint."""

from __future__ import annotations

import os
import re
from typing import Any

from anyshard._formats.dcp.items import (
    DATA_SUFFIX,
    METADATA,
    Items,
    is_finished,
    metadata_of,
    read_items,
)
from anyshard._formats.dcp.ownership import lay_out
from anyshard._formats.importing.file_source import FileSource
from anyshard._formats.importing.inventory import tree_from_leaves
from anyshard._formats.importing.markers import chosen_step, names_in, newest_step
from anyshard._formats.pytorch.rank_trees import JobTree, in_rank_order, join_job
from anyshard._formats.pytorch.state_dicts import read_state
from anyshard._sources.problems import as_source

_OF_A_RANK = re.compile(r"__([0-9]{1,6})(?:\.metadata|_[0-9]+\.distcp)")


def recognises(path: str) -> bool:
    return os.path.isdir(path) and (_has_data(path) or bool(newest_step(path, is_finished)))


def open_source(path: str) -> FileSource:
    folder = path if _has_data(path) else chosen_step(path, is_finished)
    job = read_tree(folder)
    with as_source(os.path.join(folder, METADATA)):
        inventory = read_state(job.tree)
        return inventory.source(lay_out(inventory, job.size), job.values_by_rank)


def read_tree(folder: str) -> JobTree:
    names = names_in(folder)
    ranks = {int(found[1]) for found in map(_OF_A_RANK.fullmatch, names) if found}
    if METADATA in names or not any(name.endswith(METADATA) for name in names):
        items = read_items(folder)
        with as_source(os.path.join(folder, METADATA)):
            return JobTree(_tree_of(items), items.writers, [])
    with as_source(folder):
        paths = {rank: os.path.join(folder, metadata_of(rank)) for rank in ranks or [0]}
        files = in_rank_order(paths)
        return join_job([_tree_of(read_items(folder, rank)) for rank in sorted(paths)], files)


def _tree_of(items: Items) -> dict[Any, Any]:
    leaves = ((items.paths.get(key, (key,)), item) for key, item in items.items.items())
    return tree_from_leaves(leaves)


def _has_data(folder: str) -> bool:
    return any(
        name == METADATA or name.endswith(DATA_SUFFIX) for name in names_in(folder)
    ) or is_finished(folder)
