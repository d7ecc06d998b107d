"""The first cases of each fuzz target. `make fuzz` goes on from there."""

import pytest

from fuzz import native, runner


@pytest.mark.parametrize("target", runner.TARGETS)
def test_a_short_run_finds_nothing(target):
    findings = []
    outcomes, _ = runner.fuzz(target, range(60), report=findings.append)
    assert not findings
    assert len(outcomes) > 1


def test_the_runner_reports_crashes_hangs_and_greed(monkeypatch):
    def spin():
        while True:
            pass

    faults = [lambda: {}["key"], spin, lambda: bytearray(2**33)]
    monkeypatch.setattr(native, "use", lambda path, chance: faults.pop()())
    monkeypatch.setattr(runner, "CASE_SECONDS", 0.2)
    outcomes, distinct = runner.fuzz("index", range(3), report=lambda text: None)
    assert (outcomes, distinct) == ({"FINDING": 3}, 3)
