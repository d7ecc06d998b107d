"""Cases on what a writer keeps to, and what a reader may therefore refuse (LIM-1, LIM-2)."""

from collections.abc import Iterator

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Files, Storage
from anyshard_conformance.generate.kit import (
    EMPTY,
    FLATTEN,
    SMALL,
    W,
    bucket,
    case,
    content,
    mesh,
    on,
    pad,
    replacing,
    rows,
    series,
    setting,
    stored,
    tensor,
    with_array,
    with_layout,
    zstd_frame,
)
from anyshard_conformance.generate.readers.compression import with_first_chunk
from anyshard_conformance.oracle import Json

_REFUSED = {"rejected": ["limit_exceeded", "invalid_document"]}
_SHARDING = "codecs", 0, "configuration"


def cases() -> Iterator[Case]:
    yield from _documents()
    yield from _sizes()


def _with_unknown(text: bytes) -> Files:
    """The manifest's members are three levels deep."""
    return stored(SMALL, manifest_text=replacing(b'"save"', b'"future":%s,"save"' % text))


def _nested(depth: int) -> Files:
    return _with_unknown(b"[" * (depth - 3) + b"]" * (depth - 3))


def _documents() -> Iterator[Case]:
    read, validate = steps.read(W), steps.request("validate")
    variants = {
        "nesting-of-127": _nested(127),
        "large-float": _with_unknown(b"-1.7976931348623157e308"),
        "escapes": _with_unknown(rb'"\ud83d\ude00\u0000\/\uFFFF"'),
    }
    description = "An unknown member goes as far as a writer may."
    yield series("core/valid/portable-json", "LIM-2 VER-3", description, variants, read)
    for dtype, zero in (("float32", 0.0), ("complex64", [0.0, 0.0])):
        body = content(1, tensor("w", [2], rows(1), dtype))
        files = stored(body, array=setting("fill_value", to=zero))
        description = f"The fill value is {zero}, as zarr-python writes it."
        taken = steps.read_all(body)
        yield case(f"core/valid/{dtype}-fill-value", "LIM-2 DOC-1", description, files, *taken)
    skipped = bytes.fromhex("502a4d1800000000")
    bare = setting(*_SHARDING, "codecs", 1, "configuration", to={})
    for name, cited, description, either, variants in (
        (
            "json-beyond-parsers",
            "LIM-2",
            "The JSON is valid, and some parsers refuse it.",
            _REFUSED,
            {
                "minus-zero": stored(SMALL, part_text=replacing(b'"rank":0', b'"rank":-0')),
                "nesting-of-128": _nested(128),
                "lone-surrogate": _with_unknown(rb'"\ud800"'),
                "float-too-large": _with_unknown(b"1e999"),
                "integer-of-65-bits": _with_unknown(b"%d" % 2**64),
            },
        ),
        (
            "json-beyond-limits",
            "LIM-1",
            "An unknown member is far beyond the limits.",
            _REFUSED,
            {"5000-digits": _with_unknown(b"1" * 5000), "nesting-of-5000": _nested(5000)},
        ),
        (
            "metadata-beyond-zarr",
            "LIM-2",
            "The metadata satisfies its schema, and Zarr libraries may refuse it.",
            _REFUSED,
            {
                "beside-node-type": stored(SMALL, part_text=replacing(b"{", b'{"future":1,')),
                "in-sharding": stored(SMALL, array=setting(*_SHARDING, "future", to=1)),
                "dimension-names": stored(SMALL, array=setting("dimension_names", to=5)),
                "float-fill-value": stored(SMALL, array=setting("fill_value", to=0.0)),
                "signed-fill-value": stored(SMALL, array=setting("fill_value", to=-0.0)),
            },
        ),
        (
            "zstd-beyond-libraries",
            "LIM-2 ARR-5",
            "A zstd codec has no settings, or a chunk is not exactly one frame.",
            {"rejected": [*_REFUSED["rejected"], "corrupt"]},
            {
                "no-settings": stored(SMALL, Storage(compression="zstd"), array=bare),
                "two-frames": with_first_chunk(zstd_frame(b"\1\2") + zstd_frame(b"\3\4")),
                "skippable-frame": with_first_chunk(skipped + zstd_frame(b"\1\2\3\4")),
            },
        ),
    ):
        description += " A reader gives the right bits, or refuses."
        yield series(f"core/valid/{name}", cited, description, variants, read | either)
    variants = {"nesting-of-127": _nested(127), "escapes": _with_unknown(rb'{"a":1,"\u0041":2}')}
    description = "A validator accepts an unknown member that goes as far as a writer may."
    yield series("full/valid/portable-json", "LIM-2 VER-3", description, variants, validate)


def _sizes() -> Iterator[Case]:
    one, most = mesh(dp=1), 2**53 - 1
    flat = [2], on(one, FLATTEN)
    layouts: dict[str, Json] = {
        "multiple": on(one, pad("", multiple=2**32 + 1, per_rank=2**32)),
        "view": on(one, pad("", 1, multiple=most), pad("", 2, multiple=most), FLATTEN),
        "buffer": bucket(
            {"e": ([0, 1, 1], flat[1]), "idle": flat}, axis="", offsets=[0, most], multiple=4
        )[0],
    }
    empty = EMPTY | {"shape": [0, 1, 1]}
    variants = {name: with_layout(content(1, empty), each) for name, each in layouts.items()}
    description = "Padding takes a size beyond 2^53 - 1. A reader gives the right bits, or refuses."
    taken = (
        step | {"rejected": ["limit_exceeded"]}
        for step in (steps.request("validate", huge=True), steps.read(empty, huge=True))
    )
    yield series(
        "full/valid/padding-beyond-limit", "LIM-2", description, variants, *taken, optional=True
    )
    part = steps.save_part(content(1, empty), 0)
    layouts["multiple-of-nothing"] = on(one, pad("", multiple=most, per_rank=2))
    for name, layout in layouts.items():
        description = f"Padding takes a {name.split('-')[0]} beyond 2^53 - 1."
        refusal = steps.rejected(with_array(part, layout=layout, shape=[0]), "limit_exceeded")
        yield case(f"writer/invalid/{name}-beyond-limit", "LIM-2", description, {}, refusal)
    target = content(1, empty | {"layout": layouts["multiple"]})
    yield case(
        "resharder/invalid/multiple-beyond-limit",
        "LIM-2",
        "The new layout pads to a multiple beyond 2^53 - 1.",
        stored(content(1, empty)),
        steps.rejected(steps.reshard(target, steps.PATH, "result"), "limit_exceeded"),
        steps.inspect(None, "result"),
    )
