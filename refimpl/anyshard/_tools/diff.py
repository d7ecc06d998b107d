"""Compare the logical content of two sources, bit for bit, whatever their layouts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshard._devices.host import Scratch
from anyshard._documents.catalog import Optimizer, TensorInfo
from anyshard._documents.tags import without_hints, without_notes
from anyshard._documents.values import same
from anyshard._dtypes import Array
from anyshard._layout.region import index_at
from anyshard._options import BATCH_BYTES, Meter, Progress
from anyshard._sources.source import Read, Source, in_batches, nbytes_of
from anyshard._threads import share_out

_DESCRIBING_FIELDS = ("role", "parameter", "optimizer", "slot", "reduction", "trainable")


class Difference(NamedTuple):
    """A "tensor", "value", "optimizer" or "rank value", and the first element that differs."""

    kind: str
    name: str
    detail: str
    element: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}: {self.detail}"


class _Unequal(NamedTuple):
    first: tuple[int, ...]
    values: str
    elements: int


def compare(
    first: Source, second: Source, *, tensors_only: bool, threads: int, progress: Progress | None
) -> list[Difference]:
    ours, theirs = _by_every_name(first), _by_every_name(second)
    differences = list(_only_in_one("tensor", ours, theirs))
    pairs: dict[tuple[str, str], tuple[TensorInfo, TensorInfo]] = {}
    for name in [name for name in ours if name in theirs]:
        pairs.setdefault((ours[name].name, theirs[name].name), (ours[name], theirs[name]))
    comparable = []
    for one, other in pairs.values():
        facts = [_facts(info, tensors_only) for info in (one, other)]
        differences += [Difference("tensor", one.name, detail) for detail in _unlike(*facts)]
        if (one.shape, one.dtype) == (other.shape, other.dtype):
            comparable.append((one, other))
    differences += _compare_elements(first, second, comparable, threads, progress)
    return differences if tensors_only else differences + list(_compare_state(first, second))


def _by_every_name(source: Source) -> dict[str, TensorInfo]:
    tensors = source.catalog.tensors.values()
    return {name: info for info in tensors for name in (info.name, *info.aliases)}


def _facts(info: TensorInfo, tensors_only: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"shape": info.shape, "dtype": str(info.dtype)}
    if not tensors_only:
        facts |= {field: getattr(info, field) for field in _DESCRIBING_FIELDS}
        facts |= {
            "tied names": sorted((info.name, *info.aliases)),
            "attributes": without_hints(info.attributes),
        }
    return facts


def _only_in_one(
    kind: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]
) -> Iterator[Difference]:
    yield from (Difference(kind, name, "only in the first") for name in ours if name not in theirs)
    yield from (Difference(kind, name, "only in the second") for name in theirs if name not in ours)


def _unlike(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    for key in {**ours, **theirs}:
        if key not in ours or key not in theirs:
            yield f"{key} is only in the {'first' if key in ours else 'second'}"
        elif not same(ours[key], theirs[key]):
            yield f"{key} is {ours[key]!r:.80} in the first and {theirs[key]!r:.80} in the second"


def _compare_state(first: Source, second: Source) -> Iterator[Difference]:
    ours, theirs = first.catalog, second.catalog
    shared = without_notes(ours.values), without_notes(theirs.values)
    yield from _compare_values("value", "it", *shared)
    yield from _only_in_one("optimizer", ours.optimizers, theirs.optimizers)
    for name in [name for name in ours.optimizers if name in theirs.optimizers]:
        facts = [_optimizer_facts(each.optimizers[name]) for each in (ours, theirs)]
        yield from (Difference("optimizer", name, detail) for detail in _unlike(*facts))
    counts = [{"the number of ranks": each.value_ranks} for each in (ours, theirs)]
    yield from (Difference("rank value", "*", detail) for detail in _unlike(*counts))
    for rank in range(min(ours.value_ranks, theirs.value_ranks)):
        values = first.rank_values(rank), second.rank_values(rank)
        yield from _compare_values("rank value", f"that of rank {rank}", *values)


def _compare_values(
    kind: str, subject: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]
) -> Iterator[Difference]:
    for name in {**ours, **theirs}:
        sides = [{subject: each[name]} if name in each else {} for each in (ours, theirs)]
        yield from (Difference(kind, name, detail) for detail in _unlike(*sides))


def _optimizer_facts(optimizer: Optimizer) -> dict[str, Any]:
    facts: dict[str, Any] = {"the algorithm": optimizer.algorithm}
    facts |= {
        f"attribute {name!r}": value for name, value in without_hints(optimizer.attributes).items()
    }
    facts |= {f"the state of {name!r}": values for name, values in optimizer.state.items()}
    for name, group in optimizer.groups.items():
        facts[f"the membership of group {name!r}"] = sorted(group.parameters)
        facts |= {
            f"{key!r} of group {name!r}": value for key, value in group.hyperparameters.items()
        }
    return facts


def _compare_elements(
    first: Source,
    second: Source,
    pairs: Sequence[tuple[TensorInfo, TensorInfo]],
    threads: int,
    progress: Progress | None,
) -> list[Difference]:
    meter = Meter(progress, sum(one.nbytes for one, _ in pairs))
    ours, theirs = (in_batches([pair[side] for pair in pairs], BATCH_BYTES) for side in (0, 1))
    found: dict[tuple[str, str], list[_Unequal]] = {(a.name, b.name): [] for a, b in pairs}

    def worker(taken: Iterator[tuple[list[Read], list[Read]]]) -> None:
        scratches = Scratch(), Scratch()
        for our_reads, their_reads in taken:
            left, right = (scratch.take(nbytes_of(our_reads)) for scratch in scratches)
            first.read_regions(our_reads, left.data)
            second.read_regions(their_reads, right.data)
            at = 0
            for read, (other, _) in zip(our_reads, their_reads, strict=True):
                span = slice(at, at := at + nbytes_of([read]))
                if unequal := _first_unequal(read, left[span], right[span]):
                    found[read[0].name, other.name].append(unequal)
            meter.advance(at)

    share_out(list(zip(ours, theirs, strict=True)), worker, threads)
    differences = []
    for (one, _), unequal in zip(pairs, found.values(), strict=True):
        if unequal:
            index, values, _ = min(unequal)
            count = sum(each.elements for each in unequal)
            detail = f"{count:,} of {one.size:,} elements differ, first at {list(index)}: {values}"
            differences.append(Difference("tensor", one.name, detail, index))
    return differences


def _first_unequal(read: Read, left: Array, right: Array) -> _Unequal | None:
    info, region = read
    unequal_bytes = left != right
    if not unequal_bytes.any():
        return None
    unequal = unequal_bytes.reshape(-1, info.dtype.itemsize).any(axis=1)
    position = int(unequal.argmax())
    elements = (side.reshape(-1, info.dtype.itemsize)[position] for side in (left, right))
    # The bits tell 0.0 from -0.0, and one NaN from another.
    shown = (f"{each.view(info.dtype)[0]!s} (0x{each[::-1].tobytes().hex()})" for each in elements)
    return _Unequal(index_at(region, position), " and ".join(shown), int(np.count_nonzero(unequal)))
