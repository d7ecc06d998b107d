"""Meshes, buffers and layouts as JSON: three tables, in which each distinct one stands once."""

from __future__ import annotations

from typing import Any

from anyshard._documents.catalog import Explicit
from anyshard._documents.envelope import (
    Object,
    count,
    entry,
    expect_only,
    expect_type,
    invalid,
    list_of,
    member,
    optional,
)
from anyshard._documents.values import check_name
from anyshard._errors import Code, Error
from anyshard._layout.buffer import FlatBuffer
from anyshard._layout.layout import Layout, Mesh, interned
from anyshard._layout.steps import Flatten, Member, Own, Pad, Split, Step

_STEP_MEMBERS = {
    "own": {"step", "axis", "indices"},
    "split": {"step", "axis", "dim", "rule", "unit", "parts", "sections"},
    "pad": {"step", "dim", "multiple", "axis", "per_rank"},
    "flatten": {"step"},
    "member": {"step", "buffer", "index"},
}


class LayoutTables:
    """Numbers layouts as they come, along with the meshes and buffers that they refer to."""

    def __init__(self) -> None:
        self.tables: dict[str, list[Object]] = {"meshes": [], "buffers": [], "layouts": []}
        self._numbers: dict[object, int] = {}

    def number(self, item: Layout | Explicit | Mesh | FlatBuffer) -> int:
        if (number := self._numbers.get(item)) is None:
            table, encoded = self._encode(item)
            number = self._numbers[item] = len(self.tables[table])
            self.tables[table].append(encoded)
        return number

    def _encode(self, item: Layout | Explicit | Mesh | FlatBuffer) -> tuple[str, Object]:
        if isinstance(item, Mesh):
            axes = [{"name": name, "size": size} for name, size in item.axes.items()]
            return "meshes", {"axes": axes} | _unless(None, ranks=item.ranks)
        if isinstance(item, Explicit):
            return "layouts", {"ranks": item.ranks}
        if isinstance(item, Layout):
            steps = [self._encode_step(step) for step in item.steps]
            return "layouts", {"mesh": self.number(item.mesh), "steps": steps}
        members = [
            {"name": name, "shape": shape, "layout": self.number(layout)}
            for name, shape, layout in item.members
        ]
        return "buffers", (
            {"name": check_name(item.name, "a buffer's name"), "members": members}
            | _unless((), axis=item.axes)
            | _unless(1, align=item.align, multiple=item.multiple, per_rank=item.per_rank)
            | _unless(None, offsets=item.offsets, length=item.length)
        )

    def _encode_step(self, step: Step) -> Object:
        match step:
            case Own():
                return {"step": "own", "axis": step.axes, "indices": step.indices}
            case Split():
                return (
                    {"step": "split", "axis": step.axes, "dim": step.dim, "rule": step.rule}
                    | _unless(1, unit=step.unit, sections=step.sections)
                    | _unless(None, parts=step.parts)
                )
            case Pad():
                return (
                    {"step": "pad", "dim": step.dim}
                    | _unless((), axis=step.axes)
                    | _unless(1, multiple=step.multiple, per_rank=step.per_rank)
                )
            case Flatten():
                return {"step": "flatten"}
            case Member():
                return {"step": "member", "buffer": self.number(step.buffer), "index": step.index}


def parse_layouts(body: Object) -> list[Layout | Explicit]:
    meshes = [_parse_mesh(mesh) for mesh in list_of(body, "meshes", dict)]
    entries = list_of(body, "layouts", dict)
    # Buffers refer to layouts without a member step, and the other layouts refer to buffers.
    plain = [None if _has_member(each) else _parse_layout(each, meshes, []) for each in entries]
    world_size = count(body.get("world_size"), "'world_size'", 1)
    buffers = [
        _parse_buffer(buffer, plain, world_size) for buffer in list_of(body, "buffers", dict)
    ]
    return [
        layout or _parse_layout(each, meshes, buffers)
        for layout, each in zip(plain, entries, strict=True)
    ]


