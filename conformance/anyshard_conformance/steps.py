"""The steps of a case, with what the oracle expects of each."""

import json
import math
from collections.abc import Iterable, Iterator

import numpy as np

from anyshard_conformance import oracle
from anyshard_conformance.content import WIDTHS, buffer_of, elements, entry
from anyshard_conformance.oracle import Json

PATH = "checkpoint"


def request(op: str, path: str = PATH, **members: Json) -> Json:
    """A step that has only to be accepted."""
    return {"request": {"op": op, "path": path, **members}, "accepted": {}}


def rejected(step: Json, *codes: str) -> Json:
    """The same request, where it has to be refused with one of those codes."""
    return {"request": step["request"], "rejected": list(codes)}


def read(tensor: Json, name: str | None = None, path: str = PATH, **members: Json) -> Json:
    expected = {key: tensor[key] for key in ("dtype", "shape", "data")}
    return request("read", path, name=name or tensor["name"], **members) | {"accepted": expected}


def read_all(content: Json, path: str = PATH, **members: Json) -> list[Json]:
    return [
        read(tensor, name, path, **members)
        for tensor in content["tensors"]
        for name in (tensor["name"], *tensor.get("aliases", []))
    ]


def read_view(tensor: Json, layout: Json, rank: int) -> Json:
    held = oracle.view(tensor["shape"], layout, rank)
    held = np.zeros(0, np.int64) if held is None else held
    return read(tensor | _local(tensor, held), layout=layout, rank=rank)


def describe(content: Json, path: str = PATH) -> Json:
    tensors = [entry(tensor) for tensor in content["tensors"]]
    return request("describe", path) | {"accepted": content | {"tensors": tensors}}


def load(target: Json, rank: int, path: str = PATH, *, flat: bool = True) -> Json:
    """Load what a rank holds in `target`, a content with other layouts, into dirty arrays."""
    arrays = list(local_arrays(target, rank, flat=flat))
    dirty = [each | {"data": _junk(each["dtype"]) * math.prod(each["shape"])} for each in arrays]
    step = request("load", path, rank=rank, arrays=dirty)
    return step | {"accepted": {"arrays": [each["data"] for each in arrays]}}


def load_all(target: Json, path: str = PATH, *, flat: bool = True) -> list[Json]:
    return [load(target, rank, path, flat=flat) for rank in range(target["world_size"])]


def save_part(
    content: Json, rank: int, save: str = "s1", path: str = PATH, flat: bool = True, **members: Json
) -> Json:
    """A rank's part. It knows only the tensors that it holds, and has junk in its late padding."""
    arrays = list(local_arrays(content, rank, flat=flat, junk=True))
    names = {name for each in arrays for name in each.get("names") or [each["name"]]}
    shared = {key: content[key] for key in ("optimizers", "values") if content.get(key)}
    own = {"rank_values": content["rank_values"][rank]} if content.get("rank_values") else {}
    return request(
        "save_part",
        path,
        save=save,
        rank=rank,
        world_size=content["world_size"],
        tensors=[entry(tensor) for tensor in content["tensors"] if tensor["name"] in names],
        arrays=arrays,
        **shared | own | members,
    )


def save_parts(content: Json, save: str = "s1", path: str = PATH, **members: Json) -> list[Json]:
    return [save_part(content, r, save, path, **members) for r in range(content["world_size"])]


def commit(save: str = "s1", path: str = PATH, **members: Json) -> Json:
    return request("commit", path, save=save, **members)


def reshard(target: Json, path: str, destination: str, **members: Json) -> Json:
    """Give every stored tensor the layout that it has in `target`."""
    layouts = {each["name"]: each["layout"] for each in target["tensors"] if "layout" in each}
    size = target["world_size"]
    return request(
        "reshard", path, destination=destination, world_size=size, layouts=layouts, **members
    )


def inspect(content: Json, path: str = PATH, **members: Json) -> Json:
    """The runner reads the checkpoint itself. With no content, there must be none."""
    return {"inspect": path, "content": content, **members}


def local_arrays(content: Json, rank: int, *, flat: bool, junk: bool = False) -> Iterator[Json]:
    """What a rank holds. With `flat`, tensors that fill a buffer come as its one flat array."""
    tensors = [tensor for tensor in content["tensors"] if "layout" in tensor]
    for group in _filling_buffers(tensors) if flat else []:
        tensors = [tensor for tensor in tensors if tensor not in group]
        buffer = buffer_of(group[0]["layout"])
        if rank in oracle.ranks_of(group[0]["layout"]["mesh"]):
            members, held = oracle.flat_view(buffer, rank)
            firsts = np.cumsum([0] + [math.prod(tensor["shape"]) for tensor in group])
            held = np.where(held < 0, held, held + firsts[np.maximum(members, 0)])
            joined = group[0] | {"data": "".join(tensor["data"] for tensor in group)}
            names = [tensor["name"] for tensor in group]
            yield {"names": names, "buffer": buffer, **_local(joined, held, junk)}
    for tensor in tensors:
        name, layout = tensor["name"], tensor["layout"]
        for each in layout.get("regions", []):
            if each["rank"] == rank:
                region = {"intervals": each["intervals"], "flat": each["flat"]}
                positions = oracle.region_view(tensor["shape"], region)
                yield {"name": name, "region": region, **_local(tensor, positions)}
        if "mesh" in layout and (view := oracle.view(tensor["shape"], layout, rank)) is not None:
            yield {"name": name, "layout": layout, **_local(tensor, view, junk)}


def _filling_buffers(tensors: Iterable[Json]) -> list[list[Json]]:
    """The sets of tensors of one dtype and slot that make up all the members of a buffer."""
    groups: dict[str, list[Json]] = {}
    for tensor in tensors:
        if buffer := buffer_of(tensor["layout"]):
            key = json.dumps([buffer, tensor["dtype"], tensor.get("slot")])
            group = groups.setdefault(key, [None] * len(buffer["members"]))
            group[tensor["layout"]["steps"][-1]["index"]] = tensor
    return [group for group in groups.values() if all(group)]


def _local(tensor: Json, held: oracle.Positions, junk: bool = False) -> Json:
    array = oracle.take(elements(tensor), held.reshape(-1))
    if junk:
        array[held.reshape(-1) == oracle.LATE_PADDING] = bytes.fromhex(_junk(tensor["dtype"]))
    return {"dtype": tensor["dtype"], "shape": list(held.shape), "data": array.tobytes().hex()}


def _junk(dtype: str) -> str:
    return "01" if dtype == "bool" else "ee" * WIDTHS[dtype]
