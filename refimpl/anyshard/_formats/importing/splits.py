"""The layouts that several formats have in common."""

from __future__ import annotations

from collections.abc import Sequence

from anyshard._layout.layout import Layout, Mesh


def flat_layout(mesh: Mesh) -> Layout:
    """How ZeRO stage 3 and ruda hold each parameter."""
    return mesh.flatten().pad(axis="dp").split("dp")


def split_into(
    mesh: Mesh, axis: str, dim: int, sizes: Sequence[int], rules: Sequence[str]
) -> Layout:
    """By the first rule that gives these sizes, since only a rule follows a new world size."""
    line, whole = Mesh({axis: len(sizes)}), (sum(sizes),)
    for rule in rules:
        cut = line.split(axis, 0, rule)
        if all(cut.local_shape(whole, rank) == (size,) for rank, size in enumerate(sizes)):
            return mesh.split(axis, dim, rule)
    return mesh.split(axis, dim, sizes)
