"""A conversion leaves out no tensors of a save, unless it was asked to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from anyshard._errors import list_some, option
from anyshard._sources.problems import report, unsupported
from anyshard._sources.selection import Selection

_selection: ContextVar[Selection | None] = ContextVar("selection", default=None)


@contextmanager
def asked_for(selection: Selection | None) -> Iterator[None]:
    """With None, the caller picks tensors by name later, and so notices one that is not there."""
    token = _selection.set(selection)
    try:
        yield
    finally:
        _selection.reset(token)


def is_unwanted(name: str) -> bool:
    selection = _selection.get()
    return selection is None or selection.leaves_out(name)


def leave_out(names: Sequence[str], cause: str, *, file: str) -> None:
    """For tensors, or parts of a save that may hold some, which an importer cannot take."""
    if wanted := [name for name in names if not is_unwanted(name)]:
        cause = f"{list_some(map(repr, wanted), 3)} cannot be imported: {cause}"
        raise unsupported(f"{cause}. For the rest, pass " + option("exclude", wanted[0]), file=file)
    if names:
        report(f"{file} has {list_some(map(repr, names), 3)}, but {cause}; not imported")
