"""Writer-level cases on committing the next link of a chain, from parts that the suite wrote."""

from collections.abc import Iterator

from anyshard_conformance.cases import Case
from anyshard_conformance.chains import Link, encode_chain
from anyshard_conformance.content import inherited, patched
from anyshard_conformance.encoder import Files, Storage, encode, under
from anyshard_conformance.generate.kit import (
    MANIFEST,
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
from anyshard_conformance.generate.readers.patches import COLUMNS, about_patches, edited, version
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import PATH, commit, inspect, rejected

FIRST_RANK = on(mesh([0], dp=1))
KEPT = tensor("kept", [2], FIRST_RANK, trainable=True)
NEW = content(2, patched(version(3)), tensor("whole", [2], rows(2)))
RESULT = NEW | {"tensors": [*NEW["tensors"], inherited(KEPT)]}
LOWER = (
    Link(content(2, version(0), KEPT | {"data": "0000"})),
    Link(content(3, patched(version(1, COLUMNS)), patched(KEPT))),
)
COMMIT = commit(base="step-1", inherit=["kept"])


def cases() -> Iterator[Case]:
    yield from map(about_patches, (*_valid(), *_invalid()))
    marked = setting("tensors", 0, "patch", to=True)
    later = setting("version", to="1.1")
    plain = content(1, KEPT)
    yield case(
        "writer/valid/first-version-without-patch",
        "VER-4 DOC-5 COM-12",
        "The root is of version 1.0. A declaration of 1.0 has `patch` as an unknown field.",
        uncommitted(stored(plain, declaration=marked))
        | under("later", uncommitted(stored(plain, declaration=later))),
        commit(),
        inspect(plain),
        commit(path=f"later/{PATH}"),
        inspect(plain, f"later/{PATH}"),
    )


def _ready(*lower: Link, new: Link | None = None) -> Files:
    """The committed links, and the parts of the next."""
    return without(encode_chain(*lower, new or Link(NEW)), ROOT, MANIFEST)


def _valid() -> Iterator[Case]:
    def valid(name: str, cited: str, description: str, files: Files, *taken: Json) -> Case:
        return case(f"writer/valid/patch-{name}", cited, description, files, *taken, optional=True)

    yield valid(
        "first",
        "COM-15 VER-4 MOD-14",
        "The base stands alone. The inherited tensor is still trainable.",
        _ready(Link(content(2, version(0), KEPT))),
        commit(base="step-0", inherit=["kept"]),
        inspect(RESULT),
    )
    yield valid(
        "on-patch",
        "COM-15 MOD-14 COM-9",
        "A tensor that the base patches is inherited. The commit can be repeated.",
        _ready(*LOWER),
        *[COMMIT, inspect(RESULT)] * 2,
    )
    plain = Link(content(1, inherited(version(0)), KEPT), is_plain=True)
    yield valid(
        "on-plain-delta",
        "COM-15 MOD-14",
        "The base is a delta of version 1.0, so the depth is 2.",
        _ready(LOWER[0], plain),
        COMMIT,
        inspect(RESULT),
    )
    yield valid(
        "of-nothing",
        "COM-15 DOC-5",
        "Nothing has changed, and the declaration lists the feature so as to build on a delta.",
        _ready(*LOWER, new=Link(content(1))),
        commit(base="step-1", inherit=["w", "kept"]),
        inspect(content(1, inherited(version(1)), inherited(KEPT))),
    )
    alone = patched(version(3, FIRST_RANK))
    by_rank = encode_chain(*LOWER, Link(content(2, alone))), stored(content(2))
    yield valid(
        "on-one-rank",
        "COM-15 COM-12",
        "Only one rank's declaration lists the feature.",
        without(by_rank[0], f"{PATH}/") | uncommitted(*by_rank),
        commit(base="step-1", inherit=[]),
        inspect(content(2, alone)),
    )
    spaced = Link(RESULT, edits={"manifest_text": lambda text: text + b" "})
    yield valid(
        "sealed",
        "COM-15 COM-9",
        "Another implementation's manifest says the same, and is kept.",
        without(encode_chain(*LOWER, spaced), ROOT),
        COMMIT,
        inspect(RESULT),
        {"kept": MANIFEST},
    )
    yield valid(
        "overwrite",
        "COM-15 COM-14",
        "It replaces a checkpoint that is no link of its chain.",
        _ready(*LOWER) | stored(content(1), Storage(save="s0")),
        commit(base="step-1", inherit=["kept"], overwrite=True),
        inspect(RESULT),
    )


def _invalid() -> Iterator[Case]:
    def invalid(
        name: str, cited: str, description: str, files: Files, step: Json, code: str
    ) -> Case:
        taken = rejected(step, *code.split()), {"kept": PATH}
        untouched = [{"absent": key} for key in (ROOT, MANIFEST) if key not in files]
        name = f"writer/invalid/patch-{name}"
        return case(name, cited, description, files, *taken, *untouched, optional=True)

    ready, mismatch = _ready(*LOWER), "base_mismatch"
    described = "The parts are patches, and the commit is given no base."
    yield invalid("without-base", "COM-15", described, ready, commit(), "invalid_argument")
    for name, description, theirs in (
        ("lacks-tensor", "The base lacks the patched tensor.", version(0, name="v")),
        ("has-only-alias", "The base has it as an alias.", version(0, name="v", aliases=["w"])),
        ("has-other-shape", "The base has it in another shape.", version(0, shape=[3, 5])),
        ("has-other-dtype", "The base has it in another dtype.", version(0, dtype="int8")),
    ):
        files = without(ready, "step-") | under("step-1", encode(content(2, theirs, KEPT)))
        yield invalid(f"base-{name}", "COM-15", description, files, COMMIT, mismatch)

    whole = Link(content(2, version(3), NEW["tensors"][1]))
    by_rank = [encode_chain(*LOWER, link) for link in (Link(NEW), whole)]
    for name, order in (("on-first-rank", by_rank), ("on-last-rank", by_rank[::-1])):
        files = without(ready, f"{PATH}/") | uncommitted(*order)
        described = "One rank stores the tensor as a patch, and the other whole."
        yield invalid(f"only-{name}", "COM-2 COM-15", described, files, COMMIT, "disagreement")

    unlisted = Link(NEW, edits={"declaration": setting("features", to=[])})
    yield invalid(
        "not-declared",
        "DOC-5 COM-13",
        "A declaration of version 1.1 has a patched tensor, and does not list the feature.",
        _ready(LOWER[0], new=unlisted),
        commit(base="step-0", inherit=["kept"]),
        "invalid_document",
    )
    yield invalid(
        "below-plain-delta",
        "MOD-8 DOC-5",
        "No declaration lists the feature, and the base has it.",
        _ready(*LOWER, new=whole._replace(is_plain=True)),
        COMMIT,
        mismatch,
    )
    deepest = edited(1, manifest=setting("base", "depth", to=256))
    yield invalid(
        "too-deep",
        "COM-15 LIM-1",
        "The base says that it has depth 256.",
        without(deepest, "step-2/", f"{PATH}/") | without(ready, "step-"),
        commit(base="step-1", inherit=[]),
        f"limit_exceeded {mismatch}",
    )
    lowest = LOWER[0]._replace(storage=Storage(save="s0"), folder=PATH)
    yield invalid(
        "over-lower-link",
        "COM-14 COM-15",
        "It would replace its base's base.",
        encode_chain(lowest, LOWER[1]._replace(folder="step-1")) | without(ready, "step-"),
        commit(base="step-1", inherit=["kept"], overwrite=True),
        "invalid_argument",
    )
    for name, edit in (
        ("other-depth", setting("base", "depth", to=1)),
        ("whole-tensor", setting("tensors", 0, "patch", to=...)),
    ):
        files = without(encode_chain(*LOWER, Link(RESULT, edits={"manifest": edit})), ROOT)
        described = "The manifest that is there does not say the same."
        yield invalid(f"sealed-with-{name}", "COM-9 COM-15", described, files, COMMIT, "conflict")
