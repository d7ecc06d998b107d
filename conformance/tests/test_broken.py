"""The suite catches each broken implementation, and blames the right requirement."""

import pytest
from broken_chains import chain_reader
from broken_ports import BROKEN

from anyshard_conformance.cases import fixed_cases
from anyshard_conformance.runner import PROPERTY_HEADINGS, Runner

CASES = fixed_cases()
# It takes hundreds of examples to meet their faults.
RARELY_DRAWN = ("joined_axes_in_mesh_order", "alignment_ignored")


@pytest.mark.parametrize("name", BROKEN)
def test_a_fixed_case_catches_it(name):
    level, requirement, answer, _ = BROKEN[name]
    chosen = [case for case in CASES if requirement in case.requirements]
    results = Runner(answer, [level]).cases(chosen)
    assert any(each.outcome == "failed" and each.case.level == level for each in results)


def test_the_reader_of_chains_passes_without_its_slips():
    chosen = [case for case in CASES if "patch" in case.name]
    results = list(Runner(chain_reader()).cases(chosen))
    assert len(results) > 15
    assert [(each.case.name, each.message) for each in results if each.outcome != "passed"] == []


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.integration] if name in RARELY_DRAWN else [])
        for name, each in BROKEN.items()
        if each.property
    ],
)
def test_a_property_catches_it(name):
    level, _, answer, found_by = BROKEN[name]
    runner = Runner(answer, [level], shrink=False)
    (result,) = runner.properties(5000, seed=0, only=[f"property/{found_by}"])
    assert result.outcome == "failed"
    (replayed,) = runner.cases([result.case])
    assert replayed.outcome == "failed"


def test_every_property_is_shown_to_fail():
    shown = {f"property/{each.property}" for each in BROKEN.values() if each.property}
    assert shown == {heading.name for heading in PROPERTY_HEADINGS}
