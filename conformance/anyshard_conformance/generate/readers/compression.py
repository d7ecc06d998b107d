"""Reader-level cases on the forms of zstd and blosc that a writer may choose (ARR-5)."""

from collections.abc import Iterator

import numcodecs

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Files, Storage, with_crc
from anyshard_conformance.generate.kit import (
    SMALL,
    Edit,
    W,
    case,
    content,
    flipped,
    rows,
    series,
    setting,
    stored,
    tensor,
    zstd_frame,
)
from anyshard_conformance.oracle import Json

_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_COMPRESSORS = ("blosclz", "lz4", "lz4hc", "zlib", "zstd")


def cases() -> Iterator[Case]:
    payload = bytes([1, 2, 3, 4])
    for name, description, frame, edits in (
        ("stream", "does not declare its size", zstd_frame(payload, sized=False), {}),
        (
            "checksum",
            "ends in a checksum of its own",
            bytes(numcodecs.Zstd(checksum=True).encode(payload)),
            {"array": _configured(checksum=True)},
        ),
    ):
        files, description = with_first_chunk(frame, **edits), f"A zstd frame {description}."
        yield case(f"core/valid/zstd-{name}", "ARR-5", description, files, steps.read(W))

    # Long enough, and alike enough, that blosc does not fall back to a plain copy.
    ramp = tensor("w", [256], rows(1), "uint16", data="0100020003010400" * 64)
    variants = {}
    for number, cname in enumerate(_COMPRESSORS):
        codec = numcodecs.Blosc(cname, clevel=5, shuffle=number % 3, typesize=2)
        chunk = with_crc(bytes(codec.encode(bytes.fromhex(ramp["data"]))))
        variants[cname] = stored(
            content(1, ramp),
            Storage(256, 1, "blosc"),
            chunks=setting(0, to=chunk),
            array=_configured(cname=cname, shuffle=_SHUFFLES[number % 3], typesize=2),
        )
    description = "Blosc has each of its five compressors inside, and each of its three shuffles."
    yield series("core/valid/blosc-settings", "ARR-5", description, variants, steps.read(ramp))

    yield from _damage()
    variants = {
        name: with_first_chunk(frame)
        for name, frame in (
            ("trailing-bytes", zstd_frame(payload) + b"more"),
            ("frame-twice", zstd_frame(payload) * 2),
        )
    }
    refusal = steps.rejected(steps.request("validate"), "corrupt")
    description = "A zstd frame has the right payload, and something after it."
    yield series("full/invalid/after-zstd-frame", "READ-1 ARR-2", description, variants, refusal)


def _damage() -> Iterator[Case]:
    """A decompressor finds most damage by itself, which hides a check that is skipped."""

    def flip_crc(chunks: list[bytes]) -> None:
        chunks[1] = flipped(chunks[1], -1)

    edits = {"stored-crc": flip_crc, "swapped": list.reverse}
    for kind in ("zstd", "blosc"):
        storage = Storage(compression=kind)
        variants = {name: stored(SMALL, storage, chunks=edit) for name, edit in edits.items()}
        description = f"Sound {kind} chunks have a wrong CRC after them, or have changed places."
        refusal = steps.rejected(steps.read(W), "corrupt")
        yield series(f"core/invalid/{kind}-damaged", "CORE-4", description, variants, refusal)

    validate, blosc = steps.request("validate"), Storage(compression="blosc")
    short = with_crc(bytes(numcodecs.Blosc("lz4").encode(b"\x09")))
    variants = {
        "blosc-short": stored(SMALL, blosc, chunks_2=setting(0, to=short)),
        "zstd-over-bound": with_first_chunk(_frame_of(2 * 4 + 1024 - 3)),
    }
    description = "A compressed chunk decodes to too little, or takes up one byte too many."
    refusal = steps.rejected(validate, "corrupt")
    yield series("full/invalid/compressed-size", "READ-1 ARR-2", description, variants, refusal)
    files = with_first_chunk(_frame_of(2 * 4 + 1024 - 4))
    description = "A compressed chunk takes up all the bytes that it may."
    yield case("full/valid/compressed-size", "ARR-2", description, files, validate)
    files = stored(SMALL, blosc, root=setting("features", to=[]))
    description = "An array is in blosc, and the root does not list the feature."
    refusal = steps.rejected(validate, "invalid_document")
    yield case("full/invalid/blosc-not-announced", "READ-1 DOC-4", description, files, refusal)


def _frame_of(size: int) -> bytes:
    """A zstd frame of SMALL's first payload, made up to that size by empty blocks."""
    headers = [0x20, 4], [0x80, 0, 4, 0, 0, 0], [0xC0, 0, 4, *[0] * 7]  # of 2, 6 and 10 bytes
    frame = zstd_frame(bytes([1, 2, 3, 4]))
    magic, block = frame[:4], frame[6:]
    header = next(x for x in headers if (size - len(magic + block) - len(x)) % 3 == 0)
    return (magic + bytes(header)).ljust(size - len(block), b"\0") + block


def with_first_chunk(frame: bytes, **edits: Edit) -> Files:
    """SMALL, whose first payload is 1, 2, 3, 4, stored as this."""
    chunks = setting(0, to=with_crc(frame))
    return stored(SMALL, Storage(compression="zstd"), chunks=chunks, **edits)


def _configured(**settings: Json) -> Edit:
    def edit(metadata: Json) -> None:
        metadata["codecs"][0]["configuration"]["codecs"][1]["configuration"].update(settings)

    return edit
