"""A process group as a team, which agrees through the group's store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from anyshard._errors import Code, Error
from anyshard._job.framework import Options
from anyshard._job.team import DEFAULT_TIMEOUT, Membership, StoreLost, Team
from anyshard.torch import _internals

_sessions: WeakKeyDictionary[dist.ProcessGroup, Membership] = WeakKeyDictionary()


class TorchTeam(Team):
    """Attributes:
    group: None for a process that is alone.
    global_ranks: what each of the team's ranks is called in the whole job.
    """

    def __init__(self, operation: str, options: Options) -> None:
        is_alone = not options.get("distributed", True)
        self.group = group = None if is_alone else group_or_world(options.get("group"))
        self.global_ranks = [dist.get_rank() if is_distributed() else 0]
        membership = None
        if group is not None and group.size() > 1:
            self.global_ranks = dist.get_process_group_ranks(group)
            new = Membership(_GroupStore(_internals.store_of(group)), group.rank(), group.size())
            membership = _sessions.setdefault(group, new)
        super().__init__(operation, membership, options.get("timeout", DEFAULT_TIMEOUT))


class AgreedTeam(TorchTeam):
    """Ranks of any group that have agreed by other means on who they are, and on a unique name."""

    def __init__(
        self, operation: str, name: str, rank: int, global_ranks: list[int], options: Options
    ) -> None:
        self.group, self.global_ranks, membership = None, global_ranks, None
        if len(global_ranks) > 1 and (world := group_or_world(None)):
            store = _GroupStore(_internals.store_of(world))
            membership = Membership(store, rank, len(global_ranks), name)
        Team.__init__(self, operation, membership, options.get("timeout", DEFAULT_TIMEOUT))


class _GroupStore:
    def __init__(self, store: Any) -> None:
        self._store = store

    def has(self, keys: list[str]) -> bool:
        return bool(_ask(self._store.check, keys))

    def get(self, keys: list[str]) -> list[bytes]:
        return list(_ask(self._store.multi_get, keys))

    def set(self, key: str, value: bytes) -> None:
        _ask(self._store.set, key, value)

    def create(self, key: str, value: bytes) -> bytes:
        return bytes(_ask(self._store.compare_set, key, "", value))

    def add(self, key: str, amount: int) -> int:
        return int(_ask(self._store.add, key, amount))

    def delete(self, key: str) -> None:
        _ask(self._store.delete_key, key)


def _ask(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except dist.DistError as error:
        raise StoreLost(str(error).partition("\n")[0]) from error


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def group_or_world(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """None stands for a process that is alone."""
    if group is None:
        return dist.group.WORLD if is_distributed() else None
    if not isinstance(group, dist.ProcessGroup):
        raise Error(Code.INVALID_ARGUMENT, "group must be a process group that has this rank")
    return group
