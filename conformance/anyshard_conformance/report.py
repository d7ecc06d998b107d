"""The results of a run: as text to read, as JSON, and as JUnit XML."""

import json
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from anyshard_conformance.runner import Result
from anyshard_conformance.visibility import PARTLY_SEEN, UNSEEN

_MOST_LISTED = 8


@dataclass
class Report:
    """The results of one run against one implementation.

    Attributes:
        replays: by name, the file that each failed property's smallest example was written to.
    """

    command: str
    levels: list[str]
    seed: int
    results: list[Result] = field(default_factory=list)
    replays: dict[str, Path] = field(default_factory=dict)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.is_failure]

    def text(self) -> str:
        lines = [line for alike in self._grouped() for line in self._details(*alike)]
        partly_seen = []
        for family, rows in self._families().items():
            partly_seen += [name for name, some in rows if _is_only_partly_seen(name, some)]
            rows = [row for row in rows if not _is_only_partly_seen(*row)]
            cells = (f"{name} {_score(some)}".ljust(17).replace(" ", "\0") for name, some in rows)
            for n, line in enumerate(textwrap.wrap(" ".join(cells), 92, break_on_hyphens=False)):
                lines.append(f"{'' if n else family:<6}{line.replace(chr(0), ' ')}".rstrip())
        for label, names in (("Seen only in part", partly_seen), ("Not seen", self._unseen())):
            if names:
                lines += textwrap.wrap(f"{label}: {', '.join(names)}", 98, break_on_hyphens=False)
        lines.append("")
        width = max(10, *(len(level) + 1 for level in self.levels))
        for level in self.levels:
            some = [result for result in self.results if result.case.level == level]
            counts = ", ".join(f"{n} {outcome}" for outcome, n in _outcomes(some).items())
            examples = sum(result.examples for result in some)
            counts += f" ({examples:,} random examples)" if examples else ""
            lines.append(f"{level:<{width}}{_verdict(some):<8}{counts}".rstrip())
        lines += ["", f"{_verdict(self.results)} with seed {self.seed}"]
        return "\n".join(lines)

    def json(self) -> str:
        document = {
            "implementation": self.command,
            "levels": self.levels,
            "seed": self.seed,
            "passed": not self.failures,
            "outcomes": _outcomes(self.results),
            "requirements": {
                name: {
                    "partly seen" if outcome == "passed" and name in PARTLY_SEEN else outcome: count
                    for outcome, count in _outcomes(some).items()
                }
                for rows in self._families().values()
                for name, some in rows
            },
            "not_seen": self._unseen(),
            "results": [
                {
                    "name": result.case.name,
                    "level": result.case.level,
                    "requirements": result.case.requirements,
                    "outcome": result.outcome,
                    "is_failure": result.is_failure,
                    "message": result.message,
                    "examples": result.examples,
                    "seconds": round(result.seconds, 3),
                    "replay": (file := self.replays.get(result.case.name)) and str(file),
                }
                for result in self.results
            ],
        }
        return json.dumps(document, indent=1) + "\n"

    def junit(self) -> str:
        root = ElementTree.Element("testsuites", name="anyshard-conformance")
        for level in self.levels:
            some = [result for result in self.results if result.case.level == level]
            tags = Counter(map(_junit_tag, some))
            counts = {"failures": "failure", "errors": "error", "skipped": "skipped"}
            totals = {key: str(tags[tag]) for key, tag in counts.items()}
            suite = ElementTree.SubElement(root, "testsuite", totals, name=level)
            suite.set("tests", str(len(some)))
            for result in some:
                names = {"classname": level, "name": result.case.name}
                test = ElementTree.SubElement(
                    suite, "testcase", names, time=f"{result.seconds:.3f}"
                )
                if tag := _junit_tag(result):
                    element = ElementTree.SubElement(test, tag, type=result.outcome)
                    element.set("message", _printable(result.message))
                    element.text = "\n".join(self._details(result))
        ElementTree.indent(root)
        return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"

    def _unseen(self) -> list[str]:
        return [name for name, levels in UNSEEN.items() if set(levels) & set(self.levels)]

    def _grouped(self) -> list[list[Result]]:
        """Failures that differ only in their names and numbers. An example stands alone."""
        groups = defaultdict(list)
        for result in self.failures:
            own = self.replays.get(result.case.name)
            groups[own, result.outcome, _gist(result.message)].append(result)
        return list(groups.values())

    def _details(self, result: Result, *alike: Result) -> Iterator[str]:
        case = result.case
        yield f"{result.outcome.upper()} {case.name} [{', '.join(case.requirements)}]"
        yield f"  {case.description}"
        if result.earlier:
            left_out = "...; " * (len(result.earlier) > _MOST_LISTED)
            yield _printable(f"  after: {left_out}{'; '.join(result.earlier[-_MOST_LISTED:])}")
        yield textwrap.indent(_printable(result.message), "  ")
        if file := self.replays.get(case.name):
            yield f"  To replay this example, add: --case {file}"
        if alike:
            names = ", ".join(each.case.name for each in alike[:_MOST_LISTED])
            text = f"{len(alike)} more like it: {names}{', ...' * (len(alike) > _MOST_LISTED)}"
            yield textwrap.indent(textwrap.fill(text, 96, break_on_hyphens=False), "  ")
        yield ""

    def _families(self) -> dict[str, list[tuple[str, list[Result]]]]:
        by_requirement = defaultdict(list)
        for result in self.results:
            for name in result.case.requirements:
                by_requirement[name].append(result)
        families = defaultdict(list)
        for name in sorted(by_requirement, key=lambda name: (name.split("-")[0], len(name), name)):
            families[name.split("-")[0]].append((name, by_requirement[name]))
        return families


def _gist(message: str) -> tuple[str, ...]:
    """The operation and the fault's words, apart from names, paths and numbers."""
    line = re.sub(r"""^step \d+, |'.*?'|".*?"|\[.*?\]""", "", message.partition("\n")[0])
    title, _, fault = line.partition(": ")
    words = (word for word in fault.split() if not re.search(r"[\d/]|^[a-f]+\W?$", word))
    return title.partition(" ")[0], *words


def _is_only_partly_seen(requirement: str, results: list[Result]) -> bool:
    is_passed = any(result.outcome == "passed" for result in results)
    return requirement in PARTLY_SEEN and is_passed and not any(x.is_failure for x in results)


def _outcomes(results: list[Result]) -> dict[str, int]:
    return dict(Counter(result.outcome for result in results).most_common())


def _verdict(results: list[Result]) -> str:
    if not any(result.outcome == "passed" or result.is_failure for result in results):
        return "not run"
    return "FAILED" if any(result.is_failure for result in results) else "passed"


def _score(results: list[Result]) -> str:
    mark = " FAIL" if any(result.is_failure for result in results) else ""
    return f"{sum(result.outcome == 'passed' for result in results)}/{len(results)}{mark}"


def _junit_tag(result: Result) -> str | None:
    if result.outcome in ("crashed", "hung"):
        return "error"
    return "failure" if result.is_failure else None if result.outcome == "passed" else "skipped"


def _printable(text: str) -> str:
    """An implementation's message may have characters that XML and terminals cannot take."""
    return re.sub(r"[^\n -~]", lambda found: ascii(found[0])[1:-1], text)
