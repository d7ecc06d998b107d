"""Run cases and properties against an implementation."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import accumulate, pairwise

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.stateful import run_state_machine_as_test

from anyshard_conformance import lifecycle, mixed, steps
from anyshard_conformance.cases import Case
from anyshard_conformance.contract import FIRST_FEATURES, Crashed, Implementation
from anyshard_conformance.levels import LEVELS, at_level, under_test
from anyshard_conformance.properties import PROPERTIES, Drawing, Property
from anyshard_conformance.session import Failure, Session
from anyshard_conformance.shrinking import OutOfTime, Tally

_PROPERTIES = [*PROPERTIES, Property(lifecycle.HEADING, lifecycle.SHARE, None)]
_MIXED = [replace(x, heading=each) for x in _PROPERTIES for each in mixed.variants([x.heading])]
PROPERTY_HEADINGS = [each.heading for each in _PROPERTIES]
SHRINK_SECONDS = 30.0
_ROUND = 2000  # Hypothesis remembers each example of a run, so a long run is many short ones.


@dataclass
class Result:
    """How a case or a property went.

    Attributes:
        case: the case. For a property that failed, its smallest failing example.
        outcome: "passed", "failed", "unsupported", "crashed" or "hung"; or, for what is on the
            skip list, "skipped", or "stale" if it passed.
        examples: how many examples a property has passed.
        earlier: the steps that may have changed the files before the one that failed, in words.
    """

    case: Case
    outcome: str = "passed"
    message: str = ""
    seconds: float = 0.0
    examples: int = 0
    earlier: list[str] = field(default_factory=list)

    def note(self, failure: Failure) -> None:
        self.outcome, self.message, self.earlier = failure.outcome, str(failure), failure.earlier

    @property
    def is_failure(self) -> bool:
        if self.outcome == "unsupported":
            return not self.case.optional
        return self.outcome not in ("passed", "skipped")


class Runner:
    """Greets an implementation, and then tests it.

    Args:
        ask: a `contract.Process`, or any function from a request to its reply.
        levels: the levels to test. By default, those that the implementation claims.
        skips: patterns for the names of cases that are known to fail, and of properties to omit.
        shrink: look for a smaller example when a property fails.
        shrink_seconds: for at most this long.
        mixed: also run the writers' properties in mixed jobs.
        found: is given a property's first failing example, before it is shrunk.
    """

    def __init__(
        self,
        ask: Implementation,
        levels: Collection[str] = (),
        skips: Collection[str] = (),
        *,
        shrink: bool = True,
        shrink_seconds: float = SHRINK_SECONDS,
        mixed: bool = False,
        found: Callable[[Case], None] = lambda example: None,
    ) -> None:
        hello = ask({"op": "hello"})
        claimed, features = hello.get("levels"), hello.get("features", [])
        if not (isinstance(claimed, list) and isinstance(features, list)) or not (
            claimed and all(level in LEVELS for level in claimed)
        ):
            raise Crashed(f"the reply to hello must list `levels` among {LEVELS}, and is {hello}")
        chosen = {*(levels or claimed)}
        self.levels = under_test(chosen)
        implied = FIRST_FEATURES if chosen & {"full", "resharder"} else ()
        self._features = [*implied, *features]
        self._ask = ask
        self._skips = skips
        self._shrink_seconds = shrink_seconds if shrink else 0.0
        self._properties = _PROPERTIES + (_MIXED if mixed else [])
        self._found = found

    def cases(self, cases: Collection[Case]) -> Iterator[Result]:
        for each in cases:
            case = at_level(each, self.levels)
            if case and (case.level == "core" or self._has_later_features(case)):
                result = self._case(self._adapted(case))
                if matches(case.name, self._skips):
                    stale = "stale", "it passes, so take it off the skip list"
                    fresh = "skipped", result.message
                    result.outcome, result.message = stale if result.outcome == "passed" else fresh
                yield result

    def properties(
        self,
        examples: int,
        seed: int,
        only: Collection[str] = ("*",),
        progress: Callable[[int], None] | None = None,
    ) -> list[Result]:
        """Share `examples` out among the properties. Each stops at its first failure."""
        results, running = [], []
        for tested in self._properties:
            heading = tested.heading
            binds = heading.level in self.levels and self._has_later_features(heading)
            if examples and binds and matches(heading.name, only):
                results.append(Result(heading))
                if matches(heading.name, self._skips):
                    results[-1].outcome = "skipped"
                else:
                    running.append((results[-1], tested))
        shares = [tested.share for _, tested in running]
        for first in range(0, examples if running else 0, _ROUND):
            totals = _shared_out(min(first + _ROUND, examples), shares)
            for (result, tested), total in zip(running, totals, strict=True):
                due = total - result.examples
                if result.outcome == "passed" and due > 0:
                    self._examples(tested, result, due, f"{seed} {first} {result.case.name}")
            if progress:
                progress(sum(result.examples for result in results))
        # A property whose share came to nothing has not passed.
        return [result for result in results if result.examples or result.outcome != "passed"]

    def _has_later_features(self, case: Case) -> bool:
        """The levels are frozen with 1.0, so a later feature binds only those who claim it."""
        return set(case.features) <= {*FIRST_FEATURES, *self._features}

    def _adapted(self, case: Case) -> Case:
        """A reader that lacks a feature has to say so (VER-2), and do no more."""
        if case.level != "core" or all(feature in self._features for feature in case.features):
            return case
        refusal = steps.rejected(case.steps[0], "unsupported_feature")
        return replace(case, requirements=["VER-2"], steps=[refusal])

    def _case(self, case: Case) -> Result:
        result, start = Result(case), time.perf_counter()
        try:
            with Session(self._ask, case) as session:
                session.take(*case.steps)
        except Failure as failure:
            result.note(failure)
        result.seconds = time.perf_counter() - start
        return result

    def _examples(self, tested: Property, result: Result, count: int, seed: str) -> None:
        settings = hypothesis.settings(
            max_examples=count,
            stateful_step_count=lifecycle.STEP_COUNT,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
            report_multiple_bugs=False,
            derandomize=False,
            database=None,
            deadline=None,
        )
        tally = Tally(self._shrink_seconds, lambda failure: self._found(failure.case))
        start = time.perf_counter()
        try:
            if tested.example:
                hypothesis.seed(seed)(settings(self._test(tested.heading, tested.example, tally)))()
            else:
                machine = hypothesis.seed(seed)(
                    lambda: lifecycle.Lifecycle(self._ask, tested.heading, self.levels, tally)
                )
                run_state_machine_as_test(machine, settings=settings)  # type: ignore[arg-type]
        except (Failure, Flaky, OutOfTime):
            if tally.failure is None:
                raise
            result.case = tally.failure.case
            result.note(tally.failure)
        result.examples += tally.passed
        result.seconds += time.perf_counter() - start

    def _test(self, heading: Case, example: Drawing, tally: Tally) -> Callable[[], None]:
        @st.composite
        def examples(draw: st.DrawFn) -> Case:
            tally.begin()
            files, taken = example(draw, self._features)
            return replace(heading, files=files, steps=taken)

        @hypothesis.given(examples())
        def test(case: Case) -> None:
            with Session(self._ask, case, quick=True) as session, tally.watching():
                session.take(*case.steps)
            tally.count()

        return test


def _shared_out(count: int, shares: list[int]) -> list[int]:
    edges = [count * edge // sum(shares) for edge in accumulate(shares, initial=0)]
    return [stop - start for start, stop in pairwise(edges)]


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
