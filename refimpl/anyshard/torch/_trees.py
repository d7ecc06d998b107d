"""The load with no template."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from functools import cache
from typing import Any

import torch

from anyshard._documents import tags
from anyshard._documents.catalog import as_names
from anyshard._documents.tags import CLASS_KEY, TreePath, tag_of
from anyshard._errors import Code, Error, blame, list_some, log
from anyshard._job.collective_load import load_from, open_checkpoint
from anyshard._job.collective_save import saver
from anyshard._job.framework import Options
from anyshard._job.imported_values import Retagger
from anyshard._job.job_names import SavedTensor
from anyshard._job.load_plan import LoadPlan
from anyshard._options import Progress
from anyshard._read.loader import Loader
from anyshard._state.names import require_tensor
from anyshard._state.shards import State
from anyshard._state.trees import members_in
from anyshard._storage.locations import Location
from anyshard.torch._framework import PyTorch
from anyshard.torch._live.entries import Entries, JobState
from anyshard.torch._live.modules import Models
from anyshard.torch._live.placements import Placements, is_tensor
from anyshard.torch._live.values import from_value
from anyshard.torch._loading.outline import TreeOutline
from anyshard.torch._loading.targets import Targets
from anyshard.torch._loading.values import SavedValues
from anyshard.torch._team import TorchTeam

KeyChoice = Callable[[TreeOutline], Iterable[Any]]

_NAMESPACES = ("Namespace", "SimpleNamespace")


def load_tree(
    path: Location,
    *,
    keys: Iterable[str] | None = None,
    rank: int = 0,
    format: str | None = None,  # noqa: A002
    base: Location | None = None,
    verify: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Return what was saved, as `torch.load` would. The caller acts alone, and needs no model.

    A module, an optimizer or a stateful object comes back as its state dict, with whole tensors.
    A model that was saved under no key is under "model". No class is imported, so an object of
    the job's own class is a dict with its name under "__class__". Other options are as for `load`.

    Args:
        keys: read only these entries.
        rank: the saved rank whose per-rank entries are wanted.
    """
    options = {"format": format, "base": base, "verify": verify, "threads": threads}
    saver.wait()
    loader = open_checkpoint(path, options)
    asked = None if keys is None else as_names(keys, "a key")
    return load_with_tree(
        loader,
        {},
        lambda outline: outline.tree if asked is None else asked,
        {"distributed": False, "progress": progress},
        rank,
    )


def load_with_tree(
    loader: Loader,
    state: JobState,
    choose: KeyChoice,
    options: Options,
    rank: int = 0,
    quiet: Container[str] = (),
) -> dict[str, Any]:
    """Fill `state`, and return the chosen entries. What was sharded as its modules are, is so.

    `quiet` has the keys under which an object that becomes a dict gets no warning.
    """
    with torch.no_grad(), blame(file=loader.path):
        ranks = loader.source.catalog.value_ranks
        own = loader.rank_values(rank, ranks, None) if ranks else None
        framework = _WithTree(choose, own or {})
        team = framework.team("load", options)
        with team.reporting():
            report = load_from(framework, team, loader, state, options)
    if report.missing and not team.rank:
        log.warning("%s lacks %s", loader.path, list_some(map(repr, report.missing), 5))
    places = [".".join(map(str, path)) for path in framework.classless if path[0] not in quiet]
    if places and not team.rank:
        log.warning("a checkpoint holds no class, so these are dicts: %s", list_some(places, 5))
    return framework.tree


class _WithTree(PyTorch):
    def __init__(self, choose: KeyChoice, rank_values: Mapping[str, Any]) -> None:
        super().__init__()
        self.tree: dict[str, Any] = {}
        self.classless: list[TreePath] = []
        self._choose, self._rank_values = choose, rank_values

    def plan_load(self, team: TorchTeam, state: JobState, plan: LoadPlan) -> State:
        targets = Targets(plan, Models(Entries(state)), team, Placements(team))
        outline, is_imported = (
            TreeOutline(plan, self._rank_values),
            SavedValues(targets).is_imported,
        )
        retagger = Retagger(is_tensor, lambda _: None, True, lambda *_: None)

        @cache  # So ties stay.
        def tensor(name: str) -> Any:
            saved = plan.names.stored(name)
            saved = saved or SavedTensor(name, {"": require_tensor(plan.saved, name)})
            return targets.new(name, saved, None)

        for key in self._choose(outline):
            if key not in outline.tree:
                there = list_some(map(repr, outline.tree), 12)
                raise Error(Code.NOT_FOUND, f"nothing was saved under {key!r}; it has {there}")
            value = retagger.retagged(outline.tree[key], None) if is_imported else outline.tree[key]
            value = without_classes(value, (key,), self.classless)
            self.tree[key] = from_value(value, fetch=lambda _, name: tensor(name))
        return super().plan_load(team, state, plan)


def without_classes(value: Any, path: TreePath, found: list[TreePath]) -> Any:
    """What only the job's own class could restore becomes a dict, as in an import.

    `found` gets the path of each such dict.
    """
    match tag_of(value):
        case tags.STATEFUL, state:
            found.append(path)
            return {CLASS_KEY: "object", "state": without_classes(state, path, [])}
        case tags.OBJECT, [str(name), fields] if name not in _NAMESPACES:
            found.append(path)
            return {CLASS_KEY: name, "state": without_classes(fields, path, [])}
        case tags.ENUM, [str(name), member]:
            found.append(path)
            return {CLASS_KEY: name, "args": (without_classes(member, path, []),)}
        case (tags.CODE | tags.PARTIAL) as kind, content:
            found.append(path)
            return {CLASS_KEY: kind, "args": (without_classes(content, path, []),)}
        case ("set" | "frozenset" | tags.PAIRS) as kind, list(items):
            keys = [each[:1] for each in items] if kind == tags.PAIRS else items
            among_keys: list[TreePath] = []
            without_classes(keys, path, among_keys)
            if among_keys:  # A dict cannot be a key.
                found.append(path)
                return {CLASS_KEY: kind, "items": without_classes(items, path, [])}
        case None if isinstance(value, dict) and CLASS_KEY in value:
            found.append(path)
            found = []
    if (members := members_in(value)) is None:
        return value
    is_tag = tag_of(value) is not None
    made = {
        k: without_classes(v, path if is_tag else (*path, k), found) for k, v in members.items()
    }
    return made if isinstance(value, dict) else type(value)(made.values())
