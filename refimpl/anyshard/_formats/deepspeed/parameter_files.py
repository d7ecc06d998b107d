"""What an export puts under zero/: for each trained parameter its master, moments and step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anyshard import _dtypes
from anyshard._documents.catalog import Optimizer, ParameterGroup, TensorInfo
from anyshard._documents.tags import CLASS_KEY, MASTER_SLOT, PART
from anyshard._errors import list_some, option
from anyshard._formats.deepspeed.expert_names import count_experts, place_of
from anyshard._formats.deepspeed.experts import unfold_groups
from anyshard._formats.deepspeed.universal import COMMON_FILE, CUT, CUT_KEYS, MASTER_FILE, STEP_FILE
from anyshard._formats.importing.markers import is_inside
from anyshard._formats.pytorch.inert import Global, Instance
from anyshard._formats.pytorch.saving import ZEROS, SmallTensor, StreamedTensor
from anyshard._sources.adapted import AdaptedSource, is_float
from anyshard._sources.problems import refused, report
from anyshard._sources.source import Source

_FLOAT32 = _dtypes.named("float32")
_SUB_PARAMETERS = "deepspeed.checkpoint.universal_checkpoint.SubparamShape"
_HALVES = ("torch.float16", "torch.bfloat16")


class ParameterFiles:
    """Attributes:
    groups: as DeepSpeed has them.
    files: the content of each, by its path.
    source: what their tensors, and all of the given source's, are read from.
    written: the names of the optimizer's tensors that they hold.
    step: the highest step count.
    """

    def __init__(self, source: Source) -> None:
        self._catalog = catalog = source.catalog
        self.source = AdaptedSource(source, catalog, catalog.tensors)  # It casts to what is asked.
        self.files: dict[str, Any] = {}
        self.written: set[str] = set()
        self._label, self._optimizer = self._only_optimizer()
        self.groups, self._ep_size = unfold_groups(self._named_groups(), catalog.values)
        self._counts = count_experts(catalog.tensors)
        if any(count % self._ep_size for count in self._counts.values()):
            raise refused(f"its experts cannot be shared equally among {self._ep_size} ranks")
        self.step = max(map(self._add_group, self.groups))
        if self._counts:
            report(f"DeepSpeed must load these experts with ep_size={self._ep_size}")

    @property
    def counts_in_python(self) -> bool:
        """DeepSpeed's own optimizers do, which a setting gives away. PyTorch's count in tensors."""
        return any("bias_correction" in group.hyperparameters for group in self.groups)

    def _only_optimizer(self) -> tuple[str | None, Optimizer]:
        labels = {*self._catalog.optimizers, *(label for label, _ in self._catalog.slots)}
        if len(labels) > 1:
            cause = f"DeepSpeed has one optimizer, not {list_some(sorted(map(str, labels)))}"
            raise refused(f"{cause}; leave the others out with " + option("exclude"))
        label = next(iter(labels), None)
        return label, self._catalog.optimizers.get(label or "", Optimizer())

    def _named_groups(self) -> dict[str, ParameterGroup]:
        """With each member under its tensor's own name."""
        catalog, groups = self._catalog, dict(self._optimizer.groups)
        if not any(group.parameters for group in groups.values()):
            if len(groups) > 1:
                raise refused("the optimizer's groups have no members, and DeepSpeed needs them")
            weights = [i for i in catalog.tensors.values() if i.role == "parameter"]
            names = [i.name for i in weights if i.trainable is not False and is_float(i.dtype)]
            names = [name for name in names if self._slots_of(name)] or names
            only = next(iter(groups.values()), ParameterGroup(()))
            groups = {"0": replace(only, parameters=names)}
        seen: set[str] = set()
        for key, group in groups.items():
            names = [self._parameter(name).name for name in group.parameters]
            groups[key] = replace(
                group, parameters=[*dict.fromkeys(n for n in names if n not in seen)]
            )
            seen.update(names)
        if not seen:
            raise refused("it has no parameters that DeepSpeed could train")
        for _, parameter in catalog.slots:
            if (name := self._parameter(parameter or "").name) not in seen:
                raise refused("it has optimizer state, and is in no group", name)
        if not catalog.slots:
            report("it has no optimizer state; load it with load_optimizer_states=False")
        return groups

    def _parameter(self, name: str) -> TensorInfo:
        info = self._catalog.find(name)
        if info is None or info.role != "parameter":
            raise refused("the optimizer has it, and the model has no such parameter", name)
        if not is_float(info.dtype) or PART in info.attributes:
            raise refused("DeepSpeed trains only plain tensors of floats", name)
        _check_file_name(info.name, info.name)
        return info

    def _slots_of(self, name: str) -> dict[str, TensorInfo]:
        held = (self._catalog.slots.get((self._label, n), {}) for n in self._catalog.names_of(name))
        return next(filter(None, held), {})

    def _add_group(self, group: ParameterGroup) -> int:
        """ZeRO has one flat buffer for it, so all its members have the same slots and one step."""
        steps = {
            name: step for name in group.parameters if (step := self._step_of(name)) is not None
        }
        step = max(steps.values(), default=0)
        if behind := [name for name, own in steps.items() if own != step]:
            report(f"DeepSpeed has one step for each group, so {list_some(behind)} get step {step}")
        slots = dict.fromkeys(slot for name in group.parameters for slot in self._slots_of(name))
        counter = step if self.counts_in_python else SmallTensor(np.array(step, np.float32))
        rows: dict[str, dict[int | None, str]] = {}
        for name in group.parameters:
            rank, local = place_of(name, self._counts, self._ep_size)
            rows.setdefault(local, {})[rank if self._ep_size > 1 else None] = name
        for local, by_rank in rows.items():
            if by_rank.keys() not in ({None}, set(range(self._ep_size))):
                raise refused("not every rank has this expert's counterpart in its group", local)
            names = [by_rank[rank] for rank in sorted(by_rank, key=lambda rank: rank or 0)]
            for slot in {MASTER_SLOT: None} | slots:
                file = MASTER_FILE if slot == MASTER_SLOT else f"{slot}.pt"
                if slot != MASTER_SLOT:
                    _check_file_name(file, local)
                self.files[f"{local}/{file}"] = self._slot_file(names, slot)
            if slots.keys() - {MASTER_SLOT}:
                self.files[f"{local}/{STEP_FILE}"] = counter
        return step

    def _step_of(self, name: str) -> int | None:
        states = (self._optimizer.state.get(each, {}) for each in self._catalog.names_of(name))
        step = next(filter(None, states), {}).get("step")
        return int(step) if isinstance(step, int | float) else None

    def _slot_file(self, names: Sequence[str], slot: str) -> dict[str, Any]:
        parts = tuple([self._in_float32(name, slot) for name in names])
        if len(parts) > 1:
            if len({part.shape for part in parts}) > 1:
                raise refused("the experts of its layer differ in shape", names[0])
            # Each rank looks under its own name for an expert, and takes the row of its rank.
            stacked = StreamedTensor((len(parts), *parts[0].shape), parts)
            return {"param": stacked, "is_expert_param": True, "ep_num_experts": len(parts)}
        cut = self._catalog.tensors[names[0]].attributes.get(CUT)
        kept = {key: cut[key] for key in CUT_KEYS if key in cut} if isinstance(cut, dict) else {}
        kept = {key: as_object(held, _SUB_PARAMETERS) or held for key, held in kept.items()}
        return kept | {"param": StreamedTensor(parts[0].shape, parts)}

    def _in_float32(self, name: str, slot: str) -> TensorInfo:
        """Without a master it is the weight. A parameter that was never stepped gets zeros."""
        weight, slots = self._catalog.tensors[name], self._slots_of(name)
        if slot != MASTER_SLOT and slot not in slots:
            if slots.keys() - {MASTER_SLOT}:
                raise refused(f"it has no {slot!r}, and others in its group do", name)
            return TensorInfo(ZEROS, weight.shape, _FLOAT32, None)
        info = slots.get(slot, weight)
        if info.shape != weight.shape or not is_float(info.dtype) or PART in info.attributes:
            raise refused("ZeRO holds only floats, in the shape of their parameter", info.name)
        self.written.add(info.name)
        return replace(info, dtype=_FLOAT32)


def as_object(described: Any, kind: str) -> Instance | None:
    """A pickled object, from its import. DeepSpeed runs its pickles, so only `kind` passes."""
    if not isinstance(described, dict) or described.get(CLASS_KEY) != kind:
        return None
    state = dict(held) if isinstance(held := described.get("state"), dict) else {}
    if state.get("dtype") in _HALVES:
        state["dtype"] = Global(*state["dtype"].split("."))
    return Instance(Global(*kind.rsplit(".", 1)), state=state)


def _check_file_name(name: str, tensor: str) -> None:
    if not is_inside(name) or "/" in name or name in (".", COMMON_FILE, MASTER_FILE, STEP_FILE):
        raise refused(f"{name!r} cannot be a name in the folder zero/", tensor)
