"""The catalog after a change: ties stay, and a parameter's state goes wherever it goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from anyshard._documents import packed, tags
from anyshard._documents.catalog import (
    Catalog,
    Optimizer,
    ParameterGroup,
    TensorInfo,
    check_catalog,
    everywhere,
    usual_name,
)
from anyshard._documents.conventions import QUANTIZED, quantized_weight_of, quantized_weights
from anyshard._documents.values import same
from anyshard._errors import Error, blame, list_some
from anyshard._sources.problems import refused
from anyshard._sources.source import Source, read_whole
from anyshard._transforms.expressions import (
    Change,
    Expression,
    Expressions,
    Stored,
    picked,
    stacked,
    stored,
)
from anyshard._transforms.source import TransformedSource, over
from anyshard._transforms.words import in_words

_OF_THE_OLD_SHAPE = (tags.FORM, tags.DEALT, QUANTIZED)  # attributes that moved elements outdate

_StateKey = tuple[str | None, str | None]  # an optimizer and a slot, or neither for a gradient
_Made = tuple[TensorInfo, Expression]


def transformed(
    source: Source, change: Change, catalog: Catalog | None = None, *, with_optimizers: bool = True
) -> Source:
    """`change` sees every tensor but optimizer state and gradients, which then follow.

    `catalog` may be a part of the source's. Optimizers that are left out cannot stand in the way.
    """
    catalog = catalog or source.catalog
    if not with_optimizers:
        kept = {name: info for name, info in catalog.tensors.items() if info.optimizer is None}
        catalog = replace(catalog, tensors=kept, optimizers={})
    follower = _Follower(source, catalog, with_optimizers)
    before = follower.expressions()
    after = change(dict(before))
    return source if after == before and catalog == source.catalog else follower.source_of(after)


class _Follower:
    def __init__(self, source: Source, catalog: Catalog, has_optimizers: bool) -> None:
        self._source, self._catalog, self._has_optimizers = source, catalog, has_optimizers
        self._everywhere = everywhere(catalog.world_size)
        self._owners = {name: i for name, i in catalog.tensors.items() if i.parameter is None}
        self._state: defaultdict[str, dict[_StateKey, TensorInfo]] = defaultdict(dict)
        for info in catalog.tensors.values():
            if info.parameter is not None:
                self._state[self._first_name(info.parameter)][info.optimizer, info.slot] = info
        # An optimizer may have been saved without its model. Its largest slot shows the shape.
        for name in [name for name in self._state if name not in self._owners]:
            largest = max(self._state[name].values(), key=lambda info: info.size)
            shape = largest.shape[bool(largest.reduction) :]
            self._owners[name] = TensorInfo(name, shape, largest.dtype, None)

    def expressions(self) -> Expressions:
        return {
            name: stored(info.name, _shape_of(info))
            for info in self._owners.values()
            for name in (info.name, *info.aliases)
        }

    def source_of(self, results: Expressions) -> TransformedSource:
        tied: defaultdict[Expression, list[str]] = defaultdict(list)
        for name, expression in results.items():
            tied[expression].append(name)
        made: dict[str, _Made] = {}
        origins = {names[0]: expression.stored_names() for expression, names in tied.items()}
        for expression, names in tied.items():
            with blame(tensor=names[0]):
                for info, own in self._with_state(expression, names, origins[names[0]]):
                    if made.setdefault(info.name, (info, own))[0] is not info:
                        raise refused("two tensors get this name", info.name)
        moved = {o for each, names in tied.items() if each.operands for o in origins[names[0]]}
        self._check_unowned_state(moved)
        self._check_flat_state(moved)
        self._check_pytree_state(moved, {each.name for each in tied if isinstance(each, Stored)})
        tensors = {name: info for name, (info, _) in made.items()}
        optimizers = {
            name: self._regrouped(name, optimizer, origins)
            for name, optimizer in self._catalog.optimizers.items()
        }
        check_catalog(catalog := replace(self._catalog, tensors=tensors, optimizers=optimizers))
        quantized_weights(tensors.values())  # None may have lost a component.
        return over(self._source, catalog, {name: own for name, (_, own) in made.items()})

    def _check_unowned_state(self, moved: set[str]) -> None:
        """State that is only numbered, or has another prefix, may be any stateless weight's.

        So of each shape, as many of the one must move as of the other.
        """
        tensors = self._catalog.tensors
        if not moved or not (unowned := [name for name in self._owners if name not in tensors]):
            return
        bare = [n for n, i in tensors.items() if i.role == "parameter" and not self._state.get(n)]
        by_shape = {self._owners[n].shape for n in unowned} <= {tensors[n].shape for n in bare}
        found: defaultdict[tuple[Any, bool, bool], list[str]] = defaultdict(list)
        for name in (*unowned, *bare):
            found[by_shape and self._owners[name].shape, name in tensors, name in moved] += [name]
        for shape in dict.fromkeys(key[0] for key in found):
            for is_weight in (True, False):
                gone, left = found[shape, is_weight, True], found[shape, not is_weight, False]
                if left and len(gone) > len(found[shape, not is_weight, True]):
                    weight, owner = (gone[0], left[0]) if is_weight else (left[0], gone[0])
                    cause = f"the checkpoint does not say whether {owner!r} is that weight"
                    raise _stranded(next(iter(self._state[owner].values())), weight, cause)

    def _check_flat_state(self, moved: set[str]) -> None:
        """L-BFGS keeps vectors over all of its parameters, as the state of the first."""
        for label, optimizer in self._catalog.optimizers.items():
            names = [self._first_name(p) for g in optimizer.groups.values() for p in g.parameters]
            if name := next(filter(moved.__contains__, names[1:]), None):
                size = sum(self._owners[each].size for each in names if each in self._owners)
                for info in self._state[names[0]].values():
                    if (info.optimizer, info.shape) == (label, (size,)):
                        raise _stranded(info, name, "it is one vector for all parameters")

    def _check_pytree_state(self, moved: set[str], unmoved: set[str]) -> None:
        """Of optax's state, what is no slot has only its last key or its size to go by."""
        weights = [info for info in self._owners.values() if info.role == "parameter"]
        gone = {(i.name.split(".")[-1], i.shape): i.name for i in weights if i.name in moved}
        if not gone or not self._has_optimizers:
            return
        flat = (sum(info.size for info in weights),)
        for info in map(self._owners.__getitem__, sorted(unmoved)):
            *above, last = info.name.split(".")
            is_state = info.role == "other" and not tags.OPTIMIZER_KEYS.isdisjoint(above)
            weight = min(gone.values()) if info.shape == flat else gone.get((last, info.shape))
            if weight and is_state and tags.LEAF in info.attributes:
                cause = f"it may be state of {weight!r}, and is no slot, so it does not follow"
                raise refused(f"{cause}; give it the same steps, or drop it", info.name)

    def _first_name(self, parameter: str) -> str:
        return self._catalog.names_of(parameter)[0]

    def _with_state(
        self, expression: Expression, names: list[str], origins: list[str]
    ) -> Iterator[_Made]:
        name, *aliases = names
        if any(origin in self._catalog.tensors for origin in origins):
            owners = [self._owners[origin] for origin in origins]
            info, own = self._made_of(owners, expression, name)
            key = info.attributes.get(tags.KEY_ATTRIBUTE)
            if key is not None and name != origins[0] and not name.startswith(f"{key}."):
                rest = {k: v for k, v in info.attributes.items() if k != tags.KEY_ATTRIBUTE}
                info = replace(info, attributes=rest)  # It is now for another entry of a state.
            yield replace(info, aliases=tuple(aliases)) if aliases or info.aliases else info, own
        for slot in dict.fromkeys(slot for origin in origins for slot in self._state[origin]):
            yield self._state_of(expression, name, origins, slot)

    def _state_of(self, owner: Expression, name: str, origins: list[str], key: _StateKey) -> _Made:
        found = {each: self._state[each][key] for each in origins if key in self._state[each]}
        first = next(iter(found.values()))
        if absent := [origin for origin in origins if origin not in found]:
            raise _stranded(first, name, f"{absent[0]!r} has no such state")
        is_scalar = all(not info.shape for info in found.values()) and not all(
            not self._owners[origin].shape for origin in origins
        )
        if is_scalar and len({read_whole(self._source, i).tobytes() for i in found.values()}) > 1:
            raise _stranded(first, name, f"it differs between {list_some(map(repr, origins), 3)}")
        if isinstance(owner, Stored) or is_scalar:
            expression: Expression = stored(first.name, _shape_of(first))
            found = {origins[0]: first}
        else:
            expression = self._following(owner, name, found)
        keeps_name = first.parameter == name or first.name != usual_name(first)
        new_name = usual_name(replace(first, parameter=name))
        new_name = first.name if keeps_name and isinstance(owner, Stored) else new_name
        info, expression = self._made_of(list(found.values()), expression, new_name)
        return replace(info, parameter=name, aliases=()), expression

    def _following(self, owner: Expression, name: str, found: dict[str, TensorInfo]) -> Expression:
        """An unreduced gradient has a row for each addend, and each row follows."""
        first = next(iter(found.values()))
        addends = first.shape[: bool(first.reduction)]
        for origin, info in found.items():
            shape = (*addends, *_shape_of(self._owners[origin]))
            if QUANTIZED in info.attributes and not packed.is_fp4(info):
                raise _stranded(info, name, "it is quantized")
            if (_shape_of(info), info.reduction) != (shape, first.reduction):
                raise _stranded(info, name, f"its shape is {info.shape}, and not {shape}")
        state = {origin: stored(info.name, _shape_of(info)) for origin, info in found.items()}
        if not addends:
            return owner.over(lambda each: state[each.name])

        def row(number: int) -> Expression:
            return owner.over(lambda each: picked(state[each.name], 0, number))

        return stacked([row(number) for number in range(addends[0])], 0)

    def _made_of(self, infos: list[TensorInfo], expression: Expression, name: str) -> _Made:
        first = infos[0]
        if isinstance(expression, Stored):
            expression = stored(first.name, first.shape)
            if first.name == name and first.layout is not None:
                return first, expression
            return replace(first, name=name, layout=first.layout or self._everywhere), expression
        for info in infos:
            if QUANTIZED in info.attributes and not packed.is_fp4(info):
                cause = f"{info.name!r} is part of the quantized {quantized_weight_of(info)!r}"
                raise refused(f"{cause}, whose packed words and scales can only be renamed")
            if info.attributes.get(tags.PER_RANK_ATTRIBUTE):
                raise refused(f"each rank saved its own {info.name!r}, which can only be renamed")
            if _kind_of(info) != _kind_of(first):
                cause = f"{first.name!r} is {_kind_of(first)}, and {info.name!r} {_kind_of(info)}"
                raise refused(f"{cause}, so they cannot be joined")
        attributes = {
            key: value
            for key, value in first.attributes.items()
            if key not in _OF_THE_OLD_SHAPE
            and all(key in info.attributes and same(info.attributes[key], value) for info in infos)
        }
        if packed.is_fp4(first):
            expression = in_words(expression)
            attributes |= packed.fp4_attributes(name, expression.shape)
        trainable = first.trainable if len({info.trainable for info in infos}) == 1 else None
        info = replace(first, name=name, shape=expression.shape, layout=self._everywhere, replica=0)
        return replace(info, trainable=trainable, attributes=attributes), expression

    def _regrouped(
        self, name: str, optimizer: Optimizer, origins: Mapping[str, list[str]]
    ) -> Optimizer:
        """Each result takes the place of its first source, so a group keeps its order."""
        results: defaultdict[str, list[str]] = defaultdict(list)
        for result, own in origins.items():
            results[own[0]].append(result)

        def heirs(parameter: str) -> Sequence[str]:
            first = self._first_name(parameter)
            return results[first] if first in self._owners else [parameter]

        labels = {p: label for label, group in optimizer.groups.items() for p in group.parameters}
        for what, by_parameter in (("groups", labels), ("step counts or values", optimizer.state)):
            held = {self._first_name(parameter): each for parameter, each in by_parameter.items()}
            for result, (first, *others) in origins.items():
                for other in others:
                    if not same(_plain(held.get(first)), _plain(held.get(other))):
                        cause = f"{first!r} and {other!r} have different {what} in {name!r}"
                        raise refused(cause + _ADVICE, result)
        groups = {
            label: ParameterGroup(
                [heir for parameter in group.parameters for heir in heirs(parameter)],
                group.hyperparameters,
            )
            for label, group in optimizer.groups.items()
        }
        state = {heir: held for name, held in optimizer.state.items() for heir in heirs(name)}
        origin, attributes = tags.origin_of(optimizer), optimizer.attributes
        if origin.get("keys") == "numbers" and groups != optimizer.groups:
            # Another model may have another order, so a load must go by the names.
            attributes = {**attributes, tags.ORIGIN: {**origin, "keys": "listed"}}
        return replace(optimizer, groups=groups, state=state, attributes=attributes)


_ADVICE = "; to go on without the optimizer, drop 'optimizer/*'"


def _stranded(state: TensorInfo, parameter: str, cause: str) -> Error:
    advice = _ADVICE if state.optimizer else ""
    return refused(
        f"it cannot follow its parameter into {parameter!r}: {cause}{advice}", state.name
    )


def _shape_of(info: TensorInfo) -> tuple[int, ...]:
    """Operations count FP4's numbers, and not its bytes."""
    return packed.unpacked_shape(info.shape) if packed.is_fp4(info) else info.shape


def _kind_of(info: TensorInfo) -> str:
    return f"a {packed.FP4 if packed.is_fp4(info) else info.dtype} {info.role}"


def _plain(held: Any) -> Any:
    return dict(held) if isinstance(held, Mapping) else held
