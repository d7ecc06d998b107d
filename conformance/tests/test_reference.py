"""The reference implementation passes at every level."""

import re
from dataclasses import replace

import pytest

from anyshard_conformance import mixed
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
    "read-a-chain": 50,
    "damage-in-a-chain": 25,
    "load-a-chain": 50,
    "reshard-a-chain": 25,
}


@pytest.mark.parametrize("case", fixed_cases(), ids=lambda case: case.name)
def test_fixed_case(case):
    (result,) = Runner(Reference()).cases([case])
    assert (result.outcome, result.message) == ("passed", "")


def test_it_reads_all_that_is_valid_though_a_reader_may_refuse_it():
    cases = [
        replace(case, steps=[{key: x[key] for key in ("request", "accepted")} for x in case.steps])
        for case in fixed_cases()
        if re.search(r"valid/.*(-beyond-(?!limits)|tail-at)", case.name)
        and "invalid" not in case.name
    ]
    results = list(Runner(Reference()).cases(cases))
    assert len(results) == 8
    assert [(each.case.name, each.message) for each in results if each.outcome != "passed"] == []


def test_it_passes_as_a_split_writer():
    runner = Runner(Reference(), ["split-writer"], mixed=True)
    results = runner.properties(120, seed=0)
    assert [each.outcome for each in results] == ["passed"] * 3


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.integration)])
def test_it_shares_saves_with_itself(stride):
    results = list(Runner(Reference()).cases(list(mixed.variants(fixed_cases()))[::stride]))
    assert len(results) > 300 / stride
    assert [(each.case.name, each.message) for each in results if each.outcome != "passed"] == []


@pytest.mark.parametrize(
    ("name", "examples"),
    [
        *[(name, count // 5) for name, count in EXAMPLES.items()],  # So `make test` stays quick.
        *[pytest.param(*each, marks=pytest.mark.integration) for each in EXAMPLES.items()],
    ],
)
def test_property(name, examples, tmp_path):
    (result,) = Runner(Reference()).properties(examples, seed=0, only=[f"property/{name}"])
    assert result.outcome == "passed", f"{result.message}\nSee {result.case.write(tmp_path)}"
    assert result.examples >= examples
