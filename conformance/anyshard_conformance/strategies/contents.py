"""Whole checkpoints: what they hold, where it lies, and how it is stored."""

import math

from hypothesis import strategies as st

from anyshard_conformance import oracle
from anyshard_conformance.content import canonical_layout
from anyshard_conformance.encoder import Storage
from anyshard_conformance.oracle import Json
from anyshard_conformance.strategies.choices import between, one_in, pick, several
from anyshard_conformance.strategies.layouts import (
    WORLD_SIZES,
    buffers,
    layouts,
    meshes,
    partitions,
)
from anyshard_conformance.strategies.values import dtypes, name, named_values, shapes, tensor_data

_DTYPES, _SHAPES, _VALUES = dtypes(), shapes(), named_values()


@st.composite
def contents(
    draw: st.DrawFn, *, explicit: bool = True, mixed: bool = True, splits_only: bool = False
) -> Json:
    """A few tensors with optimizer state, gradients, ties and values, laid out as by `placed`.

    Args:
        splits_only: laid out instead as FSDP2, HSDP and DDP do it.
    """
    tensors = [_tensor(draw, "a", draw(_SHAPES), draw(_DTYPES))]
    for stem in "bcd"[: pick(draw, (0, 1, 1, 2, 3))]:
        dtype = draw(_DTYPES) if one_in(draw, 3) else tensors[-1]["dtype"]
        kind = pick(draw, ("parameter", "optimizer", "gradient", "buffer", "other"))
        tensors.append(_dependent(draw, stem, dtype, kind, tensors))
    content = {"tensors": tensors}
    if one_in(draw, 3):
        content["optimizers"] = [
            _optimizer(draw, each, [tensor["name"] for tensor in tensors])
            for each in ("optimizer", "muon")[: between(draw, 1, 2)]
        ]
    if one_in(draw, 3):
        content["values"] = draw(_VALUES)
    if splits_only:
        result = _in_rows(draw, content)
    else:
        result = draw(placed(content, explicit=explicit, mixed=mixed))
    if one_in(draw, 4):
        ranks = range(result["world_size"])
        result["rank_values"] = [{"cursor": 10 + rank} for rank in ranks]
        result["rank_values"][pick(draw, ranks)] = {} if one_in(draw, 3) else draw(_VALUES)
    return result


@st.composite
def placed(draw: st.DrawFn, content: Json, *, explicit: bool = True, mixed: bool = True) -> Json:
    """The same content, laid out anew over any number of ranks.

    Args:
        explicit: some tensors may have explicit regions.
        mixed: some tensors may have a mesh of their own, perhaps over only some of the ranks.
    """
    world_size = pick(draw, WORLD_SIZES)
    common = draw(meshes(world_size))
    tensors = [dict(tensor) for tensor in content["tensors"]]
    left = [tensor for tensor in tensors if not tensor.get("inherited")]
    while left:
        is_apart = mixed and one_in(draw, 4)
        mesh = draw(meshes(world_size, listed=one_in(draw, 2))) if is_apart else common
        kind = pick(draw, ("steps", "steps", "steps", "buffer", "regions" if explicit else "steps"))
        group = several(draw, left, between(draw, 1, len(left))) if kind == "buffer" else left[:1]
        if kind == "buffer":
            unfilled = [[between(draw, 0, 5)]] if one_in(draw, 4) else []  # As a frozen one is.
            found = draw(buffers(unfilled + [each["shape"] for each in group], mesh))
        elif kind == "regions":
            found = [draw(partitions(group[0]["shape"], world_size))]
        else:
            found = [draw(layouts(group[0]["shape"], mesh))]
        for tensor, layout in zip(group, found[-len(group) :], strict=True):
            left.remove(tensor)
            tensor.update(layout=layout, replica=0)
            if "mesh" in layout and one_in(draw, 3):
                replicas = oracle.replica_sets(tensor["shape"], layout)[0]
                tensor["replica"] = between(draw, 0, len(replicas) - 1)
    return content | {"world_size": world_size, "tensors": tensors}


def following(source: Json, target: Json) -> Json:
    """`target`, changed so that state which lay as its parameter did in `source` still does.

    A resharder may move such state along with its parameter, whatever is asked for the state.
    """

    def place(tensor: Json) -> Json:
        layout = tensor.get("layout")
        is_formula = layout is not None and "mesh" in layout
        return tensor["shape"], canonical_layout(layout, []) if is_formula else bool(layout)

    before = {tensor["name"]: place(tensor) for tensor in source["tensors"]}
    after = {tensor["name"]: tensor for tensor in target["tensors"]}
    for key, tensor in after.items():
        if "layout" in tensor and before[key] == before.get(tensor.get("parameter")):
            after[key] = tensor | {"layout": after[tensor["parameter"]]["layout"], "replica": 0}
    return target | {"tensors": list(after.values())}


