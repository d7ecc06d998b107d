"""How importers refuse a source, and how they say what they could not carry over."""

from __future__ import annotations

import warnings

from anyshard._errors import Code, Error


def malformed(cause: str, *, tensor: str | None = None, file: str | None = None) -> Error:
    return Error(Code.INVALID_SOURCE, cause, tensor=tensor, file=file)


def unsupported(cause: str, *, tensor: str | None = None, file: str | None = None) -> Error:
    return Error(Code.UNSUPPORTED_SOURCE, cause, tensor=tensor, file=file)


def report(message: str) -> None:
    warnings.warn(message, stacklevel=2)
