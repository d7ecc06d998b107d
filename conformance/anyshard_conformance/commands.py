"""The commands of `anyshard-conformance`."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from anyshard_conformance import mixed
from anyshard_conformance.cases import Case, fixed_cases, read_case, unpack
from anyshard_conformance.contract import Crashed, Hung, Process
from anyshard_conformance.example import core_reader
from anyshard_conformance.levels import LEVELS
from anyshard_conformance.report import Report
from anyshard_conformance.resources import SCHEMAS
from anyshard_conformance.runner import PROPERTY_HEADINGS, SHRINK_SECONDS, Runner, matches

_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)


class CannotRun(click.ClickException):
    exit_code = 2


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
def group() -> None:
    """Test an implementation of the anyshard checkpoint format.

    The exit status is 0 if it passes, 1 if it fails, and 2 if the suite could not run.
    """


@group.command()
@click.option("--impl", required=True, metavar="COMMAND", help="Starts the implementation.")
@click.option(
    "--level",
    "levels",
    multiple=True,
    type=click.Choice(LEVELS),
    help="Test this level, in place of those that the implementation claims. Repeatable.",
)
@click.option(
    "--mixed",
    "is_mixed",
    is_flag=True,
    help="Also test a writer in saves of which the reference writes every other rank.",
)
@click.option("--seed", default=0, help="Chooses the random examples.")
@click.option(
    "--examples", default=500, type=click.IntRange(0), help="How many random examples, in all."
)
@click.option(
    "--only",
    multiple=True,
    metavar="PATTERN",
    help="Only what has a name or a requirement that matches, as in 'core/*' or 'CORE-4'.",
)
@click.option("--case", "files", multiple=True, type=_INPUT, help="Run just this case file.")
@click.option("--skip", type=_INPUT, help="A file of cases that are known to fail, one a line.")
@click.option(
    "--timeout", default=30.0, type=click.FloatRange(0, 86400, True), help="Seconds for a reply."
)
@click.option("-x", "--fail-fast", is_flag=True, help="Stop after the first case that fails.")
@click.option("--no-shrink", is_flag=True, help="Report a failing example as it was first found.")
@click.option(
    "--shrink-seconds",
    default=SHRINK_SECONDS,
    type=click.FloatRange(0),
    help="How long to look for a smaller one, for each property.",
)
@click.option(
    "--failures",
    default="conformance-failures",
    type=_FOLDER,
    help="Where a property's smallest failing example is written.",
)
@click.option("--json", "json_file", type=_OUTPUT, help="Write the results here as JSON.")
@click.option("--junit", type=_OUTPUT, help="Write the results here as JUnit XML.")
def run(
    impl: str,
    levels: tuple[str, ...],
    is_mixed: bool,
    seed: int,
    examples: int,
    only: tuple[str, ...],
    files: tuple[Path, ...],
    skip: Path | None,
    timeout: float,
    fail_fast: bool,
    no_shrink: bool,
    shrink_seconds: float,
    failures: Path,
    json_file: Path | None,
    junit: Path | None,
) -> None:
    """Run the fixed cases, and then the properties."""
    known = [*fixed_cases(), *PROPERTY_HEADINGS]
    variants = list(mixed.variants(known))
    skips = _read_skips(skip, known + variants) if skip else []
    chosen = [_given_case(file) for file in files]
    chosen = chosen or _selected(known + (variants if is_mixed else []), only)
    cases = [each for each in chosen if each.steps]
    properties = [each.name for each in chosen if not each.steps]

    def write(example: Case) -> Path:
        with _blaming(failures):
            return example.write(failures)

    def found(example: Case) -> None:
        _progress("", is_brief=True)
        click.echo(f"{example.name} fails on the example in {write(example)}", err=True)

    with _started(impl, timeout) as process:
        seconds = 0 if no_shrink else shrink_seconds
        runner = Runner(process, levels, skips, shrink_seconds=seconds, mixed=is_mixed, found=found)
        if is_mixed and not any(level.endswith("writer") for level in runner.levels):
            raise CannotRun("--mixed tests a writer, and no writer's level is under test")
        report = Report(impl, runner.levels, seed)
        for result in runner.cases(cases):
            report.results.append(result)
            _progress(f"{len(report.results)} cases", is_brief=True)
            if fail_fast and result.is_failure:
                break
        else:
            for result in runner.properties(examples, seed, properties, _examples_passed):
                report.results.append(result)
                if result.is_failure:
                    report.replays[result.case.name] = write(result.case)
    _progress("", is_brief=True)
    if not report.results:
        raise CannotRun(f"nothing was chosen at the levels under test: {', '.join(runner.levels)}")
    click.echo(report.text())
    for file, render in ((json_file, report.json), (junit, report.junit)):
        if file:
            with _blaming(file):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(render())
    sys.exit(1 if report.failures else 0)


@group.command("list")
@click.argument("patterns", nargs=-1)
def list_cases(patterns: tuple[str, ...]) -> None:
    """List the cases and properties, or those with a name or a requirement that matches."""
    for case in _selected([*fixed_cases(), *PROPERTY_HEADINGS], patterns):
        click.echo(f"{case.name} [{', '.join(case.requirements)}]\n  {case.description}")


@group.command()
@click.argument("destination", type=_FOLDER)
@click.option("--case", "files", multiple=True, type=_INPUT, help="Copy just this case file.")
def copy(destination: Path, files: tuple[Path, ...]) -> None:
    """Copy out the fixed cases, the schemas and the example reader.

    Beside each case is a folder of the same name with its files, as an implementation sees them.
    """
    cases = [_given_case(file) for file in files] or fixed_cases()
    with _blaming(destination):
        if destination.exists() and any(destination.iterdir()):
            raise CannotRun(f"{destination} is not empty")
        for case in cases:
            unpack(case.files, case.write(destination / "cases").with_suffix(""))
        if not files:
            shutil.copytree(SCHEMAS, destination / "schemas")
            shutil.copy(core_reader.__file__, destination)
    click.echo(f"Copied {len(cases)} case{'s' * (len(cases) > 1)} to {destination}")


@contextmanager
def _started(command: str, timeout: float) -> Iterator[Process]:
    try:
        if not shlex.split(command):
            raise CannotRun("--impl is empty")
    except ValueError as error:
        raise CannotRun(f"--impl: {error}") from None
    try:
        with Process(command, timeout) as process:
            yield process
    except (Crashed, Hung) as error:  # In a case these are outcomes, so this is the greeting.
        raise CannotRun(f"{command!r} did not answer hello: {error}") from None
    except OSError as error:
        raise CannotRun(f"cannot run {command!r}: {error}") from None


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise CannotRun(f"{file}: {error}") from None


def _given_case(file: Path) -> Case:
    with _blaming(file):
        return read_case(file)


def _read_skips(file: Path, known: list[Case]) -> list[str]:
    with _blaming(file):
        data = file.read_bytes()
        lines = data.decode(json.detect_encoding(data)).splitlines()
    patterns = [pattern for line in lines if (pattern := line.partition("#")[0].strip())]
    for pattern in patterns:
        if not any(matches(case.name, [pattern]) for case in known):
            raise CannotRun(f"{file}: {pattern!r} is not the name of any case or property")
    return patterns


def _selected(cases: list[Case], patterns: tuple[str, ...]) -> list[Case]:
    return [
        case
        for case in cases
        if not patterns or any(matches(key, patterns) for key in (case.name, *case.requirements))
    ]


def _examples_passed(count: int) -> None:
    _progress(f"{count:,} random examples passed", is_brief=False)


def _progress(text: str, *, is_brief: bool) -> None:
    """One changing line on a terminal. A log gets a line for what is not brief."""
    if sys.stderr.isatty():
        click.echo(f"\r\033[K{text}", err=True, nl=False)
    elif not is_brief:
        click.echo(text, err=True)
