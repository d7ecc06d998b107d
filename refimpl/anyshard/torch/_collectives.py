"""Broadcast parameters and average gradients, with small tensors joined into buckets."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from anyshard._errors import Code, Error, log
from anyshard.torch._live.placements import local_tensor
from anyshard.torch._team import group_or_world

BUCKET_BYTES = 32 * 2**20
_NOT_PARAMETERS = (
    "average_gradients() takes parameters and averages their `grad`, but {};"
    " pass the parameters, and not their gradients or a state_dict()"
)

Replicated = nn.Module | torch.Tensor | Mapping[Any, Any] | Iterable[Any]


@torch.no_grad()
def broadcast_parameters(
    model: Replicated,
    root: int = 0,
    *,
    group: dist.ProcessGroup | None = None,
    bucket_bytes: int = BUCKET_BYTES,
) -> None:
    """Give every rank of `group` the parameters and buffers of `root`, bit for bit.

    Args:
        model: a module, a tensor, a dict of those, or a list in the same order on all ranks.
        root: a rank within the group.
        group: ranks that hold replicas. By default, all.
    """
    group = group_or_world(group)
    size = group.size() if group else 1
    if not (isinstance(root, int) and 0 <= root < size):
        raise Error(Code.INVALID_ARGUMENT, f"root {root!r} is not a rank of a group of {size}")
    if group is None or size == 1:
        return
    keys, tensors = _gathered(model, lambda module: [*module.parameters(), *module.buffers()])
    _check_replicas(keys, tensors, group)
    _broadcast_tensors(list(map(local_tensor, tensors)), root, group, bucket_bytes)


@torch.no_grad()
def average_gradients(
    model: Replicated,
    *,
    group: dist.ProcessGroup | None = None,
    bucket_bytes: int = BUCKET_BYTES,
) -> None:
    """Replace each parameter's gradient with its mean over the ranks of `group`.

    A gradient that only some ranks have counts as zero on the others, and one that no rank has
    stays None. Those narrower than float32 are added in float32, and rounded once.
    """
    group = group_or_world(group)
    if group is None or group.size() == 1:
        with suppress(Error):
            _warn_of_bare(_gathered(model, nn.Module.parameters)[1])
        return
    keys, parameters = _gathered(model, nn.Module.parameters)
    _check_replicas(keys, parameters, group)
    if not parameters:
        return
    flags = [[p.grad is not None, _is_unusual(p), _can_have_gradient(p)] for p in parameters]
    seen = torch.tensor(flags, dtype=torch.int32, device=device_for_flags(parameters, group))
    dist.all_reduce(seen, group=group)
    if seen[:, 1].any():
        cause = "a gradient is sparse, or is not placed as its parameter is"
        raise Error(Code.INVALID_ARGUMENT, cause)
    if not seen[:, 2].any():
        raise Error(Code.INVALID_ARGUMENT, _NOT_PARAMETERS.format("none of these can have one"))
    _warn_of_bare(parameters)
    gradients = []
    for parameter, count in zip(parameters, seen[:, 0].tolist(), strict=True):
        if count and parameter.grad is None:
            dtype = getattr(parameter, "grad_dtype", None)
            parameter.grad = torch.zeros_like(parameter, dtype=dtype)
        if parameter.grad is not None:
            gradients.append(local_tensor(parameter.grad))

    for bucket in _buckets(gradients, bucket_bytes):
        dtype = torch.float32 if bucket[0].itemsize < 4 else bucket[0].dtype
        flat = _joined(bucket).to(_device_for(bucket, group), dtype)
        dist.all_reduce(flat, group=group)
        _spread(flat.div_(group.size()), bucket)


def _gathered(
    given: Any, of_module: Callable[[nn.Module], Iterable[torch.Tensor]]
) -> tuple[list[str], list[torch.Tensor]]:
    """The tensors, in an order that does not depend on a dict's, and the keys of any dicts."""
    if isinstance(given, nn.Module | torch.Tensor):
        return [], list(of_module(given)) if isinstance(given, nn.Module) else [given]
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        cause = f"a {type(given).__name__} is not a module or a tensor, nor a dict or list of them"
        raise Error(Code.INVALID_ARGUMENT, cause)
    keys = sorted(given, key=repr) if isinstance(given, Mapping) else []
    members = [given[key] for key in keys] if isinstance(given, Mapping) else given
    found = [_gathered(each, of_module) for each in members]
    inner_keys = [key for own, _ in found for key in own]
    return [*map(repr, keys), *inner_keys], [each for _, own in found for each in own]


