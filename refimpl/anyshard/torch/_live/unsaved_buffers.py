"""Notice a non-persistent buffer that `to_empty` has left without its contents.

Memory does not show that it was never written. So a save notes a few elements of each such buffer
that is constant, and a load compares them. With no note, it goes by how the elements look.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

from anyshard._devices import torch_intake
from anyshard._documents.catalog import Catalog
from anyshard._documents.tags import UNSAVED
from anyshard._errors import list_some, log
from anyshard._layout.integers import ceil_div
from anyshard.torch import _internals
from anyshard.torch._live.entries import join_name
from anyshard.torch._live.modules import Models

_SAMPLES = 8
_TOLERANCE = 0.02  # A job may resume on another device, and in 16 bits.
_LEAST_LIKELY, _MOST_LIKELY = 1e-30, 1e15


def notes_on_buffers(models: Models) -> dict[str, list[float]]:
    return _samples(models, lambda buffer: not _internals.write_count(buffer))


def warn_of_empty_buffers(models: Models, saved: Catalog) -> Callable[[], None]:
    """Call this before the load writes anything, and what it returns afterwards."""
    weights = (each.parameter for each in models.tensors if each.parameter is not None)
    is_new = not any(map(_was_written, weights))

    def warn() -> None:
        if not (samples := _samples(models, lambda buffer: True)):
            return
        notes = (info.attributes.get(UNSAVED) for info in saved.tensors.values())
        noted = {k: v for each in notes if isinstance(each, Mapping) for k, v in each.items()}
        empty = [
            name
            for name, ours in samples.items()
            if (_differ(ours, noted[name]) if name in noted else is_new and _is_unlikely(ours[1:]))
        ]
        if empty:
            log.warning(
                "no checkpoint holds a non-persistent buffer, and these seem to be uninitialised,"
                " as after to_empty(): %s; compute them again",
                list_some(map(repr, empty)),
            )

    return warn


def _was_written(weight: torch.Tensor) -> bool:
    is_unknown = torch.nn.parameter.is_lazy(weight) or weight.is_inference()
    return is_unknown or bool(_internals.write_count(weight))


def _samples(models: Models, wanted: Callable[[torch.Tensor], bool]) -> dict[str, list[float]]:
    """Each buffer's size, and then some of its elements."""
    by_device: defaultdict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    sizes = {}
    for state in models.states:
        for each in state.submodules:
            for key, buffer in _internals.unsaved_buffers(each.module).items():
                if _can_sample(buffer) and wanted(buffer):
                    name = join_name(state.entry.name, each.clean + key)
                    sizes[name], flat = buffer.numel(), buffer.reshape(-1)
                    picked = flat[:: ceil_div(len(flat), _SAMPLES)]
                    by_device[buffer.device][name] = (
                        picked.real if picked.is_complex() else picked
                    ).float()
    samples: dict[str, list[float]] = {}
    for own in by_device.values():  # A GPU is waited for once.
        numbers = iter(torch.cat([*own.values()]).tolist())
        samples |= {
            name: [sizes[name], *(next(numbers) for _ in range(len(own[name])))] for name in own
        }
    return samples


def _can_sample(buffer: torch.Tensor) -> bool:
    is_plain = type(buffer) is torch.Tensor and buffer.layout is torch.strided
    return (
        is_plain
        and bool(buffer.numel())
        and not (buffer.is_meta or buffer.is_inference() or buffer.is_quantized)
        and torch_intake.has_memory(buffer)
    )


def _differ(ours: list[float], theirs: object) -> bool:
    """One of another size has been made for another job, and says nothing."""
    if not (isinstance(theirs, list) and len(theirs) == len(ours) and theirs[0] == ours[0]):
        return False
    return not all(
        repr(a) == repr(b)
        or (isinstance(b, float) and math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=1e-6))
        for a, b in zip(ours[1:], theirs[1:], strict=True)
    )


def _is_unlikely(numbers: list[float]) -> bool:
    """All zero as fresh pages are, or bytes that were something else. A mask may be very large."""
    return (len(numbers) > 1 and not any(numbers)) or any(
        math.isnan(each) or 0 < abs(each) < _LEAST_LIKELY or _MOST_LIKELY < each < math.inf
        for each in numbers
    )
