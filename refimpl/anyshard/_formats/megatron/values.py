"""Make a checkpoint's values the objects that Megatron had pickled."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from typing import Any

from anyshard import _dtypes, _limits
from anyshard._documents.catalog import TensorInfo
from anyshard._documents.routes import is_route, with_leaf
from anyshard._documents.tags import CLASS_KEY, ROUTE
from anyshard._errors import blame, list_some
from anyshard._formats.dcp.state_dict import untagged
from anyshard._formats.importing.file_source import MOST_VALUE_BYTES
from anyshard._formats.importing.inventory import map_children
from anyshard._formats.pytorch.inert import Call, Global, Instance
from anyshard._formats.pytorch.saving import SmallTensor
from anyshard._sources.problems import report
from anyshard._sources.source import Source, read_whole

# Whoever loads the export calls what it names, so a checkpoint cannot choose that freely.
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_ENUM = re.compile(
    r"signal\.Signals|megatron\.core\.(?:(?:\w+\.)*enums|rerun_state_machine)\.[A-Z]\w*"
)
_DTYPES = {f"torch.{name}" for name in _dtypes.NAMES}


def lay_in_a_value(info: TensorInfo) -> bool:
    route = info.attributes.get(ROUTE, [])
    return info.role == "other" and is_route(route) and bool(route) and route[0][0] == "dict"


def pickled_values(source: Source, inside: Sequence[TensorInfo]) -> dict[str, Any]:
    """With the tensors of `inside` back in their places."""
    values = untagged(copy.deepcopy(dict(source.catalog.values)))
    for info in inside:
        with blame(tensor=info.name):
            _limits.check("the size of a tensor in a value", info.nbytes, MOST_VALUE_BYTES)
        with_leaf(values, info.attributes[ROUTE], SmallTensor(read_whole(source, info)))
    unknown: dict[str, None] = {}

    def revived(tree: Any) -> Any:
        match tree:
            case str() if tree in _DTYPES:
                return _global(tree)
            case {"__class__": str(kind), "state": dict(state)} if kind in _NAMESPACES:
                return Instance(_global(kind), state=revived(state))
            case {"__class__": "_io.BytesIO", "state": (bytes(data), int(position), *_)}:
                return Instance(_global("_io.BytesIO"), state=(data, position, None))
            case {"__class__": str(kind), "args": (int() | str() as member,)} if _ENUM.fullmatch(
                kind
            ):
                return Call(_global(kind), (member,))
            case dict() if CLASS_KEY in tree:
                unknown[str(tree[CLASS_KEY])] = None
        return map_children(revived, tree)

    made = {name: revived(value) for name, value in values.items()}
    if unknown:
        report(f"objects of {list_some(unknown, 3)} are written as dicts that name their class")
    return made


def _global(name: str) -> Global:
    module, _, attribute = name.rpartition(".")
    return Global(module, attribute)
