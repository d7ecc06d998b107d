"""torchtitan's checkpoint manager, writing anyshard checkpoints. See docs/integrations.md."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import (
    AsyncCheckpointerType,
    AsyncSaveResponse,
    async_save,
    save,
)
from torchtitan.components.checkpointer import dcp as titan  # type: ignore

from anyshard._read.documents import has_root
from anyshard._storage.locations import open_store
from anyshard.integrations._overrides import check_overrides
from anyshard.torch import StorageReader, StorageWriter

__all__ = ["CheckpointManager"]


class CheckpointManager(titan.CheckpointManager):  # type: ignore[misc]
    """Set `config.checkpointer = CheckpointManager.Config(...)`, with torchtitan's own settings.

    Steps that DCP wrote, and Hugging Face folders, are still read and written by torchtitan.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(titan.CheckpointManager.Config):  # type: ignore[misc]
        """The same settings. torchtitan builds the class that a config is defined in."""

    def __init__(self, config: Config, **arguments: Any) -> None:
        check_overrides(CheckpointManager, titan.CheckpointManager, "torchtitan", "0.4.0")
        super().__init__(config, **arguments)

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: titan.AsyncMode,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Future[Any] | AsyncSaveResponse | None:
        """As torchtitan's, which has no way to pass it another writer."""
        result: Any
        if to_hf:
            arguments = state_dict, checkpoint_id, async_mode, enable_garbage_collection
            result = super().dcp_save(*arguments, to_hf=True)
            return result  # type: ignore[no-any-return]
        # A run that went back to an earlier step saves the later ones again.
        writer = StorageWriter(checkpoint_id, overwrite=True)
        if async_mode == titan.AsyncMode.DISABLED:
            result = save(state_dict, storage_writer=writer)
        else:
            in_thread = async_mode == titan.AsyncMode.ASYNC
            result = async_save(
                state_dict,
                storage_writer=writer,
                process_group=self.pg,
                async_checkpointer_type=AsyncCheckpointerType("thread" if in_thread else "process"),
                async_stager=self.stager,
            )
        if enable_garbage_collection:
            titan.GarbageCollector.collect("GC collection invoked by checkpointer.")
        return result  # type: ignore[no-any-return]

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        if from_hf or not _is_ours(checkpoint_id):
            options = {"from_hf": from_hf, "from_quantized": from_quantized}
            super()._load_checkpoint(states, checkpoint_id, **options)
            return
        state_dict = self._flattened_model_states_sd(states)
        load(state_dict, storage_reader=StorageReader(checkpoint_id))
        if titan.MODEL in states:
            states[titan.MODEL].load_state_dict(state_dict)

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        return _is_ours(checkpoint_dir) or bool(super()._is_resumable_checkpoint(checkpoint_dir))


def _is_ours(folder: str) -> bool:
    """A damaged root counts, since torchtitan deletes a step that it takes for unfinished."""
    return has_root(open_store(folder))
