"""Attributes that help a load to put tensors and values back where the job has none yet."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as ShardPlacement

from anyshard._documents import tags
from anyshard._documents.routes import is_route
from anyshard.torch._live.entries import Entry
from anyshard.torch._live.forms import form_of
from anyshard.torch._live.modules import Models
from anyshard.torch._live.placements import is_dense
from anyshard.torch._live.subclasses import is_subclass
from anyshard.torch._live.unsaved_buffers import notes_on_buffers


class Hints:
    """Ranks need not agree on these: the first rank that has a hint gives it for all.

    Attributes:
        by_tensor: the attributes, by the name of the job's tensor.
    """

    def __init__(self, models: Models, ranks: int) -> None:
        self.by_tensor: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self._models, self._ranks = models, ranks

    def add_unsaved_buffers(self) -> None:
        if self._models.tensors and (notes := notes_on_buffers(self._models)):
            self.by_tensor[self._models.tensors[0].names[0]][tags.UNSAVED] = notes

    def add_members(self, tensors: list[Entry], values: list[Entry]) -> None:
        """A value has no attributes, so its route goes on the first tensor of its container."""
        firsts: dict[object, str] = {}
        for each in filter(has_route, tensors):
            for depth in range(len(each.route)):
                firsts.setdefault((each.key, *each.route[:depth]), each.name)
        for each in filter(has_route, values):
            if not each.per_rank and (first := firsts.get((each.key, *each.route[:-1]))):
                self.by_tensor[first].setdefault(tags.MEMBERS, {})[each.name] = list(each.route)

    def add_form(self, name: str, tensor: Any, parameter: torch.Tensor | None = None) -> None:
        if _is_like(tensor, parameter) or not is_dense(tensor) or is_subclass(tensor):
            return
        mesh = getattr(parameter, "device_mesh", None)
        if not isinstance(tensor, DTensor) or tensor.device_mesh == mesh:
            form = form_of(tensor, parameter)
        else:
            form = self._sharding_of(tensor) | ({} if parameter is None else {"own": True})
        if form:
            self.by_tensor[name][tags.FORM] = form

    def _sharding_of(self, tensor: DTensor) -> dict[str, Any]:
        """For a load that finds no live DTensor: a parameter to copy it from, or a single cut."""
        mesh, placement = tensor.device_mesh, tensor.placements[0]
        form: dict[str, Any] = {"like": self._examples.get((mesh, tensor.placements, tensor.shape))}
        if mesh.shape == (self._ranks,) and type(placement) in (ShardPlacement, Replicate):
            axis = (mesh.mesh_dim_names or [None])[0]
            form["cut"] = [mesh.device_type, axis, getattr(placement, "dim", None)]
        return form

    @cached_property
    def _examples(self) -> dict[object, str]:
        spread = [each for each in self._models.tensors[::-1] if isinstance(each.tensor, DTensor)]
        return {
            (m.tensor.device_mesh, m.tensor.placements, m.tensor.shape): m.names[0] for m in spread
        }


def _is_like(slot: Any, parameter: Any) -> bool:
    """As nearly all slots are. The training loop waits for this."""
    if type(slot) is DTensor and type(parameter) is DTensor:
        is_cut_alike = slot.placements == parameter.placements and slot.shape == parameter.shape
        return is_cut_alike and slot.device_mesh is parameter.device_mesh
    is_plain = type(slot) is torch.Tensor and type(parameter) is torch.nn.Parameter
    if not is_plain or slot.layout is not torch.strided:
        return False
    return bool(
        slot.is_cpu == parameter.is_cpu and slot.is_contiguous() and parameter.is_contiguous()
    )


def has_route(entry: Entry) -> bool:
    return bool(entry.route) and is_route(list(entry.route))
