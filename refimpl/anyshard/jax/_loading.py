"""One load of a tree: the targets that it needs, and the tree that they become."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import jax
import numpy as np

from anyshard._documents.catalog import TensorInfo
from anyshard._errors import Code, Error, blame
from anyshard._formats.orbax.leaf_notes import key_implementation
from anyshard._formats.orbax.naming import LeafPath
from anyshard._formats.orbax.saved_leaves import nested, saved_leaves
from anyshard._job.load_plan import ABSENT, LoadPlan
from anyshard._state.matching import mismatch
from anyshard._state.shards import State
from anyshard.jax._arrays import NewArray
from anyshard.jax._leaves import ARRAYS, FlatTree
from anyshard.jax._matching import LeafMatcher

_Maker = Callable[[], Any]  # gives a leaf or a tree, once the tensors have been read


class TreeLoad:
    """Attributes:
    result: the tree that was given, until a load has ended well.
    """

    def __init__(self, like: Any) -> None:
        self.result = like

    def plan(self, plan: LoadPlan) -> State:
        build = _plan_saved_tree(plan) if self.result is None else _plan_like(plan, self.result)
        plan.afterwards.append(lambda: setattr(self, "result", build()))
        return {name: targets for name, targets in plan.tensors.items() if targets}


def _plan_saved_tree(plan: LoadPlan) -> _Maker:
    if plan.names.is_by_function or plan.names.rename_keys():
        cause = "rename= needs like=; to change the saved tree's names, pass a transform"
        raise Error(Code.INVALID_ARGUMENT, cause)
    plan.has_optimizers = True
    arrays = {}
    for name, info in plan.saved.tensors.items():
        arrays[name] = NewArray(jax.ShapeDtypeStruct(info.shape, info.dtype), on_host=True)
        plan.add(name, arrays[name].targets(), info)

    def build() -> Any:
        made = {name: _with_keys(a.finish(), plan.sources[name]) for name, a in arrays.items()}
        leaves = saved_leaves(plan.saved).values()
        return nested(
            (route, made[held.name] if isinstance(held, TensorInfo) else held)
            for route, held, _ in leaves
        )

    return build


def _with_keys(array: Any, info: TensorInfo) -> Any:
    """NumPy has no dtype for a typed key."""
    if not (implementation := key_implementation(info)):
        return array
    try:
        return jax.random.wrap_key_data(array, impl=implementation)
    except (TypeError, ValueError):
        cause = f"JAX cannot make {implementation!r:.80} keys of it; pass a tree as like="
        raise mismatch(cause, info.name) from None


def _plan_like(plan: LoadPlan, like: Any) -> _Maker:
    flat = FlatTree(like)
    matcher = LeafMatcher(plan, flat.leaves)
    makers: dict[LeafPath, _Maker] = {}
    for path, leaf in flat.leaves.items():
        name = matcher.name(path)
        try:
            with blame(tensor=name):
                if (source := matcher.source(path, leaf)) is ABSENT:
                    plan.missing.append(name)
                elif isinstance(source, TensorInfo):
                    makers[path] = _from_tensor(plan, name, leaf, source)
                else:
                    makers[path] = _from_value(leaf, source)
        except Error as error:
            if error.code != Code.MISMATCH:
                raise
            plan.problems.append(error)
    matcher.ask_for(flat.form.routes)
    values = matcher.values_at(flat.nones)
    plan.unwanted += dict.fromkeys(matcher.unwanted())

    def build() -> Any:
        return flat.with_leaves(values | {path: make() for path, make in makers.items()})

    return build


def _from_tensor(plan: LoadPlan, name: str, like: Any, info: TensorInfo) -> _Maker:
    if is_number := not isinstance(like, ARRAYS):
        if info.shape or isinstance(like, str | bytes):
            raise mismatch(
                f"the target is a {type(like).__name__}, but shape {info.shape} was saved"
            )
        array = NewArray(np.empty((), info.dtype))
    else:
        array = NewArray(like)
    saved = key_implementation(info) if info.dtype == array.dtype else str(info.dtype)
    if array.implementation and saved and saved != array.implementation:
        raise mismatch(f"the target has {array.implementation} keys, but {saved:.80} was saved")
    while name in plan.tensors:
        name = f"other/{name}"
    plan.add(name, array.targets(), info)
    if info.name in plan.grown and info.parameter is None and array.start_from_like():
        plan.own.add(name)
    return (lambda: _as_number(like, array.finish().item())) if is_number else array.finish


def _from_value(like: Any, value: Any) -> _Maker:
    if not isinstance(like, ARRAYS):
        return partial(_as_number, like, value.item() if _is_scalar_array(value) else value)
    array, saved = NewArray(like), np.asarray(value if _is_numeric(value) else None)
    if saved.dtype.hasobject or saved.shape != array.shape:
        raise mismatch(
            f"the target is an array of shape {array.shape}, but {value!r:.80} was saved"
        )
    with np.errstate(all="ignore"):
        converted = saved.astype(array.dtype)
    if array.dtype.kind in "biu":
        fits = np.array_equal(converted, saved)
    else:
        fits = np.array_equal(np.isfinite(converted), np.isfinite(saved))
    if not fits:
        raise mismatch(f"the target is {array.dtype}, which cannot hold the saved {value!r:.80}")
    array.targets()
    array.fill(converted)
    return array.finish


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.ndarray)


def _is_scalar_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.shape


def _as_number(like: Any, value: Any) -> Any:
    """A NumPy scalar or an enum comes back in its own type, if that can hold the value."""
    if isinstance(like, Enum):
        with suppress(ValueError):
            return type(like)(value)
    if isinstance(like, np.number | np.bool_) and isinstance(value, int | float):
        with np.errstate(all="ignore"):
            if (same := np.asarray(value).astype(like.dtype)[()]).item() == value:
                return same
    return value
