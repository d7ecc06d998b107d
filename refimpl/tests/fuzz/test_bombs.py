"""Small files that ask for much time or memory. Each is dealt with quickly, under a cap."""

import json
import os
import re
import struct
from contextlib import suppress

import numcodecs
import numpy as np
import pytest
from click.testing import CliRunner

import anyshard
from anyshard._cli.main import main
from fuzz.native import resized
from fuzz.runner import capped
from fuzz.sealing import files_of, shard_of, write
from support.helpers import arange, refused, rewrite_manifest

SECONDS, MEMORY = 4, 2**29


def split(axis, dim=0, **more):
    return {"step": "split", "axis": [axis], "dim": dim, **more}


def mesh(**axes):
    return {"axes": [{"name": name, "size": size} for name, size in axes.items()]}


def tensor(shape, name="w", layout=0):
    return {"name": name, "shape": shape, "dtype": "uint8", "role": "parameter", "layout": layout}


def laid_out(shape, steps, tensors=1, **axes):
    """Tensors of slightly different shapes, on ranks whose parts are not there."""
    world = int(np.prod(list(axes.values())))
    return {
        "world_size": world,
        "parts": ["0" * 64] * world,
        "meshes": [mesh(**axes)],
        "layouts": [{"mesh": 0, "steps": steps}],
        "tensors": [tensor([shape[0] * (n + 1), *shape[1:]], f"w{n}") for n in range(tensors)],
    }


def unused_buffer(shape, steps, members=1, **axes):
    listed = [
        {"name": f"m{n}", "shape": [shape[0] * (n + 1), *shape[1:]], "layout": 1}
        for n in range(members)
    ]
    return {
        "meshes": [mesh(world=1), mesh(**axes)],
        "layouts": [{"mesh": 0, "steps": []}, {"mesh": 1, "steps": [*steps, {"step": "flatten"}]}],
        "buffers": [
            {"name": "b", "members": listed, "offsets": [2**45 * n for n in range(members)]}
        ],
    }


def pairs(keys):
    return {"values": {"v": {"map": [[key, None] for key in keys]}}}


MANY = 2**16
MANIFESTS = {
    "a huge shape": lambda: {"tensors": [tensor([2**50])]},
    "a shape whose product overflows": lambda: {"tensors": [tensor([2**32, 2**32])]},
    "a huge empty shape": lambda: {"tensors": [tensor([0, 2**53 - 1, 2**53 - 1])]},
    "many dimensions": lambda: {"tensors": [tensor([1] * 100_000)]},
    "a huge world": lambda: {"world_size": 2**20},
    "many ranks' values": lambda: {"value_ranks": 2**20},
    "a huge mesh": lambda: {"meshes": [mesh(**dict.fromkeys("abcdefgh", 2**20))]},
    "huge padding": lambda: laid_out(
        [4], [{"step": "pad", "dim": 0, "multiple": 2**52 - n} for n in range(16)], dp=1
    ),
    "many sections": lambda: laid_out([2**40], [split("a", sections=MANY)], a=2),
    "the most sections, in many tensors": lambda: laid_out(
        [2**20], [split("a", sections=2**10)], 300, a=2
    ),
    "many sections on many ranks": lambda: laid_out([2**40], [split("a", sections=MANY)], a=2048),
    "many sections in many tensors": lambda: laid_out(
        [2**30], [split("a", sections=MANY)], 2000, a=2
    ),
    "sections of sections": lambda: laid_out(
        [2**48], [split(a, sections=MANY) for a in "abc"], a=2, b=2, c=2
    ),
    "sections of sections on many ranks": lambda: laid_out(
        [2**48], [split(a, sections=MANY) for a in "ab"], a=1024, b=2
    ),
    "sections in every dimension": lambda: laid_out(
        [2**12] * 4,
        [split(a, dim, sections=2**11) for dim, a in enumerate("abcd")],
        a=2,
        b=2,
        c=2,
        d=2,
    ),
    "many lost ranks of many tensors": lambda: laid_out([1], [split("a")], 100, a=1024),
    "many shapes checked on many ranks": lambda: laid_out(
        [4096, 2], [split("a"), split("b", 1, rule="even")], 500, a=4096, b=1
    ),
    "an unused buffer on a huge mesh": lambda: unused_buffer([2**20], [split("a")], 100, a=2**20),
    "an unused buffer that every rank must fit": lambda: unused_buffer(
        [2**20, 2], [split("a"), split("b", 1, rule="even")], 100, a=2**20, b=1
    ),
    "a deep value": lambda: {"values": {"v": json.loads("[" * 500 + "]" * 500)}},
    "a long integer": lambda: {"values": {"v": {"int": "9" * 10**6}}},
    "a huge array value": lambda: {
        "values": {"v": {"array": {"dtype": "uint8", "shape": [2**50], "data": ""}}}
    },
    "keys with one hash": lambda: pairs({"int": str(n * (2**61 - 1))} for n in range(1, 40_000)),
    "a long bad number": lambda: {"values": {"v": {"float": "1" * 10**6 + "x"}}},
    "long bad base64": lambda: {"values": {"v": {"bytes": "A" * 10**7 + "!"}}},
    "a name of many numbers": lambda: {
        "tensors": [tensor([0], f"{n}" + ".1" * 2000) for n in range(200)]
    },
}


