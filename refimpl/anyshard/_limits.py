"""The format's limits (LIM-1)."""

from anyshard._errors import Code, Error

INTEGER = 2**53 - 1
DIMENSIONS = 16
RANKS = 2**20
MESH_AXES = 16
STEPS = 16
SECTIONS = 2**10
KEYS_WITH_ONE_HASH = 64
NAME_BYTES = 4096
VALUE_DEPTH = 32
INTEGER_DIGITS = 4096
SMALL_DOCUMENT_BYTES = 2**20
DOCUMENT_BYTES = 2**28
INDEX_BYTES = 2**28
CHUNK_BYTES = 2**26
CHUNKS_PER_OBJECT = 2**20
REGION_CORNERS = 2**22
CHAIN_DEPTH = 256


def check(what: str, value: int, limit: int) -> None:
    if value > limit:
        shown = f"{value:,}" if value < 2**128 else "above 2^128"
        raise Error(Code.LIMIT_EXCEEDED, f"{what} is {shown}; the limit is {limit:,}")
