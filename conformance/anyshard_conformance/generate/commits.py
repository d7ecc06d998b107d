"""Writer-level cases on committing, overwriting and collecting garbage."""

from collections.abc import Iterator

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Storage, encode, under
from anyshard_conformance.generate import training
from anyshard_conformance.generate.kit import (
    SMALL,
    case,
    content,
    rows,
    stored,
    tensor,
)
from anyshard_conformance.steps import PATH, commit, inspect, rejected, save_part, save_parts

_NEXT = content(3, tensor("w", [5, 3], rows(3), first=50))
_THIRD = content(1, tensor("w", [5, 3], rows(1), first=100))
_GC = steps.request("gc")


def cases() -> Iterator[Case]:
    yield from _commits()
    yield from _collections()


def _commits() -> Iterator[Case]:
    saved = [*save_parts(SMALL), commit()]
    replacing = [*save_parts(_NEXT, "s2"), commit("s2", overwrite=True)]
    yield case(
        "writer/invalid/rank-missing",
        "COM-1",
        "A commit fails until the last rank has written.",
        {},
        save_part(SMALL, 0),
        rejected(commit(), "missing_rank"),
        inspect(None),
        save_part(SMALL, 1),
        commit(),
        inspect(SMALL),
    )
    yield case(
        "writer/valid/receipts",
        "COM-5",
        "The receipts are those that the ranks returned.",
        {},
        *save_parts(SMALL),
        commit(receipts="returned"),
        inspect(SMALL),
        optional=True,
    )
    yield case(
        "writer/invalid/other-receipts",
        "COM-5",
        "The receipts are of other parts.",
        {},
        *save_parts(SMALL),
        rejected(commit(receipts=["0" * 64] * 2), "conflict"),
        inspect(None),
        optional=True,
    )
    for name, action, code in (
        ("lost", "remove", "missing_object"),
        ("cut-short", "truncate", "corrupt"),
    ):
        yield case(
            f"writer/invalid/objects-{name}",
            "COM-6",
            "A damaged part does not replace a checkpoint.",
            stored(SMALL),
            *replacing[:-1],
            {action: f"{PATH}/s2/rank-00001/*/c.0"},
            rejected(replacing[-1], code),
            inspect(SMALL),
        )
    unsealed = {
        key: data for key, data in stored(SMALL).items() if "/rank-" in key or "/decl" in key
    }
    yield case(
        "writer/valid/parts-of-another-writer",
        "COM-7",
        "Another implementation wrote the parts.",
        unsealed,
        commit(),
        inspect(SMALL),
    )
    yield case(
        "writer/valid/overwrite",
        "COM-7 COM-10 GC-3",
        "The old save stands until the new one is committed, and other files are left alone.",
        stored(SMALL) | {f"{PATH}/notes.txt": b"mine", f"{PATH}/s1/notes.txt": b"mine"},
        *replacing[:-1],
        inspect(SMALL),
        replacing[-1],
        inspect(_NEXT),
        {"present": f"{PATH}/notes.txt"},
        {"present": f"{PATH}/s1/notes.txt"},
    )
    yield case(
        "writer/invalid/overwrite-not-asked",
        "COM-8",
        "A checkpoint is already there.",
        stored(SMALL),
        *replacing[:-1],
        rejected(commit("s2"), "exists"),
        inspect(SMALL),
    )
    yield case(
        "writer/invalid/overwrite-other-zarr",
        "COM-8",
        "Some other Zarr group is there.",
        unsealed | {f"{PATH}/zarr.json": b'{"zarr_format": 3, "node_type": "group"}'},
        rejected(commit(overwrite=True), "exists", "not_a_checkpoint"),
    )
    yield case(
        "writer/invalid/overwrite-next-major",
        "COM-8 VER-1",
        "A checkpoint of version 2.0 is there.",
        stored(SMALL, root=lambda root: root.update(version="2.0")),
        *replacing[:-1],
        rejected(replacing[-1], "exists", "unsupported_version"),
        {"absent": f"{PATH}/s2/zarr.json"},
    )
    yield case(
        "writer/invalid/commit-replaced",
        "COM-9",
        "A commit is repeated after another save has replaced it.",
        {},
        *saved,
        *replacing,
        rejected(commit(overwrite=True), "conflict", "missing_rank"),
        inspect(_NEXT),
    )
    yield case(
        "writer/valid/commit-again",
        "COM-9",
        "A commit is repeated, and then finished after a crash.",
        {},
        *saved,
        commit(),
        inspect(SMALL),
        {"remove": f"{PATH}/zarr.json"},
        commit(),
        inspect(SMALL),
    )
    yield case(
        "writer/invalid/commit-overtaken",
        "COM-9 COM-7",
        "A commit stopped before the root, and another save was committed since.",
        {},
        *saved,
        {"remove": f"{PATH}/zarr.json"},
        *replacing,
        rejected(commit(overwrite=True), "conflict"),
        inspect(_NEXT),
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


def _collections() -> Iterator[Case]:
    yield case(
        "writer/valid/gc-abandoned",
        "GC-1 GC-2 GC-3",
        "An abandoned save is collected, and then cannot commit, even if its writer goes on.",
        stored(SMALL) | {f"{PATH}/s2/notes.txt": b"mine", f"{PATH}/logs/run.txt": b"mine"},
        save_part(_THIRD, 0, "s2"),
        _GC,
        {"absent": f"{PATH}/s2/rank-*/**/*"},
        {"present": f"{PATH}/s2/notes.txt"},
        {"present": f"{PATH}/logs/run.txt"},
        save_part(_THIRD, 0, "s2") | {"rejected": ["conflict", "exists"]},
        rejected(commit("s2", overwrite=True), "conflict"),
        inspect(SMALL),
        optional=True,
    )
    old = stored(_THIRD, Storage(save="s0"))
    yield case(
        "writer/valid/gc-replaced",
        "GC-1",
        "A crash left the replaced save, which is collected.",
        old | stored(SMALL),
        _GC,
        {"absent": f"{PATH}/s0/**/*"},
        inspect(SMALL),
        optional=True,
    )
    yield case(
        "writer/valid/gc-during-commit",
        "GC-1",
        "A save with a manifest and no root can still commit.",
        {},
        *save_parts(SMALL),
        commit(),
        {"remove": f"{PATH}/zarr.json"},
        _GC,
        commit(),
        inspect(SMALL),
        optional=True,
    )
    files = stored(SMALL, root=lambda root: root.update(save="s3"))
    yield case(
        "writer/invalid/gc-damaged-root",
        "GC-1",
        "One flipped bit makes the only save look dead.",
        files,
        rejected(_GC, "missing_object"),
        {"present": f"{PATH}/s1/rank-00000/a0/c.0"},
        optional=True,
    )
