"""Join the state dicts that each rank of a job saved by itself."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anyshard._documents.tags import TreePath
from anyshard._documents.values import same
from anyshard._errors import Code, Error, blame, list_some
from anyshard._formats.importing.checksums import same_bytes
from anyshard._formats.importing.file_source import FilePiece, StoredTensor
from anyshard._formats.importing.inventory import children, dotted, tensors_in
from anyshard._formats.importing.ranks import rank_label
from anyshard._formats.pytorch.optimizers import inlined
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import read_saved
from anyshard._formats.pytorch.state_dicts import MODEL_KEYS, role_by_looks
from anyshard._layout.coverage import check_cover
from anyshard._layout.region import Region
from anyshard._sources.problems import malformed, mixed, report

_COUNTERS = ("step", "global_step", "global_steps", "iteration", "last_epoch")


class JobTree(NamedTuple):
    tree: dict[Any, Any]
    size: int
    values_by_rank: list[dict[str, Any]]


def join_job(trees: Sequence[dict[Any, Any]], files: Sequence[str]) -> JobTree:
    """A key under which the ranks differ, such as a loader's, gives each rank a value."""
    own: list[dict[str, Any]] = [{} for _ in trees]
    for key in dict.fromkeys(key for tree in trees for key in tree):
        if _is_each_ranks_own(key, [tree[key] for tree in trees if key in tree]):
            for values, tree in zip(own, trees, strict=True):
                values |= {dotted((key,)): inlined(tree.pop(key))} if key in tree else {}
    ranks = RankTrees(files)
    tree = ranks.joined(dict(enumerate(trees)))
    return JobTree(tree | ranks.rest(), len(trees), own if any(own) else [])


def _is_each_ranks_own(key: Any, held: list[Any]) -> bool:
    """Not if it is sharded, or is what only a mixture of two saves would differ in."""
    is_optimizer = isinstance(held[0], dict) and "param_groups" in held[0]
    is_weight = isinstance(held[0], StoredTensor) and held[0].dtype.name != "uint8"
    if key in MODEL_KEYS or is_optimizer or is_weight or any(map(is_cut, held)):
        return False
    paths = [path for each in held[1:] for path in differences(held[0], each, (key,))]
    return bool(paths) and not any(path[-1] in _COUNTERS for path in paths)


def in_rank_order(paths: Mapping[int, str], size: int = 0) -> list[str]:
    """One file for each rank. `size` is their number, where it is known."""
    if size and (last := max(paths)) >= size:
        raise mixed(f"the job had {size} ranks, so this file is another's", file=paths[last])
    size = size or max(paths) + 1
    if len(paths) < size:
        rank = next(rank for rank in range(size) if rank not in paths)
        cause = f"the file of rank {rank}, of {size}, is missing; that of rank {min(paths)} is"
        folder, name = os.path.split(paths[min(paths)])
        raise Error(Code.MISSING_RANK, f"{cause} {name}", file=folder)
    return [paths[rank] for rank in range(size)]


def read_own(path: str, rank: int) -> Any:
    """One rank's file, whose tensors have only that rank's pieces."""
    saved = read_saved(path)
    # Ranks' files look alike, but torch.save has put the name that it was given inside.
    name = os.path.splitext(os.path.basename(path))[0]
    is_alike = saved.name.rstrip("0123456789") == name.rstrip("0123456789")
    ours, theirs = rank_label(name), rank_label(saved.name)
    if (is_alike and saved.name != name) or (ours and theirs and int(theirs[1]) != int(ours[1])):
        raise malformed(f"it was saved as {saved.name!r:.80}, so it is another rank's", file=path)
    return to_plain_tree(saved.content, saved, rank)


def is_cut(tree: Any) -> bool:
    """Whether one rank's tree has only a part of some tensor."""
    return any(
        not stored.parts
        and sum(piece.placement.region.size for piece in stored.pieces) * stored.dtype.itemsize
        < stored.nbytes
        for _, stored in tensors_in(tree)
    )


