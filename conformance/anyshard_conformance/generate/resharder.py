"""Resharder-level cases in which tensors keep their steps, or cannot."""

from collections.abc import Iterator

from anyshard_conformance import oracle, steps
from anyshard_conformance.cases import Case
from anyshard_conformance.content import entry, inherited
from anyshard_conformance.encoder import encode, under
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
    mesh,
    on,
    own,
    pad,
    rows,
    split,
    stored,
    stored_delta,
)
from anyshard_conformance.oracle import Json


def cases() -> Iterator[Case]:
    three = mesh(dp=3)
    sized = laid_out(SMALL, 2, rows(2, rule=[1, 4]))
    owned = laid_out(SMALL, 2, on(mesh(dp=2), own("dp", 1)))
    placed = _in_buffer(2, offsets=[2])
    for name, cited, description, saved, new_mesh, target in (
        (
            "steps-kept",
            "RES-2",
            "A split follows its axis.",
            SMALL,
            three,
            laid_out(SMALL, 3, rows(3)),
        ),
        (
            "padding-recomputed",
            "RES-2",
            "Padding follows its axis.",
            training.padded_vocabulary(2),
            mesh(tp=3),
            training.padded_vocabulary(3),
        ),
        (
            "buffer-recomputed",
            "RES-2",
            "A buffer's offsets and cuts follow the mesh.",
            training.distributed_optimizer(3, 1),
            mesh(dp=2, tp=2),
            training.distributed_optimizer(2, 2),
        ),
        (
            "owners-kept",
            "RES-2",
            "An owner's axis keeps its size.",
            owned,
            mesh(dp=2, tp=2),
            laid_out(SMALL, 4, on(mesh(dp=2, tp=2), own("dp", 1))),
        ),
        (
            "replicas-fewer",
            "RES-2",
            "Replica 1 stored the tensor, and now there is only one.",
            content(2, W | {"layout": on(mesh(dp=2)), "replica": 1}),
            mesh(dp=1),
            laid_out(SMALL, 1, on(mesh(dp=1))),
        ),
        (
            "rank-values-spread",
            "RES-4",
            "One part has three ranks' values, which go to two parts.",
            training.values(1),
            mesh(dp=2),
            training.values(2),
        ),
        (
            "rank-values-kept",
            "RES-4",
            "Three ranks' values survive on one rank.",
            training.values(3),
            mesh(dp=1),
            training.values(1),
        ),
    ):
        yield case(
            f"resharder/valid/{name}", cited, description, stored(saved), *_onto(new_mesh, target)
        )
    yield case(
        "resharder/valid/delta",
        "RES-1 MOD-8",
        "A delta stays a delta on the same base.",
        stored_delta(training.delta(2), training.BASE),
        *_onto(three, training.delta(3), "far/away"),
    )

    still = content(2, inherited(training.BASE["tensors"][0]) | {"trainable": True})
    yield case(
        "resharder/valid/delta-entries",
        "RES-1",
        "An inherited tensor's entry stays as it is.",
        stored_delta(still, training.BASE),
        *_onto(three, still | {"world_size": 3}),
    )
    yield case(
        "resharder/valid/delta-without-inheritance",
        "RES-1",
        "A delta inherits nothing. It is still a delta, so the result cannot replace the base.",
        stored_delta(SMALL, training.BASE),
        *_onto(three, laid_out(SMALL, 3, rows(3))),
        steps.rejected(_onto(three, None, "base", overwrite=True)[0], "invalid_argument"),
        {"kept": "base"},
    )
    yield case(
        "resharder/invalid/delta-over-its-base",
        "COM-14",
        "The destination is the delta's base.",
        stored_delta(training.delta(2), training.BASE),
        steps.rejected(_onto(three, None, "base", overwrite=True)[0], "invalid_argument"),
        {"kept": "base"},
    )
    yield case(
        "resharder/valid/choices-not-needed",
        "RES-2 RES-3",
        "A rule and an alignment are named, and nothing needs either. All settings stay.",
        stored(_settled(1)),
        *_onto(mesh(dp=3, tp=2), _settled(3), rule="balanced", align=8),
    )

    anyhow = content(3, entry(W) | {"data": W["data"]})
    for name, description, saved, choice, target in (
        (
            "rule-named",
            "A rule replaces explicit sizes.",
            sized,
            {"rule": "balanced"},
            laid_out(SMALL, 3, rows(3, rule="balanced")),
        ),
        (
            "alignment-named",
            "An alignment replaces explicit offsets.",
            placed,
            {"align": 4},
            _in_buffer(3, align=4),
        ),
        (
            "new-owners",
            "The resharder may choose any new owner.",
            owned,
            {"rebalance": True},
            anyhow,
        ),
    ):
        taken = _onto(three, target, **choice)
        yield case(
            f"resharder/valid/{name}", "RES-3", description, stored(saved), *taken, optional=True
        )

    refused, grid = ("RES-3", "resize_refused"), mesh(dp=2, tp=1)
    for name, (cited, code), description, saved, new_mesh in (
        ("axis-lacking", refused, "The new mesh lacks a step's axis.", SMALL, mesh(tp=2)),
        (
            "pad-axis-lacking",
            refused,
            "The new mesh lacks an axis that only a pad names.",
            laid_out(SMALL, 2, on(grid, pad("tp"))),
            three,
        ),
        (
            "owners-of-joined-axes",
            refused,
            "The second of an owner's two axes changes size.",
            laid_out(SMALL, 2, on(grid, own("dp tp", 1))),
            mesh(dp=2, tp=2),
        ),
        (
            "offsets-of-cut-member",
            refused,
            "An axis that cuts the second member of a flat buffer with offsets changes size.",
            laid_out(
                SMALL,
                2,
                bucket(
                    {"w": ([5, 3], on(grid, FLATTEN)), "v": ([2], on(grid, split("tp"), FLATTEN))},
                    offsets=[0, 16],
                )[0],
            ),
            mesh(dp=2, tp=2),
        ),
        ("owners", refused, "An owner's axis changes size.", owned, three),
        ("explicit-sizes", refused, "The axis of listed sizes changes size.", sized, three),
        ("explicit-offsets", refused, "The axis of explicit offsets changes size.", placed, three),
        (
            "listed-ranks",
            refused,
            "A mesh lists its ranks, and the job grows.",
            laid_out(SMALL, 2, on(mesh([1], dp=1))),
            three,
        ),
        (
            "explicit-regions",
            refused,
            "Regions follow no formula, and the job grows.",
            laid_out(SMALL, 2, explicit((1, [[[0, 5]], [[0, 3]]]))),
            three,
        ),
        (
            "even-with-remainder",
            ("RES-2 LAY-7", "invalid_layout"),
            "Three ranks cannot share five rows evenly.",
            laid_out(SMALL, 1, rows(1, rule="even")),
            three,
        ),
    ):
        taken = [steps.rejected(_onto(new_mesh, None)[0], code), steps.inspect(None, "result")]
        yield case(f"resharder/invalid/{name}", cited, description, stored(saved), *taken)
    damaged = stored(SMALL, index=lambda index: index["crcs"].reverse())
    yield case(
        "resharder/invalid/damaged-source",
        "CORE-4 RES-1",
        "Damage is not given fresh checksums.",
        damaged,
        steps.rejected(_onto(three, None)[0], "corrupt"),
        steps.inspect(None, "result"),
    )
    yield case(
        "resharder/invalid/destination-taken",
        "COM-8",
        "The destination is the source.",
        stored(SMALL),
        steps.rejected(_onto(three, None, steps.PATH)[0], "exists"),
        steps.inspect(SMALL),
    )
    old, notes = under("result", encode(training.BASE)), {"result/notes.txt": b"mine"}
    wanted = laid_out(SMALL, 3, rows(3))
    yield case(
        "resharder/valid/overwrite",
        "COM-8 GC-3",
        "The destination is replaced once that is asked for, and other files there stay.",
        stored(SMALL) | old | notes,
        steps.rejected(_onto(three, None)[0], "exists"),
        {"kept": "result"},
        *_onto(three, wanted, overwrite=True),
        {"kept": "result/notes.txt"},
    )
    yield case(
        "resharder/valid/beside-other-files",
        "GC-3",
        "The destination holds other files. They stay, and are no obstacle to an overwrite.",
        stored(SMALL) | notes | under("other", notes),
        _onto(three, None, "other/result")[0] | {"rejected": ["exists"]},
        *_onto(three, wanted, overwrite=True),
        {"kept": "other"},
        {"kept": "result"},
    )


def _onto(new_mesh: Json, target: Json, destination: str = "result", **choices: Json) -> list[Json]:
    size = len(oracle.ranks_of(new_mesh))
    members = {"destination": destination, "world_size": size, "mesh": new_mesh} | choices
    return [steps.request("reshard", **members), steps.inspect(target, destination)]


def _settled(dp: int) -> Json:
    grid = mesh(dp=dp, tp=2)
    members = {"w": (W["shape"], on(grid, FLATTEN))}
    layouts = (
        on(grid, split("tp", rule=[1, 4])),
        on(grid, split("dp", parts=3)),
        *bucket(members, "tp", offsets=[1], length=18),
        *bucket(members, "dp", align=4, multiple=7, per_rank=2),
    )
    return content(2 * dp, *(W | {"name": f"w{n}", "layout": x} for n, x in enumerate(layouts)))


def _in_buffer(n: int, **settings: Json) -> Json:
    return laid_out(SMALL, n, *bucket({"w": (W["shape"], on(mesh(dp=n), FLATTEN))}, **settings))
