"""Lightning's ModelParallelStrategy ignores a CheckpointIO, so these take its place."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.fabric.strategies import model_parallel as for_fabric
from lightning.pytorch.strategies import model_parallel as for_trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from anyshard._documents.catalog import DEFAULT_OPTIMIZER
from anyshard._documents.tags import HUGGINGFACE_FILES, MODEL
from anyshard._errors import Code, Error
from anyshard._formats.huggingface.inquiry import MODELING
from anyshard._formats.registry import AUTO
from anyshard._job.collective_load import check_options, open_checkpoint
from anyshard._options import WriteSettings
from anyshard._read.loader import Loader
from anyshard._storage.locations import Location
from anyshard.integrations.lightning import _places
from anyshard.integrations.lightning._contents import (
    HYPERPARAMETERS,
    OPTIMIZERS,
    VERSION,
    WEIGHTS,
    storable,
)
from anyshard.integrations.lightning._first_rank import as_on_first_rank
from anyshard.integrations.lightning._plugin import CheckpointIO, optimizer_keys
from anyshard.torch import load, load_tree, save
from anyshard.torch._framework import PyTorch
from anyshard.torch._live.entries import Entries
from anyshard.torch._live.modules import Models
from anyshard.torch._live.pretrained import record_of
from anyshard.torch._loading.outline import TreeOutline
from anyshard.torch._trees import load_with_tree


class _EveryRankWrites:
    is_global_zero: Any
    broadcast: Any

    def __init__(
        self,
        *arguments: Any,
        save_options: Mapping[str, Any] | None = None,
        load_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        if not keywords.get("save_distributed_checkpoint", True):
            cause = "every rank writes its part; `anyshard export` makes one file of a checkpoint"
            raise Error(Code.INVALID_ARGUMENT, f"save_distributed_checkpoint=False: {cause}")
        super().__init__(*arguments, **keywords)
        self._save_options = {"buffers": "first", **(save_options or {})}
        self._load_options = {"format": AUTO, **(load_options or {})}
        # A mistake should not wait for the end of an epoch.
        writing = self._save_options.keys() - PyTorch.own_save_options - {"overwrite"}
        WriteSettings.of({key: self._save_options[key] for key in writing})  # type: ignore[arg-type]
        check_options(PyTorch(), self._load_options)

    def _write(self, path: Location, state: dict[str, Any], more: Any) -> None:
        options, is_first = {**self._save_options, **(more or {})}, self.is_global_zero
        with _places.saving_at(path, options, is_first, self.broadcast) as (place, options):
            save(place, as_on_first_rank(state, is_first, self.broadcast), **options)

    def _open(self, path: Location) -> Loader:
        return open_checkpoint(self.broadcast(path), self._load_options)

    def _read(self, loader: Loader, state: dict[str, Any], strict: bool) -> dict[str, Any]:
        """Fill `state`, and return all else that is neither a module nor an optimizer."""

        def others(outline: TreeOutline) -> list[str]:
            given = tuple(f"{key}." for key in state)
            return [
                k for k in outline.tree if k not in outline.bulky and not f"{k}.".startswith(given)
            ]

        options = {"strict": strict, **self._load_options}
        if (file := _places.values_file(loader.path)) is None:
            return load_with_tree(loader, state, others, options, quiet=HYPERPARAMETERS)
        live = {key: each for key, each in state.items() if isinstance(each, nn.Module | Optimizer)}
        load_with_tree(loader, live, lambda _: (), options)
        if rest := {key: each for key, each in state.items() if key not in live}:
            load(file, rest, format=AUTO, strict=strict)
            state |= rest
        return {key: each for key, each in load_tree(file, format=AUTO).items() if key not in state}


class ModelParallelStrategy(_EveryRankWrites, for_trainer.ModelParallelStrategy):
    """For a Trainer. It takes the arguments of Lightning's, and reads its checkpoints too.

    Args:
        save_options, load_options: for `anyshard.torch.save` and `anyshard.torch.load`.
    """

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        return self.model.state_dict(keep_vars=True)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return _StateOfOptimizer(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Location, storage_options: Any = None
    ) -> None:
        assert self.model is not None
        rest = dict(checkpoint)
        weights, optimizers = rest.pop(WEIGHTS, {}), rest.pop(OPTIMIZERS, [])
        state = {MODEL: self.model, **_record_of_child(self.model)}
        for key, each in zip(_keys_for(len(optimizers)), optimizers, strict=True):
            state[key] = each.optimizer if isinstance(each, _StateOfOptimizer) else each
        if taken := state.keys() & rest:
            cause = f"a hook has put {min(taken)!r} in the checkpoint, and that key is taken"
            raise Error(Code.INVALID_ARGUMENT, cause)
        with _saving_as(self.model, lambda _: weights):  # as `on_save_checkpoint` has left them
            self._write(filepath, state | storable(rest), storage_options)

    def load_checkpoint(
        self, checkpoint_path: Location, weights_only: bool | None = None
    ) -> dict[str, Any]:
        module, loader = self.lightning_module, self._open(checkpoint_path)
        assert module is not None
        saved, state = loader.source.catalog, dict[str, Any]({MODEL: self.model})
        if VERSION not in saved.values and not _places.values_file(loader.path):
            cause = "no Trainer saved it; fill the module with anyshard.torch.load instead"
            raise Error(Code.MISMATCH, cause, file=loader.path)
        # Where none was saved, Lightning says that the checkpoint has only weights.
        if module.trainer.state.fn == TrainerFn.FITTING and saved.optimizers:
            keys = optimizer_keys(saved.optimizers)
            if len(keys) != len(self.optimizers):
                cause = f"it has {len(keys)} optimizers, and the module {len(self.optimizers)}"
                raise Error(Code.MISMATCH, cause, file=loader.path)
            state |= zip(keys, self.optimizers, strict=True)
        return self._read(loader, state, module.strict_loading)

    def remove_checkpoint(self, filepath: Location) -> None:
        if self.is_global_zero:
            _places.remove(filepath)


class FabricModelParallelStrategy(_EveryRankWrites, for_fabric.ModelParallelStrategy):
    """As `ModelParallelStrategy`, for Fabric. A state may hold all that anyshard.torch takes."""

    def save_checkpoint(
        self,
        path: Location,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,  # noqa: A002
    ) -> None:
        with ExitStack() as stack:
            for key, keeps in (filter or {}).items():
                if not isinstance(state[key], nn.Module):
                    raise Error(
                        Code.INVALID_ARGUMENT, f"filter= is for modules, and {key!r} is none"
                    )
                stack.enter_context(_saving_as(state[key], partial(_filtered, keeps)))
            self._write(path, state, storage_options)

    def load_checkpoint(
        self,
        path: Location,
        state: nn.Module | Optimizer | dict[str, Any] | None = None,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        if isinstance(state, Optimizer):
            raise Error(Code.INVALID_ARGUMENT, "load an optimizer in one state with its module")
        if isinstance(state, nn.Module):
            return self._read(self._open(path), {MODEL: state}, strict)
        if not state:
            return CheckpointIO().load_checkpoint(self.broadcast(path))
        return self._read(self._open(path), state, strict)


class _StateOfOptimizer(dict[str, Any]):
    """What Lightning's hooks see. The optimizer itself is saved, by the names of its parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer.state_dict())
        self.optimizer = optimizer


