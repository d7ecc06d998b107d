"""Let an async save's copies run beside the next forward and backward pass.

Only a tensor that nothing changes before the optimizer's step can be copied so late. Which those
are depends on the job's code, so each save watches its tensors, and later saves go by what it saw.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from anyshard._devices import torch_device, torch_intake
from anyshard._devices.torch_device import WORDS, widest_word
from anyshard._dtypes import Array
from anyshard._errors import Code, Error
from anyshard._threads import map_threads
from anyshard.torch._internals import write_count
from anyshard.torch._live.placements import local_tensor

# By tensor: whether it has stayed as it was from each save until the step.
_is_steady = WeakIdKeyDictionary()
_before_the_step: list[Overlap] = []  # the latest save, until a step comes


class Overlap:
    """One save's late copies. It is made on the training thread, with gradient mode off.

    Args:
        tensors: the parameters and optimizer slots, by name.

    Attributes:
        late: this rank's shards of those that `copy` will copy. The caller copies the others.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.late: dict[str, torch.Tensor] = {}
        self._watches: dict[str, _Watch] = {}
        for name, tensor in tensors.items():
            if _can_be_late(shard := local_tensor(tensor).detach()):
                self._watches[name] = _Watch(tensor, shard)
                if _is_steady.get(tensor):  # type: ignore[no-untyped-call]
                    self.late[name] = shard
        places = {shard.device for shard in self.late.values()}
        devices = map(torch_device.device_of, places)
        self._starts = {device: device.callers_stream.record_event() for device in devices}
        self._copied = threading.Event()

    def hold_the_step(self) -> None:
        """Call this once `copy` is sure to run."""
        if self._watches:
            _hook_all_optimizers()
            _before_the_step[:] = [self]

    def copy(
        self, to_host: Callable[[Mapping[str, torch.Tensor]], Mapping[str, Array]], threads: int
    ) -> None:
        """Run `to_host` on a side stream, after the work that came before the save and no more."""
        watches = {name: self._watches[name] for name in self.late}
        try:
            with ExitStack() as stack:
                for device, start in self._starts.items():
                    side = _side_stream(device.place)
                    stack.enter_context(device.working())
                    stack.enter_context(device.streams.stream(side))
                    side.wait_event(start)
                copies = to_host(self.late)
                changed = [name for name, watch in watches.items() if watch.was_written()]
                self._copied.set()
                sums = {name: watch.saved_sum() for name, watch in watches.items()}
        finally:
            self.late = {}
            self._copied.set()
        is_same = map_threads(lambda name: _has_sum(copies[name], *sums[name]), [*sums], threads)
        changed += [name for name, same in zip(sums, is_same, strict=True) if not same]
        for name in changed:
            watches[name].note(is_steady=False)
        if changed:
            raise Error(
                Code.CONFLICT,
                "it changed while an overlapped save was copying it, so nothing was saved;"
                " wait() for the save before anything but the optimizer's step changes it",
                tensor=changed[0],
            )

    @torch.no_grad()
    def before_step(self) -> None:
        self._copied.wait()
        for watch, answer in [(watch, watch.is_unchanged()) for watch in self._watches.values()]:
            watch.note(is_steady=bool(answer))


def stop_watching() -> None:
    """For a load, whose writes say nothing about what a forward pass does."""
    _before_the_step.clear()


@cache
def _hook_all_optimizers() -> None:
    """All, so that one inside a wrapper or outside the state waits too."""

    def hook(*_: Any) -> None:
        if torch.compiler.is_compiling():  # Such a step sees no tensor as steady, so none is late.
            return
        for overlap in _before_the_step[:]:
            overlap.before_step()
            _before_the_step.clear()

    register_optimizer_step_pre_hook(hook)


@cache
def _side_stream(place: torch.device) -> Any:
    return torch_device.streams_of(place).Stream(place)


def _can_be_late(shard: torch.Tensor) -> bool:
    return (
        type(shard) is torch.Tensor
        and not torch_intake.is_on_host(shard)
        and torch_device.streams_of(shard.device) is not None
        and shard.layout is torch.strided
        and not (shard.is_complex() or shard.is_neg() or shard.is_inference())
        and torch_intake.has_memory(shard)
    )


class _Watch:
    """Tells whether a tensor has changed since the save, and does not keep it alive.

    PyTorch counts the writes to a tensor, but misses those through `.data`, by a captured graph, or
    into a DTensor's shard. So its bits are also summed on the device, and its copy must match.
    """

    def __init__(self, tensor: torch.Tensor, shard: torch.Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._mark = write_count(tensor), shard.data_ptr()
        self._sum = _sum_of_bits(shard)

    def was_written(self) -> bool:
        tensor = self._tensor()
        return (
            tensor is not None
            and (write_count(tensor), local_tensor(tensor).data_ptr()) != self._mark
        )

    def is_unchanged(self) -> torch.Tensor | bool:
        """The device has only begun to work it out, so that many can be asked before any wait."""
        if (tensor := self._tensor()) is None or self.was_written():
            return False
        return _sum_of_bits(local_tensor(tensor).detach()) == self._sum

    def saved_sum(self) -> tuple[int, int]:
        """The size of its words, and their sum."""
        return self._sum.itemsize, int(self._sum)

    def note(self, *, is_steady: bool) -> None:
        if (tensor := self._tensor()) is not None:
            _is_steady[tensor] = is_steady and _is_steady.get(tensor, True)  # type: ignore[no-untyped-call]


def _sum_of_bits(shard: torch.Tensor) -> torch.Tensor:
    """In the widest integers that fit. They wrap around, so the order does not matter."""
    word = shard.itemsize
    if shard.is_contiguous() and shard.numel() > 1:
        word = widest_word(shard, 0, shard.nbytes)
        shard = shard.view(-1)
    return shard.view(WORDS[word]).sum(dtype=WORDS[word])


def _has_sum(copy: Array, word: int, total: int) -> bool:
    words = copy.reshape(-1).view(f"i{word}")
    return bool(words.sum(dtype=words.dtype) == total)
