"""Which of a job's frozen parameters a delta can leave to its base."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from anyshard._devices import intake
from anyshard._errors import Code, Error, log
from anyshard._formats import opening
from anyshard._job.job_names import whole_name
from anyshard._job.team import Team
from anyshard._layout.view import View
from anyshard._read.checkpoint import Checkpoint
from anyshard._state.shards import Shard, State
from anyshard._state.whole_arrays import stream_to_host
from anyshard._storage.locations import Location
from anyshard._write.delta import replaced_meanwhile


def inherited_names(
    team: Team, state: State, base: Location, names: Iterable[str] | None
) -> tuple[tuple[str, ...], str]:
    """`names` on the caller's word, or else the frozen parameters that equal the base's.

    With them comes the id of the save that they were compared with.
    """
    saved = opening.open(base)
    shards = {name: shard for name, shard in state.items() if isinstance(shard, Shard)}
    if names is not None:
        own = dict.fromkeys(names, True)
        parts = {i.name: whole_name(i) for i in saved.tensors.values() if i.name != whole_name(i)}
        own |= {part: True for part, whole in parts.items() if whole in own}
        for whole in set(parts.values()) - saved.tensors.keys():  # Its parts stand for it.
            own.pop(whole, None)
        for name in own.keys() & shards.keys():
            if not _is_alike(saved, name, shards[name]):
                cause = "the base does not have it with this shape, dtype and ties"
                raise Error(Code.BASE_MISMATCH, cause, tensor=name, file=saved.path)
    else:
        own = {
            name: _is_alike(saved, name, shard) and _is_equal(saved, name, shard, team.rank)
            for name, shard in shards.items()
            if shard.trainable is False
        }
    inherited, ids = team.meet("compare with the base", [own, saved.id], _unanimous)
    if len(ids) > 1:
        raise replaced_meanwhile(saved.path)
    if not inherited and names is None and team.rank == 0:
        log.warning(
            "the base %s supplies nothing, so all is saved: %s", saved.path, _why(saved, own)
        )
    return tuple(inherited), saved.id


def _why(saved: Checkpoint, frozen: Iterable[str]) -> str:
    if (first := next(iter(frozen), None)) is None:
        return "the job has no frozen parameter"
    if any(name in saved.tensors for name in frozen):
        return "its tensors are not equal to the job's frozen parameters"
    return f"it has none of the job's frozen parameters, such as {first!r}; rename its tensors"


def _is_alike(saved: Checkpoint, name: str, shard: Shard) -> bool:
    info = saved.tensors.get(name)
    dtype = intake.readable(shard.array).dtype
    ours = name, tuple(shard.aliases), tuple(shard.shape or ()), dtype
    return info is not None and (info.name, info.aliases, info.shape, info.dtype) == ours


def _is_equal(saved: Checkpoint, name: str, shard: Shard, rank: int) -> bool:
    memory = intake.readable(shard.array)
    theirs = np.ravel(saved.read(name, layout=shard.layout, region=shard.region, rank=rank)).view(
        np.uint8
    )
    for batch in stream_to_host(memory, everything := View.whole(memory.shape), everything):
        if not np.array_equal(batch.view(np.uint8), theirs[: batch.nbytes]):
            return False
        theirs = theirs[batch.nbytes :]
    return not len(theirs)


def _unanimous(ballots: list[Any]) -> list[list[str]]:
    votes, ids = zip(*ballots, strict=True)
    differing = {name for vote in votes for name, is_equal in vote.items() if not is_equal}
    agreed = dict.fromkeys(name for vote in votes for name in vote if name not in differing)
    return [list(agreed), sorted(set(ids))]
