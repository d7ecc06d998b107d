"""Faults against spec/layouts.md, behind valid checksums."""

from collections.abc import Iterator

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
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
    series,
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
    (member,) = bucket({"e": ([0, 6], on(mesh(dp=1), FLATTEN))})
    both = content(1, EMPTY | {"layout": member}, EMPTY | {"name": "f", "layout": member})
    files = listing(setting("tensors", 1, "shape", to=[0]), both)
    description = "Two tensors share a layout, and it fits only the first."
    yield Fault("second-tensor-misfit", "LAY-9", _LAYOUT, description, files)
    files = listing(_with_idle_buffer)
    description = "A buffer that no tensor uses has a mesh of 3 positions, for 1 rank."
    yield Fault("idle-buffer-too-large", "LAY-2", _LAYOUT, description, files)
    files = listing(setting("tensors", 0, "replica", to=1))
    yield Fault("no-such-replica", "LAY-10", _LAYOUT, "Replica 1 of 1 is to store it.", files)


def cases() -> Iterator[Case]:
    """A check can hold on one side of its bound, or just at it, and pass `faults`."""
    for cited, layouts in _relatives().items():
        variants = {name: _with_layout(4, layout) for name, layout in layouts.items()}
        refusal = steps.rejected(steps.request("validate"), *EITHER.split())
        description = f"Layouts break {cited} in each other way, and on each side of its bounds."
        name = f"full/invalid/breaches-of-{cited.lower()}"
        yield series(name, f"READ-1 {cited}", description, variants, refusal)


