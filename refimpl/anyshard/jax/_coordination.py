"""The key-value store of `jax.distributed`. JAX has no public name for it, and Orbax uses this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax._src import distributed

from anyshard._errors import Code, Error
from anyshard._job.team import Membership, StoreLost

_ours: Membership | None = None


def membership() -> Membership | None:
    """None for a process that is alone."""
    global _ours
    if jax.process_count() == 1:
        return None
    if distributed.global_state.client is None:
        cause = "the processes agree through jax.distributed; call jax.distributed.initialize()"
        raise Error(Code.INVALID_ARGUMENT, cause)
    _ours = _ours or Membership(_ServiceStore(), jax.process_index(), jax.process_count())
    return _ours


class _ServiceStore:
    def has(self, keys: list[str]) -> bool:
        return all(_ask("try_get_bytes", key, unless="NOT_FOUND") is not None for key in keys)

    def get(self, keys: list[str]) -> list[bytes]:
        return [_ask("try_get_bytes", key) for key in keys]

    def set(self, key: str, value: bytes) -> None:
        _ask("set_bytes", key, value, True)

    def create(self, key: str, value: bytes) -> bytes:
        _ask("set_bytes", key, value, False, unless="ALREADY_EXISTS")
        return self.get([key])[0]

    def add(self, key: str, amount: int) -> int:
        return int(_ask("increment", key, amount))

    def delete(self, key: str) -> None:
        _ask("delete", key)


def _ask(request: str, key: str, *arguments: Any, unless: str | None = None) -> Any:
    """None if it fails with the status `unless`."""
    if (client := distributed.global_state.client) is None:
        raise StoreLost("jax.distributed was shut down")
    call: Callable[..., Any] = getattr(client, f"key_value_{request}")
    try:
        return call(key.replace("/", ":"), *arguments)  # Deleting "a" would delete "a/b" too.
    except jax.errors.JaxRuntimeError as error:
        if unless and str(error).startswith(unless):
            return None
        raise StoreLost(str(error).partition("\n")[0]) from error
