"""The command line: output, exit statuses, and input as people type it."""

import json
import os
import pty
import subprocess
import sys
import termios
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

import anyshard
from anyshard._engine.options import parse_size
from helpers import arange, data_files, save_rows

W = arange(6, 4, dtype=np.float32)


@pytest.fixture
def saved(path):
    save_rows(path, {f"layers.{n}.w": W for n in range(12)}, 2, values={"step": 7})
    return path


def test_inspect_folds_layers(cli, saved):
    output = cli("inspect", saved).output
    assert "layers.{0..11}.w  6 x 4  float32  1.1 KiB  split('dp', dim=0)" in output
    assert "step=7" in output
    assert "layers.11.w" in cli("inspect", saved, "--all").output
    described = json.loads(cli("inspect", saved, "--json").output)
    assert (described["world_size"], described["tensors"][3]["name"]) == (2, "layers.3.w")


def test_inspect_counts_bytes_by_rank(cli, path):
    save_rows(path, {"a": W, "b": W}, 4)
    lines = cli("inspect", path, "--ranks").output.splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["0..2", *["64", "B"] * 2],
        ["3", *["0", "B"] * 2],
    ]


def test_the_map_shows_each_element_s_owner(cli, path, tmp_path):
    anyshard.save(tmp_path / "one", {"<w>": arange(3, 4)})
    layout = anyshard.Mesh(dp=2, tp=2).split("tp", 1, sections=2).flatten().split("dp", 0, [1, 5])
    anyshard.reshard(tmp_path / "one", path, layout={"*": layout})
    output = cli("inspect", path, "--map", "<w>").output
    assert "0  00112233\n1  22332233\n2  22332233\n" in output
    assert "rank 3  20 B  [0:3, 1:2+3:4] flat 1:6" in output

    cli("inspect", path, "--map", "<w>", "--svg", tmp_path / "map.svg")
    areas = Counter()
    for rectangle in ElementTree.parse(tmp_path / "map.svg").findall(".//{*}title/.."):
        areas[rectangle[0].text] += float(rectangle.get("width")) * float(rectangle.get("height"))
    assert [areas[f"rank {rank}"] / areas["rank 0"] for rank in range(4)] == [1, 1, 5, 5]
    cli("inspect", path, "--map", "absent", status=2)


@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (2, 3, 4)])
def test_the_map_takes_any_shape(cli, path, shape):
    anyshard.save(path, {"w": np.zeros(shape)})
    assert ("rank 0" in cli("inspect", path, "--map", "w").output) == all(shape)
    ElementTree.fromstring(cli("inspect", path, "--map", "w", "--svg", "-").output)


def test_names_cannot_steer_the_terminal(cli, path):
    anyshard.save(path, {"\x1b[2Jx\ny": W})
    assert "\\x1b[2Jx\\ny" in cli("inspect", path).output


def test_validate_and_verify(cli, saved):
    assert json.loads(cli("verify", saved, "--json").output) == {"valid": True, "problems": []}
    (file,) = data_files(saved, rank=1)
    file.unlink()
    assert "valid" in cli("validate", saved).output
    assert "12 problems" in cli("verify", saved, status=1).output
    first = json.loads(cli("verify", saved, "--json", status=1).output)["problems"][0]
    assert (first["code"], first["tensor"], first["file"]) == (
        "missing_object",
        "layers.0.w",
        str(file),
    )
    cli("validate", saved.parent, status=1)
    cli("validate", saved / "absent", status=2)


def test_diff_sees_through_shardings_and_names_the_first_element(cli, tmp_path):
    changed = W.copy()
    changed[0, 0], changed[5, 1] = -0.0, 9
    save_rows(tmp_path / "a", {"w": W, "x": W}, 2, values={"step": 1})
    save_rows(tmp_path / "b", {"w": changed, "y": W}, 5, values={"step": 2})
    cli("reshard", tmp_path / "a", tmp_path / "c", "--world-size", 7, "--layout", "flat")
    assert cli("diff", tmp_path / "a", tmp_path / "c").output == "identical\n"
    assert cli("diff", tmp_path / "c", tmp_path / "b", status=1).output.splitlines() == [
        "tensor 'x': only in the first",
        "tensor 'y': only in the second",
        "tensor 'w': 2 of 24 elements differ, "
        "first at [0, 0]: 0.0 (0x00000000) and -0.0 (0x80000000)",
        "value 'step': it is 1 in the first and 2 in the second",
        "4 differences",
    ]
    cli("diff", tmp_path / "a", tmp_path / "absent", status=2)


@pytest.mark.parametrize("mesh", ["dp=3,tp=2", "dp=3, tp=2", " dp = 3 tp=2,"])
def test_a_mesh_as_people_type_it(cli, saved, tmp_path, mesh):
    result = cli("reshard", f"{saved}/", tmp_path / "a b", "--mesh", mesh)
    assert "6 ranks" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "say what to change"),
        (["--mesh", "dp"], "dp=4,tp=2"),
        (["--mesh", "dp=2,dp=3"], "distinct"),
        (["--mesh", "dp=0"], "at least 1"),
        (["--mesh", "tp=2"], "add dp=1 to --mesh"),
        (["--mesh", "dp=2", "--world-size", "3"], "just one"),
        (["--world-size", "3", "--layout", "fsdp"], "fsdp2"),
        (["--world-size", "3", "--max-memory", "lots"], "256MiB"),
        (["--world-size", "3", "--max-memory", "1k"], "at least"),
    ],
)
def test_wrong_usage(cli, saved, tmp_path, arguments, words):
    assert words in cli("reshard", saved, tmp_path / "new", *arguments, status=2).output
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("256MiB", 2**28),
        ("256mb", 256_000_000),
        ("0.5G", 2**29),
        (" 2 KiB ", 2048),
        ("77", 77),
        ("77B", 77),
    ],
)
def test_sizes(text, size):
    assert parse_size(text, "size") == size


def test_import_export_and_gc(cli, saved, tmp_path):
    cli("export", saved, tmp_path / "m.safetensors", "--to", "safetensors")
    assert "12 tensors" in cli("import", tmp_path / "m.safetensors", tmp_path / "back").output
    assert (
        "--overwrite"
        in cli("import", tmp_path / "m.safetensors", tmp_path / "back", status=2).output
    )
    cli("diff", saved, tmp_path / "back", "--tensors-only")
    dead = save_rows(saved, {"w": W}, 2, commit=False)
    assert f"removed {dead}" in cli("gc", saved, "--min-age", 0).output


def test_a_terminal_gets_a_progress_bar():
    code = (
        "import time; from anyshard._cli.terminal import progress_bar\n"
        "with progress_bar('reshard') as progress: time.sleep(0.4); progress(512, 1024)"
    )
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run([sys.executable, "-c", code], stderr=theirs, check=True)
    os.close(theirs)
    assert "reshard:  50%" in os.read(ours, 4096).decode()
    os.close(ours)


def test_the_demo_compares_every_element(tmp_path):
    command = [sys.executable, "-m", "anyshard", "demo", "--keep", "kept"]
    output = subprocess.check_output(command, text=True, cwd=tmp_path)
    checkpoint = anyshard.open(tmp_path / "kept/dp3")
    total = sum(info.size for info in checkpoint.tensors.values())
    assert f"{total:,} of {total:,} elements match" in output
    assert checkpoint.world_size == 3
