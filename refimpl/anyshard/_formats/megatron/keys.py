"""How Megatron names its files, and what a key says about its tensor."""

from __future__ import annotations

import re

from anyshard._documents.tags import MASTER_SLOT

CONFIG, COMMON = "metadata.json", "common.pt"
LATEST = "latest_checkpointed_iteration.txt"  # verl marks its runs so too
OBJECTS_VALUE = "sharded_objects"

# The distributed optimizer's name for a master copy, and that of the others.
MASTER_KEYS = ("param", "fp32_param")
# The precision-aware optimizer keeps, as its "param", only the 16 bits that bfloat16 lacks.
REMAINDER_SLOT = "param_remainder"
# An attribute of the optimizer, if the experts had one of their own in a chain.
EXPERT_PARALLEL = "expert_parallel"

OF_OPTIMIZER = re.compile(r"(?:chained_[0-9]+\.)*optimizer\.")
SLOT_KEY = re.compile(rf"{OF_OPTIMIZER.pattern}state\.([^.]+)\.(.+)")

_STACK = re.compile(r"(?:^|\.)(?:layers|experts\.experts)(?=\.[^0-9])")


def slot_named(key: str) -> str:
    return MASTER_SLOT if key in MASTER_KEYS else key


def is_slot_of(key: str, parameter: str) -> bool:
    return (match := SLOT_KEY.fullmatch(key)) is not None and match[2] == parameter


def stacked_axes(key: str) -> int:
    """How many leading axes count layers and experts, which a live parameter does not have."""
    return len(_STACK.findall(key))


def is_expert(key: str) -> bool:
    return ".experts." in key
