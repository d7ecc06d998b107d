"""Full-level cases: regions, mismatched arrays, deltas, per-rank values, validation."""

from collections.abc import Iterator

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.content import inherited
from anyshard_conformance.encoder import Storage, base_pin, encode, under
from anyshard_conformance.generate import training
from anyshard_conformance.generate.kit import (
    FLATTEN,
    SMALL,
    W,
    bucket,
    case,
    content,
    explicit,
    laid_out,
    listing,
    mesh,
    on,
    own,
    pad,
    rows,
    setting,
    split,
    stored,
    stored_delta,
    tensor,
    with_array,
)
from anyshard_conformance.generate.readers import bad_layouts, bad_models, bad_storage, damage
from anyshard_conformance.oracle import Json


def cases() -> Iterator[Case]:
    yield from _loads()
    yield from _deltas()
    yield from _rank_values()
    yield from _validations()
    yield from _leeway()


def _validations() -> Iterator[Case]:
    wanted = ("flipped-payload", "stale-object", "no-object-of-zeros", "changed-index")
    for name, cited, codes, description, files in (
        *(fault for fault in damage.faults() if fault.name in wanted),
        *bad_models.faults(),
        *bad_layouts.faults(),
        *bad_storage.faults(),
    ):
        step = steps.rejected(steps.request("validate"), *codes.split())
        yield case(f"full/invalid/{name}", f"READ-1 {cited}", description, files, step)


def _leeway() -> Iterator[Case]:
    """What a strict validator might refuse, and may not."""

    def with_unused(listed: Json) -> None:
        listed["meshes"] += [mesh(dp=3), mesh([7, 5], dp=2), mesh(dp=2)]
        listed["layouts"] += [{"ranks": [1, 0]}, {"ranks": [5]}, listed["layouts"][0]]
        listed["layouts"].append({"mesh": 1, "steps": [split("dp", 9, rule="even")]})

    yield case(
        "full/valid/unused-table-entries",
        "LAY-2",
        "Meshes and layouts that no tensor uses need not fit the world, or be distinct.",
        listing(with_unused, SMALL),
        steps.request("validate"),
        steps.read(W),
    )
    flat = [2], on(mesh(dp=1), pad(""), FLATTEN)
    aligned = content(1, tensor("w", [2], bucket({"w": flat}, align=4)[0]))

    def respelt(listed: Json) -> None:
        listed["layouts"][-1]["steps"][0] = {"step": "pad", "dim": 0, "multiple": 1}
        listed["layouts"][-1]["mesh"] = 1
        listed["meshes"].append(listed["meshes"][0] | {"future": True})

    yield case(
        "full/valid/member-in-other-words",
        "LAY-9 LAY-12",
        "A tensor spells out other defaults than its member, and has its own copy of the mesh.",
        listing(respelt, aligned),
        steps.request("validate"),
    )
    whole = steps.load(aligned, 0)
    yield case(
        "full/valid/flat-array-without-end-padding",
        "READ-3",
        "A flat array stops at its last member.",
        stored(aligned),
        with_array(whole, shape=[2], data="eeee") | {"accepted": {"arrays": ["0102"]}},
        optional=True,
    )
    stage = laid_out(SMALL, 3, *bucket({"w": (W["shape"], on(mesh([2, 0], dp=2), FLATTEN))}))
    outside = with_array(steps.load(stage, 0), shape=[0], data="")
    yield case(
        "full/valid/flat-array-outside-mesh",
        "READ-2",
        "A rank that is outside a flat buffer's mesh has an empty flat array.",
        stored(SMALL),
        {"request": outside["request"] | {"rank": 1}, "accepted": {"arrays": [""]}},
    )
    yield case(
        "full/invalid/flat-array-with-some-padding",
        "READ-3",
        "A flat array stops inside the padding at its end.",
        stored(aligned),
        steps.rejected(with_array(whole, shape=[3], data="eeeeee"), "mismatch"),
    )
    yield case(
        "full/invalid/empty-folder",
        "CORE-1",
        "The location is a folder with nothing in it.",
        {"checkpoint/a.txt": b""},
        {"remove": "checkpoint/a.txt"},
        steps.rejected(steps.read(W), "not_a_checkpoint"),
    )


