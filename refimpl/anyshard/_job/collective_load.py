"""The collective load: all ranks open one save, all check it, and only then does any read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

from anyshard._documents.catalog import TensorInfo
from anyshard._documents.tags import KEY_ATTRIBUTE, MODEL
from anyshard._errors import Code, Error
from anyshard._job.collective_save import saver
from anyshard._job.framework import AnyTeam, Framework, Options
from anyshard._job.load_plan import LoadPlan
from anyshard._job.team import Team
from anyshard._read.fill import fill
from anyshard._read.loader import Loader, check_policy
from anyshard._state.matching import LoadReport, Matching, require_match
from anyshard._state.names import SavedNames
from anyshard._state.shards import Shard
from anyshard._storage.locations import Location


def load(framework: Framework[Any], path: Location, state: Any, options: Options) -> LoadReport:
    team = framework.team("load", options)
    with team.reporting():
        check_options(framework, options)
        saver.wait()
        return load_from(framework, team, open_checkpoint(path, options), state, options)


def check_options(framework: Framework[Any], options: Options) -> None:
    if unknown := options.keys() - framework.load_options:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    check_policy(options.get("policy"))


def open_checkpoint(path: Location, options: Options) -> Loader:
    base, threads = options.get("base"), options.get("threads")
    return Loader.of_checkpoint(path, None, base, options.get("verify", True), threads)


def load_from(
    framework: Framework[AnyTeam], team: AnyTeam, loader: Loader, state: Any, options: Options
) -> LoadReport:
    team.meet("open the checkpoint", [loader.id, loader.path], _check_one_save)
    plan = LoadPlan(
        SavedNames(loader.source.catalog, options.get("rename")),
        partial(loader.rank_values, team.rank, team.size, options.get("policy")),
        options.get("cast") or False,
    )
    matching = _match(team, plan, framework.plan_load(team, state, plan))
    loader.check_twins(matching)
    unused, unwanted = _unused(team, plan)
    report = LoadReport(matching.report(()).loaded, tuple(plan.missing), unused)
    require_match(
        replace(report, unused=unwanted),
        [*plan.problems, *matching.problems],
        strict=options.get("strict", True),
        partial=options.get("partial", False),
        file=loader.path,
    )

    sharing = framework.share_reading(team, plan, options)
    wanted = [each for each in matching.wanted if each.name not in sharing.received]
    fill(loader.source, wanted, matching.padding, loader.fetch(options.get("progress")))
    team.barrier("read its share")  # What follows may run collectives, which a failure would hang.
    sharing.send()
    for step in plan.afterwards:
        step()
    team.barrier("finish loading")
    team.leave()
    return report


def _check_one_save(opened: list[Any]) -> None:
    for rank, (save_id, path) in enumerate(opened):
        if save_id != opened[0][0]:
            raise Error(
                Code.CONFLICT,
                f"rank 0 found save {opened[0][0]} in {opened[0][1]}, but rank {rank} found"
                f" {save_id} in {path}",
            )


def _match(team: Team, plan: LoadPlan, shards: Mapping[str, Shard]) -> Matching:
    matching = Matching(team.rank, cast=plan.cast, reduce=True)
    for name, shard, memory in matching.targets_in(shards):
        matching.add(name, shard, memory, plan.sources[name])
    return matching


def _unused(team: Team, plan: LoadPlan) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What no rank has a place for; and of that, what belongs to the entries that were given."""
    tensors, values = plan.saved.tensors, list(plan.saved.values)
    used = {info.name for info in plan.sources.values()} | plan.passed_over
    asked = {
        name
        for name, info in tensors.items()
        if (info.optimizer in plan.optimizers if info.optimizer else _key_of(info) in plan.keys)
    }
    used, asked = _on_any_rank(team, list(tensors), used, asked)
    unused = [name for name in tensors if name not in used]

    prefixes = tuple(f"{key}." for key in plan.keys)
    members = {name for name in values if name.startswith(prefixes)}
    read, members = _on_any_rank(team, values, plan.values_read, members)
    unread = [name for name in values if name in members and name not in read]
    return (*unused, *unread), (*(name for name in unused if name in asked), *unread)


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
