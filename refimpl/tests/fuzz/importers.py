"""Fuzz targets for other tools' formats: one file of a real checkpoint is changed and imported."""

import gzip
import io
import pickle
import pickletools
import shutil
import struct
import zipfile
from functools import partial
from pathlib import Path

import msgpack
import numpy as np

import anyshard
from anyshard._formats.pytorch.allow_list import BUILDERS
from anyshard._formats.pytorch.saved import read_saved
from anyshard._formats.pytorch.unpickle import unpickle
from fuzz import mutations
from fuzz.sealing import files_of, write
from support import rust
from support.helpers import arange, save_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"
_NUMBERS = {"BININT", "BININT1", "BININT2", "LONG1"}
_TEXTS = {"BINUNICODE", "SHORT_BINUNICODE"}


def _pushing(value):
    """The opcodes that put a plain value on the stack, without touching the memo."""
    return pickletools.optimize(pickle.dumps(value, 3))[2:-1]


def mutate_pickle(data, chance):
    """Change whole opcodes, so that most results still parse."""
    if chance.random() < 0.1:
        return mutations.raw(data, chance)
    parsed = list(pickletools.genops(data))
    ends = [start for _, _, start in parsed[1:]] + [len(data)]
    steps = [
        (op.name, value, data[start:end])
        for (op, value, start), end in zip(parsed, ends, strict=True)
        if op.name != "FRAME"
    ]
    codes = [code for _, _, code in steps]
    for _ in range(chance.choice([1, 1, 2, 3])):
        kinds = chance.choice([_NUMBERS, _NUMBERS, _TEXTS, {chance.choice(steps)[0]}])
        alike = [n for n, step in enumerate(steps) if step[0] in kinds] or [0]
        at, roll = chance.choice(alike), chance.random()
        if roll < 0.6 and steps[at][0] in _NUMBERS:
            codes[at] = _pushing(mutations.number(steps[at][1], chance))
        elif roll < 0.75:
            codes[at] = steps[chance.choice(alike)][2]
        elif roll < 0.92:
            codes[at] = _pushing(chance.choice([*mutations.TEXTS, *mutations.OTHERS, (), (1,)]))
        else:
            codes[at] = chance.choice([b"", codes[at] * 2, chance.choice(steps)[2]])
    return b"".join(codes)


def mutate_zip(data, chance):
    """A torch.save archive, with its CRCs mended unless the container itself is the target."""
    if chance.random() < 0.15:
        return data[:-400] + mutations.raw(data[-400:], chance)
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            member = old.read(name)
            new.writestr(name, mutate_pickle(member, chance) if name.endswith(".pkl") else member)
    return result.getvalue()


def mutate_safetensors(data, chance):
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = mutations.json_text(data[8:end], chance)
    return struct.pack("<Q", len(header)) + header + data[end:]


def mutate_msgpack(data, chance):
    tree = msgpack.unpackb(data, strict_map_key=False)
    mutations.tree(tree, chance)
    try:
        return msgpack.packb(tree)
    except (OverflowError, UnicodeEncodeError):
        return mutations.raw(data, chance)


def mutate(name, data, chance):
    if chance.random() < 0.05:
        return mutations.raw(data, chance)
    if name.endswith(".gz"):
        return gzip.compress(mutate(name[:-3], gzip.decompress(data), chance), 1)
    if name.endswith(".safetensors"):
        return mutate_safetensors(data, chance)
    if name.endswith(".mpk"):
        return mutate_msgpack(data, chance)
    if name.endswith(".metadata"):
        return mutate_pickle(data, chance)
    return (mutate_zip if name.endswith(".pt") else mutations.json_text)(data, chance)


class Importer:
    """Whatever is imported must verify."""

    def __init__(self, make_samples, folder):
        self._destination = folder / "imported"
        self._samples = [(path, files_of(path)) for path in make_samples(folder)]

    def run(self, chance):
        path, files = chance.choice(self._samples)
        parsed = (".pt", ".mpk", ".gz", ".safetensors", ".metadata")
        described = [
            name for name, data in files.items() if name.endswith(parsed) or data[:1] == b"{"
        ]
        name = chance.choice(list(files) if chance.random() < 0.1 else described)
        write(path, {name: mutate(name, files[name], chance)})
        source = path / name if list(files) == ["state.pt"] else path
        try:
            anyshard.import_checkpoint(source, self._destination, threads=1)
            try:
                anyshard.verify(self._destination, threads=1)
            except anyshard.Error as error:
                raise AssertionError(f"the import does not verify: {error}") from None
        finally:
            shutil.rmtree(self._destination, ignore_errors=True)
            write(path, {name: files[name]})


def fixtures(*names):
    return lambda folder: [
        shutil.copytree(FIXTURES / name / "checkpoint", folder / name) for name in names
    ]


def torch_files(folder):
    files = sorted(FIXTURES.glob("deepspeed-zero1-fp32/**/*.pt"))
    for number, file in enumerate(files):
        write(folder / str(number), {"state.pt": file.read_bytes()})
    return [folder / str(number) for number in range(len(files))]


def safetensors_files(folder):
    save_rows(folder / "native", {"a": arange(6, 4), "b": arange(9, dtype="bfloat16")}, 2)
    anyshard.export(folder / "native", folder / "one", to="huggingface")
    anyshard.export(folder / "native", folder / "two", to="huggingface", max_file_size=100)
    return [folder / "one", folder / "two"]


def rust_files(framework, *cases):
    return lambda folder: [rust.copied(framework, case, folder / case) for case in cases]


class Pickles:
    """The unpickler and its allow-list alone, which makes for many more cases."""

    def __init__(self, folder):
        self._file = folder / "state.pt"
        self._archives = [file.read_bytes() for file in sorted(FIXTURES.glob("*fp32/**/*.pt"))]
        arrays = [arange(2, 3), np.float32(1), np.dtype("i2"), {1, 2}, b"x", 1j, range(3)]
        self._pickles = [pickle.dumps({"k": arrays, (1, 2): [arrays]}, n) for n in range(2, 6)]

    def run(self, chance):
        if chance.random() < 0.5:
            unpickle(mutate_pickle(chance.choice(self._pickles), chance), BUILDERS)
        else:
            self._file.write_bytes(mutate_zip(chance.choice(self._archives), chance))
            read_saved(str(self._file))


_SAMPLES = {
    "safetensors": safetensors_files,
    "torch": torch_files,
    "dcp": fixtures("dcp-3x2", "megatron-torch-dist"),
    "megatron": fixtures("megatron-distopt-dp-reshardable", "megatron-0.13-distopt-model-space"),
    "deepspeed": fixtures(
        "deepspeed-zero1-fp32",
        "deepspeed-zero3-fp32",
        "deepspeed-zero2-elastic",
        "deepspeed-universal-zero3-fp16",
        "deepspeed-autotp-zero2-bf16",
        "deepspeed-moe-nozero-fp32",
        "deepspeed-pipeline-zero1-bf16",
    ),
    "orbax": fixtures("orbax-folders", "orbax-folders-zarr3", "orbax-nnx"),
    "boostr": rust_files("boostr", "0.1.0-zero3", "0.10.0-plain", "0.10.0-tp-f16", "0.10.0-zero1"),
    "ruda": rust_files(
        *("ruda", "job-group-training-record", "job-parts", "recorder-gz", "fsdp-muon-master"),
        *("tp-muon", "packed-delta", "ddp-window", "zero1", "single-groups", "fsdp-experts"),
    ),
}
TARGETS = {"pickle": Pickles} | {name: partial(Importer, make) for name, make in _SAMPLES.items()}
