"""The collective load: all ranks open one save, all check it, and only then does any read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

from anyshard._documents.catalog import TensorInfo
from anyshard._documents.envelope import sha256
from anyshard._documents.tags import MODEL, model_extra_state
from anyshard._errors import Code, Error, blame
from anyshard._formats.huggingface.repacking import Repacking
from anyshard._formats.opening import open_loader
from anyshard._job.collective_save import saver
from anyshard._job.framework import AnyTeam, Framework, Options
from anyshard._job.job_names import JobNames, keys_of, whole_name
from anyshard._job.load_plan import LoadPlan
from anyshard._job.team import Team
from anyshard._options import check_keywords
from anyshard._read.loader import Loader, check_policy
from anyshard._sources.origins import report_leaving_ruda
from anyshard._sources.source import Source
from anyshard._state.matching import LoadReport, Matching, require_match
from anyshard._state.names import report_idle_renames
from anyshard._state.shards import State
from anyshard._storage.locations import Location
from anyshard._transforms.following import transformed
from anyshard._transforms.source import digest_of_changes, grown_in
from anyshard._transforms.transform import Transform


def load(framework: Framework[Any], path: Location, state: Any, options: Options) -> LoadReport:
    team = framework.team("load", options)
    with team.reporting():
        check_options(framework, options)
        saver.wait()
        return load_from(framework, team, open_checkpoint(path, options), state, options)


def check_options(framework: Framework[Any], options: Options) -> None:
    check_keywords(options, framework.load_options)
    check_policy(options.get("policy"))


def open_checkpoint(path: Location, options: Options) -> Loader:
    base, verify = options.get("base"), options.get("verify", True)
    return open_loader(path, options.get("format"), base, verify, options.get("threads"))


def load_from(
    framework: Framework[AnyTeam],
    team: AnyTeam,
    loader: Loader,
    state: Any,
    options: Options,
    transform: Transform | None = None,
) -> LoadReport:
    transform = transform or Transform.of(options.get("transform"), options.get("config"))
    loader, stranded = _as_the_job_needs_it(framework, loader, state, transform)
    names = JobNames(loader.source.catalog, options.get("rename"))
    is_transformed = bool(transform.steps)
    with blame(file=loader.path):
        own = framework.repacking(state, names, is_transformed=is_transformed)
        if repacking := _open_together(team, loader, own):
            change = partial(transformed, loader.source, repacking)
            loader, also_stranded = _changed(loader, change)
            stranded = stranded or also_stranded
            names = JobNames(loader.source.catalog, options.get("rename"))
    strict, is_partial = options.get("strict", True), options.get("partial", False)
    require = partial(require_match, strict=strict, partial=is_partial, file=loader.path)
    plan = LoadPlan(
        names,
        partial(loader.rank_values, team.rank, team.size, options.get("policy")),
        options.get("cast") or False,
        strict,
        needs_all=strict and not is_partial and team.size == 1,
        grown=grown_in(loader.source),
    )
    matching = _match(team, plan, framework.plan_load(team, state, plan))
    if stranded is not None and plan.has_optimizers:
        raise stranded
    loader.check_twins(matching)
    plan.keys = [*plan.keys, MODEL] if repacking.is_moved else plan.keys
    unused, unwanted = _unused(team, plan, by_prefix=is_transformed)
    unwanted = (*[name for name in unwanted if name not in repacking.spare], *plan.unwanted)
    loaded = matching.report(()).loaded
    require(LoadReport(loaded, (*plan.missing,), unwanted), [*plan.problems, *matching.problems])

    if team.rank == 0:
        report_leaving_ruda(plan.sources.values())
    loader = replace(loader, filler=framework.share_reading(team, plan, options))
    loader.fill(matching.wanted, matching.padding, options.get("progress"), plan.own)
    team.barrier("read its share")  # What follows may run collectives, which a failure would hang.
    for step in plan.afterwards:
        step()
    plan.afterwards.clear()  # They refer to the plan, and the cycle would keep its tensors alive.
    report = LoadReport(loaded, (*plan.missing,), (*plan.declined,))
    try:
        require(report, plan.problems)
    except Error as error:
        error.touched = loaded
        raise
    team.barrier("finish loading")
    team.leave()
    return replace(report, unused=(*unused, *report.unused))


def _as_the_job_needs_it(
    framework: Framework[Any], loader: Loader, state: Any, transform: Transform
) -> tuple[Loader, Error | None]:
    """And why its optimizers were left out, if they were. Only a job that has one need know."""
    if transform.steps and transform.config is None:
        transform = replace(transform, config=framework.config_in(state))
    return _changed(loader, partial(transform.apply, loader.source))


def _changed(loader: Loader, change: Callable[..., Source]) -> tuple[Loader, Error | None]:
    try:
        return replace(loader, source=change(with_optimizers=True)), None
    except Error as error:
        return replace(loader, source=change(with_optimizers=False)), error


def _open_together(team: Team, loader: Loader, own: Repacking) -> Repacking:
    """All ranks' repackings as one, since a pipeline stage knows only its share of the model."""
    encoded = own.encoded()
    digest = sha256(ascii(encoded).encode()) if own else ""
    opened = [loader.id, loader.path, digest_of_changes(loader.source)]

    def one_of_each_kind(ballots: list[Any]) -> list[int]:
        _check_one_save([each[0] for each in ballots])
        return list({each[1]: rank for rank, each in enumerate(ballots) if each[1]}.values())

    speakers = team.meet("open the checkpoint", [opened, digest], one_of_each_kind)
    if not speakers or team.size == 1:
        return own
    said = encoded if team.rank in speakers else None
    heard = team.meet("convert the checkpoint", said, lambda all_: list(filter(None, all_)))
    return Repacking.merged(map(Repacking.decoded, heard))


