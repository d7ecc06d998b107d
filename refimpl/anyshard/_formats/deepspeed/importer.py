"""Import a DeepSpeed checkpoint, from its run folder or its step folder."""

from __future__ import annotations

import os

from anyshard._formats.deepspeed import universal, zero
from anyshard._formats.deepspeed.folder import UNIVERSAL, find_step, is_checkpoint
from anyshard._formats.deepspeed.model import Model
from anyshard._formats.importing.inventory import Inventory
from anyshard._sources.problems import as_source, malformed, unsupported
from anyshard._sources.source import Source


def recognises(path: str) -> bool:
    return os.path.isdir(path) and is_checkpoint(path)


def open_source(path: str) -> Source:
    folder = find_step(path)
    model, inventory = Model(folder.read_models()), Inventory()
    if not model.flat_buffers:
        cause = "it was saved without a ZeRO optimizer; import this file itself"
        raise unsupported(cause, file=model.ranks[0].path)
    if model.is_partitioned:
        folder.check_ranks(folder.models, model.world_size)
    elif len(model.ranks) > 1 or not model.world_size:
        raise malformed("its model files are from different saves", file=folder.path)
    with as_source(folder.path):
        model.add_tensors(inventory)
        by_parameter = os.path.join(folder.path, UNIVERSAL)
        if os.path.isdir(by_parameter):
            first = universal.add_optimizer(inventory, by_parameter, model)
        else:
            first = zero.add_optimizer(inventory, folder, model)
        return model.source(inventory, first.values())
