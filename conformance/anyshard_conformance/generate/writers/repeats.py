"""Writer-level cases on committing again, and on finishing a commit that another began."""

from collections.abc import Iterator

from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Storage, digest, under
from anyshard_conformance.generate.kit import (
    FLATTEN,
    MANIFEST,
    ROOT,
    SMALL,
    TOMBSTONE,
    case,
    content,
    explicit,
    mapping,
    mesh,
    on,
    rows,
    series,
    setting,
    stored,
    tensor,
    without,
)
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import PATH, commit, inspect, rejected, save_parts

# Enough of everything that no hash map gives the same order twice.
_DOZEN = content(
    2,
    *(tensor(name, [2], rows(2)) for name in "kcafbljdhegi"),
    values=dict.fromkeys("kcafbljdhegi", 1),
    optimizers=[{"name": name, "state": {x: {"step": 1} for x in "kcafbl"}} for name in "dbca"],
)


def cases() -> Iterator[Case]:
    yield case(
        "writer/valid/commit-again",
        "COM-9",
        "A commit is repeated, and then finished after a crash.",
        {},
        *save_parts(_DOZEN),
        commit(),
        commit(),
        inspect(_DOZEN),
        {"remove": ROOT},
        commit(overwrite=True),
        {"remove": ROOT},
        commit(),
        inspect(_DOZEN),
    )
    parts = without(stored(_DOZEN), ROOT, MANIFEST)
    yield case(
        "writer/valid/same-manifest-twice",
        "COM-12",
        "The same parts are committed in three places.",
        {key: data for place in "abc" for key, data in under(place, parts).items()},
        *(commit(path=f"{place}/{PATH}") for place in "abc"),
        {"alike": f"*/{MANIFEST}"},
    )
    old = stored(content(1), Storage(save="s0"))

    def in_other_words(manifest: Json) -> None:
        manifest["tensors"] = [each | {"aliases": []} for each in manifest["tensors"][::-1]]
        manifest["values"] = dict(sorted(manifest["values"].items()))
        manifest["optimizers"].reverse()
        manifest["layouts"].append({"mesh": 0, "steps": []})
        manifest.update(replaces=digest(old[ROOT]), future=True)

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
    lone = content(2, tensor("w", [2], explicit((0, [[[0, 2]]]))))
    yield case(
        "writer/valid/explicit-ranks",
        "COM-12 COM-9",
        "A sealed manifest lists both ranks that declared explicit regions, and one stores none.",
        without(stored(lone, manifest=setting("layouts", 0, "ranks", to=[0, 1])), ROOT),
        commit(),
        inspect(lone),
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
    found = {name: without(stored(body, manifest=edit), ROOT) for name, edit in changes.items()}
    for name, cited, description, variants in (
        ("other-manifest", "COM-9 COM-7", "A manifest that says something else", found),
        ("tombstone", "COM-9", "A tombstone", {"collected": parts | {MANIFEST: TOMBSTONE}}),
    ):
        taken = rejected(commit(overwrite=True), "conflict"), {"kept": PATH}, inspect(None)
        description += " is at the manifest's key."
        yield series(f"writer/invalid/{name}-is-there", cited, description, variants, *taken)
    done = stored(SMALL)
    sealed, lost = without(done, ROOT), f"{PATH}/s1/rank-00001/a0/c.0"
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
            {"sealed": sealed | {MANIFEST: sealed[MANIFEST][:-1]}},
            commit(),
            "conflict invalid_document",
        ),
    ):
        refusal = rejected(step, *codes.split())
        name, optional = f"writer/invalid/commit-again-{name}", "receipts" in step["request"]
        yield series(
            name, "COM-9", description, variants, refusal, {"kept": PATH}, optional=optional
        )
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
            without(done, MANIFEST),
            commit(),
            "missing_object",
        ),
        (
            "manifest-changed",
            "its manifest has changed",
            done | {MANIFEST: done[MANIFEST] + b" "},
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
