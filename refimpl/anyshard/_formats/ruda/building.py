"""For an export: the tree of each of one rank's records, with Payloads in place of tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anyshard._documents.catalog import Optimizer, TensorInfo
from anyshard._documents.conventions import Accumulation
from anyshard._dtypes import DType
from anyshard._errors import blame
from anyshard._formats.ruda import optimizers
from anyshard._formats.ruda.models import WORKING, is_representable
from anyshard._formats.ruda.placing import Placed, details_of
from anyshard._formats.ruda.states import MASTER, build_state, working_dtype
from anyshard._formats.ruda.wire import CODES, id_text
from anyshard._formats.ruda.writing import Payload
from anyshard._layout.region import Region, whole
from anyshard._sources.problems import refused

# For each parameter that has state, by its id: the slots, and the scalars.
StatesById = Mapping[int, tuple[Mapping[str, TensorInfo], Mapping[str, Any]]]


def model_item(parameters: Sequence[Placed], rank: int, *, is_storage: bool) -> Any:
    floats, packed = [], []
    for each in parameters:
        assert each.info is not None
        head, payload = [1, *each.seat(rank)], each.payload(each.info, rank, is_exact=is_storage)
        if each.is_packed:
            packed.append([*head, each.number, payload])
        elif is_storage:
            floats.append([*head, each.number, each.trainable, payload])
        else:
            param = {"id": id_text(each.number), "param": payload}
            floats.append([*head, CODES[each.dtype.name], each.trainable, param])
    return [1, floats, packed] if is_storage else [1, floats]


def plain_item(outline: Any, parameters: Mapping[int, Placed], rank: int) -> Any:
    """A module's own record, from its outline, in which each Param is `(id,)`."""
    if isinstance(outline, dict):
        return {key: plain_item(child, parameters, rank) for key, child in outline.items()}
    if isinstance(outline, list):
        return [plain_item(child, parameters, rank) for child in outline]
    if not isinstance(outline, tuple):
        return outline
    each = parameters.get(outline[0])
    if each is None or each.info is None:
        raise refused(f"ruda's module record needs the parameter {id_text(outline[0])} too")
    return {"id": id_text(each.number), "param": each.payload(each.info, rank)}


def optimizer_item(
    optimizer: Optimizer,
    parameters: Sequence[Placed],
    routes: Mapping[int, str],
    states: StatesById,
    rank: int,
) -> Any:
    kind = details_of(optimizer.attributes).get("record")
    parameters = sorted(parameters, key=lambda each: each.number)
    trees, dtypes = {}, []
    for each in parameters:
        if each.number in states:
            slots, scalars = states[each.number]
            is_widened = kind == optimizers.ADAPTOR  # Its buffers have the recorder's dtype.
            trees[id_text(each.number)] = state_tree(each, slots, scalars, rank, is_widened)
            code = CODES[working_dtype(slots, each.dtype).name]
            dtypes.append([each.number, [code] * len(slots)])
    item = [1, [each.signature(rank) for each in parameters], trees, dtypes]
    if kind != optimizers.GROUPED and len(optimizer.groups) < 2:
        return item
    numbers = {name: number for number, name in enumerate(optimizer.groups)}
    listed = [  # ruda routes every parameter, and other frameworks leave frozen ones out.
        [each.number, numbers.get(routes.get(each.number, ""), 0)]
        for each in parameters
        if each.number in routes or kind is None
    ]
    return [1, item, listed, len(numbers)]


def gradients_item(
    parameters: Sequence[Placed],
    gradients: Mapping[int, TensorInfo],
    window: Accumulation,
    dtype: DType,
    rank: int,
) -> Any:
    entries = []
    for each in parameters:
        if (info := gradients.get(each.number)) is not None:
            entries.append([each.number, CODES[info.dtype.name], each.payload(info, rank)])
    state = {
        **_window_head(window, dtype, gradients.values()),
        "global_count": window.microbatches if window.count is None else window.count,
        "microbatches": window.microbatches,
    }
    item = [1, {"gradients": entries}, state, [each.signature(rank) for each in parameters]]
    if window.weight is None:
        return item
    data = np.array([window.weight], dtype).tobytes()
    return [item, {"bytes": data, "shape": [1], "dtype": CODES[dtype.name]}]


def addends_item(
    gradients: Mapping[int, TensorInfo], window: Accumulation, dtype: DType, rank: int
) -> Any:
    head = _window_head(window, dtype, gradients.values())
    entries = []
    for number, info in sorted(gradients.items()):
        row = Region._unchecked((((rank, rank + 1),), *whole(info.shape[1:]).intervals))
        entries.append([number, CODES[info.dtype.name], Payload(info, row, info.shape[1:])])
    weights = (window.weight, window.count, window.microbatches)
    weight = float(next(each for each in weights if each is not None))
    if entries and not weight:
        raise refused(f"ruda takes no gradients of total weight 0, as rank {rank}'s are")
    return [
        {"gradients": entries},
        {**head, "total_weight": weight, "microbatches": window.microbatches},
    ]


def _window_head(
    window: Accumulation, dtype: DType, gradients: Iterable[TensorInfo]
) -> dict[str, Any]:
    for info in gradients:
        if info.dtype != dtype or dtype.name not in WORKING.values():
            raise refused("ruda's gradients are all float32 or all float64", info.name)
    if not all(is_representable(each or 0, dtype) for each in (window.loss_scale, window.weight)):
        raise refused(f"{window} does not fit in {dtype}")
    if max(window.microbatches, window.count or 0) >= 2**64:
        raise refused(f"{window} does not fit in ruda's 64-bit counters")
    return {"dtype": CODES[dtype.name], "loss_scale": window.loss_scale}


def state_tree(
    parameter: Placed,
    slots: Mapping[str, TensorInfo],
    scalars: Mapping[str, Any],
    rank: int,
    is_widened: bool = False,
) -> Any:
    working = working_dtype(slots, parameter.dtype)
    for info in slots.values():
        if info.dtype != working and not is_widened:
            cause = f"ruda needs {working}: the parameter's dtype, or float32 under a {MASTER!r}"
            raise refused(cause, info.name)
    payloads = {slot: parameter.payload(info, rank) for slot, info in slots.items()}
    with blame(tensor=parameter.names[0]):
        return build_state(payloads, scalars)