def unclaimed(team: Team, plan: LoadPlan) -> set[str]:
    """The saved tensors that no rank has a place for so far. All ranks must call this."""
    tensors = _by_whole_name(plan)
    (used,), _ = _on_any_rank(team, [(tensors, plan.used())])
    return {info.name for name, info in tensors.items() if name not in used}


def _by_whole_name(plan: LoadPlan) -> dict[str, TensorInfo]:
    """Each with its first part, since one that is stored by shard has parts for every rank."""
    tensors: dict[str, TensorInfo] = {}
    for info in plan.saved.tensors.values():
        tensors.setdefault(whole_name(info), info)
    return tensors


def _check_one_save(opened: list[Any]) -> None:
    for rank, (save_id, path, changes) in enumerate(opened):
        if save_id != opened[0][0]:
            raise Error(
                Code.CONFLICT,
                f"rank 0 found save {opened[0][0]} in {opened[0][1]}, but rank {rank} found"
                f" {save_id} in {path}",
            )
        if changes != opened[0][2]:
            cause = f"ranks 0 and {rank} transform the checkpoint in different ways"
            raise Error(Code.DISAGREEMENT, cause, file=path)


def _match(team: Team, plan: LoadPlan, shards: State) -> Matching:
    matching = Matching(team.rank, cast=plan.cast, reduce=True)
    for name, shard, memory in matching.targets_in(shards):
        matching.add(name, shard, memory, plan.sources[name])
    return matching


def _unused(
    team: Team, plan: LoadPlan, *, by_prefix: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What no rank has a place for; and of that, what belongs to the entries that were given.

    `by_prefix`: a transform may have moved any tensor below one of their keys.
    """
    tensors, values, keys = _by_whole_name(plan), list(plan.saved.values), set(plan.keys)
    asked = {
        name
        for name, info in tensors.items()
        if (info.optimizer in plan.optimizers if info.optimizer else keys_of(info) & keys)
    }
    prefixes = tuple(f"{key}." for key in keys)
    if by_prefix:
        asked |= {n for n, info in tensors.items() if not info.optimizer and n.startswith(prefixes)}
    members = {name for name in values if name.startswith(prefixes)}
    members.update(model_extra_state(plan.saved) if MODEL in keys else ())
    subsets = [(tensors, plan.used()), (tensors, asked), (values, plan.values_read)]
    (used, asked, read, members), idle = _on_any_rank(
        team, [*subsets, (values, members)], plan.names.rename_keys()
    )
    report_idle_renames(() if team.rank else idle)
    unused = [name for name in tensors if name not in used]
    unread = [name for name in values if name in members and name not in read]
    return (*unused, *unread), (*(name for name in unused if name in asked), *unread)


def _on_any_rank(
    team: Team,
    subsets: Sequence[tuple[Collection[str], set[str]]],
    matched: Mapping[str, bool] | None = None,
) -> tuple[list[set[str]], list[str]]:
    """The union of each subset over the ranks, since a pipeline stage sees only its share.

    With them come the keys of `matched` that are true on no rank.
    """

    def unions(ballots: list[Any]) -> list[Any]:
        masks, flags = zip(*ballots, strict=True)
        merged = [reduce(or_, (int(mask, 2) for mask in same)) for same in zip(*masks, strict=True)]
        idle = {key for each in flags for key in each}
        idle -= {key for each in flags for key, flag in each.items() if flag}
        return [[format(mask, "b") for mask in merged], sorted(idle)]

    ours = ["1" + "".join("01"[name in subset] for name in names) for names, subset in subsets]
    masks, idle = team.meet("check its state", [ours, matched or {}], unions)
    return [
        {name for name, bit in zip(names, mask[1:], strict=True) if bit == "1"}
        for (names, _), mask in zip(subsets, masks, strict=True)
    ], idle
