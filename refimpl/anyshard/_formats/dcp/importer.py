"""Import a checkpoint of torch.distributed.checkpoint."""

from __future__ import annotations

import os

from anyshard._formats.dcp.items import DATA_SUFFIX, METADATA, is_finished, read_items
from anyshard._formats.dcp.ownership import lay_out
from anyshard._formats.importing.file_source import FileSource
from anyshard._formats.importing.inventory import tree_from_leaves
from anyshard._formats.importing.markers import chosen_step, names_in, newest_step
from anyshard._formats.pytorch.state_dicts import read_state
from anyshard._sources.problems import as_source


def recognises(path: str) -> bool:
    return os.path.isdir(path) and (_has_data(path) or bool(newest_step(path, is_finished)))


def open_source(path: str) -> FileSource:
    folder = path if _has_data(path) else chosen_step(path, is_finished)
    items = read_items(folder)
    with as_source(os.path.join(folder, METADATA)):
        leaves = ((items.paths.get(key, (key,)), item) for key, item in items.items.items())
        inventory = read_state(tree_from_leaves(leaves))
        return inventory.source(lay_out(inventory, items.writers))


def _has_data(folder: str) -> bool:
    return any(name == METADATA or name.endswith(DATA_SUFFIX) for name in names_in(folder))
