"""Match a state as one with the same outline was matched to the same saved tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from anyshard._devices import intake
from anyshard._documents.catalog import Catalog, TensorTable
from anyshard._layout.view import View
from anyshard._memo import Memo
from anyshard._state.matching import Matching, Wanted
from anyshard._state.outline import StateOutline, Unbound
from anyshard._state.shards import State


class _Matched(NamedTuple):
    """A Matching that found no difference, without its arrays."""

    wanted: list[tuple[str, str, View, bool]]  # as a Wanted, with the saved tensor's name
    memories: list[Unbound]
    padded: list[str]
    padding: list[Unbound]
    missing: tuple[str, ...]
    used: frozenset[str]


_matches = Memo[_Matched]()


def match_state(
    state: State,
    saved: Catalog,
    pair: Callable[[Matching, State], None],
    pairing: object,
    *,
    rank: int | None,
    cast: object,
    reduce: bool,
) -> Matching:
    """`pair` adds each target with its source.

    Args:
        pairing: all that `pair` goes by, besides the state and the saved tensors. With None it is
            called every time.
    """
    outline, tensors, key = StateOutline(state, intake.writable), saved.tensors, None
    matching = Matching(rank, cast=cast, reduce=reduce, take=outline.take)
    is_plain = type(cast) is type(reduce) is bool and (rank is None or type(rank) is int)
    if is_plain and pairing is not None and outline.key and isinstance(tensors, TensorTable):
        key = tensors.identity, rank, cast, reduce, pairing, outline.key

    if known := _matches.recall(key):
        memories = list(map(outline.bind, known.memories))
        pairs = zip(known.wanted, memories, strict=True)
        wanted = [Wanted(name, tensors[n], view, m, r) for (name, n, view, r), m in pairs]
        if len({each.device.address(each) for each in memories}) == len(memories):
            matching.wanted += wanted
        else:  # Some may be twins.
            for each in wanted:
                matching.keep(each)
        matching.padding += zip(known.padded, map(outline.bind, known.padding), strict=True)
        matching.missing += known.missing
        matching.used |= known.used
        return matching

    pair(matching, outline.state)
    if key and not matching.problems and not matching.remarks:
        known = _Matched(
            [(each.name, each.info.name, each.view, each.reduced) for each in matching.wanted],
            outline.unbind(each.memory for each in matching.wanted),
            [name for name, _ in matching.padding],
            outline.unbind(memory for _, memory in matching.padding),
            tuple(matching.missing),
            frozenset(matching.used),
        )
        _matches.remember(key, known, len(known.wanted) + len(known.missing), outline.text_bytes)
    return matching