def _relatives() -> dict[str, dict[str, Json]]:
    """For the shape [0, 6], on four ranks."""
    dp, grid = mesh(dp=4), mesh(dp=2, tp=2)
    flat, two = ([0, 6], on(dp, FLATTEN)), ([2], on(dp, FLATTEN))
    pair, member = {"e": flat, "a": two}, bucket({"e": flat})[0]["steps"][-1]
    staged = {
        "e": ([0, 6], on(grid, FLATTEN)),
        "a": ([3], on(grid, split("tp", rule=[1, 2]), FLATTEN)),
    }
    return {
        "LAY-1": {
            "more-ranks": on(mesh([0, 1, 2], dp=2)),
            "more-ranks-with-a-repeat": on(mesh([0, 1, 1], dp=2)),
            "rank-twice-apart": on(mesh([0, 1, 0], dp=3)),
            "size-0": on(mesh(dp=4, tp=0)),
            "name-twice-apart": on({"axes": grid["axes"] + mesh(dp=1)["axes"]}),
            **{
                f"name-{n}": on(mesh(None, **{x: 4}))
                for n, x in enumerate(("1a", "a-b", "a\n", "\u00e9", "a" * 65))
            },
        },
        "LAY-2": {
            "mesh-too-small": on(mesh(dp=2)),
            "rank-far-outside": on(mesh([9], dp=1)),
            "first-rank-outside": on(mesh([4, 0], dp=2)),
            "explicit-rank-outside": {"ranks": [0, 4]},
            "explicit-rank-far-outside": {"ranks": [9]},
            "explicit-rank-twice": {"ranks": [1, 1]},
            "last-ranks-descend": {"ranks": [0, 2, 1]},
        },
        "LAY-3": {
            "own-after-pad": on(dp, pad(""), own("dp", 0)),
            "own-after-flatten": on(dp, FLATTEN, own("dp", 0)),
            "flatten-twice-apart": on(dp, FLATTEN, pad(""), FLATTEN),
            "member-without-flatten": on(dp, member),
            "step-after-member": on(dp, FLATTEN, member, pad("")),
        },
        "LAY-4": {
            "split-without-axis": on(dp, split("")),
            "own-without-axis": on(dp, own("", 0)),
            "twice-in-a-split": on(grid, split("dp dp")),
            "twice-in-a-pad": on(grid, pad("dp dp")),
            "owned-and-split": on(grid, own("dp", 0), split("tp dp")),
            "twice-around-a-pad": on(grid, split("dp"), pad(""), split("dp", 1)),
            "second-axis-unknown": on(grid, split("dp pp")),
            "buffer-axis-unknown": bucket(pair, axis="tp")[0],
        },
        "LAY-5": {
            "no-owner": on(dp, own("dp")),
            "owner-twice": on(dp, own("dp", 1, 0, 1)),
            "owner-far-outside": on(dp, own("dp", 9)),
            "first-owner-outside": on(dp, own("dp", 4, 0)),
            "last-owner-outside": on(dp, own("dp", 0, 4)),
        },
        "LAY-6": {
            "more-sizes": on(grid, split("dp", 1, rule=[3, 3, 0])),
            "sizes-with-parts": on(grid, split("dp", 1, rule=[3, 3], parts=2)),
            "sizes-with-sections": on(grid, split("dp", 1, rule=[3, 3], sections=[6])),
            "listed-section-after-flatten": on(dp, FLATTEN, split("dp", sections=[0])),
            "no-sections": on(dp, split("dp", sections=[])),
            "unknown-rule": on(dp, split("dp", rule="floor")),
            **{f"{x}-0": on(dp, split("dp", **{x: 0})) for x in ("unit", "parts", "sections")},
        },
        "LAY-7": {
            "dim-before-the-first": on(dp, split("dp", -3)),
            "dim-far-outside": on(dp, split("dp", 9)),
            "pad-dim-outside": on(dp, pad("", 2)),
            "dim-1-after-flatten": on(dp, FLATTEN, split("dp", 1)),
            "dim-minus-2-after-flatten": on(dp, FLATTEN, pad("", -2)),
            "sizes-run-over": on(grid, split("dp", 1, rule=[3, 4])),
            "sections-run-over": on(dp, split("dp", 1, sections=[3, 4])),
            "listed-sections-fall-short": on(dp, split("dp", 1, sections=[3, 2])),
            "even-with-a-rank-over": on(dp, split("dp", 1, rule="even")),
            "even-with-a-short-unit": on(grid, split("dp", 1, rule="even", unit=4)),
            "even-in-first-section": on(grid, split("dp", 1, rule="even", sections=[3, 3, 0])),
            "even-in-last-section": on(grid, split("dp", 1, rule="even", sections=[2, 1, 3])),
            "even-only-as-a-whole": on(grid, split("dp", 1, rule="even", sections=2)),
            "sizes-of-an-empty-view": on(grid, split("dp", rule=[1, 1])),
            "misfit-after-pad": on(grid, pad("", 1, multiple=7), split("dp", 1, rule="even")),
            "misfit-on-first-rank": on(grid, split("dp", 1, unit=4), split("tp", 1, rule=[1, 1])),
            "misfit-after-sizes": on(
                grid, split("dp", 1, rule=[4, 2]), split("tp", 1, rule=[2, 2])
            ),
            "misfit-on-middle-rank": on(
                mesh(dp=4, tp=1),
                pad("", 1, multiple=10),
                split("dp", 1, unit=4),
                split("tp", 1, rule="even", unit=4),
            ),
            **{f"{x}-0": on(dp, pad("", **{x: 0})) for x in ("multiple", "per_rank")},
        },
        "LAY-8": {
            "offsets-with-align": bucket(pair, offsets=[0, 0], align=2)[0],
            "length-without-offsets": bucket(pair, length=2)[0],
            "more-offsets": bucket(pair, offsets=[0, 0, 2])[0],
            "fewer-offsets": bucket(pair, offsets=[0])[0],
            "offsets-descend": bucket(pair, offsets=[2, 0])[0],
            "length-0": bucket(pair, offsets=[0, 0], length=0)[0],
            "past-length-on-last-rank": bucket(staged, offsets=[0, 0], length=1)[0],
            "overlap-on-last-rank": bucket(
                staged | {"b": ([1], staged["e"][1])}, offsets=[0, 0, 1]
            )[0],
            "empty-member-inside": bucket({"a": two, "e": flat}, offsets=[0, 1])[1],
            "member-on-other-mesh": bucket({"e": flat, "a": ([2], on(grid, FLATTEN))})[0],
            "member-does-not-fit": bucket(staged | {"a": ([4], staged["a"][1])})[0],
            **{
                f"{x}-0": bucket(pair, "dp", **{x: 0})[0] for x in ("align", "multiple", "per_rank")
            },
        },
    }


def _with_idle_buffer(body: Json) -> None:
    tables = Tables()
    tables.position(EMPTY["layout"])
    member = {"name": "a", "shape": [2], "layout": tables.position(on(mesh(dp=3), FLATTEN))}
    body.update(tables.members, buffers=[{"name": "bucket0", "members": [member]}])


def _with_layout(world_size: int, layout: Json) -> Files:
    return with_layout(content(world_size, EMPTY | {"layout": rows(world_size)}), layout)