def parse_step(body: Object, buffers: list[FlatBuffer]) -> Step:
    kind = member(body, "step", str)
    if kind not in _STEP_MEMBERS:
        raise invalid(f"step {kind!r} is not one of {', '.join(_STEP_MEMBERS)}")
    expect_only(body, _STEP_MEMBERS[kind], f"a {kind} step")
    axes = list_of(body, "axis", str, required=kind in ("own", "split"))
    if kind == "own":
        return Own.of(axes, list_of(body, "indices", int, required=True))
    if kind == "split":
        return Split.of(
            axes,
            member(body, "dim", int),
            _one_or_list(body, "rule", str, "ceil"),
            _factor(body, "unit"),
            optional(body, "parts", int),
            _one_or_list(body, "sections", int, 1),
        )
    if kind == "pad":
        return Pad.of(
            member(body, "dim", int), _factor(body, "multiple"), axes, _factor(body, "per_rank")
        )
    if kind == "flatten":
        return Flatten()
    buffer = entry(buffers, body.get("buffer"), "buffer")
    entry(buffer.members, body.get("index"), "member")
    return Member(buffer, body["index"])


def _unless(default: Any, **members: Any) -> Object:
    return {name: value for name, value in members.items() if value != default}


def _factor(body: Object, name: str) -> int:
    return expect_type(body.get(name, 1), int, repr(name))


def _one_or_list(body: Object, name: str, kind: type[Any], default: Any) -> Any:
    value = body.get(name, default)
    return list_of(body, name, int) if type(value) is list else expect_type(value, kind, repr(name))


def _parse_mesh(body: Object) -> Mesh:
    axes = list_of(body, "axes", dict, required=True)
    sizes = {member(axis, "name", str): member(axis, "size", int) for axis in axes}
    if len(sizes) < len(axes):  # LAY-1
        raise Error(Code.INVALID_LAYOUT, "a mesh has two axes of one name")
    return Mesh(sizes, ranks=list_of(body, "ranks", int) if "ranks" in body else None)


def _has_member(layout: Object) -> bool:
    return any(step.get("step") == "member" for step in list_of(layout, "steps", dict))


def _parse_layout(body: Object, meshes: list[Mesh], buffers: list[FlatBuffer]) -> Layout | Explicit:
    if "ranks" in body:
        expect_only(body, {"ranks"}, "an explicit layout")
        ranks = [count(rank, "a rank") for rank in member(body, "ranks", list)]
        if len(set(ranks)) < len(ranks):  # DOC-2
            raise Error(Code.INVALID_LAYOUT, "an explicit layout lists a rank twice")
        return Explicit(tuple(ranks))
    expect_only(body, {"mesh", "steps"}, "a layout")
    steps = [parse_step(step, buffers) for step in list_of(body, "steps", dict, required=True)]
    return interned(Layout(entry(meshes, body.get("mesh"), "mesh"), steps))


def _parse_buffer(
    body: Object, layouts: list[Layout | Explicit | None], world_size: int
) -> FlatBuffer:
    name = check_name(member(body, "name", str), "a buffer's name")
    members = list_of(body, "members", dict, required=True)
    shapes, steps = {}, {}
    for each in members:
        key = check_name(member(each, "name", str), "a member's name")
        layout = entry(layouts, each.get("layout"), "layout")
        if key in shapes or not isinstance(layout, Layout) or Flatten() not in layout.steps:
            raise Error(  # LAY-8
                Code.INVALID_LAYOUT,
                f"member {key!r} of buffer {name!r} repeats, or its layout does not end flat",
            )
        layout.mesh._check_world(world_size)  # Before the buffer is arranged for each position.
        shapes[key], steps[key] = member(each, "shape", list), layout
    if not members:  # LAY-8
        raise Error(Code.INVALID_LAYOUT, f"buffer {name!r} has no members")
    return FlatBuffer(
        name,
        next(iter(steps.values())).mesh,
        shapes,
        axis=list_of(body, "axis", str),
        layouts=steps,
        align=_factor(body, "align"),
        multiple=_factor(body, "multiple"),
        per_rank=_factor(body, "per_rank"),
        offsets=list_of(body, "offsets", int) if "offsets" in body else None,
        length=optional(body, "length", int),
    )
