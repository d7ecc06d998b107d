"""The manual's examples run, its rules files are valid, and its links lead somewhere."""

import json
import re
import runpy

import pytest

import anyshard
from anyshard._cli.main import main
from anyshard._tools.reshard.rules import rules_for
from support.helpers import REPOSITORY
from support.schemas import validator

PAGES = [
    REPOSITORY / "README.md",
    *sorted(REPOSITORY.glob("docs/*.md")),
    *sorted(REPOSITORY.glob("spec/*.md")),
]


def blocks(page, language):
    text = (REPOSITORY / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/layouts.md", "docs/training-state.md"])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    assert "assert" in code
    exec(compile(code, page, "exec"), {})


def test_every_public_name_and_command_is_in_the_reference():
    api, commands = ((REPOSITORY / f"docs/{page}.md").read_text() for page in ("api", "cli"))
    assert [name for name in anyshard.__all__ if not re.search(rf"`{name}\b", api)] == []
    assert [name for name in main.commands if f"`anyshard {name}" not in commands] == []


def test_the_chart_shows_the_current_figures():
    chart = runpy.run_path(REPOSITORY / "refimpl/benchmarks/chart.py")["chart"]
    assert list(chart()) == (REPOSITORY / "docs/speed.svg").read_text().splitlines()


def test_rules_files_satisfy_the_schema_and_the_parser(tmp_path):
    (tmp_path / "manual.json").write_text(blocks("docs/cli.md", "json")[-1])
    for file in [tmp_path / "manual.json", *REPOSITORY.glob("refimpl/examples/rules/*.json")]:
        document = json.loads(file.read_text())
        validator("rules").validate(document)
        assert len(rules_for(file, None)) == len(document["rules"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{target}#{anchor}"
