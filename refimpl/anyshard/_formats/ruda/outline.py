"""A file is an outline with records in it. Nothing in it names them, so their structure must."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from anyshard._documents.envelope import invalid
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda import patterns
from anyshard._formats.ruda.containers import PLAIN, TABLE, UNKNOWN, Container
from anyshard._formats.ruda.patterns import Field
from anyshard._formats.ruda.records import ITSELF, Record, read_record
from anyshard._formats.ruda.scanning import Structure
from anyshard._formats.ruda.wire import Tensor, id_text, parse_id, with_gaps
from anyshard._sources.problems import unsupported

CARRIED = (table.SHARED, table.SAMPLER, table.BY_PARTITION, table.OPAQUE)

_MAY_BE_CARRIED = (table.BARE_GRADIENTS, table.ZERO1)  # if the other ranks' do not fit with them
_BY_LABEL = {"": table.SETTING, "scheduler": table.SCHEDULER}
_MOST_DEPTH, _MOST_VISITS = 100, 2**13
_SHARD = {"local", "logical_shape", "rank", "world_size"}  # a sharded Param in a plain record
_OF_SCHEDULER = re.compile(r"sched|(?<![a-z])lr(?![a-z])", re.IGNORECASE)


class Outline(NamedTuple):
    path: str
    metadata: dict[str, str]
    packed: bytes  # with a gap for each record
    records: list[Record]


class _Spot(NamedTuple):
    route: tuple[int, ...]  # by position
    key: tuple[str, ...] = ()
    name: tuple[str, ...] = ()  # what a parameter's name starts with


def read_outline(path: str, structure: Structure, skipped: tuple[str, ...]) -> Outline:
    """Records of the `skipped` categories become nil."""
    match tree := structure.parse():
        case {"metadata": {"float": str()} as metadata, "item": item, **rest}:
            if unknown := [key for key in rest if key != "_b"]:
                raise unsupported(f"it has the unknown field {unknown[0]!r:.80} beside its 'item'")
        case _:
            raise invalid("it is not a ruda record: a map of 'metadata' and 'item'")
    lifted = _Lifter(path, skipped, count()).lift(item, _Spot((list(tree).index("item"),)))
    packed, records = with_gaps(lifted)
    for record in records:
        if record.container.category in CARRIED or record.container in _MAY_BE_CARRIED:
            record.blob = structure.bytes_at(record.route)
        elif record.container is not PLAIN:
            record.tree = None
    return Outline(path, metadata, packed, records)


class _Lifter(NamedTuple):
    path: str
    skipped: tuple[str, ...]
    visits: Iterator[int]

    def lift(self, tree: Any, spot: _Spot, otherwise: Container = UNKNOWN) -> Any:
        if len(spot.route) > _MOST_DEPTH:
            raise invalid("its values nest too deep")
        container = _container_of(tree) or otherwise
        record = Record(container, ".".join(spot.key), self.path, spot.route, tree)
        if container.category in self.skipped:
            return None
        if container is PLAIN:
            record.container = _read_module(record, spot.name)
        elif container.category == table.WRAPPER or (container is UNKNOWN and self._enters(tree)):
            inside = self._lift_inside(tree, spot, container.pattern)
            found = [each.container for each in with_gaps(inside)[1]]
            if container is not UNKNOWN or any(each.category != table.OPAQUE for each in found):
                return inside
            record.container = next((each for each in found if each is not UNKNOWN), UNKNOWN)
        elif container.category not in CARRIED or container.category == table.SAMPLER:
            read_record(record)
        elif container is UNKNOWN and type(tree) in (int, float):
            name = spot.key[-1] if spot.key else os.path.basename(self.path)
            record.container = table.SCHEDULER if _OF_SCHEDULER.search(name) else UNKNOWN
        return record

    def _enters(self, tree: Any) -> bool:
        """A long list of small things is the application's data, and holds no record."""
        inner = sum(type(child) in (dict, tuple) for _, child in _items(tree))
        return bool(inner) and len(tree) <= _MOST_VISITS and next(self.visits) < _MOST_VISITS

    def _lift_inside(self, tree: Any, spot: _Spot, pattern: Any) -> Any:
        """A wrapper's named fields are open to anything. The rest are its own settings."""
        lifted, known = {}, dict(_items(pattern))
        is_row = type(tree) is tuple and not pattern and type(tree[0]) is int and len(tree) > 4
        for position, (key, child) in enumerate(_items(tree)):
            label = each.name if isinstance(each := known.get(key), Field) else ""
            name = () if label == "model" else (*spot.name, label or str(key))
            inner = _Spot((*spot.route, position), (*spot.key, label or str(key)), name)
            if each == 1 != child:
                raise invalid(f"it has version {child!r:.80}, and ruda has only 1")
            kind = _BY_LABEL.get(label, UNKNOWN) if key in known else UNKNOWN
            if is_row and _is_param(child):  # It may be a shard, and no record says of what.
                lifted[key] = Record(UNKNOWN, ".".join(inner.key), self.path, inner.route, child)
            else:
                lifted[key] = self.lift(child, inner, kind)
        return lifted if type(tree) is dict else list(lifted.values())


