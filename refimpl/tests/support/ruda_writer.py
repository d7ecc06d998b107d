"""ruda's records, built from whole NumPy arrays with the msgpack library and none of anyshard.

Each function gives the item that ruda would hold on one rank of a world. Its own reshard copies
real ranges into zeroed vectors, so the item for a new world is also what that reshard gives.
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
    "uint8": "U8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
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


def storage(params, rank, world):
    floats, packed = [], []
    for p in on(rank, params):
        head, local = [1, *p.head(rank, world), p.id], exact(p.cut(p.value, rank, world))
        if p.value.dtype.kind in "iu":
            packed.append([*head, local])
        else:
            floats.append([*head, p.trainable, local])
    return [1, floats, packed]


def delta(params, chosen, rank, world, inner=module):
    return [1, "base-7", placement(params, rank, world), inner(chosen, rank, world)]


def state_of(p, rank, world):
    return p.state(lambda array: converted(p.cut(array, rank, world)))


def elementwise(params, rank, world):
    updated = [p for p in on(rank, params) if p.state]
    states = {idstr(p.id): state_of(p, rank, world) for p in reversed(updated)}
    return [1, placement(params, rank, world), states, [[p.id, [*p.buffers]] for p in updated]]


def grouped(params, rank, world):
    routes = [[p.id, 2 * (p.id % 2)] for p in on(rank, params)]
    return [1, elementwise(params, rank, world), routes, 3]


def flat_muon(params, rank, world):
    """Matrices go to Muon. A state is [master, inner] under a master."""
    manifest, seats, states = [], [], {}
    for p in on(rank, params):
        use_muon = p.value.ndim == 2
        manifest.append([p.id, p.cut(p.value, rank, world).size, p.trainable, p.code])
        seats.append([p.id, *p.head(rank, world), use_muon])
        if not p.state:
            continue
        state = state_of(p, rank, world)
        master, inner = state if isinstance(state, list) else (None, state)
        if use_muon and inner:
            matrix = {"shape": list(p.value.shape)}
            inner = [1, *p.seat(rank, world), matrix, "F32" if master else p.code, inner]
        entry = [master, inner] if master else inner
        pair = [entry, None] if use_muon else [None, entry]
        states[idstr(p.id)] = ["F32", None, None, *pair] if master else [p.code, *pair, None, None]
    return [1, "flat-fsdp-muon-adamw-v1:Config { lr: 0.02 }", manifest, seats, states]


def piece(array, cut, rank):
    """Of a cut (axis, lengths), or of none."""
    return np.split(array, np.cumsum(cut[1]), cut[0])[rank] if cut else array


def split_muon(params, cuts, rank, world):
    """The parameters with a cut go to Muon, and are placed in the order of `cuts`."""
    manifest, muon, adamw = [], {}, {}
    for p in params:
        cut = cuts.get(p.id)
        manifest.append([p.id, list(piece(p.value, cut, rank).shape), bool(cut), p.code])
        state = p.state and p.state(lambda array, cut=cut: converted(piece(array, cut, rank)))
        if state and cut:
            muon[idstr(p.id)] = [1, rank, *cut, list(p.value.shape), state]
        elif state:
            adamw[idstr(p.id)] = {"V1": {f"Rank{p.value.ndim}": state}}
    seats = [[n, rank, world, {"axis": cut[0], "lengths": cut[1]}] for n, cut in cuts.items()]
    return [1, "muon-sharded-adamw-v1:Config { lr: 0.02 }", manifest, seats, muon, adamw]


def whole_muon(params):
    manifest = [[p.id, list(p.value.shape), p.value.ndim == 2, p.code] for p in params]
    muon, adamw = (
        {
            idstr(p.id): {"V1": {f"Rank{p.value.ndim}": p.state(converted)}}
            for p in params
            if p.state and (p.value.ndim == 2) == is_matrix
        }
        for is_matrix in (True, False)
    )
    return [1, "muon-adamw-v1:Config { lr: 0.02 }", manifest, muon, adamw]


def plain_module(params, cuts, rank):
    def param(p):
        return {"id": idstr(p.id), "param": converted(piece(p.value, cuts.get(p.id), rank))}

    return {"layers": [{"w": param(p), "act": None} for p in params], "head": param(params[0])}


def gradients(params, rank, world):
    pending = [p for p in on(rank, params) if p.gradient is not None]
    entries = [[p.id, "F32", converted(p.cut(p.gradient, rank, world))] for p in pending]
    window = {"dtype": "F32", "loss_scale": 1024.0, "global_count": 2**63 + 5, "microbatches": 3}
    return [1, {"gradients": entries}, window, placement(params, rank, world)]


def weighted(params, rank, world):
    return [gradients(params, rank, world), exact(np.array([0.1], np.float32))]


def write(file, item, precision="Full"):
    recorder = "NamedMpkGzFileRecorder" if file.suffix == ".gz" else "NamedMpkFileRecorder"
    bits, settings = (
        {"Half": 16, "Full": 32, "Double": 64}[precision],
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


def read(file):
    data = file.read_bytes()
    return msgpack.unpackb(gzip.decompress(data) if file.suffix == ".gz" else data)


def write_job(folder, world, suffix=".mpk", precision="Full", **builders):
    """One file per rank for each keyword: a function of (rank, world) that gives its item."""
    for stem, build in builders.items():
        for rank in range(world):
            write(folder / f"rank-{rank}" / (stem + suffix), build(rank, world), precision)
    return folder


def read_job(folder):
    return {str(file.relative_to(folder)): read(file) for file in folder.glob("*/*.mpk*")}
