"""The fixed cases are well formed, up to date, and tied to the spec in both directions."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest
from suite_helpers import REPOSITORY, SPEC

from anyshard_conformance.cases import fixed_cases, read_case, unpack
from anyshard_conformance.decoder import Breach, decode
from anyshard_conformance.generate import all_cases, joined_schema
from anyshard_conformance.reference import Reference
from anyshard_conformance.resources import CASES, schema_fault
from anyshard_conformance.runner import PROPERTY_HEADINGS, Runner
from anyshard_conformance.visibility import PARTLY_SEEN, UNSEEN

FIXED = fixed_cases()
REQUIREMENTS = dict(re.findall(r"^\*\*([A-Z]+-[0-9]+)\*\* (.*?)\n$", SPEC + "\n", re.M | re.S))

# What no exchange of requests can show, and the test of the reference implementation that does.
POWER_CUT = "faults/test_crashes.py", "test_a_power_cut_at_every_system_call"
TESTED_ELSEWHERE = {
    "WRI-7": POWER_CUT,
    "COM-7": POWER_CUT,
    "COM-10": POWER_CUT,
    "CORE-7": ("faults/test_races.py", "test_two_jobs_race_to_overwrite_while_a_third_reads"),
    "READ-7": ("state/test_matching.py", "test_each_tied_name_may_have_state_of_its_own"),
    "GC-2": ("faults/test_races.py", "test_impatient_collectors_race_a_job"),
}


def test_the_files_are_what_the_generator_writes():
    def comparable(case):
        """Compressed bytes depend on the compressor's version."""
        return (replace(case, files={}) if "compression" in case.features else case).text()

    assert joined_schema.FILE.read_text() == joined_schema.text(), "run `make cases`"
    generated = sorted(all_cases(), key=lambda case: case.name)
    stored = sorted(FIXED, key=lambda case: case.name)
    assert [case.name for case in stored] == [case.name for case in generated], "run `make cases`"
    for old, new in zip(stored, generated, strict=True):
        assert comparable(old) == comparable(new), "run `make cases`"


def test_each_satisfies_the_schema():
    for case in FIXED:
        assert read_case(CASES / f"{case.name}.json", case.name) == case


@pytest.mark.parametrize("path", ["../x", "a/../../x", "/x", "a//b", "a\\b", "..", ""])
def test_a_case_cannot_name_a_path_outside_its_folder(path):
    body = json.loads((CASES / "core/valid/smallest.json").read_text())
    assert schema_fault("case", body) is None
    assert schema_fault("case", body | {"files": {path: ""}})
    assert schema_fault("case", body | {"steps": [{"remove": path}]})
    gc = {"request": {"op": "gc", "path": path}, "accepted": {}}
    assert schema_fault("case", body | {"steps": [gc]})


def test_names_say_the_level_and_the_verdict():
    for case in FIXED:
        level, verdict, name = case.name.split("/")
        refusals = [step for step in case.steps if "rejected" in step and "accepted" not in step]
        assert level == case.level
        assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name)
        assert verdict == "valid" or (verdict == "invalid" and refusals), case.name


def test_no_two_cases_are_the_same():
    bodies = Counter(repr((case.level, case.files, case.steps)) for case in FIXED)
    assert set(bodies.values()) == {1}


def test_every_cited_requirement_exists():
    for case in [*FIXED, *PROPERTY_HEADINGS]:
        assert set(case.requirements) <= REQUIREMENTS.keys(), case.name


def test_every_must_has_a_case_or_a_test():
    assert len(REQUIREMENTS) == len(re.findall(r"^\*\*[A-Z]+-[0-9]+\*\*", SPEC, re.M))
    binding = {name for name, text in REQUIREMENTS.items() if "MUST" in text}
    cited = {name for case in FIXED for name in case.requirements}
    assert not binding - cited - TESTED_ELSEWHERE.keys()
    for name, (file, test) in TESTED_ELSEWHERE.items():
        assert name in binding
        assert f"def {test}(" in (REPOSITORY / "refimpl/tests" / file).read_text()