def _loads() -> Iterator[Case]:
    files, grid = stored(SMALL), mesh(pp=2, tp=2)
    layout = on(grid, own("pp", 1), pad("tp", 1), split("tp", 1))
    yield case(
        "full/valid/view-shapes",
        "READ-2",
        "A new array has the view's shape, or shape [0] on a rank that is not a holder.",
        files,
        *(steps.read_view(W, layout, rank) for rank in range(4)),
        steps.read_view(W, rows(8), 7),
        steps.read_view(W, on(mesh([1], dp=1)), 0),
    )
    regions = explicit((0, [[[4, 5], [0, 2]], [[1, 3]]], [1, 6]), (0, [[[2, 4]], [[0, 1]]]))
    yield case(
        "full/valid/any-region",
        "READ-2 LAY-11",
        "Regions that no layout gives are loaded.",
        files,
        steps.load(laid_out(SMALL, 1, regions), 0),
    )
    yield case(
        "full/valid/scattered-storage",
        "READ-2 ARR-2",
        "Compressed chunks and pieces lie in reverse, with gaps.",
        stored(SMALL, Storage(3, 2, "zstd", scattered=True)),
        *steps.load_all(laid_out(SMALL, 3, rows(3))),
        steps.request("validate"),
    )
    tied = training.tied(2)
    head = content(1, tied["tensors"][0] | {"name": "head", "layout": rows(1)})
    yield case(
        "full/valid/load-by-alias",
        "READ-2 MOD-1",
        "An array is filled by its tensor's other name.",
        stored(tied),
        steps.load(head, 0),
    )
    state = training.optimizer_state(1)
    target = training.optimizer_state(3)
    singly = (content(3, each) for each in target["tensors"] if each["role"] == "optimizer")
    yield case(
        "full/valid/unsharded-state-into-shards",
        "READ-2 MOD-3",
        "Optimizer state that one rank saved whole goes into a shard, one tensor at a time.",
        stored(state),
        *(steps.load(each, 1) for each in singly),
    )

    v = tensor("v", [2], rows(2))
    for name, description, wrong, codes in (
        ("other-shape", "has another shape", tensor("w", [7, 3], rows(2)), ["mismatch"]),
        (
            "transposed",
            "has the right size and another shape",
            tensor("w", [5, 3], on(mesh(dp=1))) | {"shape": [3, 5]},
            ["mismatch"],
        ),
        ("other-dtype", "has another dtype of the same width", W | {"dtype": "int8"}, ["mismatch"]),
        ("other-carrier", "is float8 for uint8", W | {"dtype": "float8_e5m2"}, ["mismatch"]),
        ("other-name", "was never saved", W | {"name": "x"}, ["mismatch", "unknown_tensor"]),
    ):
        step = steps.rejected(steps.load(content(2, v, wrong), 0), *codes) | {"unchanged": True}
        description = f"The second array {description}, so the first is left as it was."
        yield case(
            f"full/invalid/target-{name}", "READ-3", description, stored(content(2, v, W)), step
        )
    flat = on(mesh(dp=1), FLATTEN)
    members = bucket({"v": ([2], flat), "w": (W["shape"], flat)})
    step = steps.load(laid_out(content(1, v, W), 1, *members), 0)
    yield case(
        "full/invalid/target-flat-dtype",
        "READ-3",
        "The second member of a flat array was saved with another dtype.",
        stored(content(2, v, W | {"dtype": "int8"})),
        steps.rejected(step, "mismatch") | {"unchanged": True},
    )
    twice = laid_out(SMALL, 1, explicit((0, [[[0, 2], [1, 3]], [[0, 3]]])))
    yield case(
        "full/invalid/target-overlaps-itself",
        "LAY-11",
        "A region that is asked for has row 1 twice.",
        files,
        steps.rejected(steps.load(twice, 0), "invalid_layout"),
    )
    misfit = steps.request("read", name="w", layout=rows(2, rule="even"), rank=0)
    yield case(
        "full/invalid/target-does-not-fit",
        "LAY-7",
        "An even split is asked of five rows.",
        files,
        steps.rejected(misfit, "invalid_layout"),
    )


