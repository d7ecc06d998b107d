"""Check that the parts of a save make one whole checkpoint, and say what it holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anyshard import _limits
from anyshard._documents import keys
from anyshard._documents.catalog import Catalog, Explicit, TensorInfo
from anyshard._documents.envelope import parsing, sha256
from anyshard._documents.manifest import Declaration
from anyshard._documents.merge import merge
from anyshard._documents.part import Part
from anyshard._errors import Code, Error, Hint, blame, list_some
from anyshard._layout.coverage import check_cover
from anyshard._layout.holders import replica_count, replica_sets
from anyshard._layout.layout import Layout
from anyshard._layout.view import view_on_rank
from anyshard._read.documents import read_declaration
from anyshard._read.part_reader import PartReader
from anyshard._read.save_reader import SaveReader
from anyshard._storage.overlap import Lookup, ask_together
from anyshard._storage.store import Store
from anyshard._threads import map_threads
from anyshard._write.part_writer import Receipt


class Assembly(NamedTuple):
    catalog: Catalog
    part_digests: tuple[str, ...]
    features: frozenset[str]
    patched: frozenset[str]
    objects: frozenset[str]  # the keys of the parts, and of all that they need


def assemble(store: Store, save_id: str, receipts: Sequence[Receipt] | None) -> Assembly:
    def read(rank: int) -> tuple[Part, str]:
        key = keys.part(save_id, rank)
        data = store.read(key, _limits.DOCUMENT_BYTES)
        with parsing(store.locate(key)):
            return Part.parse(data, save_id, rank), sha256(data)

    # Receipts say which parts to expect, but it is the listing that says which there are.
    listing = Lookup(lambda: {entry.key: entry.size for entry in store.entries(save_id)})
    expected = [Lookup(read, rank) for rank in range(len(receipts or ()))]
    ask_together(store, [listing, *expected])
    sizes = listing.answer()
    ranks = sorted(rank for key in sizes if (rank := keys.rank_of_part(key)) is not None)
    if not ranks:  # COM-1
        raise Error(
            Code.MISSING_RANK,
            f"no rank has saved a part of {save_id}",
            file=store.location,
            hint=Hint.PART_IS_ABSENT,
        )

    found = [expected[rank].answer() for rank in ranks if rank < len(expected)]
    found += map_threads(read, ranks[len(found) :], store.lookups)
    parts, digests = zip(*found, strict=True)
    declarers: defaultdict[str, list[int]] = defaultdict(list)
    for part in parts:
        declarers[part.declaration].append(part.rank)
    declarations = map_threads(  # COM-13
        lambda digest: read_declaration(store, save_id, digest), list(declarers), store.lookups
    )

    with blame(file=store.locate(save_id)):
        _check_ranks(ranks, {each.catalog.world_size for each in declarations})
        if receipts is not None:
            _check_receipts(save_id, digests, receipts)
        catalog = merge(
            list(zip((d.catalog for d in declarations), declarers.values(), strict=True))
        )
        patched = _agreed_patches(declarations)
        needed = [keys.declaration(save_id, digest) for digest in declarers]
        for part in parts:
            needed += _checked_objects(store, part, sizes)
            with parsing(store.locate(keys.part(save_id, part.rank))):
                _check_part(part, catalog)
        readers = [PartReader(store, part) for part in parts]
        replica_crcs = [part.replica_crcs for part in parts]
        if any(isinstance(info.layout, Explicit) for info in catalog.tensors.values()):
            map_threads(PartReader.index, readers, store.lookups)
        for info in catalog.tensors.values():
            with blame(tensor=info.name):
                if isinstance(info.layout, Explicit):
                    _check_explicit(info, [readers[rank] for rank in info.layout.ranks])
                elif info.layout is not None and replica_count(info.layout) > 1:
                    check_replicas(info, info.layout, replica_crcs)
    if not any(part.rank_values for part in parts):
        catalog = replace(catalog, value_ranks=0)
    features = frozenset[str]().union(*(each.features for each in declarations))
    return Assembly(catalog, digests, features, patched, frozenset(needed))


def objects_of(reader: SaveReader) -> dict[str, int]:
    """The size of each object below a committed manifest. It fails if one is absent or cut."""
    store, save_id = reader.store, reader.root.save_id
    sizes = {entry.key: entry.size for entry in store.entries(save_id)}
    needed = []
    for each in map_threads(reader.part, range(reader.catalog.world_size), store.lookups):
        needed += [keys.declaration(save_id, each.part.declaration)]
        needed += _checked_objects(store, each.part, sizes)
    return {key: sizes.get(key) or store.size(key) for key in dict.fromkeys(needed)}


def _check_ranks(ranks: list[int], world_sizes: set[int]) -> None:
    if len(world_sizes) > 1:  # COM-2
        raise Error(Code.DISAGREEMENT, f"ranks disagree on the world size: {sorted(world_sizes)}")
    (world_size,) = world_sizes
    if ranks[-1] >= world_size:  # COM-2
        raise Error(Code.DISAGREEMENT, f"rank {ranks[-1]} is not below world size {world_size}")
    if missing := sorted(set(range(world_size)) - set(ranks)):  # COM-1
        raise Error(
            Code.MISSING_RANK,
            f"rank {list_some(missing)} of {world_size} did not save its part",
            hint=Hint.PART_IS_ABSENT,
        )


def _agreed_patches(declarations: Sequence[Declaration]) -> frozenset[str]:  # COM-2
    patched = frozenset[str]().union(*(each.patched for each in declarations))
    for each in declarations:
        if whole := (patched - each.patched) & each.catalog.tensors.keys():
            cause = "some ranks store it as a patch, and others whole"
            raise Error(Code.DISAGREEMENT, cause, tensor=min(whole))
    return patched


def _check_receipts(
    save_id: str, digests: Sequence[str], receipts: Sequence[Receipt]
) -> None:  # COM-5
    given = {Receipt(*receipt) for receipt in receipts}
    found = {Receipt(save_id, rank, digest) for rank, digest in enumerate(digests)}
    if given != found:
        ranks = sorted({rank for _, rank, _ in given ^ found})
        raise Error(
            Code.CONFLICT, f"the receipts do not match the stored part of rank {list_some(ranks)}"
        )


def _check_part(part: Part, catalog: Catalog) -> None:
    """Another implementation may have written it, and these two checks cost next to nothing."""
    part.check_rank_values(catalog.world_size, catalog.value_ranks)
    if strangers := set(part.pieces).difference(catalog.tensors):  # IDX-2
        cause = "it has a piece of a tensor that no rank has declared"
        raise Error(Code.INVALID_DOCUMENT, cause, tensor=min(strangers))


def _checked_objects(store: Store, part: Part, sizes: dict[str, int]) -> Iterator[str]:  # COM-6
    yield keys.part(part.save_id, part.rank)
    group = keys.rank_group(part.save_id, part.rank)
    nodes = [(array.name, array.objects) for array in part.arrays]
    nodes += [(part.index.name, (part.index.length * 8,))] if part.index else []
    for name, objects in nodes:
        wanted = {keys.array_object(group, name, n): size for n, size in enumerate(objects)}
        for key in (keys.array_metadata(group, name), *wanted):
            # A listing is no snapshot: it can show a part and miss what was written just before.
            size = sizes.get(key)
            if size is None or size != wanted.get(key, size):
                size = store.size(key)
            if size != wanted.get(key, size):
                cause = f"the file has {size:,} bytes, but {wanted[key]:,} were written"
                raise Error(Code.CORRUPT, cause, file=store.locate(key))
            yield key


def _check_explicit(info: TensorInfo, readers: list[PartReader]) -> None:  # COM-3
    regions = [(each.part.rank, piece.region) for each in readers for piece in each.pieces(info)]
    check_cover(info.shape, regions)


def check_replicas(
    info: TensorInfo, layout: Layout, by_rank: Sequence[Mapping[str, int]]
) -> None:  # COM-4
    sets = replica_sets(layout)
    crcs = np.array([by_rank[rank].get(info.name, -1) for rank in sets.ravel().tolist()])
    crcs = crcs.reshape(sets.shape)
    for row in np.flatnonzero((crcs != crcs[:, :1]).any(axis=1)):
        # In a flat buffer, replicas can be cut at different places; only like regions compare.
        first_with: dict[object, tuple[int, int]] = {}
        for rank, crc in zip(sets[row].tolist(), crcs[row].tolist(), strict=True):
            region = view_on_rank(info.shape, layout, rank).region
            other, other_crc = first_with.setdefault(region, (rank, crc))
            if crc != other_crc:
                raise Error(
                    Code.DISAGREEMENT,
                    f"it is declared as replicated, but ranks {other} and {rank} hold different"
                    " data",
                    hint=Hint.REPLICAS_DIFFER,
                )