def _container_of(tree: Any) -> Container | None:
    if type(tree) not in (dict, tuple) or not tree:
        return None
    for container in TABLE.values():
        if container.pattern and patterns.evidence(container.pattern, tree) > 0:
            ids = [row[0] for row in tree["entries"]] if container is table.DTYPE_RECORD else []
            return container if len(set(map(str, ids))) == len(ids) else None  # It allows twins.
    leaves = (_is_param(leaf) for _, leaf, _ in _leaves(tree) if leaf is not None)
    return PLAIN if next(leaves, False) and all(leaves) else None


def _items(tree: Any) -> Any:
    if type(tree) is dict:
        return tree.items()
    return enumerate(tree if type(tree) in (tuple, list) else ())


def _is_param(tree: Any) -> bool:
    return type(tree) is dict and "param" in tree and type(tree.get("id")) is str


def _leaves(tree: Any, name: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any, bool]]:
    """Each with its name, and whether it is marked as a shard."""
    if len(name) > _MOST_DEPTH:
        raise invalid("its values nest too deep")
    if type(tree) is dict and tree.keys() == _SHARD and _is_param(tree["local"]):
        yield name, tree["local"], True
    elif type(tree) in (dict, tuple) and not _is_param(tree):
        for key, child in _items(tree):
            yield from _leaves(child, (*name, str(key)))
    else:
        yield name, tree, False


def _read_module(record: Record, prefix: tuple[str, ...]) -> Container:
    """Here names and ids meet. It does not say how anything is sharded."""
    params = [each for each in _leaves(record.tree, prefix) if each[1] is not None]
    if not all(len(param) == 2 and type(param["param"]) is Tensor for _, param, _ in params):
        return table.QUANTIZED
    for path, param, is_shard in params:
        number, tensor = parse_id(param["id"]), param["param"]
        record.leaves.append((number, name := ".".join(path) or id_text(number)))
        first = record.tensors.setdefault(number, {ITSELF: tensor})[ITSELF]
        if first is not tensor and not first.equals(tensor):
            raise invalid(f"the tied {dict(record.leaves[::-1])[number]!r} and {name!r} differ")
        record.columns.setdefault("is_shard" if is_shard else "id", {})[number] = True
    record.columns["id"] = dict.fromkeys(record.tensors)
    record.tree = with_gaps(_without_params(record.tree))[0]
    return PLAIN


def _without_params(tree: Any) -> Any:
    if _is_param(tree) or tree is None:
        return tree and ...
    inside = {key: _without_params(child) for key, child in _items(tree)}
    return inside if type(tree) is dict else list(inside.values())
