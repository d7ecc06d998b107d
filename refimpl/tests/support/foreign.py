"""Shared by the tests of other tools' formats."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import safetensors

import anyshard
from support.helpers import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = sorted(file.parent.name for file in FIXTURES.glob("*/expected.safetensors"))

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_DTYPES |= {"I64": "int64", "I32": "int32", "I8": "int8", "U32": "uint32", "U8": "uint8"}


def imported(source, path, **options):
    anyshard.import_checkpoint(source, path, fsync=False, **options)
    return anyshard.open(path)


def copy_of(name, tmp_path):
    return Path(shutil.copytree(FIXTURES / name / "checkpoint", tmp_path / name))


def facts_of(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def read_safetensors(file):
    """Through the library, whose own NumPy reader has no bfloat16."""
    return {
        key: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for key, entry in safetensors.deserialize(Path(file).read_bytes())
    }


def assert_holds_expected(checkpoint, name):
    """Returns the names of the tensors that were compared."""
    seen = set()
    for key, expected in read_safetensors(FIXTURES / name / "expected.safetensors").items():
        kind, parameter, *slot = key.split(":")
        info = checkpoint.tensors[anyshard.slot_name(parameter, *slot) if slot else parameter]
        assert_same(checkpoint.read(info.name), expected)
        if slot:
            assert (info.role, info.parameter, info.slot) == ("optimizer", parameter, *slot)
        else:
            assert info.role in (("parameter",) if kind == "param" else ("parameter", "buffer"))
        seen.add(info.name)
    return seen


def as_numpy(tensor):
    import torch

    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return np.frombuffer(data, str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


def rewrite_pickle(file, change):
    """Replace the pickle in a torch.save file, with a CRC to match."""
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, change(data) if name.endswith("/data.pkl") else data)


def flip_bit(file, data):
    """Change the first place where the file holds `data`."""
    content = bytearray(file.read_bytes())
    content[content.index(data)] ^= 1
    file.write_bytes(content)
