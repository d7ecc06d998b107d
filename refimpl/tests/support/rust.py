"""Files that ruda and boostr wrote (fixtures/README.md), read with none of anyshard."""

import atexit
import gzip
import json
import shutil
import tarfile
import tempfile
import warnings
from functools import cache
from pathlib import Path

import msgpack
import numpy as np

import anyshard
from support.foreign import FIXTURES, read_safetensors


@cache
def unpacked(archive):
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    with tarfile.open(FIXTURES / "rust" / f"{archive.split('/')[0]}.tar.xz") as files:
        files.extractall(folder, filter="data")
    return Path(folder, archive)


def cases(archive):
    return sorted(folder.name for folder in unpacked(archive).iterdir())


def saved(archive, case, ranks=None):
    """The framework's own files: as the job saved them, or for another number of ranks."""
    return unpacked(archive) / case / (f"resharded-{ranks}" if ranks else "checkpoint")


def copied(archive, case, destination):
    return Path(shutil.copytree(saved(archive, case), destination))


def facts(archive, case):
    return json.loads((unpacked(archive) / case / "expected.json").read_text())


def expected(archive, case):
    return read_safetensors(unpacked(archive) / case / "expected.safetensors")


def resizes(archive):
    folders = sorted(unpacked(archive).glob("*/resharded-*"))
    return [(each.parent.name, int(each.name.split("-")[1])) for each in folders]


def said(call, *arguments, **options):
    """Its warnings, as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return "\n".join(str(each.message) for each in caught)


def resized(source, folder, to, **options):
    """Import, reshard and export."""
    anyshard.import_checkpoint(source, folder / "imported", fsync=False)
    anyshard.reshard(folder / "imported", folder / "moved", fsync=False, **options)
    anyshard.export(folder / "moved", folder / "new", to=to)
    return folder / "new"


def read_record(file):
    data = file.read_bytes()
    return msgpack.unpackb(
        gzip.decompress(data) if file.suffix == ".gz" else data, strict_map_key=False
    )


def edit_record(file, change):
    """`change` edits the item in place."""
    change(item := read_record(file)["item"])
    write_item(file, item)


def write_item(file, item):
    file.write_bytes(msgpack.packb(read_record(file) | {"item": item}))


def records_in(folder, zeroed=False):
    """If `zeroed`, with 0.0 for -0.0, which ruda leaves in some padding."""
    files = folder.rglob("*.mpk*")
    found = {str(f.relative_to(folder)): _settled(read_record(f), zeroed) for f in files}
    assert found
    return found


def _settled(tree, zeroed):
    """Without the order of an optimizer's dtype list, which ruda draws anew in each run."""
    match tree:
        case [1, list() as placement, dict() as states, [[int(), list()], *_] as dtypes]:
            return [1, placement, _settled(states, zeroed), sorted(dtypes)]
        case list():
            return [_settled(child, zeroed) for child in tree]
        case dict():
            return {key: _settled(child, zeroed) for key, child in tree.items()}
        case bytes() if zeroed:
            return (np.frombuffer(tree, "f4") + 0).tobytes()
    return tree


def boostr_files(folder):
    """Each rank's tensors and training state."""
    tensors = {
        str(file.relative_to(folder)): {
            key: (array.dtype.name, array.shape, array.tobytes())
            for key, array in read_safetensors(file).items()
        }
        for file in folder.rglob("*.safetensors")
    }
    states = folder.rglob("training_state.json")
    return tensors | {str(f.relative_to(folder)): json.loads(f.read_text()) for f in states}
