"""Which save a run resumes from. The first rank proposes, and all ranks check."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from anyshard._errors import Code, Error, list_some, log
from anyshard._job.steps.places import MIRROR, OWN, Listing, Places, SavedStep
from anyshard._job.steps.survey import DAMAGE, step_of
from anyshard._job.steps.wrong_folder import check_reachable, doubts
from anyshard._job.team import Team
from anyshard._options import Meter
from anyshard._read.documents import current_root
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import Location, follow_locator, open_store
from anyshard._tools.verify import faults_of


class Resumption(NamedTuple):
    step: int
    path: str
    base: Location | None
    left_behind: list[str]  # the marks of the saves that come after it; on the first rank only


def choose(
    team: Team, places: Places, step: int | None, fallback: bool, options: Mapping[str, Any]
) -> Resumption | None:
    """A fallback verifies before it loads, so a damaged step never touches the state."""
    passed: list[str] = []
    candidates = _candidates(places, step, fallback, passed)
    first_fault: Error | None = None
    while proposal := team.ask_first("find the step", lambda: next(candidates, None)):
        number, place, (base_place, locator) = proposal
        path, base = places.step(number, place).location, options.get("base")
        if base is None and locator is not None:
            base = follow_locator(places.step(number, base_place), locator)
        fault = _damage(team, path, base, options.get("threads")) if fallback else None
        if fault is None:
            if team.rank == 0 and (first_fault or place == MIRROR):
                log.warning("resuming from step %d, at %s", number, path)
            return Resumption(number, path, base, passed)
        first_fault = first_fault or fault
        if team.rank == 0:
            log.error("step %d is damaged, and is passed over: %s", number, fault)
    if first_fault is not None:  # Starting afresh would lose the whole run.
        first_fault.cause += "; there is no sound step to fall back to"
        raise first_fault
    return None


def _candidates(
    places: Places, step: int | None, fallback: bool, passed: list[str]
) -> Iterator[Any]:
    """`passed` gets the marks of the saves ahead of the one that was last given."""
    places, listing = _within_reach(places, fallback)
    if step is not None:
        places.locate(step)  # A step that was never saved is a mistake, and no damage.
    ahead: list[SavedStep] = []
    has_spoken = step is not None
    for each in places.saves(listing):
        is_early_enough = step is None or each.number < step
        if each.number == step or (is_early_enough and each.mark not in listing.abandoned):
            if not has_spoken:
                _voice_doubts(places, each.number, ahead)
                has_spoken = True
            passed[:] = {other.mark for other in ahead} - listing.abandoned - {each.mark}
            yield each.number, each.place, _way_to_base(places, each)
        ahead.append(each)
    if not has_spoken:
        if ahead:
            steps = list_some(dict.fromkeys(each.number for each in ahead))
            cause = f"it has only abandoned steps ({steps}); name one with step="
            raise Error(Code.NOT_FOUND, cause, file=places.stores[OWN].location)
        _voice_doubts(places, None, ahead)


def _within_reach(places: Places, fallback: bool) -> tuple[Places, Listing]:
    try:
        for store in places.stores.values():
            check_reachable(store)
        return places, places.listing()
    except Error as error:
        own = Places({OWN: places.stores[OWN]})
        if not (fallback and MIRROR in places.stores and next(own.current(), None)):
            raise
        log.error("the mirror cannot be read, and may hold a later step: %s", error)
        return own, own.listing()


def _voice_doubts(places: Places, latest: int | None, ahead: list[SavedStep]) -> None:
    """What is passed over may be another tool's checkpoint, or one that was half copied."""
    outcome = "starting afresh" if latest is None else f"resuming from step {latest}"
    if abandoned := {each.number for each in ahead}:
        log.warning("the run has abandoned step %s; %s", list_some(sorted(abandoned)), outcome)
    for store in places.stores.values():
        for doubt in doubts(store, latest, abandoned):
            log.warning("%s %s; %s", store.location, doubt, outcome)


def _way_to_base(places: Places, saved: SavedStep) -> tuple[int, str | None]:
    """A delta's locator may lead to its base only from the other place: that, and the locator."""
    with suppress(Error):  # The load says what is wrong.
        if MIRROR in places.stores and (base := saved.base()) and base.locator:
            for place in sorted(places.stores, key=lambda place: place != saved.place):
                there = open_store(follow_locator(places.step(saved.number, place), base.locator))
                with suppress(Error):
                    found = current_root(there)
                    if found and found[0].manifest_sha256 == base.manifest_sha256:
                        return place, None if place == saved.place else base.locator
    return saved.place, None


def _damage(team: Team, path: str, base: Location | None, threads: int | None) -> Error | None:
    """Each rank checks a share of the parts, and all learn of the first fault."""
    damage, share = set(DAMAGE), slice(team.rank, None, team.size)
    try:
        reader = SaveReader(open_store(path), base=base)
        if base is None and step_of(reader.manifest.base) is not None:
            damage.add(Code.BASE_MISMATCH)  # A base elsewhere may only have moved.
        saves = list(reader.chain())
        faults = [fault for save in saves for fault in faults_of(save, threads, Meter(), share)]
    except Error as error:
        faults = [error]
    for fault in faults:
        if fault.code not in damage:  # Storage that fails today says nothing of the step.
            raise fault
    own = [[each.code, each.cause, each.tensor, each.file] for each in faults[:1]]
    found = team.meet("verify its share", own, lambda all_: list(chain(*all_))[:1])
    for code, cause, tensor, file in found:
        return Error(Code(code), cause, tensor=tensor, file=file)
    return None
