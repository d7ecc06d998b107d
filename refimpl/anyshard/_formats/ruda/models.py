"""Parse the records of modules, their deltas, and pending gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from anyshard._documents.conventions import Accumulation
from anyshard._documents.envelope import expect_type, invalid, member
from anyshard._dtypes import DType
from anyshard._formats.importing.checksums import same_bytes
from anyshard._formats.ruda.record import (
    DELTA,
    GRADIENTS,
    ITSELF,
    MODEL,
    PLAIN,
    Parameter,
    Record,
    fields,
    fields_after_version,
    rows,
    sharded_parameter,
)
from anyshard._formats.ruda.wire import (
    FLOATS,
    PACKED,
    Blob,
    Tensor,
    id_text,
    parse_dtype,
    parse_id,
    parse_tensor,
)
from anyshard._sources.problems import unsupported
from anyshard._storage import files

MODULE, STORAGE = "FullyShardedModuleParameterRecord", "FullyShardedStorageRecord"
WORKING = {"F32": "float32", "F64": "float64"}


def parse_module(item: Any) -> Record:
    record = Record(MODULE, MODEL)
    (entries,) = fields_after_version(item, 1, MODULE)
    for entry in expect_type(entries, list, "the parameters"):
        shape, rank, world, code, trainable, param = fields_after_version(
            entry, 6, "a parameter record"
        )
        number, payload = _parse_param(param)
        dtype = parse_dtype(code, FLOATS)
        record.declare(number, sharded_parameter(shape, rank, world, dtype, trainable))
        record.hold(number, ITSELF, payload, dtype)
    return record


def parse_storage(item: Any) -> Record:
    record = Record(STORAGE, MODEL)
    floats, packed = (
        expect_type(each, list, "the parameters") for each in fields_after_version(item, 2, STORAGE)
    )
    entries = [(FLOATS, *fields_after_version(entry, 6, "a float parameter")) for entry in floats]
    for entry in packed:
        *head, tensor = fields_after_version(entry, 5, "a packed parameter")
        entries.append((PACKED, *head, False, tensor))
    for allowed, shape, rank, world, number, trainable, tensor in entries:
        payload = parse_tensor(tensor)
        dtype = parse_dtype(tensor["dtype"], allowed)
        record.declare(parse_id(number), sharded_parameter(shape, rank, world, dtype, trainable))
        record.hold(parse_id(number), ITSELF, payload, dtype)
    return record


def parse_delta(item: Any) -> Record:
    base_id, signatures, inner = fields_after_version(item, 3, "a delta record")
    updates = (
        parse_storage(inner)
        if len(expect_type(inner, list, "updates")) > 2
        else parse_module(inner)
    )
    if not expect_type(base_id, str, "'base_id'"):
        raise invalid("its base_id is empty")
    record = Record(updates.kind, DELTA, {"base_id": base_id}, tensors=updates.tensors)
    record.declare_all(signatures, FLOATS | PACKED if updates.kind == STORAGE else FLOATS)
    for number, (shape, *_) in record.parameters.items():
        if updates.kind == MODULE and not (shape and all(shape)):
            raise invalid(f"a float delta cannot have the scalar or empty {id_text(number)}")
    for number, parameter in updates.parameters.items():
        if parameter != record.parameter(number):
            raise invalid(f"the update of parameter {id_text(number)} contradicts its signature")
    return record


def parse_plain(item: Any) -> Record:
    """A module's own record, where names and ids meet. It does not say how anything is sharded."""
    record = Record("a plain module record", PLAIN, outline=_outline(item))
    for path, param in params_in(item):
        number, payload = _parse_param(param)
        record.names.setdefault(number, []).append(".".join(path) or id_text(number))
        if number not in record.parameters:
            record.declare(number, Parameter(payload.shape, None, None, None))
            record.hold(number, ITSELF, payload, payload.dtype)
        elif not _are_equal(record.tensors[number][ITSELF].payload, payload):
            raise invalid(f"the tied {' and '.join(map(repr, record.names[number]))} differ")
    return record


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first[1:] == second[1:] and same_bytes(
        first.blob[:2], second.blob[:2], first.blob.nbytes
    )


