"""Cases on reading and resharding chains of patches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.chains import Link, encode_chain, pinned_by
from anyshard_conformance.content import WIDTHS, entry, fragile, inherited, noise, patched
from anyshard_conformance.encoder import Files, Storage, digest, encode, under
from anyshard_conformance.generate.kit import (
    SMALL,
    Edit,
    W,
    case,
    content,
    explicit,
    flat_rows,
    flipped,
    laid_out,
    mesh,
    on,
    rows,
    series,
    setting,
    split,
    stored,
    stored_delta,
    tensor,
    without,
)
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import PATH, read, read_all, rejected

VALIDATE = steps.request("validate")
COLUMNS = on(mesh(tp=3), split("tp", 1))


def version(number: int, layout: Json = W["layout"], **members: Json) -> Json:
    """`W` as it is at that step."""
    return W | {"data": noise("uint8", 15, number), "layout": layout} | members


# Four links, of which no two neighbours lie alike.
LINKS = (
    Link(content(2, version(0))),
    Link(content(3, patched(version(1, COLUMNS)))),
    Link(content(1, inherited(version(1)))),
    Link(content(2, patched(version(3, flat_rows(2))))),
)
CHAIN, LAST = encode_chain(*LINKS), version(3)


def cases() -> Iterator[Case]:
    for some in (_valid, _without_the_feature, _broken_links, _bad_documents, _full, _resharded):
        yield from some()


def edited(depth: int, **edits: Edit) -> Files:
    """`CHAIN`, with those edits to one link."""
    return encode_chain(*(x._replace(edits=edits) if x is LINKS[depth] else x for x in LINKS))


def about_patches(given: Case) -> Case:
    """For a case whose root does not list the feature, though only its implementers can pass."""
    return replace(given, features=sorted({*given.features, "base", "patch"}))


def mixed_links() -> list[Link]:
    """Each tensor goes through the three ways in another order, and `late` is new on the way."""
    corner = explicit(
        (0, [[[3, 5], [0, 3]], [[0, 3]]], [0, 7]), (1, [[[3, 5], [0, 3]], [[0, 3]]], [7, 15])
    )
    layouts = (2, rows(2)), (3, COLUMNS), (2, corner), (4, flat_rows(4))
    ways = {"a": "wppp", "b": "wipi", "c": "wpwp", "d": "wiii", "e": "wppw", "late": "--wp"}
    links, data = [], {}
    for depth, (size, layout) in enumerate(layouts):
        tensors = []
        for number, (name, held) in enumerate(ways.items()):
            if held[depth] in "wp":
                data[name] = noise("bfloat16", 15, 10 * depth + number)
            if held[depth] != "-":
                whole = tensor(name, [5, 3], layout, "bfloat16", data=data[name])
                ready = {"w": whole, "p": patched(whole), "i": inherited(whole)}
                tensors.append(ready[held[depth]])
        links.append(Link(content(size, *tensors, values={"step": depth}), Storage(8, 4)))
    return links


def _valid() -> Iterator[Case]:
    def valid(name: str, cited: str, description: str, *links: Link) -> Case:
        taken = read_all(links[-1].content)
        return case(f"core/valid/patch-{name}", cited, description, encode_chain(*links), *taken)

    first, second = LINKS[0], Link(content(2, patched(version(1))))
    yield valid("smallest", "MOD-13", "One tensor is a patch on its base's.", first, second)
    yield valid("chain", "MOD-13 MOD-14 READ-8", "Each link has a layout of its own.", *LINKS)
    yield valid("three-ways", "MOD-13", "Whole, patched and inherited tensors.", *mixed_links())
    before = [tensor(x, [5], rows(1), x, data=noise(x, 5, 0)) for x in WIDTHS]
    after = [patched(x | {"data": fragile(x["dtype"], 5)}) for x in before]
    yield valid(
        "every-dtype",
        "MOD-13 CORE-6",
        "The XOR is of bytes, and gives -0.0 and NaN payloads.",
        *(Link(content(1, *some), Storage(8)) for some in (before, after)),
    )
    shapes = {"scalar": [], "empty": [0, 2], "same": [9]}
    before = [tensor(name, shape, on(mesh(dp=1))) for name, shape in shapes.items()]
    yield valid(
        "edges",
        "MOD-13",
        "Patches of a scalar, of no elements, and of only zeros.",
        Link(content(1, before[0] | {"data": "f3"}, *before[1:])),
        Link(content(1, *map(patched, before))),
    )
    yield valid(
        "aliases",
        "MOD-13",
        "A patch is found by the link's alias, which is another tensor's name in the base.",
        Link(content(2, version(0, aliases=["old"]), version(7, name="tied"))),
        Link(content(2, patched(version(1, aliases=["tied"])))),
    )
    yield valid(
        "above-whole",
        "MOD-13",
        "A whole tensor with `patch` false hides one of another shape and dtype.",
        Link(content(1, tensor("w", [2], rows(1), "int16"))),
        Link(content(2, version(1)), edits={"manifest": setting("tensors", 0, "patch", to=False)}),
        Link(content(2, patched(version(2)))),
    )
    yield valid(
        "compressed",
        "MOD-13 ARR-5",
        "Each link has a codec of its own, or none.",
        LINKS[0]._replace(storage=Storage(compression="blosc")),
        *LINKS[1:3],
        LINKS[3]._replace(storage=Storage(compression="zstd")),
    )
    plain = Link(content(1, inherited(version(0))), is_plain=True)
    described = "The base is a delta of version 1.0, and has depth 1."
    yield valid("on-plain-delta", "MOD-14", described, first, plain, second)
    described = "The feature is listed, and nothing is patched."
    yield valid("unused", "DOC-5", described, first, plain._replace(is_plain=False))
    folders = "far/away/start", "near", "runs/a/step-2", PATH
    yield valid(
        "locators",
        "READ-8",
        "Each locator starts from its own link.",
        *(link._replace(folder=folder) for link, folder in zip(LINKS, folders, strict=True)),
    )


def _without_the_feature() -> Iterator[Case]:
    marked = setting("tensors", 0, "patch", to=True)
    odd = setting("tensors", 0, "patch", to={"of": 1})
    yield series(
        "core/valid/patch-field-in-first-version",
        "DOC-5 VER-3",
        "In version 1.0, `patch` is an unknown field.",
        {"true": stored(SMALL, manifest=marked), "object": stored(SMALL, manifest=odd)},
        read(W),
    )

    def deep(manifest: Json) -> None:
        manifest["base"]["depth"] = 7
        marked(manifest)

    kept = tensor("kept", [2], rows(2))
    body = content(2, version(1), inherited(kept))
    base = content(2, version(0), kept)
    yield case(
        "full/valid/patch-fields-in-first-delta",
        "DOC-5 VER-3",
        "In a delta of version 1.0, `patch` and `depth` are unknown fields.",
        stored_delta(body, base, {"manifest": deep, "declaration": marked}),
        *read_all(body),
        VALIDATE,
    )
    later = {"root": setting("version", to="1.1"), "manifest": setting("base", "depth", to=7)}
    yield case(
        "full/valid/depth-without-patch",
        "DOC-5 VER-3",
        "Without the feature, `depth` is ignored in version 1.1 too.",
        stored_delta(body, base, later),
        *read_all(body),
    )


def _broken_links() -> Iterator[Case]:
    def refused(name: str, description: str, variants: dict[str, Files], code: str) -> Case:
        step = rejected(read(LAST), *code.split())
        return series(f"core/invalid/patch-{name}", "READ-8", description, variants, step)

    lower = ("step-0", "step-1", "step-2")
    absent = {folder: without(CHAIN, f"{folder}/") for folder in lower}
    yield refused("link-absent", "One link is not there.", absent, "base_mismatch")
    rootless = {folder: without(CHAIN, f"{folder}/zarr.json") for folder in lower}
    yield refused("link-uncommitted", "One link has no root.", rootless, "base_mismatch")
    replaced = {
        f"{folder}-{side}": absent[folder] | _other_link(depth, side)
        for depth, folder in enumerate(lower)
        for side in ("below", "above")
    }
    yield refused("link-of-another-run", "One link has another digest.", replaced, "base_mismatch")
    unlocated = {"step-2": edited(2, manifest=setting("base", "locator", to=...))}
    yield refused("link-unlocated", "A lower link has no locator.", unlocated, "base_mismatch")

    for name, description, theirs in (
        ("lacks-tensor", "A base lacks the tensor.", version(0, name="v")),
        ("has-only-alias", "A base has the name as an alias.", version(0, name="v", aliases=["w"])),
        ("has-other-shape", "A base has the tensor in another shape.", version(0, shape=[3, 5])),
        ("has-other-dtype", "A base has it in another dtype.", version(0, dtype="float8_e5m2")),
    ):
        # Stored whole and then marked, since there is nothing to take the XOR with.
        mark = dict.fromkeys(("manifest", "declaration"), setting("tensors", 0, "patch", to=True))
        base, link = Link(content(2, theirs)), Link(content(2, version(1)), edits=mark)
        variants = {
            "first": encode_chain(base, link),
            "patched": encode_chain(base, link, LINKS[3]),
            "inherited": encode_chain(base, *LINKS[2:]),
        }
        yield refused(f"base-{name}", description, variants, "base_mismatch")

    damaged = {folder: _with_flipped_chunk(folder) for folder in ("step-0", "step-1", PATH)}
    yield series(
        "core/invalid/patch-link-damaged",
        "READ-8 CORE-4",
        "One link has a flipped bit in a chunk.",
        damaged,
        rejected(read(LAST), "corrupt"),
    )
    yield series(
        "full/invalid/patch-validated",
        "READ-8 READ-1",
        "A validator meets a link that is absent, damaged or of another run.",
        {"absent": absent["step-0"], "replaced": replaced["step-0-above"]} | damaged,
        rejected(VALIDATE, "base_mismatch", "corrupt"),
    )


def _other_link(depth: int, side: str) -> Files:
    """A sound link on the same base, whose digest sorts on that side of the right one."""
    key = f"step-{depth}/s1/zarr.json"
    links = (Link(content(2, version(n)), folder=f"step-{depth}") for n in count(9))
    chains = (encode_chain(*LINKS[:depth], link) for link in links)
    return next(x for x in chains if (digest(x[key]) < digest(CHAIN[key])) == (side == "below"))


def _with_flipped_chunk(folder: str) -> Files:
    key = f"{folder}/s1/rank-00001/a0/c.0"
    return CHAIN | {key: flipped(CHAIN[key], 0)}


def _bad_documents() -> Iterator[Case]:
    def depth(link: int, to: Json) -> Files:
        return edited(link, manifest=setting("base", "depth", to=to))

    def flag(link: int, to: Json) -> Files:
        return edited(link, manifest=setting("tensors", 0, "patch", to=to))

    def announced(*features: str, to: str = "1.1") -> Edit:
        return lambda body: body.update(version=to, features=list(features))

    def on_first(**edits: Edit) -> Files:
        return encode_chain(LINKS[0], LINKS[3]._replace(edits=edits))

    def plain_on(*links: Link) -> Files:
        return encode_chain(*links, LINKS[2]._replace(is_plain=True))

    bad, mismatch = "invalid_document", "base_mismatch"
    forms = {"absent": ..., "null": None, "zero": 0, "text": "3", "float": 3.0, "true": True}
    for name, cited, description, variants, code in (
        (
            "depth-malformed",
            "MOD-14 DOC-5",
            "The depth is absent, or is not a positive integer.",
            {label: depth(3, to) for label, to in forms.items()},
            bad,
        ),
        (
            "depth-wrong",
            "MOD-14",
            "A depth is not one more than its base's.",
            {
                "less": depth(3, 2),
                "one": depth(3, 1),
                "more": depth(3, 4),
                "lower": depth(1, 2),
                "on-no-base": on_first(manifest=setting("base", "depth", to=2)),
            },
            mismatch,
        ),
        (
            "below-plain-delta",
            "MOD-8",
            "A delta without the feature has a base with it.",
            {"first": plain_on(*LINKS[:2])},
            mismatch,
        ),
        (
            "field-malformed",
            "MOD-13",
            "The field is not a boolean.",
            {"one": flag(3, 1), "text": flag(3, "true"), "null": flag(3, None)},
            bad,
        ),
        (
            "without-layout",
            "MOD-13",
            "An inherited tensor is marked as a patch.",
            {"lower": flag(2, True)},
            f"{bad} {mismatch}",
        ),
        (
            "not-announced",
            "DOC-5",
            "A tensor is patched, and a root of a later version does not list the feature.",
            {
                to.replace(".", "-"): on_first(root=announced("base", to=to))
                for to in ("1.1", "1.2")
            },
            bad,
        ),
        (
            "without-base",
            "DOC-5",
            "The root lists the feature, and does not list `base` or have one.",
            {
                "unlisted": on_first(root=announced("patch")),
                "absent": stored(SMALL, root=announced("base", "patch")),
            },
            bad,
        ),
    ):
        taken = [rejected(step, *code.split()) for step in (read(LAST), VALIDATE)]
        yield about_patches(
            series(f"full/invalid/patch-{name}", cited, description, variants, *taken)
        )
    yield case(
        "full/invalid/patch-not-declared",
        "DOC-5",
        "A declaration has a patched tensor, and does not list the feature.",
        on_first(declaration=announced()),
        rejected(VALIDATE, bad),
    )


def _full() -> Iterator[Case]:
    links = mixed_links()
    last = links[-1].content
    padded = laid_out(last, 2, flat_rows(2))
    yield case(
        "full/valid/patch-loads",
        "MOD-13 READ-8 READ-2",
        "A chain is described and loads as any checkpoint, and each lower link is one too.",
        encode_chain(*links),
        VALIDATE,
        steps.describe(last),
        *steps.load_all(padded),
        steps.read_view(last["tensors"][0], on(mesh(tp=2), split("tp", 1)), 1),
        *read_all(links[2].content, "step-2"),
    )
    tied = version(1, aliases=["tied"])
    both = content(3, *(version(1, COLUMNS, name=name) for name in ("w", "tied")))
    yield case(
        "full/valid/patch-loads-by-both-names",
        "MOD-13",
        "A patched tensor is loaded twice in one request, under its name and its alias.",
        encode_chain(LINKS[0], Link(content(2, patched(tied)))),
        steps.load(both, 1),
    )
    lost = {"manifest": setting("base", "locator", to="../lost")}
    moved = [link._replace(folder=f"moved/{n}") for n, link in enumerate(LINKS[:3])]
    yield case(
        "full/valid/patch-base-moved",
        "READ-8 READ-4",
        "The user names the first base, and the others are found from there.",
        encode_chain(*moved, LINKS[3]._replace(edits=lost)),
        read(LAST, base="moved/2"),
        steps.request("validate", base="moved/2"),
    )
    newer = encode(content(2, version(9)), Storage(save="s2"))
    yield series(
        "full/valid/patch-link-replaced",
        "READ-8",
        "A link lies beside the save that replaced it. A reader takes the right one, or neither.",
        {folder: CHAIN | under(folder, newer) for folder in ("step-0", "step-1", "step-2")},
        read(LAST) | {"rejected": ["base_mismatch"]},
    )
    first = tensor("w", [1], rows(1))
    middle = Link(content(1, inherited(first)))
    top = Link(content(1, patched(first | {"data": "f0"})))
    yield case(
        "full/valid/patch-deepest",
        "LIM-1 MOD-14",
        "The chain has depth 256.",
        encode_chain(Link(content(1, first)), *[middle] * 255, top),
        *read_all(top.content),
    )


def _resharded() -> Iterator[Case]:
    links = mixed_links()
    files, last = encode_chain(*links), links[-1].content
    whole = last | {"tensors": [entry(x) | {"data": x["data"]} for x in last["tensors"]]}
    target = laid_out(whole, 3, rows(3), COLUMNS)
    yield case(
        "resharder/valid/patch-new-layouts",
        "RES-5 VER-4",
        "The result has the same bits, and the chain is left as it was.",
        files,
        steps.reshard(target, PATH, "b"),
        steps.inspect(target, "b", alone_or_on=pinned_by(files)),
        *({"kept": folder} for folder in ("step-0", "step-1", "step-2", PATH)),
    )
    yield case(
        "resharder/valid/patch-new-mesh",
        "RES-5 RES-2",
        "A patched tensor keeps its own steps, and not those of its base.",
        CHAIN,
        steps.request("reshard", destination="b", world_size=4, mesh=mesh(dp=4)),
        steps.inspect(content(4, version(3, flat_rows(4))), "b", alone_or_on=pinned_by(CHAIN)),
    )
    step = steps.reshard(content(3, version(3, rows(3))), PATH, "b")
    yield case(
        "resharder/invalid/patch-link-absent",
        "RES-5 READ-8",
        "The first base is not there.",
        without(CHAIN, "step-2/"),
        rejected(step, "base_mismatch"),
        steps.inspect(None, "b"),
    )
