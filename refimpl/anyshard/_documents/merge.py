"""Join the ranks' declarations into one catalog, refusing disagreements (COM-2, COM-3, COM-12)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from anyshard._documents.catalog import (
    Catalog,
    Explicit,
    Optimizer,
    ParameterGroup,
    TensorInfo,
    one_of_each_kind,
)
from anyshard._documents.values import same
from anyshard._errors import Code, Error, Hint, blame, list_some
from anyshard._layout.coverage import check_cover
from anyshard._layout.holders import holder_grid, stored_pieces
from anyshard._layout.layout import Layout

Declared = Sequence[tuple[Catalog, Sequence[int]]]  # each distinct catalog, and its ranks

_SHARED_VALUES = ("the shared value",)
_PLAIN_FIELDS = [f.name for f in fields(TensorInfo) if f.name not in ("attributes", "replica")]


def merge(declared: Declared) -> Catalog:
    first = declared[0][0]
    has_regions = any(isinstance(info.layout, Explicit) for info in one_of_each_kind(first.tensors))
    if len(declared) == 1 and not has_regions:
        return first
    agreed = _Agreement()
    for catalog, ranks in declared:
        sizes = {"the world size": catalog.world_size, "value_ranks": catalog.value_ranks}
        agreed.on(("",), sizes, ranks[0])
        agreed.on(_SHARED_VALUES, catalog.values, ranks[0])
    return Catalog(
        first.world_size,
        _merge_tensors(declared),
        _merge_optimizers(declared, agreed),
        agreed.get(_SHARED_VALUES),
        first.value_ranks,
    )


def differences(first: TensorInfo, second: TensorInfo) -> list[str]:
    """The names of the fields in which two tensors differ, apart from who stores them."""
    differing = [name for name in _PLAIN_FIELDS if getattr(first, name) != getattr(second, name)]
    if (first.attributes or second.attributes) and not same(first.attributes, second.attributes):
        differing.append("attributes")
    return differing


class _Agreement:
    """Named values, by topic, on which all ranks that give one must agree."""

    def __init__(self) -> None:
        self._topics: dict[tuple[str, ...], dict[str, tuple[Any, int]]] = {}

    def on(self, topic: tuple[str, ...], values: Mapping[str, Any], rank: int) -> None:
        known = self._topics.setdefault(topic, {})
        for name, value in values.items():
            earlier, earlier_rank = known.setdefault(name, (value, rank))
            if earlier is not value and not same(earlier, value):
                subject = topic[0].format(*map(repr, topic[1:]))
                subject = f"{subject} {name!r}" if subject else name
                hint = Hint.VALUES_DIFFER if topic == _SHARED_VALUES else None
                raise _disagreement(subject, (earlier_rank, earlier), (rank, value), hint)

    def get(self, topic: tuple[str, ...]) -> dict[str, Any]:
        return {name: value for name, (value, _) in self._topics[topic].items()}


def _merge_tensors(declared: Declared) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    declarers: dict[str, list[int]] = {}
    for number, (catalog, ranks) in enumerate(declared):
        for name, info in catalog.tensors.items():
            known = tensors.setdefault(name, info)
            declarers.setdefault(name, []).append(number)
            if known is not info and (differing := differences(known, info)):
                what, earlier_rank = differing[0], declared[declarers[name][0]][1][0]
                with blame(tensor=name):
                    raise _disagreement(
                        f"its {what}",
                        (earlier_rank, getattr(known, what)),
                        (ranks[0], getattr(info, what)),
                    )

    complete: set[tuple[Layout, tuple[int, ...]]] = set()
    for name, info in tensors.items():
        numbers = tuple(declarers[name])
        if isinstance(info.layout, Explicit):
            ranks = sorted(rank for number in numbers for rank in declared[number][1])
            tensors[name] = replace(info, layout=Explicit(tuple(ranks)))
        elif (
            info.layout and len(numbers) < len(declared) and (info.layout, numbers) not in complete
        ):
            present = {rank for number in numbers for rank in declared[number][1]}
            with blame(tensor=name):
                _check_holders(info, info.layout, present)
            complete.add((info.layout, numbers))

    # Last, because any of the faults above also changes how the ranks share out the writing.
    for name, info in tensors.items():
        choices = [(declared[n][0].tensors[name].replica, declared[n][1]) for n in declarers[name]]
        if isinstance(info.layout, Layout) and len({replica for replica, _ in choices}) > 1:
            with blame(tensor=name):
                tensors[name] = replace(info, replica=_holders_choice(info.layout, choices))
    return tensors


def _holders_choice(layout: Layout, choices: list[tuple[int, Sequence[int]]]) -> int:
    """The storing replica. A rank that lists a tensor without holding it has no say."""
    holders = set(holder_grid(layout).ravel().tolist())
    votes = {replica: rank for replica, ranks in choices for rank in ranks if rank in holders}
    if len(votes) > 1:
        first, second, *_ = ((rank, replica) for replica, rank in votes.items())
        raise _disagreement("which replica stores it", first, second)
    return next(iter(votes))


def _check_holders(info: TensorInfo, layout: Layout, present: set[int]) -> None:  # COM-3
    absent = sorted(set(holder_grid(layout).ravel().tolist()) - present)
    if not absent:
        return
    who = f"in {layout} it is also held by rank {list_some(absent)}, which did not save it"
    pieces = stored_pieces(info.shape, layout, info.replica)
    try:
        check_cover(info.shape, [piece for piece in pieces if piece[0] in present])
    except Error as error:
        who = f"{error.cause}: {who}"
    raise Error(Code.GAP, who + "; a tensor that only some ranks hold needs an own() step")


def _merge_optimizers(declared: Declared, agreed: _Agreement) -> dict[str, Optimizer]:
    whole, attribute = "optimizer {}, its", "optimizer {}, attribute"
    settings, routes = "optimizer {}, the hyperparameters of group", "optimizer {}, the group of"
    state = "optimizer {}, the state of parameter"
    names: dict[str, None] = {}
    for catalog, (rank, *_) in declared:
        for name, optimizer in catalog.optimizers.items():
            names[name] = None
            groups = optimizer.groups.items()
            agreed.on((whole, name), {"algorithm": optimizer.algorithm}, rank)
            agreed.on((attribute, name), optimizer.attributes, rank)
            agreed.on((settings, name), {key: each.hyperparameters for key, each in groups}, rank)
            agreed.on(
                (routes, name), {p: key for key, each in groups for p in each.parameters}, rank
            )
            agreed.on((state, name), optimizer.state, rank)

    merged = {}
    for name in names:
        hyperparameters = agreed.get((settings, name))
        members: dict[str, list[str]] = {group: [] for group in hyperparameters}
        for parameter, group in agreed.get((routes, name)).items():
            members[group].append(parameter)
        merged[name] = Optimizer(
            agreed.get((whole, name))["algorithm"],
            {group: ParameterGroup(members[group], hyperparameters[group]) for group in members},
            agreed.get((state, name)),
            agreed.get((attribute, name)),
        )
    return merged


def _disagreement(
    subject: str, first: tuple[int, Any], second: tuple[int, Any], hint: Hint | None = None
) -> Error:
    sides = " but ".join(f"rank {rank} has {value!r:.200}" for rank, value in (first, second))
    return Error(Code.DISAGREEMENT, f"ranks disagree on {subject}: {sides}", hint=hint)
