"""A host may change its private methods in any release, and an override would then do no good."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from importlib import metadata
from typing import Any

from anyshard._errors import Code, Error


def check_overrides(ours: type, host: type, package: str, tried: str) -> None:
    """Each private method that `ours` defines must be one of `host`'s, with the same parameters."""
    for name, method in vars(ours).items():
        if name.startswith("_") and not name.endswith("__") and inspect.isfunction(method):
            theirs = getattr(host, name, None)
            if theirs is None or _parameters(theirs) != _parameters(method):
                found = "is gone" if theirs is None else f"takes ({_parameters(theirs)})"
                raise Error(
                    Code.INVALID_ARGUMENT,
                    f"{ours.__name__} replaces {host.__name__}.{name}({_parameters(method)}), which"
                    f" {found} in {package} {metadata.version(package)}; {tried} is known to work",
                )


def _parameters(method: Callable[..., Any]) -> str:
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(method).parameters.values()
    return ", ".join(stars.get(each.kind, "") + each.name for each in parameters)  # type: ignore[call-overload]
