"""Fill targets from any Source, a batch of regions at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from anyshard._devices.device import CopyIn, Device, Receiver
from anyshard._layout.copies import packed_placement, plan_copies
from anyshard._layout.region import Region
from anyshard._options import Meter
from anyshard._read.fetch import Fetch
from anyshard._sources.source import Read, Source, cut_into_batches, nbytes_of
from anyshard._state.matching import Target
from anyshard._threads import share_out

_LEAST_DIRECT_BYTES = 2**17  # Below it, a call costs more than a copy out of a buffer.

_Batch = list[tuple[Target, Region]]


def stream_into(source: Source, targets: Sequence[Target], fetch: Fetch) -> None:
    def reads_of(batch: _Batch) -> list[Read]:
        return [(source.catalog.tensors[target.name], region) for target, region in batch]

    def run_on(device: Device, own: _Batch) -> None:
        def worker(taken: Iterator[list[tuple[int, Region]]]) -> None:
            with device.receiver() as receiver:
                for parts in taken:
                    batch = [(own[number][0], part) for number, part in parts]
                    fetch.touched.update([target.name for target, _ in batch])
                    _read_batch(source, reads := reads_of(batch), batch, receiver, fetch)
                    meter.advance(nbytes_of(reads))

        share_out(cut_into_batches(reads_of(own), fetch.window_bytes), worker, fetch.threads)

    by_device: defaultdict[Device, _Batch] = defaultdict(list)
    for target in targets:
        by_device[target.memory.device].append((target, target.placement.region))
    meter = Meter(fetch.progress, sum(nbytes_of(reads_of(own)) for own in by_device.values()))
    for device, own in by_device.items():
        run_on(device, own)


def _read_batch(
    source: Source, reads: list[Read], batch: _Batch, receiver: Receiver, fetch: Fetch
) -> None:
    buffered, moves, at = [], [], 0
    for read, ((name, placement, memory), region) in zip(reads, batch, strict=True):
        itemsize = read[0].dtype.itemsize
        copies = plan_copies(packed_placement(region, itemsize), placement, itemsize)
        nbytes, start = region.size * itemsize, copies[0].target
        is_worth_a_call = nbytes >= _LEAST_DIRECT_BYTES or len(reads) == 1
        if (
            copies[0].width == nbytes
            and memory.device.is_host
            and is_worth_a_call
            and not fetch.xor
        ):
            source.read_regions([read], memory.span.data[start : start + nbytes])
        else:
            buffered.append(read)
            moves += [CopyIn(copy.shifted(at, 0), memory, name) for copy in copies]
            at += nbytes
    if buffered:
        source.read_regions(buffered, buffer := receiver.buffer(at))
        fetch.put(receiver, buffer, moves)
