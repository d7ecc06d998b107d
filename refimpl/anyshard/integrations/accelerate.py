"""Accelerate's Accelerator, whose `save_state` writes an anyshard checkpoint."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import accelerate  # type: ignore[import-untyped]
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

import anyshard.torch
from anyshard._errors import Code, Error, log
from anyshard._formats import opening
from anyshard._job.collective_save import saver
from anyshard._state.trees import members_in
from anyshard._storage.locations import Location, local_path
from anyshard.integrations import _hf_folders
from anyshard.integrations._hf_folders import on_first_rank
from anyshard.integrations._hf_state import check_accelerator, leaving_out, refusal
from anyshard.torch._live.custom_classes import with_wrapped

__all__ = ["Accelerator"]

_STEP, _REGISTERED = "accumulation_step", "registered_objects"
_SERIES = _hf_folders.Series("checkpoint_", "random_states_0.pkl", _STEP)
_PRIVATE = (
    *("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects"),
    *("_save_model_state_pre_hook", "_load_model_state_pre_hook"),
)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """As `accelerate.Accelerator`.

    Args:
        async_save: let `save_state` return once the state is copied to host memory. The next
            `save_state` or `load_state` waits for it, and so do `wait_for_save` and `end_training`.
    """

    def __init__(self, *arguments: Any, async_save: bool = False, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.async_save = async_save
        check_accelerator(self, on_each_node=self.project_configuration.save_on_each_node)
        if gone := [name for name in _PRIVATE if not hasattr(self, name)]:
            what = f"accelerate {accelerate.__version__}, whose Accelerator has no {gone[0]}"
            raise refusal(what, "1.16.0 is known to work")

    def save_state(
        self, output_dir: Location | None = None, safe_serialization: bool = True, **unused: Any
    ) -> Path:
        """As the stock one, but old checkpoints go only once the new one is whole.

        Every rank must call this, and not the main process alone.
        """
        saver.wait()
        project, limit = self.project_configuration, None
        if project.automatic_checkpoint_naming:
            folder = _run_of(self) / f"{_SERIES.prefix}{self.save_iteration}"
            limit = project.total_limit
            on_first_rank("name the checkpoint", partial(_check_is_free, folder))
        elif output_dir is None:
            raise ValueError("save_state needs a folder, or automatic_checkpoint_naming")
        else:
            folder = Path(local_path(output_dir))
        stale = _SERIES.stock_files(folder) if self.is_main_process else {}
        folder.mkdir(parents=True, exist_ok=True)
        hidden = _run_save_hooks(self, folder)
        state = _own_state(self) | {"rng": anyshard.torch.RNG()}
        # The stock one keeps the first rank's, and lets the others' differ.
        for key, each in _objects_of(self).items():
            if self.is_main_process or _is_shared(each):
                state[key] = each
        if self.is_main_process:
            state |= {_STEP: self.step, _REGISTERED: len(self._custom_objects)}
        with ExitStack() as stack:
            for model, names in zip(self._models, hidden, strict=False):
                stack.enter_context(leaving_out(model, names))
            after = partial(_SERIES.rotate, folder, limit)
            _hf_folders.save(folder, state, stale, after, in_background=self.async_save)
        project.iteration += 1
        return folder

    def load_state(
        self, input_dir: Location | None = None, load_kwargs: Any = None, **options: Any
    ) -> None:
        """As the stock one, on any number of ranks. Automatic names go on from the one loaded."""
        saver.wait()
        project = self.project_configuration
        if input_dir is None:
            if not project.automatic_checkpoint_naming:
                raise ValueError("load_state needs a folder, or automatic_checkpoint_naming")
            input_dir = on_first_rank("find the latest", lambda: str(_SERIES.latest(_run_of(self))))
        if _hf_folders.is_ours(folder := Path(local_path(input_dir))):
            _load(self, folder, strict=options.get("strict", True))
        else:
            _check_runs_no_code(folder)
            super().load_state(str(folder), load_kwargs, **options)
        if (
            project.automatic_checkpoint_naming
            and (number := _SERIES.number_of(folder)) is not None
        ):
            project.iteration = max(project.iteration, number + 1)

    def wait_for_save(self) -> None:
        """Wait for the async save in progress, and raise its error. Every rank calls this."""
        saver.wait()

    def end_training(self) -> None:
        """As the stock one, once the save in progress has ended, since that needs the group."""
        try:
            saver.close()
        finally:
            super().end_training()


def _run_of(accelerator: Any) -> Path:
    if accelerator.project_dir is None:
        raise ValueError("automatic_checkpoint_naming needs a project_dir")
    return Path(local_path(accelerator.project_dir), "checkpoints")


def _check_is_free(folder: Path) -> None:
    if _SERIES.is_finished(folder):
        cause = "a checkpoint is already here; call load_state(), or set the project's iteration"
        raise Error(Code.EXISTS, cause, file=str(folder))


def _numbered(key: str, items: Iterable[Any]) -> dict[str, Any]:
    return {f"{key}_{number}" if number else key: each for number, each in enumerate(items)}


def _own_state(accelerator: Any) -> dict[str, Any]:
    """What each rank has a share or a copy of, and each one's place in its data."""
    loaders = _numbered("loader", accelerator._dataloaders)
    return {
        **_numbered("model", accelerator._models),
        **_numbered("optimizer", accelerator._optimizers),
        **{
            key: anyshard.torch.PerRank(each)
            for key, each in loaders.items()
            if getattr(each, "use_stateful_dataloader", False)
        },
    }


