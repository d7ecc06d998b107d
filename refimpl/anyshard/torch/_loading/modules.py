"""Load modules: in place where that is known to mean the same, and else through their own code."""

from __future__ import annotations

from collections.abc import Container, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from anyshard._documents.catalog import TensorInfo, gradient_name
from anyshard._job.job_names import SavedTensor
from anyshard.torch._live.modules import Models, ModelTensor
from anyshard.torch._live.placements import is_dense, placed_like
from anyshard.torch._live.values import HOST, torch_dtype
from anyshard.torch._loading.module_call import ModuleCall, take_own_buffer
from anyshard.torch._loading.targets import Targets, dtype_in, is_plain
from anyshard.torch._loading.values import SavedValues


class ModuleLoads:
    """Attributes:
    stand_ins: by a lazy parameter's id, a tensor with the shape that it will have.
    """

    def __init__(self, models: Models, targets: Targets, values: SavedValues) -> None:
        self.stand_ins: dict[int, torch.Tensor] = {}
        self._models, self._targets, self._plan = models, targets, targets.plan
        self._loads = [ModuleCall(state, targets, values) for state in models.states]
        self._saved = {id(each): self._saved_under(each) for each in models.tensors}
        self._given: dict[int, Any] = {}
        for each in models.tensors:
            if nn.parameter.is_lazy(each.tensor) and (found := self._saved[id(each)]):
                self._given[id(each)] = self._copy_for(each, found)
                self.stand_ins[id(each.tensor)] = self._given[id(each)]

    def add_entries(self, masters: Mapping[int, TensorInfo]) -> None:
        """`masters`: by a parameter's id, a float32 copy to load in place of its rounded value."""
        apart = {id(each) for load in self._loads for each in load.tensors_for_own_code()}
        for each in self._models.tensors:
            found, master = self._saved[id(each)], masters.get(id(each.parameter))
            if not found or id(each) in self._given:
                continue
            if master is not None and found[0][1].info.dtype != master.dtype:
                self._plan.passed_over.update(saved.info.name for _, saved in found)
                found = [(found[0][0], SavedTensor(master.name, {"": master}))]
            if id(each) in apart and is_dense(each.tensor):
                self._given[id(each)] = self._copy_for(each, found)
            else:
                self._given[id(each)] = self._targets.filled(*found[0], each.tensor)
                self._add_twins(found, self._given[id(each)])
            take_own_buffer(self._targets, found[0][1], self._given[id(each)])
        for load in self._loads:
            load.add_entries(self._given)

    def offer(self, unclaimed: Container[str]) -> None:
        for load in self._loads:
            load.offer(unclaimed)

    def _saved_under(self, each: ModelTensor) -> list[tuple[str, SavedTensor]]:
        found: dict[str, tuple[str, SavedTensor]] = {}
        for name in each.names:
            if (saved := self._plan.names.tensor(name)) is not None:
                found.setdefault(saved.name, (name, saved))
        return list(found.values())

    def _add_twins(self, found: list[tuple[str, SavedTensor]], tensor: Any) -> None:
        """A tie that was saved as two tensors gets both, and the load checks that they agree."""
        for name, saved in found[1:]:
            self._targets.filled(name, saved, tensor)

    def _copy_for(self, each: ModelTensor, found: list[tuple[str, SavedTensor]]) -> Any:
        """For a module's own code, which may resize it. A parameter's waits on the host."""
        (name, saved), live = found[0], each.tensor
        if not is_plain(saved):
            return self._targets.assembled(name, saved, live, live, in_place=False)
        is_lazy = nn.parameter.is_lazy(live)
        fits = not is_lazy and live.shape == saved.info.shape
        if isinstance(live, DTensor) and fits:
            tensor = self._targets.new(name, saved, live, live.dtype)
        else:
            device = HOST if each.parameter is live and not is_lazy else live.device
            is_cast = (fits or is_lazy) and (each.parameter is not None or self._plan.cast)
            dtype = live.dtype if is_cast else dtype_in(saved)
            tensor = torch.empty(saved.info.shape, dtype=dtype, device=device)
            self._targets.add(name, tensor, saved.info)
        if fits and saved.name in self._plan.grown and not live.is_meta:
            tensor.copy_(live)
            self._plan.own.add(name)
        self._add_twins(found, tensor)
        return tensor


def add_gradient(targets: Targets, names: list[str], parameter: torch.Tensor, given: Any) -> None:
    """For a checkpoint with pending gradients. A parameter that had none is left with none."""
    gradient = None
    if info := targets.plan.names.find_state(None, names, None):
        gradient = parameter.grad
        if gradient is None:
            dtype = getattr(parameter, "grad_dtype", parameter.dtype) or torch_dtype(info.dtype)
            gradient = torch.empty_like(
                given if nn.parameter.is_lazy(parameter) else parameter, dtype=dtype
            )
        targets.add(gradient_name(names[0]), placed_like(given, gradient), info)
    targets.plan.afterwards.append(partial(setattr, parameter, "grad", gradient))
