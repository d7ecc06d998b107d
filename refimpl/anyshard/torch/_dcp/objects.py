"""What DCP would pickle, as a value and back.

A load takes classes from the job, but DCP's planner puts None in the place of every object before a
reader sees it. So they come from the list that PyTorch keeps for `weights_only`.
"""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from enum import Enum
from typing import Any

import torch

from anyshard._documents.tags import CLASS_KEY, TreePath
from anyshard._errors import Code, Error
from anyshard._formats.importing.inventory import children
from anyshard._job.imported_values import Retagger
from anyshard._state.matching import mismatch
from anyshard.torch._live.placements import is_tensor
from anyshard.torch._live.values import TensorAt, from_value, to_value

_PLAIN = (type(None), bool, int, float)
_REMEDY = (
    "only a pickle could restore it. Keep it as plain data, or, for a dataclass or an enum,"
    " give its class to torch.serialization.add_safe_globals"
)


def as_value(item: Any) -> Any:
    """One that a load could not restore is refused now."""
    value = to_value(item)
    as_object(value, None, None)
    return value


def as_object(value: Any, live: Any, fetch: TensorAt | None) -> Any:
    """`fetch` gives a stored tensor that lay in a tuple, which DCP does not look into."""
    if type(value) in _PLAIN:
        return value
    if _has_pickled(value):
        value = Retagger(is_tensor, lambda path: None, True, _refuse).retagged(value, live)
    with suppress(Error):  # Few values have a class, and the examples take a while to make.
        return from_value(value, live, fetch)
    try:
        return from_value([value], [live, *_examples()], fetch)[0]
    except Error as error:
        error.cause = _REMEDY if error.code == Code.MISMATCH else error.cause
        raise


def _has_pickled(value: Any) -> bool:
    """Whether an import has left a dict in it for an object."""
    is_one = isinstance(value, dict) and CLASS_KEY in value
    return is_one or any(_has_pickled(each) for _, each in children(value))


def _refuse(path: TreePath, kind: str) -> None:
    raise mismatch(f"it is a pickled {kind}, and no pickle is run")


def _examples() -> list[Any]:
    kinds = [each for each in torch.serialization.get_safe_globals() if isinstance(each, type)]
    members = [member for kind in kinds if issubclass(kind, Enum) for member in kind]
    return members + [object.__new__(kind) for kind in kinds if dataclasses.is_dataclass(kind)]
