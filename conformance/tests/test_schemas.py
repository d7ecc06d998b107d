"""Stock validators take the schemas as they are, by the lines in schemas/README.md."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from suite_helpers import REPOSITORY

import anyshard
from anyshard_conformance.cases import fixed_cases, unpack
from anyshard_conformance.resources import SCHEMAS, schema_fault

LINES = re.search(r"```sh\n(.*?)\n(.*?)\n```", (SCHEMAS / "README.md").read_text()).groups()
VALIDATORS = [
    pytest.param(LINES[0], id="check-jsonschema"),
    pytest.param(LINES[1], id="ajv", marks=pytest.mark.integration),
]
KINDS = ("root", "manifest", "declaration", "part", "tombstone", "note", "array", "index")


def shell(line, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": folder, "env": {"PATH": path}, "text": True}
    done = subprocess.run(line, shell=True, capture_output=True, **options)
    return done.returncode, done.stdout + done.stderr


def kind_of(file):
    document = json.loads(file.read_bytes())
    if document["node_type"] == "array":
        return "index" if document["codecs"][0]["name"] == "bytes" else "array"
    return document["attributes"].get("anyshard", {"document": "note"})["document"]


@pytest.fixture
def documents(tmp_path):
    """A file of each kind, among the checkpoints in `tmp_path / "checkpoint"`."""
    folder = tmp_path / "checkpoint"
    shutil.copytree(REPOSITORY / "spec/example", folder / "example")
    anyshard.save(folder / "base", {"w": np.ones(3)}, compression="zstd")
    anyshard.save(folder / "delta", {"v": np.ones(3)}, base=folder / "base", compression="blosc")
    anyshard.save_part(folder / "base", {}, rank=0, world_size=2, save_id="abandoned")
    anyshard.gc(folder / "base", min_age=0)
    for name in ("anyshard", "portable"):
        shutil.copy(SCHEMAS / f"{name}.schema.json", tmp_path)
    found = {kind_of(file): file for file in sorted(folder.rglob("zarr.json"))}
    assert found.keys() == set(KINDS)
    return found


@pytest.mark.parametrize("line", VALIDATORS)
def test_one_line_checks_each_kind_of_document(line, documents, tmp_path):
    portable = line.replace("anyshard.schema", "portable.schema")
    for command in (line, portable):
        status, output = shell(command, tmp_path)
        assert status == 0, output

    for kind, file in documents.items():
        document = json.loads(file.read_bytes())
        if kind in ("array", "index"):
            document["shape"] = []
        elif kind == "note":
            document["attributes"]["anyshard.deltas_in"] = 1
        elif kind == "tombstone":
            document["zarr_format"] = 2
        else:
            document["attributes"]["anyshard"] = {"document": kind}
        file.write_text(json.dumps(document | {"future": 1} if kind == "root" else document))
    status, output = shell(line, tmp_path)
    blamed = set(re.findall(r"(checkpoint/\S*zarr.json)(?:::| invalid)", output))
    assert status != 0
    assert blamed == {str(file.relative_to(tmp_path)) for file in documents.values()}
    assert shell(portable, tmp_path)[0] != 0


@pytest.mark.parametrize("line", VALIDATORS)
def test_it_accepts_the_valid_cases(line, tmp_path):
    shutil.copy(SCHEMAS / "anyshard.schema.json", tmp_path)
    distinct = {
        data
        for case in fixed_cases()
        if case.name.startswith("full/valid/") and "beyond" not in case.name
        for key, data in case.files.items()
        if key.endswith("zarr.json")
    }
    assert len(distinct) > 300
    unpack({f"checkpoint/{n}/zarr.json": data for n, data in enumerate(distinct)}, tmp_path)
    status, output = shell(line, tmp_path)
    assert status == 0, output


@pytest.mark.integration
@pytest.mark.parametrize("name", sorted(file.name for file in SCHEMAS.glob("*.schema.json")))
def test_each_compiles_in_ajv_s_strict_mode(name):
    others = "" if name.startswith(("anyshard", "definitions")) else "-r definitions.schema.json"
    status, output = shell(
        f"ajv compile --spec=draft2020 --strict=true -s {name} {others}", SCHEMAS
    )
    assert (status, output.strip()) == (0, f"schema {name} is valid")


@pytest.mark.parametrize("file", sorted(SCHEMAS.glob("*.schema.json")), ids=lambda file: file.name)
def test_each_has_an_id_and_says_what_it_is(file):
    schema = json.loads(file.read_bytes())
    assert schema["$id"] == file.name
    assert all(each.get("description") for each in (schema, *schema.get("$defs", {}).values()))


def test_the_joined_schema_needs_no_other_file():
    references = re.findall(r'"\$ref": "(.)', (SCHEMAS / "anyshard.schema.json").read_text())
    assert set(references) == {"#"}


def test_the_joined_schema_picks_the_right_rules(documents):
    for kind, file in documents.items():
        document = json.loads(file.read_bytes())
        assert [each for each in KINDS if not schema_fault(each, document)] == [kind]
        assert not schema_fault("anyshard", document)
    assert schema_fault("anyshard", {"zarr_format": 3, "node_type": "group", "attributes": {}})
