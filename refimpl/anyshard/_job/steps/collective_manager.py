"""A manager's saves and resumes, made by all the ranks together."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from anyshard._devices.intake import check_devices
from anyshard._errors import Code, Error
from anyshard._job.background import AsyncSaver, PendingSave
from anyshard._job.collective_load import check_options, load_from, open_checkpoint
from anyshard._job.collective_save import CollectiveSave, saver
from anyshard._job.framework import Described, Framework, Options
from anyshard._job.options import TransformOptions
from anyshard._job.steps.retention import metric_values
from anyshard._job.steps.step_folders import StepFolders
from anyshard._job.team import Team
from anyshard._write.part_writer import Receipt


class JobFolders(StepFolders):
    """The base of a framework's Manager, whose own methods call the functions below."""

    def _new_saver(self) -> AsyncSaver:
        return saver


def save_step(
    framework: Framework[Any], folders: JobFolders, step: int, state: Any, options: Options
) -> str:
    with _saving(framework, folders, step, state, options) as save:
        return save.run()


def save_step_async(
    framework: Framework[Any], folders: JobFolders, step: int, state: Any, options: Options
) -> PendingSave[str]:
    with _saving(framework, folders, step, state, options) as save:
        return save.start()


def should_save(framework: Framework[Any], folders: JobFolders, options: Options) -> bool:
    return folders._schedule.should_save(partial(framework.team, "choice of a step", options))


def resume(
    framework: Framework[Any],
    folders: JobFolders,
    state: Any,
    options: Options,
    step: int | None = None,
    fallback: bool = False,
) -> int | None:
    if name := next(filter(options.__contains__, TransformOptions.__annotations__), None):
        raise Error(
            Code.INVALID_ARGUMENT,
            f"resume takes no {name}=, as it would transform the run's own saves at every restart;"
            f" when it finds no step, load the first weights with {framework.package}.load",
        )
    team = framework.team("resume", options)
    with team.reporting():
        check_options(framework, options)  # At the first launch too, when there is nothing to load.
        with folders._resuming(team, step, fallback, options) as chosen:
            if chosen is not None:
                loader = open_checkpoint(chosen.path, {**options, "base": chosen.base})
                load_from(framework, team, loader, state, options)
            else:  # A new run would otherwise learn what it lacks at its first save.
                check_devices(framework.arrays_in(state))
    team.leave()
    return None if chosen is None else chosen.step


@contextmanager
def _saving(
    framework: Framework[Any], folders: JobFolders, step: int, state: Any, options: Options
) -> Iterator[CollectiveSave]:
    team = framework.team(f"save of step {step}", options)
    with team.reporting():
        yield _StepSave(framework, team, folders, step, state, options)
    folders._schedule.restart_clock()


class _StepSave(CollectiveSave):
    """The first rank also looks after the run's folder, and its metric is the one that counts."""

    def __init__(
        self,
        framework: Framework[Any],
        team: Team,
        folders: JobFolders,
        step: int,
        state: Any,
        options: Options,
    ) -> None:
        others = dict(options)
        self._metric = metric_values(others.pop("metric", None))
        self._folders, self._step = folders, step
        path = folders.path(step)
        super().__init__(framework, team, path, state, others, self._making_way, self._tidy_up)

    def run(self) -> str:
        team, folders = self._team, self._folders
        if self._base is not None and folders._mirror is not None:
            with team.reporting():
                team.barrier("begin the save")  # Only a meeting finds ranks that gave no base.
                team.ask_first("find the base", partial(folders._fetch_base, self._base))
        return super().run()

    @contextmanager
    def _making_way(self) -> Iterator[None]:
        with self._folders._saving(self._step, self._overwrite) as self._overwrite:
            yield

    def _tidy_up(self) -> None:
        self._folders._after_commit(self._step, self._overwrite)

    def _write(self, save_id: str, described: Described) -> list[Receipt]:
        if self._team.rank == 0:
            described = described._replace(values=described.values | self._metric)
        return super()._write(save_id, described)
