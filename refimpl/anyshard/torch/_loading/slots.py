"""One parameter's optimizer state, in the tensors that a load will fill."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from anyshard._documents import tags
from anyshard._documents.catalog import Optimizer, TensorInfo, slot_name
from anyshard._documents.tags import MASTER_SLOT, TreePath, origin_of
from anyshard._job.imported_values import Retagger
from anyshard._job.job_names import SavedTensor
from anyshard._job.rebuilding import LiveTree
from anyshard._job.saved_trees import saved_state
from anyshard._state.matching import mismatch
from anyshard.torch._live.forms import has_form, new_like
from anyshard.torch._live.optimizers import GroupMember, LiveGroup, LiveOptimizer
from anyshard.torch._live.placements import is_dense, is_tensor, local_tensor, placed_like
from anyshard.torch._live.subclasses import is_composite
from anyshard.torch._live.values import HOST, dtype_named, torch_dtype
from anyshard.torch._loading.targets import Targets, dtype_in, form_in, is_plain
from anyshard.torch._loading.values import SavedValues

# What the step of each of PyTorch's own reads. An import does not say which one wrote it.
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_NEEDED = {
    **dict.fromkeys(("Adam", "AdamW", "RAdam", "SparseAdam"), _MOMENTS),
    **dict.fromkeys(("SGD", "Muon"), ("momentum_buffer",)),
    "Adadelta": ("step", "square_avg", "acc_delta"),
    "Adafactor": ("step",),
    "Adagrad": ("step", "sum"),
    "Adamax": ("step", "exp_avg", "exp_inf"),
    "ASGD": ("step", "eta", "mu", "ax"),
    "LBFGS": ("func_evals", "n_iter"),
    "NAdam": (*_MOMENTS, "mu_product"),
    "RMSprop": ("step", "square_avg"),
    "Rprop": ("step", "prev", "step_size"),
}


class SlotTargets:
    """Attributes:
    name, saved: the optimizer in the checkpoint that `live` is to get.
    masters: by a parameter's id, the float32 copy to load in place of its rounded value.
    """

    def __init__(
        self,
        live: LiveOptimizer,
        name: str,
        targets: Targets,
        values: SavedValues,
        stand_ins: Mapping[int, torch.Tensor],
    ) -> None:
        self.masters: dict[int, TensorInfo] = {}
        self.live, self.name, self._stand_ins = live, name, stand_ins
        self._targets, self._values, self._plan = targets, values, targets.plan
        self.saved = self._plan.saved.optimizers.get(name, Optimizer())
        self._is_stock = live.kind.__module__.startswith("torch.optim.")
        self.is_native = tags.FROM_TORCH in self.saved.attributes
        self._step_form = origin_of(self.saved).get("step")
        self._taken: set[object] = set()

    def model_of(self, member: GroupMember) -> torch.Tensor:
        return self._stand_ins.get(id(member.parameter), member.parameter)

    def state_for(self, group: LiveGroup, member: GroupMember, name: str) -> dict[str, Any]:
        """`name` is the parameter's in the checkpoint."""
        value, slots = saved_state(self._plan, self.name, name, by_slot=True)
        model = self.model_of(member)
        # PyTorch's own optimizers keep no master copy, and want slots of the parameter's dtype.
        if self._is_stock and MASTER_SLOT in slots:
            del value[MASTER_SLOT]
            self._plan.passed_over.add((master := slots[MASTER_SLOT].info).name)
            if (torch_dtype(master.dtype), master.shape) == (model.dtype, model.shape):
                self.masters[id(member.parameter)] = master
        if self._step_form == "group" and not self._counts_in_tensors():
            value.pop("step", None)  # The import has copied it here, for those that want it.
        if not member.is_ours or not value:
            return {}
        self._check_is_whole(member, value)
        present = LiveTree(group.stepper.optimizer.state.get(member.parameter))

        def fetch(path: TreePath, slot: str) -> Any:
            if slot not in slots:
                raise mismatch(f"its optimizer state lacks the tensor {slot!r:.80}")
            own = slot_name(member.names[0], slot, self.live.name)
            return self._tensor(own, slots[slot], member, present.at(path))

        if all(type(each) is int or slot in slots for slot, each in value.items()):  # as for Adam
            state = {k: fetch((k,), k) if k in slots else each for k, each in value.items()}
        else:
            options = {"fetch": fetch, "device": model.device}
            state = self.rebuilt(member.names[0], value, present, **options) or {}
        if "step" in state and "step" not in slots:
            state["step"] = self._step(state["step"], model, group.settings)
        for slot, new in state.items():  # A captured step goes on using the live tensor.
            old = present.at((slot,))
            if slot not in slots and type(old) is torch.Tensor and self._can_refill(old, new):
                self._plan.afterwards.append(partial(old.copy_, new))
                state[slot] = old
        return state

    def rebuilt(self, name: str, value: Any, live: Any, **options: Any) -> Any:
        """A step would fail on a dict that an import has left in the place of an object."""

        def unknown(path: TreePath, kind: str) -> None:
            cause = f"optimizer {self.live.name!r} had a {kind} in its state, which only a pickle"
            self._plan.refuse(f"{cause} can hold; have its state_dict give plain data", name)

        if not self.is_native:
            root = live.root if isinstance(live, LiveTree) else live
            root = {k: v for k, v in root.items() if k in value} if isinstance(root, dict) else root
            value = Retagger(is_tensor, lambda _: None, True, unknown).retagged(value, root)
        return self._values.rebuilt(name, value, live, **options)

    def _check_is_whole(self, member: GroupMember, state: Mapping[str, Any]) -> None:
        if self._is_stock and not self.is_native:
            needed = _NEEDED.get(self.live.labels[0], ()) if state.keys() - {"step"} else ()
            if self.live.labels[0] == "Adafactor" and "row_var" not in state:
                needed = (*needed, "variance")
            lacking = [slot for slot in needed if slot not in state]
            self._plan.missing += [slot_name(member.names[0], s, self.live.name) for s in lacking]

    def _tensor(self, name: str, saved: SavedTensor, member: GroupMember, old: Any) -> Any:
        model, targets = self.model_of(member), self._targets
        if not is_plain(saved):
            placed = member.placed and replace(member.placed, shape=self._whole_shape(member))
            return targets.assembled(name, saved, placed or model, old, in_place=True)
        dtype, shape, form = dtype_in(saved), saved.info.shape, form_in(saved)
        if "uncut" in form and local_tensor(model).shape != shape:
            cause = "it was a plain tensor on a mesh that cut nothing, so it may be the shard's own"
            self._plan.refuse(f"{cause} or the whole parameter's; load it on such a mesh", name)
        is_scalar = not shape and bool(model.ndim)
        converts = self._is_stock and (self._plan.cast or not self.is_native) and not is_scalar
        if converts and dtype.is_floating_point and model.is_floating_point():
            dtype = model.dtype
        if member.placed is not None and shape == self._whole_shape(member):
            shape = tuple(model.shape)
        if is_dense(old) and (old.shape, old.dtype) == (shape, dtype):
            is_usable = not is_composite(local_tensor(old)) and has_form(old, model, form)
            if is_usable and self._is_free(old):
                targets.add(name, placed_like(member.placed, old), saved.info)
                return old
        if member.placed is None and not (is_scalar and not self.is_native):
            return targets.new(name, saved, model, dtype)
        tensor = new_like(model, shape, dtype, {**form, "plain": True})
        targets.add(name, placed_like(member.placed, tensor), saved.info)
        return tensor

    def _whole_shape(self, member: GroupMember) -> tuple[int, ...] | None:
        assert member.placed is not None
        if member.placed.shape is not None:
            return tuple(member.placed.shape)
        saved = self._plan.names.tensor(member.names[0])
        return None if saved is None else saved.info.shape

    def _step(self, value: Any, model: torch.Tensor, settings: Mapping[str, Any]) -> Any:
        device = model.device if settings.get("fused") or settings.get("capturable") else HOST
        dtype = self.saved.attributes.get(tags.STEP_DTYPE)
        if dtype is None and not self.is_native and self._counts_in_tensors():
            dtype = "float32"
        if dtype is None or not isinstance(value, int | float):
            return value
        return torch.tensor(
            [value] if self._step_form == "vector" else value,
            dtype=dtype_named(dtype),
            device=device,
        )

    def _can_refill(self, old: torch.Tensor, new: Any) -> bool:
        is_alike = isinstance(new, torch.Tensor) and (old.shape, old.dtype) == (
            new.shape,
            new.dtype,
        )
        return is_alike and self._is_free(old)

    def _is_free(self, old: torch.Tensor) -> bool:
        """Parameters may share a tensor, and then only the first can have it."""
        is_plain_tensor = type(old) is torch.Tensor and old.numel()
        place = (old.device, old.data_ptr()) if is_plain_tensor else id(old)
        is_free = place not in self._taken and not old.is_inference()
        self._taken.add(place)
        return is_free

    def _counts_in_tensors(self) -> bool:
        return self.live.kind is not torch.optim.SparseAdam and any(
            kind.__module__.startswith("torch.optim.") and kind is not torch.optim.Optimizer
            for kind in self.live.kind.__mro__
        )
