"""A transform's results, of which each rank stores the elements that it holds already."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any

import numpy as np

from anyshard._documents.catalog import Catalog, Explicit, TensorInfo
from anyshard._documents.contents import encode_catalog, parse_catalog
from anyshard._documents.envelope import sha256
from anyshard._documents.merge import merge
from anyshard._documents.tags import HUGGINGFACE_FILES
from anyshard._errors import Code, Error, blame
from anyshard._job.team import Team
from anyshard._layout.layout import Layout
from anyshard._layout.region import Intervals, Region
from anyshard._options import WriteSettings
from anyshard._sources.problems import refused
from anyshard._sources.source import Read, nbytes_of
from anyshard._transforms.expressions import Stored, stored
from anyshard._transforms.pushing import push
from anyshard._transforms.sizes import CONFIG, carried_config
from anyshard._transforms.source import TransformedSource, digest_of_changes
from anyshard._transforms.transform import Transform
from anyshard._write.commit_checks import check_replicas
from anyshard._write.packing import Piece
from anyshard._write.prepare import RankPieces, pieces_by_rank, replica_crcs
from anyshard._write.source_feed import SourceFeed


class Rearranger:
    """Keeps its plan for as long as every rank's outline stays the same."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        self._plans: dict[str, _Rearrangement] = {}  # the last, by the digest of all outlines

    def rearranged(self, team: Team, held: RankPieces, replicas: Sequence[Piece]) -> RankPieces:
        """`replicas` are the pieces to compare with other ranks', as they were before any cast."""
        if (held.rank, held.catalog.world_size) != (team.rank, team.size):
            cause = f"rank {held.rank} of {held.catalog.world_size} is process {team.rank}"
            raise refused(f"a transform needs one process for each rank: {cause} of {team.size}")
        outline = _outline(held, self._transform)
        regions = [(p.tensor.name, p.region.intervals, p.region.flat) for p in held.stored]
        own = sha256(ascii([outline, regions]).encode())
        key, is_planned = team.meet("describe its tensors", [own, [*self._plans]], _joint_key)
        if not is_planned:  # Then all plan anew, so that all hold the same meetings.
            outlines = team.meet("plan the transform", outline, _distinct)
            self._plans = {key: _Rearrangement(self._transform, outlines, held)}
        plan = self._plans[key]
        plan.compare(team, replicas)
        return plan.applied_to(held)


def _outline(held: RankPieces, transform: Transform) -> str:
    """All that a transform can look at. Other values, such as the step, must not outdate a plan."""
    values = held.catalog.values
    required = {name.split(".")[0] for step in transform.steps for name, _ in step.requirements}
    seen = {name: value for name, value in values.items() if name in required}
    if not transform.config and (config := carried_config(values)):
        seen.setdefault(HUGGINGFACE_FILES, {CONFIG: json.dumps(config)})
    scalars = {  # Parameters can be joined only if such state of theirs is equal.
        piece.tensor.name: b"".join(map(bytes, buffers)).hex()
        for piece in held.stored
        if piece.tensor.parameter is not None and not piece.tensor.shape
        for buffers in piece.feed.stream([[piece]])
    }
    return json.dumps([encode_catalog(replace(held.catalog, values=seen)), scalars])


def _joint_key(payloads: list[Any]) -> tuple[str, bool]:
    key = sha256("".join([own for own, _ in payloads]).encode())
    return key, all(key in planned for _, planned in payloads)


def _distinct(outlines: list[str]) -> dict[str, list[int]]:
    ranks: defaultdict[str, list[int]] = defaultdict(list)
    for rank, outline in enumerate(outlines):
        ranks[outline].append(rank)
    return ranks


def _transformed(transform: Transform, outlines: Mapping[str, list[int]]) -> TransformedSource:
    """The whole job's tensors, as a pipeline stage knows only its own. It has no elements."""
    bodies, scalars = zip(*map(json.loads, outlines), strict=True)
    catalog = merge(list(zip(map(parse_catalog, bodies), outlines.values(), strict=True)))
    arrays = {
        name: np.frombuffer(bytes.fromhex(digits), catalog.tensors[name].dtype).reshape(())
        for each in scalars
        for name, digits in each.items()
    }
    (small,) = pieces_by_rank({0: arrays}, 1, None, None, None)
    source = _PieceSource(catalog, _hands(small.stored)[0], {})
    if isinstance(result := transform.apply(source), TransformedSource):
        return result
    same = {name: stored(name, info.shape) for name, info in catalog.tensors.items()}
    return TransformedSource(source, catalog, same)


