"""JAX, as the shared save and load see it. A team's ranks are its processes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from anyshard._errors import Advice, Hint
from anyshard._formats.huggingface.repacking import Repacking
from anyshard._job.framework import Framework, Options
from anyshard._job.job_names import JobNames
from anyshard._job.load_plan import LoadPlan
from anyshard._job.team import DEFAULT_TIMEOUT, Team
from anyshard._read.fill import Fill, fill
from anyshard._state.shards import State
from anyshard.jax._coordination import membership
from anyshard.jax._loading import TreeLoad
from anyshard.jax._options import ProcessOptions, TreeLoadOptions
from anyshard.jax._saving import TreeDescription

_GATHER = "if each process has its own, join them first with multihost_utils.process_allgather"
_ADVICE = {
    Hint.REPLICAS_DIFFER: _GATHER,
    Hint.VALUES_DIFFER: _GATHER,
    Hint.PART_IS_ABSENT: "all processes must give one path, on storage that they share",
}


class _Jax:
    package = "anyshard.jax"
    advice: Advice = _ADVICE
    own_save_options = frozenset(ProcessOptions.__annotations__)
    load_options = frozenset(TreeLoadOptions.__annotations__)

    def team(self, operation: str, options: Options) -> Team:
        group = membership() if options.get("distributed", True) else None
        return Team(operation, group, options.get("timeout", DEFAULT_TIMEOUT))

    def describe(self, team: Team, state: Any, options: Options) -> TreeDescription:
        return TreeDescription(team, state, options)

    def config_in(self, state: TreeLoad) -> None:
        return None

    def repacking(self, state: TreeLoad, names: JobNames, *, is_transformed: bool) -> Repacking:
        return Repacking()

    def plan_load(self, team: Team, state: TreeLoad, plan: LoadPlan) -> State:
        return state.plan(plan)

    def share_reading(self, team: Team, plan: LoadPlan, options: Options) -> Fill:
        team.barrier("check its tree")
        return fill

    def arrays_in(self, state: TreeLoad) -> Iterable[tuple[str, Any]]:
        return ()  # JAX itself brings its arrays to the host, so no device can lack anything.


JAX: Framework[Team] = _Jax()
