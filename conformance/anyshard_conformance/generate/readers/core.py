"""Core-level cases on the stored form: what a writer may choose, and what can go wrong."""

import json
from collections.abc import Iterator

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Files, Storage, with_crc
from anyshard_conformance.generate import training
from anyshard_conformance.generate.kit import (
    EITHER,
    FAR,
    FAR_STORAGE,
    ROOT,
    SMALL,
    Fault,
    W,
    case,
    content,
    explicit,
    replacing,
    rows,
    setting,
    stored,
    stored_delta,
    tensor,
    without,
    zstd_frame,
)
from anyshard_conformance.generate.readers import damage
from anyshard_conformance.oracle import Json

_SAVE = "checkpoint/s1"


def cases() -> Iterator[Case]:
    yield from _valid()
    for name, cited, codes, description, files in (*_roots(), *damage.faults(), *_contradictions()):
        step = steps.rejected(steps.read(W), *codes.split())
        yield case(f"core/invalid/{name}", cited, description, files, step)
    names = "W", "w ", "w\0", "constructor", "__proto__", "0"
    unknown = (steps.rejected(steps.read(W, name), "unknown_tensor") for name in names)
    description = "No tensor has the name that is asked for."
    yield case("core/invalid/unknown-name", "CORE-8 ERR-1", description, stored(SMALL), *unknown)


def _valid() -> Iterator[Case]:
    def valid(name: str, cited: str, description: str, files: Files, body: Json = SMALL) -> Case:
        return case(f"core/valid/{name}", cited, description, files, *steps.read_all(body))

    one = content(1, tensor("w", [3], rows(1)))
    yield valid("smallest", "CORE-6", "One rank has one piece in one chunk.", stored(one), one)
    pair = content(2, W | {"dtype": "int8"}, tensor("v", [7], rows(2), "int8", first=100))
    for name, cited, description, storage in (
        ("pieces-across-chunks", "IDX-1", "Pieces share chunks, and cross objects.", Storage()),
        ("one-element-chunks", "ARR-1", "Each chunk has one element.", Storage(1, 8)),
        ("array-per-tensor", "IDX-1", "A part has two arrays.", Storage(array_per_tensor=True)),
        (
            "scattered",
            "ARR-2",
            "Pieces and chunks lie in reverse, with gaps.",
            Storage(scattered=True),
        ),
        ("zstd", "ARR-1 DOC-4", "Chunks are compressed with zstd.", Storage(compression="zstd")),
        ("blosc", "ARR-1 DOC-4", "Chunks are compressed with blosc.", Storage(compression="blosc")),
    ):
        yield valid(name, cited, description, stored(pair, storage), pair)
    description = "A piece starts far into its array, in the middle of a chunk of a later object."
    yield valid("far-piece", "IDX-1 ARR-1", description, stored(FAR, FAR_STORAGE), FAR)
    hollow = content(1, W | {"layout": explicit((0, [[[0, 2], [4, 4], [2, 5]], [[0, 3]]]))})
    yield valid(
        "empty-interval", "LAY-11", "A piece has an empty interval.", stored(hollow), hollow
    )
    zeros = content(2, W | {"data": "00" * 15})
    yield valid("all-zeros", "ARR-2", "Chunks of zeros are stored.", stored(zeros), zeros)

    def extend(body: Json) -> None:
        body["future"] = {"member": [1.5]}
        for each in body.get("tensors", []) + body.get("arrays", []):
            each["future"] = True

    def newer(root: Json) -> None:
        root.update(version="1.99", future=None)

    description = "A later minor version has members that this one does not know."
    yield valid(
        "later-minor", "VER-3", description, stored(SMALL, root=newer, manifest=extend, part=extend)
    )

    labelled = replacing(b'"attributes":{', b'"attributes":{"future":[1],')
    array = setting("attributes", to={"future": 1})
    files = stored(SMALL, root_text=labelled, part_text=labelled, array=array)
    yield valid("other-attributes", "VER-3", "Groups and arrays have unknown attributes.", files)

    def respaced(text: bytes) -> bytes:
        return b" " + json.dumps(json.loads(text), indent=1, sort_keys=True).encode() + b"\r\n"

    files = stored(SMALL, root_text=respaced, manifest_text=respaced, part_text=respaced)
    yield valid("spacing", "DOC-1 CORE-2", "Digests are of bytes, however they are spaced.", files)
    other = stored(content(1, tensor("w", [5, 3], rows(1), first=99)), Storage(save="s2"))
    description = "A later save lies beside the one that the root names."
    yield valid("other-save-beside", "CORE-7", description, other | stored(SMALL))
    description = "A delta leaves one tensor to its base, and has its own version of another."
    delta = training.delta(1)
    yield valid("delta", "MOD-8 READ-4", description, stored_delta(delta, training.BASE), delta)


