"""Fuzz targets for anyshard's own format. Each changes one file and mends the chain above it."""

import hashlib
import json
import shutil
import struct
from contextlib import suppress

import numpy as np
from click.testing import CliRunner

import anyshard
from anyshard import FlatBuffer, FlatShard, Mesh, Optimizer, ParameterGroup, Shard
from anyshard._cli.main import main
from fuzz import mutations
from fuzz.sealing import files_of, sealed, shard_of, with_crc, write

BODY = ("attributes", "anyshard")
MESH = Mesh(dp=2, tp=2)
LAYOUTS = {
    "fused": ((12, 3), MESH.split("tp", 0, sections=[8, 4], unit=2).split("dp", 1, "balanced")),
    "padded": ((5, 3), MESH.pad(0, 2, axis="tp").split("tp", 0, "even").flatten().split("dp")),
    "sized": ((7,), MESH.own("dp", [1]).split("tp", 0, [2, 5])),
    "heads": ((4, 2), MESH.split(("dp", "tp"), 0, parts=2)),
    "subset": ((3,), Mesh({"ep": 2}, ranks=[3, 1]).split("ep")),
    "scalar": ((), MESH),
}
BUFFERS = [
    FlatBuffer(
        "bucket", MESH, {"a": (4, 2), "b": (6,)}, axis="dp", layouts=MESH.split("tp"), align=2
    ),
    FlatBuffer("fixed", MESH, {"c": (3,), "d": (2,)}, axis="tp", offsets=[0, 4], length=8),
]
VALUES = {"step": 7, "tree": {1: (2**70, b"x", float("inf")), "k": [None, 0.5, {"z": True}]}}


def save_sample(path, compression=None, commit=True):
    """Four ranks, with every kind of step, of buffer and of value."""
    optimizer = Optimizer("Adam", {"all": ParameterGroup(["a", "b"], {"lr": 0.1})}, {"a": {"n": 1}})
    for rank in range(4):
        state = {
            name: Shard(np.zeros(layout.local_shape(shape, rank), "f4"), shape, layout)
            for name, (shape, layout) in LAYOUTS.items()
            if layout is not MESH
        }
        state["scalar"] = Shard(np.array(3, "i2"), aliases=["tied"], attributes={"bits": 4})
        state["regions"] = Shard(
            np.arange(40, dtype="f4").reshape(1, 40), (4, 40), region=np.s_[rank : rank + 1]
        )
        for buffer in BUFFERS:
            state[buffer.name] = FlatShard(np.ones(buffer.local_length(rank), "f4"), buffer)
        state["moment"] = FlatShard(state["bucket"].array, BUFFERS[0], slot="m")
        anyshard.save_part(
            path, state, rank=rank, world_size=4, save_id="s", optimizers=optimizer, values=VALUES,
            rank_values={"rng": bytes([rank])}, compression=compression, chunk_bytes=128, threads=1,
        )  # fmt: skip
    if commit:
        anyshard.commit(path, save_id="s")


def use(path, chance):
    """Whatever passes `verify` must also load, and reshard into something equal."""
    checkpoint = anyshard.open(path, threads=1)
    problem = None
    try:
        anyshard.verify(path, threads=1)
    except anyshard.Error as error:
        problem = error
    steps = [lambda name=name: checkpoint.read(name) for name in list(checkpoint.tensors)[:40]]
    for step in [*steps, lambda: checkpoint.rank_values(0, 1, policy="cycle")]:
        try:
            step()
        except anyshard.Error as error:
            assert problem, f"verify passed, and then: {error}"
    options = chance.choice([[], ["--all"], ["--json"], ["--ranks"], ["--map", "fused"]])
    output = (
        CliRunner().invoke(main, ["inspect", str(path), *options], catch_exceptions=False).output
    )
    assert all(line.isprintable() for line in output.split("\n")), output
    if problem is None or chance.random() < 0.2:
        copy = path.with_name("copy")
        with suppress(anyshard.Error):
            if chance.random() < 0.3:
                anyshard.export(path, copy, to="huggingface", everything=True, threads=1)
            else:
                anyshard.reshard(
                    path,
                    copy,
                    threads=1,
                    **chance.choice([{}, {"world_size": 3, "layout": "flat"}]),
                )
                assert anyshard.diff(path, copy, threads=1) == []
        shutil.rmtree(copy, ignore_errors=True)
    if problem:
        raise problem


