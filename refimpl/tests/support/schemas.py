"""The JSON schemas, ready to validate with."""

import json

from jsonschema import Draft202012Validator
from referencing import Registry, Resource

from support.helpers import REPOSITORY

SCHEMAS = {
    file.name: json.loads(file.read_text())
    for file in (REPOSITORY / "schemas").glob("*.schema.json")
}
REGISTRY = Registry().with_resources(
    (name, Resource.from_contents(s)) for name, s in SCHEMAS.items()
)


def validator(kind):
    file = f"{kind}.schema.json"
    reference = file if file in SCHEMAS else f"definitions.schema.json#/$defs/{kind}"
    return Draft202012Validator({"$ref": reference}, registry=REGISTRY)
