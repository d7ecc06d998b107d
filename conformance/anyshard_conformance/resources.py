"""The data files: inside the packages in a wheel, and beside them in a checkout."""

import json
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator  # type: ignore[import-untyped]
from jsonschema.exceptions import best_match  # type: ignore[import-untyped]
from referencing import Registry, Resource

from anyshard_conformance.oracle import Json

_HERE = Path(__file__).resolve().parent
_IS_WHEEL = (_HERE / "cases").is_dir()
CASES = _HERE / "cases" if _IS_WHEEL else _HERE.parent / "cases"
SCHEMAS = _HERE.parent / "anyshard/schemas" if _IS_WHEEL else _HERE.parents[1] / "schemas"


def schema_fault(kind: str, document: Json) -> str | None:
    """Why a document does not satisfy `<kind>.schema.json`, if it does not."""
    error = best_match(_validator(kind).iter_errors(document))
    return error and f"{error.json_path}: {error.message[:200]}"


@cache
def _validator(kind: str) -> Draft202012Validator:
    registry: Registry[Json] = Registry().with_resources(
        (file.name, Resource.from_contents(json.loads(file.read_bytes())))
        for file in SCHEMAS.glob("*.schema.json")
    )
    return Draft202012Validator({"$ref": f"{kind}.schema.json"}, registry=registry.crawl())
