"""A file is an outline with records in it. Nothing in it names them, so their structure must."""

from __future__ import annotations

import re
from collections.abc import Iterator
from os.path import basename
from typing import Any

from anyshard._documents.envelope import invalid
from anyshard._formats.importing.packed_source import PackedTensor
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda.containers import PLAIN, TABLE, UNKNOWN, Container
from anyshard._formats.ruda.patterns import Field, evidence
from anyshard._formats.ruda.records import ITSELF, Record, read_record
from anyshard._formats.ruda.scanning import Skeleton
from anyshard._formats.ruda.wire import id_text, parse_id, with_gaps
from anyshard._sources.problems import unsupported

Names = tuple[str, ...]
Trail = tuple[int, ...]

_MOST_DEPTH, _MOST_VISITS = 100, 2**12
_SHARD = {"local", "logical_shape", "rank", "world_size"}  # a sharded Param in a plain record
_OF_SCHEDULER = re.compile(r"sched|(?<![a-z])lr(?![a-z])", re.IGNORECASE)


class Outline:
    """`packed` is the file's item with a gap for each record. `skipped` categories become nil."""

    def __init__(self, path: str, skeleton: Skeleton, skipped: Names) -> None:
        self.path, self._name, self._skipped, self._visits = path, basename(path), skipped, 0
        match tree := skeleton.parse():
            case {"metadata": {"float": str()} as metadata, "item": item, **rest}:
                self.metadata: dict[str, str] = metadata
            case _:
                raise invalid("it is not a ruda record: a map of 'metadata' and 'item'")
        if not all(type(text) is str for pair in metadata.items() for text in pair):
            raise invalid("its metadata is not all text")
        if unknown := [key for key in rest if key != "_b"]:
            raise unsupported(f"it has the unknown field {unknown[0]!r:.80} beside its 'item'")
        other = table.ADAPTOR if item == {} else UNKNOWN  # an optimizer that has made no step
        route = ([*tree].index("item"),)
        self.packed, self.records = with_gaps(self._lift(item, route, (), (), other))
        for record in self.records:
            if not record["world"] and record.container is not PLAIN:
                record.data = skeleton.bytes_at(record.route)
            if record.container.category not in table.CARRIED and record.container is not PLAIN:
                record.tree = None

    def _lift(self, tree: Any, route: Trail, key: Names, prefix: Names, other: Container) -> Any:
        """`prefix` starts a parameter's name. `other` is what the tree is, if no record."""
        kind = _container_of(tree) or other
        record = Record(kind, self.path, ".".join(key), route, tree)
        if kind.category in self._skipped:
            return None
        if kind is PLAIN:
            _read_module(record, prefix)
        elif kind.category == table.WRAPPER or (kind is UNKNOWN and self._enters(tree, route)):
            inside = self._lift_inside(record, key, prefix)
            found = [each.container for each in with_gaps(inside)[1]]
            if kind is not UNKNOWN or any(each.category != table.OPAQUE for each in found):
                return inside
            record.container = next((each for each in found if each is not UNKNOWN), UNKNOWN)
        elif kind.category not in table.CARRIED or "job_size" in kind.fields:
            read_record(record)
        elif type(tree) in (int, float) and _OF_SCHEDULER.search(record.key or self._name):
            record.container = table.SCHEDULER
        return record

    def _enters(self, tree: Any, route: Trail) -> bool:
        """A long list of small things is the application's data, and holds no record."""
        if not any(type(child) in (dict, tuple) for _, child in _items(tree)):
            return False
        self._visits += len(tree)
        return self._visits < _MOST_VISITS and len(route) < _MOST_DEPTH

    def _lift_inside(self, record: Record, key: Names, prefix: Names) -> Any:
        """A wrapper's named fields are open to anything. The rest are its own settings."""
        lifted, known, tree = {}, dict(_items(record.container.pattern)), record.tree
        for position, (at, child) in enumerate(_items(tree)):
            label = field.name if isinstance(field := known.get(at), Field) else ""
            route, inner = (*record.route, position), (*key, label or str(at))
            if field == 1 != child:
                raise invalid(f"it has version {child!r:.80}, and ruda has only 1")
            if type(tree) is tuple and _is_param(child):  # It may be a shard of who knows what.
                lifted[at] = Record(UNKNOWN, self.path, ".".join(inner), route, child)
                continue
            other = {"": table.SETTING, "scheduler": table.SCHEDULER}.get(label, UNKNOWN)
            name = () if label == "model" else (*prefix, inner[-1])
            lifted[at] = self._lift(child, route, inner, name, other if at in known else UNKNOWN)
        return lifted if type(tree) is dict else list(lifted.values())


def _container_of(tree: Any) -> Container | None:
    for kind in TABLE.values() if type(tree) in (dict, tuple) else ():
        if kind.pattern and evidence(kind.pattern, tree) > 0:
            rows = tree["entries"] if kind is table.DTYPE_RECORD else ()  # It allows an id twice.
            ids = [row[0] for row in rows if type(row) is tuple and row and type(row[0]) is int]
            return kind if len(set(ids)) == len(ids) else None
    leaves = (_is_param(leaf) for _, leaf, _ in _leaves(tree, ()))
    return PLAIN if next(leaves, False) and all(leaves) else None


def _items(tree: Any) -> Any:
    if type(tree) is dict:
        return tree.items()
    return enumerate(tree if type(tree) in (tuple, list) else ())


def _is_param(tree: Any) -> bool:
    return type(tree) is dict and "param" in tree and type(tree.get("id")) is str


def _leaves(tree: Any, name: Names) -> Iterator[tuple[Names, Any, bool]]:
    """Each but nil, with its name, and whether it is marked as a shard."""
    if len(name) > _MOST_DEPTH:
        raise invalid("its values nest too deep")
    if type(tree) in (dict, tuple) and not _is_param(tree):
        is_shard = type(tree) is dict and tree.keys() == _SHARD
        for key, child in _items(tree):
            inner = _leaves(child, (*name, str(key)))
            yield from [(name, child, True)] if is_shard and child else inner
    elif tree is not None:
        yield name, tree, False


def _read_module(record: Record, prefix: Names) -> None:
    """Here names and ids meet. It does not say how anything is sharded."""
    params = list(_leaves(record.tree, prefix))
    if not all(len(param) == 2 and type(param["param"]) is PackedTensor for _, param, _ in params):
        record.container = table.QUANTIZED
        return
    tensors: dict[int, Any] = {}
    record.columns = {"id": tensors, "tensors": tensors, "is_shard": {}}
    for path, param, is_shard in params:
        number, tensor = parse_id(param["id"]), param["param"]
        record.leaves.append((number, name := ".".join(path) or id_text(number)))
        first = tensors.setdefault(number, {ITSELF: tensor})[ITSELF]
        if first is not tensor and not first.equals(tensor):
            raise invalid(f"the tied {dict(record.leaves[::-1])[number]!r} and {name!r} differ")
        record["is_shard"].update({number: True} if is_shard else {})
    record.tree = with_gaps(_without_params(record.tree))[0]


def _without_params(tree: Any) -> Any:
    if _is_param(tree) or tree is None:
        return tree and ...
    inside = {key: _without_params(child) for key, child in _items(tree)}
    return inside if type(tree) is dict else list(inside.values())
