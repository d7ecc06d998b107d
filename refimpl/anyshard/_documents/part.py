"""A part: what one rank stored (spec/storage.md, "The part")."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anyshard import _dtypes, _limits
from anyshard._documents import envelope, keys
from anyshard._documents.envelope import (
    Object,
    count,
    digest,
    expect_pattern,
    invalid,
    list_of,
    member,
    optional,
)
from anyshard._documents.values import decode_named, encode_named, parse_dtype

CRC_LIMIT = 2**32 - 1


@dataclass(frozen=True)
class IndexEntry:
    name: str
    metadata_sha256: str
    length: int
    sha256: str


@dataclass(frozen=True)
class ArrayEntry:
    name: str
    metadata_sha256: str
    dtype: _dtypes.DType
    chunks: int
    objects: tuple[int, ...]  # each stored object's size in bytes


@dataclass(frozen=True)
class Part:
    save_id: str
    rank: int
    declaration: str  # its SHA-256
    pieces: list[str]  # the tensor that each row of the index belongs to
    index: IndexEntry | None  # None when there are no pieces
    arrays: tuple[ArrayEntry, ...]
    replica_crcs: Mapping[str, int]
    rank_values: Mapping[int, Mapping[str, Any]]

    def encode(self) -> bytes:
        body = {
            "save": self.save_id,
            "rank": self.rank,
            "declaration": self.declaration,
            "pieces": self.pieces,
            **({"index": vars(self.index)} if self.index else {}),
            "arrays": [vars(each) | {"dtype": _dtypes.name_of(each.dtype)} for each in self.arrays],
            "replica_crcs": self.replica_crcs,
            "rank_values": [
                {"rank": rank, "values": encode_named(values)}
                for rank, values in self.rank_values.items()
            ],
        }
        return envelope.wrap("part", body)

    @classmethod
    def parse(cls, data: bytes, save_id: str, rank: int) -> Part:
        body = envelope.unwrap(data, "part")
        if (member(body, "save", str), member(body, "rank", int)) != (save_id, rank):  # DOC-3
            raise invalid(f"it is the part of rank {body['rank']} in save {body['save']!r}")
        part = cls(
            save_id,
            rank,
            digest(body.get("declaration"), "'declaration'"),
            list_of(body, "pieces", str, required=True),
            _parse_index(optional(body, "index", dict)),
            tuple(map(_parse_array, list_of(body, "arrays", dict, required=True))),
            _parse_crcs(optional(body, "replica_crcs", dict) or {}),
            _parse_rank_values(list_of(body, "rank_values", dict)),
        )
        if "" in part.pieces:  # MOD-1
            raise invalid("a piece has an empty name")
        if (part.pieces or part.arrays) and part.index is None:  # DOC-3
            raise invalid("it has pieces or arrays, but no index")
        names = [each.name for each in (*part.arrays, part.index) if each]
        if len(set(names)) < len(names):  # DOC-3
            raise invalid("two of its arrays have one name")
        return part

    def check_rank_values(self, world_size: int, value_ranks: int) -> None:
        for rank in self.rank_values:
            if rank >= value_ranks or rank % world_size != self.rank:  # DOC-3
                raise invalid(f"the values of rank {rank} do not belong in this part")


def _parse_node(body: Object) -> tuple[str, str]:
    name = expect_pattern(body.get("name"), keys.NODE_NAME, "an array's name")
    if name == keys.METADATA:  # DOC-2
        raise invalid(f"an array cannot be named {name}")
    return name, digest(body.get("metadata_sha256"), "'metadata_sha256'")


def _parse_index(body: Object | None) -> IndexEntry | None:
    if body is None:
        return None
    length = count(body.get("length"), "the index's length", 1, _limits.INDEX_BYTES // 8)
    return IndexEntry(*_parse_node(body), length, digest(body.get("sha256"), "the index's digest"))


def _parse_array(body: Object) -> ArrayEntry:
    return ArrayEntry(
        *_parse_node(body),
        parse_dtype(body),
        count(body.get("chunks"), "'chunks'", 1),
        tuple(count(size, "an object's size", 1) for size in member(body, "objects", list)),
    )


def _parse_crcs(crcs: Object) -> Object:
    values = crcs.values()
    if crcs and not (
        set(map(type, values)) == {int} and 0 <= min(values) <= max(values) <= CRC_LIMIT
    ):
        raise invalid("each of 'replica_crcs' must be an integer below 2^32")
    return crcs


def _parse_rank_values(entries: list[Object]) -> dict[int, dict[str, Any]]:
    parsed = {count(each.get("rank"), "'rank'"): decode_named(each, "values") for each in entries}
    if len(parsed) < len(entries):  # DOC-3
        raise invalid("'rank_values' lists a rank twice")
    return parsed
