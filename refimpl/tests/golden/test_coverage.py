"""The golden checkpoints satisfy the schemas, and between them use all that the schemas define."""

import json
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator

from anyshard._documents.manifest import FEATURES
from support.schemas import REGISTRY, SCHEMAS, validator

# These define nothing that a reader has to understand. The first only joins the others.
NOT_OF_THE_FORMAT = [
    f"{name}.schema.json" for name in ("anyshard", "case", "note", "portable", "rules", "transform")
]
ONLY_FORBIDDING = ("allOf", "if", "then", "else", "dependentSchemas", "no_key")


@cache
def documents():
    """Each distinct zarr.json, with the name of its schema."""
    found = []
    for text in {file.read_bytes() for file in Path(__file__).parent.rglob("zarr.json")}:
        document = json.loads(text)
        if document["node_type"] == "group":
            found.append((document["attributes"]["anyshard"]["document"], document))
        else:
            is_index = document["codecs"][0]["name"] == "bytes"
            found.append(("index" if is_index else "array", document))
    return found


def has_patches(document):
    body = document.get("attributes", {}).get("anyshard", {})
    return "patch" in body.get("features", ()) or "depth" in body.get("base", ())


def defined(schema, at):
    """The place of each property, alternative and enum value in a schema."""
    if not isinstance(schema, dict | list):
        return
    for key, inner in schema.items() if isinstance(schema, dict) else enumerate(schema):
        if key in ONLY_FORBIDDING:
            continue
        if key == "properties":
            yield from (f"{at}/{key}/{name}" for name in inner if inner[name] is not False)
        elif key in ("anyOf", "oneOf"):
            yield from (f"{at}/{key}/{number}" for number in range(len(inner)))
        elif key == "enum":
            yield from (f"{at}/enum/{json.dumps(value)}" for value in inner)
        yield from defined(inner, f"{at}/{key}")


def used(value, schema, at):
    """The places in a schema that describe some part of a valid `value`."""
    yield at
    if isinstance(schema, bool):
        return
    if "enum" in schema:
        yield f"{at}/enum/{json.dumps(value)}"
    if "$ref" in schema:
        file, _, pointer = schema["$ref"].partition("#")
        target = f"{file or at.partition('#')[0]}#{pointer}"
        yield from used(value, schema_at(target), target)
    for key in ("anyOf", "oneOf"):
        for number, option in enumerate(schema.get(key, ())):
            if fits(f"{at}/{key}/{number}", json.dumps(value)):
                yield from used(value, option, f"{at}/{key}/{number}")
    for name, item in value.items() if isinstance(value, dict) else ():
        if name in schema.get("properties", ()):
            yield from used(item, schema["properties"][name], f"{at}/properties/{name}")
        elif "additionalProperties" in schema:
            yield from used(item, schema["additionalProperties"], f"{at}/additionalProperties")
    for number, item in enumerate(value if isinstance(value, list) else ()):
        if number < len(schema.get("prefixItems", ())):
            yield from used(item, schema["prefixItems"][number], f"{at}/prefixItems/{number}")
        elif "items" in schema:
            yield from used(item, schema["items"], f"{at}/items")


@cache
def schema_at(place):
    return REGISTRY.resolver().lookup(place).contents


@cache
def fits(place, text):
    return Draft202012Validator({"$ref": place}, registry=REGISTRY).is_valid(json.loads(text))


def test_they_satisfy_the_schemas():
    for kind, document in documents():
        validator(kind).validate(document)
        validator("anyshard").validate(document)
        if has_patches(document):
            validator("patch").validate(document)


def test_they_use_every_property_alternative_and_enum_value():
    wanted, found = set(), set()
    for file in SCHEMAS.keys() - NOT_OF_THE_FORMAT:
        wanted.update(defined(SCHEMAS[file], f"{file}#"))
    for kind, document in documents():
        found.update(used(document, SCHEMAS[f"{kind}.schema.json"], f"{kind}.schema.json#"))
        if has_patches(document):
            found.update(used(document, SCHEMAS["patch.schema.json"], "patch.schema.json#"))
    assert 'definitions.schema.json#/$defs/dtype/enum/"bool"' in wanted
    assert sorted(wanted - found) == []


def test_they_use_every_feature():
    roots = (each["attributes"]["anyshard"] for kind, each in documents() if kind == "root")
    assert {feature for root in roots for feature in root["features"]} == FEATURES
