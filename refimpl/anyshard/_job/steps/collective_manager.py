"""A manager's saves and resumes, made by all the ranks together."""

from __future__ import annotations

from functools import partial
from typing import Any

from anyshard._devices.intake import check_devices
from anyshard._job.background import AsyncSaver, PendingSave
from anyshard._job.collective_load import check_options, load_from, open_checkpoint
from anyshard._job.collective_save import CollectiveSave, saver
from anyshard._job.framework import Framework, Options
from anyshard._job.steps.step_folders import StepFolders
from anyshard._job.team import Team


class JobFolders(StepFolders):
    """The base of a framework's Manager, whose own methods call the functions below."""

    def _new_saver(self) -> AsyncSaver:
        return saver


def save_step(
    framework: Framework[Any], folders: JobFolders, step: int, state: Any, options: Options
) -> str:
    team = framework.team(f"save of step {step}", options)
    with team.reporting():
        return _new_save(framework, team, folders, step, state, options).run()


def save_step_async(
    framework: Framework[Any], folders: JobFolders, step: int, state: Any, options: Options
) -> PendingSave[str]:
    team = framework.team(f"save of step {step}", options)
    with team.reporting():
        return _new_save(framework, team, folders, step, state, options).start()


def resume(
    framework: Framework[Any], folders: JobFolders, state: Any, options: Options
) -> int | None:
    team = framework.team("resume", options)
    with team.reporting():
        check_options(framework, options)  # At the first launch too, when there is nothing to load.
        folders.wait()
        step: int | None = team.ask_first("find the latest step", folders._step_to_resume)
        if step is not None:
            load_from(framework, team, open_checkpoint(folders.path(step), options), state, options)
        else:  # A new run would otherwise learn what it lacks at its first save.
            check_devices(framework.arrays_in(state))
    team.leave()
    return step


def _new_save(
    framework: Framework[Any],
    team: Team,
    folders: JobFolders,
    step: int,
    state: Any,
    options: Options,
) -> CollectiveSave:
    around = partial(folders._saving, step, options.get("overwrite", False))
    after = partial(folders._prune_after, step)
    return CollectiveSave(framework, team, folders.path(step), state, options, around, after)
