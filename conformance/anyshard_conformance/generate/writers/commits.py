"""Writer-level cases on committing and overwriting."""

from collections.abc import Iterator

from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Files, Storage, digest
from anyshard_conformance.generate.kit import (
    MANIFEST,
    ROOT,
    SMALL,
    case,
    content,
    flipped,
    replacing,
    rows,
    series,
    setting,
    stored,
    tensor,
    uncommitted,
    without,
)
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import PATH, commit, inspect, rejected, save_part, save_parts

_NEXT = content(3, tensor("w", [5, 3], rows(3), first=50))


def cases() -> Iterator[Case]:
    yield from _commits()
    yield from _faulty_parts()


def _commits() -> Iterator[Case]:
    saved = [*save_parts(SMALL), commit()]
    overwrite = [*save_parts(_NEXT, "s2"), commit("s2", overwrite=True)]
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
            *overwrite[:-1],
            {action: f"{PATH}/s2/rank-00001/*/c.0"},
            rejected(overwrite[-1], code),
            inspect(SMALL),
        )
    unsealed = without(stored(SMALL), ROOT, MANIFEST)
    yield case(
        "writer/valid/parts-of-another-writer",
        "COM-7",
        "Another implementation wrote the parts.",
        unsealed,
        commit(),
        inspect(SMALL, replaces=None),
    )

    def newer(declaration: Json) -> None:
        declaration.update(version="1.1", future=[1.5])
        declaration["tensors"][0]["future"] = None

    yield case(
        "writer/valid/parts-of-later-minor",
        "COM-12 VER-3",
        "The parts were written in version 1.1, with members that 1.0 does not know.",
        without(stored(SMALL, declaration=newer, part=setting("future", to=1)), ROOT, MANIFEST),
        commit(),
        inspect(SMALL),
    )
    yield case(
        "writer/valid/root-locked",
        "WRI-8",
        "Other commits hold the root's lock, and this one waits for them.",
        stored(SMALL),
        *overwrite[:-1],
        commit("s2", overwrite=True, shared=True) | {"while_locked": True},
        inspect(_NEXT),
        optional=True,
    )
    waiting = commit("s2", overwrite=True, shared=True)
    yield case(
        "writer/valid/root-changed-under-lock",
        "WRI-8 COM-7",
        "Another commit changes the root while this one waits for the lock.",
        stored(SMALL),
        *overwrite[:-1],
        waiting | {"while_locked": "rewrite", "rejected": ["conflict"]},
        optional=True,
    )
    yield case(
        "writer/invalid/commit-of-no-save-id",
        "WRI-1",
        "A commit's save id is malformed.",
        {},
        *(rejected(commit(each), "invalid_argument") for each in ("S1", "s.1", "../s1")),
    )
    yield case(
        "writer/valid/overwrite",
        "COM-7 COM-10 GC-3",
        "The old save stands until the new one is committed, and other files are left alone.",
        stored(SMALL) | {f"{PATH}/notes.txt": b"mine", f"{PATH}/s1/notes.txt": b"mine"},
        *overwrite[:-1],
        inspect(SMALL),
        overwrite[-1],
        inspect(_NEXT, replaces=digest(stored(SMALL)[ROOT])),
        {"present": f"{PATH}/notes.txt"},
        {"present": f"{PATH}/s1/notes.txt"},
    )
    yield case(
        "writer/invalid/overwrite-not-asked",
        "COM-8",
        "A checkpoint is already there.",
        stored(SMALL),
        *overwrite[:-1],
        rejected(commit("s2"), "exists"),
        rejected(commit("s2", overwrite=False), "exists"),
        {"absent": f"{PATH}/s2/zarr.json"},
        inspect(SMALL),
    )
    yield case(
        "writer/invalid/overwrite-other-zarr",
        "COM-8",
        "Some other Zarr group is there.",
        unsealed | {ROOT: b'{"zarr_format": 3, "node_type": "group"}'},
        rejected(commit(overwrite=True), "exists", "not_a_checkpoint"),
    )
    yield case(
        "writer/invalid/overwrite-next-major",
        "COM-8 VER-1",
        "A checkpoint of version 2.0 is there.",
        stored(SMALL, root=lambda root: root.update(version="2.0")),
        *overwrite[:-1],
        rejected(overwrite[-1], "exists", "unsupported_version"),
        {"absent": f"{PATH}/s2/zarr.json"},
    )
    yield case(
        "writer/invalid/commit-replaced",
        "COM-9",
        "A commit is repeated after another save has replaced it.",
        {},
        *saved,
        *overwrite,
        rejected(commit(overwrite=True), "conflict", "missing_rank"),
        inspect(_NEXT),
    )
    yield case(
        "writer/invalid/commit-overtaken",
        "COM-9 COM-7",
        "A commit stopped before the root, and another save was committed since.",
        {},
        *saved,
        {"remove": ROOT},
        *overwrite,
        rejected(commit(overwrite=True), "conflict"),
        inspect(_NEXT),
    )


