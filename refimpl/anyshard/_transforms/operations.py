"""What each operation makes of the tensors that a step has picked, and how it is undone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

from anyshard._sources.problems import refused
from anyshard._transforms.expressions import (
    Blank,
    Expression,
    dimension,
    joined,
    permuted,
    picked,
    reshaped,
    sliced,
    split,
    stacked,
    with_extents,
)

Settings = dict[str, Any]
_Operands = list[Expression]


class Side(Enum):
    """What stands on one side of a step."""

    ONE = "a pattern"
    LISTED = "a list of patterns"
    NUMBERED = "a pattern with one number more than the other side's"
    SAME = "a pattern or several, whose tensors keep their names"


class Operation(NamedTuple):
    run: Callable[[_Operands, Settings], _Operands]  # with the sizes worked out
    inverse: str
    sources: Side = Side.SAME
    results: Side = Side.SAME
    required: Sequence[str] = ()
    optional: Sequence[str] = ()


def _forbid(tensors: _Operands, settings: Settings) -> _Operands:
    raise refused("the transform has no place for it; check the config, or drop it first")


def _tie(tensors: _Operands, settings: Settings) -> _Operands:
    return [tensors[0] for _ in range(settings["count"])]


def _concatenate(parts: _Operands, settings: Settings) -> _Operands:
    whole = joined(parts, settings["dim"])  # Refuses shapes that do not fit, as they are.
    dim, groups = dimension(settings["dim"], whole.shape), settings["groups"]
    if (sizes := [part.shape[dim] for part in parts]) != settings.get("sizes", sizes):
        raise refused(f"its parts have the sizes {sizes}, not {settings['sizes']}")
    if groups == 1:
        return [whole]
    return [reshaped(joined([_grouped(part, dim, groups) for part in parts], dim + 1), whole.shape)]


def _split(tensors: _Operands, settings: Settings) -> _Operands:
    (tensor,), groups, count = tensors, settings["groups"], settings["count"]
    dim = dimension(settings["dim"], tensor.shape)
    sizes = settings.get("sizes") or [_share(tensor.shape[dim], count, "equal parts")] * count
    parts = split(tensor, dim, sizes)
    if groups == 1:
        return parts
    shares = split(_grouped(tensor, dim, groups), dim + 1, [_share(n, groups) for n in sizes])
    return [reshaped(share, part.shape) for share, part in zip(shares, parts, strict=True)]


def _interleave(tensors: _Operands, settings: Settings, *, undo: bool = False) -> _Operands:
    (tensor,), groups, parts = tensors, settings["groups"], settings.get("parts", 2)
    dim = dimension(settings["dim"], tensor.shape)
    run = _share(_share(tensor.shape[dim], groups), parts, "parts")
    shape = with_extents(tensor.shape, dim, groups, *((run, parts) if undo else (parts, run)))
    order = [*range(dim + 1), dim + 2, dim + 1, *range(dim + 3, len(shape))]
    return [reshaped(permuted(reshaped(tensor, shape), order), tensor.shape)]


def _deinterleave(tensors: _Operands, settings: Settings) -> _Operands:
    return _interleave(tensors, settings, undo=True)


def _stack(parts: _Operands, settings: Settings) -> _Operands:
    _check_count(len(parts), settings)
    return [stacked(parts, settings["dim"])]


def _unstack(tensors: _Operands, settings: Settings) -> _Operands:
    (tensor,) = tensors
    dim = dimension(settings["dim"], tensor.shape)
    _check_count(tensor.shape[dim], settings)
    return [picked(tensor, dim, index) for index in range(tensor.shape[dim])]


def _permute(tensors: _Operands, settings: Settings) -> _Operands:
    return [permuted(tensors[0], settings["dims"])]


def _reshape(tensors: _Operands, settings: Settings) -> _Operands:
    (tensor,) = tensors
    if "from" in settings and reshaped(tensor, settings["from"]).shape != tensor.shape:
        raise refused(f"its shape is {tensor.shape}, not {tuple(settings['from'])}")
    return [reshaped(tensor, settings["shape"])]


def _crop(tensors: _Operands, settings: Settings) -> _Operands:
    return [sliced(tensors[0], settings["dim"], 0, settings["size"])]


def _grow(tensors: _Operands, settings: Settings) -> _Operands:
    (tensor,), size = tensors, settings["size"]
    dim = dimension(settings["dim"], tensor.shape)
    if (extent := tensor.shape[dim]) != settings.get("from", extent):
        raise refused(f"dimension {dim} of shape {tensor.shape} is not {settings['from']}")
    if size < extent:
        raise refused(f"dimension {dim} of shape {tensor.shape} is already larger than {size}")
    blank = Blank(with_extents(tensor.shape, dim, size - extent), ())
    return [joined([tensor, blank], dim) if size > extent else tensor]


def _grouped(tensor: Expression, dim: int, groups: int) -> Expression:
    share = _share(tensor.shape[dim], groups)
    return reshaped(tensor, with_extents(tensor.shape, dim, groups, share))


def _share(extent: int, count: int, what: str = "groups") -> int:
    if count < 1 or extent % count:
        raise refused(f"{extent} does not divide into {count} {what}")
    return extent // count


def _check_count(found: int, settings: Settings) -> None:
    if found != settings.get("count", found):
        raise refused(f"its count is {found}, not {settings['count']}")


_FUSING, _WEAVING = ("dim", "sizes", "groups"), ("dim", "groups", "parts")

OPERATIONS = {
    "rename": Operation(lambda tensors, _: tensors, "rename", Side.ONE, Side.ONE),
    "drop": Operation(lambda *_: [], ""),
    "forbid": Operation(_forbid, "forbid"),
    "tie": Operation(_tie, "", Side.ONE, Side.LISTED),
    "concatenate": Operation(_concatenate, "split", Side.LISTED, Side.ONE, optional=_FUSING),
    "split": Operation(_split, "concatenate", Side.ONE, Side.LISTED, optional=_FUSING),
    "interleave": Operation(_interleave, "deinterleave", optional=_WEAVING),
    "deinterleave": Operation(_deinterleave, "interleave", optional=_WEAVING),
    "stack": Operation(_stack, "unstack", Side.NUMBERED, Side.ONE, optional=("dim", "count")),
    "unstack": Operation(_unstack, "stack", Side.ONE, Side.NUMBERED, optional=("dim", "count")),
    "permute": Operation(_permute, "permute", required=["dims"]),
    "reshape": Operation(_reshape, "reshape", required=["shape"], optional=["from"]),
    "crop": Operation(_crop, "grow", required=["size"], optional=["dim", "from"]),
    "grow": Operation(_grow, "crop", required=["size"], optional=["dim", "from"]),
}
DEFAULTS = {"dim": 0, "groups": 1}


def undoing(name: str, settings: Settings) -> Settings:
    """The settings with which its inverse undoes an operation."""
    if name == "drop":
        raise refused('what it drops is lost; mark it "optional" if the way back needs none of it')
    if name == "tie":
        raise refused("the tensors that it ties may have come to differ")
    if name == "concatenate" and "sizes" not in settings:
        raise refused('it needs "sizes", to say where the parts end')
    if name == "permute":
        dims = [dim % len(settings["dims"]) for dim in settings["dims"]]
        return {"dims": sorted(range(len(dims)), key=dims.__getitem__)}
    for new in settings.keys() & {"shape", "size"}:
        if "from" not in settings:
            raise refused(f'it needs "from", the {new} to go back to')
        return settings | {new: settings["from"], "from": settings[new]}
    return settings