def _warn_of_bare(tensors: list[torch.Tensor]) -> None:
    if shapes := [tuple(each.shape) for each in tensors if not _can_have_gradient(each)]:
        _warn_once(_NOT_PARAMETERS.format(f"that of shape {shapes[0]} cannot have one"))


@lru_cache(maxsize=16)  # It is called at every step.
def _warn_once(message: str) -> None:
    log.warning(message)


def _can_have_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, nn.Parameter) or tensor.grad is not None


def _broadcast_tensors(
    tensors: Sequence[torch.Tensor], root: int, group: dist.ProcessGroup, bucket_bytes: int
) -> None:
    for bucket in _buckets(tensors, bucket_bytes):
        flat = _joined(bucket).to(_device_for(bucket, group))
        # As bytes, because no backend takes every dtype.
        dist.broadcast(flat.view(torch.uint8), dist.get_global_rank(group, root), group=group)
        if group.rank() != root:
            _spread(flat, bucket)


def _buckets(tensors: Iterable[torch.Tensor], most_bytes: int) -> Iterator[list[torch.Tensor]]:
    """A tensor that fills a bucket goes by itself, and then needs no copy."""
    open_buckets: dict[Hashable, tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        if tensor.nbytes >= most_bytes:
            yield [tensor]
        elif tensor.nbytes:
            kind = tensor.device, tensor.dtype
            bucket, nbytes = open_buckets.get(kind, ([], 0))
            if nbytes + tensor.nbytes > most_bytes:
                yield bucket
                bucket, nbytes = [], 0
            bucket.append(tensor)
            open_buckets[kind] = bucket, nbytes + tensor.nbytes
    yield from (bucket for bucket, _ in open_buckets.values())


def _joined(bucket: list[torch.Tensor]) -> torch.Tensor:
    if len(bucket) == 1 and bucket[0].numel() > 1:
        return bucket[0].detach().contiguous().view(-1)
    return torch.cat([each.reshape(-1) for each in bucket])


def _spread(flat: torch.Tensor, bucket: list[torch.Tensor]) -> None:
    if (flat.device, flat.data_ptr()) != (bucket[0].device, bucket[0].data_ptr()):
        for each, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):  # type: ignore[no-untyped-call]
            each.copy_(part.view(each.shape))


def _is_unusual(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad
    return gradient is not None and (
        gradient.layout != torch.strided
        or getattr(gradient, "placements", None) != getattr(parameter, "placements", None)
    )


def _check_replicas(
    keys: list[str], tensors: Sequence[torch.Tensor], group: dist.ProcessGroup
) -> None:
    """Ranks that hold unlike tensors would hang, or would mix one shard with another."""
    described = repr([keys, [(tuple(each.shape), each.dtype, _cuts(each)) for each in tensors]])
    ours = torch.tensor([zlib.crc32(described.encode())], device=device_for_flags(tensors, group))
    everyone = [torch.empty_like(ours) for _ in range(group.size())]
    dist.all_gather(everyone, ours, group=group)
    digests = torch.cat(everyone).tolist()
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise Error(
                Code.DISAGREEMENT,
                f"ranks 0 and {rank} hold tensors of different keys, shapes or dtypes, or"
                " different shards of them; pass a group whose ranks are replicas of each other",
            )


def _cuts(tensor: torch.Tensor) -> list[object]:
    """Which shard of a DTensor this rank has."""
    if not isinstance(tensor, DTensor):
        return []
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return [place for place in places if not isinstance(place[0], Replicate)]


def _device_for(tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> torch.device:
    """Where the group can take a tensor: with these if it can. NCCL takes none from the host."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    found = next((each.device for each in tensors if each.device.type in kinds), None)
    return found or (
        torch.device("cpu") if "cpu" in kinds else group.bound_device_id or torch.device(kinds[0])
    )


def device_for_flags(tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> torch.device:
    """The same kind of device on every rank, even if their tensors differ."""
    return _device_for([] if "cpu:" in dist.get_backend_config(group) else tensors, group)
