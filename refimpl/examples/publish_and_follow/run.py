"""A 3-rank trainer and a 2-rank follower, in separate jobs, stay equal bit for bit.

    python run.py [--steps 50] [--model NAME] [--folder s3://bucket/run]

Each job is killed on the way, the trainer as it publishes and the follower as it updates, and is
started again. With no folder, the steps go through moto's S3 server on loopback. It needs
transformers and moto[server]. The exit status is 1 if the follower ever holds other bits.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import jobs
import torch
import torch.distributed as dist


class Job:
    """Real processes over gloo on loopback, which are killed once when they note `last_words`."""

    def __init__(self, function, size, settings, scratch, last_words):
        self._arguments, self._last_words = (function, size, settings, scratch), last_words
        self._start()

    def has_ended(self, notes):
        what, step = self._last_words or (None, 0)
        if any(kind == what and int(number) >= step for kind, number, *_ in notes):
            self._last_words = None
            time.sleep(0.02)
            self.kill()
            print(f"killed the job {self._arguments[0].__name__} at step {step} or just after")
            self._start()
        if any(rank.exitcode for rank in self._ranks):
            raise SystemExit(f"the job {self._arguments[0].__name__} failed")
        return all(rank.exitcode == 0 for rank in self._ranks)

    def kill(self):
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            rank.join()

    def _start(self):
        _, size, _, scratch = self._arguments
        meeting, context = tempfile.mkdtemp(dir=scratch), multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["jobs", "transformers.models.llama.modeling_llama"])
        self._ranks = [
            context.Process(target=run_rank, args=(rank, meeting, *self._arguments), daemon=True)
            for rank in range(size)
        ]
        for rank in self._ranks:
            rank.start()


def run_rank(rank, meeting, function, size, settings, scratch):
    def note(*words):
        if rank == 0:
            with open(Path(scratch, "notes"), "a") as notes:
                notes.write(" ".join(map(str, words)) + "\n")

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(f"{meeting}/store", size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    function(settings, note)
    dist.barrier()
    dist.destroy_process_group()


def start_s3():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ALLOW_HTTP="true", AWS_REGION="us-east-1")
    os.environ.update(AWS_ACCESS_KEY_ID="dummy-key", AWS_SECRET_ACCESS_KEY="dummy-secret")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{endpoint}/runs", method="PUT")).close()
    return "s3://runs/policy"


def run_both(settings, scratch):
    (file := Path(scratch, "notes")).touch()
    both = [
        Job(jobs.train, 3, settings, scratch, ("trained", settings.steps // 2 + 2)),
        Job(jobs.follow, 2, settings, scratch, ("updating", settings.steps // 4)),
    ]
    while True:
        notes = [line.split() for line in file.read_text().split("\n")[:-1]]
        if all([job.has_ended(notes) for job in both]):  # noqa: C419  (Both must be looked at.)
            return [line.split() for line in file.read_text().splitlines()]
        time.sleep(0.01)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder")
    settings = parser.parse_args()
    settings.folder = settings.folder or start_s3()
    with tempfile.TemporaryDirectory() as scratch:
        settings.checkpoints = Path(scratch, "checkpoints")
        notes = run_both(settings, scratch)
    trained = [tuple(words) for kind, *words in notes if kind == "trained"]
    followed = [tuple(words) for kind, *words in notes if kind == "followed"]
    wrong = [step for step, digest in followed if (step, digest) not in trained]
    print(f"the trainer took {len(trained)} steps, which gave {len(set(trained))} sets of weights")
    print(f"the follower made {len(followed)} updates, to {len(dict(followed))} different steps")
    if wrong or followed[-1] != trained[-1]:
        raise SystemExit(f"the follower's weights differ at step {', '.join(wrong) or 'the last'}")
    print("equal bit for bit after each")


if __name__ == "__main__":
    main()