def _outline(tree: Any) -> Any:
    if _is_param(tree):
        return (_parse_param(tree)[0],)
    if type(tree) is dict:
        return {key: _outline(child) for key, child in tree.items()}
    if isinstance(tree, Blob):
        raise unsupported("it holds a tensor that is not a Param, and so has no id")
    return [_outline(child) for child in tree] if type(tree) is list else tree


def _is_param(tree: Any) -> bool:
    return type(tree) is dict and tree.keys() == {"id", "param"}


def params_in(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if _is_param(tree):
        yield path, tree
    elif type(tree) in (dict, list):
        for key, child in tree.items() if type(tree) is dict else enumerate(tree):
            yield from params_in(child, (*path, str(key)))


def parse_gradients(item: Any, weight: Any = None) -> Record:
    """Gradients that are already summed across ranks, with a window that is the same on all."""
    record = Record("FullyShardedGradientsRecord", GRADIENTS)
    gradients, window, placement = fields_after_version(item, 3, record.kind)
    record.declare_all(placement)
    dtype = _working_dtype(window)
    accumulation = Accumulation(
        member(window, "microbatches", int),
        window["loss_scale"],
        member(window, "global_count", int),
        None if weight is None else _read_weight(parse_tensor(weight), dtype),
    )
    record.facts = {"dtype": dtype.name, "window": accumulation.to_values()}
    for number, payload in _gradients(gradients, dtype, accumulation):
        if not record.parameter(number).trainable:
            raise invalid(f"it has a gradient for the frozen parameter {id_text(number)}")
        record.hold(number, ITSELF, payload, dtype)
    return record


def parse_unreduced(item: Any) -> Record:
    """One replica's whole gradients, with a window of its own."""
    record = Record("WeightedGradientsRecord", GRADIENTS)
    gradients, window = fields(item, 2, record.kind)
    dtype = _working_dtype(window)
    weight = _representable(window, "total_weight", dtype)
    accumulation = Accumulation(
        member(window, "microbatches", int), window["loss_scale"], weight=weight
    )
    record.facts = {"dtype": dtype.name, "loss_scale": accumulation.loss_scale}
    record.rank_values = accumulation.to_values()
    for number, payload in _gradients(gradients, dtype, accumulation):
        if not weight:
            raise invalid("it has gradients, but their total weight is 0")
        record.declare(number, Parameter(payload.shape, None, None, None))
        record.hold(number, ITSELF, payload, dtype)
    return record


def is_representable(number: float, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        rounded = float(dtype.type(number))
    return math.isfinite(rounded) and bool(rounded) == bool(number)


def _parse_param(tree: Any) -> tuple[int, Tensor]:
    param = expect_type(tree, dict, "a Param")
    return parse_id(member(param, "id", str)), parse_tensor(param.get("param"))


def _working_dtype(window: Any) -> DType:
    dtype = parse_dtype(expect_type(window, dict, "the window").get("dtype"), WORKING)
    _representable(window, "loss_scale", dtype)
    return dtype


def _representable(window: dict[str, Any], name: str, dtype: DType) -> float:
    number = window.get(name)
    if not isinstance(number, int | float) or not is_representable(number, dtype):
        raise invalid(f"its {name}, {number!r:.80}, is not a finite {dtype}")
    return number


def _read_weight(tensor: Tensor, dtype: DType) -> float:
    if (tensor.shape, tensor.dtype) != ((1,), dtype):
        raise invalid(f"its weight is {tensor.dtype} {tensor.shape}, and not one {dtype}")
    weight = np.empty(1, dtype)
    files.read_into(tensor.blob.path, tensor.blob.offset, [weight.view(np.uint8).data])
    return float(weight[0])


def _gradients(tree: Any, dtype: DType, window: Accumulation) -> Iterator[tuple[int, Tensor]]:
    entries = expect_type(tree, dict, "the gradients").get("gradients")
    for number, code, tensor in rows(entries, 3, "the gradients"):
        if not window.microbatches:
            raise invalid("it has gradients, but no microbatches")
        if parse_dtype(code) != dtype:
            raise invalid(f"a gradient is {code}, but the window is {dtype}")
        yield parse_id(number), parse_tensor(tensor)
