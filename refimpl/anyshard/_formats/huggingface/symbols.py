"""Tensors with no elements, which note how PyTorch code would move them. This needs PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from anyshard._layout.integers import ceil_div
from anyshard._sources.problems import refused
from anyshard._transforms import expressions as ex
from anyshard._transforms.expressions import Expression

_HOST = torch.device("cpu")


class Symbol(torch.Tensor):
    """All are float32, so a cast to a parameter's dtype is left to the load."""

    expression: Expression

    def __new__(cls, expression: Expression) -> Symbol:
        symbol = cls._make_wrapper_subclass(
            cls, expression.shape, dtype=torch.float32, device=_HOST
        )
        symbol.expression = expression
        return symbol

    def __init__(self, expression: Expression) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        given |= kwargs or {}
        arguments = [given.get(each.name, each.default_value) for each in func._schema.arguments]
        result = _moved(func.overloadpacket.__name__, list(map(_unwrapped, arguments)))
        return list(map(Symbol, result)) if isinstance(result, list) else Symbol(result)


def _unwrapped(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return list(map(_unwrapped, argument))
    return argument.expression if isinstance(argument, Symbol) else argument


def _moved(operation: str, arguments: list[Any]) -> Expression | list[Expression]:
    tensor, *rest = arguments
    match operation, rest:
        case (("cat" | "stack"), [dim]) if all(isinstance(each, Expression) for each in tensor):
            return (ex.joined if operation == "cat" else ex.stacked)(tensor, dim)
        case _ if not isinstance(tensor, Expression):
            pass
        case (("clone" | "detach" | "alias"), _):
            return tensor
        case (("view" | "_unsafe_view"), [list(shape)]):
            return ex.reshaped(tensor, shape)
        case "squeeze", [] | [int()]:
            dims = [ex.dimension(dim, tensor.shape) for dim in rest] or range(len(tensor.shape))
            kept = [n for dim, n in enumerate(tensor.shape) if n != 1 or dim not in dims]
            return ex.reshaped(tensor, kept)
        case "unsqueeze", [dim]:
            return ex.stacked([tensor], dim)
        case "permute", [dims]:
            return ex.permuted(tensor, dims)
        case "t", []:
            return ex.permuted(tensor, range(len(tensor.shape))[::-1])
        case "transpose", [first, second]:
            order = list(range(len(tensor.shape)))
            order[first], order[second] = order[second], order[first]
            return ex.permuted(tensor, order)
        case "slice", [dim, start, stop, 1]:
            span = range(tensor.shape[dim])[start:stop]
            return ex.sliced(tensor, dim, span.start, span.start + len(span))
        case "select", [dim, index]:
            return ex.picked(tensor, dim, range(tensor.shape[dim])[index])
        case "unbind", [dim]:
            return [ex.picked(tensor, dim, index) for index in range(tensor.shape[dim])]
        case "split", [int(size), dim]:
            extent = tensor.shape[dim]
            sizes = [min(size, extent - n * size) for n in range(ceil_div(extent, size))]
            return ex.split(tensor, dim, sizes)
        case "split_with_sizes", [sizes, dim]:
            return ex.split(tensor, dim, sizes)
        case "index", [[*before, torch.Tensor(ndim=1, dtype=torch.int64) as indexes]] if all(
            each is None for each in before
        ):
            places = [range(tensor.shape[len(before)])[index] for index in indexes.tolist()]
            return ex.stacked([ex.picked(tensor, len(before), n) for n in places], len(before))
        case "new_zeros", [shape, *_]:
            return ex.Blank(tuple(shape), ())
    raise refused(f"it takes PyTorch's {operation}, which does more than move elements")