def _roots() -> Iterator[Fault]:
    good = stored(SMALL)
    group = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}'
    yield Fault("nothing-there", "CORE-1 ERR-1", "not_found", "The location does not exist.", {})
    for name, description, files in (
        ("no-root", "A whole save is there, and was never committed.", without(good, ROOT)),
        ("plain-zarr-group", "The root is some other Zarr group.", good | {ROOT: group}),
        ("root-is-a-list", "The root is JSON, but not an object.", good | {ROOT: b"[]"}),
        ("manifest-as-root", "The root is a manifest.", good | {ROOT: good[f"{_SAVE}/zarr.json"]}),
    ):
        yield Fault(name, "CORE-1", "not_a_checkpoint", description, files)
    for name, version in (("next-major", "2.0"), ("tenth-major", "10.0")):
        files = stored(SMALL, root=setting("version", to=version))
        yield Fault(name, "VER-1", "unsupported_version", f"The version is {version}.", files)
    bare = b'{"attributes": {"anyshard": {"document": "root", "version": "2.0"}}}'
    description = "The version is 2.0, and the root has no other member of this one."
    yield Fault("other-root", "VER-1", "unsupported_version", description, {ROOT: bare})
    files = stored(SMALL, root=setting("features", to=["encryption"]))
    yield Fault("unknown-feature", "VER-2", "unsupported_feature", "A feature is new.", files)
    files = stored(SMALL, root=setting("features", to=["compression", "org.example.x", "base"]))
    description = "A new feature is listed between known ones."
    yield Fault("second-feature-unknown", "VER-2", "unsupported_feature", description, files)
    files = stored(SMALL, root=setting("features", to=["constructor"]))
    description = "A feature has the name of something that every JavaScript object has."
    yield Fault("feature-named-constructor", "VER-2", "unsupported_feature", description, files)
    files = good | {ROOT: good[ROOT][:-9]}
    yield Fault("root-cut-short", "CORE-9", "invalid_document", "The root is not JSON.", files)


