"""A tensor as a formula over stored ones. Every operation is made of these few, and none reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from anyshard._layout.integers import Shape, as_shape
from anyshard._sources.problems import refused


@dataclass(frozen=True, slots=True)
class Expression:
    shape: Shape
    operands: tuple[Expression, ...]

    def stored_names(self) -> list[str]:
        """The tensors that it is made of, each once."""
        return list(dict.fromkeys(each.name for each in self.nodes() if isinstance(each, Stored)))

    def nodes(self) -> Iterator[Expression]:
        yield self
        for operand in self.operands:
            yield from operand.nodes()

    def over(self, stand_in: Callable[[Stored], Expression]) -> Expression:
        """The same formula over other tensors."""
        if isinstance(self, Stored):
            return stand_in(self)
        return replace(self, operands=tuple([each.over(stand_in) for each in self.operands]))


@dataclass(frozen=True, slots=True)
class Stored(Expression):
    name: str


@dataclass(frozen=True, slots=True)
class Blank(Expression):
    """Elements that no stored tensor supplies."""


@dataclass(frozen=True, slots=True)
class Reshaped(Expression):
    pass


@dataclass(frozen=True, slots=True)
class Permuted(Expression):
    dims: tuple[int, ...]  # the operand's dimension for each of its own


@dataclass(frozen=True, slots=True)
class Sliced(Expression):
    dim: int
    start: int


@dataclass(frozen=True, slots=True)
class Joined(Expression):
    dim: int


Expressions = dict[str, Expression]  # by name. A tied tensor is there under each of its names.
Change = Callable[[Expressions], Expressions]


def stored(name: str, shape: Shape) -> Stored:
    return Stored(shape, (), name)


def reshaped(tensor: Expression, shape: Sequence[int]) -> Expression:
    """One extent may be -1."""
    size, known = math.prod(tensor.shape), math.prod([n for n in shape if n != -1])
    new = tuple([size // known if n == -1 and known else n for n in shape])
    if math.prod(new) != size or min(new, default=0) < 0 or list(shape).count(-1) > 1:
        raise refused(f"shape {tensor.shape} cannot become {tuple(shape)}")
    operand = tensor.operands[0] if isinstance(tensor, Reshaped) else tensor
    return operand if operand.shape == new else Reshaped(as_shape(new), (operand,))


def permuted(tensor: Expression, dims: Sequence[int]) -> Expression:
    order = [dimension(dim, tensor.shape) for dim in dims]
    if sorted(order) != list(range(len(tensor.shape))):
        raise refused(f"{list(dims)} is not an order of the dimensions of shape {tensor.shape}")
    shape = tuple([tensor.shape[dim] for dim in order])
    if isinstance(tensor, Permuted):
        order = [tensor.dims[dim] for dim in order]
        tensor = tensor.operands[0]
    return tensor if order == sorted(order) else Permuted(shape, (tensor,), tuple(order))


def sliced(tensor: Expression, dim: int, start: int, stop: int) -> Expression:
    dim = dimension(dim, tensor.shape)
    if not 0 <= start <= stop <= tensor.shape[dim]:
        raise refused(f"dimension {dim} of shape {tensor.shape} has no range {start}:{stop}")
    shape = with_extents(tensor.shape, dim, stop - start)
    if shape == tensor.shape:
        return tensor
    if isinstance(tensor, Joined) and tensor.dim == dim:  # So it names only what it needs.
        for part, (low, high) in zip(tensor.operands, ranges_in(tensor), strict=True):
            if low <= start and stop <= high and not isinstance(part, Blank):
                return sliced(part, dim, start - low, stop - low)
    return Sliced(shape, (tensor,), dim, start)


def joined(parts: Sequence[Expression], dim: int) -> Expression:
    dim = dimension(dim, first := parts[0].shape)
    for part in parts:
        if len(part.shape) != len(first) or with_extents(part.shape, dim, first[dim]) != first:
            raise refused(f"shapes {first} and {part.shape} cannot be joined on dimension {dim}")
    shape = with_extents(first, dim, sum([part.shape[dim] for part in parts]))
    return parts[0] if len(parts) == 1 else Joined(shape, tuple(parts), dim)


def split(tensor: Expression, dim: int, sizes: Sequence[int]) -> list[Expression]:
    dim = dimension(dim, tensor.shape)
    if sum(sizes) != tensor.shape[dim]:
        raise refused(f"dimension {dim} of shape {tensor.shape} is not the sum of {list(sizes)}")
    return [sliced(tensor, dim, *span) for span in pairwise(accumulate(sizes, initial=0))]


def stacked(parts: Sequence[Expression], dim: int) -> Expression:
    if other := next((part for part in parts if part.shape != parts[0].shape), None):
        raise refused(f"shapes {parts[0].shape} and {other.shape} cannot be stacked")
    shape = parts[0].shape
    dim = dimension(dim, shape, new=1)
    return joined([reshaped(part, (*shape[:dim], 1, *shape[dim:])) for part in parts], dim)


def picked(tensor: Expression, dim: int, index: int) -> Expression:
    """One index of a dimension, which is then left out."""
    dim = dimension(dim, tensor.shape)
    return reshaped(sliced(tensor, dim, index, index + 1), with_extents(tensor.shape, dim))


def ranges_in(tensor: Joined) -> Iterator[tuple[int, int]]:
    """Where each of its operands lies along its dimension."""
    return pairwise(accumulate([part.shape[tensor.dim] for part in tensor.operands], initial=0))


def dimension(dim: int, shape: Shape, new: int = 0) -> int:
    """Counted from 0, among those of `shape` and so many `new` ones."""
    if not -len(shape) - new <= dim < len(shape) + new:
        raise refused(f"shape {shape} has no dimension {dim}")
    return dim % (len(shape) + new)


def with_extents(shape: Shape, dim: int, *extents: int) -> Shape:
    """With these in the place of one dimension."""
    return (*shape[:dim], *extents, *shape[dim + 1 :])
