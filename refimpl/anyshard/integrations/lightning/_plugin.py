"""For the strategies under which one rank has the whole state: one device, and DDP."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any, TypeVar, Unpack

import torch
from lightning.fabric import plugins
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.core import saving
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.migration.utils import migrate_checkpoint

from anyshard._documents.catalog import DEFAULT_OPTIMIZER
from anyshard._documents.tags import CLASS_KEY, MODEL
from anyshard._errors import Code, Error, list_some
from anyshard._formats.opening import open_loader
from anyshard._formats.pytorch.saved import is_saved, read_saved
from anyshard._formats.registry import AUTO
from anyshard._options import WriteOptions, WriteSettings
from anyshard._storage.locations import Location
from anyshard.integrations.lightning import _places
from anyshard.integrations.lightning._contents import (
    HYPERPARAMETERS,
    OPTIMIZERS,
    VERSION,
    WEIGHTS,
    classless_in,
    storable,
)
from anyshard.integrations.lightning._state_dicts import save_state_dicts
from anyshard.torch._loading.outline import TreeOutline
from anyshard.torch._trees import load_tree, load_with_tree

AnyModule = TypeVar("AnyModule", LightningModule, LightningDataModule)


class CheckpointIO(plugins.CheckpointIO):
    """Pass `plugins=CheckpointIO()` to a Trainer or to Fabric. It reads their own files too.

    The options are those of `anyshard.save`, and `storage_options` may add more for one save.
    """

    def __init__(self, **options: Unpack[WriteOptions]) -> None:
        WriteSettings.of(options)  # A mistake should not wait for the end of an epoch.
        self._options = options

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None
    ) -> None:
        checkpoint = storable(checkpoint)
        with _places.saving_at(path, {**self._options, **(storage_options or {})}) as (at, options):
            save_state_dicts(at, checkpoint, options)

    def load_checkpoint(
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """No pickle is run, whatever `weights_only` says."""
        checkpoint = _read(path, with_optimizers=True)
        if map_location is None:
            return checkpoint
        moved: dict[str, Any] = move_data_to_device(checkpoint, _device(map_location))
        return moved

    def remove_checkpoint(self, path: Location) -> None:
        _places.remove(path)


def load_from_checkpoint(
    cls: type[AnyModule],
    path: Location,
    /,
    *,
    map_location: torch.device | str | None = None,
    strict: bool | None = None,
    **hyperparameters: Any,
) -> AnyModule:
    """As `cls.load_from_checkpoint(path)`, which can only read a file. It reads no optimizer.

    Args:
        map_location: the device that the module is moved to.
        hyperparameters: in place of the saved ones. One that was an object must be given.
    """
    if not isinstance(cls, type):
        raise Error(Code.INVALID_ARGUMENT, "the module's class comes first, and then the path")
    checkpoint = _read(path, with_optimizers=False)
    if VERSION not in checkpoint:
        cause = "no Trainer saved it; make the module, and fill it with anyshard.torch.load"
        raise Error(Code.MISMATCH, cause, file=str(path))
    checkpoint, _ = migrate_checkpoint(checkpoint)
    saved = _with_configs(checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}))
    spec = inspect.getfullargspec(cls.__init__)
    accepted = spec.args + spec.kwonlyargs
    takes_all = spec.varkw or checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME) in accepted
    lost = [name for name in saved if name not in hyperparameters and classless_in("", saved[name])]
    if lost := [name for name in lost if takes_all or name in accepted]:
        cause = f"{cls.__name__} was given objects, and a checkpoint holds no class; pass "
        raise Error(Code.MISMATCH, cause + list_some(f"{n}=" for n in lost), file=str(path))
    checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] = saved | hyperparameters
    if checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_TYPE, "").endswith("DictConfig"):
        checkpoint[cls.CHECKPOINT_HYPER_PARAMS_TYPE] = _config
    made: Any = saving._load_state(cls, checkpoint, strict=strict, **hyperparameters)
    return made if map_location is None else made.to(_device(map_location))  # type: ignore[no-any-return]


def _read(path: Location, *, with_optimizers: bool) -> dict[str, Any]:
    """The dict that Lightning would have pickled, whoever saved the checkpoint."""

    def wanted(outline: TreeOutline) -> list[Any]:
        optimizers = {key for key in outline.bulky if key.startswith(DEFAULT_OPTIMIZER)}
        return [key for key in outline.tree if with_optimizers or key not in optimizers]

    loader = open_loader(path, AUTO)
    tree = load_with_tree(loader, {}, wanted, {"distributed": False}, quiet=HYPERPARAMETERS)
    if values := _places.values_file(loader.path):
        tree |= load_tree(values, format=AUTO)
    if VERSION in tree:
        if WEIGHTS not in tree:
            tree[WEIGHTS] = tree.pop(MODEL, {})
        if keys := optimizer_keys(tree):
            tree[OPTIMIZERS] = [tree.pop(key) for key in keys]
    elif MODEL in tree and os.path.isfile(loader.path) and not _has_model_key(loader.path):
        return tree.pop(MODEL) | tree  # type: ignore[no-any-return]
    return tree


def optimizer_keys(saved: Mapping[str, Any]) -> list[str]:
    """Those of a Trainer's optimizers, in order. Lightning's sharded checkpoint has the second."""
    for start in f"{OPTIMIZERS}.", "optimizer_":
        if keys := [key for n in range(len(saved)) if (key := f"{start}{n}") in saved]:
            return keys
    return [DEFAULT_OPTIMIZER] if DEFAULT_OPTIMIZER in saved and OPTIMIZERS not in saved else []


def _has_model_key(file: str) -> bool:
    """If not, it is a bare state dict, as `Fabric.load_raw` takes."""
    content = read_saved(file).content if is_saved(file) else None
    return isinstance(content, dict) and MODEL in content


def _with_configs(item: Any) -> Any:
    """Hydra's configs are made again, if the job has imported their library."""
    if isinstance(item, list):
        return list(map(_with_configs, item))
    if not isinstance(item, dict):
        return item
    made = {key: _with_configs(each) for key, each in item.items()}
    is_config = str(made.get(CLASS_KEY)).endswith(".DictConfig") and "entries" in made
    return _config(made["entries"]) if is_config else made


def _config(entries: dict[str, Any]) -> Any:
    library = sys.modules.get("omegaconf")
    return entries if library is None else library.OmegaConf.create(entries)


def _device(map_location: Any) -> torch.device:
    if not isinstance(map_location, str | int | torch.device):
        raise Error(Code.INVALID_ARGUMENT, f"map_location must be a device, not {map_location!r}")
    return torch.device(map_location)
