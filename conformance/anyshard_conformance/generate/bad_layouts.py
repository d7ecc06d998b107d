"""Faults against spec/layouts.md, behind valid checksums."""

from collections.abc import Iterator

from anyshard_conformance.encoder import Files
from anyshard_conformance.generate.kit import (
    EITHER,
    EMPTY,
    FLATTEN,
    Fault,
    bucket,
    content,
    listing,
    mesh,
    on,
    own,
    pad,
    rows,
    setting,
    split,
    with_layout,
)
from anyshard_conformance.oracle import Json
from anyshard_conformance.tables import Tables

_LAYOUT = "invalid_layout"


def faults() -> Iterator[Fault]:
    dp, grid = mesh(dp=2), mesh(dp=2, tp=1)
    flat, two = ([0, 6], on(dp, FLATTEN)), ([2], on(dp, FLATTEN))
    member = bucket({"e": flat})[0]["steps"][-1]

    def filling(layout: Json) -> Json:
        step = bucket({"e": ([0, 6], on(grid, split("tp"), FLATTEN))})[0]["steps"][-1]
        return on(layout["mesh"], *layout["steps"], FLATTEN, step)

    for name, cited, codes, description, layout in (
        ("no-axes", "LAY-1", EITHER, "A mesh has no axis.", on(mesh([0]))),
        (
            "axis-name-twice",
            "LAY-1",
            _LAYOUT,
            "Two axes have one name.",
            on({"axes": dp["axes"] + mesh(dp=1)["axes"]}),
        ),
        ("rank-twice", "LAY-1", EITHER, "A mesh lists a rank twice.", on(mesh([1, 1], dp=2))),
        ("too-few-ranks", "LAY-1", _LAYOUT, "A mesh lists too few ranks.", on(mesh([1], dp=2))),
        ("mesh-too-large", "LAY-2", _LAYOUT, "A mesh has 3 positions for 2 ranks.", rows(3)),
        ("rank-outside-world", "LAY-2", _LAYOUT, "A mesh lists rank 2 of 2.", on(mesh([2], dp=1))),
        (
            "ranks-descend",
            "LAY-2",
            _LAYOUT,
            "An explicit layout's ranks descend.",
            {"ranks": [1, 0]},
        ),
        (
            "own-after-split",
            "LAY-3",
            _LAYOUT,
            "`own` follows a split.",
            on(grid, split("dp"), own("tp", 0)),
        ),
        ("flatten-twice", "LAY-3", _LAYOUT, "A layout flattens twice.", on(dp, FLATTEN, FLATTEN)),
        ("unknown-axis", "LAY-4", _LAYOUT, "A step's axis is not in the mesh.", on(dp, pad("tp"))),
        (
            "axis-cuts-twice",
            "LAY-4",
            _LAYOUT,
            "Two splits have one axis.",
            on(dp, split("dp"), split("dp", 1)),
        ),
        ("owner-outside-axis", "LAY-5", _LAYOUT, "`own` has index 2 of 2.", on(dp, own("dp", 2))),
        (
            "too-few-sizes",
            "LAY-6",
            _LAYOUT,
            "A split lists 1 size for 2 ranks.",
            on(dp, split("dp", 1, rule=[6])),
        ),
        (
            "sizes-with-unit",
            "LAY-6",
            _LAYOUT,
            "Listed sizes come with a unit.",
            on(dp, split("dp", 1, rule=[2, 4], unit=2)),
        ),
        (
            "sections-after-flatten",
            "LAY-6",
            _LAYOUT,
            "A flat view has sections.",
            on(dp, FLATTEN, split("dp", sections=2)),
        ),
        (
            "no-such-dimension",
            "LAY-7",
            _LAYOUT,
            "A split cuts dimension 2 of 2.",
            on(dp, split("dp", 2)),
        ),
        (
            "even-with-remainder",
            "LAY-7",
            _LAYOUT,
            "An even split leaves a remainder.",
            on(dp, split("dp", 1, rule="even", unit=2)),
        ),
        (
            "sizes-fall-short",
            "LAY-7",
            _LAYOUT,
            "Listed sizes add up to 5 of 6.",
            on(dp, split("dp", 1, rule=[2, 3])),
        ),
        (
            "sections-fall-short",
            "LAY-7",
            _LAYOUT,
            "Four sections do not divide 6.",
            on(dp, split("dp", 1, sections=4)),
        ),
        (
            "misfit-on-last-rank",
            "LAY-7",
            _LAYOUT,
            "A step fits rank 0's view only.",
            on(grid, split("dp", 1, unit=4), split("tp", 1, rule=[4])),
        ),
        (
            "members-overlap",
            "LAY-8",
            _LAYOUT,
            "A member starts inside another.",
            bucket({"a": two, "b": two, "e": flat}, offsets=[0, 1, 4])[2],
        ),
        (
            "member-past-length",
            "LAY-8",
            _LAYOUT,
            "A member ends after the buffer.",
            bucket({"e": flat, "a": two}, offsets=[0, 0], length=1)[0],
        ),
        (
            "member-not-flat",
            "LAY-8",
            _LAYOUT,
            "A member is not flattened.",
            bucket({"e": flat, "a": ([2], on(dp))})[0],
        ),
        (
            "idle-member-cut-twice",
            "LAY-8 LAY-4",
            _LAYOUT,
            "A member that no tensor fills is split along its buffer's axis.",
            bucket({"e": flat, "a": ([2], on(dp, FLATTEN, split("dp")))})[0],
        ),
        (
            "not-that-member",
            "LAY-9",
            _LAYOUT,
            "A tensor has another shape than its member.",
            bucket({"e": ([0], flat[1])})[0],
        ),
        (
            "other-steps-than-member",
            "LAY-9",
            _LAYOUT,
            "A tensor has a step that its member lacks.",
            on(dp, FLATTEN, pad("dp"), member),
        ),
        *(
            (
                f"member-with-other-{name}",
                "LAY-9 LAY-12",
                _LAYOUT,
                f"A tensor and its member {how}.",
                layout,
            )
            for name, how, layout in (
                ("dim", "count a dimension from other ends", filling(on(grid, split("tp", -2)))),
                ("parts", "differ in giving `parts`", filling(on(grid, split("tp", parts=1)))),
                (
                    "ranks",
                    "differ in listing ranks",
                    filling(on(grid | {"ranks": [0, 1]}, split("tp"))),
                ),
            )
        ),
        (
            "unknown-step",
            "VER-3",
            EITHER,
            "A step is not one of the five.",
            on(dp, {"step": "transpose"}),
        ),
        (
            "unknown-option",
            "VER-3",
            EITHER,
            "A split has an unknown member.",
            on(dp, split("dp", stride=2)),
        ),
    ):
        yield Fault(name, cited, codes, description, _with_layout(2, layout))
    files = _with_layout(3, rows(3, parts=2))
    yield Fault("parts-do-not-divide", "LAY-6", _LAYOUT, "Three ranks share two cuts.", files)
    files = listing(_with_idle_buffer)
    description = "A buffer that no tensor uses has a mesh of 3 positions, for 1 rank."
    yield Fault("idle-buffer-too-large", "LAY-2", _LAYOUT, description, files)
    files = listing(setting("tensors", 0, "replica", to=1))
    yield Fault("no-such-replica", "LAY-10", _LAYOUT, "Replica 1 of 1 is to store it.", files)


def _with_idle_buffer(body: Json) -> None:
    tables = Tables()
    tables.position(EMPTY["layout"])
    member = {"name": "a", "shape": [2], "layout": tables.position(on(mesh(dp=3), FLATTEN))}
    body.update(tables.members, buffers=[{"name": "bucket0", "members": [member]}])


def _with_layout(world_size: int, layout: Json) -> Files:
    return with_layout(content(world_size, EMPTY | {"layout": rows(world_size)}), layout)
