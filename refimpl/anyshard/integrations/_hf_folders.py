"""The checkpoint folders of Trainer and Accelerate: ours, the host's own, and unfinished ones."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from anyshard._documents import keys
from anyshard._errors import Code, Error, log
from anyshard._formats import opening
from anyshard._job.collective_save import CollectiveSave
from anyshard._read.documents import current_root
from anyshard._storage.locations import open_store
from anyshard._write.garbage import gc
from anyshard._write.removal import a_delta_on, remove_checkpoint, saves_in
from anyshard.torch._framework import pytorch

_STOCK_RNG = re.compile(r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl")
_STOCK_WEIGHTS = re.compile(
    r"(adapter_|pytorch_)?model(_fsdp)?([-_][-\dof]+)?\.(safetensors|bin)(\.index\.json)?"
)
_STOCK_FILE = re.compile(
    rf"{_STOCK_RNG.pattern}|{_STOCK_WEIGHTS.pattern}"
    r"|custom_checkpoint_\d+\.pkl|(pytorch_model_fsdp|optimizer)_\d+"
    r"|(optimizer|scheduler|scaler|sampler|dl_state_dict)(_\d+)?\.(pt|bin)"
)
_REPLACED = "replaced-stock-files"


class Series(NamedTuple):
    """How a host names a run's checkpoints.

    Attributes:
        last_file: the one without which the host's own checkpoint is unfinished.
        own_value: one that only the plug-in saves.
    """

    prefix: str
    last_file: str
    own_value: str

    def number_of(self, folder: Path) -> int | None:
        match = re.fullmatch(f"{self.prefix}([0-9]+)", folder.name)
        return int(match[1]) if match else None

    def is_finished(self, folder: Path) -> bool:
        return is_committed(folder) or (folder / self.last_file).exists()

    def latest(self, run: Path) -> Path:
        for folder in reversed(self._folders(run)):
            if self.is_finished(folder):
                return folder
            log.warning("%s was never finished, and is passed over", folder)
        raise ValueError(f"No valid checkpoint found in output directory ({run})")  # As Trainer's.

    def rotate(self, newest: Path, limit: int | None, best: Path | None = None) -> None:
        """Keep the `limit` that were saved last. Only the plug-in's own count, or go."""
        if not limit or limit < 0:
            return
        folders = [each for each in self._folders(newest.parent) if not each.is_symlink()]
        began = {each: time for each in folders if (time := self._time_of(each))}
        spared = {each for each in began if each.name in (newest.name, best and best.name)}
        others = sorted((each for each in began if each not in spared), key=began.__getitem__)
        expired = others[: max(len(began) - limit, 0)]
        for folder in folders:
            is_passed = (self.number_of(folder) or 0) < (self.number_of(newest) or 0)
            store = open_store(folder)
            is_dead = is_passed and not self.is_finished(folder) and saves_in(store)
            if (folder in expired or is_dead) and not a_delta_on(store):
                (folder / self.last_file).unlink(missing_ok=True)  # Half of it must not look whole.
                remove_checkpoint(store)
                # The rest is taken for callbacks' files, unless something else was here first.
                if not is_dead and folder.exists() and not (folder / _REPLACED).exists():
                    shutil.rmtree(folder)

    def stock_files(self, folder: Path) -> dict[Path, int]:
        """Those of the host's own checkpoint, if it has one here, and when each was written."""
        if is_committed(folder):
            return {}
        found = [each for each in folder.glob("*") if _STOCK_FILE.fullmatch(each.name)]
        if all(_STOCK_WEIGHTS.fullmatch(each.name) for each in found):
            found = found if self.is_finished(folder) else []  # Else save_pretrained wrote them.
        return {each: each.lstat().st_mtime_ns for each in found}

    def _time_of(self, folder: Path) -> str | None:
        with suppress(Error):  # One that is damaged neither counts nor goes.
            current = current_root(open_store(folder))
            if current and is_ours(folder) and self.own_value in opening.open(folder).values:
                return keys.time_of(current[0].save_id)
        return None

    def _folders(self, run: Path) -> list[Path]:
        found = (each for each in run.glob("*/") if self.number_of(each) is not None)
        return sorted(found, key=lambda each: self.number_of(each) or 0)


def is_committed(folder: Path) -> bool:
    return (folder / keys.ROOT).exists()


def is_ours(folder: Path) -> bool:
    """For a load. If not, the host reads it."""
    if not folder.is_dir():
        raise ValueError(f"Can't find a valid checkpoint at {folder}: there is no such folder")
    is_stock = any(map(_STOCK_RNG.fullmatch, os.listdir(folder)))
    committed = is_committed(folder)
    if is_stock and committed:
        cause = "it holds both an anyshard checkpoint and a stock one; move the older one out"
        raise Error(Code.CONFLICT, cause, file=str(folder))
    if not is_stock and not committed and saves_in(open_store(folder)):
        cause = "its save was never finished; resume from an earlier checkpoint"
        raise Error(Code.NOT_A_CHECKPOINT, cause, file=str(folder))
    return committed


def on_first_rank(stage: str, work: Callable[[], Any]) -> Any:
    """All ranks get its result, which is JSON, or its error."""
    team = pytorch().team(stage, {})
    with team.reporting():
        result = team.ask_first(stage, work)
    team.leave()
    return result


def save(
    folder: Path,
    state: Mapping[str, Any],
    stale: Mapping[Path, int],
    after: Callable[[], None],
    *,
    in_background: bool,
) -> None:
    """Once it is committed, the first rank moves the `stale` files aside and calls `after`."""

    class TidySave(CollectiveSave):
        def run(self) -> str:
            with suppress(Error):  # A save that was cut off may have filled the disk.
                if team.rank == 0 and not is_committed(folder) and saves_in(open_store(folder)):
                    gc(folder, min_age=0)
            save_id = super().run()
            try:
                if team.rank == 0:
                    _move_aside(stale)
                    after()
            except (Error, OSError) as error:
                log.warning("%s is saved, but tidying up after it failed: %s", folder, error)
            return save_id

    framework = pytorch()
    team = framework.team(f"save of {folder.name}", {})
    # As the hosts do: beside the files of hooks and callbacks, and with the first rank's buffers.
    options = {"overwrite": True, "buffers": "first"}
    with team.reporting():
        saving = TidySave(framework, team, folder, state, options)
        (saving.start if in_background else saving.run)()


def _move_aside(stale: Mapping[Path, int]) -> None:
    """Or from_pretrained would take the old weights for this step's."""
    for file, written in stale.items():
        if file.exists() and file.lstat().st_mtime_ns == written:  # Else a hook has rewritten it.
            file.with_name(_REPLACED).mkdir(exist_ok=True)
            file.replace(file.with_name(_REPLACED) / file.name)
