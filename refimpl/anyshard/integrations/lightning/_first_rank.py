"""Of what is not sharded, Lightning keeps the first rank's. A loss or a timer differs on others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.distributed.tensor import DTensor

from anyshard._state.trees import is_stateful, members_in
from anyshard.torch import PerRank
from anyshard.torch._live.placements import is_tensor

_MOST_SENT_BYTES = 2**16


def as_on_first_rank(
    state: dict[str, Any], is_first: bool, broadcast: Callable[[Any], Any]
) -> dict[str, Any]:
    """What this rank is to save. A value may be the first rank's alone.

    A tensor that only one rank had would need a new owner in a reshard, so all get the small ones.
    """
    small = move_data_to_device(_pruned(state, _is_sent), "cpu") if is_first else None
    small = broadcast(small)
    return state if is_first else _merged(small, _pruned(state, _is_joint))


def _is_small(item: Any) -> bool:
    is_plain = isinstance(item, torch.Tensor) and not isinstance(item, DTensor | torch.nn.Parameter)
    return is_plain and item.nbytes <= _MOST_SENT_BYTES


def _is_joint(item: Any) -> bool:
    """Whether every rank must give its own, for the save to put together or to compare."""
    if is_tensor(item):
        return not _is_small(item)
    if isinstance(item, PerRank | torch.Generator) or is_stateful(item):
        return True
    return any(map(_is_joint, (members_in(item) or {}).values()))


def _is_sent(item: Any) -> bool:
    if type(item) is not dict and _is_joint(item):
        return False
    return _is_small(item) or any(map(_is_sent, (members_in(item) or {}).values()))


def _pruned(tree: dict[Any, Any], keeps: Callable[[Any], bool]) -> dict[Any, Any]:
    """Only dicts are taken apart, since a list's members need their places."""
    kept = ((key, each) for key, each in tree.items() if keeps(each))
    return {key: _pruned(each, keeps) if type(each) is dict else each for key, each in kept}


def _merged(first: dict[Any, Any], second: dict[Any, Any]) -> dict[Any, Any]:
    both = {key: _merged(first[key], second[key]) for key in first if key in second}
    return first | second | both
