"""The arrays that one rank saves for a job's tensors, of whatever kind those are."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from anyshard._devices import intake, torch_intake
from anyshard._devices.device import Access
from anyshard._devices.torch_intake import PLAIN_TYPES
from anyshard._documents.packed import fp4_attributes, labelled, subclass_attributes
from anyshard._documents.tags import PART
from anyshard._dtypes import Array
from anyshard._errors import Code, Error, blame
from anyshard._job.ownership import RankShare
from anyshard._layout.view import View
from anyshard._state.whole_arrays import stream_to_host
from anyshard.torch._live import subclasses
from anyshard.torch._live.placements import Placements

_QUICK_DTYPES = (torch.float32, torch.float16)


@dataclass(slots=True)
class HeldTensor:
    shares: list[RankShare]  # several if it is placed by regions
    details: dict[str, Any]  # for its Shard
    whole: str  # the name of the job's tensor, of which it may be a part
    shard_of: RankShare | None = None  # the sharded tensor whose shard it belongs to, or may
    is_by_shard: bool = False


class Holdings:
    """Attributes:
    by_name: by the names in the checkpoint.
    """

    def __init__(self, placements: Placements) -> None:
        self.by_name: dict[str, HeldTensor] = {}
        self._placements = placements

    def add(self, name: str, tensor: Any, **details: Any) -> None:
        if type(tensor) in PLAIN_TYPES:
            self._add_part(name, "", [RankShare(tensor, tensor.shape, None)], details, {})
            return
        with blame(tensor=name):
            shares = self._placements.shares_of(tensor)
            if subclasses.is_composite(shares[0].array) and shares[0].placed is None:
                self._add_subclass(name, shares[0], details)
            else:
                self._add_part(name, "", shares, details, {})

    def add_beside(self, name: str, tensor: torch.Tensor, sharded: Any, **details: Any) -> None:
        """A plain tensor that is kept for a sharded one. It may be each shard's own."""
        self.add(name, tensor, **details)
        if self._placements.shard_name(share := self._placements.shares_of(sharded)[0]):
            self.by_name[name].shard_of = share._replace(array=None)

    def by_shard(self) -> list[str]:
        """The DTensors whose shards are stored each by itself, since no layout joins them."""
        return sorted({held.whole for held in self.by_name.values() if held.is_by_shard})

    def fingerprints(self) -> dict[str, str]:
        """Of those that are to be stored by shard if the ranks' differ."""
        doubtful = {n: h for n, h in self.by_name.items() if h.shard_of and not h.is_by_shard}
        return {name: _fingerprint(held.shares[0].array) for name, held in doubtful.items()}

    def claims(self) -> dict[str, RankShare]:
        """A shard's own name is left out, or the claims would grow with the square of the job."""
        whole = {n: held.shares[0] for n, held in self.by_name.items() if not held.is_by_shard}
        return whole | {f"{h.whole}[]": h.shard_of for h in self.by_name.values() if h.shard_of}

    def store_by_shard(self, names: list[str]) -> None:
        """For those that differ between ranks, or of which another rank's shard is a subclass."""
        for name in filter(self.by_name.__contains__, names):
            held = self.by_name.pop(name)
            whole, array = held.shard_of or held.shares[0], held.shares[0].array
            shard, share = self._placements.shard_name(whole), RankShare(array, array.shape, None)
            self._add_part(name, shard, [share], held.details, {PART: shard}, whole)

    def replace_with_copies(
        self, copy: Callable[..., list[Array]], threads: int, names: Container[str]
    ) -> dict[str, Array]:
        chosen = {name: held for name, held in self.by_name.items() if name in names}
        arrays = [(name, _as_numpy(s.array)) for name, held in chosen.items() for s in held.shares]
        copies = iter(copy(arrays, threads))
        for held in chosen.values():
            held.shares = [RankShare(next(copies), *each[1:]) for each in held.shares]
        return {name: held.shares[0].array for name, held in chosen.items()}

    def _add_subclass(self, name: str, whole: RankShare, details: dict[str, Any]) -> None:
        structure, shard, shape = subclasses.structure_of(whole.array), "", whole.shape
        inner = subclasses.tensors_in(whole.array, structure)
        shares = self._cut_as_one(whole, structure, inner)
        if len(shares) < len(inner):
            shard, shape = self._placements.shard_name(whole), whole.array.shape
            shares = {key: self._placements.share_of(each) for key, each in inner.items()}
        for component, share in shares.items():
            label = subclass_attributes(name, structure, shape, component, shard)
            self._add_part(name, label[PART], [share], details, label, whole if shard else None)

    def _cut_as_one(
        self, whole: RankShare, structure: subclasses.Structure, inner: Mapping[str, Any]
    ) -> dict[str, RankShare]:
        """The components that are shares of those that the unsharded tensor would have."""
        if whole.spread is None:
            return {key: self._placements.share_of(array) for key, array in inner.items()}
        if not self._placements.shard_name(whole):
            uncut = whole.spread._replace(steps=())
            return {key: RankShare(array, array.shape, uncut) for key, array in inner.items()}
        shares = {}
        if subclasses.is_in_blocks_everywhere(whole, structure):
            for key, array in inner.items():
                rows = len(array) * whole.shape[0] // whole.array.shape[0]
                if share := subclasses.block_share(whole, structure, key, array, rows):
                    shares[key] = share
        return shares

    def _add_part(
        self,
        whole: str,
        suffix: str,
        shares: list[RankShare],
        details: dict[str, Any],
        label: Mapping[str, Any],
        shard_of: RankShare | None = None,
    ) -> None:
        name = whole + suffix
        if name in self.by_name:
            cause = "the state has two tensors of this name"
            raise Error(Code.INVALID_ARGUMENT, cause, tensor=name)
        if subclasses.FP4 and getattr(shares[0].array, "dtype", None) is subclasses.FP4:
            placed = shares[0].placed
            label = fp4_attributes(name, (placed and placed.shape) or shares[0].shape) | dict(label)
            shares = [each._replace(array=each.array.view(torch.uint8)) for each in shares]
        if label:
            details = labelled(details, label, suffix)
        self.by_name[name] = HeldTensor(
            shares, details, whole, shard_of and shard_of._replace(array=None), bool(shard_of)
        )


def _fingerprint(array: Any) -> str:
    memory, crc = intake.readable(array), 0
    for batch in stream_to_host(memory, everything := View.whole(memory.shape), everything):
        crc = zlib.crc32(batch.view("u1").data, crc)
    return f"{memory.shape} {crc}"


def _as_numpy(tensor: Any) -> Any:
    """A view, for the tensors that a snapshot can then take by its quickest way."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    if is_plain and torch_intake.is_on_host(tensor) and tensor.dtype in _QUICK_DTYPES:
        try:
            return torch_intake.as_array(tensor, Access.READ)
        except Error:  # The snapshot then refuses it by name.
            pass
    return tensor
