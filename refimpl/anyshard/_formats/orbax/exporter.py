"""Write a pytree that Orbax restores: a Zarr v3 array for each leaf, with CRC-32C and no OCDBT."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from anyshard import _dtypes
from anyshard._documents.catalog import TensorInfo
from anyshard._documents.routes import Route
from anyshard._errors import Error, list_some
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_folder, write_whole
from anyshard._formats.exporting.workspace import files_in
from anyshard._formats.importing.markers import read_object
from anyshard._formats.orbax.importer import ITEMS_VALUE, STEP_METADATA
from anyshard._formats.orbax.leaf_notes import key_implementation
from anyshard._formats.orbax.naming import LeafPath
from anyshard._formats.orbax.pytrees import ARRAY_NOTES, EMPTY, INDEX, KEY, METADATA, STRINGS
from anyshard._formats.orbax.saved_leaves import SavedLeaf, saved_leaves, with_gaps_filled
from anyshard._formats.zarr_arrays.exporter import write_chunk, write_chunks
from anyshard._formats.zarr_arrays.hierarchy import METADATA as ARRAY_METADATA
from anyshard._formats.zarr_arrays.hierarchy import TensorArray, groups_above, path_of
from anyshard._layout.boxes import box_shape
from anyshard._sources.problems import refused, report
from anyshard._storage.files import sync_directory

_COMMIT = "commit_success.txt"
_OWN_NAMES = {METADATA, STEP_METADATA, STRINGS, ARRAY_NOTES, _COMMIT, "_sharding"}
_EMPTY = {type(node): kind for kind, node in EMPTY.items()}
_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_UNKNOWN_TO_TENSORSTORE = ("float8_e4m3", "float8_e8m0fnu")


def export(job: ExportJob) -> None:
    leaves = _exported(saved_leaves(job.source.catalog))
    named = {".".join(path): leaf.held for path, leaf in leaves.items() if not leaf.is_empty}
    if len(named) < sum(not leaf.is_empty for leaf in leaves.values()):
        raise refused("two leaves have the same dotted path, which Orbax cannot tell apart")
    strings = {name: held for name, held in named.items() if isinstance(held, str)}
    arrays = {name: _array(name, named[name], job) for name in named if name not in strings}
    documents = {
        f"{name}/{ARRAY_METADATA}": a.metadata(checksums=True) for name, a in arrays.items()
    }
    documents |= _documents(leaves, strings, arrays)
    folders = sorted({folder for path in documents for folder in groups_above(path)}, reverse=True)

    with staged_folder(job, _earlier_files, documents) as folder:
        for path, document in documents.items():
            os.makedirs(os.path.dirname(file := os.path.join(folder, path)), exist_ok=True)
            write_whole(file, document)
        tensors = {name: a for name, a in arrays.items() if isinstance(named[name], TensorInfo)}
        write_chunks(folder, tensors, job)
        for name in arrays.keys() - tensors.keys():
            data = np.asarray(named[name]).tobytes()
            for index in arrays[name].indexes():  # One, unless it has no elements.
                write_chunk(os.path.join(folder, name), index, memoryview(data))
        for path in folders:
            sync_directory(os.path.join(folder, path))


def _exported(leaves: Mapping[LeafPath, SavedLeaf]) -> dict[LeafPath, SavedLeaf]:
    if () in leaves:  # Orbax takes no bare array.
        return {("leaf",): leaves[()]._replace(route=[("dict", "leaf")])}
    left_out = {
        path
        for path, (_, held, _) in leaves.items()
        if path[0] == ITEMS_VALUE
        or isinstance(held, bytes)
        or (isinstance(held, int) and not -(2**63) <= held < 2**64)
    }
    if left_out:
        names = list_some(sorted(repr(".".join(path)) for path in left_out))
        report(f"an Orbax pytree has no place for the values {names}; not exported")
    return with_gaps_filled({path: leaf for path, leaf in leaves.items() if path not in left_out})


def _array(name: str, held: Any, job: ExportJob) -> TensorArray:
    if path_of(name) != name or name.split("/")[0] in (*_OWN_NAMES, "manifest.ocdbt"):
        raise refused("Orbax would use its path as a folder's name, which it cannot be", name)
    if not isinstance(held, TensorInfo):
        value = np.asarray(held)
        info = TensorInfo(name, value.shape, value.dtype, None, "other")
        return TensorArray(info, name, value.dtype, tuple(max(n, 1) for n in value.shape))
    if _dtypes.name_of(held.dtype) in _UNKNOWN_TO_TENSORSTORE:
        raise refused(f"Orbax cannot read {held.dtype} from Zarr v3", held.name)
    chunk_shape = box_shape(held.shape, job.batch_bytes // held.dtype.itemsize)
    return TensorArray(held, held.name, held.dtype, chunk_shape)


def _documents(
    leaves: Mapping[LeafPath, SavedLeaf],
    strings: Mapping[str, str],
    arrays: Mapping[str, TensorArray],
) -> dict[str, bytes]:
    now = time.time_ns()
    documents = {
        METADATA: {
            "tree_metadata": {str(path): _entry(leaf) for path, leaf in leaves.items()},
            "use_ocdbt": False,
            "use_zarr3": True,
            "store_array_data_equal_to_fill_value": True,
        },
        STEP_METADATA: {
            "item_handlers": _HANDLER,
            "init_timestamp_nsecs": now,
            "commit_timestamp_nsecs": now,
        },
        STRINGS: strings,
        f"{ARRAY_NOTES}/process_0": {ARRAY_NOTES: [_array_note(*each) for each in arrays.items()]},
    }
    return {_COMMIT: b"", **{name: json.dumps(body).encode() for name, body in documents.items()}}


def _entry(leaf: SavedLeaf) -> dict[str, Any]:
    """As NumPy's, arrays need no sharding, so they restore with no target on any machine."""
    if leaf.is_empty:
        kind = _EMPTY[type(leaf.held)]
    elif isinstance(leaf.held, TensorInfo | np.ndarray):
        kind = "np.ndarray"
    else:
        kind = "string" if isinstance(leaf.held, str) else "scalar"
    value = {"value_type": kind, "skip_deserialize": leaf.is_empty}
    return {"key_metadata": _keys(leaf.route), "value_metadata": value}


def _keys(route: Route) -> list[dict[str, Any]]:
    return [{"key": str(key), "key_type": KEY if kind == "dict" else INDEX} for kind, key in route]


def _array_note(name: str, array: TensorArray) -> dict[str, Any]:
    implementation = key_implementation(array.info)
    note = {
        "param_name": name,
        "write_shape": array.chunk_shape,
        "chunk_shape": array.chunk_shape,
        "ext_metadata": {"random_key_impl": implementation} if implementation else None,
    }
    return {"array_metadata": note}


def _earlier_files(folder: str) -> Iterator[str]:
    """Orbax's own files, those of its database, and the arrays that its metadata lists."""
    with suppress(Error, LookupError, TypeError, AttributeError):
        entries = read_object(os.path.join(folder, METADATA))["tree_metadata"].values()
        arrays = {".".join(key["key"] for key in entry["key_metadata"]) for entry in entries}
        database = {"manifest.ocdbt", "d"} if "manifest.ocdbt" in os.listdir(folder) else set()
        for path in files_in(folder):
            top = path.split("/")[0]
            is_own = top in _OWN_NAMES | database or top.startswith("ocdbt.process_")
            if is_own or not arrays.isdisjoint(groups_above(path)):
                yield path
