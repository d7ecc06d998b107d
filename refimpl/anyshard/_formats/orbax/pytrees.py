"""Read the leaves of one saved pytree, and the layouts that `_sharding` records."""

from __future__ import annotations

import base64
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from anyshard._documents.envelope import Object, expect_type, list_of, member, parse_json
from anyshard._documents.routes import Route
from anyshard._documents.values import check_text
from anyshard._errors import Error, blame
from anyshard._formats.importing.inventory import Inventory, dotted
from anyshard._formats.importing.markers import names_in, read_object
from anyshard._formats.importing.omissions import leave_out
from anyshard._formats.orbax.aggregate import AGGREGATE, is_aggregate, read_aggregate
from anyshard._formats.orbax.arrays import ArrayOpener
from anyshard._formats.orbax.naming import MOST_KEYS, LeafPath
from anyshard._formats.orbax.train_state import TreeForm
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.steps import Split
from anyshard._sources.problems import as_source, malformed

METADATA, STRINGS, ARRAY_NOTES = "_METADATA", "_strings.json", "array_metadatas"
EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": ()}
INDEX, KEY = 1, 2  # as a key_type

_ARRAYS = ("jax.Array", "np.ndarray", "scalar")


class NamedSharding(NamedTuple):
    sizes: tuple[tuple[str, int], ...]  # of the mesh's axes
    axes: tuple[tuple[str, ...], ...]  # those that cut each dimension


class Leaves(NamedTuple):
    content: dict[LeafPath, Any]  # tensors, numbers and strings
    shardings: dict[int, NamedSharding]  # by the id of a tensor
    form: TreeForm


class _ListedLeaf(NamedTuple):
    keys: LeafPath
    kind: str
    is_skipped: bool  # It is in the aggregate file, or nowhere.
    route: Route = ()


def is_pytree(folder: str) -> bool:
    """Before there was a `_METADATA`, the aggregate file alone listed the leaves."""
    has_metadata = os.path.isfile(os.path.join(folder, METADATA))
    return has_metadata or is_aggregate(os.path.join(folder, AGGREGATE))


def read_leaves(folder: str) -> Leaves:
    path, aggregate = os.path.join(folder, METADATA), os.path.join(folder, AGGREGATE)
    held = read_aggregate(aggregate) if is_aggregate(aggregate) else {}
    metadata: Object = {}
    if os.path.lexists(path):
        with as_source(path):
            metadata = read_object(path)
            tree = member(metadata, "tree_metadata", dict)
            entries = [_entry(expect_type(entry, dict, "a leaf")) for entry in tree.values()]
    else:
        path, entries = aggregate, []
    listed = {entry.keys for entry in entries}
    entries += [_ListedLeaf(keys, _ARRAYS[0], False) for keys in held if keys not in listed]
    held = {keys: each for keys, each in held.items() if not _is_placeholder(each)}
    has_database = os.path.exists(os.path.join(folder, "manifest.ocdbt"))
    opener = cache(  # TensorStore is not needed where all is aggregated.
        lambda: ArrayOpener(
            folder,
            ocdbt=bool(metadata.get("use_ocdbt", has_database)),
            zarr3=bool(metadata.get("use_zarr3")),
            every_chunk=bool(metadata.get("store_array_data_equal_to_fill_value")),
        )
    )
    recorded = _read_if_present(os.path.join(folder, "_sharding"))
    strings = _read_if_present(os.path.join(folder, STRINGS))
    leaves, unread = Leaves({}, {}, TreeForm()), defaultdict[str, list[str]](list)
    implementations = _key_implementations(folder)
    for keys, kind, is_skipped, route in entries:
        name, leaves.form.routes[keys] = dotted(keys), route
        with as_source(path), blame(tensor=name):
            if keys in leaves.content:
                raise malformed("it is listed twice")
            if keys in held:
                leaves.content[keys] = held[keys]
            elif kind == "string" or (name in strings and keys not in listed):
                leaves.content[keys] = member(strings, name, str)
            elif kind in _ARRAYS and not is_skipped:
                tensor = opener().open(name)
                if kind == "scalar" and not tensor.shape and tensor.dtype.kind != "c":
                    leaves.content[keys] = tensor.read().item()
                    continue
                leaves.content[keys] = tensor
                if name in implementations:
                    leaves.form.keys[keys] = implementations[name]
                text = recorded.get(base64.urlsafe_b64encode(name.encode()).decode())
                if sharding := _sharding(text or recorded.get(name), len(tensor.shape)):
                    leaves.shardings[id(tensor)] = sharding
            elif kind in _ARRAYS:
                unread[f"the aggregate file {AGGREGATE!r} is missing, or lacks it"].append(name)
            elif kind in (*EMPTY, "NamedTuple"):
                leaves.form.empty[keys] = EMPTY.get(kind)
            else:
                unread[f"only the handler of the type {kind!r:.80} can read it"].append(name)
    known = {dotted(entry.keys) for entry in entries}
    unread["it is an array that the pytree does not list"] += _arrays_beside(folder, known)
    for cause, names in unread.items():
        leave_out(names, cause, file=folder)
    return leaves


