"""Each operation on a distant bucket, beside plain parallel GETs and PUTs of the same bytes.

It needs an S3 server on loopback: `.ci/seaweedfs python refimpl/benchmarks/buckets.py`.
"""

import os
import secrets
import shutil
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

import boto3
import numpy as np
import obstore
from harness import PeakMemory, argument_parser, check_equal, in_new_process, interleaved, seconds
from link import link
from obstore.store import S3Store

import anyshard

IN_FLIGHT, PIECE_BYTES, REGION = 16, 2**23, "us-east-1"
OPERATIONS = ("save", "load", "reshard", "verify", "export")


def plain_round(bucket, state, targets, folder):
    """Each array is one object. A reshard is a GET and a PUT of each, and a verify only a GET."""
    client, places = S3Store(bucket), {name: n * PIECE_BYTES for n, name in enumerate(state)}

    def get(name):
        return obstore.get(client, name).bytes()

    def put(name, data):
        obstore.put(client, name, data, use_multipart=False)

    def load(name):
        targets[name].reshape(-1)[:] = np.frombuffer(get(name), np.float32)

    def for_each(work):
        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            list(pool.map(lambda name: work(name) and None, state))

    def export():
        with open(f"{folder}/plain", "wb") as file:
            for_each(lambda name: os.pwrite(file.fileno(), get(name), places[name]))
            os.fsync(file.fileno())

    return {
        "save": partial(for_each, lambda name: put(name, state[name].data.cast("B"))),
        "load": partial(for_each, load),
        "reshard": partial(for_each, lambda name: put(f"new-{name}", get(name))),
        "verify": partial(for_each, get),
        "export": export,
        "tiny": lambda: put("tiny", b"0"),
    }


def anyshard_round(bucket, state, targets, folder):
    url, file = f"s3://{bucket}/saved", f"{folder}/model.safetensors"
    return {
        "save": lambda: anyshard.save(url, state),
        "load": lambda: anyshard.open(url).load_into(targets),
        "reshard": lambda: anyshard.reshard(url, f"{url}-on-4", world_size=4, layout="fsdp2"),
        "verify": lambda: anyshard.verify(url),
        "export": lambda: anyshard.export(url, file, to="safetensors", everything=True),
        "tiny": lambda: anyshard.save(f"{url}-tiny", {"w": np.ones(8, np.float32)}),
    }


def dcp_round(bucket, state, targets, folder):
    import torch
    import torch.distributed.checkpoint as dcp
    from s3torchconnector import S3ClientConfig
    from s3torchconnector._s3client import S3Client
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    def through_link(storage):
        """Its DCP classes take no endpoint."""
        config, endpoint = S3ClientConfig(force_path_style=True), os.environ["AWS_ENDPOINT_URL"]
        storage.fs._client = S3Client(REGION, endpoint=endpoint, s3client_config=config)
        return storage

    def tensors(arrays):
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def save(path, arrays):
        writer = S3StorageWriter(REGION, f"s3://{bucket}/{path}", thread_count=8)
        dcp.save(tensors(arrays), storage_writer=through_link(writer), no_dist=True)

    def load():
        reader = S3StorageReader(REGION, f"s3://{bucket}/saved")
        dcp.load(tensors(targets), storage_reader=through_link(reader), no_dist=True)

    return {
        "save": partial(save, "saved", state),
        "load": load,
        "tiny": partial(save, "tiny", {"w": np.ones(8, np.float32)}),
    }


@contextmanager
def new_bucket(server):
    server.create_bucket(Bucket=(name := f"benchmark-{secrets.token_hex(4)}"))
    yield name
    for page in server.get_paginator("list_objects_v2").paginate(Bucket=name):
        for each in page.get("Contents", ()):
            server.delete_object(Bucket=name, Key=each["Key"])
    server.delete_bucket(Bucket=name)


def one_round(contender, server, state, targets, top):
    for target in targets.values():
        target.fill(-1)
    with new_bucket(server) as bucket:
        # SeaweedFS makes a bucket's volumes at its first write.
        server.put_object(Bucket=bucket, Key="first", Body=bytes(2**20))
        operations = contender(bucket, state, targets, folder := tempfile.mkdtemp(dir=top))
        times = {name: seconds(work) for name, work in operations.items()}
    shutil.rmtree(folder)
    check_equal(targets, state)
    return times


def random_state(mib):
    random, count = np.random.default_rng(0), mib * 2**20 // PIECE_BYTES
    return {f"w{n}": random.random((PIECE_BYTES // 4096, 1024), np.float32) for n in range(count)}


def memory_of_a_save(bucket, mib):
    state = random_state(mib)
    anyshard.save(f"s3://{bucket}/warm", {"w": np.ones(8)})  # Imports the client.
    with PeakMemory() as peak:
        anyshard.save(f"s3://{bucket}/saved", state)
    return peak.nbytes


def use_only(port):
    """Dummy keys and an explicit endpoint, so that no client looks for real ones."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy-key",
        AWS_SECRET_ACCESS_KEY="dummy-secret",
        AWS_REGION=REGION,
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ALLOW_HTTP="true",
        AWS_EC2_METADATA_DISABLED="true",
    )


@contextmanager
def distant_server(round_trip, bits_per_second):
    """Sends this process's S3 requests over a slow link, and gives a client that goes past it."""
    if not (port := int(os.environ.get("ANYSHARD_TEST_S3_PORT", 0))):
        raise SystemExit("run it under .ci/seaweedfs")
    with link(port, round_trip=round_trip, up=bits_per_second, down=bits_per_second) as distant:
        use_only(distant)
        yield boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", region_name=REGION)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--milliseconds", type=float, default=30, help="of a round trip")
    parser.add_argument("--gbits", type=float, default=0, help="each way; 0 is no limit")
    parser.add_argument("--no-peer", action="store_true")
    parser.set_defaults(rounds=2)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch")
    state = random_state(arguments.mib)
    targets = {name: np.empty_like(array) for name, array in state.items()}
    contenders = {"plain": plain_round, "anyshard": anyshard_round}
    if find_spec("s3torchconnector") and not arguments.no_peer:
        contenders["DCP over s3torchconnector"] = dcp_round
    rate, trip = arguments.gbits * 1e9, arguments.milliseconds / 1000
    with distant_server(trip, rate) as server:
        run = partial(one_round, server=server, state=state, targets=targets, top=arguments.folder)
        medians = interleaved(arguments.rounds, {k: partial(run, v) for k, v in contenders.items()})
        with new_bucket(server) as bucket:
            held = in_new_process(memory_of_a_save, bucket, arguments.mib)
    plain, limit = medians.pop("plain"), f"{arguments.gbits:g} Gbit/s" if rate else "no rate limit"
    print(
        f"{os.cpu_count()} cores, {arguments.mib} MiB, {arguments.milliseconds:g} ms away, {limit},"
        f" medians of {arguments.rounds}. Speeds are shares of plain, with {IN_FLIGHT} in flight."
    )
    print(f"| | {' | '.join(OPERATIONS)} | a tiny save / one PUT |\n|---|" + "--:|" * 6)
    print("| plain, seconds |", *(f"{plain[name]:.2f} |" for name in (*OPERATIONS, "tiny")))
    for contender, times in medians.items():
        shares = (
            f"{plain[name] / times[name]:.0%}" if name in times else "" for name in OPERATIONS
        )
        print(f"| {contender} | {' | '.join(shares)} | {times['tiny'] / plain['tiny']:.1f} |")
    print(f"In a new process, a save holds {held / 2**20:.0f} MiB beyond the arrays.")


if __name__ == "__main__":
    main()