class _Rearrangement:
    """One rank's share of the results. It keeps none of the rank's arrays alive."""

    def __init__(
        self, transform: Transform, outlines: Mapping[str, list[int]], held: RankPieces
    ) -> None:
        self._results = results = _transformed(transform, outlines)
        self._digest = digest_of_changes(results)
        self._declared: dict[str, TensorInfo] = {}
        self._renamed: dict[str, list[TensorInfo]] = {}  # by the old name
        self._moved: list[Read] = []
        self._suppliers: dict[tuple[str, tuple[Intervals, ...]], int] = {}  # the hand of each
        self._origins: dict[str, None] = {}  # of all ranks' moved tensors
        hands = [{name: p.region for name, p in hand.items()} for hand in _hands(held.stored)]
        for name, info in results.catalog.tensors.items():
            expression = results.expressions[name]
            if not (isinstance(expression, Stored) and isinstance(info.layout, Layout)):
                info = replace(info, layout=Explicit(), replica=0)
            if isinstance(expression, Stored):
                self._renamed.setdefault(expression.name, []).append(info)
                is_declared = expression.name in held.catalog.tensors
            else:
                self._origins |= dict.fromkeys(expression.stored_names())
                own = {
                    region: number
                    for number, hand in enumerate(hands)
                    for region in push(expression, hand, with_blanks=held.rank == number == 0)
                }
                self._moved += [(info, region) for region in own]
                self._suppliers |= {(name, region.intervals): own[region] for region in own}
                is_declared = bool(own) or held.rank == 0  # A reader asks all that declare it.
            if is_declared:
                self._declared[name] = info

    def compare(self, team: Team, replicas: Sequence[Piece]) -> None:
        """Explicit regions have no replicas, so the commit cannot compare those of the origins."""
        pieces = [piece for piece in replicas if piece.tensor.name in self._origins]
        crcs = replica_crcs(pieces, WriteSettings.of({}).threads)
        own = {name: crc for (name, _), crc in crcs.items()}
        team.meet("compare its replicas", [self._digest, own], self._check)

    def _check(self, payloads: list[Any]) -> None:
        digests, crcs = zip(*payloads, strict=True)
        for rank, digest in enumerate(digests):
            if digest != digests[0]:
                cause = f"ranks 0 and {rank} differ in their transforms, or in the configs for them"
                raise Error(Code.DISAGREEMENT, cause)
        for name in dict.fromkeys(chain.from_iterable(crcs)):
            info = self._results.inner.catalog.tensors[name]
            if isinstance(info.layout, Layout):
                with blame(tensor=name):
                    check_replicas(info, info.layout, crcs)

    def applied_to(self, held: RankPieces) -> RankPieces:
        def renamed(pieces: list[Piece]) -> list[Piece]:
            heirs = self._renamed.get
            return [p._replace(tensor=new) for p in pieces for new in heirs(p.tensor.name, ())]

        results = self._results
        sources = [
            replace(results, inner=_PieceSource(results.inner.catalog, hand, held.rank_values))
            for hand in _hands(held.stored)
        ]

        def read_regions(reads: Sequence[Read], buffer: memoryview) -> None:
            for hand, group in groupby(reads, lambda r: self._suppliers[r[0].name, r[1].intervals]):
                nbytes = nbytes_of(run := list(group))
                sources[hand].read_regions(run, buffer[:nbytes])
                buffer = buffer[nbytes:]

        feed = SourceFeed(read_regions)
        return RankPieces(
            held.rank,
            replace(results.catalog, tensors=self._declared, values=held.catalog.values),
            renamed(held.stored) + [Piece(info, region, feed) for info, region in self._moved],
            renamed(held.compared),
            {rank: sources[0].rank_values(rank) for rank in held.rank_values},
        )


def _hands(pieces: Iterable[Piece]) -> list[dict[str, Piece]]:
    """The pieces dealt out so that no hand has two of one tensor. Most ranks have just one hand."""
    hands: defaultdict[int, dict[str, Piece]] = defaultdict(dict, {0: {}})
    dealt: defaultdict[str, int] = defaultdict(int)
    for piece in pieces:
        hands[dealt[piece.tensor.name]][piece.tensor.name] = piece
        dealt[piece.tensor.name] += 1
    return list(hands.values())


@dataclass(frozen=True)
class _PieceSource:
    """A Source of only the regions that lie within `pieces`. A live array feeds any of those."""

    catalog: Catalog
    pieces: Mapping[str, Piece]
    values: Mapping[int, Mapping[str, Any]]

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        wanted = [self.pieces[info.name]._replace(region=region) for info, region in reads]
        for feed, batch in groupby(wanted, lambda piece: piece.feed):
            for each in chain.from_iterable(feed.stream([list(batch)])):
                np.copyto(np.asarray(buffer[: len(each)]), np.asarray(each))  # Frees the GIL.
                buffer = buffer[len(each) :]

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        return ()

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return self.values[rank]
