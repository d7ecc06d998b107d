"""The collective load: all ranks open one save, all check it, and only then does any read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, reduce
from operator import or_
from typing import Any, Unpack

import torch

from anyshard._documents.catalog import TensorInfo
from anyshard._errors import Code, Error, blame
from anyshard._options import Progress
from anyshard._read import checkpoint
from anyshard._read.fill import fill
from anyshard._state.matching import LoadReport, Rename, require_match
from anyshard._storage.locations import Location
from anyshard.torch import _restore
from anyshard.torch._broadcast_load import ReadingOnce
from anyshard.torch._entries import KEY_ATTRIBUTE, MODEL, Entries, JobState
from anyshard.torch._modules import Models
from anyshard.torch._optimizers import LiveOptimizer
from anyshard.torch._overlap import stop_watching
from anyshard.torch._placements import Layouts
from anyshard.torch._restore_optimizer import OptimizerTargets
from anyshard.torch._saving import saver
from anyshard.torch._targets import Targets
from anyshard.torch._team import Team, TeamOptions


class LoadOptions(TeamOptions, total=False):
    """The options of the group, and these.

    strict: refuse what the state has and the checkpoint lacks, and the reverse.
    partial: allow saved tensors and members of the given entries that no rank asks for.
    rename: from a name in the job to the name in the checkpoint: a dict or a function.
    cast: convert tensors whose dtype is not the saved one.
    policy: "cycle" or "fresh": what per-rank entries get when the number of ranks has changed.
    broadcast: read each replicated tensor on one rank, and send it to the others.
    base, verify, threads, progress: as for `anyshard.open` and `Checkpoint.load_into`.
    """

    strict: bool
    partial: bool
    rename: Rename | None
    cast: bool
    policy: str | None
    broadcast: bool
    base: Location | None
    verify: bool
    threads: int | None
    progress: Progress | None


def load(path: Location, state: JobState, **options: Unpack[LoadOptions]) -> LoadReport:
    """Restore `state` from a checkpoint of any number of ranks. Every rank calls this.

    Modules, optimizers, stateful objects, tensors and containers are filled in place, and other
    values are replaced in the dict. No rank changes anything unless the checks pass on all of them.
    """
    team = Team("load", options)
    with team.reporting():
        check_options(options)
        saver.wait()
        return load_with(team, path, state, options)


def check_options(options: LoadOptions) -> None:
    if unknown := options.keys() - LoadOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if (policy := options.get("policy")) not in (None, *checkpoint._POLICIES):
        cause = f"policy is one of {checkpoint._POLICIES}, not {policy!r}"
        raise Error(Code.INVALID_ARGUMENT, cause)


@torch.no_grad()
def load_with(team: Team, path: Location, state: JobState, options: LoadOptions) -> LoadReport:
    strict, cast = options.get("strict", True), options.get("cast", False)
    saved = _open_together(team, path, options)
    entries = Entries(state)
    targets, asked = _targets_of(team, saved, entries, options)

    layouts, shards = Layouts(team), {}
    for name, tensor in targets.tensors.items():
        with blame(tensor=name):
            shards[name] = layouts.shard(layouts.held(tensor))
    matching = saved._match(shards, team.rank, targets.sources, cast, True)
    used = {*targets.sources.values(), *targets.passed_over}
    used, asked = _on_any_rank(team, list(saved.tensors), used, asked)
    unused = [name for name in saved.tensors if name not in used]
    values = _unused_values(team, targets, entries)
    report = LoadReport(matching.report().loaded, tuple(targets.missing), (*unused, *values))
    require_match(
        replace(report, unused=(*(name for name in unused if name in asked), *values)),
        [*targets.problems, *matching.problems],
        strict=strict,
        partial=options.get("partial", False),
        file=saved.path,
    )

    sharing = ReadingOnce(
        team, targets.tensors if options.get("broadcast") else {}, targets.sources
    )
    wanted = [each for each in matching.wanted if each.name not in sharing.received]
    stop_watching()
    fill(saved._reader, wanted, [], saved._fetch(options.get("progress")))
    team.barrier("read its share")  # What follows may run collectives, which a failure would hang.
    sharing.broadcast()
    for step in targets.afterwards:
        step()
    team.barrier("finish loading")
    team.leave()
    return report


def _open_together(team: Team, path: Location, options: LoadOptions) -> checkpoint.Checkpoint:
    saved = checkpoint.open(
        path,
        base=options.get("base"),
        verify=options.get("verify", True),
        threads=options.get("threads"),
    )
    team.meet("open the checkpoint", [saved.id, saved.path], _check_one_save)
    return saved


def _check_one_save(opened: list[Any]) -> None:
    for rank, (save_id, path) in enumerate(opened):
        if save_id != opened[0][0]:
            raise Error(
                Code.CONFLICT,
                f"rank 0 found save {opened[0][0]} in {opened[0][1]}, but rank {rank} found"
                f" {save_id} in {path}",
            )


def _targets_of(
    team: Team, saved: checkpoint.Checkpoint, entries: Entries, options: LoadOptions
) -> tuple[Targets, set[str]]:
    """Also the saved tensors that belong to the entries asked for, and so must not go unused."""

    @cache
    def rank_values() -> Mapping[str, Any] | None:
        policy = options.get("policy")
        values = saved.rank_values(team.rank, team.size, policy=policy)
        return None if policy == "fresh" and saved.value_ranks != team.size else values

    targets = Targets(saved, options.get("rename"), rank_values)
    models = Models(entries)
    alone, cast = len(entries.optimizers) == 1, options.get("cast", False)
    optimizers = [
        OptimizerTargets(LiveOptimizer(entry, models), targets, alone=alone, cast=cast)
        for entry in entries.optimizers
    ]
    masters = {key: info for each in optimizers for key, info in each.masters.items()}
    for each in models.tensors:
        _restore.add_model_tensor(targets, each, masters.get(id(each.tensor)))
    for module in models.states:
        _restore.add_module_state(targets, module)
    # After the modules' own loading, which drops gradients where PyTorch is set to swap tensors.
    if any(info.role == "gradient" for info in saved.tensors.values()):
        for each in models.tensors:
            if each.is_parameter:
                _restore.add_gradient(targets, each)
    for entry in entries.tensors:
        _restore.add_tensor(targets, entry)
    for entry in entries.values:
        _restore.add_value(targets, entry)
    for entry in entries.objects:
        _restore.add_object(targets, entry)

    names = {each.name for each in optimizers}
    asked = {
        name
        for name, info in saved.tensors.items()
        if (info.optimizer in names if info.optimizer else _key_of(info) in entries.keys)
    }
    return targets, asked


def _unused_values(team: Team, targets: Targets, entries: Entries) -> list[str]:
    """Saved members of the given entries that no rank has a place for."""
    names, prefixes = list(targets.saved.values), tuple(f"{key}." for key in entries.keys)
    asked = {name for name in names if name.startswith(prefixes)}
    read, asked = _on_any_rank(team, names, targets.values_read, asked)
    return [name for name in names if name in asked and name not in read]


def _key_of(info: TensorInfo) -> object:
    return info.attributes.get(
        KEY_ATTRIBUTE, info.name.split(".")[0] if info.role == "other" else MODEL
    )


def _on_any_rank(team: Team, names: list[str], *subsets: set[str]) -> list[set[str]]:
    """The union of each subset over the ranks, since a pipeline stage sees only its share."""

    def unions(masks: list[list[str]]) -> list[str]:
        merged = (reduce(or_, (int(mask, 2) for mask in same)) for same in zip(*masks, strict=True))
        return [format(mask, f"0{len(names)}b") for mask in merged]

    ours = ["0" + "".join("01"[name in subset] for name in names) for subset in subsets]
    return [
        {name for name, bit in zip(names, mask, strict=False) if bit == "1"}
        for mask in team.meet("check its state", ours, unions)
    ]
