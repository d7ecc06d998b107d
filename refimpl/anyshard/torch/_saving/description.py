"""From a job's live objects to the Shards, optimizers and values of one rank's part."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from anyshard._devices import torch_intake
from anyshard._devices.device import Access
from anyshard._documents.catalog import gradient_name, slot_name
from anyshard._documents.tags import KEY_ATTRIBUTE, MODEL, PER_RANK_ATTRIBUTE, TreePath
from anyshard._dtypes import Array
from anyshard._errors import Code, Error, blame
from anyshard._job.framework import Described
from anyshard._job.ownership import Layouts, RankShare, ReplicaSets, find_replica_sets, name_groups
from anyshard._state.snapshot import SnapshotBuffer
from anyshard.torch._live.entries import Entries, Entry, JobState, attributes_for, join_name
from anyshard.torch._live.modules import Models, ModelTensor
from anyshard.torch._live.optimizers import LiveOptimizer, OptimizerRecord
from anyshard.torch._live.placements import Placements, local_tensor
from anyshard.torch._live.values import Keep, to_value
from anyshard.torch._saving.overlap import Overlap
from anyshard.torch._team import TorchTeam

BUFFER_RULES = ("same", "first", "per_rank")
_QUICK_DTYPES = (torch.float32, torch.float16)


class JobDescription:
    """Making one reads the live objects. All else can happen later, and on another thread."""

    def __init__(
        self,
        team: TorchTeam,
        state: JobState,
        buffers: str | None,
        gradients: bool,
        *,
        overlap: bool,
    ) -> None:
        if buffers not in (None, *BUFFER_RULES):
            raise Error(Code.INVALID_ARGUMENT, f"buffers is one of {BUFFER_RULES}, not {buffers!r}")
        self._team, self._placements = team, Placements(team)
        self._layouts = Layouts(team.size)
        self._tensors: dict[str, RankShare] = {}
        self._details: dict[str, dict[str, Any]] = {}
        self._stepped: dict[str, torch.Tensor] = {}
        self._from_first_rank: set[str] = set()
        self._values: dict[str, Any] = {}
        self._rank_values: dict[str, Any] = {}

        entries = Entries(state)
        models = Models(entries)
        if gradients:
            models.check_gradients_are_visible()
        for each in models.tensors:
            self._add_model_tensor(each, buffers, gradients)
        for module in models.states:
            for key, name in module.values.items():
                self._add_value(name, module.state_dict[key], per_rank=False)
        self._records = [OptimizerRecord(LiveOptimizer(e, models)) for e in entries.optimizers]
        for record in self._records:
            record.live.check_is_within(team.global_ranks)
            for parameter, slot, tensor in record.slots:
                optimizer = record.live.name
                name = slot_name(parameter, slot, optimizer)
                self._add(name, tensor, parameter=parameter, slot=slot, optimizer=optimizer)
                self._stepped[name] = tensor
        for entry in entries.tensors:
            role = "parameter" if entry.key == MODEL else "other"
            self._add(entry.name, entry.item, role=role, attributes=attributes_for(entry.key))
        for entry in entries.objects:
            keep = None if entry.per_rank else partial(self._keep, entry)
            self._add_value(entry.name, entry.item.state_dict(), entry.per_rank, keep)
        for entry in entries.values:
            self._add_value(entry.name, entry.item, entry.per_rank)
        self._wants_overlap = overlap
        self._overlap: Overlap | None = None

    def snapshot(
        self, buffer: SnapshotBuffer, threads: int, skipped: Container[str]
    ) -> Callable[[], None]:
        now = {name: held.array for name, held in self._tensors.items() if name not in skipped}
        # A captured step is replayed with no call to the hook that would make it wait.
        groups = (group for record in self._records for group in record.live.groups)
        if not self._wants_overlap or any(each.settings[0].get("capturable") for each in groups):
            self._replace_with_copies(buffer.copy, threads, now)
            return lambda: None
        with torch.no_grad():
            self._overlap = overlap = Overlap({n: t for n, t in self._stepped.items() if n in now})
        now = {name: tensor for name, tensor in now.items() if name not in overlap.late}
        self._replace_with_copies(buffer.copy, threads, now)
        return partial(
            overlap.copy, partial(self._replace_with_copies, buffer.add, threads), threads
        )

    def started(self) -> None:
        if self._overlap is not None:
            self._overlap.hold_the_step()

    def agree(self) -> Described:
        """Learn from the other ranks who else has each tensor and each parameter group."""
        groups = {record.live.name: record.claims() for record in self._records}
        claims = [self._layouts.claims(self._tensors), groups]
        found, group_names = self._team.meet("start", claims, _combined)
        copies: dict[str, ReplicaSets] = {}
        for ranks, names in found:
            copies.update(dict.fromkeys(names, tuple(map(tuple, ranks))))
        shards = {}
        for name, held in self._tensors.items():
            own, details = copies.get(name, ()), self._details[name]
            if details.get("role") == "gradient" and own != copies.get(details["parameter"], ()):
                cause = "only some replicas of its parameter have it; call average_gradients()"
                raise Error(Code.DISAGREEMENT, cause, tensor=name)
            if name in self._from_first_rank:
                details = details | {"source_rank": own[0][0] if own else 0}
            shards[name] = self._layouts.shard(held, own, **details)
        optimizers = {r.live.name: r.named(group_names[r.live.name]) for r in self._records}
        return Described(shards, optimizers, self._values, self._rank_values)

    def _replace_with_copies(
        self, copy: Callable[..., list[Array]], threads: int, tensors: Mapping[str, torch.Tensor]
    ) -> dict[str, Array]:
        arrays = [(name, _as_numpy(tensor)) for name, tensor in tensors.items()]
        copies = dict(zip(tensors, copy(arrays, threads), strict=True))
        for name, array in copies.items():
            self._tensors[name] = RankShare(array, *self._tensors[name][1:])
        return copies

    def _add_model_tensor(self, each: ModelTensor, buffers: str | None, gradients: bool) -> None:
        (name, *aliases), tensor, attributes = each.names, each.tensor, attributes_for(each.key)
        if each.is_parameter:
            trainable = tensor.requires_grad
            self._add(name, tensor, trainable=trainable, aliases=aliases, attributes=attributes)
            self._stepped[name] = tensor
            if gradients and tensor.grad is not None:
                details = {"role": "gradient", "parameter": name, "attributes": attributes}
                self._add(gradient_name(name), tensor.grad, **details)
            return
        rule = buffers or ("first" if each.follows_first_rank else "same")
        if rule != "same":
            self._from_first_rank.add(name)
        if rule == "per_rank" and local_tensor(tensor) is tensor:
            attributes |= {PER_RANK_ATTRIBUTE: True}
            self._add_value(name, tensor, per_rank=True)
        self._add(name, tensor, role="buffer", aliases=aliases, attributes=attributes)

    def _keep(self, entry: Entry, path: TreePath, tensor: torch.Tensor) -> str:
        name = join_name(entry.name, *path)
        self._add(name, tensor, role="other", attributes={KEY_ATTRIBUTE: entry.key})
        return name

    def _add(self, name: str, tensor: torch.Tensor, **details: Any) -> None:
        if name in self._tensors:
            raise Error(
                Code.INVALID_ARGUMENT, "the state has two tensors of this name", tensor=name
            )
        with blame(tensor=name):
            self._tensors[name], self._details[name] = self._placements.share_of(tensor), details

    def _add_value(self, name: str, value: Any, per_rank: bool, keep: Keep | None = None) -> None:
        if name in self._values or name in self._rank_values:
            raise Error(Code.INVALID_ARGUMENT, f"the state has two values named {name!r}")
        with blame(tensor=name):
            (self._rank_values if per_rank else self._values)[name] = to_value(value, keep)


def _as_numpy(tensor: torch.Tensor) -> Any:
    """A view, for the tensors that a snapshot can then take by its quickest way."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if is_plain and torch_intake.is_on_host(tensor) and tensor.dtype in _QUICK_DTYPES:
        try:
            return torch_intake.as_array(tensor, Access.READ)
        except Error:  # The snapshot then refuses it by name.
            pass
    return tensor


def _combined(claims: list[Any]) -> list[Any]:
    optimizers = dict.fromkeys(name for _, groups in claims for name in groups)

    def groups_of(name: str) -> Iterator[Any]:
        return (groups[name] for _, groups in claims if name in groups)

    return [
        find_replica_sets([tensors for tensors, _ in claims]),
        {name: name_groups(groups_of(name)) for name in optimizers},
    ]
