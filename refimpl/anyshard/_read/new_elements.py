"""Where a transform has grown a tensor, a target keeps what it had in the new places."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager

from anyshard._devices.device import CopyIn, CopyOut
from anyshard._documents.tags import MASTER_SLOT
from anyshard._sources.problems import refused
from anyshard._sources.source import Source
from anyshard._state.matching import Wanted
from anyshard._transforms.source import grown_in
from anyshard._transforms.tracing import trace


@contextmanager
def keeping_new_elements(
    source: Source, wanted: Iterable[Wanted], own: Container[str] | None = None
) -> Iterator[None]:
    """The read puts zeros there, which is right for optimizer state and gradients.

    So it is for a target that the load has made, and that is therefore not among `own`.
    """
    kept: list[tuple[CopyIn, bytes]] = []
    grown = grown_in(source)
    for each in wanted if grown else ():
        if (expression := grown.get(each.info.name)) is None:
            continue
        if each.info.slot == MASTER_SLOT:
            cause = "its parameter has grown, and zeros here would replace the new weights"
            raise refused(f"{cause}; drop '*/{MASTER_SLOT}'", each.info.name)
        if each.info.parameter is not None or (own is not None and each.name not in own):
            continue
        memory = each.memory
        for name, _, copy, _ in trace(expression, each.target.placement, memory.dtype.itemsize):
            if name is None:
                out = CopyOut(memory, [copy.reversed()], copy.nbytes)
                (data,) = map(b"".join, memory.device.gather([[out]]))
                kept.append((CopyIn(copy, memory, each.name), data))
    try:
        yield
    finally:
        for move, data in kept:
            with move.memory.device.receiver() as receiver:
                receiver.buffer(len(data))[:] = data
                receiver.scatter([move])
