"""A tensor's strides, device and sharding, so that a load can make one where the job has none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed import tensor as distributed
from torch.distributed.tensor import DTensor

from anyshard.torch._live.values import HOST, device_of_kind

Form = Mapping[str, Any]


def form_of(tensor: torch.Tensor, model: torch.Tensor | None) -> dict[str, Any]:
    """Only what `new_like(model, ...)` would not give by itself. A DTensor is on `model`'s mesh."""
    form: dict[str, Any] = {}
    if isinstance(tensor, DTensor):
        assert isinstance(model, DTensor)
        is_same = tensor.placements == model.placements
        dims = [getattr(each, "dim", None) for each in tensor.placements]
        is_usual = is_same if tensor.shape == model.shape else set(dims) == {None}
        return form if is_usual else {"placements": "same" if is_same else dims}
    if isinstance(model, DTensor):
        form["plain"] = True
        form |= {"uncut": True} if tensor.shape == model.shape and _is_uncut(model) else {}
    if tensor.device.type != (HOST if model is None else model.device).type:
        form["device"] = tensor.device.type
    if (order := _order_of(tensor)) != _usual_order(model, tensor.shape):
        form["order"] = order or list(range(tensor.ndim))
    return form


def new_like(
    model: torch.Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, form: Form | None = None
) -> torch.Tensor:
    """Laid out as `model` if it has its shape, and otherwise whole on each of its ranks."""
    form = form or {}
    is_spread = isinstance(model, DTensor) and "plain" not in form
    if isinstance(model, DTensor) and (placements := _placements_for(model, shape, form)):
        mesh = model.device_mesh
        return distributed.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements).to(
            model.device
        )
    if model is not None and model.shape == shape and (is_spread or not form):
        return torch.empty_like(model, dtype=dtype)
    device = device_of_kind(form.get("device"), HOST if model is None else model.device)
    order = _order_for(model, shape, form) or range(len(shape))
    whole = torch.empty_permuted(shape, tuple(order), dtype=dtype, device=device)
    if not is_spread:
        return whole
    assert isinstance(model, DTensor)
    # That moves it to the mesh's device, where an offloaded parameter is not.
    return DTensor.from_local(whole, model.device_mesh).to(model.device)


def has_form(tensor: torch.Tensor, model: torch.Tensor | None, form: Form) -> bool:
    """Whether a live tensor has the saved strides, on which a matrix product's rounding depends."""
    return isinstance(tensor, DTensor) or _order_of(tensor) == _order_for(model, tensor.shape, form)


def _is_uncut(tensor: DTensor) -> bool:
    sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return {size for placement, size in sizes if not placement.is_replicate()} == {1}


def _placements_for(model: DTensor, shape: tuple[int, ...], form: Form) -> Sequence[Any]:
    """The saved ones, as far as they mean anything on the mesh that `model` has now."""
    dims = form.get("placements")
    if dims == "same":
        fits = all(getattr(each, "dim", -1) < len(shape) for each in model.placements)
        return model.placements if fits else ()
    if not isinstance(dims, list) or not all(dim in (None, *range(len(shape))) for dim in dims):
        return ()
    count = model.device_mesh.ndim
    dims = [*[None] * count, *dims][-count:]
    return [distributed.Replicate() if dim is None else distributed.Shard(dim) for dim in dims]


def _order_for(model: torch.Tensor | None, shape: tuple[int, ...], form: Form) -> list[int] | None:
    order, dims = form.get("order"), list(range(len(shape)))
    if not (isinstance(order, list) and sorted(order, key=str) == sorted(dims, key=str)):
        return _usual_order(model, shape)
    return None if order == dims else order


def _usual_order(model: torch.Tensor | None, shape: tuple[int, ...]) -> list[int] | None:
    return _order_of(model) if model is not None and model.shape == shape else None


def _order_of(tensor: torch.Tensor) -> list[int] | None:
    """Its dimensions from the outermost in memory, unless that is their own order."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return None
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])
    return None if order == sorted(order) else order
