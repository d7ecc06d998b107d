"""What spec/resharding.md makes of a content whose tensors keep their steps on a new mesh."""

import math

from anyshard_conformance import oracle
from anyshard_conformance.content import buffer_of
from anyshard_conformance.oracle import Json


def resized(
    content: Json, mesh: Json, rule: str | None = None, align: int | None = None
) -> tuple[Json, list[str]]:
    """The content on `mesh`, and the codes of any faults, for which it has to be refused."""
    world_size, codes, tensors = len(oracle.ranks_of(mesh)), set(), []
    for tensor in content["tensors"]:
        layout = tensor.get("layout")
        if layout and ("regions" in layout or "ranks" in layout["mesh"]):
            if world_size != content["world_size"]:
                codes.add("resize_refused")
        elif layout:
            try:
                layout = _moved(layout, mesh, rule, align)
                for rank in range(world_size):
                    oracle.view(tensor["shape"], layout, rank)
                tensor = tensor | {"layout": layout}
            except oracle.Misfit:
                codes.add("invalid_layout")
            except _Refused:
                # A step that comes before the one refused may not fit either.
                codes.update(["resize_refused", *(["invalid_layout"] if _is_rigid(layout) else [])])
        tensors.append(tensor)
    return content | {"world_size": world_size, "tensors": tensors}, sorted(codes)


class _Refused(Exception):
    """One of the cases of RES-3."""


def _moved(layout: Json, mesh: Json, rule: str | None, align: int | None) -> Json:
    old, new = (
        {axis["name"]: axis["size"] for axis in each["axes"]} for each in (layout["mesh"], mesh)
    )

    def changes(axis: list[str]) -> bool:
        if not new.keys() >= set(axis):
            raise _Refused
        return math.prod(old[name] for name in axis) != math.prod(new[name] for name in axis)

    steps = []
    for step in layout["steps"]:
        is_resized = changes(step.get("axis", []))
        if is_resized and isinstance(step.get("rule"), list) and rule:
            step = step | {"rule": rule}
        elif is_resized and (step["step"] == "own" or isinstance(step.get("rule"), list)):
            raise _Refused
        elif buffer := step.get("buffer"):
            members = [
                member | {"layout": _moved(member["layout"], mesh, rule, align)}
                for member in buffer["members"]
            ]
            cuts = [each for each in _steps_of(buffer) if each["step"] in ("own", "split")]
            names = [name for each in (buffer, *cuts) for name in each.get("axis", [])]
            if [name for name in names if changes([name])] and "offsets" in buffer:
                if not align:
                    raise _Refused
                kept = {k: v for k, v in buffer.items() if k not in ("offsets", "length")}
                buffer = kept | {"align": align}
            step = step | {"buffer": buffer | {"members": members}}
        steps.append(step)
    return {"mesh": mesh, "steps": steps}


def _is_rigid(layout: Json) -> bool:
    """Whether there are meshes that the layout's steps do not fit."""
    steps = _steps_of(buffer) if (buffer := buffer_of(layout)) else layout["steps"]
    return any(
        step.get("rule") == "even" or "parts" in step or step.get("sections", 1) != 1
        for step in steps
    )


def _steps_of(buffer: Json) -> list[Json]:
    return [step for member in buffer["members"] for step in member["layout"]["steps"]]
