"""ruda's plainest records, for sizes, ids and groups that no file of fixtures/rust has.

They are built from whole NumPy arrays with the msgpack library and none of anyshard. Each function
gives the item that ruda would hold on one rank of a world. Its own reshard copies real ranges into
zeroed vectors, so the item for a new world is also what that reshard gives.
"""

import gzip
from dataclasses import dataclass, field

import msgpack
import numpy as np

CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int16": "I16",
    "int32": "I32",
}


@dataclass
class Param:
    id: int
    value: np.ndarray
    trainable: bool = True
    state: object = None  # from a function that cuts a whole array to an optimizer's State
    buffers: list = field(default_factory=list)  # the dtype list
    gradient: np.ndarray | None = None
    ranks: list | None = None  # its own group, if that is not the whole job

    def seat(self, rank, world):
        return (self.ranks.index(rank), len(self.ranks)) if self.ranks else (rank, world)

    def cut(self, array, rank, world):
        rank, world = self.seat(rank, world)
        slots = -(-array.size // world)
        local = np.zeros(slots, array.dtype)
        real = array.ravel()[rank * slots : (rank + 1) * slots]
        local[: real.size] = real
        return local

    def head(self, rank, world):
        return [list(self.value.shape), *self.seat(rank, world)]

    @property
    def code(self):
        return CODES[self.value.dtype.name]


def idstr(number):
    bits = int.from_bytes(number.to_bytes(8, "little"), "big") << 1
    return "".join("0123456789abcdefghijklmnopqrstuv"[bits >> n & 31] for n in range(60, -1, -5))


def exact(array):
    return {"bytes": array.tobytes(), "shape": list(array.shape), "dtype": CODES[array.dtype.name]}


def converted(array):
    return exact(array if array.dtype == np.float64 else array.astype(np.float32))


def on(rank, params):
    return sorted((p for p in params if not p.ranks or rank in p.ranks), key=lambda p: p.id)


def placement(params, rank, world):
    return [[p.id, *p.head(rank, world), p.code, p.trainable] for p in on(rank, params)]


def module(params, rank, world, record=converted):
    def param(p):
        return {"id": idstr(p.id), "param": record(p.cut(p.value, rank, world))}

    return [1, [[1, *p.head(rank, world), p.code, p.trainable, param(p)] for p in on(rank, params)]]


def state_of(p, rank, world):
    return p.state(lambda array: converted(p.cut(array, rank, world)))


def elementwise(params, rank, world):
    updated = [p for p in on(rank, params) if p.state]
    states = {idstr(p.id): state_of(p, rank, world) for p in reversed(updated)}
    return [1, placement(params, rank, world), states, [[p.id, [*p.buffers]] for p in updated]]


def gradients(params, rank, world):
    pending = [p for p in on(rank, params) if p.gradient is not None]
    entries = [[p.id, "F32", converted(p.cut(p.gradient, rank, world))] for p in pending]
    window = {"dtype": "F32", "loss_scale": 1024.0, "global_count": 2**63 + 5, "microbatches": 3}
    return [1, {"gradients": entries}, window, placement(params, rank, world)]


def write(file, item, precision="Full"):
    recorder = "NamedMpkGzFileRecorder" if file.suffix == ".gz" else "NamedMpkFileRecorder"
    bits, settings = (
        {"Full": 32, "Double": 64}[precision],
        precision + "PrecisionSettings",
    )
    metadata = {
        "float": f"f{bits}",
        "int": f"i{bits}",
        "format": f"ruda_model::record::file::{recorder}<ruda_model::record::settings::{settings}>",
        "version": "0.21.27",
        "settings": settings,
    }
    data = msgpack.packb({"metadata": metadata, "item": item, "_b": []})
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(gzip.compress(data) if file.suffix == ".gz" else data)
    return file


def write_job(folder, world, suffix=".mpk", precision="Full", **builders):
    """One file per rank for each keyword: a function of (rank, world) that gives its item."""
    for stem, build in builders.items():
        for rank in range(world):
            write(folder / f"rank-{rank}" / (stem + suffix), build(rank, world), precision)
    return folder
