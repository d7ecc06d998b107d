"""Writer-level cases on committing a delta."""

from collections.abc import Iterator

from anyshard_conformance.cases import Case
from anyshard_conformance.content import inherited
from anyshard_conformance.encoder import Storage, base_pin, encode, under
from anyshard_conformance.generate import training
from anyshard_conformance.generate.kit import (
    ROOT,
    case,
    content,
    mesh,
    on,
    rows,
    setting,
    stored,
    tensor,
    uncommitted,
    without,
)
from anyshard_conformance.steps import PATH, commit, inspect, rejected, save_part, save_parts


def cases() -> Iterator[Case]:
    embed = tensor(
        "embed", [2], rows(1), trainable=True, aliases=["head", "tied"], attributes={"a": 1}
    )
    base = encode(content(1, embed, tensor("unused", [1], rows(1))))
    head = tensor("head", [2], rows(1), first=9)
    frozen = inherited(embed) | {"trainable": False, "aliases": ["tied"]}
    on_delta = encode(content(1, inherited(embed)), base=base_pin(base))
    yield case(
        "writer/valid/delta-entries",
        "COM-12 MOD-8",
        "An inherited tensor is not trained, and gives up the name that the delta stores.",
        under("base", base),
        save_part(content(1, head), 0),
        commit(base="base", inherit=["embed"]),
        inspect(content(1, frozen, head)),
        optional=True,
    )
    copied = tensor("copied", [2], on(mesh(dp=2)), replica=1, aliases=["shared", "own"])
    taker = tensor("v", [2], rows(1), aliases=["shared", "taken"])
    yield case(
        "writer/valid/delta-aliases",
        "COM-12 MOD-8",
        "The delta's aliases come first. A base's replica is dropped, and no flag is added.",
        under("base", encode(content(2, copied, tensor("taken", [2], rows(2))))),
        save_part(content(1, taker), 0),
        commit(base="base", inherit=["own", "taken"]),
        inspect(content(1, taker, inherited(copied) | {"aliases": ["own"]})),
        optional=True,
    )
    sealed = encode(
        content(1, inherited(embed) | {"trainable": False}), base=base_pin(base, "../x")
    )
    for name, cited, description, files, step, code in (
        (
            "of-unknown-tensor",
            "MOD-8",
            "The base has no such tensor.",
            under("base", base) | uncommitted(stored(content(1))),
            commit(base="base", inherit=["embed", "x"]),
            "unknown_tensor",
        ),
        (
            "losing-an-alias",
            "MOD-8",
            "The delta stores a tied weight without one of its names.",
            under("base", base) | uncommitted(stored(content(1, embed | {"aliases": ["head"]}))),
            commit(base="base", inherit=["embed"]),
            "base_mismatch",
        ),
        (
            "over-its-base",
            "COM-14",
            "The delta would replace its own base.",
            stored(content(1, embed), Storage(save="s0")) | uncommitted(stored(content(1))),
            commit(base=PATH, inherit=["embed"], overwrite=True),
            "invalid_argument",
        ),
        (
            "sealed-with-other-locator",
            "COM-9",
            "The manifest that is there has another locator.",
            under("base", base) | without(under(PATH, sealed), ROOT),
            commit(base="base", inherit=["embed"]),
            "conflict",
        ),
    ):
        taken = rejected(step, code), {"kept": PATH}
        yield case(f"writer/invalid/delta-{name}", cited, description, files, *taken, optional=True)
    announced = stored(content(1, head), declaration=setting("features", to=["base"]))
    yield case(
        "writer/valid/delta-announced",
        "COM-12 DOC-4",
        "A declaration lists `base` already, and the root lists it once.",
        under("base", base) | uncommitted(announced),
        commit(base="base", inherit=["embed"]),
        inspect(content(1, frozen, head)),
        optional=True,
    )
    yield case(
        "writer/invalid/delta-on-delta",
        "MOD-8",
        "The base is a delta itself.",
        under("base", base) | under("middle", on_delta),
        save_part(content(1), 0),
        rejected(commit(base="middle", inherit=["embed"]), "base_mismatch"),
        inspect(None),
        optional=True,
    )
    delta = training.delta(2)
    yield case(
        "writer/valid/delta",
        "MOD-8 DOC-4",
        "Only the adapter is stored, against a pinned base.",
        under("base", encode(training.BASE)),
        *save_parts(delta),
        commit(base="base", inherit=["frozen"]),
        inspect(delta),
        optional=True,
    )
