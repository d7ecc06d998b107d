import os
import socket
import subprocess
import sys

import pytest

import anyshard
from support.helpers import REPOSITORY

EXAMPLES = REPOSITORY / "refimpl/examples"
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def python(*arguments):
    ended = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.integration
def test_resumed_runs_match_the_run_that_never_stopped():
    lines = python(EXAMPLES / "prove_resume.py").splitlines()
    assert [line.split()[0] for line in lines] == ["ok"] * 17


@pytest.mark.integration
def test_torchrun_restarts_a_job_that_was_killed_in_a_save(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    output = python(
        *("-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", 1),
        *("--master-addr", "127.0.0.1", "--master-port", port),
        *(EXAMPLES / "train.py", path, "--steps", 6, "--save-every", 2, "--die-in-save", 4),
    )
    assert "starting afresh" in output and "resumed from step 2" in output
    assert anyshard.Manager(path).steps() == [4, 6]
    assert len(list(path.glob("*/*/rank-*"))) == 4


def test_the_loop_without_a_framework_resumes_exactly(tmp_path):
    python(EXAMPLES / "numpy_loop.py", tmp_path / "stopped", 12)
    assert "steps 10 to 35" in python(EXAMPLES / "numpy_loop.py", tmp_path / "stopped", 35)
    assert "kept [20, 30, 35]" in python(EXAMPLES / "numpy_loop.py", tmp_path / "whole", 35)
    assert not anyshard.diff(tmp_path / "stopped/step-35", tmp_path / "whole/step-35")
