"""Transformers' Trainer, with an anyshard checkpoint as each checkpoint-N."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.utils.import_utils import is_sagemaker_mp_enabled

import anyshard.torch
from anyshard._errors import Code, Error, log
from anyshard._formats import opening
from anyshard._job.collective_save import saver
from anyshard._read.checkpoint import Checkpoint
from anyshard._storage.locations import local_path, open_store
from anyshard.integrations import _hf_folders, _hf_state
from anyshard.integrations._hf_folders import is_ours
from anyshard.integrations._hf_state import frozen_base, leaving_out, refusal
from anyshard.integrations._overrides import check_overrides

__all__ = ["Trainer", "TrainerMixin"]

_STATE, _STATE_FILE = "trainer_state", "trainer_state.json"
_SERIES = _hf_folders.Series("checkpoint-", _STATE_FILE, _STATE)

if TYPE_CHECKING:
    _base: Any
else:
    _base = object


class TrainerMixin(_base):  # type: ignore[misc]
    """For a relative of Trainer: `class Mine(TrainerMixin, Seq2SeqTrainer): pass`.

    Args:
        async_save: go on training once a checkpoint is copied to host memory. A callback's
            `on_save` then runs before the checkpoint is whole. `train` waits for the last one.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must come before the trainer in {cls.__name__}'s bases")

    def __init__(self, *arguments: Any, async_save: bool = False, **options: Any) -> None:
        check_overrides(TrainerMixin, transformers.Trainer, "transformers", "5.27.1")
        self.async_save = async_save
        self.__resumed: Path | None = None
        self.__packed: dict[str, bytes] = {}
        self.__adapters_own: Callable[[str], bool] | None = None
        super().__init__(*arguments, **options)

    def create_accelerator_and_postprocess(self) -> None:
        """Refuses what cannot work, before the Trainer makes a repository or an engine."""
        args = self.args
        if args.deepspeed or is_sagemaker_mp_enabled():
            engine = "DeepSpeed" if args.deepspeed else "SageMaker's model parallelism"
            raise refusal(f"{engine}, which keeps the state to itself")
        if args.push_to_hub and args.hub_strategy != "end" and args.save_strategy != "no":
            raise refusal("pushes of each checkpoint to the Hub", 'pass hub_strategy="end"')
        local_path(args.output_dir)
        super().create_accelerator_and_postprocess()
        _hf_state.check_accelerator(self.accelerator, on_each_node=args.save_on_each_node)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """As the stock one. True stands for the latest checkpoint-N that was finished."""
        saver.wait()
        path, self.__adapters_own = resume_from_checkpoint, None
        if self.is_world_process_zero() and self.args.save_strategy != "no":
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            self.__packed = _hf_state.packed_files_of(processor)
        if path is True:
            run = Path(self.args.output_dir)
            path = _hf_folders.on_first_rank("find the latest", lambda: str(_SERIES.latest(run)))
        with ExitStack() as stack:
            if path and is_ours(folder := Path(local_path(path))):
                self.__resumed, path = folder, str(folder)
                stack.callback(setattr, self, "_TrainerMixin__resumed", None)
                if not (folder / _STATE_FILE).exists():  # Trainer reads it without asking us.
                    path = stack.enter_context(TemporaryDirectory())
                    _write_state(Path(path), _state_in(opening.open(folder)))
            return super().train(path, *arguments, **options)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        saver.wait()
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        run = Path(self._get_output_dir(trial=trial))
        folder, best = (
            run / f"{_SERIES.prefix}{step}"
            for step in (self.state.global_step, self.state.best_global_step)
        )
        if best == folder or _SERIES.is_finished(best):
            self.state.best_model_checkpoint = str(best)
        model = _model_of(self)
        state = {"model": model}
        if not self.args.save_only_model:
            state |= _training_state(self) | {"rng": anyshard.torch.RNG()}
        folder, stale = folder.absolute(), {}
        if self.is_world_process_zero():  # The ranks' logs differ, and Trainer keeps the first's.
            state |= {_STATE: _state_of(self)} | _hf_state.record_with(model, self.__packed)
            stale = _SERIES.stock_files(folder)
            folder.mkdir(parents=True, exist_ok=True)
            if _hf_folders.is_committed(folder):  # It would outlive the save that it belongs to.
                (folder / _STATE_FILE).unlink(missing_ok=True)
        limit, kept = self.args.save_total_limit, self.state.best_model_checkpoint

        def after() -> None:
            _write_state(folder, state[_STATE])
            _SERIES.rotate(folder, limit, kept and Path(kept))

        self.__adapters_own = self.__adapters_own or _hf_state.adapters_own(model)
        with leaving_out(model, frozen_base(model, self.__adapters_own)):
            _hf_folders.save(folder, state, stale, after, in_background=self.async_save)

    def _finalize_training(self, trial: Any, num_train_samples: Any, start_time: Any) -> Any:
        saver.close()
        _hf_folders.on_first_rank("tidy up after the last save", lambda: None)
        return super()._finalize_training(trial, num_train_samples, start_time)

    def _load_from_checkpoint(self, resume_from_checkpoint: Any, model: Any = None) -> None:
        # The weights come with the optimizer, to be read once, unless a subclass may skip that.
        later = getattr(self._load_optimizer_and_scheduler, "__func__", None)
        if self.__resumed and later is TrainerMixin._load_optimizer_and_scheduler:
            return
        if is_ours(folder := Path(resume_from_checkpoint)):
            _load(_model_of(self) if model is None else model, opening.open(folder), {})
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if not self.__resumed:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        saved, state = opening.open(self.__resumed), _training_state(self)
        if "scheduler" not in saved.values and not saved.optimizers:
            log.warning("%s has only the model, so the optimizer starts afresh", saved.path)
            state = {}
        if "scaler" not in saved.values:
            state.pop("scaler", None)
        _load(_model_of(self), saved, state)
        _rate_empty_groups(self.lr_scheduler, self.optimizer.param_groups)

    def _load_rng_state(self, checkpoint: Any) -> None:
        if self.__resumed:
            anyshard.torch.load(
                self.__resumed, {"rng": anyshard.torch.RNG()}, policy="cycle", strict=False
            )
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if is_ours(folder := Path(self.state.best_model_checkpoint)):
            _load(_model_of(self), opening.open(folder), {})
        else:
            super()._load_best_model()


