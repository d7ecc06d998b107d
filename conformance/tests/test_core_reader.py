"""The example reader stands alone, passes the core level, and reads what anyshard writes."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from suite_helpers import SEEDED, imports_of, run

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.example import core_reader
from anyshard_conformance.reference import Reference
from anyshard_conformance.session import Session
from anyshard_conformance.strategies import contents, write_hints


def test_it_needs_only_zarr_and_numpy():
    assert imports_of(Path(core_reader.__file__)) == {"numpy", "zarr"}


@pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.integration)])
def test_a_copy_passes_the_core_level_as_a_program(tmp_path, examples):
    command = shlex.join([sys.executable, str(shutil.copy(core_reader.__file__, tmp_path))])
    result = run(command, "--examples", examples, "--json", tmp_path / "report.json")
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["levels"] == ["core"]
    assert report["outcomes"].keys() == {"passed"}
    assert sum(each["examples"] for each in report["results"]) == examples


@settings(SEEDED, max_examples=40)
@given(contents(), write_hints())
def test_it_reads_what_the_reference_writes(content, hints):
    def both(request):
        return (core_reader.answer if request["op"] == "read" else Reference())(request)

    with Session(both, Case("both", "", "core", [])) as session:
        session.take(*steps.save_parts(content, hints=hints), steps.commit())
        session.take(*steps.read_all(content))
