"""Bring one rank's arrays to a later step. A checksum of each proves which step it holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from anyshard._devices.device import Memory
from anyshard._devices.host import Scratch
from anyshard._errors import Error
from anyshard._job.publishing.changes import (
    Action,
    Changes,
    OtherElements,
    Portion,
    links_above,
    reader_of,
    with_inner,
)
from anyshard._job.publishing.overlaps import overlapping
from anyshard._job.publishing.spool import SparseSpool
from anyshard._layout.view import View
from anyshard._read.fetch import Fetch
from anyshard._read.fill import fill
from anyshard._read.new_elements import keeping_new_elements
from anyshard._read.save_reader import SaveReader
from anyshard._read.streaming import stream_into
from anyshard._sources.source import Read, Source, cut_into_batches, nbytes_of
from anyshard._state.matching import Padding, Wanted
from anyshard._state.resolve import BARE, Resolved, place_of
from anyshard._threads import share_out
from anyshard._transforms.expressions import Stored
from anyshard._transforms.source import made_of_any
from anyshard._write.packing import Piece
from anyshard._write.prepare import ArrayFeed, piece_crcs


class _Fetched(NamedTuple):
    """An update that has been read and checked, and not yet applied."""

    since: str | None  # the digests of two manifests
    digest: str
    actions: dict[Portion, Action]
    spools: dict[Action, SparseSpool]


class _Pass(NamedTuple):
    action: Action
    source: Source | Changes
    wanted: list[Wanted]


class Updater:
    """It keeps no array, and trusts none: each is checked before anything is left out or XORed."""

    def __init__(self) -> None:
        self._digest: str | None = None  # of the step that the last update reached
        self._crcs: dict[Portion, int] = {}  # at that step
        self._source: Source | None = None
        self._ahead: list[_Fetched] = []

    def update(
        self,
        source: Source,
        wanted: Sequence[Wanted],
        padding: Sequence[Padding],
        fetch: Fetch,
        own: Container[str] | None,
    ) -> None:
        """After a failure, the arrays that were not reached still pass for the step before."""
        distinct, shared = _by_sharing(wanted)
        portions = [Portion.of(source, each) for each in distinct]
        known = [n for n, portion in enumerate(portions) if portion in self._crcs]
        crcs = dict(zip(known, _crcs([distinct[n] for n in known], fetch.threads), strict=True))
        steps = [
            self._digest if n in crcs and crcs[n] == self._crcs[portion] else None
            for n, portion in enumerate(portions)
        ]
        passes = list(self._passes(source, distinct, portions, steps))
        if shared:
            passes.append(
                _Pass(Action.RELOAD, Changes(source, None).source_for(Action.RELOAD), shared)
            )
        try:
            fill(source, [], padding, fetch)
            for action, origin, targets in passes:
                if isinstance(origin, Changes):
                    origin.xor_into([each.target for each in targets], fetch)
                elif action is Action.PATCH:
                    stream_into(origin, [each.target for each in targets], replace(fetch, xor=True))
                else:
                    with keeping_new_elements(source, targets, own):
                        fill(origin, targets, [], fetch)
        except Error as error:
            touched = fetch.touched | made_of_any(source, fetch.touched)
            error.touched = tuple(
                sorted({*error.touched, *(w.name for w in wanted if w.info.name in touched)})
            )
            raise
        changed = {id(each) for _, _, targets in passes for each in targets}
        again = [n for n, each in enumerate(distinct) if id(each) in changed]
        crcs.update(zip(again, _crcs([distinct[n] for n in again], fetch.threads), strict=True))
        held = {portion: crcs[n] for n, portion in enumerate(portions)}
        digest = reader_of(source).root.manifest_sha256
        # At one stroke: Ctrl-C between them would let the new arrays pass for the step before.
        self._crcs, self._digest, self._source = held, digest, source
        later = [n for n, each in enumerate(self._ahead) if each.since == self._digest]
        self._ahead = self._ahead[later[0] :] if later else []

    def prefetch(self, reader: SaveReader, fetch: Fetch) -> None:
        """Read what the arrays of the last update need to reach `reader`'s step."""
        since = self._ahead[-1].digest if self._ahead else self._digest
        if self._source is None or since == reader.root.manifest_sha256:
            return
        changes = Changes(source := with_inner(self._source, reader), since)
        actions = {p: changes.action_for(p) for p in self._crcs if _can_fetch(reader, p)}
        on_disk = bool(self._ahead)  # Or memory would grow with each step that waits.
        spools = {a: SparseSpool(on_disk=on_disk) for a in set(actions.values()) - {Action.KEEP}}
        for action, spool in spools.items():
            regions = {(p.name, p.view.region): None for p in actions if actions[p] is action}
            reads = [(source.catalog.tensors[name], region) for name, region in regions]
            _fill_spool(spool, changes.source_for(action), reads, fetch)
        if set(actions.values()) <= {Action.RELOAD}:
            self._ahead.clear()
        self._ahead.append(_Fetched(since, reader.root.manifest_sha256, actions, spools))

    def _passes(
        self, source: Source, wanted: list[Wanted], portions: list[Portion], steps: list[str | None]
    ) -> Iterator[_Pass]:
        """`steps` has the step that each array holds, and follows the passes as they are made."""
        for fetched in self._on_the_way(reader_of(source)):
            groups: defaultdict[Action, list[Wanted]] = defaultdict(list)
            for n, portion in enumerate(portions):
                action = fetched.actions.get(portion)
                if action is Action.RELOAD or (action and steps[n] and steps[n] == fetched.since):
                    groups[action].append(wanted[n])
                    steps[n] = fetched.digest
            for action, spool in fetched.spools.items():
                yield _Pass(action, OtherElements(source, spool.read_regions), groups[action])
        for since in dict.fromkeys(steps):
            changes, groups = Changes(source, since), defaultdict(list)
            for each, portion, step in zip(wanted, portions, steps, strict=True):
                if step == since:
                    groups[changes.action_for(portion)].append(each)
            if patched := groups[Action.PATCH]:
                yield _Pass(Action.PATCH, changes, patched)
            if reloaded := groups[Action.RELOAD]:
                yield _Pass(Action.RELOAD, changes.source_for(Action.RELOAD), reloaded)

    def _on_the_way(self, reader: SaveReader) -> list[_Fetched]:
        """What has been fetched for `reader`'s step, or for one that it is made of."""
        ends = {each.digest: number + 1 for number, each in enumerate(self._ahead)}
        reached = links_above(reader, {*ends, self._digest})[1] if ends else None
        return self._ahead[: ends.get(reached or "", 0)]


