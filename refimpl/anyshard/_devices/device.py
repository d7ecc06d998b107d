"""The small interface behind which a device moves bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from anyshard._dtypes import DType
from anyshard._layout.copies import Copy, Placement, packed_placement, plan_copies
from anyshard._layout.integers import Shape, c_strides
from anyshard._layout.region import subrange, whole


class Access(Enum):
    READ = auto()  # once, so a converted copy will do
    VIEW = auto()  # again and again, so it must be the array itself
    WRITE = auto()


class Memory(NamedTuple):
    """An array as bytes: element `i` is at `span[offset + i . strides]`."""

    device: Device
    span: Any  # on the host, a uint8 array from the lowest byte to the highest
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType

    def sliced(self, start: int, stop: int, dim: int = 0) -> Memory:
        shape = (*self.shape[:dim], stop - start, *self.shape[dim + 1 :])
        return self._replace(offset=self.offset + start * self.strides[dim], shape=shape)


class CopyOut(NamedTuple):
    """Copies out of an array, whose targets fill bytes 0 to `nbytes`."""

    memory: Memory
    copies: Sequence[Copy]
    nbytes: int


def copies_out_of(memory: Memory, most_bytes: int) -> Iterator[CopyOut]:
    """The array's elements in C order, in parts of up to `most_bytes`."""
    size, itemsize = math.prod(memory.shape), memory.dtype.itemsize
    is_contiguous = memory.strides == c_strides(memory.shape, itemsize)
    for start in range(0, size, most_bytes // itemsize):
        count = min(most_bytes // itemsize, size - start)
        if is_contiguous:
            copies: Sequence[Copy] = [Copy(memory.offset + start * itemsize, 0, count * itemsize)]
        else:
            source = Placement(whole(memory.shape), memory.offset, memory.strides)
            part = subrange(source.region, start, start + count)
            copies = plan_copies(source, packed_placement(part, itemsize), itemsize)
        yield CopyOut(memory, copies, count * itemsize)


class CopyIn(NamedTuple):
    """A copy into an array."""

    copy: Copy
    memory: Memory
    tensor: str


CopyBetween = tuple[Memory, Memory, Copy]  # a source, a target, and a copy between them


class Receiver(Protocol):
    """One thread's way from host bytes into arrays. All has arrived once its context ends."""

    def buffer(self, nbytes: int) -> memoryview:
        """Host memory to fill next."""

    def scatter(self, moves: Sequence[CopyIn]) -> None:
        """Run copies whose source is the last buffer, which the caller will not touch again."""


class Device(Protocol):
    name: str
    is_host: bool  # whether a file can be read straight into `Memory.span`

    def address(self, memory: Memory) -> int:
        """Where the array's first element is."""

    def clear(self, memory: Memory) -> None:
        """Set every bit of the array to zero."""

    def gather(self, batches: Iterable[Sequence[CopyOut]]) -> Iterator[Sequence[memoryview]]:
        """Each batch's bytes end to end on the host, valid until the next batch is asked for."""

    def receiver(self) -> AbstractContextManager[Receiver]: ...


class Copier(Device, Protocol):
    """A device that also makes arrays, and copies between them: NumPy's, or CuPy's."""

    def empty(self, shape: Shape, dtype: DType) -> tuple[Any, Memory]:
        """A new array in C order, and its memory."""

    def copy(self, transfers: Iterable[CopyBetween]) -> None:
        """Run copies between arrays of this device."""

    def prepare(
        self, cleared: Sequence[Memory], transfers: Sequence[CopyBetween]
    ) -> Callable[[], None]:
        """A function that clears and then copies, as often as it is called."""
