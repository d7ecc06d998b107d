"""PyTorch, as the ranks' shared save and load see it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch

from anyshard._errors import Advice, Error, Hint, blame
from anyshard._formats.huggingface.repacking import Repacking
from anyshard._job.framework import Framework, Options
from anyshard._job.job_names import JobNames
from anyshard._job.load_plan import LoadPlan
from anyshard._job.ownership import Layouts, RankShare
from anyshard._read.fill import Fill
from anyshard._state.shards import Shard, State
from anyshard.torch._live.entries import Entries, JobState, join_name
from anyshard.torch._live.placements import Placements, is_dense, local_tensor
from anyshard.torch._loading.pretrained import repacking_for
from anyshard.torch._loading.sharing import agree_on_sharing
from anyshard.torch._loading.state import add_state
from anyshard.torch._options import LoadOptions, TeamOptions
from anyshard.torch._saving.description import JobDescription
from anyshard.torch._saving.overlap import stop_watching
from anyshard.torch._team import TorchTeam

_ADVICE = {
    Hint.REPLICAS_DIFFER: "give different parameters different names, pass buffers= for a buffer,"
    " call average_gradients() for a gradient, and wrap anything else in PerRank",
    Hint.VALUES_DIFFER: "if each rank has its own, wrap it in PerRank, and if it wraps a pipeline"
    " stage, pass the stage's module and optimizer instead",
    Hint.PART_IS_ABSENT: "all ranks must give one path, on storage that they share",
}


class PyTorch:
    package = "anyshard.torch"
    advice: Advice = _ADVICE
    own_save_options = frozenset([*TeamOptions.__annotations__, "buffers", "gradients"])
    load_options = frozenset(LoadOptions.__annotations__)

    def __init__(self, *, overlap: bool = False) -> None:
        self._overlap = overlap

    def team(self, operation: str, options: Options) -> TorchTeam:
        return TorchTeam(operation, options)

    def describe(self, team: TorchTeam, state: JobState, options: Options) -> JobDescription:
        buffers, gradients = options.get("buffers"), options.get("gradients", False)
        with torch.no_grad():
            return JobDescription(team, state, buffers, gradients, overlap=self._overlap)

    def config_in(self, state: JobState) -> Mapping[str, Any] | None:
        modules = (module for entry in Entries(state).modules for module in entry.item)
        configs = (getattr(each, "config", ()) for top in modules for each in top.modules())
        return next((each.to_dict() for each in configs if hasattr(each, "to_dict")), None)

    def repacking(self, state: JobState, names: JobNames, *, is_transformed: bool) -> Repacking:
        return repacking_for(state, names, is_transformed=is_transformed)

    def plan_load(self, team: TorchTeam, state: JobState, plan: LoadPlan) -> State:
        stop_watching()
        placements, layouts = Placements(team), Layouts(team.size, team.rank)
        add_state(plan, Entries(state), team, placements)
        shards: dict[str, Shard | list[Shard]] = {}
        for name, target in plan.tensors.items():
            with blame(tensor=name):
                shares = [target] if isinstance(target, RankShare) else placements.shares_of(target)
                own = list(map(layouts.shard, shares))
            shards[name] = own if len(own) > 1 else own[0]
        return shards

    def share_reading(self, team: TorchTeam, plan: LoadPlan, options: Options) -> Fill:
        return agree_on_sharing(team, plan.tensors.values(), options)

    def arrays_in(self, state: JobState) -> Iterator[tuple[str, Any]]:
        try:
            entries = Entries(state)
        except Error:  # The job may yet mend its state, and a save will say if it has not.
            return
        yield from ((e.name, local_tensor(e.item)) for e in entries.tensors if is_dense(e.item))
        for entry in entries.modules:
            for module in entry.item:
                for name, tensor in chain(module.named_parameters(), module.named_buffers()):
                    yield join_name(entry.name, name), local_tensor(tensor)


def pytorch(*, overlap: bool = False) -> Framework[TorchTeam]:
    return PyTorch(overlap=overlap)
