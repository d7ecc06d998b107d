"""Odd inputs and surroundings end in an Error, or in one line."""

import subprocess
import sys

import numpy as np
import pytest

import anyshard
from support.helpers import refused


def shell(line, folder):
    command = line.format(f"{sys.executable} -m anyshard")
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, encoding="latin-1")


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("PYTHONIOENCODING=latin-1 {} inspect checkpoint", 0, "\\u5c64"),
        ("{} inspect checkpoint --json >/dev/full", 2, "No space left"),
        ("{} verify checkpoint >/dev/full", 2, "No space left"),
        ("truncate -s 3G big; {} reshard checkpoint out --layout big", 2, "too large"),
        ("echo '// dp' >rules; {} reshard checkpoint out --layout rules", 2, "has a comment"),
        ("mkdir gone; cd gone; rmdir ../gone; {} inspect x", 2, "working directory"),
    ],
)
def test_a_command(path, line, status, words):
    anyshard.save(path, {"\u5c64": np.ones(1)}, fsync=False)
    done = shell(line, path.parent)
    assert (done.returncode, words in done.stdout + done.stderr) == (status, True), done
    assert len(done.stderr.splitlines()) == bool(status)


@pytest.mark.parametrize("saver", ["arrays", "torch"])
def test_a_value_that_holds_itself(path, saver):
    (loop := []).append(loop)
    with refused("limit_exceeded", "depth"):
        if saver == "arrays":
            anyshard.AsyncSaver().save(path, {}, values={"loop": loop}).wait()
        else:
            import anyshard.torch as adapter

            adapter.save(path, {"loop": loop})


@pytest.mark.parametrize("name", ["a/" * 2047 + "a", "/".join(["a" * 200] * 20)])
def test_a_name_that_no_path_can_hold(path, tmp_path, name):
    anyshard.save(path, {name: np.ones(1)}, fsync=False)
    with refused("invalid_argument", name, "too long or too deep"):
        anyshard.export(path, tmp_path / "out", to="zarr")


@pytest.mark.parametrize("to", ["zarr", "dcp", "safetensors"])
def test_an_empty_tensor_of_vast_extent(path, tmp_path, to):
    anyshard.save(path, {"w": np.empty((2**50, 0), np.uint8)}, fsync=False)
    assert anyshard.export(path, tmp_path / "out", to=to) == ["w"]
