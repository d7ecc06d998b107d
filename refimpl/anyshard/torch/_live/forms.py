"""A tensor's strides, device and sharding, so that a load can make one where the job has none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from anyshard.torch._live.values import HOST, device_of_kind

Form = Mapping[str, Any]


def form_of(tensor: torch.Tensor, model: torch.Tensor | None) -> dict[str, Any]:
    """Only what `new_like(model, ...)` would not give by itself."""
    form: dict[str, Any] = {}
    if isinstance(tensor, DTensor):
        return form
    if isinstance(model, DTensor):
        form["plain"] = True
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
