"""Reshard and verify on several processes, with tasks that are lost, repeated and late."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import anyshard
from anyshard import Mesh, Shard
from anyshard._tools import tasks
from anyshard._write import part_writer
from support.helpers import arange, chunk, data_files, files_under, random_bits, refused, save_ranks

WHOLE = random_bits((37, 11), "bfloat16")


@pytest.fixture
def source(tmp_path):
    """Sharded and replicated tensors, and per-rank values, on 4 ranks."""
    rows = Mesh(dp=4).split("dp")
    states = [
        {
            "rows": Shard(chunk(WHOLE, 4, rank), WHOLE.shape, rows),
            "everywhere": arange(9),
            "also everywhere": arange(5),
        }
        for rank in range(4)
    ]
    own = [{"rank_values": {"cursor": rank}, "values": {"step": 7}} for rank in range(4)]
    save_ranks(tmp_path / "source", states, per_rank=own)
    return tmp_path / "source"


def assert_resharded(source, path, world_size=5):
    anyshard.verify(path)
    assert anyshard.open(path).world_size == world_size
    assert anyshard.diff(source, path) == []
    indexes = [node.parent for node in path.glob("*/rank-*/index.*")]
    assert len(indexes) == len(set(indexes)), "a repeated task left its arrays"


class Twice(Executor):
    """Runs each task twice at once, and keeps it so that it can be run again later."""

    def __init__(self):
        self.tasks = []

    def submit(self, function, *arguments):
        self.tasks.append(lambda: function(*arguments))
        with ThreadPoolExecutor(2) as pool:
            first, second = (pool.submit(function, *arguments) for _ in range(2))
        assert first.result() == second.result()
        return second


def test_tasks_that_run_twice_at_once_and_again_after_the_commit(source, path, monkeypatch):
    together, write_arrays = threading.Barrier(2, timeout=30), part_writer._write_arrays

    def in_step(*arguments):
        together.wait()
        return write_arrays(*arguments)

    monkeypatch.setattr(part_writer, "_write_arrays", in_step)
    executor = Twice()
    anyshard.reshard(source, path, world_size=5, executor=executor, fsync=False)
    before = files_under(path)
    for task in executor.tasks:
        task()
    assert (len(executor.tasks), files_under(path)) == (5, before)
    assert_resharded(source, path)


def test_many_ranks_share_tasks_and_report_progress(source, path, monkeypatch):
    monkeypatch.setattr(tasks, "_MOST_TASKS", 3)
    reports = []
    with ThreadPoolExecutor(2) as pool:
        anyshard.reshard(
            source, path, world_size=7, executor=pool, progress=lambda *now: reports.append(now)
        )
    assert len(reports) == 3
    assert reports[-1][0] == reports[-1][1]
    assert_resharded(source, path, 7)


def test_a_process_pool_brings_back_errors_whole(source, path):
    with ProcessPoolExecutor(2, mp_context=get_context("spawn")) as pool:
        anyshard.reshard(source, path, world_size=5, executor=pool, compression="zstd")
        assert_resharded(source, path)
        anyshard.verify(path, executor=pool)

        (file,) = (each for each in data_files(source, 2) if "bfloat16" in each.parent.name)
        file.write_bytes(bytes(file.stat().st_size))
        next(source.glob("*/rank-00003/zarr.json")).unlink()
        found = []
        for executor in (None, pool):
            with pytest.raises(anyshard.Error) as caught:
                anyshard.verify(source, executor=executor)
            found.append(list(map(str, caught.value.problems)))
        assert found[0] == found[1]
        assert {each.tensor for each in caught.value.problems} == {"rows"}


def test_explicit_regions_keep_their_ranks(tmp_path, path):
    regions = [np.s_[4:6], np.s_[0:2], np.s_[2:4]]
    save_ranks(tmp_path / "a", [{"w": Shard(arange(6)[at], (6,), region=at)} for at in regions])
    with ThreadPoolExecutor(2) as pool:
        anyshard.reshard(tmp_path / "a", path, compression="blosc", executor=pool)
        assert_resharded(tmp_path / "a", path, 3)
        data_files(path, 2)[0].unlink()
        with refused("missing_object", "'w'", "rank-00002"):
            anyshard.verify(path, executor=pool)


def test_a_failed_task_leaves_nothing(source, path):
    data_files(source, 2)[0].unlink()
    with ThreadPoolExecutor(2) as pool, refused("missing_object", "'rows'", "rank-00002"):
        anyshard.reshard(source, path, world_size=5, executor=pool)
    assert not path.exists()


def test_a_task_refuses_a_source_that_was_replaced(source, path):
    class Late(Executor):
        def submit(self, function, *arguments):
            anyshard.save(source, {"rows": WHOLE}, overwrite=True)
            future = Future()
            future.set_result(function(*arguments))
            return future

    with refused("conflict", "replaced", source):
        anyshard.reshard(source, path, world_size=5, executor=Late())
    assert not path.exists()


def test_a_delta_stays_a_delta(source, path, tmp_path):
    anyshard.save(tmp_path / "delta", {"adapter": arange(6)}, base=source)
    with ThreadPoolExecutor(2) as pool:
        anyshard.reshard(tmp_path / "delta", path, world_size=2, executor=pool)
        assert anyshard.diff(tmp_path / "delta", path) == []
        data_files(source, 1)[0].unlink()
        with refused("missing_object", "'rows'", source):
            anyshard.verify(path, executor=pool)


@pytest.mark.integration
def test_a_dask_cluster_that_loses_a_worker_in_mid_task(source, path, tmp_path):
    from distributed import Client, LocalCluster

    def arm(marker):
        from anyshard._write import part_writer

        write_index = part_writer._write_index

        def die_once(*arguments):  # The arrays are written, and the part is not.
            try:
                os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
            except FileExistsError:
                return write_index(*arguments)
            return os.kill(os.getpid(), signal.SIGKILL)

        part_writer._write_index = die_once

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path, **loopback) as c,
        Client(c) as client,
    ):
        client.run(arm, str(tmp_path / "killed"))
        anyshard.reshard(source, path, world_size=5, executor=client.get_executor())
        assert (tmp_path / "killed").exists()
        assert_resharded(source, path)
        nodes = [(node.parent, node.stem) for node in path.glob("*/rank-*/parameter.*")]
        assert len(nodes) == len(set(nodes))

        anyshard.verify(path, executor=client.get_executor())
        data_files(path, 1)[0].write_bytes(b"")
        with refused("corrupt", "'rows'", "rank-00001"):
            anyshard.verify(path, executor=client.get_executor())
        with refused("invalid_argument", "get_executor"):
            anyshard.verify(path, executor=client)


def work(source, path, number, count, **options):
    return anyshard.reshard(source, path, world_size=5, worker=(number, count), **options)


@pytest.mark.parametrize("count", [1, 3, 7])
def test_the_last_worker_commits_and_a_late_one_changes_nothing(source, path, count):
    order = sorted(range(count), key=lambda number: number == count - 1)
    for number in order[:-1]:
        work(source, path, number, count)
        assert not (path / "zarr.json").exists()
    save_id = work(source, path, order[-1], count)
    before = files_under(path)
    assert {work(source, path, number, count) for number in order} == {save_id}
    assert files_under(path) == before
    assert_resharded(source, path)


def test_workers_that_finish_together_all_succeed(source, path):
    for round_ in range(5):
        with ThreadPoolExecutor(5) as pool:
            options = {"job": str(round_), "overwrite": round_ > 0, "fsync": False}
            saves = [pool.submit(work, source, path, number, 5, **options) for number in range(5)]
        assert {each.result() for each in saves} == {anyshard.open(path).id}
    assert len(list(path.iterdir())) == 2
    assert_resharded(source, path)


def test_a_job_resumes_on_another_number_of_workers(source, path):
    work(source, path, 0, 2, job="j")
    written = files_under(path)
    work(source, path, 0, 1, job="j")
    assert written.items() < files_under(path).items()
    assert_resharded(source, path)


def test_workers_with_other_plans_or_sources_never_mix(source, path):
    ids = {work(source, path, 0, 2), work(source, path, 1, 2, compression="zstd")}
    anyshard.reshard(source, source, world_size=4, overwrite=True)
    ids.add(work(source, path, 1, 2))
    assert len(ids) == 3
    assert not (path / "zarr.json").exists()


def test_what_workers_refuse(source, path):
    with refused("invalid_argument", "in place"):
        work(source, source, 0, 2, overwrite=True)
    with refused("invalid_argument", "0 <= i < n"):
        work(source, path, 2, 2)
    work(source, path, 0, 2)
    anyshard.gc(path, min_age=0)
    with refused("conflict", "job="):
        work(source, path, 1, 2)
    anyshard.save(path, {})
    with refused("exists", "overwrite=True"):
        work(source, path, 0, 2, job="new")


def test_the_variables_of_srun(source, path, cli, monkeypatch):
    command = ("reshard", source, path, "--world-size", 5, "--worker", "auto")
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS", raising=False)
    for name, value in {"SLURM_JOB_ID": "12", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "torchrun or srun" in cli(*command, status=2).stderr  # A batch script is no step.
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert "worker 0/2 wrote its share" in cli(*command).stdout
    cli(*command[:-1], "1/2", "--job", "12")
    assert_resharded(source, path)


@pytest.mark.integration
def test_torchrun(source, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"--nproc-per-node 3 --master-addr 127.0.0.1 --master-port {port} --local-addr 127.0.0.1"
    )
    command = ["-m", "anyshard", "reshard", source, path, "--world-size", "5", "--worker", "auto"]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch.split(), *command], check=True
    )
    assert_resharded(source, path)
