"""From a job's live objects to the Shards, optimizers and values of one rank's part."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from anyshard._documents import tags
from anyshard._documents.catalog import gradient_name, slot_name
from anyshard._documents.tags import KEY_ATTRIBUTE, MODEL, TreePath
from anyshard._documents.values import decode, encode, encode_named
from anyshard._errors import Code, Error, blame
from anyshard._job.framework import Described
from anyshard._job.ownership import Layouts, ReplicaSets, find_replica_sets, name_groups
from anyshard._state.shards import Shard
from anyshard._state.snapshot import SnapshotBuffer
from anyshard.torch._live.entries import Entries, Entry, JobState, attributes_for, join_name
from anyshard.torch._live.modules import Models, ModelTensor, ModuleState
from anyshard.torch._live.optimizers import GroupMember, LiveOptimizer
from anyshard.torch._live.placements import (
    EMPTY_SHARD,
    Placements,
    is_dense,
    local_tensor,
    placed_like,
)
from anyshard.torch._live.pretrained import record_of
from anyshard.torch._live.values import Keep, to_value
from anyshard.torch._saving.hints import Hints, has_route
from anyshard.torch._saving.holdings import Holdings
from anyshard.torch._saving.optimizer_record import OptimizerRecord
from anyshard.torch._saving.overlap import Overlap
from anyshard.torch._team import TorchTeam

BUFFER_RULES = ("same", "first", "per_rank")
_MOST_INLINE_BYTES = 2**16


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
        self._team, self._buffers, self._gradients = team, buffers, gradients
        self._held = Holdings(Placements(team))
        self._stepped: dict[str, torch.Tensor] = {}
        self._from_first_rank: set[str] = set()
        self._records: list[OptimizerRecord] = []
        self._values: dict[str, Any] = {}
        self._rank_values: dict[str, Any] = {}
        self._own_if_unlike: list[str] = []  # values that no PerRank can be put around

        entries = Entries(state)
        models = Models(entries)
        self._hints = Hints(models, team.size)
        if gradients:
            models.check_gradients_are_visible()
        for each in models.tensors:
            self._add_model_tensor(each)
        for each in models.with_gradients() if gradients else ():
            self._add_gradient(each.names[0], each.parameter, each.tensor, attributes_for(each.key))
        for module in models.states:
            self._add_module_values(module)
        self._hints.add_unsaved_buffers()
        for entry in entries.optimizers:
            self._add_optimizer(LiveOptimizer(entry, models))
        for entry in models.loose:
            self._add_loose_tensor(entry)
        for entry in entries.objects:
            self._add_object(entry, entry.item.state_dict())
        for entry in entries.values:
            self._add_value(entry.name, entry.item, entry.per_rank)
        self._hints.add_members(models.loose, entries.values)
        self._record = record_of(models)
        self._wants_overlap = overlap
        self._overlap: Overlap | None = None

    def snapshot(
        self, buffer: SnapshotBuffer, threads: int, skipped: Container[str]
    ) -> Callable[[], None]:
        now = {name for name in self._held.by_name if name not in skipped}
        # A captured step is replayed with no call to the hook that would make it wait.
        groups = (group for record in self._records for group in record.live.groups)
        if not self._wants_overlap or any(each.settings.get("capturable") for each in groups):
            self._held.replace_with_copies(buffer.copy, threads, now)
            return lambda: None
        with torch.no_grad():
            stepped = {n: t for n, t in self._stepped.items() if n in now and is_dense(t)}
            self._overlap = overlap = Overlap(stepped)
        self._held.replace_with_copies(buffer.copy, threads, now - overlap.late.keys())
        return partial(
            overlap.copy, partial(self._held.replace_with_copies, buffer.add, threads), threads
        )

    def started(self) -> None:
        if self._overlap is not None:
            self._overlap.hold_the_step()

    def agree(self) -> Described:
        """Learn from the other ranks who else has each tensor and each parameter group."""
        layouts = Layouts(self._team.size, self._team.rank)
        extras = encode_named({name: self._values[name] for name in self._own_if_unlike})
        claims = [
            layouts.claims(self._held.claims()),
            {record.live.name: record.claims() for record in self._records},
            {name: encode(hints) for name, hints in self._hints.by_tensor.items()},
            self._held.by_shard(),
            self._held.fingerprints()
            | {n: zlib.crc32(repr(v).encode()) for n, v in extras.items()},
            self._record,
            tags.HUGGINGFACE_FILES in self._values,
        ]
        found, group_names, hints, record, apart = self._team.meet("start", claims, _combined)
        self._values |= {tags.HUGGINGFACE_FILES: record} if record else {}
        self._held.store_by_shard(apart)
        self._rank_values |= {name: self._values.pop(name) for name in apart if name in extras}
        copies: dict[str, ReplicaSets] = {}
        for ranks, names in found:
            copies.update(dict.fromkeys(names, tuple(map(tuple, ranks))))
        shards = {name: self._shard(name, layouts, copies, hints) for name in self._held.by_name}
        optimizers = {r.live.name: r.named(group_names[r.live.name]) for r in self._records}
        return Described(shards, optimizers, self._values, self._rank_values)

    def _shard(
        self,
        name: str,
        layouts: Layouts,
        copies: Mapping[str, ReplicaSets],
        hints: Mapping[str, Any],
    ) -> Shard | list[Shard]:
        held = self._held.by_name[name]
        own, details = copies.get(name, ()), held.details
        if held.shard_of and held.is_by_shard:
            own = layouts.sharers(held.shard_of, copies.get(f"{held.whole}[]", ()))
            own = ((self._team.rank,),) if EMPTY_SHARD in name else own
        parameter = details["parameter"] if details.get("role") == "gradient" else None
        if parameter in self._held.by_name and own != copies.get(parameter, ()):
            cause = "only some replicas of its parameter have it; call average_gradients()"
            raise Error(Code.DISAGREEMENT, cause, tensor=name)
        if held.whole in self._from_first_rank and not held.shares[0].is_placed:
            details = details | {"source_rank": own[0][0] if own else 0}
        if held.whole in hints:
            attributes = details.get("attributes", {}) | decode(hints[held.whole])
            details = details | {"attributes": attributes}
        made = [layouts.shard(share, own, **details) for share in held.shares]
        return made if len(made) > 1 else made[0]

    def _add_model_tensor(self, each: ModelTensor) -> None:
        (name, *aliases), tensor, attributes = each.names, each.tensor, attributes_for(each.key)
        if nn.parameter.is_lazy(tensor):
            self._values |= dict.fromkeys(each.names, tags.tagged(tags.LAZY, None))
        elif (parameter := each.parameter) is not None:
            details = {"trainable": parameter.requires_grad, "attributes": attributes}
            self._held.add(name, tensor, aliases=aliases, **details)
            self._stepped[name] = tensor
        else:
            rule = self._buffers or ("first" if each.follows_first_rank else "same")
            if rule != "same":
                self._from_first_rank.add(name)
            if rule == "per_rank" and is_dense(tensor) and local_tensor(tensor) is tensor:
                attributes |= {tags.PER_RANK_ATTRIBUTE: True}
                self._add_value(name, tensor, per_rank=True)
            self._held.add(name, tensor, role="buffer", aliases=aliases, attributes=attributes)

    def _add_gradient(self, name: str, parameter: Any, given: Any, attributes: Any) -> None:
        is_wanted = self._gradients and is_dense(parameter) and not nn.parameter.is_lazy(parameter)
        if is_wanted and parameter.is_leaf and (gradient := parameter.grad) is not None:
            details = {"role": "gradient", "parameter": name, "attributes": attributes}
            self._held.add(gradient_name(name), placed_like(given, gradient), **details)

    def _add_module_values(self, module: ModuleState) -> None:
        """Extra state that is one tensor is a buffer, so that exports have it as PyTorch does."""
        key = module.entry.key
        for raw, (name, _, tensor) in module.items.items():
            if tensor is None and is_dense(item := module.state_dict[raw]):
                self._add_model_tensor(ModelTensor(key, [name], item, None, False))
            elif tensor is None:
                self._add_extra(Entry(key, name, None), module.state_dict[raw])

    def _add_optimizer(self, live: LiveOptimizer) -> None:
        live.check_is_within(self._team.global_ranks)
        if not all(each.is_by_parameter for each in live.steppers):
            for entry in live.as_objects():
                self._add_object(entry, entry.item.state_dict())
            return
        self._records.append(record := OptimizerRecord(live))
        for member, slots in record.slots:
            self._add_slots(live.name, member, slots)
        for each in live.steppers:
            if each.has_own_dict:
                self._add_extra(Entry(live.entry.key, each.extra_name, None), each.extra)

    def _add_slots(self, optimizer: str, member: GroupMember, slots: Mapping[str, Any]) -> None:
        owner, parameter = member.names[0], member.parameter
        sharded = parameter if isinstance(parameter, DTensor) else member.placed
        for slot, tensor in slots.items():
            name = slot_name(owner, slot, optimizer)
            placed = tensor if member.placed is None else placed_like(member.placed, tensor)
            details = {"parameter": owner, "slot": slot, "optimizer": optimizer}
            if sharded is not None and type(placed) is torch.Tensor:
                self._held.add_beside(name, tensor, sharded, **details)
            else:
                self._held.add(name, placed, **details)
            self._hints.add_form(name, tensor, parameter)
            self._stepped[name] = tensor

    def _add_loose_tensor(self, entry: Entry) -> None:
        name, item, attributes = entry.name, entry.item, attributes_for(entry.key)
        role = "parameter" if entry.key == MODEL else "other"
        is_flat = entry.key == MODEL and len(entry.route) == 1 and type(entry.route[0][1]) is str
        route = {tags.ROUTE: list(entry.route)} if has_route(entry) and not is_flat else {}
        self._held.add(name, item, role=role, attributes=attributes | route)
        if entry.key != MODEL:
            self._hints.add_form(name, item)
        self._add_gradient(name, item.array if isinstance(item, Shard) else item, item, attributes)

    def _add_object(self, entry: Entry, state: Any, most_inline: int = -1) -> None:
        def keep(path: TreePath, tensor: Any) -> str | None:
            if type(tensor) is torch.Tensor and tensor.nbytes <= most_inline:
                return None
            name = join_name(entry.name, *path)
            self._held.add(name, tensor, role="other", attributes={KEY_ATTRIBUTE: entry.key})
            self._hints.add_form(name, tensor)
            return name

        self._add_value(entry.name, state, entry.per_rank, None if entry.per_rank else keep)

    def _add_extra(self, entry: Entry, state: Any) -> None:
        """Small tensors stay in the value, so that they too may differ between ranks."""
        self._add_object(entry, state, _MOST_INLINE_BYTES)
        self._own_if_unlike.append(entry.name)

    def _add_value(self, name: str, value: Any, per_rank: bool, keep: Keep | None = None) -> None:
        if name in self._values or name in self._rank_values:
            raise Error(Code.INVALID_ARGUMENT, f"the state has two values named {name!r}")
        with blame(tensor=name):
            (self._rank_values if per_rank else self._values)[name] = to_value(value, keep)


def _combined(claims: list[Any]) -> list[Any]:
    """The last of it names what is stored for each shard or rank, since theirs differ."""
    tensors, groups, hints, by_shard, prints, records, has_own = zip(*claims, strict=True)
    first = {name: mark for each in prints for name, mark in each.items()}
    unlike = {name for each in prints for name, mark in each.items() if mark != first[name]}
    optimizers = dict.fromkeys(name for each in groups for name in each)

    def groups_of(name: str) -> Iterator[Any]:
        return (each[name] for each in groups if name in each)

    return [
        find_replica_sets(tensors),
        {name: name_groups(groups_of(name)) for name in optimizers},
        {name: own for each in hints[::-1] for name, own in each.items()},
        None if any(has_own) else next(filter(None, records), None),
        sorted(unlike.union(*by_shard)),
    ]
