"""From a job's live objects to the Shards, optimizers and values of one rank's part."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as ShardPlacement

from anyshard._documents import tags
from anyshard._documents.catalog import gradient_name, slot_name
from anyshard._documents.tags import KEY_ATTRIBUTE, MODEL, TreePath
from anyshard._errors import Code, Error, blame
from anyshard._job.framework import Described
from anyshard._job.ownership import Layouts, ReplicaSets, find_replica_sets, name_groups
from anyshard._state.shards import Shard
from anyshard._state.snapshot import SnapshotBuffer
from anyshard.torch._live.entries import Entries, Entry, JobState, attributes_for, join_name
from anyshard.torch._live.forms import form_of
from anyshard.torch._live.modules import Models, ModelTensor, ModuleState
from anyshard.torch._live.optimizers import GroupMember, LiveOptimizer
from anyshard.torch._live.placements import Placements, is_dense, local_tensor, placed_like
from anyshard.torch._live.subclasses import is_subclass
from anyshard.torch._live.unsaved_buffers import notes_on_buffers
from anyshard.torch._live.values import Keep, to_value
from anyshard.torch._saving.holdings import Holdings
from anyshard.torch._saving.optimizer_record import OptimizerRecord
from anyshard.torch._saving.overlap import Overlap
from anyshard.torch._team import TorchTeam

BUFFER_RULES = ("same", "first", "per_rank")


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
        self._notes: dict[str, dict[str, Any]] = {}  # attributes on which ranks need not agree
        self._stepped: dict[str, torch.Tensor] = {}
        self._from_first_rank: set[str] = set()
        self._records: list[OptimizerRecord] = []
        self._values: dict[str, Any] = {}
        self._rank_values: dict[str, Any] = {}

        entries = Entries(state)
        self._models = models = Models(entries)
        if gradients:
            models.check_gradients_are_visible()
        for each in models.tensors:
            self._add_model_tensor(each)
        for module in models.states:
            self._add_module_values(module)
        if (notes := notes_on_buffers(models)) and self._held.by_name:
            self._notes[next(iter(self._held.by_name.values())).whole] = {tags.UNSAVED: notes}
        for entry in entries.optimizers:
            self._add_optimizer(LiveOptimizer(entry, models))
        for entry in models.loose:
            self._add_loose_tensor(entry)
        for entry in entries.objects:
            self._add_object(entry, entry.item.state_dict())
        for entry in entries.values:
            self._add_value(entry.name, entry.item, entry.per_rank)
        del self._models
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
        groups = {record.live.name: record.claims() for record in self._records}

        def meet() -> Any:
            shares = {name: held.shares[0] for name, held in self._held.by_name.items()}
            claims = [layouts.claims(shares), groups, self._notes, sorted(self._held.by_shard)]
            return self._team.meet("start", claims, _combined)

        found, group_names, notes, by_shard = meet()
        if by_shard:
            self._held.store_by_shard(by_shard)
            found, *_ = meet()
        copies: dict[str, ReplicaSets] = {}
        for ranks, names in found:
            copies.update(dict.fromkeys(names, tuple(map(tuple, ranks))))
        shards: dict[str, Shard | list[Shard]] = {}
        for name, held in self._held.by_name.items():
            own, details = copies.get(name, ()), held.details
            if details.get("role") == "gradient" and own != copies.get(details["parameter"], ()):
                cause = "only some replicas of its parameter have it; call average_gradients()"
                raise Error(Code.DISAGREEMENT, cause, tensor=name)
            if held.whole in self._from_first_rank and not held.shares[0].is_placed:
                details = details | {"source_rank": own[0][0] if own else 0}
            if note := notes.get(held.whole):
                details = details | {"attributes": details.get("attributes", {}) | note}
            made = [layouts.shard(share, own, **details) for share in held.shares]
            shards[name] = made if len(made) > 1 else made[0]
        optimizers = {r.live.name: r.named(group_names[r.live.name]) for r in self._records}
        return Described(shards, optimizers, self._values, self._rank_values)

    def _add_model_tensor(self, each: ModelTensor) -> None:
        (name, *aliases), tensor, attributes = each.names, each.tensor, attributes_for(each.key)
        if nn.parameter.is_lazy(tensor):
            self._values |= dict.fromkeys(each.names, tags.tagged(tags.LAZY, None))
        elif (parameter := each.parameter) is not None:
            details = {"trainable": parameter.requires_grad, "attributes": attributes}
            self._held.add(name, tensor, aliases=aliases, **details)
            self._stepped[name] = tensor
            self._add_gradient(name, parameter, tensor, attributes)
        else:
            rule = self._buffers or ("first" if each.follows_first_rank else "same")
            if rule != "same":
                self._from_first_rank.add(name)
            if rule == "per_rank" and is_dense(tensor) and local_tensor(tensor) is tensor:
                attributes |= {tags.PER_RANK_ATTRIBUTE: True}
                self._add_value(name, tensor, per_rank=True)
            self._held.add(name, tensor, role="buffer", aliases=aliases, attributes=attributes)

    def _add_gradient(self, name: str, parameter: Any, given: Any, attributes: Any) -> None:
        is_wanted = self._gradients and is_dense(parameter) and parameter.is_leaf
        if is_wanted and (gradient := parameter.grad) is not None:
            details = {"role": "gradient", "parameter": name, "attributes": attributes}
            self._held.add(gradient_name(name), placed_like(given, gradient), **details)

    def _add_module_values(self, module: ModuleState) -> None:
        """Extra state that is one tensor is a buffer, so that exports have it as PyTorch does."""
        key = module.entry.key
        for raw, (name, _, tensor) in module.items.items():
            if tensor is None and is_dense(item := module.state_dict[raw]):
                self._add_model_tensor(ModelTensor(key, [name], item, None, False))
            elif tensor is None:
                self._add_object(Entry(key, name, None), module.state_dict[raw])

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
                self._add_object(Entry(live.entry.key, each.extra_name, None), each.extra)

    def _add_slots(self, optimizer: str, member: GroupMember, slots: Mapping[str, Any]) -> None:
        owner, parameter = member.names[0], member.parameter
        is_local = isinstance(parameter, DTensor) and _is_for_the_shard(parameter, slots)
        for slot, tensor in slots.items():
            name = slot_name(owner, slot, optimizer)
            details = {"parameter": owner, "slot": slot, "optimizer": optimizer}
            if is_local and type(tensor) is torch.Tensor:
                assert isinstance(parameter, DTensor)
                self._held.add_local(name, tensor, parameter, **details)
            else:
                self._held.add(name, placed_like(member.placed, tensor), **details)
            self._note_form(name, tensor, parameter)
            self._stepped[name] = tensor

    def _add_loose_tensor(self, entry: Entry) -> None:
        name, item, attributes = entry.name, entry.item, attributes_for(entry.key)
        role = "parameter" if entry.key == MODEL else "other"
        is_flat = entry.key == MODEL and len(entry.route) == 1 and type(entry.route[0][1]) is str
        route = {tags.ROUTE: list(entry.route)} if entry.route and not is_flat else {}
        self._held.add(name, item, role=role, attributes=attributes | route)
        if entry.key != MODEL:
            self._note_form(name, item, None)
        self._add_gradient(name, item.array if isinstance(item, Shard) else item, item, attributes)

    def _add_object(self, entry: Entry, state: Any) -> None:
        def keep(path: TreePath, tensor: Any) -> str:
            name = join_name(entry.name, *path)
            self._held.add(name, tensor, role="other", attributes={KEY_ATTRIBUTE: entry.key})
            self._note_form(name, tensor, None)
            return name

        self._add_value(entry.name, state, entry.per_rank, None if entry.per_rank else keep)

    def _note_form(self, name: str, tensor: Any, model: torch.Tensor | None) -> None:
        if not is_dense(tensor) or is_subclass(tensor):
            return
        is_free = isinstance(tensor, DTensor) and model is None
        if form := self._sharding_of(tensor) if is_free else form_of(tensor, model):
            self._notes[name] = {tags.FORM: form}

    def _sharding_of(self, tensor: DTensor) -> dict[str, Any]:
        """For a load that finds no live DTensor: a parameter to copy it from, or a single cut."""
        mesh, placement = tensor.device_mesh, tensor.placements[0]
        form: dict[str, Any] = {"like": self._examples.get((mesh, tensor.placements, tensor.shape))}
        if mesh.shape == (self._team.size,) and type(placement) in (ShardPlacement, Replicate):
            axis = (mesh.mesh_dim_names or [None])[0]
            form["cut"] = [mesh.device_type, axis, getattr(placement, "dim", None)]
        return form

    @cached_property
    def _examples(self) -> dict[object, str]:
        spread = [each for each in self._models.tensors[::-1] if isinstance(each.tensor, DTensor)]
        return {
            (m.tensor.device_mesh, m.tensor.placements, m.tensor.shape): m.names[0] for m in spread
        }

    def _add_value(self, name: str, value: Any, per_rank: bool, keep: Keep | None = None) -> None:
        if name in self._values or name in self._rank_values:
            raise Error(Code.INVALID_ARGUMENT, f"the state has two values named {name!r}")
        with blame(tensor=name):
            (self._rank_values if per_rank else self._values)[name] = to_value(value, keep)


def _is_for_the_shard(parameter: DTensor, slots: Mapping[str, Any]) -> bool:
    """Whether the optimizer works on `to_local()`, and keeps plain tensors for that."""
    shapes = [each.shape for each in slots.values() if type(each) is torch.Tensor]
    local = local_tensor(parameter).shape if shapes else None
    return local in shapes and local != parameter.shape


def _combined(claims: list[Any]) -> list[Any]:
    tensors, groups, notes, by_shard = zip(*claims, strict=True)
    optimizers = dict.fromkeys(name for each in groups for name in each)

    def groups_of(name: str) -> Iterator[Any]:
        return (each[name] for each in groups if name in each)

    return [
        find_replica_sets(tensors),
        {name: name_groups(groups_of(name)) for name in optimizers},
        {name: note for each in notes[::-1] for name, note in each.items()},
        sorted({name for each in by_shard for name in each}),
    ]
