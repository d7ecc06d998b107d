"""New layouts by name pattern: presets, rules files, and dicts of layouts."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from anyshard._documents.catalog import ROLES, TensorInfo
from anyshard._documents.envelope import (
    Object,
    count,
    expect_only,
    expect_type,
    invalid,
    list_of,
    member,
    parse_json,
)
from anyshard._documents.layouts import parse_step
from anyshard._errors import Code, Error, option
from anyshard._layout.layout import Layout, Mesh, as_layout
from anyshard._layout.steps import Flatten, Pad, Split, Step
from anyshard._storage.locations import Location, local_path
from anyshard._storage.typed_files import read_typed

LayoutChoice = Location | Mapping[str, Layout | Mesh]
PRESETS = ("fsdp2", "flat", "replicated")

_SHARDED_ROLES = ("parameter", "optimizer", "gradient")


@dataclass(frozen=True)
class Rule:
    """Without `steps` a tensor keeps its own, and without `mesh` it goes on the new mesh."""

    patterns: tuple[str, ...]
    steps: tuple[Step, ...] | None
    mesh: Mesh | None = None
    roles: tuple[str, ...] = ()
    min_ndim: int = 0

    def matches(self, info: TensorInfo) -> bool:
        return (
            (not self.roles or info.role in self.roles)
            and len(info.shape) >= self.min_ndim
            and any(
                name == pattern or fnmatchcase(name, pattern)
                for name in (info.name, *info.aliases)
                for pattern in self.patterns
            )
        )


def as_mesh(mesh: Any) -> Mesh | None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise Error(Code.INVALID_ARGUMENT, f"mesh must be an anyshard.Mesh, not {mesh!r}")
    return mesh


def rules_for(choice: LayoutChoice | None, mesh: Mesh | None) -> list[Rule]:
    if choice is None:
        return []
    if isinstance(choice, Mapping):
        layouts = {pattern: as_layout(layout) for pattern, layout in choice.items()}
        return [Rule((pattern,), each.steps, each.mesh) for pattern, each in layouts.items()]
    if choice in PRESETS:
        return _preset(str(choice), mesh)
    path = local_path(choice)
    if not os.path.exists(path):
        cause = (
            option("layout")
            + f" {str(choice)!r} is not one of {', '.join(PRESETS)}, nor a rules file"
        )
        raise Error(Code.INVALID_ARGUMENT, cause)
    try:
        return _parse_rules(parse_json(read_typed(path).encode()))
    except Error as error:
        raise Error(Code.INVALID_ARGUMENT, error.cause, file=path) from None


def _preset(name: str, mesh: Mesh | None) -> list[Rule]:
    axes = tuple(mesh.axes) if mesh is not None and len(mesh.axes) == 1 else ("dp",)
    sharded = {
        "fsdp2": [Rule(("*",), (Split(axes, 0),), None, _SHARDED_ROLES, min_ndim=1)],
        "flat": [Rule(("*",), (Flatten(), Pad(0, 1, axes), Split(axes, 0)), None, _SHARDED_ROLES)],
    }
    return [*sharded.get(name, []), Rule(("*",), ())]


def _parse_rules(document: Any) -> list[Rule]:
    body = expect_type(document, dict, "a rules file")
    expect_only(body, {"$schema", "description", "rules"}, "a rules file")
    rules = []
    for number, rule in enumerate(list_of(body, "rules", dict, required=True), start=1):
        try:
            rules.append(_parse_rule(rule))
        except Error as error:
            error.cause = f"rule {number}: {error.cause}"
            raise
    return rules


def _parse_rule(body: Object) -> Rule:
    expect_only(
        body, {"description", "match", "role", "min_ndim", "steps", "mesh", "ranks"}, "a rule"
    )
    body = _listed(_listed(body, "match"), "role")
    roles = tuple(list_of(body, "role", str))
    if unknown := set(roles) - set(ROLES):
        raise invalid(f"role {min(unknown)!r} is not one of {', '.join(ROLES)}")
    mesh = steps = None
    if "mesh" in body or "ranks" in body:
        ranks = list_of(body, "ranks", int) if "ranks" in body else None
        mesh = Mesh(member(body, "mesh", dict), ranks=ranks)
    if "steps" in body:
        given = list_of(body, "steps", dict)
        steps = tuple(parse_step(_listed(_listed(step, "axis"), "indices"), []) for step in given)
    patterns = tuple(list_of(body, "match", str, required=True))
    return Rule(patterns, steps, mesh, roles, count(body.get("min_ndim", 0), "'min_ndim'"))


def _listed(body: Object, name: str) -> Object:
    """Let one item stand for a list of one."""
    return body | {name: [body[name]]} if type(body.get(name, [])) is not list else body
