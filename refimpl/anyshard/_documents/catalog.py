"""What a checkpoint holds, apart from its bytes (spec/model.md)."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from anyshard import _dtypes, _limits
from anyshard._documents.values import check_name
from anyshard._errors import Code, Error
from anyshard._layout.holders import replica_count
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Layout, Mesh, interned
from anyshard._layout.view import check_fit

ROLES = ("parameter", "buffer", "optimizer", "gradient", "other")
REDUCTIONS = ("sum", "mean")
DEFAULT_OPTIMIZER = "optimizer"

_FIELDS_OF_ROLE = {"optimizer": ("parameter", "slot", "optimizer"), "gradient": ("parameter",)}


def slot_name(parameter: str, slot: str, optimizer: str = DEFAULT_OPTIMIZER) -> str:
    """The usual name for one slot of a parameter's optimizer state."""
    return f"{optimizer}/{parameter}/{slot}"


def gradient_name(parameter: str) -> str:
    """The usual name for a parameter's pending gradient."""
    return f"gradient/{parameter}"


def everywhere(world_size: int) -> Layout:
    """The layout of an array given with none: a replica on every rank."""
    return interned(Layout(Mesh(world=world_size)))


@dataclass(frozen=True)
class Explicit:
    """In place of a layout: the indexes of these ranks say which regions they store."""

    ranks: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A logical tensor. `layout` is None for one that the checkpoint's base supplies."""

    name: str
    shape: Shape
    dtype: _dtypes.DType
    layout: Layout | Explicit | None
    role: str = "parameter"
    parameter: str | None = None
    optimizer: str | None = None
    slot: str | None = None
    reduction: str | None = None
    trainable: bool | None = None
    aliases: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    replica: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class TensorTable(dict[str, TensorInfo]):
    """Tensors that have passed the checks of a catalog, and that nothing may change afterwards.

    Attributes:
        world_size: the one that they were checked for.
        identity: a short key for them. Tables that share it are equal.
        kinds: what `one_of_each_kind` gives.
    """

    world_size: int
    identity: object
    kinds: list[TensorInfo]

    @classmethod
    def checked(cls, tensors: Mapping[str, TensorInfo], world_size: int) -> TensorTable:
        check_catalog(Catalog(world_size, tensors))
        table = cls(tensors)
        table.world_size, table.identity = world_size, object()
        table.kinds = one_of_each_kind(tensors)
        return table

    def with_equals(self, equals: Mapping[str, TensorInfo]) -> TensorTable:
        """A copy, in which some tensors are other objects with the same content."""
        table = TensorTable(self)
        table.update(equals)
        vars(table).update(vars(self))
        return table


def one_of_each_kind(tensors: Mapping[str, TensorInfo]) -> list[TensorInfo]:
    """Enough of them to show every shape and layout. Thousands differ only in their names."""
    if isinstance(tensors, TensorTable):
        return tensors.kinds
    kinds: dict[object, TensorInfo] = {}
    for info in tensors.values():
        kinds.setdefault((info.shape, id(info.layout)), info)
    return list(kinds.values())


def usual_name(state: TensorInfo) -> str:
    """That of an optimizer's slot or a gradient, going by its parameter."""
    if state.slot and state.optimizer:
        return slot_name(state.parameter or "", state.slot, state.optimizer)
    return gradient_name(state.parameter or "")


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters, by name, that share an optimizer's settings."""

    parameters: Sequence[str]
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", as_names(self.parameters, "a parameter's name"))


@dataclass(frozen=True)
class Optimizer:
    """An optimizer's state other than its tensors, which name it in their `optimizer` field.

    Attributes:
        algorithm: a label such as "AdamW", or "" where it is not known.
        groups: parameter groups by name.
        state: for each parameter, values such as its step count. None marks an empty slot.
        attributes: values that belong to the optimizer as a whole.
    """

    algorithm: str = ""
    groups: Mapping[str, ParameterGroup] = field(default_factory=dict)
    state: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Catalog:
    """The logical content that a declaration and a manifest have in common.

    `value_ranks` is the number of ranks whose per-rank values the checkpoint carries. It stays the
    same through a reshard, and so may differ from `world_size`.
    """

    world_size: int
    tensors: Mapping[str, TensorInfo]
    optimizers: Mapping[str, Optimizer] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    value_ranks: int = 0

    def find(self, name: str) -> TensorInfo | None:
        """The tensor with this name or alias."""
        return self.tensors.get(name) or self._aliased.get(name)

    def names_of(self, parameter: str) -> tuple[str, ...]:
        """A tied parameter's state may have been saved under any of its names."""
        owner = self.find(parameter)
        return (owner.name, *owner.aliases) if owner else (parameter,)

    def find_state(
        self, optimizer: str | None, parameter: str, slot: str | None
    ) -> TensorInfo | None:
        """An optimizer slot, whatever its name. With no optimizer and slot, the gradient."""
        return self._state.get((optimizer, parameter, slot))

    @cached_property
    def slots(self) -> dict[tuple[str | None, str | None], dict[str, TensorInfo]]:
        """Optimizer tensors by (optimizer, parameter), and then by slot."""
        slots: dict[tuple[str | None, str | None], dict[str, TensorInfo]] = {}
        for info in self.tensors.values():
            if info.slot is not None:
                slots.setdefault((info.optimizer, info.parameter), {})[info.slot] = info
        return slots

    @cached_property
    def _aliased(self) -> dict[str, TensorInfo]:
        return {alias: info for info in self.tensors.values() for alias in info.aliases}

    @cached_property
    def _state(self) -> dict[tuple[str | None, ...], TensorInfo]:
        return {_state_key(info): info for info in self.tensors.values() if info.parameter}