def _faulty_parts() -> Iterator[Case]:
    """Each fault is in each place in turn, and none may cost the checkpoint that is there."""
    body = content(3, tensor("v", [3], rows(3), "int8"), tensor("w", [6], rows(3)))
    old, storage = stored(content(1), Storage(save="s0")), Storage(1, 1)

    def written(last: Json = body, **edits: Json) -> Files:
        ordinary = stored(body, storage)
        return uncommitted(ordinary, ordinary, stored(last, storage, **edits))

    good = written(declaration=setting("values", to={"v": 2}))
    first, last = (key for key in good if "/declaration-" in key)
    folder = f"{PATH}/s1/rank-00002"
    names = [key.removeprefix(f"{folder}/") for key in good if key.startswith(folder)]
    inner = {name.replace("/", "-"): f"{folder}/{name}" for name in names if "/" in name}
    sized = {label: key for label, key in inner.items() if "/c." in key}
    part, newer = f"{folder}/zarr.json", setting("version", to="2.0")
    for name, cited, codes, description, variants in (
        (
            "any-rank-missing",
            "COM-1",
            "missing_rank",
            "One rank's part is absent, or all are.",
            {f"rank-{r}": without(good, f"{PATH}/s1/rank-0000{r}/zarr.json") for r in range(3)}
            | {"all": {}},
        ),
        (
            "rank-beyond-world",
            "COM-2",
            "disagreement",
            "A part's rank is not below the world size.",
            {
                f"rank-{r}": good | {part.replace("02", f"0{r}"): _as_rank(good[part], r)}
                for r in (3, 5)
            },
        ),
        (
            "any-object-lost",
            "COM-6",
            "missing_object",
            "An object of the last rank is absent.",
            {label.removesuffix(".json"): without(good, key) for label, key in inner.items()},
        ),
        (
            "any-object-longer",
            "COM-6",
            "corrupt",
            "An object of the last rank has gained a byte.",
            {label: good | {key: good[key] + b"\0"} for label, key in sized.items()},
        ),
        (
            "declaration-changed",
            "COM-13 DOC-3",
            "corrupt",
            "A declaration is still valid, but no longer has the digest in its key.",
            {
                "first": good | {first: good[first] + b" "},
                "last": good | {last: flipped(good[last], good[last].index(b'"v":2') + 4)},
            },
        ),
        (
            "declaration-lost",
            "COM-13 DOC-3",
            "missing_object",
            "A declaration is absent.",
            {"first": without(good, first), "last": without(good, last)},
        ),
        (
            "part-misplaced",
            "COM-13 DOC-3",
            "invalid_document",
            "A part is not that of its rank and save, or is cut short.",
            {
                "other-rank": good | {part: _as_rank(good[part], 1)},
                "other-save": good | {part: replacing(b'"s1"', b'"s2"')(good[part])},
                "cut-short": good | {part: good[part][:-1]},
            },
        ),
        (
            "parts-of-next-major",
            "COM-13 VER-1",
            "unsupported_version",
            "The last rank has written version 2.0.",
            {"last": written(declaration=newer)},
        ),
        (
            "parts-with-unknown-feature",
            "COM-13 VER-2",
            "unsupported_feature",
            "The last rank has used a feature that is new.",
            {"last": written(declaration=setting("features", to=["encryption"]))},
        ),
    ):
        refusal = rejected(commit(overwrite=True), *codes.split())
        beside = {label: files | old for label, files in variants.items()}
        yield series(f"writer/invalid/{name}", cited, description, beside, refusal, {"kept": PATH})
    right = [digest(good[f"{PATH}/s1/rank-0000{rank}/zarr.json"]) for rank in range(3)]
    wrong: Json = [], right[:2], [*right, right[2]], right[::-1], [*right[:2], "0" * 64]
    yield case(
        "writer/invalid/receipts-miscounted",
        "COM-5",
        "There are too few receipts or too many, or they are out of order, or the last is wrong.",
        good,
        *(rejected(commit(receipts=each), "conflict") for each in wrong),
        commit(receipts=right),
        optional=True,
    )


def _as_rank(part: bytes, rank: int) -> bytes:
    return part.replace(b'"rank":2', b'"rank":%d' % rank)
