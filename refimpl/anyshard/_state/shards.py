"""How callers describe the arrays that they save and load."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from anyshard._layout.buffer import FlatBuffer
from anyshard._layout.layout import Layout, Mesh

State = Mapping[str, Any]  # arrays, Shards, lists of Shards with regions, and FlatShards


@dataclass(frozen=True, eq=False)
class Shard:
    """A rank's array, with its place in a logical tensor and what that tensor is.

    Attributes:
        array: the local array, padding included.
        shape: the logical shape. A load may leave it out.
        layout: how the tensor is spread over ranks. With none, every rank holds all of it.
        region: in place of a layout, the elements that `array` holds: a Region, or slices.
        role: "parameter" (the default), "buffer", "optimizer", "gradient" or "other".
        parameter: the parameter that an optimizer slot or a gradient belongs to.
        slot: the name of a piece of optimizer state, such as "exp_avg". Implies that role.
        optimizer: whose slot it is, where there are several optimizers.
        reduction: "sum" or "mean", for unreduced gradients with one row per addend.
        aliases: other names of the same tensor, such as a tied head.
        attributes: free values that stay with the tensor.
        source_rank: the rank whose replica is stored. Replicas are then not compared.
        discard_padding: save even if the padding is not zero.
    """

    array: Any
    shape: Sequence[int] | None = None
    layout: Layout | Mesh | None = None
    _: KW_ONLY
    region: Any = None
    role: str | None = None
    parameter: str | None = None
    slot: str | None = None
    optimizer: str | None = None
    reduction: str | None = None
    trainable: bool | None = None
    aliases: Sequence[str] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    source_rank: int | None = None
    discard_padding: bool = False


@dataclass(frozen=True, eq=False)
class FlatShard:
    """A rank's whole flat array, with or without its end padding.

    It stands for one tensor per member of `buffer`, so its own key in the state is only a label.
    Parameters take the members' names, optimizer state takes `slot_name(member, slot)`, and
    gradients take `gradient_name(member)`.

    Attributes:
        overrides: for any member, its `name` or more keyword arguments of Shard.
    """

    array: Any
    buffer: FlatBuffer
    _: KW_ONLY
    slot: str | None = None
    optimizer: str | None = None
    role: str | None = None
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
