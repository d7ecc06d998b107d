"""Writer-level cases on what an overwrite and a collector delete, and on what guards each."""

from collections.abc import Iterator

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Files, Storage, digest, encode, under
from anyshard_conformance.generate.kit import (
    MANIFEST,
    ROOT,
    SMALL,
    TOMBSTONE,
    case,
    content,
    rows,
    series,
    setting,
    stored,
    tensor,
    without,
)
from anyshard_conformance.steps import PATH, commit, inspect, rejected, save_part, save_parts

_THIRD = content(1, tensor("w", [5, 3], rows(1), first=100))
_GC = steps.request("gc")
_GROUP = b'{"zarr_format": 3, "node_type": "group"}'
_TEMPORARY = ".zarr.json.0123456789ab.tmp"
# Within a save, these come close to its keys and are not.
_STRANGERS = (
    *("notes.txt", "zarr.json.bak", "zarr.json.0123456789ab.tmp", "c.0", "eval/zarr.json"),
    *("rank-0/zarr.json", "rank-00000.old/zarr.json", "declaration-0/zarr.json"),
    *("rank-00000/log.txt", "rank-00000/a0/c.0.bak", "rank-00000/a0/c.x", "rank-00000/a0/cx0"),
    *("rank-00000/A1/c.0", "rank-00000/a0/old/c.0", "rank-00000/a0/c.00", "rank-000001/zarr.json"),
    *("deltas-x/zarr.json", ".zarr.json.0123.tmp"),
)


def cases() -> Iterator[Case]:
    yield from _overwrites()
    yield from _collections()
    yield from _guards()


def _save(save: str, **members: str) -> Files:
    """A save with its manifest, and no root."""
    files = stored(_THIRD, Storage(save=save), manifest=lambda body: body.update(members))
    return without(files, ROOT)


def _begun(save: str) -> Files:
    return without(_save(save), f"{PATH}/{save}/zarr.json")


def _strangers(save: str) -> Files:
    return {f"{PATH}/{save}/{name}": b"mine" for name in _STRANGERS}


def _overwrites() -> Iterator[Case]:
    old, new = stored(SMALL), _begun("s2")
    overwrite = commit("s2", overwrite=True)
    yield series(
        "writer/valid/overwrite-unvouched-save",
        "COM-10",
        "The old root names a folder without the manifest that it pins, so that folder stays.",
        {
            "other-digest": stored(SMALL, root=setting("manifest_sha256", to="0" * 64)) | new,
            "other-save": _save("s1") | {ROOT: old[ROOT]} | new,
            "no-manifest": without(old, MANIFEST) | new,
        },
        overwrite | {"rejected": ["corrupt", "missing_object"]},
        {"kept": f"{PATH}/s1"},
    )
    strangers = _strangers("s1") | _strangers("s2")
    yield case(
        "writer/valid/overwrite-among-others",
        "COM-10 GC-3",
        "An overwrite leaves other saves, and files whose names only come close to keys.",
        old | new | strangers | _begun("s10") | _save("s3"),
        overwrite,
        inspect(_THIRD),
        *({"kept": key} for key in (*strangers, f"{PATH}/s10", f"{PATH}/s3")),
    )
    outside = stored(SMALL, Storage(save="../outside"))
    yield series(
        "writer/invalid/overwrite-unreadable-root",
        "COM-8 COM-10",
        "The root cannot be read, and may lead anywhere.",
        {
            "cut-short": old | {ROOT: old[ROOT][:-1]} | new,
            "leads-outside": {k.replace(f"{PATH}/../", ""): x for k, x in outside.items()} | new,
            "unknown-feature": stored(SMALL, root=setting("features", to=["encryption"])) | new,
        },
        rejected(overwrite, "exists", "invalid_document", "unsupported_feature"),
        {"kept": PATH},
        {"absent": f"{PATH}/s2/zarr.json"},
    )


