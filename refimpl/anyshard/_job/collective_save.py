"""The collective save: every rank writes its part, and the first one commits."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from itertools import chain, product
from typing import Any, cast

from anyshard._documents.catalog import as_names
from anyshard._errors import Code, Error
from anyshard._job.background import AsyncSaver, PendingSave, absolute_location
from anyshard._job.framework import Described, Framework, Options
from anyshard._job.inheriting import inherited_names
from anyshard._job.team import CalledOff, Team
from anyshard._options import WriteOptions, WriteSettings
from anyshard._state.snapshot import SnapshotBuffer
from anyshard._storage.locations import Location, open_store
from anyshard._storage.store import Store
from anyshard._write.commit import commit_save, new_save
from anyshard._write.delta import inherit_from, replaced_meanwhile
from anyshard._write.garbage import remove_save
from anyshard._write.part_writer import Receipt
from anyshard._write.prepare import prepare_parts
from anyshard._write.save import write_parts

saver = AsyncSaver()  # One for the process, so that all its saves share a snapshot buffer.

_COMMIT_OPTIONS = frozenset(["overwrite", "base", "inherit"])


def save(framework: Framework[Any], path: Location, state: Any, options: Options) -> str:
    team = framework.team("save", options)
    with team.reporting():
        return CollectiveSave(framework, team, path, state, options).run()


def save_async(
    framework: Framework[Any], path: Location, state: Any, options: Options
) -> PendingSave[str]:
    team = framework.team("save", options)
    with team.reporting():
        return CollectiveSave(framework, team, path, state, options).start()


def gather_receipts(team: Team, store: Store, save_id: str, own: list[Receipt]) -> list[Receipt]:
    """The first rank gets those of all parts, and the others none."""
    try:
        gathered = team.gather("write its part", [each[1:] for each in own])
    except CalledOff:  # So it will never be committed.
        with suppress(Error):
            remove_save(store, save_id)
        raise
    return [Receipt(save_id, *each) for each in sorted(chain.from_iterable(gathered))]


class CollectiveSave:
    """One rank's side of a save.

    Args:
        around, after: the first rank's context for the writing, and what it does after the commit.
    """

    def __init__(
        self,
        framework: Framework[Any],
        team: Team,
        path: Location,
        state: Any,
        options: Options,
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
        after: Callable[[], None] | None = None,
    ) -> None:
        saver.wait()
        self._team, self._advice = team, framework.advice
        self._around, self._after = around, after
        self._overwrite = options.get("overwrite", False)
        base, inherit = options.get("base"), options.get("inherit")
        if base is None and inherit is not None:
            raise Error(Code.INVALID_ARGUMENT, "inherit= needs base=")
        self._base = None if base is None else absolute_location(base)
        self._base_id = ""
        team.operation += "" if base is None else " with base="  # It has one meeting more.
        self._inherit = None if inherit is None else as_names(inherit, "an inherited name")
        others = options.keys() - _COMMIT_OPTIONS - framework.own_save_options
        self._options = cast(WriteOptions, {key: options[key] for key in others})
        self._settings = WriteSettings.of(self._options)
        self._store = open_store(path, fsync=self._settings.fsync)
        self._description = framework.describe(team, state, options)

    def start(self) -> PendingSave[str]:
        def snapshot(buffer: SnapshotBuffer) -> Callable[[], str]:
            skipped = set(self._inherit or ())
            return partial(
                finish, self._description.snapshot(buffer, self._settings.threads, skipped)
            )

        def finish(copy_the_rest: Callable[[], None]) -> str:
            with self._team.reporting():
                copy_the_rest()
            return self.run()

        pending = saver._start(snapshot)
        self._description.started()
        return pending

    def run(self) -> str:
        team = self._team
        # A failure is reported before the clearing up, which would fail other ranks' writes too.
        with ExitStack() as clearing_up, team.reporting():
            described = self._description.agree()
            if self._base is not None:
                states = described.states(team.rank).values()
                self._inherit, self._base_id = inherited_names(
                    team, ChainMap(*states), self._base, self._inherit
                )
                for state, name in product(states, self._inherit):
                    state.pop(name, None)
            save_id: str = team.ask_first("begin writing", lambda: self._begin(clearing_up))
            receipts = self._write(save_id, described)
            team.ask_first("finish the commit", lambda: self._commit(save_id, receipts))
        team.leave()
        if team.rank == 0 and self._after:
            self._after()
        return save_id

    def _begin(self, clearing_up: ExitStack) -> str:
        clearing_up.enter_context(self._around())
        return clearing_up.enter_context(new_save(self._store, overwrite=self._overwrite))

    def _write(self, save_id: str, described: Described) -> list[Receipt]:
        contents = prepare_parts(
            described.states(self._team.rank),
            described.device_count or self._team.size,
            self._settings,
            described.optimizers,
            described.values,
            described.rank_values,
        )
        progress = self._options.get("progress")
        own = write_parts(self._store, save_id, contents, self._settings, progress)
        return gather_receipts(self._team, self._store, save_id, own)

    def _commit(self, save_id: str, receipts: list[Receipt]) -> None:
        inheritance = inherit_from(self._base, self._inherit, self._store)
        if inheritance and inheritance.reader.root.save_id != self._base_id:
            raise replaced_meanwhile(inheritance.reader.store.location)
        commit_save(
            self._store,
            save_id,
            receipts,
            inheritance,
            overwrite=self._overwrite,
            advice=self._advice,
        )
