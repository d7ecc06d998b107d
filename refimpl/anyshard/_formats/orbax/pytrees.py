"""Read the leaves of one saved pytree, and the layouts that `_sharding` records."""

from __future__ import annotations

import base64
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from anyshard._documents.envelope import Object, expect_type, list_of, member, parse_json
from anyshard._documents.values import check_text
from anyshard._errors import Error, blame
from anyshard._formats.importing.inventory import Inventory, dotted
from anyshard._formats.importing.markers import read_object
from anyshard._formats.orbax.arrays import ArrayOpener
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.steps import Split
from anyshard._sources.problems import as_source, malformed, report

METADATA = "_METADATA"

LeafPath = tuple[str, ...]

_ARRAYS = ("jax.Array", "np.ndarray", "scalar")
_EMPTY = ("None", "Dict", "List", "Tuple", "NamedTuple")
_MOST_KEYS = 24


class NamedSharding(NamedTuple):
    sizes: tuple[tuple[str, int], ...]  # of the mesh's axes
    axes: tuple[tuple[str, ...], ...]  # those that cut each dimension


class Leaves(NamedTuple):
    content: dict[LeafPath, Any]  # tensors, numbers and strings
    shardings: dict[int, NamedSharding]  # by the id of a tensor


def read_leaves(folder: str) -> Leaves:
    path = os.path.join(folder, METADATA)
    with as_source(path):
        metadata = read_object(path)
        tree = member(metadata, "tree_metadata", dict)
        entries = [_entry(expect_type(entry, dict, "a leaf")) for entry in tree.values()]
    has_database = os.path.exists(os.path.join(folder, "manifest.ocdbt"))
    opener = ArrayOpener(
        folder,
        ocdbt=bool(metadata.get("use_ocdbt", has_database)),
        zarr3=bool(metadata.get("use_zarr3")),
        every_chunk=bool(metadata.get("store_array_data_equal_to_fill_value")),
    )
    recorded = _read_if_present(os.path.join(folder, "_sharding"))
    strings = _read_if_present(os.path.join(folder, "_strings.json"))
    leaves = Leaves({}, {})
    for keys, kind, skipped in entries:
        name = dotted(keys)
        with as_source(path), blame(tensor=name):
            if keys in leaves.content:
                raise malformed("it is listed twice")
            if kind == "string":
                leaves.content[keys] = member(strings, name, str)
            elif kind in _ARRAYS and not skipped:
                tensor = opener.open(name)
                if kind == "scalar" and not tensor.shape and tensor.dtype.kind != "c":
                    leaves.content[keys] = tensor.read().item()
                    continue
                leaves.content[keys] = tensor
                text = recorded.get(base64.urlsafe_b64encode(name.encode()).decode())
                if sharding := _sharding(text or recorded.get(name), len(tensor.shape)):
                    leaves.shardings[id(tensor)] = sharding
            elif kind not in _EMPTY:
                report(f"{name!r} is saved as {kind!r} and outside the arrays; not imported")
    return leaves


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


def _entry(entry: Object) -> tuple[LeafPath, str, bool]:
    keys = list_of(entry, "key_metadata", dict, required=True)
    if not 0 < len(keys) <= _MOST_KEYS:
        raise malformed(f"a leaf has {len(keys)} keys")
    value = member(entry, "value_metadata", dict)
    path = tuple(check_text(member(key, "key", str), "a key") for key in keys)
    return path, member(value, "value_type", str), bool(value.get("skip_deserialize"))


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
