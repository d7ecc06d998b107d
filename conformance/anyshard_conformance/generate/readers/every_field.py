"""Reader-level cases that change each field of each document in turn.

The changes are those that JSON libraries let through by default. serde takes null for an absent
field and an array for an object, and skips unknown fields. Go's encoding/json gives an absent
field its zero, so a port may take a zero for absence. JavaScript has no integers. All three keep
the last of two equal keys.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Files, base_pin, encode, under
from anyshard_conformance.generate.kit import (
    EITHER,
    EMPTY,
    FLATTEN,
    Edit,
    bucket,
    content,
    explicit,
    mapping,
    mesh,
    number,
    on,
    own,
    pad,
    rows,
    series,
    setting,
    split,
    tensor,
)
from anyshard_conformance.oracle import Json
from anyshard_conformance.resources import schema_fault

_Path = tuple[str | int, ...]
_AGAIN = "<again>"  # Starts a key that is there already, until the document is text.
_CHANGES = {
    "null": "is null",
    "absent": "is absent",
    "negative": "is negative",
    "zero": "is 0",
    "empty": "is empty",
    "fraction": "has a fraction",
    "array": "is an array in place of an object",
    "unknown": "has a field where none is allowed",
    "repeat": "has a key twice",
}
_CODES = {"manifest": EITHER, "root": "invalid_document not_a_checkpoint"}
_SCHEMA_RULES = {"array": "ARR-1", "index": "ARR-4"}
_BASE = encode(content(1))


class _Sample(NamedTuple):
    """A small checkpoint, with one document that has some of the fields."""

    kind: str
    body: Json
    added: Json = None  # To that document.

    def files(self, edit: Edit) -> Files:
        edits: dict[str, Edit] = {"declaration": _emptied, f"{self.kind}_text": edit}
        if self.added:
            edits[self.kind] = lambda document: document.update(self.added)
        if "base" not in (self.added or {}):
            return under(steps.PATH, encode(self.body, None, edits))
        delta = encode(self.body, None, edits, self.added["base"])
        return under(steps.PATH, delta) | under("base", _BASE)

    def document(self) -> Json:
        texts: list[bytes] = []
        self.files(texts.append)
        return json.loads(texts[0])

    def with_document(self, document: Json) -> Files:
        text = json.dumps(document, separators=(",", ":")).replace(_AGAIN, "")
        return self.files(lambda old: text.encode())


def cases() -> Iterator[Case]:
    found: defaultdict[tuple[str, str], dict[str, Files]] = defaultdict(dict)
    for sample in _samples():
        document = sample.document()
        for path, label, value in _places(document, (), ""):
            for change, new in _changed(value).items():
                holder = [copy.deepcopy(document)]
                setting(0, *path, to=new)(holder)
                is_new = holder and label not in found.get((sample.kind, change), ())
                if is_new and _is_fault(sample.kind, change, label, holder[0]):
                    found[sample.kind, change][label] = sample.with_document(holder[0])
    for (kind, change), variants in found.items():
        cited = "DOC-1" if change in ("fraction", "repeat") else _SCHEMA_RULES.get(kind, "DOC-2")
        codes = _CODES.get(kind, "invalid_document").split()
        if change == "empty" and "version" in variants:
            codes.append("unsupported_version")
        yield series(
            f"full/invalid/{change}-in-{kind}",
            f"READ-1 {cited}",
            f"One thing after another in the {kind} {_CHANGES[change]}.",
            variants,
            steps.rejected(steps.request("validate"), *codes),
        )


def _changed(value: Json) -> Json:
    changes: Json = {"null": None, "absent": ...}
    if type(value) is int:
        changes |= {"negative": -17, "zero": 0, "fraction": float(value)}
    elif isinstance(value, str | list):
        changes["empty"] = value[:0]
    elif isinstance(value, dict):
        changes |= {"array": [*value.values()], "unknown": value | {"future": 1}}
        if value:
            last = [*value][-1]
            changes["repeat"] = value | {_AGAIN + last: value[last]}
    return changes


def _is_fault(kind: str, change: str, label: str, document: Json) -> bool:
    if change in ("fraction", "repeat"):  # No schema sees these.
        return label != "fill_value"
    return schema_fault(kind, document) is not None


def _places(tree: Json, path: _Path, label: str) -> Iterator[tuple[_Path, str, Json]]:
    """Each thing in a document, with a label that things of one kind share."""
    yield path, label.removeprefix("attributes.anyshard.") or "whole", tree
    if isinstance(tree, dict):
        for key, item in tree.items():
            yield from _places(item, (*path, key), f"{label}.{key}".lstrip("."))
    elif isinstance(tree, list):
        naming = "name" if label.endswith("codecs") else "step"
        for at, item in enumerate(tree):
            name = item.get(naming, "0") if isinstance(item, dict) else "0"
            yield from _places(item, (*path, at), f"{label}.{name}")


def _emptied(declaration: Json) -> None:
    """No reader compares it with the manifest, so it need not repeat that."""
    for name in ("meshes", "layouts", "buffers", "optimizers", "values"):
        declaration.pop(name, None)
    declaration["tensors"] = []


def _samples() -> Iterator[_Sample]:
    nothing, one = content(1), content(1, EMPTY)
    yield _Sample("root", nothing)
    yield _Sample("declaration", nothing)
    yield _Sample("manifest", nothing, {"value_ranks": 0, "replaces": "0" * 64})
    yield _Sample("manifest", nothing, {"base": base_pin(_BASE)})

    group = {"name": "g", "parameters": ["p"], "hyperparameters": {}}
    optimizer = {"name": "o", "algorithm": "", "groups": [group], "attributes": {}}
    yield _Sample("manifest", nothing, {"optimizers": [optimizer | {"state": {"p": {"n": ""}}}]})
    values = {"i": {"int": "1"}, "f": number(1.0), "b": {"bytes": ""}, "t": {"tuple": []}}
    array = {"array": {"dtype": "uint8", "shape": [1], "data": "AA=="}}
    yield _Sample("manifest", nothing, {"values": values | {"m": mapping(a="b"), "a": array}})

    listed = {"name": "e", "shape": [1, 0], "dtype": "bool", "layout": 0}
    for fields in (
        {"role": "other", "trainable": True, "aliases": ["a"], "attributes": {}, "replica": 0},
        {"role": "optimizer", "parameter": "p", "optimizer": "o", "slot": "m"},
        {"role": "gradient", "parameter": "p", "reduction": "sum"},
    ):
        yield _Sample("manifest", one, {"tensors": [listed | fields]})
    padding = {"multiple": 1, "per_rank": 1}
    cut = split("tp", 1, rule="even", unit=2, parts=1, sections=1)
    flat = [0, 6], on(mesh(dp=1), FLATTEN)
    for layout in (
        on(mesh([0], dp=1, tp=1), own("dp", 0), pad("tp", 0, **padding), cut),
        explicit(),
        bucket({"e": flat}, offsets=[0])[0],
        bucket({"e": flat}, "dp", align=1, offsets=[0], length=0, **padding)[0],
    ):
        yield _Sample("manifest", content(1, EMPTY | {"layout": layout}))

    yield _Sample("part", content(1, rank_values=[{"v": ""}]), {"replica_crcs": {"w": 0}})
    yield _Sample("array", content(1, tensor("w", [1], rows(1))))  # It need not give `endian`.
    for kind in ("part", "array", "index"):
        yield _Sample(kind, content(1, tensor("w", [1], rows(1), "uint16")))