def _contradictions() -> Iterator[Fault]:
    """What a faulty writer can leave behind checksums that all match."""

    def regions(*spans: list[int]) -> Files:
        layout = explicit(*((n % 2, [[span], [[0, 3]]]) for n, span in enumerate(spans)))
        return stored(content(2, W | {"layout": layout}))

    yield Fault("gap", "CORE-5 MOD-9", "gap", "No piece has row 2.", regions([0, 2], [3, 5]))
    yield Fault(
        "overlap", "CORE-5 MOD-9", "overlap", "Two pieces have row 2.", regions([0, 3], [2, 5])
    )
    description = "Row 1 is stored twice and row 4 never, so the count of elements is right."
    yield Fault("gap-and-overlap", "CORE-5", "gap overlap", description, regions([0, 2], [1, 4]))
    files = stored(content(1, W | {"layout": explicit((0, [[[0, 3], [2, 5]], [[0, 3]]]))}))
    codes = f"overlap {EITHER}"
    yield Fault("overlap-in-one-piece", "CORE-5", codes, "One piece has row 2 twice.", files)
    files = stored(SMALL, pieces=lambda pieces: pieces.pop())
    yield Fault("piece-left-out", "CORE-5 IDX-3", "gap", "Rank 1 has not stored its piece.", files)
    files = stored(SMALL, index=setting("crcs", 1, to=7))
    yield Fault("other-crc-in-index", "CORE-4", "corrupt", "The index has another CRC.", files)
    files = stored(SMALL, index=setting("crcs", 1, to=0))
    yield Fault("zero-crc-in-index", "CORE-4", "corrupt", "The index has 0 for a CRC.", files)
    files = stored(SMALL, Storage(compression="zstd"), chunks=setting(0, to=with_crc(b"not zstd")))
    yield Fault("undecodable-chunk", "ARR-2", "corrupt", "A chunk is not zstd data.", files)

    for name, length in (("short", 3), ("long", 5)):
        # The index has the CRC of what a careless reader would get.
        payload = bytes(range(1, length + 1))
        payloads = setting(0, to=payload[:4].ljust(4, b"\0"))
        for kind, sized in (("chunk", True), ("stream", False)):
            chunks = setting(0, to=with_crc(zstd_frame(payload, sized=sized)))
            files = stored(SMALL, Storage(compression="zstd"), chunks=chunks, payloads=payloads)
            description = f"A zstd {kind} decodes to {length} elements in place of 4."
            yield Fault(f"{kind}-decodes-{name}", "ARR-2", "corrupt", description, files)

    def with_third_dimension(index: Json) -> None:
        index["rows"][0][4] += 1
        index["intervals"].append([2, 0, 1])

    followed = content(2, W, tensor("v", [16], rows(2)))
    escaping = stored(SMALL, Storage(save="../outside"))
    escaping = {key.replace("checkpoint/../", ""): data for key, data in escaping.items()}
    for name, description, files in (
        ("save-id-is-a-path", "The save id leads out of the checkpoint.", escaping),
        (
            "array-name-is-a-path",
            "An array's name leads out of its part, and back.",
            stored(SMALL, part=setting("arrays", 0, "name", to="../rank-00000/a0")),
        ),
        (
            "no-tensors",
            "The manifest lacks a member.",
            stored(SMALL, manifest=setting("tensors", to=...)),
        ),
        (
            "negative-offset",
            "The index has a negative number.",
            stored(SMALL, index=setting("rows", 0, 1, to=-9)),
        ),
        (
            "piece-past-array",
            "A piece ends after its array.",
            stored(SMALL, index=setting("rows", 0, 1, to=1)),
        ),
        (
            "no-such-array",
            "A piece is in array 1 of 1.",
            stored(SMALL, index=setting("rows", 0, 0, to=1)),
        ),
        (
            "other-dtype",
            "A piece's array has another dtype.",
            stored(SMALL, manifest=setting("tensors", 0, "dtype", to="int8")),
        ),
        (
            "other-dtype-in-part",
            "A piece's array has another dtype, which comes earlier in the alphabet.",
            stored(
                content(2, W | {"dtype": "int8"}),
                manifest=setting("tensors", 0, "dtype", to="uint8"),
            ),
        ),
        (
            "other-dtype-same-carrier",
            "A float8 tensor's piece is in an array of uint8.",
            stored(SMALL, manifest=setting("tensors", 0, "dtype", to="float8_e5m2")),
        ),
        ("crc-left-out", "The index lacks a CRC.", stored(SMALL, index=setting("crcs", 2, to=...))),
        (
            "spare-crc-left-out",
            "The index lacks a CRC that this tensor does not need.",
            stored(followed, index=setting("crcs", -1, to=...)),
        ),
        (
            "dimension-minus-one",
            "An interval is of dimension -1, which some languages take for the last.",
            stored(SMALL, index=setting("intervals", 1, 0, to=-1)),
        ),
    ):
        yield Fault(name, "CORE-9", "invalid_document", description, files)
    for name, description, edit in (
        (
            "interval-past-shape",
            "An interval ends after the tensor.",
            setting("intervals", 1, to=[1, 1, 4]),
        ),
        ("no-such-dimension", "An interval is of dimension 2 of 2.", with_third_dimension),
        (
            "range-past-intervals",
            "A flat range ends after its intervals.",
            setting("rows", 0, to=[0, 0, 1, 10, 2]),
        ),
    ):
        files = stored(SMALL, index=edit)
        yield Fault(
            name, "CORE-9 LAY-11 IDX-2", "invalid_document invalid_layout", description, files
        )
