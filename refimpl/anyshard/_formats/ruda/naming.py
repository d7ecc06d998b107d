"""Names for ruda's parameters, which have only ids, and ranks for its files."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, as_names
from anyshard._formats.importing.markers import read_object
from anyshard._formats.ruda.folder import RANK_IN_NAME
from anyshard._formats.ruda.groups import Ranked
from anyshard._formats.ruda.record import NAMES_FILE, Record, by_id
from anyshard._formats.ruda.wire import id_text
from anyshard._sources.problems import as_source


def rank_of(record: Record, root: str) -> int:
    """The file's rank in the job: from its path, or else its place in the widest of its groups."""
    inside = os.path.relpath(record.path, root)
    if found := RANK_IN_NAME.findall(inside):
        return int(found[-1])
    seats = [each.seat for each in record.parameters.values() if each.seat]
    return max(seats, key=lambda seat: seat.world).rank if seats else 0


def parameter_names(records: Sequence[Ranked], root: str) -> dict[int, tuple[str, ...]]:
    """Each id's name and aliases: from the names file, from plain records, or the id as text."""
    names: defaultdict[int, dict[str, None]] = defaultdict(dict)
    for _, record in records:
        for number in record.parameters:
            names[number] |= dict.fromkeys(record.names.get(number, ()))
    if os.path.isfile(path := os.path.join(root, NAMES_FILE)):
        with as_source(path):
            given = by_id(read_object(path), "the names")
            for number in given.keys() & names.keys():
                listed = given[number] if type(given[number]) is list else [given[number]]
                names[number] = dict.fromkeys(as_names(listed, "a name"))

    # Ranks that number their experts or layers locally use one name for several parameters.
    uses = Counter(name for own in names.values() for name in own)
    return {
        number: tuple(name if uses[name] == 1 else f"{name}@{id_text(number)}" for name in own)
        or (id_text(number),)
        for number, own in names.items()
    }


def optimizers_by_name(records: Sequence[Ranked]) -> dict[str, list[Ranked]]:
    """Where a rank has several optimizers, their files name them."""
    several = len({rank for rank, _ in records}) < len(records)
    named: defaultdict[str, list[Ranked]] = defaultdict(list)
    for ranked in records:
        stem = re.sub(r"\.mpk(\.gz)?$", "", os.path.basename(ranked.record.path))
        stem = RANK_IN_NAME.sub("", stem).strip("-_.")
        is_named = several or stem.startswith(f"{DEFAULT_OPTIMIZER}=")
        name = unquote(stem.removeprefix(f"{DEFAULT_OPTIMIZER}=")) if is_named else ""
        named[name or DEFAULT_OPTIMIZER].append(ranked)
    return named
