"""Save a tree of state dicts, finding its model and optimizers as an import of it would."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anyshard._devices import torch_intake
from anyshard._devices.device import Access
from anyshard._documents import tags
from anyshard._documents.routes import Route, kind_of
from anyshard._dtypes import Array
from anyshard._errors import blame
from anyshard._formats.importing.file_source import FilePiece, StoredTensor
from anyshard._formats.importing.inventory import dotted, tensors_in
from anyshard._formats.pytorch.state_dicts import read_state
from anyshard._layout.copies import Placement
from anyshard._layout.region import whole
from anyshard._state.shards import Shard
from anyshard._state.trees import members_in
from anyshard._write.save import save
from anyshard.torch._live.placements import is_dense
from anyshard.torch._live.values import to_array, to_value

_DETAILS = ("role", "parameter", "slot", "optimizer", "trainable", "aliases")


@dataclass(frozen=True, slots=True, eq=False)
class _LiveTensor(StoredTensor):
    tensor: Any = None
    route: Route = ()

    def read(self) -> Array:
        return to_array(self.tensor)


def save_state_dicts(path: str, checkpoint: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    tree = {key: _marked(each, [("dict", key)]) for key, each in checkpoint.items()}
    # These would be taken for a model, and come back under its key.
    on_top = {key: tree.pop(key) for key in [*tree] if isinstance(tree[key], StoredTensor)}
    with warnings.catch_warnings(action="ignore"):  # No guess changes what Lightning gets back.
        inventory = read_state(tree)
    inventory.add_rest(on_top)
    shards = {}
    for name, info in inventory.tensors.items():
        live, attributes = inventory.stored[name], dict(info.attributes)
        assert isinstance(live, _LiveTensor)
        if "." in attributes.get(tags.ROOT, ""):
            attributes[tags.ROUTE] = live.route
        details = {key: getattr(info, key) for key in _DETAILS}
        shards[name] = Shard(live.tensor, attributes=attributes, **details)
    save(path, shards, optimizers=inventory.optimizers, values=inventory.values, **options)


def _marked(item: Any, route: Route) -> Any:
    """Containers that hold tensors stay plain, for the importer to search. All else is a value."""
    if isinstance(item, Mapping | list | tuple):
        members = (members_in(item) or {}).items()
        made = {key: _marked(each, [*route, (kind_of(item), key)]) for key, each in members}
        if next(tensors_in(made), None):
            kind = tuple if isinstance(item, tuple) else list
            return made if isinstance(item, Mapping) else kind(made.values())
    with blame(tensor=dotted(tuple(key for _, key in route))):
        if not is_dense(item):
            return to_value(item)
        own, dtype = torch_intake.unwrap(item, Access.READ)
    shape = tuple(own.shape)
    place = Placement(whole(shape), own.data_ptr(), own.stride())  # It shows ties.
    return _LiveTensor(shape, dtype, (FilePiece(str(own.device), place),), tensor=own, route=route)
