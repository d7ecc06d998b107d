"""Reader-level cases on spellings and lengths that some libraries let through."""

from collections.abc import Iterator

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Files, base_pin, encode, under
from anyshard_conformance.generate.kit import (
    EITHER,
    EMPTY,
    FLATTEN,
    SMALL,
    W,
    bucket,
    content,
    mesh,
    number,
    on,
    replacing,
    rows,
    series,
    setting,
    split,
    stored,
    with_layout,
)
from anyshard_conformance.oracle import Json

_VALIDATE = steps.request("validate")


def cases() -> Iterator[Case]:
    yield from _spellings()
    yield from _lists()


def _spellings() -> Iterator[Case]:
    def shouted(body: Json) -> None:
        for each in (body, *body.get("tensors", []), *body.get("arrays", [])):
            each.update({key.upper(): [] for key in each} | {key.title(): 7 for key in each})

    files = {"beside": stored(SMALL, root=shouted, manifest=shouted, part=shouted)}
    description = "Unknown members have the names of known ones, in capitals."
    yield series("core/valid/members-in-capitals", "VER-3", description, files, steps.read(W))
    yield series("full/valid/members-in-capitals", "VER-3", description, files, _VALIDATE)
    files = {"key": stored(SMALL, manifest_text=replacing(b'"shape"', rb'"sh\u0061pe"'))}
    files["name"] = stored(SMALL, part_text=replacing(b'["w"]', rb'["\u0077"]'))
    description = "A key or a name is written with an escape that it does not need."
    yield series("core/valid/needless-escapes", "DOC-1", description, files, steps.read(W))

    def texts(*changes: tuple[str, bytes, bytes]) -> dict[str, Files]:
        body = content(1, EMPTY, values={"v": 1})
        return {name: stored(body, manifest_text=replacing(old, new)) for name, old, new in changes}

    def values(tag: str, *spellings: Json) -> dict[str, Files]:
        return {str(n): stored(content(1, values={"v": {tag: x}})) for n, x in enumerate(spellings)}

    def keys(*pairs: tuple[Json, Json]) -> dict[str, Files]:
        return values(
            "map", *([[first, 0], ["between", 0], [second, 0]] for first, second in pairs)
        )

    def located(*locators: str) -> dict[str, Files]:
        base = encode(content(1))
        deltas = (encode(content(1), base=base_pin(base, each)) for each in locators)
        return {str(n): under(steps.PATH, x) | under("base", base) for n, x in enumerate(deltas)}

    value, end = b'"v":1', b'"]}}}'
    big = {"int": str(2**53)}
    for name, cited, description, variants in (
        (
            "not-quite-json",
            "DOC-1",
            "The manifest is what some parsers take for JSON.",
            texts(
                ("text-after", end, end + b"{}"),
                ("brace-after", end, end + b"}"),
                ("bracket-after", end, end + b"]"),
                ("trailing-comma", value, value + b","),
                ("comment", value, value + b"/**/"),
                ("leading-zero", value, b'"v":01'),
                ("exponent", value, b'"v":1e0'),
                ("raw-newline", value, b'"v":"\n"'),
                ("encoded-surrogate", value, b'"v":"\xed\xa0\x80"'),
                ("overlong-utf-8", value, b'"v":"\xc0\xaf"'),
            ),
        ),
        (
            "key-twice-elsewhere",
            "DOC-1",
            "A key is repeated among named values, in an unknown member, or behind an escape.",
            texts(
                ("values", value, value + b',"v":2'),
                ("after-null", value, b'"v":null,' + value),
                ("escaped", value, value + rb',"\u0076":1'),
                ("unknown-member", b'"save"', b'"future":1,"future":2,"save"'),
                ("in-unknown-member", b'"save"', b'"future":[{"a":1,"a":2}],"save"'),
            ),
        ),
        (
            "other-spelling",
            "DOC-2",
            "A member's name or a word from a list is not spelt as the schema has it.",
            texts(
                ("capitals", b'"world_size"', b'"World_Size"'),
                ("role", b'"parameter"', b'"Parameter"'),
                ("role-as-object", b'"parameter"', b'{"parameter":null}'),
                ("dtype-of-every-object", b'"uint8"', b'"constructor"'),
                ("integer-as-text", b'"world_size":1', b'"world_size":"1"'),
                ("boolean-as-integer", b'"role"', b'"trainable":1,"role"'),
                ("digest-with-newline", end, rb"\n" + end),
                ("two-tags", value, b'"v":{"int":"1","float":"1"}'),
                ("no-tag", value, b'"v":{}'),
            ),
        ),
        (
            "surrogates",
            "MOD-1",
            "A string has half of a surrogate pair, or has the halves in the wrong order.",
            texts(
                ("low", value, rb'"v":"\udc00"'),
                ("high-then-letter", value, rb'"v":"\ud800\u0041"'),
                ("reversed", value, rb'"v":"\udc00\ud800"'),
            ),
        ),
        (
            "zero-for-absent",
            "DOC-2",
            "A field that does not apply is null or empty, in place of absent.",
            texts(
                *(
                    (f"{name}-{n}", b'"role"', b'"%s":%s,"role"' % (name.encode(), text))
                    for name in ("parameter", "optimizer", "slot", "reduction")
                    for n, text in enumerate((b'""', b"null"))
                )
            )
            | {"index": stored(content(1), part=setting("index", to=None))},
        ),
        (
            "float-misspelt",
            "MOD-7",
            "A float is spelt as some language would, and JSON does not.",
            values(
                "float",
                *("NaN", "+1", "infinity", "Inf", "-nan", "+inf", ".5", "5.", "01"),
                *("0x1p3", "1_0", " 1", "1\n", "", "\u0661", 1.5),
            ),
        ),
        (
            "integer-misspelt",
            "MOD-7",
            "A tagged integer is not plain decimal digits.",
            values(
                "int", "+1", "01", "1.0", "1e3", "0x10", "1_0", " 1", "1\n", "", "-", "\u0661", 1
            ),
        ),
        (
            "base64-misspelt",
            "MOD-7",
            "Bytes are in a form that some decoders take.",
            values("bytes", "AA\nE=", "AAE=\n", "-_-_", "AA==AA==", "AAE==", "A===", [0]),
        ),
        (
            "keys-alike",
            "MOD-7",
            "A map has two keys that are equal, though not the same.",
            keys(
                *(("a", "a"), (0, False), (1, number(1.0)), (number(0.0), number(-0.0))),
                *(
                    (7, {"int": "7"}),
                    (big, number(2.0**53)),
                    ({"bytes": "AA=="}, {"bytes": "AB=="}),
                ),
                ({"tuple": [1]}, {"tuple": [True]}),
                *((0, {"int": "-0"}), ({"int": str(2**64)}, number(2.0**64))),
            ),
        ),
        (
            "no-key-inside-tuple",
            "MOD-7",
            "A map's key is a map, or is a tuple that holds a list.",
            values("map", [[{"map": []}, 0]], [[{"tuple": [[]]}, 0]]),
        ),
        (
            "locator-misspelt",
            "DOC-2",
            "A base's locator is empty or absolute, or has a backslash or a NUL.",
            located("", "/base", "..\\base", "../base\0"),
        ),
    ):
        refusal = steps.rejected(_VALIDATE, "invalid_document")
        yield series(f"full/invalid/{name}", f"READ-1 {cited}", description, variants, refusal)


