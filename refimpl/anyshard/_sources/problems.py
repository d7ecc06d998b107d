"""How importers and exporters refuse, and how they say what they could not carry over."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from anyshard._errors import Code, Error, Hint


def malformed(cause: str, *, tensor: str | None = None, file: str | None = None) -> Error:
    return Error(Code.INVALID_SOURCE, cause, tensor=tensor, file=file)


def mixed(cause: str, *, file: str | None = None) -> Error:
    """Unlike a fault in one file, this puts all the others in doubt."""
    cause = f"it mixes two saves: {cause}"
    return Error(Code.INVALID_SOURCE, cause, file=file, hint=Hint.SAVES_ARE_MIXED)


def is_mixed(error: Error) -> bool:
    return error._hint is Hint.SAVES_ARE_MIXED


def unsupported(cause: str, *, tensor: str | None = None, file: str | None = None) -> Error:
    return Error(Code.UNSUPPORTED_SOURCE, cause, tensor=tensor, file=file)


def refused(cause: str, tensor: str | None = None) -> Error:
    """What was asked for cannot be done, though nothing is wrong with the source."""
    return Error(Code.INVALID_ARGUMENT, cause, tensor=tensor)


def report(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@contextmanager
def as_source(path: str) -> Iterator[None]:
    """Report what our own parsing helpers find as a fault in another tool's file."""
    try:
        yield
    except Error as error:
        error.file = error.file or path
        if error.code in (Code.INVALID_DOCUMENT, Code.INVALID_ARGUMENT, Code.INVALID_LAYOUT):
            error.code = Code.INVALID_SOURCE
        raise
