"""From a caller's state to its tensors: the name of each, what it holds, and where that lies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np

from anyshard._devices.device import Memory
from anyshard._documents.catalog import (
    DEFAULT_OPTIMIZER,
    Explicit,
    TensorInfo,
    as_names,
    gradient_name,
    slot_name,
)
from anyshard._documents.conventions import QUANTIZED
from anyshard._documents.schemes import check_component
from anyshard._errors import Code, Error, blame
from anyshard._layout.integers import Shape, as_shape
from anyshard._layout.layout import Layout, Mesh, as_layout, check_rank
from anyshard._layout.region import as_region
from anyshard._layout.view import View, view_on_rank
from anyshard._state.shards import FlatShard, Shard, State

BARE = Shard(None)  # What is known of an array that comes without a Shard.
_labels_of = attrgetter(
    *{f.name for f in fields(Shard)} - {"array", "shape", "region", "attributes"}
)


Intake = Callable[[Any], Memory]  # such as `intake.readable`


class Resolved(NamedTuple):
    name: str
    shard: Shard
    shape: Shape  # of the logical tensor
    view: View
    memory: Memory  # with exactly the view's shape


def resolve_state(
    state: State, rank: int, take: Intake, world_size: int | None = None
) -> list[Resolved]:
    """The tensors of a state that is to be read, and so must say itself what their shapes are."""
    resolved = []
    with blame() as culprit:
        for key, value in entries_of(state):
            culprit.tensor = key
            for name, shard, memory in tensors_of_entry(key, value, rank, take):
                culprit.tensor = name
                if world_size is not None and shard.layout is not None:
                    as_layout(shard.layout).mesh._check_world(world_size)
                shape = _own_shape(shard, memory)
                resolved.append(Resolved(name, shard, shape, *resolve(shard, memory, rank, shape)))
    return resolved


def resolve(shard: Shard, memory: Memory, rank: int | None, shape: Shape) -> tuple[View, Memory]:
    """What the array holds of a tensor of `shape`, and its memory in exactly that shape."""
    view = view_of(shape, shard.layout, shard.region, rank)
    return view, memory if memory.shape == view.shape else _reshape_or_refuse(
        memory, view, shard, rank
    )


def _own_shape(shard: Shard, memory: Memory) -> Shape:
    if shard.shape is not None:
        return as_shape(shard.shape)
    if shard.region is not None or (shard.layout is not None and as_layout(shard.layout).steps):
        cause = "a Shard with a layout or region needs the logical shape"
        raise Error(Code.INVALID_ARGUMENT, cause)
    return memory.shape


def entries_of(state: State) -> Iterable[tuple[str, Any]]:
    if not isinstance(state, Mapping):
        raise Error(
            Code.INVALID_ARGUMENT, f"the state must be a dict, not a {type(state).__name__}"
        )
    return state.items()


def arrays_of(state: State) -> Iterator[tuple[str, Any]]:
    """Each entry's arrays, by its key. Nothing is checked."""
    for key, value in state.items() if isinstance(state, Mapping) else ():
        for each in value if isinstance(value, list | tuple) else [value]:
            yield key, each.array if isinstance(each, Shard | FlatShard) else each


def tensors_of_entry(
    key: str, value: Any, rank: int | None, take: Intake
) -> list[tuple[str, Shard, Memory]]:
    """The tensors that one entry of a state stands for."""
    if type(value) is np.ndarray:
        return [(key, BARE, take(value))]
    if isinstance(value, FlatShard):
        return list(flat_members(value, take(value.array), rank))
    return [(key, shard, take(shard.array)) for shard in as_shards(value)]


def place_of(memory: Memory) -> object:
    """Equal for two arrays that are the same elements in memory, as tied weights are."""
    return memory.device.name, memory.device.address(memory), memory.shape, memory.strides


def as_shards(value: Any) -> Sequence[Shard]:
    if isinstance(value, Shard):
        return (value,)
    if isinstance(value, list | tuple) and value and all(isinstance(each, Shard) for each in value):
        if any(each.region is None for each in value):
            raise Error(Code.INVALID_ARGUMENT, "several Shards of one tensor need a region each")
        return value
    return (Shard(value),)


