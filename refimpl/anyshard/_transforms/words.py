"""An expression over FP4's numbers, as one over the bytes that hold two of them each."""

from __future__ import annotations

from dataclasses import replace

from anyshard._sources.problems import refused
from anyshard._transforms.expressions import Expression, Permuted, Sliced


def in_words(tensor: Expression) -> Expression:
    last = len(tensor.shape) - 1
    start = tensor.start if isinstance(tensor, Sliced) and tensor.dim == last else 0
    is_turned = isinstance(tensor, Permuted) and tensor.dims[-1] != last
    if last < 0 or tensor.shape[-1] % 2 or start % 2 or is_turned:
        raise refused("it is FP4, and this would part two numbers that share a byte")
    if isinstance(tensor, Sliced) and start:
        tensor = replace(tensor, start=start // 2)
    shape = (*tensor.shape[:-1], tensor.shape[-1] // 2)
    return replace(tensor, shape=shape, operands=tuple(map(in_words, tensor.operands)))
