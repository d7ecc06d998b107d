"""The stateful property: saves, overwrites, abandoned saves, reshards and gc, in any order."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, field

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.contract import Implementation
from anyshard_conformance.oracle import Json
from anyshard_conformance.session import Failure, Session
from anyshard_conformance.shrinking import Tally
from anyshard_conformance.strategies import contents, placed, write_hints
from anyshard_conformance.strategies.contents import following

HEADING = Case(
    "property/lifecycle",
    "A location holds its last committed save, whatever else was begun, refused or collected.",
    "writer",
    ["COM-1", "COM-8", "COM-9", "GC-1", "GC-2", "WRI-6"],
)
SHARE = 1
STEP_COUNT = 8

_PATHS = st.sampled_from(["here", "there"])
_CONTENTS = contents().filter(lambda content: content["world_size"] <= 6)


@dataclass
class _Save:
    path: str
    id: str
    content: Json
    unwritten: list[Json] = field(default_factory=list)


class Lifecycle(RuleBasedStateMachine):
    """The model is the save that each location has committed, and the saves still open."""

    def __init__(
        self, ask: Implementation, heading: Case, levels: Collection[str], tally: Tally
    ) -> None:
        tally.begin()
        super().__init__()
        self._session = Session(ask, heading, quick=True)
        self._levels = levels
        self._tally = tally
        self._committed: dict[str, _Save] = {}
        self._open: list[_Save] = []
        self._count = 0

    @rule(path=_PATHS, content=_CONTENTS, hints=write_hints(), overwrite=st.booleans())
    def save(self, path: str, content: Json, hints: Json, overwrite: bool) -> None:
        self._finish(self._begin(path, content, hints), overwrite)

    @rule(path=_PATHS, content=_CONTENTS, written=st.integers(1, 6))
    def abandon(self, path: str, content: Json, written: int) -> None:
        save = self._begin(path, content, {})
        self._take(*save.unwritten[:written])
        del save.unwritten[:written]
        if save.unwritten:
            commit = steps.commit(save.id, path, overwrite=True)
            self._take(steps.rejected(commit, "missing_rank"))
        self._check(path)

    @precondition(lambda self: self._open)
    @rule(data=st.data())
    def resume(self, data: st.DataObject) -> None:
        self._finish(self._open[data.draw(st.integers(0, len(self._open) - 1))], overwrite=True)

    @precondition(lambda self: any(save.id for save in self._committed.values()))
    @rule(data=st.data())
    def repeat(self, data: st.DataObject) -> None:
        paths = [path for path, save in self._committed.items() if save.id]
        save = self._committed[data.draw(st.sampled_from(paths))]
        again = steps.rejected(steps.save_part(save.content, 0, save.id, save.path), "exists")
        self._take(again, steps.commit(save.id, save.path))
        self._check(save.path)

    @precondition(lambda self: self._committed and "resharder" in self._levels)
    @rule(data=st.data(), destination=_PATHS)
    def reshard(self, data: st.DataObject, destination: str) -> None:
        others = [path for path in self._committed if path != destination]
        if others:
            source = self._committed[others[0]].content
            target = following(source, data.draw(placed(source, explicit=False)))
            self._take(steps.reshard(target, others[0], destination, overwrite=True))
            self._committed[destination] = _Save(destination, "", target)  # Its id is not known.
            self._check(destination)

    @precondition(lambda self: self._open)
    @rule(data=st.data())
    def gc(self, data: st.DataObject) -> None:
        path = data.draw(st.sampled_from(sorted({save.path for save in self._open})))
        try:
            self._session.take(steps.request("gc", path))
        except Failure as failure:
            if failure.outcome != "unsupported":
                self._tally.note(failure)
                raise
            failure.case.steps.pop()  # A writer need not have a collector.
            return
        for save in [save for save in self._open if save.path == path]:
            self._open.remove(save)
            commit = steps.commit(save.id, path, overwrite=True)
            self._take(
                {"absent": f"{path}/{save.id}/rank-*/**/*"},
                steps.rejected(commit, "conflict", "missing_rank"),
            )
        self._check(path)

    def teardown(self) -> None:
        self._session.close()
        if sys.exception() is None:  # Hypothesis gives some examples up halfway.
            self._tally.count()

    def _take(self, *taken: Json) -> None:
        with self._tally.watching():
            self._session.take(*taken)

    def _begin(self, path: str, content: Json, hints: Json) -> _Save:
        self._count += 1
        parts = steps.save_parts(content, f"s{self._count}", path, hints=hints)
        self._open.append(_Save(path, f"s{self._count}", content, parts))
        return self._open[-1]

    def _finish(self, save: _Save, overwrite: bool) -> None:
        self._take(*save.unwritten)
        save.unwritten.clear()
        commit = steps.commit(save.id, save.path, overwrite=overwrite)
        if save.path in self._committed and not overwrite:
            self._take(steps.rejected(commit, "exists"))
        else:
            self._take(commit)
            self._open.remove(save)
            self._committed[save.path] = save
        self._check(save.path)

    def _check(self, path: str) -> None:
        save = self._committed.get(path)
        self._take(steps.inspect(save and save.content, path))
