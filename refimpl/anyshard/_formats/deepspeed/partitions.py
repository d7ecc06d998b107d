"""One rank's optimizer file: its partition of each flat buffer, for each slot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anyshard._documents.catalog import Optimizer
from anyshard._documents.tags import MASTER_SLOT
from anyshard._formats.importing.inventory import as_step, as_values, tensors_in
from anyshard._formats.pytorch.allow_list import TensorView
from anyshard._formats.pytorch.inert import expect, expect_count, get, get_all
from anyshard._formats.pytorch.optimizers import optimizer_of
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import Saved
from anyshard._sources.problems import as_source, malformed, unsupported

_MASTERS_3, _INNER_3 = "fp32_flat_groups", "optimizer_state_dict"
_MASTERS, _INNER = "single_partition_of_fp32_groups", "base_optimizer_state"
_GAPS = "param_alignment_paddings"
_STRUCTURE = {
    *(_GAPS, _MASTERS, _MASTERS_3, _INNER, _INNER_3, "param_groups", "partition_count"),
    *("group_paddings", "param_slice_mappings", "base_optimizer_state_step"),
}


@dataclass(frozen=True)
class Partitions:
    """What one rank saved of the optimizer.

    Attributes:
        slots: for each flat buffer, this rank's tensors by slot.
        scalars: for each flat buffer, the rest of its state, such as the step.
        groups: `param_groups`, whose "params" are the numbers of flat buffers.
    """

    saved: Saved
    fields: dict[Any, Any]
    slots: list[dict[str, TensorView]]
    scalars: list[dict[str, Any]]
    groups: list[dict[Any, Any]]

    @property
    def is_stage_3(self) -> bool:
        return _MASTERS_3 in self.fields

    @property
    def rank_counts(self) -> list[int]:
        """For each flat buffer, the number of ranks that it is cut over."""
        with as_source(self.saved.path):
            if self.fields.get("ds_zero_partition_groups"):
                raise unsupported("its groups have ranks of their own, as with AutoEP")
            count = get(self.fields, "partition_count", object)
            counts = count if isinstance(count, list) else [count] * len(self.slots)
            if len(counts) != len(self.slots):
                raise malformed("'partition_count' does not fit its flat buffers")
            return [expect_count(each, "'partition_count'") for each in counts]

    def gaps(self, number: int, parameter_count: int) -> list[int]:
        """The padding after each parameter of a flat buffer, in stages 1 and 2."""
        if _GAPS not in self.fields:
            return [0] * parameter_count
        with as_source(self.saved.path):
            listed = get_all(self.fields, _GAPS, list)
            if len(listed) != len(self.slots) or len(listed[number]) != parameter_count:
                raise malformed("its parameters are not the model file's; it is from another save")
            return [expect_count(gap, "a padding") for gap in listed[number]]

    def values(self) -> dict[str, Any]:
        """What the ZeRO wrapper keeps for itself, such as the loss scaler."""
        kept = {key: value for key, value in self.fields.items() if key not in _STRUCTURE}
        tree: dict[str, Any] = to_plain_tree(kept, self.saved)
        return tree

    def optimizer(
        self, flat_buffers: Sequence[Sequence[str]], state: dict[str, dict[str, Any]]
    ) -> Optimizer:
        with as_source(self.saved.path):
            members = []
            for group in self.groups:
                numbers = get_all(group, "params", int)
                if not all(0 <= number < len(flat_buffers) for number in numbers):
                    raise malformed("a group has a flat buffer that the model file does not list")
                if len(set(numbers)) < len(numbers):
                    raise malformed("a group has a flat buffer twice")
                members.append([name for number in numbers for name in flat_buffers[number]])
            return optimizer_of(self.groups, members, state)


def read_partitions(saved: Saved, fields: Any, buffer_count: int) -> Partitions:
    """From `optimizer_state_dict`, or what a Universal Checkpoint keeps of it."""
    with as_source(saved.path):
        stage_3 = _MASTERS_3 in expect(fields, dict, "the optimizer's state")
        inner = fields.get(_INNER_3 if stage_3 else _INNER, fields)
        if isinstance(inner, list):  # `elastic_checkpoint` saves no hyperparameters.
            states = dict(enumerate(inner))
            groups = [{"params": [number]} for number in states]
        else:
            states = expect(expect(inner, dict, "the state").get("state", {}), dict, "'state'")
            groups = to_plain_tree(get_all(inner, "param_groups", dict), saved)
        slots: list[dict[str, TensorView]] = [{} for _ in range(buffer_count)]
        scalars: list[dict[str, Any]] = [{} for _ in range(buffer_count)]
        if stage_3 or _MASTERS in fields:
            masters = get_all(fields, _MASTERS_3 if stage_3 else _MASTERS, TensorView)
            if len(masters) != buffer_count:
                raise malformed(
                    f"it has {len(masters)} flat buffers and the model file {buffer_count};"
                    " they are from different saves"
                )
            slots = [{MASTER_SLOT: master} for master in masters]
        for number, entries in states.items():
            if expect_count(number, "a flat buffer's number") >= buffer_count:
                raise malformed("it has state for a flat buffer that the model file does not list")
            if "base_optimizer_state_step" in fields:
                scalars[number]["step"] = _scalar(
                    "step", fields["base_optimizer_state_step"], saved
                )
            for key, held in expect(entries, dict, "a flat buffer's state").items():
                if isinstance(held, TensorView) and held.shape and key != "step":
                    slots[number][expect(key, str, "a slot's name")] = held
                else:
                    scalars[number][expect(key, str, "a slot's name")] = _scalar(key, held, saved)
        return Partitions(saved, fields, slots, scalars, groups)


def _scalar(key: str, held: Any, saved: Saved) -> Any:
    tree = to_plain_tree(held, saved)
    if isinstance(tree, dict | list | tuple) and any(tensors_in(tree)):
        raise unsupported(f"the optimizer's state {key!r} is not a flat tensor")
    return as_step(tree) if key == "step" else as_values(tree)
