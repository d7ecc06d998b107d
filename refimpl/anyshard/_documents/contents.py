"""A Catalog as JSON: the members that a declaration and a manifest share."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter

from anyshard import _dtypes, _limits
from anyshard._documents.catalog import (
    Catalog,
    Explicit,
    Optimizer,
    ParameterGroup,
    TensorInfo,
    check_catalog,
)
from anyshard._documents.envelope import (
    Object,
    count,
    entry,
    invalid,
    list_of,
    member,
    optional,
)
from anyshard._documents.layouts import LayoutTables, parse_layouts
from anyshard._documents.values import check_text, decode_named, encode_named, parse_dtype
from anyshard._errors import blame
from anyshard._layout.integers import as_shape
from anyshard._layout.layout import Layout

_OPTIONAL = ("parameter", "optimizer", "slot", "reduction", "trainable")
_optional_of = attrgetter(*_OPTIONAL)
_NONE_GIVEN = (None,) * len(_OPTIONAL)


def encode_catalog(catalog: Catalog) -> Object:
    return {
        "world_size": catalog.world_size,
        "value_ranks": catalog.value_ranks,
        **encode_tables(catalog.tensors),
        "optimizers": [_encode_optimizer(*item) for item in catalog.optimizers.items()],
        "values": encode_named(catalog.values),
    }


def encode_tables(tensors: Mapping[str, TensorInfo]) -> Object:
    layouts = LayoutTables()
    entries = [_encode_tensor(info, layouts) for info in tensors.values()]
    return {**layouts.tables, "tensors": entries}


def parse_tensors(body: Object) -> dict[str, TensorInfo]:
    layouts = parse_layouts(body)
    tensors = {}
    entries = _by_name(list_of(body, "tensors", dict, required=True), "tensor")
    with blame() as culprit:
        for name, each in entries.items():
            culprit.tensor = name
            tensors[name] = _parse_tensor(name, each, layouts)
    return tensors


def parse_catalog(body: Object, tensors: Mapping[str, TensorInfo] | None = None) -> Catalog:
    """`tensors` are those of the body, if they have been parsed already."""
    tensors = parse_tensors(body) if tensors is None else tensors
    optimizers = _by_name(list_of(body, "optimizers", dict), "optimizer")
    catalog = Catalog(
        count(body.get("world_size"), "'world_size'", 1, _limits.RANKS),
        tensors,
        {name: _parse_optimizer(each) for name, each in optimizers.items()},
        decode_named(body, "values"),
        count(body.get("value_ranks", 0), "'value_ranks'", 0, _limits.RANKS),
    )
    check_catalog(catalog)
    return catalog


def _by_name(entries: list[Object], what: str) -> dict[str, Object]:
    named: dict[str, Object] = {}
    for each in entries:
        if named.setdefault(member(each, "name", str), each) is not each:  # MOD-1
            raise invalid(f"the {what} name {each['name']!r} is used twice")
    return named


def _encode_tensor(info: TensorInfo, layouts: LayoutTables) -> Object:
    body: Object = {
        "name": info.name,
        "shape": info.shape,
        "dtype": _dtypes.name_of(info.dtype),
        "role": info.role,
    }
    if info.layout is not None:
        body["layout"] = layouts.number(info.layout)
    if info.replica:
        body["replica"] = info.replica
    if (given := _optional_of(info)) != _NONE_GIVEN:
        for name, value in zip(_OPTIONAL, given, strict=True):
            if value is not None:
                body[name] = value
    if info.aliases:
        body["aliases"] = info.aliases
    if info.attributes:
        with blame(tensor=info.name):
            body["attributes"] = encode_named(info.attributes)
    return body


def _parse_tensor(name: str, body: Object, layouts: list[Layout | Explicit]) -> TensorInfo:
    return TensorInfo(
        name,
        as_shape(member(body, "shape", list)),
        parse_dtype(body),
        entry(layouts, body["layout"], "layout") if "layout" in body else None,
        role=member(body, "role", str),
        parameter=member(body, "parameter", str) if "parameter" in body else None,
        optimizer=member(body, "optimizer", str) if "optimizer" in body else None,
        slot=member(body, "slot", str) if "slot" in body else None,
        reduction=member(body, "reduction", str) if "reduction" in body else None,
        trainable=member(body, "trainable", bool) if "trainable" in body else None,
        aliases=tuple(list_of(body, "aliases", str)) if "aliases" in body else (),
        attributes=decode_named(body, "attributes") if "attributes" in body else {},
        replica=count(body["replica"], "'replica'") if "replica" in body else 0,
    )


def _encode_optimizer(name: str, optimizer: Optimizer) -> Object:
    groups = [
        {
            "name": group_name,
            "parameters": group.parameters,
            "hyperparameters": encode_named(group.hyperparameters),
        }
        for group_name, group in optimizer.groups.items()
    ]
    return {
        "name": name,
        "algorithm": check_text(optimizer.algorithm, "the algorithm"),
        "groups": groups,
        "state": {key: encode_named(values) for key, values in optimizer.state.items()},
        "attributes": encode_named(optimizer.attributes),
    }


def _parse_optimizer(body: Object) -> Optimizer:
    groups = {
        name: ParameterGroup(
            list_of(group, "parameters", str, required=True), decode_named(group, "hyperparameters")
        )
        for name, group in _by_name(list_of(body, "groups", dict), "group").items()
    }
    state: Object = optional(body, "state", dict) or {}
    return Optimizer(
        check_text(optional(body, "algorithm", str) or "", "the algorithm"),
        groups,
        {parameter: decode_named(state, parameter) for parameter in state},
        decode_named(body, "attributes"),
    )
