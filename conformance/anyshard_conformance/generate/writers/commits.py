"""Writer-level cases on committing, committing again, and overwriting."""

from collections.abc import Iterator

from anyshard_conformance.cases import Case
from anyshard_conformance.content import inherited
from anyshard_conformance.encoder import Files, Storage, base_pin, digest, encode, under
from anyshard_conformance.generate import training
from anyshard_conformance.generate.kit import (
    FLATTEN,
    SMALL,
    TOMBSTONE,
    case,
    content,
    flipped,
    mapping,
    mesh,
    on,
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
# Enough of everything that no hash map gives the same order twice.
_DOZEN = content(
    2,
    *(tensor(name, [2], rows(2)) for name in "kcafbljdhegi"),
    values=dict.fromkeys("kcafbljdhegi", 1),
    optimizers=[{"name": name, "state": {x: {"step": 1} for x in "kcafbl"}} for name in "dbca"],
)
_ROOT, _MANIFEST = f"{PATH}/zarr.json", f"{PATH}/s1/zarr.json"


def cases() -> Iterator[Case]:
    yield from _commits()
    yield from _faulty_parts()
    yield from _repeats()
    yield from _deltas()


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
    unsealed = without(stored(SMALL), _ROOT, _MANIFEST)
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
        without(stored(SMALL, declaration=newer, part=setting("future", to=1)), _ROOT, _MANIFEST),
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
        inspect(_NEXT, replaces=digest(stored(SMALL)[_ROOT])),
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
        unsealed | {f"{PATH}/zarr.json": b'{"zarr_format": 3, "node_type": "group"}'},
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
        "writer/valid/commit-again",
        "COM-9",
        "A commit is repeated, and then finished after a crash.",
        {},
        *save_parts(_DOZEN),
        commit(),
        commit(),
        inspect(_DOZEN),
        {"remove": f"{PATH}/zarr.json"},
        commit(overwrite=True),
        {"remove": f"{PATH}/zarr.json"},
        commit(),
        inspect(_DOZEN),
    )
    yield case(
        "writer/invalid/commit-overtaken",
        "COM-9 COM-7",
        "A commit stopped before the root, and another save was committed since.",
        {},
        *saved,
        {"remove": f"{PATH}/zarr.json"},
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


def _repeats() -> Iterator[Case]:
    parts = without(stored(_DOZEN), _ROOT, _MANIFEST)
    yield case(
        "writer/valid/same-manifest-twice",
        "COM-12",
        "The same parts are committed in three places.",
        {key: data for place in "abc" for key, data in under(place, parts).items()},
        *(commit(path=f"{place}/{PATH}") for place in "abc"),
        {"alike": f"*/{_MANIFEST}"},
    )
    old = stored(content(1), Storage(save="s0"))

    def in_other_words(manifest: Json) -> None:
        manifest["tensors"] = [each | {"aliases": []} for each in manifest["tensors"][::-1]]
        manifest["values"] = dict(sorted(manifest["values"].items()))
        manifest["optimizers"].reverse()
        manifest["layouts"].append({"mesh": 0, "steps": []})
        manifest.update(replaces=digest(old[_ROOT]), future=True)

    theirs = stored(_DOZEN, manifest=in_other_words)
    yield series(
        "writer/valid/commit-of-another-writer",
        "COM-9",
        "Another implementation has committed the save, or stopped just before the root.",
        {"committed": theirs, "stopped": theirs | old},
        commit(overwrite=True),
        {"kept": f"{PATH}/s1"},
        inspect(_DOZEN),
    )
    body = content(2, tensor("w", [2], on(mesh(dp=2))), values={"v": 2})
    body["tensors"][0] |= {"aliases": ["a", "b"], "attributes": {"a": mapping(b=1, a=2)}}
    groups = [{"name": "g", "parameters": ["p", "q"]}, {"name": "h", "parameters": []}]
    body["optimizers"] = [{"name": "o", "groups": groups}]
    changes = {
        "value": setting("values", "v", to=3),
        "tensor": setting("tensors", 0, "trainable", to=True),
        "replica": setting("tensors", 0, "replica", to=1),
        "optimizer": setting("optimizers", 0, "algorithm", to="SGD"),
        "layout": setting("layouts", 0, "steps", to=[FLATTEN]),
        "attributes": setting("tensors", 0, "attributes", "b", to=1),
        "order-of-map": setting("tensors", 0, "attributes", "a", to=mapping(a=2, b=1)),
        "order-of-aliases": setting("tensors", 0, "aliases", to=["b", "a"]),
        "state": setting("optimizers", 0, "state", to={"p": {"step": 1}}),
        "hyperparameters": setting("optimizers", 0, "groups", 0, "hyperparameters", to={"lr": 1}),
        "order-of-groups": setting("optimizers", 0, "groups", to=groups[::-1]),
        "order-of-parameters": setting("optimizers", 0, "groups", 0, "parameters", to=["q", "p"]),
        "value-ranks": setting("value_ranks", to=2),
        "part": setting("parts", 1, to="0" * 64),
        "save": setting("save", to="s3"),
        "base": setting("base", to={"manifest_sha256": "0" * 64}),
        "replaces": setting("replaces", to="0" * 64),
    }
    found = {name: without(stored(body, manifest=edit), _ROOT) for name, edit in changes.items()}
    for name, cited, description, variants in (
        ("other-manifest", "COM-9 COM-7", "A manifest that says something else", found),
        ("tombstone", "COM-9", "A tombstone", {"collected": parts | {_MANIFEST: TOMBSTONE}}),
    ):
        taken = rejected(commit(overwrite=True), "conflict"), {"kept": PATH}, inspect(None)
        description += " is at the manifest's key."
        yield series(f"writer/invalid/{name}-is-there", cited, description, variants, *taken)
    done = stored(SMALL)
    sealed, lost = without(done, _ROOT), f"{PATH}/s1/rank-00001/a0/c.0"
    for name, description, variants, step, codes in (
        (
            "object-lost",
            "An object is lost after the save was sealed, or committed.",
            {"sealed": without(sealed, lost), "committed": without(done, lost)},
            commit(),
            "missing_object",
        ),
        (
            "sealed-with-other-receipts",
            "The save is sealed, and the receipts are wrong.",
            {"sealed": sealed},
            commit(receipts=["0" * 64] * 2),
            "conflict",
        ),
        (
            "no-manifest-at-key",
            "What is at the manifest's key is cut short.",
            {"sealed": sealed | {_MANIFEST: sealed[_MANIFEST][:-1]}},
            commit(),
            "conflict invalid_document",
        ),
    ):
        taken = rejected(step, *codes.split()), {"kept": PATH}
        name, optional = f"writer/invalid/commit-again-{name}", "receipts" in step["request"]
        yield series(name, "COM-9", description, variants, *taken, optional=optional)
    for name, description, files, step, code in (
        (
            "other-receipts",
            "the receipts are wrong",
            done,
            commit(receipts=["0" * 64] * 2),
            "conflict",
        ),
        (
            "part-lost",
            "a part is gone",
            without(done, f"{PATH}/s1/rank-00001"),
            commit(),
            "missing_rank",
        ),
        (
            "manifest-lost",
            "its manifest is gone",
            without(done, _MANIFEST),
            commit(),
            "missing_object",
        ),
        (
            "manifest-changed",
            "its manifest has changed",
            done | {_MANIFEST: done[_MANIFEST] + b" "},
            commit(),
            "corrupt",
        ),
    ):
        yield case(
            f"writer/invalid/commit-again-{name}",
            "COM-9",
            f"The root names the save, but {description}.",
            files,
            rejected(step, code),
            {"kept": PATH},
            optional="receipts" in step["request"],
        )


def _deltas() -> Iterator[Case]:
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
            under("base", base) | without(under(PATH, sealed), _ROOT),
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
