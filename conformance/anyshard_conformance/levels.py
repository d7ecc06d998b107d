"""Which cases bind an implementation, given the levels that it claims (spec/conformance.md)."""

from collections.abc import Collection
from dataclasses import replace

from anyshard_conformance.cases import Case
from anyshard_conformance.oracle import Json

LEVELS = ("core", "full", "split-writer", "writer", "resharder")


def under_test(chosen: Collection[str]) -> list[str]:
    """A full reader is tested as a core reader too, and a writer's cases include the splits."""
    levels = {*chosen, "core"} if "full" in chosen else {*chosen}
    return [x for x in LEVELS if x in levels and not (x == "split-writer" and "writer" in levels)]


def at_level(case: Case, levels: Collection[str]) -> Case | None:
    """The case under the one of those levels that it binds, if any."""
    if case.level in levels:
        return case
    if case.level == "writer" and "split-writer" in levels and _has_only_splits(case.steps):
        return replace(case, level="split-writer")
    if case.level == "split-writer" and "writer" in levels:
        return replace(case, level="writer")
    return None


def _has_only_splits(tree: Json) -> bool:
    match tree:
        case {"region": _} | {"regions": _} | {"mesh": {"ranks": _}}:
            return False
        case {"mesh": _, "steps": [{"step": "split", "axis": [_], "dim": 0, **options}]}:
            return not options
        case {"mesh": _, "steps": steps}:
            return not steps
        case dict():
            return all(map(_has_only_splits, tree.values()))
        case list():
            return all(map(_has_only_splits, tree))
    return True