def _lists() -> Iterator[Case]:
    """Code that pairs two lists off, or fills an array of fixed size, stops at the shorter."""

    def resized(longer: bool, stage: str, *path: str | int, body: Json = SMALL) -> Files:
        def edit(tree: Json) -> None:
            for key in path:
                tree = tree[key]
            tree[:] = [*tree, tree[-1]] if longer else tree[:-1]

        return stored(body, None, **{stage: edit})

    sharding = "codecs", 0, "configuration"
    pair = content(1, values={"v": {"map": [[1, 2]]}})
    array = content(1, values={"v": {"array": {"dtype": "uint8", "shape": [2], "data": "AAE="}}})
    flat = [0, 6], on(mesh(dp=2), FLATTEN)
    two = content(2, EMPTY | {"layout": rows(2)})
    for name, longer in (("longer", True), ("shorter", False)):
        count = 3 if longer else 1
        layouts = {
            "ranks": on(mesh([*range(count)], dp=2)),
            "sizes": on(mesh(dp=2), split("dp", 1, rule=[6, 0, 0][:count])),
            "offsets": bucket({"e": flat, "idle": flat}, offsets=[0] * count)[0],
            "member-shape": bucket({"e": ([0, 6, 1][:count], flat[1])})[0],
        }
        variants = {
            "parts": resized(longer, "manifest", "parts"),
            "pair": resized(longer, "manifest", "values", "v", "map", 0, body=pair),
            "small-array": resized(longer, "manifest", "values", "v", "array", "shape", body=array),
            "pieces": resized(longer, "part", "pieces"),
            "arrays": resized(longer, "part", "arrays"),
            "objects": resized(longer, "part", "arrays", 0, "objects"),
            "shape": resized(longer, "array", "shape"),
            "object-shape": resized(longer, "array", "chunk_grid", "configuration", "chunk_shape"),
            "chunk-shape": resized(longer, "array", *sharding, "chunk_shape"),
            "codecs": resized(longer, "array", "codecs"),
            "inner-codecs": resized(longer, "array", *sharding, "codecs"),
            "index-codecs": resized(longer, "array", *sharding, "index_codecs"),
            "codecs-of-index": resized(longer, "index_metadata", "codecs"),
            "shape-of-index": resized(longer, "index_metadata", "shape"),
            **{label: with_layout(two, layout) for label, layout in layouts.items()},
        }
        description = f"One list after another is {name} than it should be."
        refusal = steps.rejected(_VALIDATE, *EITHER.split())
        yield series(
            f"full/invalid/list-{name}", "READ-1 DOC-2 DOC-3", description, variants, refusal
        )
        variants = {
            table: resized(longer, "index", table) for table in ("rows", "intervals", "crcs")
        }
        variants["pieces"] = resized(
            longer, "part", "pieces", body=content(2, W, W | {"name": "v"})
        )
        description = f"One table of the index after another is {name} than it should be."
        refusal = steps.rejected(steps.read(W), *EITHER.split())
        yield series(f"core/invalid/table-{name}", "CORE-9 IDX-1", description, variants, refusal)
