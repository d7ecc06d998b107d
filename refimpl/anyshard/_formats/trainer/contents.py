"""Gather a trainer's files into one tree, whichever way each was written."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from anyshard._documents.packed import is_fp4
from anyshard._formats.dcp.importer import read_tree
from anyshard._formats.importing.file_source import FileSource, StoredTensor
from anyshard._formats.importing.inventory import tensors_in
from anyshard._formats.pytorch.importer import read_file
from anyshard._formats.pytorch.rank_trees import RankTrees, in_rank_order, is_cut, read_own
from anyshard._formats.safetensors import importer as safetensors
from anyshard._formats.safetensors.importer import METADATA_VALUE
from anyshard._formats.trainer.folder import SavedObject
from anyshard._sources.problems import as_source, malformed, report


def is_safetensors(path: str) -> bool:
    return path.endswith((safetensors.SUFFIX, safetensors.INDEX_SUFFIX))


class Contents:
    """Attributes:
    size: the number of ranks that wrote shards.
    metadata: that of the first safetensors file that has any.
    """

    def __init__(self) -> None:
        self.tree: dict[str, Any] = {}
        self.size = 1
        self.metadata: Any = None
        self._unjoined: dict[str, dict[str, Any]] = {}

    def whole(self) -> dict[str, Any]:
        return self.tree | self._unjoined

    def add(self, entry: SavedObject) -> None:
        ranked = {rank: path for rank, path in entry.paths.items() if rank is not None}
        if ranked and None in entry.paths:
            cause = f"{ranked[min(ranked)]} is for the same object; one is from another save"
            raise malformed(cause, file=entry.paths[None])
        with as_source(path := entry.path):
            if ranked:
                paths = in_rank_order(ranked)
                self.join(entry.key, [read_own(each, n) for n, each in enumerate(paths)], paths)
            elif os.path.isdir(path):
                self._add_dcp(entry.key, path)
            elif is_safetensors(path):
                self.tree[entry.key] = _weights(source := safetensors.open_source(path))
                self.metadata = self.metadata or source.catalog.values.get(METADATA_VALUE)
            else:
                self.tree[entry.key] = read_file(path)

    def join(self, key: str, trees: Sequence[Any], paths: Sequence[str]) -> None:
        """From each rank's own."""
        self.size = max(self.size, len(trees))
        if len(trees) > 1 and _is_flat_optimizer(trees):
            report(
                f"{paths[0]} and its like hold FSDP1's flat state, and not where its parts"
                f" belong; each rank's is kept under 'rank_N.{key}' with the role 'other'"
            )
            for rank, tree in enumerate(trees):
                tree["groups"] = tree.pop("param_groups")  # So it is not taken for a whole one.
                self._unjoined.setdefault(f"rank_{rank}", {})[key] = tree
            return
        ranks = RankTrees(paths)
        self.tree[key] = ranks.joined(dict(enumerate(trees)))
        for label, rest in ranks.rest().items():
            self._unjoined.setdefault(label, {})[key] = rest

    def _add_dcp(self, key: str, folder: str) -> None:
        job = read_tree(folder)
        if len(job.tree) != 1 or job.values_by_rank:
            raise malformed("it holds more than the one model or optimizer that Accelerate saves")
        (self.tree[key],), self.size = job.tree.values(), max(self.size, job.size)


def _weights(source: FileSource) -> dict[str, StoredTensor]:
    return {
        name: StoredTensor(info.shape, info.dtype, tuple(source.pieces[name]), is_fp4=is_fp4(info))
        for name, info in source.catalog.tensors.items()
    }


def _is_flat_optimizer(trees: Sequence[Any]) -> bool:
    """FSDP1's own `optimizer.state_dict()` has plain vectors, and FSDP2's has DTensors."""
    if not all(isinstance(tree, dict) and "param_groups" in tree for tree in trees):
        return False
    dimensions = {
        len(stored.shape) for _, stored in tensors_in([each.get("state") for each in trees])
    }
    return max(dimensions, default=0) == 1 and not any(map(is_cut, trees))