def _keys_for(count: int) -> list[str]:
    """As an import of a stock checkpoint names them."""
    return [DEFAULT_OPTIMIZER] if count == 1 else [f"{OPTIMIZERS}.{n}" for n in range(count)]


@contextmanager
def _saving_as(
    module: nn.Module, change: Callable[[dict[str, Any]], Mapping[str, Any]]
) -> Iterator[None]:
    """Only through the module can a save tell parameters from buffers, and whose a slot is."""

    def hook(_: nn.Module, state_dict: dict[str, Any], *__: Any) -> None:
        changed = dict(change(state_dict))
        state_dict.clear()
        state_dict.update(changed)

    with module.register_state_dict_post_hook(hook):  # type: ignore[no-untyped-call]
        yield


def _filtered(keeps: Callable[[str, Any], bool], state_dict: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in state_dict.items() if keeps(name, each)}


def _record_of_child(module: nn.Module) -> dict[str, Any]:
    """If it wraps one transformers model, what an export needs to make a folder of that."""
    children = module.named_children() if MODELING in sys.modules else ()
    records = [record_of(Models(Entries({f"{MODEL}.{name}": each}))) for name, each in children]
    found = list(filter(None, records))
    return {HUGGINGFACE_FILES: found[0]} if len(found) == 1 else {}
