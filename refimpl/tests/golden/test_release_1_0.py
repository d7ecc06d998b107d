"""The first release, taken from git's history, refuses patches by name and harms none."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support.helpers import REPOSITORY, files_under

RELEASE = "ce9a57d"
SCRIPT = """
import anyshard

print(anyshard.__file__)
assert anyshard.open("chain/step-0").read("norm").shape == (4,)
for use in (
    anyshard.open,
    anyshard.verify,
    lambda path: anyshard.gc(path, min_age=0),
    lambda path: anyshard.save(path, {}, overwrite=True),
    lambda path: anyshard.save("delta", {}, base=path),
    lambda path: anyshard.reshard(path, "resharded", world_size=1),
):
    try:
        use("chain/step-4")
    except anyshard.Error as error:
        print(error.code, "'patch'" in str(error))
"""


def test_it_refuses_a_patch_by_name(tmp_path):
    command = ["git", "-C", REPOSITORY, "archive", RELEASE, "refimpl/anyshard"]
    archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
    if not archive:
        pytest.skip(f"this copy of the repository lacks commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tmp_path, filter="data")
    chain = shutil.copytree(Path(__file__).with_name("1.1"), tmp_path / "chain")
    before = files_under(chain)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "refimpl")}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", SCRIPT], **options)
    module = str(tmp_path / "refimpl/anyshard/__init__.py")
    assert done.stdout.splitlines() == [module, *["unsupported_feature True"] * 6], done.stderr
    assert files_under(chain) == before
