"""`anyshard-conformance`: outcomes, reports, skip lists, replays and copies."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from suite_helpers import invoke, run

import anyshard
from anyshard_conformance.cases import fixed_cases
from anyshard_conformance.runner import Runner

REFERENCE = shlex.join([sys.executable, "-m", "anyshard_conformance.reference"])
CASES = fixed_cases()
ONE_CASE = "--only", "core/valid/smallest"
THREE_CASES = "--only", "core/invalid/changed-[ip]*", "--only", "core/valid/smallest"


def fake(action, levels=("core",)):
    """A program that answers hello, and does `action` for any other request."""
    source = f"""
import json, os, subprocess, sys, time
def reply(**members): print(json.dumps(members), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    if request["op"] == "hello":
        reply(status="accepted", levels={list(levels)})
    else:
        {action}
"""
    return shlex.join([sys.executable, "-S", "-c", source])


def wrapped(statements):
    """The reference as a program, which first does this with each request."""
    source = f"""
from anyshard_conformance.reference import Reference, serve
def answer(request):
{textwrap.indent(textwrap.dedent(statements), "    ")}
    return Reference()(request)
serve(answer)
"""
    return shlex.join([sys.executable, "-c", source])


ALWAYS_CORRUPT = fake("reply(status='rejected', code='corrupt', message='\\0\\ud800')")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcomes():
    results = json.loads(Path("report.json").read_text())["results"]
    return [result["outcome"] for result in results]


@pytest.mark.integration
def test_the_reference_passes_as_a_program():
    command = [sys.executable, "-m", "anyshard_conformance", "run", "--impl", REFERENCE]
    done = subprocess.run([*command, "--examples", "30"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for level in ("core", "full", "writer", "resharder"):
        assert f"{level:<10}passed" in done.stdout


@pytest.mark.parametrize(
    ("action", "outcome", "words"),
    [
        ("reply(status='accepted', dtype='uint8', shape=[3], data='010203')", "passed", "passed"),
        (
            "reply(status='accepted', dtype='uint8', shape=[3], data='010903')",
            "failed",
            "element 1",
        ),
        ("reply(status='accepted', dtype='uint8', shape=[3], data=7)", "failed", "6 hexadecimal"),
        ("reply(status='accepted')", "failed", "dtype is missing"),
        ("reply(status='rejected', code='gap', message='why')", "failed", "rejected as gap (why)"),
        ("reply(status='unsupported')", "unsupported", "unsupported"),
        ("sys.exit('out of luck')", "crashed", "status 1\n  out of luck"),
        ("sys.exit(0)", "crashed", "status 0"),
        ("os.kill(os.getpid(), 9)", "crashed", "killed by signal 9"),
        ("print('debugging', flush=True)", "crashed", "b'debugging\\n' is not a reply"),
        ("reply(status='fine')", "crashed", "is not a reply"),
        ("time.sleep(600)", "hung", "no reply in 2 s"),
        ("os.close(1); time.sleep(600)", "hung", "no reply in 2 s"),
    ],
)
def test_outcomes_are_told_apart(action, outcome, words):
    timeout = 2 if outcome == "hung" else 60
    result = run(fake(action), *ONE_CASE, "--timeout", timeout, "--json", "report.json")
    assert outcomes() == [outcome]
    assert result.exit_code == (outcome != "passed")
    assert words in result.output


def test_a_crash_is_not_a_rejection_and_the_next_case_gets_a_new_process():
    action = (
        "reply(status='rejected', code='corrupt') if os.path.exists('mark') "
        "else (open('mark', 'w'), sys.exit(1))"
    )
    run(fake(action), *THREE_CASES, "--json", "report.json")
    assert outcomes() == ["crashed", "passed", "failed"]


def test_a_hang_ends_the_program_s_children_too():
    os.mkfifo("pipe")
    pipe = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    action = "subprocess.run(['sh', '-c', 'echo started; sleep 600'], stdout=open('pipe', 'w'))"
    run(fake(action), *ONE_CASE, "--timeout", 3)
    os.set_blocking(pipe, True)
    start = time.monotonic()
    with open(pipe, "rb") as file:
        assert file.read() == b"started\n"  # The pipe ends when its last writer does.
    assert time.monotonic() - start < 300


def test_unsupported_passes_only_an_optional_case():
    writer = fake("reply(status='unsupported')", ["writer"])
    assert run(writer, "--only", "writer/valid/gc-replaced").exit_code == 0
    assert run(writer, "--only", "writer/valid/overwrite").exit_code == 1


def test_a_level_can_be_demanded():
    core, chosen = fake("reply(status='unsupported')"), ("--only", "writer/valid/overwrite")
    assert "nothing was chosen" in run(core, *chosen).output
    assert run(core, *chosen, "--level", "writer").exit_code == 1


def test_a_reader_without_a_feature_has_to_refuse_it():
    refusing = fake("reply(status='rejected', code='unsupported_feature')")
    result = run(refusing, "--only", "core/valid/zstd")
    assert result.exit_code == 0
    assert "VER-2 1/1" in result.output
    assert run(refusing, "--only", "core/valid/zstd", "--level", "full").exit_code == 1


@pytest.mark.parametrize("level", ["full", "writer", "resharder"])
def test_no_level_implies_patches(level):
    def results(*features):
        def ask(request):
            hello = {"status": "accepted", "levels": [level], "features": list(features)}
            refusal = {"status": "rejected", "code": "unsupported_feature"}
            return hello if request["op"] == "hello" else refusal

        runner = Runner(ask, shrink=False)
        chosen = [case for case in CASES if "patch" in case.features and "deepest" not in case.name]
        return [*runner.cases(chosen), *runner.properties(5, seed=0, only=["*-chain"])]

    unclaimed = {(each.case.level, *each.case.requirements, each.outcome) for each in results()}
    assert unclaimed == ({("core", "VER-2", "passed")} if level == "full" else set())
    claimed = {each.outcome for each in results("base", "patch") if each.case.level == level}
    assert claimed == {"failed"}


def test_the_three_reports_agree():
    result = run(ALWAYS_CORRUPT, *THREE_CASES, "--json", "report.json", "--junit", "out/junit.xml")
    assert result.exit_code == 1
    assert "CORE-2 2/2" in result.output
    assert "CORE-6 0/1 FAIL" in result.output
    report = json.loads(Path("report.json").read_text())
    assert not report["passed"]
    assert report["requirements"] == {"CORE-2": {"passed": 2}, "CORE-6": {"failed": 1}}
    (suite,) = ElementTree.parse("out/junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("3", "1", "0")
    assert [test.get("name") for test in suite if len(test)] == ["core/valid/smallest"]


def test_fail_fast():
    run(fake("sys.exit(1)"), "-x", "--json", "report.json")
    assert outcomes() == ["crashed"]


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("# Known:\ncore/valid/smallest  # not yet\n\n", 0, "2 passed, 1 skipped"),
        ("core/valid/*\ncore/invalid/changed-part", 1, "STALE core/invalid/changed-part"),
        ("core/valid/smalest", 2, "'core/valid/smalest' is not the name"),
    ],
)
def test_skip_lists_cannot_go_stale(text, status, words):
    Path("skip.txt").write_text(text, "utf-16" if status else "utf-8")  # as PowerShell's > does
    result = run(ALWAYS_CORRUPT, *THREE_CASES, "--skip", "skip.txt")
    assert result.exit_code == status
    assert words in result.output


def test_like_failures_are_shown_once():
    result = run(ALWAYS_CORRUPT, "--only", "core/valid/s*", "--json", "report.json")
    assert outcomes().count("failed") > 5
    assert result.output.count("FAILED core/") == 1
    assert f"{outcomes().count('failed') - 1} more like it: core/valid/s" in result.output


def test_what_cannot_be_seen_is_never_shown_as_passed():
    chosen = "--only", "writer/valid/overwrite", "--json", "report.json"
    output = run(REFERENCE, *chosen).output
    assert "GC-3 1/1" in output
    assert "COM-10 1/1" not in output
    assert "Seen only in part: COM-7, COM-10\nNot seen: READ-6, READ-7, WRI-7\n" in output
    report = json.loads(Path("report.json").read_text())
    assert report["requirements"]["COM-10"] == {"partly seen": 1}
    assert "COM-10 0/1 FAIL" in run(fake("sys.exit(1)", ["writer"]), *chosen).output


@pytest.mark.integration
def test_a_writer_of_only_splits_gets_a_verdict():
    only_splits = wrapped("""
        if request["op"] == "hello":
            return {"status": "accepted", "levels": ["split-writer"]}
        for array in request.get("arrays", []):
            steps = array["layout"]["steps"]
            if steps and steps != [{"step": "split", "axis": steps[0]["axis"][:1], "dim": 0}]:
                return {"status": "unsupported"}
    """)
    result = run(only_splits, "--examples", 20, "--json", "report.json")
    assert result.exit_code == 0, result.output
    assert "split-writer passed" in result.output
    assert outcomes().count("passed") > 150
    assert run(only_splits, "--level", "writer", "--only", "writer/valid/bal*").exit_code == 1


@pytest.mark.integration
def test_only_a_mixed_job_shows_a_writer_that_keeps_its_own_rule_for_replicas():
    stubborn = wrapped('request.pop("mixed", None)')
    chosen = "--only", "writer/valid/replicas", "--only", "writer/valid/replicas/*"
    assert run(stubborn, *chosen).exit_code == 0
    result = run(stubborn, *chosen, "--mixed", "--json", "report.json")
    assert outcomes() == ["passed", "failed", "failed"]
    assert "save_part of s1 on rank 0 by the reference" in result.output
    assert "rejected as disagreement" in result.output
    assert run(REFERENCE, *chosen, "--mixed").exit_code == 0
    assert "--mixed tests a writer" in run(ALWAYS_CORRUPT, "--mixed").output


def test_a_failure_is_written_before_it_is_shrunk_and_shrinking_can_run_out_of_time():
    watching = fake(
        "print(os.path.exists('conformance-failures/property/read-whole.json'), "
        "file=open('log', 'a'), flush=True); reply(status='rejected')"
    )

    def seen(*options):
        assert run(watching, "--only", "property/read-whole", *options).exit_code == 1
        shutil.rmtree("conformance-failures")
        lines = Path("log").read_text().split()
        os.remove("log")
        return lines

    first, *later = seen()
    assert (first, set(later)) == ("False", {"True"})
    assert seen("--shrink-seconds", 0) == ["False"]


@pytest.mark.integration
def test_a_failure_is_shrunk_and_written_as_a_case_that_replays():
    faulty = shlex.join(
        [sys.executable, str(Path(__file__).with_name("broken.py")), "ties_dropped"]
    )
    result = run(faulty, "--only", "property/write-once")
    file = Path("conformance-failures/property/write-once.json")
    assert result.exit_code == 1
    assert f"--case {file}" in result.output
    content = json.loads(file.read_text())["steps"][-1]["content"]
    assert (content["world_size"], len(content["tensors"])) == (1, 1)
    assert content["tensors"][0]["data"] == "01"
    assert run(faulty, "--case", file).exit_code == 1
    assert run(REFERENCE, "--case", file).exit_code == 0


def test_the_seed_fixes_the_examples():
    logging = fake(
        "print(open(request['path'] + '/zarr.json').read(), file=open('log', 'a'), flush=True); "
        "reply(status='rejected', code='corrupt')"
    )

    def roots(seed):
        run(logging, "--only", "property/damage-*", "--examples", 10, "--seed", seed)
        text = Path("log").read_text()
        os.remove("log")
        return text

    assert roots(1) == roots(1) != roots(2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["./absent"], "cannot run './absent'"),
        ([""], "--impl is empty"),
        (["'a"], "No closing quotation"),
        (["false"], "did not answer hello: exited with status 1"),
        ([fake("pass", ["all"])], "must list `levels`"),
        ([fake("pass"), "--only", "nothing"], "nothing was chosen"),
        ([fake("pass"), "--case", __file__], "test_command.py: Extra data"),
    ],
)
def test_a_run_that_cannot_start_is_not_a_verdict(arguments, words):
    result = run(*arguments)
    assert result.exit_code == 2
    assert words in result.output


def test_list():
    names = [line.split()[0] for line in invoke("list", "VER-1").output.splitlines()[::2]]
    core = [f"core/invalid/{name}" for name in ("next-major", "other-root", "tenth-major")]
    writer = [f"writer/invalid/{name}-next-major" for name in ("overwrite", "parts-of")]
    assert names == core + writer


def test_copy_gives_cases_and_real_checkpoints():
    assert invoke("copy", "suite").exit_code == 0
    assert len(list(Path("suite/cases").glob("*/*/*.json"))) == len(CASES)
    assert Path("suite/core_reader.py").is_file()
    assert Path("suite/schemas/case.schema.json").is_file()
    checkpoint = anyshard.open("suite/cases/core/valid/smallest/checkpoint")
    assert checkpoint.read("w").tolist() == [1, 2, 3]
    assert "not empty" in invoke("copy", "suite").output
