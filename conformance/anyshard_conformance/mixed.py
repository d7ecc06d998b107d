"""Mixed jobs: the reference writes every other rank of a save, and the two take turns to commit."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from anyshard_conformance.cases import Case
from anyshard_conformance.oracle import Json

MODES = ("program-commits", "reference-commits")


class Turns:
    """The side that commits first has the odd ranks. With no mode, the program does it all."""

    def __init__(self, mode: str | None) -> None:
        self._mode = mode
        self._commits: Counter[tuple[str, str]] = Counter()

    def is_reference(self, step: Json) -> bool:
        """Ask this once for each step, in order."""
        match step.get("request") if self._mode else None:
            case {"op": "save_part", "rank": rank}:
                is_first_to_commit = rank % 2 == 1
            case {"op": "commit", "path": path, "save": save}:
                self._commits[path, save] += 1
                is_first_to_commit = self._commits[path, save] % 2 == 1
            case _:
                return False
        return bool(is_first_to_commit == (self._mode == "reference-commits"))


def ask_reference(request: Json) -> Json:
    from anyshard_conformance.reference import Reference  # Only a mixed job needs anyshard.

    return Reference()(request)


def variants(cases: Iterable[Case]) -> Iterator[Case]:
    """Each writer's case or property in both modes, unless one side would have nothing to do."""
    for case in cases:
        for mode in MODES if case.level.endswith("writer") else ():
            turns = Turns(mode)
            sides = {turns.is_reference(step) for step in case.steps if "request" in step}
            if len(sides) != 1:
                yield replace(case, name=f"{case.name}/{mode}", mixed=mode)
