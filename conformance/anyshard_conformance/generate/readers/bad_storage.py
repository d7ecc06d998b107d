"""Faults against spec/storage.md, behind valid checksums."""

from collections.abc import Iterator

from anyshard_conformance.content import inherited
from anyshard_conformance.encoder import Storage, with_crc
from anyshard_conformance.generate.kit import (
    EITHER,
    SMALL,
    Edit,
    Fault,
    W,
    content,
    explicit,
    flipped,
    mesh,
    on,
    replacing,
    setting,
    stored,
    stored_delta,
)
from anyshard_conformance.oracle import Json

_DOCUMENT = "invalid_document"


def faults() -> Iterator[Fault]:
    yield from _documents()
    yield from _arrays()


def _documents() -> Iterator[Fault]:
    body = content(2, W, rank_values=[{"a": 1}, {"a": 2}])
    size = b'"world_size":2'
    for name, cited, description, stage, edit in (
        (
            "byte-order-mark",
            "DOC-1",
            "The manifest has a byte order mark.",
            "manifest_text",
            replacing(b"{", b"\xef\xbb\xbf{"),
        ),
        (
            "not-utf-8",
            "DOC-1",
            "The manifest is not UTF-8.",
            "manifest_text",
            replacing(size, size + b',"x":"\xff"'),
        ),
        (
            "key-twice",
            "DOC-1",
            "The manifest has a key twice.",
            "manifest_text",
            replacing(size, size + b"," + size),
        ),
        (
            "integer-with-fraction",
            "DOC-1",
            "The world size is 2.0.",
            "manifest_text",
            replacing(size, size + b".0"),
        ),
        (
            "array-format-with-fraction",
            "DOC-1",
            "An array's Zarr format is 3.0.",
            "array",
            setting("zarr_format", to=3.0),
        ),
        (
            "nan-literal",
            "DOC-1",
            "The manifest has a bare NaN.",
            "manifest_text",
            replacing(size, size + b',"x":NaN'),
        ),
        (
            "part-is-not-a-group",
            "DOC-2",
            "A part is not a Zarr group.",
            "part_text",
            replacing(b'"group"', b'"array"'),
        ),
        (
            "other-document",
            "DOC-2",
            "The manifest is called a part.",
            "manifest",
            setting("document", to="part"),
        ),
        (
            "boolean-for-integer",
            "DOC-2",
            "A part's rank is false.",
            "part",
            setting("rank", to=False),
        ),
        (
            "no-such-layout",
            "DOC-3",
            "A tensor has layout 1 of 1.",
            "manifest",
            setting("tensors", 0, "layout", to=1),
        ),
        (
            "manifest-of-other-save",
            "DOC-3",
            "The manifest names another save.",
            "manifest",
            setting("save", to="s2"),
        ),
        (
            "part-of-other-save",
            "DOC-3",
            "A part names another save.",
            "part",
            setting("save", to="s2"),
        ),
        (
            "part-of-other-rank",
            "DOC-3",
            "A part names another rank.",
            "part",
            setting("rank", to=1),
        ),
        (
            "too-few-digests",
            "DOC-3",
            "The manifest has 1 digest for 2 ranks.",
            "manifest",
            setting("parts", 1, to=...),
        ),
        (
            "pieces-without-index",
            "DOC-3",
            "A part has pieces and no index.",
            "part",
            setting("index", to=...),
        ),
        (
            "objects-miscounted",
            "DOC-3",
            "A part lists 1 object of 2.",
            "part",
            setting("arrays", 0, "objects", 1, to=...),
        ),
        (
            "values-in-other-part",
            "DOC-3",
            "Rank 0's part has rank 1's values.",
            "part",
            setting("rank_values", 0, "rank", to=1),
        ),
    ):
        yield Fault(name, cited, _DOCUMENT, description, stored(body, None, **{stage: edit}))
    files = stored(SMALL, Storage(compression="zstd"), root=setting("features", to=[]))
    description = "An array is compressed, and the root does not list the feature."
    yield Fault("compression-not-announced", "DOC-4", _DOCUMENT, description, files)
    files = {key: data for key, data in stored(SMALL).items() if "/declaration-" not in key}
    yield Fault("no-declaration", "DOC-3", "missing_object", "The declaration is absent.", files)


