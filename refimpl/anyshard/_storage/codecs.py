"""What happens to one chunk: its checksum and its compression."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from fastcrc import crc32

from anyshard import _dtypes
from anyshard._documents.arrays import compressor_codec
from anyshard._errors import Code, Error

CRC_BYTES = 4
_BLOSC_HEADER_BYTES = 16
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def crc32c(buffers: Iterable[memoryview], crc: int = 0) -> int:
    """The CRC-32C of `buffers` end to end, continuing from that of the bytes before them."""
    for buffer in buffers:
        crc = crc32.iscsi(buffer, crc)
    return crc


def joined_crc(crcs: Iterable[int], chunk_bytes: int) -> int:
    """The CRC-32C of equal chunks end to end, from the CRC of each."""
    first, second, third, fourth = _shift_tables(chunk_bytes)
    total = 0
    for crc in crcs:
        low = first[total & 255] ^ second[total >> 8 & 255]
        total = low ^ third[total >> 16 & 255] ^ fourth[total >> 24] ^ crc
    return total


@lru_cache(maxsize=256)
def _shift_tables(nbytes: int) -> list[list[int]]:
    """What each byte of a CRC adds to the CRC that follows `nbytes` later. CRCs are linear."""
    zeros = bytes(nbytes)
    base = crc32.iscsi(zeros, 0)
    tables = [[0], [0], [0], [0]]
    for bit in range(32):
        shifted = crc32.iscsi(zeros, 1 << bit) ^ base
        tables[bit // 8] += [entry ^ shifted for entry in tables[bit // 8]]
    return tables


def crc_bytes(crc: int) -> memoryview:
    return memoryview(crc.to_bytes(CRC_BYTES, "little"))


def most_encoded_bytes(chunk_bytes: int) -> int:
    """The largest that a compressed chunk may be, with its CRC (ARR-2)."""
    return 2 * chunk_bytes + 1024


class Compressor:
    def __init__(self, name: str, dtype: _dtypes.DType) -> None:
        import numcodecs  # Slow to import, and most checkpoints are not compressed.

        settings = compressor_codec(name, dtype)["configuration"]
        self._name = name
        self._codec: Any = (
            numcodecs.Zstd(**settings)
            if name == "zstd"
            else numcodecs.Blosc(**settings | {"shuffle": numcodecs.Blosc.SHUFFLE})
        )

    def compress(self, buffers: list[memoryview]) -> memoryview:
        return memoryview(
            self._codec.encode(buffers[0] if len(buffers) == 1 else b"".join(buffers))
        )

    def decompress(self, encoded: memoryview, chunk: memoryview) -> None:
        """Decode into `chunk`, which bounds the output whatever the input claims."""
        if (
            self._name == "blosc"
            and (  # Blosc trusts the sizes in its header.
                len(encoded) < _BLOSC_HEADER_BYTES
                or int.from_bytes(encoded[4:8], "little") != len(chunk)
                or int.from_bytes(encoded[12:16], "little") != len(encoded)
            )
        ):
            raise Error(Code.CORRUPT, "a chunk's blosc header gives the wrong sizes")
        # numcodecs would leave the rest of `chunk` as it was.
        if self._name == "zstd" and _declared_size(encoded) != len(chunk):
            with suppress(RuntimeError, ValueError):
                self._codec.decode(encoded, out=chunk[:-1])
                raise Error(Code.CORRUPT, "a chunk decompresses to too few bytes")
        try:
            self._codec.decode(encoded, out=chunk)
        except (RuntimeError, ValueError) as error:
            raise Error(Code.CORRUPT, f"a chunk does not decompress: {error}") from None


def _declared_size(frame: memoryview) -> int | None:
    """That of a zstd frame's content, if its header gives it in 4 bytes (RFC 8878, 3.1.1.1)."""
    if len(frame) < 10 or frame[:4] != _ZSTD_MAGIC or frame[4] & 0b11000011 != 0b10000000:
        return None
    start = 5 if frame[4] & 0b100000 else 6  # A single segment has no byte for its window.
    return int.from_bytes(frame[start : start + 4], "little")
