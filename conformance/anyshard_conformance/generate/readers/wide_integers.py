"""Reader-level cases on integers beyond 2^31, 2^32 and 2^53, in checkpoints that stay small."""

from collections.abc import Iterator

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Files
from anyshard_conformance.generate.kit import (
    EITHER,
    EMPTY,
    FLATTEN,
    SMALL,
    Edit,
    W,
    bucket,
    case,
    content,
    listing,
    mesh,
    on,
    own,
    pad,
    rows,
    series,
    setting,
    split,
    stored,
    tensor,
    with_layout,
    without,
)
from anyshard_conformance.oracle import Json

_VALIDATE = steps.request("validate")


def cases() -> Iterator[Case]:
    yield from _wrapping()
    yield from _far_positions()


def _adding(amount: int, *path: str | int) -> Edit:
    def edit(tree: Json) -> None:
        for key in path[:-1]:
            tree = tree[key]
        tree[path[-1]] += amount

    return edit


def _wrapping() -> Iterator[Case]:
    """Each number is right only for a reader that drops its high bits."""
    columns = {
        **{x: ("rows", 0, n) for n, x in enumerate(("array", "offset", "start", "stop", "count"))},
        **{x: ("intervals", 1, n) for n, x in enumerate(("dimension", "low", "high"))},
        "crc": ("crcs", 1),
    }
    index = {name: stored(SMALL, index=_adding(2**32, *at)) for name, at in columns.items()}
    index["offset-of-64-bits"] = stored(SMALL, index=_adding(2**63 - 1, "rows", 0, 1))
    index["negative-offset"] = stored(SMALL, index=_adding(-(2**32), "rows", 0, 1))
    index["negative-crc"] = stored(SMALL, index=_adding(-(2**32), "crcs", 1))
    # Three times this, the length of its table, is 5 in 64 bits.
    index["count-times-3"] = stored(SMALL, index=setting("rows", 0, 4, to=(2**64 + 5) // 3))
    shard_index = {
        "offset": stored(SMALL, slots=_adding(2**32, 1, 0)),
        "length": stored(SMALL, slots=_adding(2**32, 1, 1)),
        "offset-of-64-bits": stored(SMALL, slots=setting(1, 0, to=2**64 - 8)),
        "length-of-64-bits": stored(SMALL, slots=setting(1, 1, to=2**64 - 8)),
    }
    sizes = {"object": stored(SMALL, part=_adding(2**32, "arrays", 0, "objects", 0))}
    for name, cited, codes, where, variants in (
        ("index", "CORE-9 IDX-1", f"{EITHER} corrupt limit_exceeded", "the index", index),
        ("shard-index", "ARR-2", "corrupt", "a shard index", shard_index),
        ("object-size", "CORE-3", "corrupt", "a part's sizes", sizes),
    ):
        description = f"A number in {where} has gained high bits."
        for level, step in (("core", steps.read(W)), ("full", _VALIDATE)):
            refusal = steps.rejected(step, *codes.split())
            yield series(f"{level}/invalid/wide-{name}", cited, description, variants, refusal)

    places = {
        "world-size": ("manifest", "world_size"),
        "layout": ("manifest", "tensors", 0, "layout"),
        "extent": ("manifest", "tensors", 0, "shape", 0),
        "mesh": ("manifest", "layouts", 0, "mesh"),
        "dim": ("manifest", "layouts", 0, "steps", 0, "dim"),
        "axis-size": ("manifest", "meshes", 0, "axes", 0, "size"),
        "rank": ("part", "rank"),
        "chunks": ("part", "arrays", 0, "chunks"),
        "index-length": ("part", "index", "length"),
        "array-length": ("array", "shape", 0),
        "chunk-length": ("array", "codecs", 0, "configuration", "chunk_shape", 0),
    }
    variants = {
        name: stored(SMALL, None, **{str(stage): _adding(2**32, *path)})
        for name, (stage, *path) in places.items()
    }
    variants["replica-crc"] = stored(SMALL, part=setting("replica_crcs", to={"w": 2**32}))
    variants["owner"] = with_layout(content(1, EMPTY), on(mesh(dp=1), own("dp", 2**32)))
    variants["listed-rank"] = with_layout(content(1, EMPTY), on(mesh([2**32], dp=1)))
    variants["replica"] = listing(setting("tensors", 0, "replica", to=2**32))
    refusal = steps.rejected(_VALIDATE, *EITHER.split(), "limit_exceeded", "gap", "corrupt")
    description = "A number in a document has gained bit 32."
    yield series("full/invalid/wide-count", "READ-1 DOC-3", description, variants, refusal)

    def shaped(*shape: int, dtype: str = "uint8") -> Files:
        return listing(lambda body: body["tensors"][0].update(shape=list(shape), dtype=dtype))

    variants = {
        "elements": shaped(2**32, 2**32),
        "elements-in-three": shaped(2**48, 2**48, 2**32),
        "bytes": shaped(2**30, 2**30, dtype="complex128"),
    }
    refusal = steps.rejected(_VALIDATE, "limit_exceeded", "gap")
    description = "A tensor has no piece, and its size comes to 0 in 64 bits."
    yield series("full/invalid/size-wraps", "READ-1 LIM-1", description, variants, refusal)
    variants = {str(n): stored(content(1, values={"v": n})) for n in (2**53, -(2**53), 2**64)}
    refusal = steps.rejected(_VALIDATE, "invalid_document", "limit_exceeded")
    description = "An integer of magnitude 2^53 or more has no tag."
    yield series("full/invalid/untagged-integer", "READ-1 MOD-7", description, variants, refusal)
    variants = {
        "sizes": with_layout(
            content(2, EMPTY | {"layout": rows(2)}), on(mesh(dp=2), split("dp", 1, rule=[2**32, 6]))
        ),
        "sections": with_layout(
            content(1, EMPTY), on(mesh(dp=1), split("dp", 1, sections=[2**32, 6]))
        ),
    }
    refusal = steps.rejected(_VALIDATE, "invalid_layout")
    description = "A split's list adds up to its extent only in 32 bits."
    yield series("full/invalid/sum-wraps", "READ-1 LAY-7", description, variants, refusal)


def _far_positions() -> Iterator[Case]:
    many = on(mesh(dp=8192), split("dp", unit=2**52))
    yield case(
        "full/valid/edge-beyond-64-bits",
        "READ-2 LAY-7",
        "The unit times the cut's number is 2^64, and the cut is empty.",
        stored(SMALL),
        steps.read_view(W, many, 4096),
    )
    odd = [tensor(f"w{x}", [0, x], rows(1)) for x in (2**24 + 1, 2**32 + 1, 2**53 - 1)]
    yield case(
        "full/valid/wide-cuts",
        "READ-2 LAY-7 LIM-1",
        "An extent is odd and beyond what a float or 32 bits hold, so one half is longer.",
        stored(content(1, *odd)),
        *(
            steps.read(
                each | {"shape": [0, (each["shape"][1] + 1 - rank) // 2]}, layout=cut, rank=rank
            )
            for each in odd
            for cut in (on(mesh(dp=2), split("dp", 1, rule=x)) for x in ("ceil", "balanced"))
            for rank in (0, 1)
        ),
    )
    short = tensor("w", [3], rows(2, rule=[3, 0]))
    two, flat = mesh(dp=2), on(mesh(dp=2), FLATTEN)
    layouts = {str(n): on(two, pad("", multiple=n), split("dp")) for n in (2**32 + 2, 2**53 - 1)}
    layouts["buffer"] = bucket({"w": ([3], flat)}, align=2**32 + 2)[0]
    yield series(
        "full/valid/wide-padding",
        "LIM-1 LIM-2 IDX-3",
        "Padding takes up all but three positions of a view or a buffer beyond 2^32.",
        {name: with_layout(content(2, short), each) for name, each in layouts.items()},
        steps.request("validate", huge=True),
        steps.read(short, huge=True),
        optional=True,
    )
    for bits, shape in (
        (31, [2**15 + 1, 2**16]),
        (32, [2**16 + 1, 2**16]),
        (53, [2**37 - 1, 2**16]),
    ):
        yield _tail_of(shape, f"full/valid/tail-at-{bits}-bits")


def _tail_of(shape: list[int], name: str) -> Case:
    (height, width), size = shape, shape[0] * shape[1]

    def flat_cut(last: int) -> Json:
        return on(mesh(dp=2), FLATTEN, split("dp", rule=[size - last, last]))

    def enlarged(body: Json) -> None:
        body["tensors"][0]["shape"] = shape
        body["layouts"][0]["steps"] = flat_cut(3)["steps"]

    def moved(index: Json) -> None:
        index.update(rows=[[0, 0, size - 3, size, 2]], intervals=[[0, 0, height], [1, 0, width]])

    body = content(2, tensor("w", [3], rows(2, rule=[0, 3])))
    files = stored(body, manifest=enlarged, declaration=enlarged, index=moved)
    region = {"intervals": [[[height - 1, height]], [[width - 2, width]]], "flat": [0, 2]}
    array = {"name": "w", "region": region, "dtype": "uint8", "shape": [2], "data": "eeee"}
    load = steps.request("load", rank=0, arrays=[array], huge=True)
    tail = {"name": "w", "dtype": "uint8", "shape": [2], "data": "0203"}
    either = {"rejected": ["missing_object"]}
    return case(
        name,
        "LIM-1 LAY-11",
        f"The last two of {size:,} elements are read. The part that has the rest is absent.",
        without(files, "checkpoint/s1/rank-00000"),
        load | {"accepted": {"arrays": ["0203"]}} | either,
        steps.read(tail, layout=flat_cut(2), rank=1, huge=True) | either,
        optional=True,
    )