def _is_placeholder(leaf: Any) -> bool:
    return isinstance(leaf, str) and leaf.startswith(("PLACEHOLDER://", "AGGREGATED://"))


def _arrays_beside(folder: str, known: set[str]) -> list[str]:
    return [
        name
        for name in names_in(folder)
        if name not in known
        and any(os.path.isfile(os.path.join(folder, name, n)) for n in (".zarray", "zarr.json"))
    ]


def lay_out(inventory: Inventory, shardings: Mapping[int, NamedSharding]) -> int:
    """Lay the tensors out on the most used mesh, less its idle axes, and return its size."""
    meshes = Counter(sharding.sizes for sharding in shardings.values() if any(sharding.axes))
    sizes = max(meshes, key=meshes.__getitem__, default=())
    own = {key: each.axes for key, each in shardings.items() if each.sizes == sizes}
    used = {axis for dims in own.values() for axes in dims for axis in axes}
    try:
        mesh = Mesh({axis: size for axis, size in sizes if axis in used})
        layouts = {
            key: Layout(mesh, [Split(axes, dim) for dim, axes in enumerate(dims) if axes])
            for key, dims in own.items()
        }
    except Error:  # Nothing is cut, or the mesh is not one that a checkpoint can name.
        return 1
    for name, stored in inventory.stored.items():
        inventory.change(name, layout=layouts.get(id(stored)))
    return mesh.size


def _entry(entry: Object) -> _ListedLeaf:
    keys = list_of(entry, "key_metadata", dict, required=True)
    if not 0 < len(keys) <= MOST_KEYS:
        raise malformed(f"a leaf has {len(keys)} keys")
    value = member(entry, "value_metadata", dict)
    path = tuple(check_text(member(key, "key", str), "a key") for key in keys)
    route = [
        ("list", int(text)) if key.get("key_type") == INDEX and _is_index(text) else ("dict", text)
        for key, text in zip(keys, path, strict=True)
    ]
    kind = member(value, "value_type", str)
    return _ListedLeaf(path, kind, bool(value.get("skip_deserialize")), route)


def _is_index(text: str) -> bool:
    return bool(re.fullmatch("0|[1-9][0-9]{0,8}", text))


def _key_implementations(folder: str) -> dict[str, str]:
    """By the names of the arrays that hold typed PRNG keys."""
    found, notes = {}, _read_if_present(os.path.join(folder, ARRAY_NOTES, "process_0"))
    for note in listed if isinstance(listed := notes.get(ARRAY_NOTES), list) else ():
        match note:
            case {"array_metadata": {"param_name": str(name), "ext_metadata": {**extra}}}:
                if isinstance(implementation := extra.get("random_key_impl"), str):
                    found[name] = implementation
    return found


def _read_if_present(path: str) -> Object:
    return read_object(path) if os.path.exists(path) else {}


def _sharding(text: Any, dimensions: int) -> NamedSharding | None:
    """Only a NamedSharding has axes."""
    if text is None:
        return None
    document = parse_json(expect_type(text, str, "its sharding").encode(errors="replace"))
    body = expect_type(document, dict, "its sharding")
    if body.get("sharding_type") != "NamedSharding":
        return None
    names, extents = list_of(body, "axis_names", str), list_of(body, "shape", int)
    sizes = {name: size for name, size in zip(names, extents, strict=False) if size > 1}
    axes = [
        tuple(
            axis
            for axis in (cut if isinstance(cut, list) else [cut])
            if isinstance(axis, str) and axis in sizes
        )
        for cut in member(body, "partition_spec", list)[:dimensions]
    ]
    return NamedSharding(tuple(sizes.items()), tuple(axes))