class Documents:
    """The root, the manifest, parts and array metadata."""

    compression = None

    def __init__(self, folder):
        self.path = folder / "checkpoint"
        self.prepare()
        self.files = files_of(self.path)

    def prepare(self):
        save_sample(self.path, self.compression)

    def pick(self, chance, matches):
        return chance.choice([key for key in self.files if matches(key)])

    def changes(self, chance):
        depth = chance.choice([0, 1, 1, 1, 1, 1, 1, 2, 2, 3])
        key = self.pick(
            chance, lambda k: k.count("/") == depth and k.endswith(".json") and "decl" not in k
        )
        return sealed(self.files, key, mutations.json_text(self.files[key], chance, BODY))

    def run(self, chance):
        changes = self.changes(chance)
        write(self.path, changes)
        try:
            use(self.path, chance)
        finally:
            self.restore(changes)

    def restore(self, changes):
        write(self.path, {key: self.files[key] for key in changes})


class Index(Documents):
    def changes(self, chance):
        key = self.pick(chance, lambda key: "/index." in key and key.endswith("c.0"))
        return sealed(self.files, key, mutations.words(self.files[key], chance))


class Shards(Documents):
    """Shard indexes, and what the decompressor is given, under CRCs that match."""

    compression = "zstd"

    def changes(self, chance):
        key = self.pick(chance, lambda key: "float32" in key and key.endswith("c.0"))
        data, metadata = self.files[key], json.loads(self.files[key[:-3] + "zarr.json"])
        (outer,) = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        (inner,) = metadata["codecs"][0]["configuration"]["chunk_shape"]
        start = len(data) - 4 - 16 * (outer // inner)
        if chance.random() < 0.4:
            return {key: data[:start] + with_crc(mutations.words(data[start:-4], chance))}
        chunks = [
            data[at : at + size - 4] for at, size in struct.iter_unpack("<QQ", data[start:-4])
        ]
        number = chance.randrange(len(chunks))
        chunks[number] = mutations.raw(chunks[number], chance)
        return resized(self.files, key, shard_of(chunks))


class BloscShards(Shards):
    compression = "blosc"


def resized(files, key, data):
    """As `sealed`, for the first object of an array, whose size its part gives."""
    *group, name, _ = key.split("/")
    part_key = "/".join([*group, "zarr.json"])
    part = json.loads(files[part_key])
    arrays = part["attributes"]["anyshard"]["arrays"]
    next(array for array in arrays if array["name"] == name)["objects"][0] = len(data)
    return {key: data} | sealed(files, part_key, json.dumps(part).encode())


class Commit(Documents):
    """The parts and declarations that `commit` and `gc` read, which no root vouches for."""

    def prepare(self):
        save_sample(self.path, commit=False)

    def run(self, chance):
        key = self.pick(chance, lambda key: key.count("/") == 2)
        changes = {key: mutations.json_text(self.files[key], chance, BODY)}
        if "declaration" in key:
            old, new = (hashlib.sha256(each[key]).hexdigest() for each in (self.files, changes))
            changes = {key.replace(old, new): changes[key]}
            for part, data in self.files.items():
                if part.count("/") == 2 and "rank" in part and chance.random() < 0.9:
                    changes[part] = data.replace(old.encode(), new.encode())
        write(self.path, changes)
        try:
            anyshard.commit(self.path, save_id="s")
            anyshard.gc(self.path, min_age=0)
            use(self.path, chance)
        finally:
            shutil.rmtree(self.path)
            write(self.path, self.files)


TARGETS = {
    "documents": Documents,
    "index": Index,
    "zstd-shards": Shards,
    "blosc-shards": BloscShards,
    "commit": Commit,
}
