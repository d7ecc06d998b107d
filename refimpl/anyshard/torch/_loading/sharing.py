"""`exchange=` and `broadcast=`: the ranks agree on one, and their process group carries it."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from anyshard._dtypes import Array
from anyshard._errors import log
from anyshard._job.exchange.rounds import Exchange, Link, LinkLost
from anyshard._job.framework import Options
from anyshard._job.team import DEFAULT_TIMEOUT
from anyshard._read.fill import Fill, fill
from anyshard.torch._collectives import device_for_flags
from anyshard.torch._team import TorchTeam

_CHOICES = ("neither", "broadcast=True", "exchange=True")  # Each shares more than the last.
_TAG = 0x616E79  # It keeps the transfers apart from any that the job has pending.


def agree_on_sharing(team: TorchTeam, targets: Iterable[Any], options: Options) -> Fill:
    """The last meeting before any target changes. Ranks that differ share what all would."""

    def settle(ballots: list[Any]) -> list[Any]:
        choices, have_devices = zip(*ballots, strict=True)
        ranks = [choices.index(pick(choices)) for pick in (min, max)]
        return [[[rank, choices[rank]] for rank in ranks], all(have_devices)]

    group = team.group
    asked = 2 if options.get("exchange") else 1 if options.get("broadcast") else 0
    tensors = [each for each in targets if isinstance(each, torch.Tensor)] if asked else []
    own = None if group is None else _accelerator_for(tensors, group)
    extremes, all_have_one = team.meet("check its state", [asked, own is not None], settle)
    (low, least), (high, most) = extremes
    if least != most and team.rank == 0:
        log.warning(
            f"rank {high} loads with {_CHOICES[most]}, but rank {low} with {_CHOICES[least]};"
            f" all do as rank {low} does"
        )
    if not least or group is None or team.size == 1:
        return fill
    device = own if own is not None and all_have_one else device_for_flags(tensors, group)
    link = link_on(device, group, options.get("timeout", DEFAULT_TIMEOUT))
    return Exchange(team, link, replicas_only=least == 1).fill


def link_on(device: torch.device, group: dist.ProcessGroup, timeout: float | timedelta) -> Link:
    return HostLink(group, timeout) if device.type == "cpu" else DeviceLink(group, timeout, device)


def _accelerator_for(tensors: list[torch.Tensor], group: dist.ProcessGroup) -> torch.device | None:
    """One of theirs with a backend of its own. Gloo would only copy back to the host."""
    pairs = [each.partition(":") for each in dist.get_backend_config(group).split(",")]
    kinds = {kind for kind, _, backend in pairs if kind != "cpu" and backend != "gloo"}
    return next((each.device for each in tensors if each.device.type in kinds), None)


class HostLink:
    """A Link by a process group's sends and receives, for a backend that takes host memory."""

    _is_pinned = False

    def __init__(self, group: dist.ProcessGroup, timeout: float | timedelta) -> None:
        self._group = group
        self._timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        self._outbox = self._inbox = torch.empty(0, dtype=torch.uint8, device="cpu")

    def buffers(self, sent: int, received: int) -> tuple[Array, Array]:
        self._outbox = _at_least(self._outbox, sent, is_pinned=self._is_pinned)
        self._inbox = _at_least(self._inbox, received, is_pinned=self._is_pinned)
        return self._outbox.numpy(), self._inbox.numpy()

    def swap(self, receiver: int, sent: int, sender: int, received: int) -> None:
        """If one peer is dead, the other still gets its transfer."""
        sides = [
            (self._group.recv, self._inbox[:received], sender, "receive from"),
            (self._group.send, self._outbox[:sent], receiver, "send to"),
        ]
        begun, losses = [], []
        for start, data, peer, verb in sides:
            try:
                begun += [(start([data], peer, _TAG), peer, verb)] if len(data) else []
            except RuntimeError as error:
                losses.append(_lost(f"{verb} rank {peer}", error))
        for work, peer, verb in begun:
            try:
                work.wait(self._timeout)
            except RuntimeError as error:
                losses.append(_lost(f"{verb} rank {peer}", error))
        if losses:
            raise losses[0]


class DeviceLink(HostLink):
    """For a backend such as NCCL: each message passes through two buffers on the device.

    It uses a collective, since gloo has no sends of device memory, and NCCL's need all ranks first.
    """

    def __init__(
        self, group: dist.ProcessGroup, timeout: float | timedelta, device: torch.device
    ) -> None:
        super().__init__(group, timeout)
        self._is_pinned = device.type == "cuda"
        self._outgoing = self._incoming = torch.empty(0, dtype=torch.uint8, device=device)

    def buffers(self, sent: int, received: int) -> tuple[Array, Array]:
        self._outgoing = _at_least(self._outgoing, sent)
        self._incoming = _at_least(self._incoming, received)
        return super().buffers(sent, received)

    def swap(self, receiver: int, sent: int, sender: int, received: int) -> None:
        outgoing, incoming = self._outgoing[:sent], self._incoming[:received]
        sends, receives = [0] * self._group.size(), [0] * self._group.size()
        sends[receiver], receives[sender] = sent, received
        try:
            outgoing.copy_(self._outbox[:sent])
            work = dist.all_to_all_single(incoming, outgoing, receives, sends, self._group, True)
            work.wait(self._timeout)
            self._inbox[:received].copy_(incoming)  # It returns when the bytes are there.
        except RuntimeError as error:
            raise _lost(f"send to rank {receiver} or receive from rank {sender}", error) from error


def _at_least(buffer: torch.Tensor, nbytes: int, *, is_pinned: bool = False) -> torch.Tensor:
    if len(buffer) >= nbytes:
        return buffer
    return torch.empty(nbytes, dtype=torch.uint8, device=buffer.device, pin_memory=is_pinned)


def _lost(action: str, error: RuntimeError) -> LinkLost:
    cause = str(error).partition("\n")[0]
    return LinkLost(f"{action} ({cause})")