def _deltas() -> Iterator[Case]:
    base, delta = training.BASE, training.delta(1)
    frozen = delta["tensors"][0]
    yield case(
        "full/valid/delta",
        "READ-4 MOD-8",
        "A delta and its base load as one, in any layout.",
        stored_delta(delta, base),
        steps.describe(delta),
        *steps.load_all(laid_out(delta, 3, rows(3))),
        steps.request("validate"),
    )
    yield case(
        "full/valid/base-moved",
        "READ-4",
        "The user says where the base is now, and another checkpoint is where it was.",
        stored_delta(delta, base, at="moved") | under("base", encode(SMALL)),
        *steps.read_all(delta, base="moved"),
    )
    roundabout = {"manifest": setting("base", "locator", to="../none/../base")}
    yield case(
        "full/valid/locator-followed",
        "READ-4",
        "A locator passes through a folder that is not there, and starts behind a symbolic link.",
        stored_delta(delta, base, roundabout),
        steps.read(frozen),
        {"link": "runs/latest", "to": steps.PATH},
        steps.read(frozen, path="runs/latest"),
    )

    def on_base(files: Json, *tensors: Json) -> Json:
        body = encode(content(1, *tensors), base=base_pin(files))
        return under(steps.PATH, body) | under("base", files)

    retrained = encode(content(2, tensor("frozen", [5], rows(2), first=9)))
    elder = encode(base)
    middle = encode(content(1, frozen), base=base_pin(elder, "../elder"))
    for name, cited, description, files in (
        ("base-absent", "READ-4", "The base is not there.", stored_delta(delta, base, at="moved")),
        (
            "base-replaced",
            "READ-4",
            "Another checkpoint is where the base was.",
            stored_delta(delta, base) | under("base", retrained),
        ),
        (
            "base-lacks-tensor",
            "READ-4",
            "The base has no such tensor.",
            on_base(encode(SMALL), frozen),
        ),
        (
            "base-has-other-shape",
            "READ-4",
            "The base's tensor has another shape.",
            on_base(elder, inherited(tensor("frozen", [5, 1], None))),
        ),
        (
            "base-has-other-dtype",
            "READ-4",
            "The base's tensor has another dtype.",
            on_base(elder, frozen | {"dtype": "int8"}),
        ),
        (
            "base-has-other-carrier",
            "READ-4",
            "The base has uint8 for float8.",
            on_base(elder, frozen | {"dtype": "float8_e5m2"}),
        ),
        (
            "base-has-only-alias",
            "READ-4",
            "The base has the name only as another tensor's alias.",
            on_base(encode(content(1, tensor("x", [5], rows(1), aliases=["frozen"]))), frozen),
        ),
        (
            "base-is-a-delta",
            "MOD-8",
            "The base has a base.",
            on_base(middle, frozen) | under("elder", elder),
        ),
    ):
        step = steps.rejected(steps.read(frozen), "base_mismatch")
        yield case(f"full/invalid/{name}", cited, description, files, step)
    yield case(
        "full/invalid/base-not-announced",
        "DOC-4",
        "The root of a delta does not list the feature.",
        stored_delta(delta, base, {"root": setting("features", to=[])}),
        steps.rejected(steps.request("validate"), "invalid_document"),
    )


def _rank_values() -> Iterator[Case]:
    def asked(rank: int, world_size: int, values: Json = None) -> Json:
        step = steps.request("rank_values", rank=rank, world_size=world_size)
        return step | {"accepted": {"values": values}}

    body = training.values(2)
    yield case(
        "full/valid/rank-values",
        "READ-5",
        "Two parts carry the values of three ranks.",
        stored(body),
        *(asked(rank, 3, each) for rank, each in enumerate(body["rank_values"])),
    )
    yield case(
        "full/valid/no-rank-values",
        "READ-5",
        "With no per-rank values, any job may load.",
        stored(SMALL),
        asked(4, 5, {}),
    )
    yield case(
        "full/invalid/rank-values-resized",
        "READ-5",
        "A smaller and a larger job ask for per-rank values, and have not chosen how.",
        stored(body),
        *(steps.rejected(asked(0, size), "resize_refused") for size in (2, 8)),
    )
