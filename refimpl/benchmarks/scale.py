"""Cluster scale with real documents and tiny payloads, each figure beside its target.

One process plays every rank. The 1,024 parts are all written by `save_part`. Of the 16,384, only
those that the measured rank needs are: the manifest is synthesised around them, with made-up
digests for the rest, so a load that opened any other part would fail.
"""

import resource
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import (
    argument_parser,
    check_equal,
    describe_run,
    in_new_process,
    seconds,
    warm_free_memory,
)

import anyshard
from anyshard._documents.envelope import sha256
from anyshard._documents.manifest import Declaration, Manifest, Root

TENSORS = 1000


def row(what, value, unit, most=None):
    verdict = (
        "" if most is None else f"under {most:,} {unit}: {'met' if value < most else 'MISSED'}"
    )
    shown = f"{value:,}" if isinstance(value, int) else f"{value:.3g}"
    print(f"| {what} | {shown} {unit} | {verdict} |", flush=True)


def rows_of(tensors, start, stop):
    """Rows of each tensor. Like a model's, the tensors have a few distinct shapes."""
    blocks = [np.arange(start * n, stop * n, dtype="i4").reshape(-1, n) for n in range(1, 9)]
    return {f"layers.{n // 8}.{n % 8}.weight": blocks[n % 8] + n for n in range(tensors)}


def sharded(arrays, rows, world_size):
    layout = anyshard.Mesh(dp=world_size).split("dp")
    return {name: anyshard.Shard(a, (rows, a.shape[1]), layout) for name, a in arrays.items()}


def save_rank(path, rank, world_size, tensors=TENSORS):
    state = sharded(rows_of(tensors, rank, rank + 1), world_size, world_size)
    return anyshard.save_part(path, state, rank=rank, world_size=world_size, save_id="s")


def timed_commit(path):
    for key in ("zarr.json", "s/zarr.json"):
        (path / key).unlink(missing_ok=True)
    return seconds(lambda: anyshard.commit(path, save_id="s"))


def timed_open(path):
    return seconds(lambda: anyshard.open(path))


def timed_load(path, rows, rank, world_size, tensors=TENSORS):
    """The seconds for one rank to open and load, and the number of parts that it opened."""
    each = rows // world_size
    expected = rows_of(tensors, rank * each, (rank + 1) * each)
    targets = {name: np.zeros_like(array) for name, array in expected.items()}
    state, opened = sharded(targets, rows, world_size), set()
    sys.addaudithook(lambda event, details: event == "open" and opened.add(str(details[0])))
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    elapsed = seconds(lambda: anyshard.open(path).load_into(state, rank=rank))
    check_equal(targets, expected)
    return elapsed, len({file.split("/rank-")[1][:5] for file in opened if "/rank-" in file})


