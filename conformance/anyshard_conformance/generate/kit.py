"""Short ways to write a case."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from anyshard_conformance.cases import Case
from anyshard_conformance.content import counting, member_layout, product_size
from anyshard_conformance.contract import FEATURES
from anyshard_conformance.encoder import Edits, Files, Storage, base_pin, encode, under
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import PATH

Edit = Callable[[Any], Any]

FLATTEN = {"step": "flatten"}
EITHER = "invalid_document invalid_layout"  # For a layout that is against its schema too.


class Fault(NamedTuple):
    name: str
    requirements: str
    codes: str
    description: str
    files: Files


def case(
    name: str,
    requirements: str,
    description: str,
    files: Files,
    *steps: Json,
    optional: bool = False,
) -> Case:
    """The level is the first part of the name, and the features are those that the root lists."""
    root = files.get(f"{PATH}/zarr.json", b"")
    features = [each for each in FEATURES if json.dumps(each).encode() in root]
    level = name.split("/")[0]
    return Case(
        name, description, level, requirements.split(), files, list(steps), features, optional
    )


def stored(body: Json, storage: Storage | None = None, **edits: Edit) -> Files:
    return under(PATH, encode(body, storage, edits))


def stored_delta(body: Json, base: Json, edits: Edits | None = None, at: str = "base") -> Files:
    files = encode(base)
    return under(PATH, encode(body, None, edits, base_pin(files))) | under(at, files)


def setting(*path: str | int, to: Json) -> Callable[[Json], None]:
    """An edit that sets the item at a path, or deletes it if `to` is `...`."""

    def edit(tree: Json) -> None:
        for key in path[:-1]:
            tree = tree[key]
        if to is ...:
            del tree[path[-1]]
        else:
            tree[path[-1]] = to

    return edit


def flipped(data: bytes, at: int) -> bytes:
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


def content(world_size: int, *tensors: Json, **members: Json) -> Json:
    return {"world_size": world_size, "tensors": list(tensors), **members}


def tensor(
    name: str, shape: list[int], layout: Json, dtype: str = "uint8", first: int = 1, **members: Json
) -> Json:
    """Its elements have the bits of the integers from `first` on."""
    data = counting(dtype, math.prod(shape), first)
    fixed = {"name": name, "shape": shape, "dtype": dtype, "role": "parameter"}
    return fixed | {"layout": layout, "data": data} | members


def slot(owner: Json, name: str, first: int, optimizer: str = "optimizer", **members: Json) -> Json:
    """Optimizer state, by default in float32 and with its parameter's shape and layout."""
    settings = {"shape": owner["shape"], "layout": owner["layout"], "dtype": "float32"} | members
    whose = {"role": "optimizer", "parameter": owner["name"], "optimizer": optimizer, "slot": name}
    return tensor(f"{optimizer}/{owner['name']}/{name}", first=first, **settings | whose)


def laid_out(body: Json, world_size: int, *layouts: Json) -> Json:
    """The same content with new layouts: one for each tensor, or one for all."""
    pairs = zip(body["tensors"], layouts * len(body["tensors"]), strict=False)
    tensors = [each | {"layout": new, "replica": 0} if new else each for each, new in pairs]
    return body | {"world_size": world_size, "tensors": tensors}


def mesh(ranks: list[int] | None = None, **sizes: int) -> Json:
    axes = [{"name": name, "size": size} for name, size in sizes.items()]
    return {"axes": axes} | ({"ranks": ranks} if ranks else {})


def on(where: Json, *steps: Json) -> Json:
    return {"mesh": where, "steps": list(steps)}


def split(axis: str, dim: int = 0, **options: Json) -> Json:
    return {"step": "split", "axis": axis.split(), "dim": dim, **options}


def pad(axis: str, dim: int = 0, **options: Json) -> Json:
    return {"step": "pad", "axis": axis.split(), "dim": dim, **options}


def own(axis: str, *indices: int) -> Json:
    return {"step": "own", "axis": axis.split(), "indices": list(indices)}


def rows(world_size: int, **options: Json) -> Json:
    """FSDP2's layout."""
    return on(mesh(dp=world_size), split("dp", **options))


def flat_rows(world_size: int) -> Json:
    """ZeRO-3's layout."""
    return on(mesh(dp=world_size), FLATTEN, pad("dp"), split("dp"))


def bucket(
    members: dict[str, tuple[list[int], Json]], axis: str = "dp", **more: Json
) -> list[Json]:
    """The layouts of a flat buffer's members, from the shape and the flat layout of each."""
    listed = [{"name": name, "shape": s, "layout": each} for name, (s, each) in members.items()]
    buffer = {"name": "bucket0", "members": listed, "axis": axis.split(), **more}
    return [member_layout(buffer, index) for index in range(len(listed))]


def explicit(*regions: tuple[int, Json] | tuple[int, Json, list[int]]) -> Json:
    """An explicit layout, from each region's rank, intervals and, optionally, flat range."""
    listed = []
    for rank, intervals, *flat in regions:
        span = flat[0] if flat else [0, product_size(intervals)]
        listed.append({"rank": rank, "intervals": intervals, "flat": span})
    return {"regions": listed}


def number(value: float) -> Json:
    return {"float": repr(value)}


def mapping(**items: Json) -> Json:
    return {"map": [list(pair) for pair in items.items()]}


# What most faults are put into. Rank 0 has three chunks in two objects, and rank 1 two in one.
W = tensor("w", [5, 3], rows(2))
SMALL = content(2, W)
# A tensor with no elements has no pieces, so a change to its entry contradicts nothing else.
EMPTY = tensor("e", [0, 6], on(mesh(dp=1)))


def listing(edit: Edit, body: Json = None) -> Files:
    """With the same change to what the manifest and the declaration list."""
    return stored(body or content(1, EMPTY), manifest=edit, declaration=edit)
