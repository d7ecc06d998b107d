"""The source of schemas/anyshard.schema.json: the format's other schemas, joined in one file."""

import json

from anyshard_conformance.oracle import Json
from anyshard_conformance.resources import SCHEMAS

FILE = SCHEMAS / "anyshard.schema.json"
_DOCUMENTS = ("root", "manifest", "declaration", "part", "tombstone")


def text() -> str:
    definitions: Json = {}
    for name in (*_DOCUMENTS, "note", "array", "index", "definitions"):
        source = (SCHEMAS / f"{name}.schema.json").read_text()
        schema = json.loads(source.replace('"definitions.schema.json#', '"#'))
        dialect, inner = schema.pop("$schema"), schema.pop("$defs", {})
        del schema["$id"]
        added = inner if name == "definitions" else {f"{name}_document": schema} | inner
        assert not added.keys() & definitions.keys()
        definitions |= added

    def rules(name: str) -> Json:
        return {"$ref": f"#/$defs/{name}_document"}

    def called(name: Json) -> Json:
        return _with(attributes=_with(anyshard=_with(document=name)))

    by_name = [{"if": called({"const": name}), "then": rules(name)} for name in _DOCUMENTS]
    joined = {
        "$schema": dialect,
        "$id": FILE.name,
        "$comment": "Generated from the other schemas by `make cases`. Do not edit.",
        "title": "Any zarr.json of an anyshard checkpoint",
        "description": "Picks the rules by the kind of node, the codec and the document's name.",
        "type": "object",
        "if": _with(node_type={"const": "array"}),
        "then": {
            "if": _with(codecs={"type": "array", "contains": _with(name={"const": "bytes"})}),
            "then": rules("index"),
            "else": rules("array"),
        },
        "else": {
            "if": _with(attributes=_with(**{"anyshard.deltas_in": True}) | {"maxProperties": 1}),
            "then": rules("note"),
            "else": called({"enum": list(_DOCUMENTS)}) | {"allOf": by_name},
        },
        "$defs": definitions,
    }
    return json.dumps(joined, indent=1) + "\n"


def _with(**members: Json) -> Json:
    return {"type": "object", "required": list(members), "properties": members}
