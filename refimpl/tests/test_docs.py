"""The manual's examples run, its figures and rules files are right, and its links work."""

import importlib
import json
import re
import runpy

import pytest

import anyshard
from anyshard._cli.main import main
from anyshard._tools.reshard.rules import rules_for
from anyshard._transforms.parsing import parse_steps
from support.docs import blocks, bucket_on_loopback, prose, table_rows, training_job, unrun_python
from support.helpers import REPOSITORY
from support.schemas import validator

README = REPOSITORY / "README.md"
MANUAL = [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/**/*.md"))]
PAGES = [*MANUAL, *sorted(REPOSITORY.glob("spec/*.md")), REPOSITORY / "schemas/README.md"]


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def examples(page):
    return blocks(page.read_text(), "python", "py")


def marked(page):
    needs_hosts = page.name in ("huggingface.md", "integrations.md", "jax.md", "trainer-folders.md")
    return pytest.param(page, marks=[pytest.mark.integration] * needs_hosts)


@pytest.mark.parametrize("page", [marked(page) for page in MANUAL if examples(page)], ids=name_of)
def test_python_examples_run(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(block.code for block in examples(page))
    assert "assert" in code
    assert not re.search(r"\b(gs|az)://", code), "only S3 has a server here"
    if "s3://" in code:
        request.getfixturevalue("bucket")
    if '"cuda' in code:
        request.getfixturevalue("simulated")
    names = training_job() if "import anyshard.torch" in code else {}
    if page.name == "jax.md":
        names = importlib.import_module("support.jax_jobs").training_job()
    for block in examples(page):  # The blank lines make a traceback point into the page.
        exec(compile("\n" * block.line + block.code, page, "exec"), names)


@pytest.fixture
def bucket(monkeypatch):
    with bucket_on_loopback("runs", monkeypatch):
        yield


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_no_python_hides_behind_another_fence(page):
    assert unrun_python(page.read_text()) == []


@pytest.mark.parametrize(
    "text",
    [
        "```\nimport anyshard\n```",
        "```text\nanyshard.open(path)\n```",
        "```sh\nstate = {}\n```",
        "```python3\nanything\n```",
        "```pycon\n>>> 1\n```",
        "```text\n>>> 1\n```",
        "~~~\nimport anyshard\n~~~",
        "- a list\n\n  ```\n  import anyshard\n  ```",
        "Indented:\n\n    import anyshard\n",
    ],
)
def test_hidden_python_is_found(text):
    assert len(unrun_python(text)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "```py\nrun()\n```",
        "~~~python\nrun()\n~~~",
        "````python title=a\nrun()\n````",
        "1. a list\n\n   ```python\n   run()\n   ```",
        "> ```python\n> run()\n> ```",
    ],
)
def test_every_form_of_a_python_fence_is_run(text):
    assert [block.code for block in blocks(text, "python", "py")] == ["run()\n"]


def readme_claims():
    """Each phrase of the README that has a figure, filled in from the benchmarks' page."""
    page = (REPOSITORY / "docs/benchmarks.md").read_text()
    speed = {work: ratio for work, _, ratio in table_rows(page, "Ratios")}
    damage = {who: counts for who, *counts in table_rows(page, "Damage")}
    ours, dcp = damage["anyshard"], damage["DCP, safetensors"]
    shorter = speed["async pause, against each tensor's memcpy"].replace(" to", "x to")
    small = re.search(r"\| ([\d,]+) tensors of 32 KiB", page)[1]
    return [
        f"{ours[0]} of {sum(map(int, ours))} flips were caught",
        f"loads: {dcp[0]} of {sum(map(int, dcp))} were caught",
        re.search(r"machine with \d+ cores", page)[0],
        f"save | {speed['save to tmpfs']}x as fast on tmpfs, and {speed['save to disk']}x on disk",
        f"load | {speed['load from tmpfs']}x as fast on tmpfs",
        re.search(r"resume from \d+ ranks onto \d+", page)[0],
        f"with a new optimizer | {speed['resume as rows, new optimizer']}x as fast,"
        f" and {speed['resume as columns, new optimizer']}x from rows to columns",
        f"that has state | {speed['resume as rows, optimizer with state']}x as fast,"
        f" and {speed['resume as columns, optimizer with state']}x from rows to columns",
        f"the pause of an async save | {shorter}x shorter",
        f"With {small} small tensors it saves {speed[f'{small} tensors, save']}x as fast as DCP",
    ]


def test_every_figure_in_the_readme_comes_from_the_benchmarks():
    rest = " ".join(prose(README.read_text()).split())
    for claim in readme_claims():
        assert claim in rest
        rest = rest.replace(claim, "", 1)
    rest = re.sub(r"`[^`]*`|\]\([^)]*\)|(Python|[Tt]orch|CUDA|CuPy) \d[\d.]*", "", rest)
    # A digit after a letter or a hyphen is in a name, such as S3 or GPT-2.
    assert re.findall(r"(?<![\w.-])\d.{0,20}", rest) == []


def test_every_public_name_and_command_is_in_the_reference():
    api, commands = ((REPOSITORY / f"docs/{page}.md").read_text() for page in ("api", "cli"))
    assert [name for name in anyshard.__all__ if not re.search(rf"`{name}\b", api)] == []
    assert [name for name in main.commands if f"`anyshard {name}" not in commands] == []


def test_the_chart_shows_the_current_figures():
    chart = runpy.run_path(REPOSITORY / "refimpl/benchmarks/chart.py")["chart"]
    assert list(chart()) == (REPOSITORY / "docs/speed.svg").read_text().splitlines()


def test_rules_files_satisfy_the_schema_and_the_parser(tmp_path):
    in_manual = blocks((REPOSITORY / "docs/cli.md").read_text(), "json")[-1]
    (tmp_path / "manual.json").write_text(in_manual.code)
    for file in [tmp_path / "manual.json", *REPOSITORY.glob("refimpl/examples/rules/*.json")]:
        document = json.loads(file.read_text())
        validator("rules").validate(document)
        assert len(rules_for(file, None)) == len(document["rules"])


def test_the_manuals_transform_satisfies_the_schema_and_the_parser():
    (in_manual,) = blocks((REPOSITORY / "docs/transforms.md").read_text(), "json")
    validator("transform").validate(document := json.loads(in_manual.code))
    assert len(parse_steps(document)) == len(document["steps"])


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    text = prose(page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{target}#{anchor}"
