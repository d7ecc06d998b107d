"""Short ways to write a case."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from anyshard_conformance.cases import Case
from anyshard_conformance.content import counting, member_layout, product_size
from anyshard_conformance.contract import FEATURES
from anyshard_conformance.encoder import Edits, Files, Storage, base_pin, encode, under
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import PATH
from anyshard_conformance.tables import Tables

Edit = Callable[[Any], Any]

FLATTEN = {"step": "flatten"}
EITHER = "invalid_document invalid_layout"  # For a layout that is against its schema too.
TOMBSTONE = (
    b'{"zarr_format":3,"node_type":"group","attributes":{"anyshard":{"document":"tombstone"}}}'
)
ROOT, MANIFEST = f"{PATH}/zarr.json", f"{PATH}/s1/zarr.json"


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
    """The level is the first part of the name, and the features are those that a root lists."""
    roots = b"".join(data for key, data in files.items() if key.endswith(ROOT))
    features = [each for each in FEATURES if json.dumps(each).encode() in roots]
    level = name.split("/")[0]
    return Case(
        name, description, level, requirements.split(), files, list(steps), features, optional
    )


def series(
    name: str,
    requirements: str,
    description: str,
    variants: Mapping[str, Files],
    *steps: Json,
    optional: bool = False,
) -> Case:
    """A case that takes the same steps on several checkpoints, each in a folder of its name."""
    files: Files = {}
    taken = []
    for label, given in variants.items():
        files |= under(label, given)
        taken += [_moved(step, label) for step in steps]
    return case(name, requirements, description, files, *taken, optional=optional)


def _moved(step: Json, folder: str) -> Json:
    if "request" in step:
        request = step["request"]
        paths = {key: f"{folder}/{request[key]}" for key in ("path", "base") if key in request}
        return step | {"request": request | paths}
    action, path = next(iter(step.items()))
    return step | {action: f"{folder}/{path}"}


def stored(body: Json, storage: Storage | None = None, **edits: Edit) -> Files:
    return under(PATH, encode(body, storage, edits))


def stored_delta(body: Json, base: Json, edits: Edits | None = None, at: str = "base") -> Files:
    files = encode(base)
    return under(PATH, encode(body, None, edits, base_pin(files))) | under(at, files)


def uncommitted(*by_rank: Files, save: str = "s1") -> Files:
    """Each rank's part and declaration, taken from a checkpoint of its own."""
    return {
        key: data
        for rank, files in enumerate(by_rank)
        for key, data in files.items()
        if key.startswith((f"{PATH}/{save}/rank-{rank:05d}/", f"{PATH}/{save}/declaration-"))
    }


def without(files: Files, *prefixes: str) -> Files:
    return {key: data for key, data in files.items() if not key.startswith(prefixes)}


def replacing(old: bytes, new: bytes) -> Edit:
    """An edit of a document's text."""

    def edit(text: bytes) -> bytes:
        assert old in text, old
        return text.replace(old, new, 1)

    return edit


def zstd_frame(payload: bytes, *, sized: bool = True) -> bytes:
    """Of one raw block, for fewer than 32 bytes."""
    header = [0x20, len(payload)] if sized else [0, 0]
    return bytes.fromhex("28b52ffd") + bytes([*header, len(payload) << 3 | 1, 0, 0]) + payload


def with_array(step: Json, **changes: Json) -> Json:
    """The same request, with changes to its first local array."""
    first, *others = step["request"]["arrays"]
    return step | {"request": step["request"] | {"arrays": [first | changes, *others]}}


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
# Here "w" starts at element 124, in the third object, and reaches into the fourth.
FAR = content(1, tensor("v", [124], rows(1)), tensor("w", [10, 3], rows(1)))
FAR_STORAGE = Storage(3, 16)
# A tensor with no elements has no pieces, so a change to its entry contradicts nothing else.
EMPTY = tensor("e", [0, 6], on(mesh(dp=1)))


def listing(edit: Edit, body: Json = None) -> Files:
    """With the same change to what the manifest and the declaration list."""
    return stored(body or content(1, EMPTY), manifest=edit, declaration=edit)


def with_layout(body: Json, layout: Json) -> Files:
    """The one tensor is listed in a layout that the oracle cannot follow, and keeps its pieces."""

    def edit(listed: Json) -> None:
        tables = Tables()
        is_declared = listed["document"] == "declaration" and "ranks" in layout
        listed["tensors"][0]["layout"] = tables.position({"ranks": []} if is_declared else layout)
        listed.update(tables.members)

    return listing(edit, body)