def _objects_of(accelerator: Any) -> dict[str, Any]:
    """One that is both prepared and registered is saved once."""
    optimizers = (inner for each in accelerator._optimizers for inner in with_wrapped(each))
    prepared = set(map(id, (*accelerator._models, *optimizers)))
    found = _numbered("scheduler", accelerator._schedulers) | {"scaler": accelerator.scaler}
    found |= _numbered("custom", accelerator._custom_objects)
    return {k: each for k, each in found.items() if each is not None and id(each) not in prepared}


def _is_shared(item: Any) -> bool:
    def is_sharded(tree: Any) -> bool:
        members = (members_in(tree) or {}).values()
        return isinstance(tree, DTensor) or any(map(is_sharded, members))

    return isinstance(item, Optimizer) or is_sharded(item.state_dict())


def _run_save_hooks(accelerator: Any, folder: Path) -> list[list[str]]:
    """For each model, what the first rank's hooks have taken out of its weights."""
    if not (hooks := accelerator._save_model_state_pre_hook.values()):
        return []
    models = [] if accelerator.is_fsdp2 else accelerator._models  # As for the stock one's hooks.
    given = [model.state_dict() for model in models]
    before, weights = [dict(each) for each in given], list(given)
    for hook in hooks:
        hook(list(accelerator._models), weights, str(folder))

    def taken_out() -> list[list[str]]:
        left = {id(tensor) for each in weights for tensor in each.values()}
        kept = {(name, id(tensor)) for each in before for name, tensor in each.items()}
        for name, tensor in (pair for each in weights for pair in each.items()):
            if (name, id(tensor)) not in kept:
                cause = "a hook of save_state may take weights out, but not add or replace one"
                raise Error(Code.INVALID_ARGUMENT, cause, tensor=name)
        return [[name for name in each if id(each[name]) not in left] for each in before]

    hidden: list[list[str]] = on_first_rank("run the hooks of save_state", taken_out)
    return hidden


def _load(accelerator: Any, folder: Path, *, strict: bool) -> None:
    saved, registered = opening.open(folder), len(accelerator._custom_objects)
    if (count := saved.values.get(_REGISTERED, registered)) != registered:
        cause = f"{count} objects were registered for checkpointing, and now {registered} are"
        raise Error(Code.MISMATCH, cause, file=saved.path)
    given: list[nn.Module] = [] if accelerator.is_fsdp2 else accelerator._models
    left = list(given)
    for hook in accelerator._load_model_state_pre_hook.values():
        hook(left, str(folder))
    state = _own_state(accelerator) | _objects_of(accelerator)
    if saved.value_ranks:
        state["rng"] = anyshard.torch.RNG()
    if _STEP in saved.values:
        state[_STEP] = 0
    if saved.value_ranks not in (0, accelerator.num_processes) and accelerator.is_main_process:
        log.warning(
            "%s was saved by %d ranks, so random numbers and stateful loaders start afresh",
            *(folder, saved.value_ranks),
        )
    has_weights = any(info.role == "parameter" for info in saved.tensors.values())
    if has_weights and not any(isinstance(each, nn.Module) for each in state.values()):
        log.warning("no model is prepared, so the weights in %s are not loaded", folder)
    taken = [model for model in given if model not in left]
    with ExitStack() as stack:
        for model in taken:
            stack.enter_context(leaving_out(model, model.state_dict()))
        anyshard.torch.load(
            folder, state, cast=True, policy="fresh", strict=strict, partial=bool(taken)
        )
    accelerator.step = state.get(_STEP, 0)


def _check_runs_no_code(folder: Path) -> None:
    """Of a stock folder, Accelerate would unpickle these with no restriction."""
    for file in folder.glob("custom_checkpoint_*.pkl"):
        try:
            accelerate.utils.load(file, map_location="cpu", weights_only=True)
        except UnpicklingError as error:
            cause = "it names code; allow what you trust with torch.serialization.add_safe_globals"
            raise Error(Code.UNSUPPORTED_SOURCE, cause, file=str(file)) from error