def _arrays() -> Iterator[Fault]:
    sharding = "codecs", 0, "configuration"
    for name, cited, codes, description, stage, edit in (
        (
            "other-data-type",
            "ARR-1",
            _DOCUMENT,
            "An array's data type does not carry its dtype.",
            "array",
            setting("data_type", to="int8"),
        ),
        (
            "other-fill-value",
            "ARR-1",
            _DOCUMENT,
            "An array's fill value is 1.",
            "array",
            setting("fill_value", to=1),
        ),
        (
            "no-crc-codec",
            "ARR-1",
            _DOCUMENT,
            "An array lacks the crc32c codec.",
            "array",
            setting(*sharding, "codecs", 1, to=...),
        ),
        (
            "chunk-does-not-divide",
            "ARR-1",
            _DOCUMENT,
            "Objects of 9 have chunks of 4.",
            "array",
            setting("chunk_grid", "configuration", "chunk_shape", to=[9]),
        ),
        (
            "shard-index-at-start",
            "ARR-1",
            _DOCUMENT,
            "The shard index is said to come first.",
            "array",
            setting(*sharding, "index_location", to="start"),
        ),
        (
            "chunk-past-object",
            "ARR-2",
            "corrupt",
            "A slot points past the object's end.",
            "slots",
            setting(0, 0, to=2**40),
        ),
        (
            "short-chunk",
            "ARR-2",
            "corrupt",
            "A chunk has three elements of four.",
            "chunks",
            setting(0, to=with_crc(b"\1\2\3")),
        ),
        (
            "last-chunk-not-zeros",
            "ARR-3",
            "corrupt",
            "The last chunk is completed with ones.",
            "payloads",
            setting(2, to=b"\x09\1\1\1"),
        ),
        (
            "index-of-int32",
            "ARR-4",
            _DOCUMENT,
            "The index is said to be int32.",
            "index_metadata",
            setting("data_type", to="int32"),
        ),
        (
            "index-of-other-length",
            "ARR-4",
            _DOCUMENT,
            "The index's metadata has another length.",
            "index_metadata",
            setting("shape", to=[3]),
        ),
        (
            "number-after-index",
            "IDX-1",
            _DOCUMENT,
            "The index has a number too many.",
            "index",
            lambda index: index["crcs"].append(0),
        ),
        (
            "other-region",
            "IDX-3",
            _DOCUMENT,
            "A piece's columns are in another order than its layout's.",
            "pieces",
            setting(0, "region", "intervals", 1, to=[[1, 3], [0, 1]]),
        ),
        (
            "piece-left-out",
            "IDX-3",
            "gap",
            "Rank 1 has not stored its piece.",
            "pieces",
            setting(1, to=...),
        ),
    ):
        yield Fault(name, cited, codes, description, stored(SMALL, None, **{stage: edit}))
    files, key = stored(SMALL), "checkpoint/s1/rank-00000/a0/c.0"
    files[key] = flipped(files[key], -1)
    yield Fault("shard-index-crc", "ARR-2", "corrupt", "A shard index's CRC has changed.", files)

    def and_also(**changes: Json) -> Edit:
        return lambda pieces: pieces.append(pieces[0] | changes)

    replicated = content(2, W | {"layout": on(mesh(dp=2))})
    files = stored(replicated, pieces=and_also(rank=1))
    yield Fault("replica-stored-twice", "IDX-3", "overlap", "Both replicas store a piece.", files)
    files = stored(SMALL, pieces=and_also(tensor=W | {"name": "x"}))
    yield Fault("piece-of-no-tensor", "IDX-2", _DOCUMENT, "A piece's tensor is not listed.", files)
    whole = content(2, W | {"layout": explicit((0, [[[0, 5]], [[0, 3]]]))})
    description = "A rank that an explicit layout does not list has a piece."
    files = stored(whole, pieces=and_also(rank=1))
    yield Fault("piece-of-unlisted-rank", "IDX-4", "overlap", description, files)
    frozen = content(2, inherited(W))
    piece = {"tensor": W, "rank": 0, "region": {"intervals": [[[0, 1]], [[0, 3]]], "flat": [0, 3]}}
    files = stored_delta(frozen, SMALL, {"pieces": lambda pieces: pieces.append(piece)})
    description = "A delta has a piece of a tensor that it leaves to its base."
    yield Fault("piece-of-inherited-tensor", "IDX-4", "overlap", description, files)
    files = stored(
        whole, pieces=and_also(region={"intervals": [[[0, 5]], [[0, 3]]], "flat": [2, 2]})
    )
    yield Fault("empty-piece", "IDX-2", _DOCUMENT, "A piece has no elements.", files)
    files = stored(content(1, W | {"layout": explicit((0, [[[0, 3], [2, 5]], [[0, 3]]]))}))
    codes = f"{EITHER} overlap"
    yield Fault("intervals-overlap", "LAY-11", codes, "A piece has row 2 twice.", files)