def test_the_report_and_the_spec_agree_on_what_cannot_be_seen():
    listed = {"no": set(), "in part": set()}
    for names, seen in re.findall(r"^\| ([A-Z0-9, -]+) \| (no|in part) \|", SPEC, re.M):
        listed[seen].update(names.split(", "))
    assert listed == {"no": set(UNSEEN), "in part": set(PARTLY_SEEN)}
    cited = {name for case in [*FIXED, *PROPERTY_HEADINGS] for name in case.requirements}
    assert REQUIREMENTS.keys() - cited == UNSEEN.keys()
    assert TESTED_ELSEWHERE.keys() <= {*UNSEEN, *PARTLY_SEEN}


def test_a_core_case_only_reads():
    steps = [step for case in FIXED if case.level == "core" for step in case.steps]
    assert {step["request"]["op"] for step in steps} == {"read"}


def test_every_must_is_in_a_requirement():
    paragraphs = [text for text in SPEC.split("\n\n") if "MUST" in text and "RFC 2119" not in text]
    assert not [text for text in paragraphs if not re.match(r"\*\*[A-Z]+-[0-9]+\*\*", text)]


def test_every_error_code_of_the_format_is_expected_by_some_case():
    table = (REPOSITORY / "spec/errors.md").read_text().split("## Error codes")[1]
    codes = set(re.findall(r"^\| `(\w+)` \|", table, re.M))
    expected = {code for case in FIXED for step in case.steps for code in step.get("rejected", [])}
    assert expected == codes - {"invalid_source", "unsupported_source", "storage", "device"}


def test_the_case_in_the_spec_runs(tmp_path):
    (text,) = re.findall(r"^```json case\n(.*?)^```", SPEC, re.M | re.S)
    (tmp_path / "case.json").write_text(text)
    (result,) = Runner(Reference()).cases([read_case(tmp_path / "case.json")])
    assert result.outcome == "passed"


def checkpoints(case, folder):
    """Each checkpoint that a reader's case asks about, with the case steps that do."""
    unpack(case.files, folder / case.name)
    steps = [step for step in case.steps if "request" in step]
    for path in dict.fromkeys(step["request"]["path"] for step in steps):
        yield folder / case.name / path, [step for step in steps if step["request"]["path"] == path]


def is_breach(path):
    try:
        decode(path)
    except Breach:
        return True
    return False


def test_the_suite_s_validator_accepts_the_valid_checkpoints(tmp_path):
    for case in FIXED:
        if case.name.startswith("core/valid/") and "-beyond-" not in case.name:
            for path, steps in checkpoints(case, tmp_path):
                read = {step["accepted"]["data"] for step in steps}
                assert {tensor["data"] for tensor in decode(path)["tensors"]} == read


def test_the_suite_s_validator_refuses_what_a_writer_could_get_wrong(tmp_path):
    """It finds faults of the model and of layouts by comparing contents, and not here."""
    stored_form = {"CORE", "DOC", "ARR", "IDX"}
    accepted = []
    for case in FIXED:
        families = {name.split("-")[0] for name in case.requirements}
        is_read = case.level in ("core", "full") and case.name != "core/invalid/unknown-name"
        is_faulty = is_read and "/invalid/" in case.name and families & stored_form
        if is_faulty or (case.level == "core" and "-beyond-" in case.name):
            accepted += [path for path, _ in checkpoints(case, tmp_path) if not is_breach(path)]
    assert [str(path.parent.relative_to(tmp_path / "full/invalid")) for path in accepted] == [
        *(f"list-longer/{name}" for name in ("small-array", "offsets", "member-shape")),
        *(f"list-shorter/{name}" for name in ("small-array", "ranks", "member-shape")),
        "wide-count/owner",
    ]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("quantized-words", '"scheme"', '"method"'),
        ("quantized-words", '["scheme","awq"],', ""),
        ("quantized-words", '["shape",[4,8]]', '["shape",[4,-8]]'),
        ("reduced-gradients", '["microbatches",3],', ""),
        ("reduced-gradients", '{"float":"1024.0"}', "1024"),
    ],
)
def test_the_manifest_s_schema_knows_the_reserved_names(name, old, new):
    text = read_case(CASES / f"full/valid/{name}.json").files["checkpoint/s1/zarr.json"].decode()
    assert schema_fault("manifest", json.loads(text)) is None
    assert schema_fault("manifest", json.loads(text.replace(old, new)))