def _collections() -> Iterator[Case]:
    yield case(
        "writer/valid/gc-abandoned",
        "GC-1 GC-2 GC-3 GC-4",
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
    old = stored(_THIRD, Storage(1, 1, save="s10"))
    yield case(
        "writer/valid/gc-replaced",
        "GC-1",
        "A crash left the replaced save, with 15 objects and a name that starts as the other's.",
        old | stored(SMALL),
        _GC,
        {"absent": f"{PATH}/s10/**/*"},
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
        {"remove": ROOT},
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


def _guards() -> Iterator[Case]:
    good = stored(SMALL)
    present, dead = digest(good[ROOT]), _save("s0") | _begun("s2")
    yield series(
        "writer/invalid/gc-doubtful-root",
        "GC-1",
        "The root cannot be read, or does not lead to its manifest, so no save is surely dead.",
        {
            "other-digest": stored(SMALL, root=setting("manifest_sha256", to="0" * 64)) | dead,
            "names-older-save": stored(SMALL, root=setting("save", to="s0")) | dead,
            "no-manifest": without(good, MANIFEST) | dead,
            "cut-short": good | {ROOT: good[ROOT][:-1]} | dead,
            "other-zarr": good | {ROOT: _GROUP} | dead,
            "next-major": stored(SMALL, root=setting("version", to="2.0")) | dead,
            "unknown-feature": stored(SMALL, root=setting("features", to=["encryption"])) | dead,
        },
        rejected(
            _GC,
            *("corrupt", "missing_object", "invalid_document", "not_a_checkpoint"),
            *("unsupported_version", "unsupported_feature"),
        ),
        {"kept": PATH},
        optional=True,
    )
    for name, cited, description, variants in (
        (
            "live-saves",
            "GC-1",
            "A save can still be committed, or may be the only copy.",
            {
                "replaces-this-root": good | _save("s2", replaces=present),
                "root-lost": _save("s1") | _save("s2", replaces=present),
            },
        ),
        (
            "other-folders",
            "GC-2 GC-3",
            "A folder beside the save is not one, though it may look like it.",
            {
                "checkpoint-inside": good | under(f"{PATH}/step-1", encode(_THIRD)),
                "other-group": good | _begun("s2") | {f"{PATH}/s2/zarr.json": _GROUP},
                "unreadable-manifest": good | _begun("s2") | {f"{PATH}/s2/zarr.json": b"{"},
                "copy-of-save": good | {k.replace("/s1/", "/backup/"): x for k, x in good.items()},
                "no-save-id": good | _begun("S2") | _begun("s2.bak"),
                "root-to-come": good | {f"{PATH}/step-2/{_TEMPORARY}": b"{"},
                "beside-the-root": good
                | {f"{PATH}/{x}": b"" for x in (".zarr.json.lock", "a.tmp")},
            },
        ),
    ):
        taken = _GC, {"kept": PATH}
        yield series(f"writer/valid/gc-{name}", cited, description, variants, *taken, optional=True)
    yield case(
        "writer/valid/gc-no-save",
        "GC-2",
        "No rank has written in a folder, so it gets no tombstone.",
        good | {f"{PATH}/logs/run.txt": b"mine", f"{PATH}/step-2/{_TEMPORARY}": b"{"},
        _GC,
        {"absent": f"{PATH}/[ls][ot]*/zarr.json"},
        optional=True,
    )
    strangers = _strangers("s0") | _strangers("s2")
    yield case(
        "writer/valid/gc-among-others",
        "GC-3",
        "Dead saves hold files whose names only come close to keys.",
        good | dead | strangers,
        _GC,
        {"absent": f"{PATH}/s[02]/rank-00000/a0/c.0"},
        *({"kept": key} for key in (*strangers, f"{PATH}/s1")),
        optional=True,
    )
    places = "", "s0/", "s0/rank-00000/", "s0/rank-00000/a0/"
    yield case(
        "writer/valid/gc-temporary-files",
        "GC-3 WRI-8",
        "An overtaken save goes whole, with the temporary files of writers that died.",
        good
        | _save("s0", replaces="0" * 64)
        | {f"{PATH}/{place}{_TEMPORARY}": b"{" for place in places},
        _GC,
        {"absent": f"{PATH}/s0/**/*"},
        {"absent": f"{PATH}/*.tmp"},
        inspect(SMALL),
        optional=True,
    )
    yield case(
        "writer/valid/gc-tombstone",
        "GC-4",
        "The run that makes a tombstone leaves it, and a later run removes it.",
        good | _begun("s2") | _begun("s3") | {f"{PATH}/s3/zarr.json": TOMBSTONE},
        _GC,
        {"present": f"{PATH}/s2/zarr.json"},
        {"absent": f"{PATH}/s3/**/*"},
        _GC,
        {"absent": f"{PATH}/s2/**/*"},
        inspect(SMALL),
        optional=True,
    )
