"""From the keys of all ranks' state dicts to names, roles and optimizers, as an import has them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyshard import _dtypes
from anyshard._documents.tags import ROOT, ROUTE, TreePath
from anyshard._documents.values import decode, encode
from anyshard._errors import blame, list_some
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import Inventory, tree_from_leaves
from anyshard._formats.pytorch.state_dicts import read_state
from anyshard._sources.problems import refused, report
from anyshard._sources.selection import WEIGHT_ROLES

MEMBER_LISTS = ("params", "param_names")

_DETAILS = ("role", "parameter", "optimizer", "slot", "trainable")
_MOST_SENT_BYTES = 2**20


class PlannedItem(NamedTuple):
    """What DCP's plans say of a key. An object has no dtype."""

    path: TreePath
    writer: int  # the rank that DCP chose for it, or for its first shard
    shape: tuple[int, ...] = ()
    dtype: str | None = None


@dataclass(frozen=True, slots=True)
class _Unwritten(StoredTensor):
    key: str = ""
    content: _dtypes.Array | None = None

    def read(self) -> _dtypes.Array:
        if self.content is None:
            cause = "it is an optimizer's setting or count, and so cannot be sharded or large"
            raise refused(cause, self.key)
        return self.content


def may_be_a_value(key: str, path: TreePath, size: int, itemsize: int) -> bool:
    """Whether `read_state` may ask for this tensor's elements, as it does for a step count."""
    is_optimizers = "param_groups." in key or path[-2:-1] == ("state",)
    return size == 1 or (is_optimizers and size * itemsize <= _MOST_SENT_BYTES)


def take_inventory(
    headers: Mapping[str, PlannedItem], sent: Sequence[Mapping[str, Any]]
) -> Inventory:
    """`sent` has each rank's objects, and those of its tensors that may be values, encoded."""
    contents, leaves = _joined(sent), []
    for key, (path, _, shape, dtype) in headers.items():
        with blame(tensor=key):
            leaf = decode(contents.get(key))
            if dtype is not None:
                leaf = _Unwritten(shape, _dtypes.named(dtype), (), key=key, content=leaf)
        leaves.append((path, leaf))
    return read_state(tree_from_leaves(leaves))


def described(inventory: Inventory, headers: Mapping[str, PlannedItem]) -> dict[str, Any]:
    """As JSON, by key, each tensor that has not become a value. `details_in` reads one."""
    found = {}
    for name, info in inventory.tensors.items():
        stored, attributes = inventory.stored[name], info.attributes
        assert isinstance(stored, _Unwritten)
        header = headers[stored.key]
        if info.role in WEIGHT_ROLES and len(header.path) == 1 and ROOT not in attributes:
            # Nothing else tells a model at the top level from one under "model".
            attributes = {**attributes, ROUTE: [("dict", name)]}
        details = [getattr(info, each) for each in _DETAILS]
        found[stored.key] = name, header.writer, encode(attributes) if attributes else None, details
    return found


def details_in(description: Sequence[Any]) -> tuple[str, int, dict[str, Any]]:
    """A tensor's name, its writer, and the arguments of its Shard."""
    name, writer, attributes, details = description
    details = dict(zip(_DETAILS, details, strict=True))
    return name, writer, details | {"attributes": decode(attributes) or {}}


def _joined(sent: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Pipeline stages each list their own parameters under the one key of a group."""
    contents: dict[str, Any] = {}
    differing: dict[str, None] = {}
    for own in sent:
        for key, content in own.items():
            if (first := contents.setdefault(key, content)) == content:
                continue
            if key.rpartition(".")[2] in MEMBER_LISTS and _are_names(first) and _are_names(content):
                contents[key] = list(dict.fromkeys([*first, *content]))
            else:
                differing[key] = None
    if differing:
        report(
            f"ranks differ in {list_some(map(repr, differing), 3)}, and DCP keeps only one rank's;"
            " to keep them all, give each a key of its own"
        )
    return contents


def _are_names(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(each, str) for each in content)