class RankTrees:
    """Attributes:
    files: each rank's, to name in an error.
    differing: by rank, the buffers that are not those of the first rank to have them.
    """

    def __init__(self, files: Sequence[str]) -> None:
        self.files = files
        self.differing: dict[str, dict[str, StoredTensor]] = {}

    def joined(self, trees: Mapping[int, Any], path: TreePath = ()) -> Any:
        """`trees` are by rank. What several ranks have must agree, and shards must add up."""
        (first, ours), *others = trees.items()
        if all(isinstance(tree, dict) for tree in trees.values()):
            keys = dict.fromkeys(key for tree in trees.values() for key in tree)
            return {key: self.joined(_under(trees, key), (*path, key)) for key in keys}
        for rank, theirs in others:
            if not _is_alike(ours, theirs):
                raise self._disagreement(first, rank, path)
        if isinstance(ours, StoredTensor):
            return self._tensor(trees, path)
        if any(tensors_in(ours)):
            return type(ours)(
                self.joined({rank: tree[at] for rank, tree in trees.items()}, (*path, at))
                for at in range(len(ours))
            )
        return ours

    def rest(self) -> dict[str, Any]:
        """What `joined` had no place for."""
        if names := dict.fromkeys(name for each in self.differing.values() for name in each):
            report(
                f"the ranks differ in {list_some(names, 3)}; the first rank's have those names, and"
                " the others' are kept under 'rank_N' with the role 'other'"
            )
        return dict(self.differing)

    def _tensor(self, held: Mapping[int, StoredTensor], path: TreePath) -> StoredTensor:
        (first, ours), *others = held.items()
        if ours.parts and not others:
            return ours
        pieces: dict[Region, FilePiece] = {}
        for rank, theirs in held.items():
            if theirs.parts:
                cause = "several ranks have it, and it is a tensor subclass, which cannot be joined"
                raise Error(Code.UNSUPPORTED_SOURCE, cause, tensor=dotted(path))
            for piece in theirs.pieces:
                kept = pieces.setdefault(piece.placement.region, piece)
                if kept is piece or _is_replica(kept, piece, ours.dtype.itemsize):
                    continue
                is_buffer = (
                    dotted(path[-1:]) not in _COUNTERS
                    and role_by_looks(dotted(path), ours) == "buffer"
                )
                if not is_buffer or is_cut(theirs):
                    raise self._disagreement(kept.rank, rank, path)
                self.differing.setdefault(f"rank_{rank}", {})[dotted(path)] = theirs
        with blame(tensor=dotted(path), file=os.path.dirname(self.files[first])):
            try:
                check_cover(ours.shape, [(each.rank, region) for region, each in pieces.items()])
            except Error as error:
                cause = f"the shards of {len(held)} ranks do not add up, so a file is missing"
                raise malformed(f"{cause} or from another save: {error.cause}") from None
        return replace(ours, pieces=tuple(pieces.values()))

    def _disagreement(self, first: int, second: int, path: TreePath) -> Error:
        cause = f"ranks {first} and {second} should have the same {dotted(path)!r}, and differ"
        return mixed(cause, file=self.files[second])


def differences(first: Any, second: Any, path: TreePath = ()) -> Iterator[TreePath]:
    """Where two ranks' trees of whole tensors are not the same."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in filter(second.__contains__, first):
            yield from differences(first[key], second[key], (*path, key))
    elif not _is_alike(first, second):
        yield path
    elif isinstance(first, StoredTensor):
        pairs = zip(first.pieces, second.pieces, strict=False)
        if not all(_is_replica(*pair, first.dtype.itemsize) for pair in pairs):
            yield path
    elif any(tensors_in(first)):
        for at, child in children(first):
            yield from differences(child, second[at], (*path, at))


def _under(trees: Mapping[int, Any], key: Any) -> dict[int, Any]:
    return {rank: tree[key] for rank, tree in trees.items() if key in tree}


def _is_alike(ours: Any, theirs: Any) -> bool:
    """Equal, but for the elements of tensors."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, StoredTensor):
        return (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if any(tensors_in(ours)) or any(tensors_in(theirs)):
        return len(ours) == len(theirs)
    return same(ours, theirs)


def _is_replica(ours: FilePiece, theirs: FilePiece, itemsize: int) -> bool:
    """By the CRCs of their storages where those agree, and otherwise by their bytes."""
    first, second = ours.extent, theirs.extent
    if first is None or second is None:  # It has no elements.
        return first is second
    (region, at, strides), there = ours.placement, theirs.placement
    if (strides, ours.signs) != (there.strides, theirs.signs):
        return False
    is_placed_alike = (at - first.start, first.size) == (there.offset - second.start, second.size)
    if is_placed_alike and first.crc is not None and first.crc == second.crc:
        return True
    extents = zip(region.shape, strides, strict=True)
    span = sum((extent - 1) * stride for extent, stride in extents) + itemsize
    return not region.size or same_bytes((ours.path, at), (theirs.path, there.offset), span)
