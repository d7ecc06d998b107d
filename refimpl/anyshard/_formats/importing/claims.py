"""Refuse a source that asks for far more work than its files' size can account for."""

from __future__ import annotations

from typing import NamedTuple

from anyshard import _limits
from anyshard._errors import Code, Error
from anyshard._layout.region import subrange, whole
from anyshard._sources.source import Source
from anyshard._storage.versions import current_versions

_HUGE_BYTES = 2**32


class Allowance(NamedTuple):
    what: str
    free: int
    per_kib: int  # of the files


RANKS = Allowance("ranks", 2**10, 1)
CHUNKS = Allowance("chunks", 2**13, 2**4)
# Above what gzip can reach. A broadcast view or a chunk of zeros stores next to nothing.
BYTES = Allowance("bytes of tensors", 2**30, 2**21)


def check_claim(allowance: Allowance, claimed: int, tensor: str | None = None) -> None:
    if claimed <= allowance.free:
        return
    stored = current_versions().nbytes
    if claimed > allowance.free + stored * allowance.per_kib // 1024:
        cause = f"it claims {claimed:,} {allowance.what}, and its files have only {stored:,} bytes"
        raise Error(Code.LIMIT_EXCEEDED, cause, tensor=tensor)


def check_claims(source: Source) -> None:
    catalog = source.catalog
    _limits.check("the world size", catalog.world_size, _limits.RANKS)
    check_claim(RANKS, catalog.world_size)
    for info in catalog.tensors.values():
        if info.nbytes > _HUGE_BYTES:  # Its end, before work is shared out by a false size.
            last = subrange(whole(info.shape), info.size - 1, info.size)
            source.read_regions([(info, last)], memoryview(bytearray(info.dtype.itemsize)))
    if largest := max(catalog.tensors.values(), key=lambda info: info.nbytes, default=None):
        check_claim(BYTES, sum(info.nbytes for info in catalog.tensors.values()), largest.name)