def flat_members(
    flat: FlatShard, memory: Memory, rank: int | None
) -> Iterator[tuple[str, Shard, Memory]]:
    """Each member's tensor name, description and share of the flat array."""
    buffer = flat.buffer
    rank = check_rank(buffer.mesh, rank)
    lengths = buffer._local_lengths(rank)
    if len(memory.shape) != 1 or memory.shape[0] not in lengths:  # WRI-2
        raise Error(
            Code.MISMATCH,
            f"the flat array has shape {memory.shape}, but rank {rank} holds"
            f" {' or '.join(map(str, lengths))} elements of buffer {buffer.name!r}",
        )
    if strangers := flat.overrides.keys() - {member.name for member in buffer.members}:
        raise Error(
            Code.INVALID_ARGUMENT, f"buffer {buffer.name!r} has no member {min(strangers)!r}"
        )
    for member, where in zip(buffer.members, buffer.local_slices(rank).values(), strict=True):
        name, parameter = member.name, None
        if flat.slot is not None:
            name, parameter = slot_name(name, flat.slot, flat.optimizer or DEFAULT_OPTIMIZER), name
        elif flat.role == "gradient":
            name, parameter = gradient_name(name), name
        details: dict[str, Any] = {
            "role": flat.role,
            "parameter": parameter,
            "slot": flat.slot,
            "optimizer": flat.optimizer,
            **flat.overrides.get(member.name, {}),
        }
        name = details.pop("name", name)
        shard = Shard(None, member.shape, buffer.layout(member.name), **details)
        yield name, shard, memory.sliced(where.start, where.stop)


def describe_tensor(tensor: Resolved, layout: Layout | Explicit) -> TensorInfo:
    """A tensor that is about to be written."""
    name, shard, shape, _, memory = tensor
    is_slot = shard.slot is not None
    info = TensorInfo(
        name,
        shape,
        memory.dtype,
        layout,
        role=shard.role or ("optimizer" if is_slot else "parameter"),
        parameter=shard.parameter,
        optimizer=shard.optimizer or (DEFAULT_OPTIMIZER if is_slot else None),
        slot=shard.slot,
        reduction=shard.reduction,
        trainable=shard.trainable,
        aliases=as_names(shard.aliases, "an alias") if shard.aliases else (),
        attributes=shard.attributes,
    )
    if shard.attributes and isinstance(shard.attributes, Mapping) and QUANTIZED in shard.attributes:
        check_component(info)
    return info


def is_another_region(first: Resolved, second: Resolved) -> bool:
    """Whether they plainly say the same of one tensor. If not, they may still agree."""
    ours, theirs = first.shard, second.shard
    return (
        first.name == second.name
        and ours.region is not None
        and theirs.region is not None
        and first.shape == second.shape
        and first.memory.dtype == second.memory.dtype
        and all(map(is_, _labels_of(ours), _labels_of(theirs)))
        and (ours.attributes is theirs.attributes or _are_empty(ours.attributes, theirs.attributes))
    )


def _are_empty(first: Any, second: Any) -> bool:
    return type(first) is type(second) is dict and not (first or second)


def view_of(shape: Shape, layout: Layout | Mesh | None, region: Any, rank: int | None) -> View:
    """What an array with this layout or region holds. With neither, it holds everything."""
    if layout is None:
        return View.whole(shape) if region is None else View.of(as_region(region, shape))
    if region is not None:
        raise Error(Code.INVALID_ARGUMENT, "give a layout or a region, not both")
    layout = as_layout(layout)
    if rank is None and not layout.steps and layout.mesh.ranks is None:
        return View.whole(shape)
    return view_on_rank(shape, layout, check_rank(layout.mesh, rank))


def _reshape_or_refuse(
    memory: Memory, view: View, shard: Shard, rank: int | None
) -> Memory:  # WRI-2, READ-3
    is_sharded = shard.layout is not None or shard.region is not None
    if is_sharded and not all(memory.shape) and not all(view.shape):  # Any empty shape will do.
        return memory._replace(shape=view.shape, strides=(0,) * len(view.shape))
    if shard.region is not None:  # One layer of a stack comes without the stack's dimension.
        long = [dim for dim, extent in enumerate(memory.shape) if extent != 1]
        if [memory.shape[dim] for dim in long] == [extent for extent in view.shape if extent != 1]:
            strides = (memory.strides[dim] for dim in long)
            spread = tuple(0 if extent == 1 else next(strides) for extent in view.shape)
            return memory._replace(shape=view.shape, strides=spread)
        holder = f"{view.region} has"
    else:
        holder = (
            "the tensor has" if shard.layout is None else f"in {shard.layout} rank {rank} holds"
        )
    raise Error(
        Code.MISMATCH, f"the array has shape {memory.shape}, but {holder} shape {view.shape}"
    )
