"""Faults that lie past the first place where a validator looks, or where no piece leads."""

import struct
from collections.abc import Iterator

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Files, Storage, with_crc
from anyshard_conformance.generate import training
from anyshard_conformance.generate.kit import (
    SMALL,
    W,
    content,
    explicit,
    flipped,
    rows,
    series,
    setting,
    stored,
    stored_delta,
    tensor,
)
from anyshard_conformance.oracle import Json

_PART = "checkpoint/s1/rank-00000"


def cases() -> Iterator[Case]:
    validate = steps.request("validate")
    for name, cited, codes, description, variants in (
        ("objects", "ARR-2", "corrupt", "A chunk or a later shard index is malformed.", _objects()),
        ("tails", "ARR-3", "corrupt", "A last chunk does not end in zeros.", _tails()),
        ("unused-data", "CORE-4", "corrupt", "A chunk that no piece uses is damaged.", _unused()),
        ("metadata", "ARR-1 ARR-4", "invalid_document corrupt", "A detail is wrong.", _metadata()),
        ("last-declaration", "DOC-3", "missing_object", "Rank 1 has its own, absent.", _declared()),
    ):
        refusal = steps.rejected(validate, *codes.split())
        yield series(f"full/invalid/{name}", f"READ-1 {cited}", description, variants, refusal)

    files, key = stored_delta(training.delta(1), training.BASE), "base/s1/rank-00001/a0/c.0"
    variants = {"base": files | {key: flipped(files[key], 0)}}
    description = "A chunk of an inherited tensor is damaged in the base."
    refusal = steps.rejected(validate, "corrupt")
    yield series("full/invalid/base-damaged", "READ-1 READ-4", description, variants, refusal)
    for code, second in (("gap", [3, 5]), ("overlap", [1, 5])):
        layout = explicit((0, [[[0, 2]], [[0, 3]]]), (1, [[second], [[0, 3]]]))
        variants = {code: stored(content(2, W | {"layout": layout}))}
        uses = steps.read_view(W, rows(2), 0), steps.load(SMALL, 0), validate
        description = f"A view takes in the {code} between two explicit regions."
        taken = (steps.rejected(each, code) for each in uses)
        yield series(f"full/invalid/{code}-in-view", "CORE-5", description, variants, *taken)


def _objects() -> dict[str, Files]:
    good, key = stored(SMALL), f"{_PART}/a0/c.1"
    chunk = good[key][:8]
    inside = bytes(8) + with_crc(struct.pack("<QQ", 24, 8) + chunk + bytes(8))
    return {
        "long-chunk": stored(SMALL, chunks=setting(0, to=with_crc(b"\1\2\3\4\0"))),
        "second-shard-index": good | {key: flipped(good[key], -1)},
        "chunk-in-shard-index": good | {key: inside},
    }


def _tails() -> dict[str, Files]:
    pair = content(1, tensor("v", [1], rows(1), "int8"), tensor("w", [1], rows(1)))
    return {
        "last-byte": stored(SMALL, payloads=setting(2, to=b"\x09\0\0\1")),
        "second-array": stored(pair, payloads_2=setting(0, to=b"\1\1\0\0")),
        "last-rank": stored(SMALL, payloads_2=setting(1, to=b"\x0e\x0f\1\0")),
    }


def _unused() -> dict[str, Files]:
    def unlisted(document: Json) -> None:
        document["pieces" if document["document"] == "part" else "tensors"].pop()

    def unindexed(index: Json) -> None:
        index.update(rows=index["rows"][:1], intervals=index["intervals"][:1])

    body = content(1, tensor("w", [4], rows(1)), tensor("v", [4], rows(1)))
    edits: Json = dict.fromkeys(("manifest", "declaration", "part"), unlisted) | {
        "index": unindexed
    }
    variants = {}
    for name, key in (("chunk", f"{_PART}/a0/c.1"), ("array", f"{_PART}/a1/c.0")):
        files = stored(body, Storage(4, 1, array_per_tensor=name == "array"), **edits)
        variants[name] = files | {key: flipped(files[key], 0)}
    return variants


def _metadata() -> dict[str, Files]:
    pair = content(1, tensor("w", [1], rows(1), "complex64"))
    grid = "chunk_grid", "configuration", "chunk_shape"
    return {
        "fill-of-three": stored(pair, array=setting("fill_value", to=[0, 0, 0])),
        "imaginary-fill": stored(pair, array=setting("fill_value", to=[0, 1])),
        "index-in-chunks": stored(SMALL, index_metadata=setting(*grid, to=[1])),
        "byte-after-index": stored(SMALL, index_bytes=lambda data: data + b"\0"),
        "last-array": stored(SMALL, array_2=setting("fill_value", to=1)),
        "last-index": stored(SMALL, index_metadata_2=setting("data_type", to="int32")),
    }


def _declared() -> dict[str, Files]:
    return {"absent": stored(SMALL, part_2=setting("declaration", to="0" * 64))}
