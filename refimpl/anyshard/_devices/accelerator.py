"""Bytes cross between an accelerator and the host through pinned memory, on two lanes in turn."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle
from typing import Protocol

from anyshard._devices.device import CopyIn, CopyOut, Memory, Receiver
from anyshard._dtypes import Array
from anyshard._layout.copies import Copy

# A run of this many bytes takes about as long to cross as a transfer takes to start.
LONG_RUN = 2**18
_MOST_SHORT_RUNS = 4


class Lane(Protocol):
    """One transfer at a time: `wait` must come between two."""

    def buffer(self, nbytes: int) -> Array:
        """The lane's own pinned memory."""

    def start_download(self, batch: Sequence[CopyOut], target: Array) -> None:
        """Copy the batch's bytes end to end into pinned memory."""

    def start_upload(self, moves: Sequence[CopyIn]) -> None:
        """Run copies whose source is the last buffer."""

    def wait(self) -> None: ...


class AcceleratorDevice(ABC):
    """A Device whose memory the host cannot reach. One lane transfers while the other is used."""

    name: str
    is_host = False

    @abstractmethod
    def lane(self) -> AbstractContextManager[Lane]:
        """A lane, whose work is complete when the context ends, even by an exception."""

    @abstractmethod
    def pinned(self, nbytes: int) -> Array:
        """New host memory that the device can reach."""

    @abstractmethod
    def address(self, memory: Memory) -> int: ...

    @abstractmethod
    def clear(self, memory: Memory) -> None: ...

    def gather(self, batches: Iterable[Sequence[CopyOut]]) -> Iterator[Sequence[memoryview]]:
        """Each batch is on its way while the caller works on the one before."""
        with self.lane() as first, self.lane() as second:
            ahead: tuple[Lane, Array] | None = None
            for lane, batch in zip(cycle((first, second)), batches):
                buffer = lane.buffer(sum([extract.nbytes for extract in batch]))
                lane.start_download(batch, buffer)
                ready, ahead = ahead, (lane, buffer)
                if ready:
                    yield _arrived(*ready)
            if ahead:
                yield _arrived(*ahead)

    def download(self, batches: Iterable[tuple[Sequence[CopyOut], Array]]) -> None:
        """Copy each batch straight into the pinned memory beside it."""
        with self.lane() as first, self.lane() as second:
            for lane, (batch, target) in zip(cycle((first, second)), batches):
                lane.wait()
                lane.start_download(batch, target)

    @contextmanager
    def receiver(self) -> Iterator[Receiver]:
        with self.lane() as first, self.lane() as second:
            yield _LaneReceiver(first, second)


def is_direct(copies: Sequence[Copy]) -> bool:
    """Whether each is best sent by itself, and not packed with the others on the device."""
    short = sum([copy.width < LONG_RUN for copy in copies])
    return short <= _MOST_SHORT_RUNS and not any(copy.shape for copy in copies)


def lay_end_to_end(batch: Sequence[CopyOut]) -> tuple[list[Memory], list[Copy]]:
    """The batch's copies, with targets that count from its start, and the source of each."""
    sources, copies, at = [], [], 0
    for memory, own, nbytes in batch:
        for copy in own:
            sources.append(memory)
            copies.append(copy.shifted(0, at))
        at += nbytes
    return sources, copies


class _LaneReceiver:
    """The caller fills one lane's buffer while the other's is on its way."""

    def __init__(self, first: Lane, second: Lane) -> None:
        self._lane, self._other = second, first

    def buffer(self, nbytes: int) -> memoryview:
        self._lane, self._other = self._other, self._lane
        self._lane.wait()
        return self._lane.buffer(nbytes).data

    def scatter(self, moves: Sequence[CopyIn]) -> None:
        self._lane.start_upload(moves)


def _arrived(lane: Lane, buffer: Array) -> list[memoryview]:
    lane.wait()
    return [buffer.data]