@st.composite
def storages(draw: st.DrawFn, *, compression: bool = True) -> Storage:
    """With chunks and objects so small that pieces cross them."""
    return Storage(
        chunk_length=pick(draw, (64, 16, 7, 5, 3, 32, 1)),
        chunks_per_object=pick(draw, (16, 4, 3, 2, 8, 1)),
        compression=pick(draw, (None, None, "zstd", "blosc")) if compression else None,
        array_per_tensor=one_in(draw, 4),
        scattered=one_in(draw, 3),
    )


@st.composite
def write_hints(draw: st.DrawFn) -> Json:
    """The same for an implementation that writes, which is free to ignore them."""
    chunk_bytes = pick(draw, (4096, 256, 64, 48, 16, 5))
    return {
        "chunk_bytes": chunk_bytes,
        "object_bytes": chunk_bytes * pick(draw, (64, 8, 3, 2, 16, 1)),
        "threads": pick(draw, (1, 1, 1, 3)),
    } | ({"compression": pick(draw, ("zstd", "blosc"))} if one_in(draw, 3) else {})


def _in_rows(draw: st.DrawFn, content: Json) -> Json:
    mesh = draw(meshes())
    tensors = []
    for tensor in content["tensors"]:
        split = {"step": "split", "axis": [pick(draw, mesh["axes"])["name"]], "dim": 0}
        steps = [split] if tensor["shape"] and not one_in(draw, 4) else []
        tensors.append(tensor | {"layout": {"mesh": mesh, "steps": steps}})
    return content | {"world_size": len(oracle.ranks_of(mesh)), "tensors": tensors}


def _tensor(draw: st.DrawFn, stem: str, shape: list[int], dtype: str, **members: Json) -> Json:
    tensor: Json = {"name": name(draw, stem), "shape": shape, "dtype": dtype, "role": "parameter"}
    tensor |= members
    if one_in(draw, 3):
        tensor |= {"trainable": one_in(draw, 2)} if tensor["role"] == "parameter" else {}
        tensor |= {"aliases": [name(draw, f"tied-{stem}")]} if one_in(draw, 2) else {}
        tensor |= {"attributes": draw(_VALUES)} if one_in(draw, 3) else {}
    return tensor | {"data": draw(tensor_data(dtype, math.prod(shape)))}


def _dependent(draw: st.DrawFn, stem: str, dtype: str, role: str, earlier: list[Json]) -> Json:
    """A tensor of that role, which belongs to an earlier parameter if its role calls for one."""
    owner = pick(draw, [tensor for tensor in earlier if tensor["role"] == "parameter"])
    if role == "gradient" and not any(tensor["role"] == role for tensor in earlier):
        members, shape = {"role": role, "parameter": owner["name"]}, owner["shape"]
        if len(shape) < 5 and one_in(draw, 2):
            members["reduction"], shape = pick(draw, ("sum", "mean")), [between(draw, 1, 3), *shape]
        return _tensor(draw, stem, shape, dtype, **members)
    if role in ("optimizer", "gradient"):
        shape = draw(_SHAPES) if one_in(draw, 4) else owner["shape"]
        members = {"parameter": owner["name"], "optimizer": "optimizer", "slot": name(draw, stem)}
        return _tensor(draw, stem, shape, dtype, role="optimizer", **members)
    return _tensor(draw, stem, draw(_SHAPES), dtype, role=role)


def _optimizer(draw: st.DrawFn, optimizer: str, parameters: list[str]) -> Json:
    cut = between(draw, 0, len(parameters))
    parameters = parameters[::-1] if one_in(draw, 3) else parameters
    return {
        "name": optimizer,
        "algorithm": pick(draw, ("", "AdamW")),
        "groups": [
            {"name": "decay", "parameters": parameters[:cut], "hyperparameters": draw(_VALUES)},
            {"name": name(draw, "rest"), "parameters": parameters[cut:]},
        ][: between(draw, 0, 2)],
        "state": {
            parameter: {"step": between(draw, 0, 2**40)}
            for parameter in parameters[: between(draw, 0, len(parameters))]
        },
    } | ({"attributes": draw(_VALUES)} if one_in(draw, 4) else {})
