"""Writer-level cases on what a rank may write."""

from collections.abc import Iterator

from anyshard_conformance.cases import Case
from anyshard_conformance.generate import training
from anyshard_conformance.generate.kit import (
    FLATTEN,
    SMALL,
    W,
    bucket,
    case,
    content,
    mesh,
    on,
    own,
    pad,
    rows,
    split,
    tensor,
    with_array,
)
from anyshard_conformance.oracle import Json, ranks_of
from anyshard_conformance.steps import PATH, commit, inspect, rejected, save_part, save_parts


def cases() -> Iterator[Case]:
    padded = content(2, tensor("w", [3], on(mesh(tp=2), pad("tp"), split("tp"))))
    trained = with_array(save_part(padded, 1), data="0380")
    negative_zero = content(1, tensor("w", [1], on(mesh(tp=1), pad("", multiple=2)), "float16"))
    flat = training.zero3_group(2)
    member = bucket({"w": ([2], on(mesh(dp=1), FLATTEN))}, align=4)[0]
    aligned = content(1, tensor("w", [2], member))
    for name, cited, code, description, step in (
        (
            "save-id-is-a-path",
            "WRI-1",
            "invalid_argument",
            "The save id has a slash.",
            save_part(SMALL, 0, "../s1"),
        ),
        (
            "other-local-shape",
            "WRI-2",
            "mismatch",
            "An array has the view's size and another shape.",
            with_array(save_part(SMALL, 1), shape=[3, 2]),
        ),
        (
            "flat-array-too-long",
            "WRI-2",
            "mismatch",
            "A flat array has an element too many.",
            with_array(save_part(flat, 0), shape=[9], data="00" * 9),
        ),
        (
            "flat-array-too-short",
            "WRI-2",
            "mismatch",
            "A flat array lacks an element of its last member.",
            with_array(save_part(flat, 0), shape=[7], data="00" * 7),
        ),
        (
            "flat-array-with-some-padding",
            "WRI-2",
            "mismatch",
            "A flat array stops inside the padding at its end.",
            with_array(save_part(aligned, 0), shape=[3], data="010200"),
        ),
        (
            "save-id-ends-in-newline",
            "WRI-1",
            "invalid_argument",
            "The save id matches its pattern only up to a newline.",
            save_part(SMALL, 0, "s1\n"),
        ),
        (
            "rank-outside-world",
            "WRI-1",
            "invalid_argument",
            "Rank 2 of 2 saves a part.",
            save_part(content(2), 2),
        ),
        (
            "malformed-entry",
            "MOD-3",
            "invalid_argument invalid_document",
            "A gradient does not name its parameter.",
            save_part(content(2, W | {"role": "gradient"}), 0),
        ),
        (
            "no-holder-with-elements",
            "WRI-2",
            "mismatch",
            "A rank that is no holder gives elements.",
            with_array(save_part(SMALL, 1), layout=on(mesh(dp=2), own("dp", 0))),
        ),
        (
            "malformed-rank-value",
            "MOD-7",
            "invalid_argument invalid_document",
            "A per-rank value is a map with a key twice.",
            save_part(content(1, rank_values=[{"v": {"map": [[1, 1], [1, 2]]}}]), 0),
        ),
        *(
            (
                f"padding-{name}",
                "WRI-3",
                "nonzero_padding",
                f"A bit is set in padding {where}.",
                step,
            )
            for name, where, step in _hidden_padding()
        ),
        ("trained-padding", "WRI-3", "nonzero_padding", "A padding row is not zero.", trained),
        (
            "negative-zero-padding",
            "WRI-3",
            "nonzero_padding",
            "Padding holds -0.0.",
            with_array(save_part(negative_zero, 0), data="01000080"),
        ),
        (
            "name-too-long",
            "LIM-1",
            "limit_exceeded",
            "A name has 4,098 bytes in 1,366 characters.",
            save_part(content(2, W | {"aliases": ["\u20ac" * 1366]}), 0),
        ),
    ):
        yield case(f"writer/invalid/{name}", cited, description, {}, rejected(step, *code.split()))
    discarding = with_array(save_part(padded, 1, discard_padding=True), data="0380")
    yield case(
        "writer/valid/padding-discarded",
        "WRI-3",
        "The user chooses to lose what is in the padding.",
        {},
        save_part(padded, 0),
        discarding,
        commit(),
        inspect(padded),
        optional=True,
    )
    state = training.flat_optimizer(2)
    last = save_part(state, 1)
    yield case(
        "writer/valid/flat-array-without-end-padding",
        "WRI-2",
        "A flat array stops at its last member.",
        {},
        save_part(state, 0),
        with_array(last, shape=[5], data="eeee141516"),
        commit(),
        inspect(state),
        optional=True,
    )
    other = content(2, tensor("w", [5, 3], rows(2), first=50))
    yield case(
        "writer/invalid/rank-written-twice",
        "WRI-6",
        "A second writer of a rank changes nothing.",
        {},
        *save_parts(SMALL),
        rejected(save_part(other, 0), "exists"),
        commit(),
        inspect(SMALL),
    )
    yield case(
        "writer/valid/rank-run-again",
        "WRI-6",
        "A rank seems lost and is run again, but its first run's part is the one that lands.",
        {},
        *save_parts(SMALL),
        {"move": f"{PATH}/s1/rank-00000/zarr.json", "to": "first.json"},
        save_part(other, 0),
        {"move": "first.json", "to": f"{PATH}/s1/rank-00000/zarr.json"},
        commit(),
        inspect(SMALL),
    )
    tiny = {"chunk_bytes": 4, "object_bytes": 8}
    yield case(
        "writer/valid/tiny-chunks",
        "DOC-2 ARR-1 ARR-2 ARR-3 ARR-4 LIM-2 WRI-8",
        "The hints ask for tiny chunks and objects. No temporary file is left.",
        {},
        *save_parts(SMALL, hints=tiny),
        commit(),
        inspect(SMALL),
        {"absent": f"{PATH}/**/*.tmp"},
    )
    for compression in ("zstd", "blosc"):
        yield case(
            f"writer/valid/{compression}",
            "DOC-4 ARR-5",
            f"The hints ask for {compression}. A writer that does not compress is unsupported.",
            {},
            *save_parts(SMALL, hints=tiny | {"compression": compression}),
            commit(),
            inspect(SMALL, compressed=True),
            optional=True,
        )


def _hidden_padding() -> Iterator[tuple[str, str, Json]]:
    one, two = mesh(dp=1), mesh(dp=2)

    def part(shape: list[int], layout: Json, rank: int, data: str) -> Json:
        body = content(len(ranks_of(layout["mesh"])), tensor("w", shape, layout))
        return with_array(save_part(body, rank), data=data)

    yield (
        "between-rows",
        "between rows",
        part([2, 1], on(one, pad("", 1, multiple=2)), 0, "01ff0200"),
    )
    yield "only", "that is all of a view", part([1], on(two, pad("dp"), split("dp")), 1, "01")
    for rank in (0, 1):
        step = part([1], on(two, pad("", multiple=2)), rank, "01ff")
        yield f"of-replica-{rank}", "on one of two replicas", step
    members = {"v": ([1], on(one, FLATTEN)), "w": ([1], on(one, pad("", multiple=2), FLATTEN))}
    body = content(
        1, *(tensor(x, [1], each) for x, each in zip("vw", bucket(members), strict=True))
    )
    yield "in-flat-array", "of a second member", with_array(save_part(body, 0), data="010203")
