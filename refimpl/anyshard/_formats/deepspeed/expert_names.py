"""Each rank numbers its experts from 0, and a checkpoint of ours numbers them across the ranks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

EXPERTS = "experts.deepspeed_experts."

_NAME = re.compile(rf"(.*deepspeed_moe\.{re.escape(EXPERTS)})([0-9]{{1,6}})(\..*)")
_GROUP = re.compile(r"ep_size_([1-9][0-9]{0,5})")


class ExpertName(NamedTuple):
    layer: str  # all that comes before the number
    number: int
    rest: str


def parse_expert(name: Any) -> ExpertName | None:
    match = _NAME.fullmatch(name) if isinstance(name, str) and EXPERTS in name else None
    return ExpertName(match[1], int(match[2]), match[3]) if match else None


def renumbered(name: str, number: int) -> str:
    """Any name but an expert's stays as it is."""
    expert = parse_expert(name)
    return f"{expert.layer}{number}{expert.rest}" if expert else name


def count_experts(names: Iterable[str]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for layer, number, _ in filter(None, map(parse_expert, names)):
        counts[layer] = max(counts.get(layer, 0), number + 1)
    return counts


def place_of(name: str, counts: Mapping[str, int], ep_size: int) -> tuple[int | None, str]:
    """The expert-parallel rank that holds it, or None for all, and the name that it has there."""
    expert = parse_expert(name)
    if expert is None or expert.layer not in counts:
        return None, name
    rank, number = divmod(expert.number, max(counts[expert.layer] // ep_size, 1))
    return rank, renumbered(name, number)


def ep_size_of(group: Mapping[Any, Any]) -> int | None:
    """DeepSpeed names a group of experts' parameters after the number of ranks that share them."""
    name = group.get("name")
    match = _GROUP.fullmatch(name) if isinstance(name, str) and group.get("moe") is True else None
    return int(match[1]) if match else None