def with_few_files(path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    return timed_commit(path) + seconds(lambda: anyshard.verify(path))


def a_thousand_ranks(folder, arguments):
    def median(function, *others):
        return statistics.median(in_new_process(function, *others) for _ in range(arguments.rounds))

    times = {}
    for world_size in (102, 1024):
        path = folder / str(world_size)
        for rank in range(world_size):
            save_rank(path, rank, world_size)
        times[world_size] = median(timed_commit, path), median(timed_open, path)
    label = "1,024 ranks x 1,000 tensors"
    row(f"{label}: commit", times[1024][0], "s", 5)
    row(f"{label}: open", times[1024][1], "s", 0.3)
    row(f"{label}: manifest", (path / "s/zarr.json").stat().st_size / 1e6, "MB", 1)
    row("10x the ranks (102 to 1,024): commit", times[1024][0] / times[102][0], "x", 12)
    row("10x the ranks: open", times[1024][1] / times[102][1], "x", 12)
    row("1,024 parts, 256 open files: commit and verify", in_new_process(with_few_files, path), "s")
    loads = {size: in_new_process(timed_load, folder / str(size), size, 0, 1)[0] for size in times}
    row("1,024 parts, 256 open files: one process loads all 1,024,000 pieces", loads[1024], "s")
    row("10x the ranks: that load", loads[1024] / loads[102], "x", 12)


def sixteen_thousand_ranks(folder, arguments):
    path, world_size, rank, needed = folder / "checkpoint", 16_384, 5000, (10_000, 10_001)
    digests = [sha256(b"%d" % number) for number in range(world_size)]
    for each in needed:
        digests[each] = save_rank(path, each, world_size).sha256
    (declared,) = path.glob("s/declaration-*/zarr.json")
    catalog = Declaration.parse(declared.read_bytes()).catalog
    manifest = Manifest("s", catalog, tuple(digests), None).encode()
    (path / "s/zarr.json").write_bytes(manifest)
    (path / "zarr.json").write_bytes(Root("s", sha256(manifest), frozenset()).encode())
    runs = [
        in_new_process(timed_load, path, world_size, rank, 8192) for _ in range(arguments.rounds)
    ]
    label = "16,384 ranks (synthesised) to 8,192"
    elapsed = statistics.median(each for each, _ in runs)
    row(f"{label}: one rank opens, plans and loads 1,000 tensors", elapsed, "s", 1)
    row(f"{label}: parts opened, of the 2 that it overlaps", runs[0][1], "parts", 3)


def save_and_load(path, count, length, threads):
    state = {f"t{n}": np.arange(n, n + length, dtype="i4") for n in range(count)}
    targets = {name: np.ones_like(array) for name, array in state.items()}
    warm_free_memory(state.values())
    saving = seconds(lambda: anyshard.save(path, state, threads=threads))
    loading = seconds(lambda: anyshard.open(path, threads=threads).load_into(targets))
    check_equal(targets, state)
    shutil.rmtree(path)
    return saving, loading


def growth(folder, arguments):
    for what, label, small, large in [
        ("tensors", "100,000 tensors of 64 B", (10_000, 16), (100_000, 16)),
        ("bytes", "100 tensors of 10 MB", (100, 250_000), (100, 2_500_000)),
    ]:
        runs = [
            [
                in_new_process(save_and_load, folder / "c", *size, arguments.threads)
                for size in (small, large)
            ]
            for _ in range(arguments.rounds)
        ]
        for action, before, after in zip(("save", "load"), *np.median(runs, axis=0), strict=True):
            row(f"{label}: {action}", after, "s")
            row(f"10x the {what}: {action}", after / before, "x", 12)


def a_huge_tensor(folder, arguments):
    """On disk, and with one copy in memory. Each element is its own index, so none can stray."""
    shape, threads = (2**15 + 512, 2**14), arguments.threads
    with tempfile.TemporaryDirectory(dir=arguments.disk) as disk:
        array = np.arange(shape[0] * shape[1]).reshape(shape)
        label, state = f"One tensor of {array.nbytes / 2**30:.2f} GiB, on disk", {"w": array}
        options = {"threads": threads, "object_bytes": "8GiB"}  # Offsets pass 2^32 in one file.
        row(f"{label}: save", seconds(lambda: anyshard.save(disk, state, **options)), "s")
        array[:] = -1
        checkpoint = anyshard.open(disk, threads=threads)
        row(f"{label}: load", seconds(lambda: checkpoint.load_into(state)), "s")
        for number, values in enumerate(array):
            check_equal({"w": values}, {"w": np.arange(shape[1]) + number * shape[1]})
        corner = checkpoint.read("w", region=np.s_[-300:, -3:])
        check_equal({"w": corner}, {"w": array[-300:, -3:]})


PARTS = {
    "ranks": a_thousand_ranks,
    "planning": sixteen_thousand_ranks,
    "growth": growth,
    "huge": a_huge_tensor,
}


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--disk", help="where the 4 GiB tensor goes; by default TMPDIR")
    parser.set_defaults(rounds=3)
    arguments = parser.parse_args()
    print(f"{describe_run(arguments)}\n\n| Measure | Result | Target |\n|---|---|---|")
    for name in arguments.only:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            PARTS[name](Path(folder), arguments)


if __name__ == "__main__":
    main()