class Trainer(TrainerMixin, transformers.Trainer):
    """As `transformers.Trainer`, and with `async_save=True`, which `TrainerMixin` explains."""


def _model_of(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def _training_state(trainer: Any) -> dict[str, Any]:
    scaler = trainer.accelerator.scaler
    state = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler, "scaler": scaler}
    return {key: each for key, each in state.items() if each is not None}


def _rate_empty_groups(scheduler: Any, groups: list[dict[str, Any]]) -> None:
    """DeepSpeed drops a group with no parameters, so its run's scheduler has no rate for that."""
    rates = list(getattr(scheduler, "base_lrs", ()))
    if len(groups) > len(rates) == sum(bool(group["params"]) for group in groups):
        scheduler.base_lrs = [rates.pop(0) if each["params"] else each["lr"] for each in groups]


def _load(model: Any, saved: Checkpoint, others: dict[str, Any]) -> None:
    rename = _hf_state.names_in_adapters_file(model, saved.tensors)
    with leaving_out(model, frozen_base(model, lambda n: n in saved.tensors or n in rename)):
        state = {"model": model} | others
        anyshard.torch.load(saved.path, state, cast=True, policy="cycle", rename=rename)


def _state_of(trainer: Any) -> str:
    """Unindented and uncopied, since a long log would otherwise lengthen the pause."""
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    stateful: Any = [each for each in callbacks if isinstance(each, ExportableState)]
    state = trainer.state
    state.stateful_callbacks |= TrainerState(stateful_callbacks=stateful).stateful_callbacks
    fields = {each.name: getattr(state, each.name) for each in dataclasses.fields(state)}
    return json.dumps(fields, default=_as_json)


def _as_json(item: Any) -> Any:
    is_dataclass = dataclasses.is_dataclass(item)
    return dataclasses.asdict(item) if is_dataclass else json.JSONEncoder().default(item)


def _state_in(saved: Checkpoint) -> str:
    if not isinstance(text := saved.values.get(_STATE), str):
        cause = "no Trainer saved it; to start from its weights, use anyshard.torch.load"
        raise Error(Code.MISMATCH, cause, file=saved.path)
    return text


def _write_state(folder: Path, text: str) -> None:
    """A copy of the checkpoint's value, for Trainer and for whoever reads its logs."""
    data = json.dumps(json.loads(text), indent=2, sort_keys=True) + "\n"
    (folder / _STATE_FILE).unlink(missing_ok=True)
    open_store(folder).create(_STATE_FILE, data.encode())
