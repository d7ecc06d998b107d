"""Run an exchange: in each round the ranks read a batch each, meet, and send its parts.

Whatever fails between two meetings, a rank makes all its transfers, so that no other is left
waiting for one. It tells of the failure at the next meeting.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from anyshard._devices.host import Scratch, run_copy
from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import Array
from anyshard._errors import Code, Error
from anyshard._job.exchange.destinations import Destination, by_source, deliver_arrivals
from anyshard._job.exchange.schedule import Round, learn_demands, plan_rounds
from anyshard._job.team import Team
from anyshard._layout.copies import packed_placement, plan_copies
from anyshard._layout.overlaps import common_regions
from anyshard._layout.region import Region
from anyshard._options import Meter
from anyshard._read.fetch import Fetch
from anyshard._read.fill import fill, read_end_to_end
from anyshard._sources.source import Read, Source, nbytes_of
from anyshard._state.deliver import all_padding
from anyshard._state.matching import Padding, Wanted


class Link(Protocol):
    """How a framework moves bytes between the ranks of a team."""

    def buffers(self, sent: int, received: int) -> tuple[Array, Array]:
        """An outbox and an inbox on the host, of at least these sizes, for the next swaps."""

    def swap(self, receiver: int, sent: int, sender: int, received: int) -> None:
        """Send the start of the outbox, and fill that of the inbox. Either size may be 0.

        All ranks call this equally often. It may raise LinkLost.
        """


class LinkLost(Exception):
    """A transfer failed, most likely since another rank has ended."""


@dataclass(frozen=True)
class Exchange:
    """With `replicas_only`, each rank reads for itself the tensors that have no replicas."""

    team: Team
    link: Link
    replicas_only: bool = False

    def fill(
        self, source: Source, wanted: Sequence[Wanted], padding: Sequence[Padding], fetch: Fetch
    ) -> None:
        """As `_read.fill.fill`, but all ranks call it."""
        shared, alone = self._divide(wanted)
        series = [_Rounds(self.team, self.link, *each) for each in by_source(source, shared)]
        coming = sum(each.view.region.size * each.info.dtype.itemsize for each in shared)
        progress = _JointProgress(fetch, coming)
        touched = {name for name, _ in all_padding(wanted, padding)}
        try:
            fill(source, alone, all_padding(shared, padding), progress.fetch)
            touched.update(each.name for each in alone)
            meter = progress.meter_for_the_rest()
            for rounds in series:
                rounds.run(replace(fetch, progress=None), meter, touched)
        except Error as error:
            error.touched = tuple(sorted(touched.union(error.touched)))
            raise

    def _divide(self, wanted: Sequence[Wanted]) -> tuple[list[Wanted], list[Wanted]]:
        """A sum of saved rows is no region of the Source, so its rank reads it."""

        def repeated(ballots: list[Any]) -> list[str]:
            counts = Counter(tuple(wish) for each in ballots for wish in each)
            return sorted({name for (name, _), count in counts.items() if count > 1})

        able = [each for each in wanted if each.view.region.size and not each.reduced]
        if self.replicas_only:
            wishes = [*{(each.info.name, hash(each.view.region)) for each in able}]
            names = set(self.team.meet("say what it holds", wishes, repeated))
            able = [each for each in able if each.info.name in names]
        chosen = set(map(id, able))
        return able, [each for each in wanted if id(each) not in chosen]


class _JointProgress:
    """One count for what a rank reads alone, and for the bytes that then come by the exchange."""

    def __init__(self, fetch: Fetch, coming: int) -> None:
        self._report, self._coming, self._alone = fetch.progress, coming, 0
        self.fetch = replace(fetch, progress=self._of_reading)

    def _of_reading(self, done: int, total: int) -> None:
        self._alone = total
        self._tell(done)

    def _tell(self, done: int) -> None:
        if self._report is not None:
            self._report(done, self._alone + self._coming)

    def meter_for_the_rest(self) -> Meter:
        return Meter(lambda done, _: self._tell(self._alone + done))


class _Parcel(NamedTuple):
    """Some elements of one read of a batch. A message is parcels end to end."""

    info: TensorInfo
    region: Region
    wanted: Region  # the receiver's region that they belong to
    read: Region
    start: int  # where the read lies in the batch, in bytes

    @property
    def nbytes(self) -> int:
        return self.region.size * self.info.dtype.itemsize


class _Rounds:
    """The exchange of one Source's tensors. Making one is a meeting."""

    def __init__(
        self, team: Team, link: Link, source: Source, destinations: Sequence[Destination]
    ) -> None:
        self._team, self._link, self._source = team, link, source
        self._own: dict[str, dict[Region, list[Destination]]] = {}
        for each in destinations:
            self._own.setdefault(each.tensor, {}).setdefault(each.placement.region, []).append(each)
        self._demands = learn_demands(team, source, self._own)
        self._rounds = plan_rounds(source, self._demands, team.size)
        self._failure: BaseException | None = None
        self._lost: str | None = None

    def run(self, fetch: Fetch, meter: Meter, touched: set[str]) -> None:
        scratch = Scratch()
        for batches in self._rounds:
            reads = batches.get(self._team.rank, ())
            batch = scratch.take(nbytes_of(reads))
            read_end_to_end(self._source, reads, batch, fetch)
            self._pass_round(batches, batch, meter, touched)
            if self._failure is not None:
                raise self._failure
        if self._rounds:
            self._meet()

    def _pass_round(self, batches: Round, batch: Array, meter: Meter, touched: set[str]) -> None:
        """In step n, a rank sends to the nth after it, so it holds one message each way."""
        rank, size = self._team.rank, self._team.size
        outgoing = [self._message(batches.get(rank, ()), other) for other in range(size)]
        incoming = [self._message(batches.get(other, ()), rank) for other in range(size)]
        sent, received = ([sum(p.nbytes for p in m) for m in ms] for ms in (outgoing, incoming))
        outbox, inbox = self._link.buffers(max(sent), max(received))
        self._meet()
        packed: list[_Parcel] = []
        for step in range(size):
            receiver, sender = (rank + step) % size, (rank - step) % size
            with self._putting_off_failure():
                if outgoing[receiver] and outgoing[receiver] != packed:  # Replicas get the same.
                    _pack(packed := outgoing[receiver], batch, outbox)
            with self._putting_off_failure():
                if step:
                    self._link.swap(receiver, sent[receiver], sender, received[sender])
            with self._putting_off_failure():
                if incoming[sender] and self._failure is None and self._lost is None:
                    data = inbox if step else outbox
                    meter.advance(self._unpack(incoming[sender], data, touched))

    def _message(self, reads: Sequence[Read], receiver: int) -> list[_Parcel]:
        parcels, start = [], 0
        for info, read in reads:
            for wanted in self._demands[info.name].regions_by_rank[receiver]:
                for region in common_regions(read, wanted):
                    parcels.append(_Parcel(info, region, wanted, read, start))
            start += read.size * info.dtype.itemsize
        return parcels

    def _unpack(self, message: Sequence[_Parcel], data: Array, touched: set[str]) -> int:
        """Returns the bytes delivered."""
        arrivals = []
        for parcel in message:
            elements, data = data[: parcel.nbytes].view(parcel.info.dtype), data[parcel.nbytes :]
            for destination in self._own[parcel.info.name][parcel.wanted]:
                arrivals.append((parcel.region, elements, destination))
                touched.add(destination.wanted.name)
        deliver_arrivals(arrivals)
        return sum(elements.nbytes for _, elements, _ in arrivals)

    @contextmanager
    def _putting_off_failure(self) -> Iterator[None]:
        try:
            yield
        except LinkLost as error:
            self._lost = self._lost or str(error)
        except BaseException as error:
            self._failure = self._failure or error

    def _meet(self) -> None:
        """A rank that has lost a link still comes, since the meeting then names who is absent."""

        def check(losses: list[str | None]) -> None:
            for rank, loss in enumerate(losses):
                if loss is not None:
                    raise Error(Code.MISSING_RANK, f"rank {rank} failed to {loss}")

        self._team.meet("read and send its share", self._lost, check)


def _pack(message: Sequence[_Parcel], batch: Array, outbox: Array) -> None:
    at = 0
    for parcel in message:
        itemsize = parcel.info.dtype.itemsize
        stored = packed_placement(parcel.read, itemsize)
        for copy in plan_copies(stored, packed_placement(parcel.region, itemsize), itemsize):
            run_copy(batch, outbox, copy.shifted(parcel.start, at))
        at += parcel.nbytes