def as_names(names: Iterable[str], what: str) -> tuple[str, ...]:
    given = (names,) if isinstance(names, str) else names
    return tuple([check_name(name, what) for name in given])


def check_catalog(catalog: Catalog) -> None:
    """Enforce the data model. A parser reports these faults as those of its document."""
    _limits.check("the world size", world_size := catalog.world_size, _limits.RANKS)
    if not (isinstance(table := catalog.tensors, TensorTable) and table.world_size == world_size):
        _check_tensors(catalog)
    for name, optimizer in catalog.optimizers.items():
        _check_optimizer(check_name(name, "an optimizer's name"), optimizer)


def _check_tensors(catalog: Catalog) -> None:
    names = set(catalog.tensors)
    kinds = set()  # Thousands of tensors differ only in their names.
    for info in catalog.tensors.values():
        try:
            _check_names(info, names, catalog)
            kind = info.shape, info.dtype, id(info.layout), info.replica
            if kind not in kinds:
                _check_storage(info, catalog.world_size)
                kinds.add(kind)
        except Error as error:
            error.tensor = error.tensor or info.name
            raise


def _state_key(info: TensorInfo) -> tuple[str | None, ...]:
    return info.optimizer, info.parameter, info.slot


def _check_names(info: TensorInfo, names: set[str], catalog: Catalog) -> None:
    check_name(info.name, "a tensor's name")
    _check_role(info)
    for alias in info.aliases:
        if check_name(alias, "an alias") in names:  # MOD-1
            raise _refused(f"its alias {alias!r} is already a name in this checkpoint")
        names.add(alias)
    if info.parameter and (twin := catalog._state[_state_key(info)]) is not info:  # MOD-4
        raise _refused(f"{twin.name!r} is the same state of parameter {info.parameter!r}")


def _check_role(info: TensorInfo) -> None:
    if info.role not in ROLES:  # MOD-3
        raise _refused(f"role {info.role!r} is not one of {', '.join(ROLES)}")
    needed = _FIELDS_OF_ROLE.get(info.role, ())
    if needed or not info.parameter is info.slot is info.optimizer is None:
        for what in _FIELDS_OF_ROLE["optimizer"]:
            value = getattr(info, what)
            if (value is not None) != (what in needed):  # MOD-3
                problem = "needs its" if value is None else "takes no"
                raise _refused(f"role {info.role!r} {problem} {what}")
            if value is not None:
                check_name(value, what)
    if info.reduction is not None and not (  # MOD-5
        info.reduction in REDUCTIONS and info.role == "gradient" and info.shape and info.shape[0]
    ):
        raise _refused("reduction is 'sum' or 'mean', for a gradient with one row per addend")
    if info.trainable is not None and not isinstance(info.trainable, bool):
        raise _refused(f"trainable is True, False or None, not {info.trainable!r}")


def _check_storage(info: TensorInfo, world_size: int) -> None:
    _limits.check("its size in bytes", info.nbytes, _limits.INTEGER)
    replicas = 1
    if isinstance(info.layout, Layout):
        info.layout.mesh._check_world(world_size)
        check_fit(info.shape, info.layout)
        replicas = replica_count(info.layout) if info.replica else 1
    elif info.layout is not None and any(
        rank >= following for rank, following in pairwise([*info.layout.ranks, world_size])
    ):  # LAY-2
        raise Error(Code.INVALID_LAYOUT, f"its ranks must ascend, below world size {world_size}")
    if info.replica >= replicas:  # LAY-10
        raise Error(Code.INVALID_LAYOUT, f"replica {info.replica} of {replicas} cannot store it")


def _check_optimizer(name: str, optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer) or not isinstance(optimizer.algorithm, str):
        raise _refused(f"optimizer {name!r} must be an anyshard.Optimizer with a named algorithm")
    for parameter in optimizer.state:
        check_name(parameter, "a parameter's name")
    group_of: dict[str, str] = {}
    for group_name, group in optimizer.groups.items():
        check_name(group_name, "a group's name")
        if not isinstance(group, ParameterGroup):
            raise _refused(f"group {group_name!r} must be an anyshard.ParameterGroup")
        for parameter in group.parameters:
            if parameter in group_of:  # MOD-6
                raise _refused(
                    f"optimizer {name!r} has {parameter!r} in group {group_of[parameter]!r}"
                    f" and again in {group_name!r}"
                )
            group_of[parameter] = group_name


def _refused(cause: str) -> Error:
    return Error(Code.INVALID_ARGUMENT, cause)
