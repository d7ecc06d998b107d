"""Tell the files of an earlier Zarr export from the user's own arrays, and from checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from anyshard._errors import Error
from anyshard._formats.importing.markers import read_object
from anyshard._formats.zarr_arrays.hierarchy import CHUNK, METADATA, groups_above, path_of


def earlier_files(folder: str) -> Iterator[str]:
    """An array is ours if it lies where its `name` puts it, and a group if it has such an array."""
    if not _is_bare_group(_node(folder)):
        return
    groups, pending = {""}, [""]
    while pending:
        group = pending.pop()
        for name in os.listdir(os.path.join(folder, group)):
            place = os.path.join(folder, path := os.path.join(group, name))
            node = {} if os.path.islink(place) else _node(place)
            match node:
                case {"node_type": "array", "attributes": {"name": str(tensor), "role": _}}:
                    if path.removesuffix("%") == path_of(tensor):
                        groups.update(groups_above(path))
                        chunks = filter(CHUNK.fullmatch, os.listdir(place))
                        yield from (f"{path}/{file}" for file in (METADATA, *chunks))
                case _ if _is_bare_group(node):
                    pending.append(path)
    yield from (os.path.join(group, METADATA) for group in groups)


def _is_bare_group(node: dict[str, Any]) -> bool:
    return node.get("node_type") == "group" and not node.get("attributes")


def _node(folder: str) -> dict[str, Any]:
    with suppress(Error):
        return read_object(os.path.join(folder, METADATA))
    return {}
