"""The reference implementation passes at every level."""

import pytest

from anyshard_conformance.cases import fixed_cases
from anyshard_conformance.reference import Reference
from anyshard_conformance.runner import Runner

EXAMPLES = {
    "read-whole": 400,
    "damage-is-never-data": 300,
    "load-any-layout": 900,
    "write-once": 500,
    "there-and-back": 200,
    "by-way-of": 100,
    "steps-follow-the-mesh": 400,
    "lifecycle": 100,
}


@pytest.mark.parametrize("case", fixed_cases(), ids=lambda case: case.name)
def test_fixed_case(case):
    (result,) = Runner(Reference()).cases([case])
    assert (result.outcome, result.message) == ("passed", "")


@pytest.mark.parametrize(("name", "examples"), EXAMPLES.items())
def test_property(name, examples, tmp_path):
    (result,) = Runner(Reference()).properties(examples, seed=0, only=[f"property/{name}"])
    assert result.outcome == "passed", f"{result.message}\nSee {result.case.write(tmp_path)}"
    assert result.examples >= examples
