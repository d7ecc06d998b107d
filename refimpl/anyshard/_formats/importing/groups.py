"""Take the members of an optimizer's groups from the caller, where no file has them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from anyshard._documents.catalog import Catalog, Optimizer
from anyshard._errors import list_some, option
from anyshard._sources.adapted import AdaptedSource
from anyshard._sources.problems import refused
from anyshard._sources.selection import matches
from anyshard._sources.source import Source

GroupsByPattern = Mapping[str, int | str]


def regrouped(source: Source, groups: GroupsByPattern | None) -> Source:
    """Each parameter goes by the first pattern that it matches, or stays where it is."""
    if not groups:
        return source
    if not isinstance(groups, Mapping) or not all(isinstance(each, str) for each in groups):
        raise refused(f"groups= takes a dict from patterns to groups, not {groups!r}")
    catalog = source.catalog
    if len(catalog.optimizers) != 1:
        count = len(catalog.optimizers)
        raise refused(option("groups") + f" needs one optimizer, and the source has {count}")
    ((name, optimizer),) = catalog.optimizers.items()
    changed = _with_members(optimizer, _trained(catalog, name), groups)
    return AdaptedSource(source, replace(catalog, optimizers={name: changed}), catalog.tensors)


def check_members_are_known(catalog: Catalog) -> None:
    """For an export whose reader would take groups without members at their word."""
    for name, optimizer in catalog.optimizers.items():
        has_members = any(group.parameters for group in optimizer.groups.values())
        if optimizer.groups and not has_members and any(of == name for of, _ in catalog.slots):
            cause = f"the groups of {name!r} have no members, so it could not step. Name them with "
            cause += option("groups") + ", or pass " + option("exclude", f"{name}/*")
            raise refused(cause)


def _trained(catalog: Catalog, name: str) -> list[str]:
    optimizer = catalog.optimizers[name]
    members = [each for group in optimizer.groups.values() for each in group.parameters]
    with_slots = [each for of, each in catalog.slots if of == name and each]
    return list(dict.fromkeys([*members, *with_slots, *optimizer.state]))


def _with_members(optimizer: Optimizer, trained: list[str], groups: GroupsByPattern) -> Optimizer:
    chosen: dict[str, str] = {}
    for pattern, label in groups.items():
        if str(label) not in optimizer.groups:
            cause = f" names the group {label!r}, and the source has {list_some(optimizer.groups)}"
            raise refused(option("groups") + cause)
        if not (matching := [name for name in trained if matches(name, [pattern])]):
            raise refused(option("groups") + f" {pattern!r} matches no trained parameter")
        chosen = dict.fromkeys(matching, str(label)) | chosen
    labels = {name: label for label, group in optimizer.groups.items() for name in group.parameters}
    labels |= chosen
    if left := [name for name in trained if name not in labels]:
        raise refused(option("groups") + f" leaves {list_some(map(repr, left), 3)} in no group")
    made = {
        label: replace(group, parameters=[name for name in trained if labels[name] == label])
        for label, group in optimizer.groups.items()
    }
    return replace(optimizer, groups=made)
