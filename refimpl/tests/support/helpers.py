"""Shared by the tests. Arrays are cut with plain NumPy, never with anyshard's own arithmetic."""

import hashlib
import json
import math
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the names bfloat16 and float8_*)
import numpy as np
import pytest

import anyshard
from anyshard._storage.local import LocalStore

REPOSITORY = Path(__file__).parents[3]


def arange(*shape, dtype=np.int32):
    return np.arange(math.prod(shape)).astype(dtype).reshape(shape)


def random_bits(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    data = bytearray(np.random.default_rng(seed).bytes(math.prod(shape) * dtype.itemsize))
    return np.frombuffer(data, dtype).reshape(shape)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def chunk(array, count, number, dim=0):
    """As torch.chunk cuts, with empty pieces for the ranks left over."""
    each = -(-array.shape[dim] // count)
    return np.split(array, [number * each, (number + 1) * each], axis=dim)[1]


def save_ranks(path, states, *, commit=True, per_rank=None, overwrite=False, **options):
    """Save `states[r]` as rank r, with `per_rank[r]` as its own keyword arguments."""
    save_id = anyshard.new_save_id()
    for rank, state in enumerate(states):
        own = per_rank[rank] if per_rank else {}
        anyshard.save_part(
            path, state, rank=rank, world_size=len(states), save_id=save_id,
            **{"fsync": False, **options, **own},
        )  # fmt: skip
    if commit:
        anyshard.commit(path, save_id=save_id, overwrite=overwrite, fsync=False)
    return save_id


def save_rows(path, tensors, world_size, **options):
    """Save whole arrays as FSDP2 would hold them."""
    rows = anyshard.Mesh(dp=world_size).split("dp", 0)
    states = [
        {
            name: anyshard.Shard(chunk(a, world_size, rank), a.shape, rows)
            for name, a in tensors.items()
        }
        for rank in range(world_size)
    ]
    return save_ranks(path, states, **options)


@contextmanager
def refused(code, *words):
    """Expect an anyshard.Error with this code, whose message has all of `words`."""
    with pytest.raises(anyshard.Error) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    for word in words:
        assert str(word) in str(caught.value)


def files_under(path):
    return {p.relative_to(path): p.read_bytes() for p in Path(path).rglob("*") if p.is_file()}


def data_files(path, rank=0):
    return sorted(
        p for p in Path(path).glob(f"*/rank-{rank:05d}/*/c.*") if "index" not in p.parent.name
    )


def body_of(file):
    return json.loads(Path(file).read_bytes())["attributes"]["anyshard"]


def rewrite(file, change):
    """Edit a document's members in place, and return its new digest."""
    group = json.loads(file.read_bytes())
    change(group["attributes"]["anyshard"])
    file.write_text(json.dumps(group))
    return hashlib.sha256(file.read_bytes()).hexdigest()


def rewrite_manifest(path, change):
    """Edit the manifest, and mend the hash chain above it."""
    digest = rewrite(path / body_of(path / "zarr.json")["save"] / "zarr.json", change)
    rewrite(path / "zarr.json", lambda root: root.update(manifest_sha256=digest))


def record_reads(monkeypatch):
    """A list that gains (key, bytes) for each read from a local store."""
    reads = []
    read, read_into = LocalStore.read, LocalStore.read_into

    def whole(store, key, limit):
        data = read(store, key, limit)
        reads.append((key, len(data)))
        return data

    def ranged(store, key, offset, buffers):
        reads.append((key, sum(map(len, buffers))))
        read_into(store, key, offset, buffers)

    monkeypatch.setattr(LocalStore, "read", whole)
    monkeypatch.setattr(LocalStore, "read_into", ranged)
    return reads