@pytest.mark.parametrize("bomb", MANIFESTS)
def test_a_manifest_is_refused_or_used_quickly(path, bomb):
    anyshard.save(path, {"w": arange(4, dtype="uint8")})
    members = MANIFESTS[bomb]()
    rewrite_manifest(path, lambda body: body.update(members))

    def read():
        checkpoint = anyshard.open(path)
        return checkpoint.read(next(iter(checkpoint.tensors)))

    uses = [
        read,
        lambda: anyshard.verify(path),
        lambda: anyshard.reshard(path, path.with_name("copy"), world_size=2, layout="flat"),
        lambda: anyshard.export(path, path.with_name("export"), to="safetensors"),
        lambda: CliRunner().invoke(main, ["inspect", str(path)], catch_exceptions=False),
    ]
    for use in uses:
        with capped(SECONDS, MEMORY), suppress(anyshard.Error):
            use()


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (b"[" * 500_000, "limit_exceeded"),
        (b'{"a":' * 100_000, "limit_exceeded"),
        (b'{"zarr_format": 3, "zarr_format": 3}', "invalid_document"),
        (b"9" * 500_000, "limit_exceeded"),
        (b" " * 2**21, "limit_exceeded"),
    ],
    ids=["arrays", "objects", "a key twice", "digits", "size"],
)
def test_hostile_json(path, text, code):
    write(path, {"zarr.json": text})
    with capped(SECONDS, MEMORY), refused(code, "zarr.json"):
        anyshard.open(path)


@pytest.mark.parametrize(
    "pattern",
    ["zarr.json", "*/zarr.json", "*/rank-*/zarr.json", "*/*/index*/c.0", "*/*/param*/c.0"],
)
def test_a_sparse_file_of_a_terabyte_is_not_read(path, pattern):
    anyshard.save(path, {"w": arange(4)})
    (file,) = path.glob(pattern)
    os.truncate(file, 2**40)
    with capped(SECONDS, MEMORY), pytest.raises(anyshard.Error, match=re.escape(str(file))):
        anyshard.verify(path)


def zstd_zeros(nbytes, *, says_its_size):
    """A frame of run-length blocks (RFC 8878), 4 bytes for each 128 KiB."""
    header = b"\xc0\x38" + struct.pack("<Q", nbytes) if says_its_size else b"\x00\x38"
    blocks = [(2**17 << 3 | 2 | last).to_bytes(3, "little") + b"\0" for last in (0, 1)]
    return b"\x28\xb5\x2f\xfd" + header + blocks[0] * (nbytes // 2**17 - 1) + blocks[1]


def test_the_zstd_bomb_is_a_real_frame():
    for says in (True, False):
        assert numcodecs.Zstd().decode(zstd_zeros(2**20, says_its_size=says)) == bytes(2**20)


CHUNKS = {
    "4 GiB of zstd": ("zstd", lambda: zstd_zeros(2**32, says_its_size=True)),
    "4 GiB of zstd that gives no size": ("zstd", lambda: zstd_zeros(2**32, says_its_size=False)),
    "short zstd": ("zstd", lambda: numcodecs.Zstd().encode(bytes(100))),
    "short zstd that gives no size": ("zstd", lambda: zstd_zeros(2**17, says_its_size=False)),
    "large blosc": ("blosc", lambda: numcodecs.Blosc("zstd", 1).encode(bytes(2**25))),
    "short blosc": ("blosc", lambda: numcodecs.Blosc("zstd", 1).encode(bytes(100))),
}


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("bomb", CHUNKS)
def test_a_chunk_must_decode_to_its_own_size(path, bomb, verify):
    compression, chunk = CHUNKS[bomb]
    anyshard.save(path, {"w": np.zeros(2**18, "uint8")}, compression=compression)
    files = files_of(path)
    (key,) = (key for key in files if "uint8" in key and key.endswith("c.0"))
    write(path, resized(files, key, shard_of([chunk()])))
    with capped(SECONDS, MEMORY), refused("corrupt", "tensor 'w'", "chunk 0"):
        anyshard.open(path, verify=verify).load_into({"w": np.zeros(2**18, "uint8")})