def _by_sharing(wanted: Iterable[Wanted]) -> tuple[list[Wanted], list[Wanted]]:
    """Those that have their memory to themselves, each of a tie once; and the rest."""
    filled = (each for each in wanted if all(each.memory.shape))
    once = [*{(place_of(w.memory), w.memory.dtype, w.view): w for w in filled}.values()]
    shared = overlapping([each.memory for each in once])
    return [w for n, w in enumerate(once) if n not in shared], [once[n] for n in sorted(shared)]


def _crcs(wanted: list[Wanted], threads: int) -> list[int]:
    """Of whole arrays, padding included."""
    feeds = {each.memory.device: ArrayFeed(each.memory.device) for each in wanted}

    def piece(each: Wanted, memory: Memory) -> Piece:
        view, info = View.whole(memory.shape), each.info
        info = info if info.dtype == memory.dtype else replace(info, dtype=memory.dtype)
        origin = Resolved(each.name, BARE, memory.shape, view, memory)
        return Piece(info, view.region, feeds[memory.device], origin)

    return piece_crcs([piece(each, each.memory) for each in wanted], threads)


def _can_fetch(reader: SaveReader, portion: Portion) -> bool:
    """Whether the step has the stored tensors that the portion was made of."""
    parts = [each for each in portion.made_of.nodes() if isinstance(each, Stored)]
    found = [(reader.catalog.tensors.get(each.name), each.shape) for each in parts]
    is_alike = (i and (i.shape, i.dtype) == (shape, portion.saved_dtype) for i, shape in found)
    return all(is_alike) and not portion.reduced


def _fill_spool(spool: SparseSpool, source: Source, reads: list[Read], fetch: Fetch) -> None:
    def worker(taken: Iterator[list[Read]]) -> None:
        scratch = Scratch()
        for batch in taken:
            source.read_regions(batch, buffer := scratch.take(nbytes_of(batch)).data)
            spool.add(batch, [buffer])

    batches = cut_into_batches(reads, fetch.window_bytes)
    share_out([[(reads[n][0], part) for n, part in b] for b in batches], worker, fetch.threads)
