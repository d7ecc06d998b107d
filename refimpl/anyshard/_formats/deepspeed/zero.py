"""Cut the ranks' flat partitions back into one tensor per parameter and slot."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, slot_name
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import Code, Error, blame, option
from anyshard._formats.deepspeed.expert_names import parse_expert, renumbered
from anyshard._formats.deepspeed.experts import holders_of
from anyshard._formats.deepspeed.folder import OPTIMIZER, StepFolder
from anyshard._formats.deepspeed.model import Model, check_same_save, flat_share
from anyshard._formats.deepspeed.partitions import Partitions, read_partitions
from anyshard._formats.deepspeed.samples import is_rounded
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import Inventory, as_values
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.pytorch.inert import expect, get, get_all, get_count
from anyshard._formats.pytorch.saved import Saved
from anyshard._layout.buffer import FlatBuffer
from anyshard._layout.integers import Shape, ceil_div, round_up
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.region import Region, subrange, whole
from anyshard._sources.problems import as_source, malformed, mixed, unsupported

_ALIGNMENTS = (1, 8, 4)  # none, or `parameter_alignment`: 16 bytes of the training dtype
_PER_RANK = 2  # Every partition starts on a 4-byte boundary.
_MOST_SAMPLES = 16


class _Fragment(NamedTuple):
    rank: int
    start: int  # in the rank's partition
    region: Region


Fragments = dict[str, list[_Fragment]]


def read_files(folder: StepFolder, model: Model) -> list[Saved]:
    if not (names := folder.names(OPTIMIZER, model.mp)):
        cause = f"it has no *_mp_rank_{model.mp:02}_optim_states.pt"
        if not model.is_partitioned:
            cause += "; for the weights alone, pass " + option("exclude", "optimizer/*")
        raise Error(Code.MISSING_RANK, cause, file=folder.path)
    return folder.read_ranks(names, model.world_size)


def sizes_by_buffer(files: Sequence[Saved]) -> list[dict[str, int]]:
    """A bf16 pipeline is partitioned even at stage 0, and then only these name the members."""
    buffers: dict[int, dict[str, int]] = {}
    for saved in files:
        with as_source(saved.path):
            fields = get(saved.content, "optimizer_state_dict", dict)
            for number, held in enumerate(get_all(fields, "param_slice_mappings", dict)):
                sizes = buffers.setdefault(number, {})
                for name in sorted(held, key=lambda name: get_count(held[name], "start")):
                    before = sizes.get(expect(name, str, "a parameter's name"), 0)
                    sizes[name] = before + get_count(held[name], "numel")
    return list(buffers.values())


def add_optimizer(inventory: Inventory, files: Sequence[Saved], model: Model) -> dict[str, Any]:
    """Returns what the wrapper keeps for itself."""
    ranks = _read_ranks(files, model)
    first, members = ranks[0], []
    for number in range(len(model.flat_buffers)):
        names: list[str] = []
        for holders, shapes in _copies_of(number, ranks, model):
            fragments, layouts = (_stage_3 if first.is_stage_3 else _stage_1_or_2)(
                holders, number, shapes
            )
            for name, shape in shapes.items():
                layout = layouts[name] if len(holders) == len(ranks) else model.flat_layout
                for slot, view in first.slots[number].items():
                    pieces = []
                    for rank, start, region in fragments[name]:
                        saved = holders[rank].saved
                        with blame(tensor=name, file=saved.path):
                            held = holders[rank].slots[number][slot]
                            pieces.append(saved.flat_piece(held, start, region, rank))
                    stored = StoredTensor(shape, view.dtype, tuple(pieces))
                    inventory.add_slot(name, slot, stored, layout)
            names += shapes
        members.append(names)
    if unplaced := sorted(model.shapes.keys() - {name for names in members for name in names}):
        raise unsupported("no rank is known to hold this expert's state", tensor=unplaced[0])
    state = {
        name: scalars
        for names, scalars in zip(members, first.scalars, strict=True)
        for name in names
        if scalars
    }
    inventory.optimizers[DEFAULT_OPTIMIZER] = first.optimizer(members, state)
    return first.values()


def check_files_match(inventory: Inventory, model: Model) -> None:
    """Weights are their masters rounded, which tells a rank's file from that of another run.

    A script may change a few weights itself, so only files that mostly differ are refused.
    """
    held: dict[tuple[str, str], list[tuple[StoredTensor, StoredTensor, Region]]] = {}
    for name in model.shapes:
        master, weight = map(inventory.stored.get, (slot_name(name, MASTER_SLOT), name))
        if master and weight and weight.pieces:
            for piece in master.pieces:
                paths = piece.path, weight.pieces[0].path
                held.setdefault(paths, []).append((master, weight, piece.placement.region))
    for (path, other), own in held.items():
        samples = own[:: len(own) // _MOST_SAMPLES + 1]
        if 2 * sum(is_rounded(*sample) for sample in samples) < len(samples):
            raise mixed(f"its master weights are not those of {os.path.basename(other)}", file=path)


def _copies_of(
    number: int, ranks: Sequence[Partitions], model: Model
) -> Iterator[tuple[Sequence[Partitions], dict[str, Shape]]]:
    """The ranks that share a flat buffer, and its members. Each set of experts has its own."""
    shapes = model.flat_buffers[number]
    ep_size = len(ranks) // ranks[0].rank_counts[number]
    experts = {name: found for name in shapes if (found := parse_expert(name))}
    if experts and model.expert_counts:
        model.ep_sizes.add(ep_size)
    if ep_size == 1:
        yield ranks, shapes
        return
    each = {layer: count // ep_size for layer, count in model.expert_counts.items()}
    for name in shapes:
        if name not in experts or experts[name].number >= each.get(experts[name].layer, 0):
            cause = f"it is not an expert that each of {ep_size} ranks has, as its group must be"
            raise unsupported(cause, tensor=name, file=ranks[0].saved.path)
    for ep_rank in range(ep_size):
        own = {
            renumbered(name, ep_rank * each[expert.layer] + expert.number): shapes[name]
            for name, expert in experts.items()
        }
        yield [ranks[rank] for rank in holders_of(model, ep_rank, ep_size)], own


def _read_ranks(files: Sequence[Saved], model: Model) -> list[Partitions]:
    ranks = []
    for saved in files:
        with as_source(saved.path):
            fields = get(saved.content, "optimizer_state_dict", dict)
            ranks.append(own := read_partitions(saved, fields, len(model.flat_buffers)))
            if own.is_stage_3 != model.is_partitioned or not all(
                count == len(files) or (model.expert_counts and count and not len(files) % count)
                for count in own.rank_counts
            ):
                raise malformed(
                    f"its stage or its {max(own.rank_counts)} ranks are not those of the model"
                    f" file, which has {model.world_size}; they are from different saves"
                )
            if own.slots and MASTER_SLOT not in own.slots[0]:
                raise unsupported("it has no master weights where ZeRO keeps them")
        ours, theirs = _summary(ranks[0]), _summary(own)
        check_same_save(ranks[0].saved, saved, ours, theirs)
    return ranks


def _summary(rank: Partitions) -> dict[str, object]:
    return {
        "step": [scalars.get("step") for scalars in rank.scalars],
        "partition_count": rank.rank_counts,
        "param_groups": as_values(rank.groups),
        "slots": [{slot: view.dtype.name for slot, view in held.items()} for held in rank.slots],
    }


def _stage_3(
    ranks: Sequence[Partitions], number: int, shapes: dict[str, Shape]
) -> tuple[Fragments, dict[str, Layout]]:
    fragments, start = {}, 0
    for name, shape in shapes.items():
        fragments[name] = [
            _Fragment(rank, start, flat_share(shape, rank, len(ranks)))
            for rank in range(len(ranks))
        ]
        start += ceil_div(math.prod(shape), len(ranks))
    for rank in ranks:
        _check_lengths(rank, number, {start})
    return fragments, dict.fromkeys(shapes, flat_layout(Mesh(dp=len(ranks))))


def _stage_1_or_2(
    ranks: Sequence[Partitions], number: int, shapes: dict[str, Shape]
) -> tuple[Fragments, dict[str, Layout]]:
    """Parameters lie in the order of `param_shapes`, and the buffer is cut into equal partitions.

    `param_slice_mappings` is not used. Under `round_robin_gradients` DeepSpeed computes it for the
    order that the parameters had before it permuted them, so it gives each another's state.
    """
    offsets, end = {}, 0
    for (name, shape), gap in zip(shapes.items(), ranks[0].gaps(number, len(shapes)), strict=True):
        offsets[name] = end
        end += math.prod(shape) + gap
    length = round_up(end, _PER_RANK * len(ranks)) // len(ranks)
    for rank, own in enumerate(ranks):
        _check_lengths(own, number, {length, min(max(end - rank * length, 0), length)})
    if not shapes:
        return {}, {}
    fragments: Fragments = {}
    for name, shape in shapes.items():
        start, stop = offsets[name], offsets[name] + math.prod(shape)
        fragments[name] = []
        for rank in range(start // length, ceil_div(stop, length)) if start < stop else ():
            low, high = max(start, rank * length), min(stop, (rank + 1) * length)
            region = subrange(whole(shape), low - start, high - start)
            fragments[name].append(_Fragment(rank, low - rank * length, region))
    align = next((each for each in _ALIGNMENTS if _is_aligned(shapes, offsets, each)), 1)
    mesh = Mesh(dp=len(ranks))
    buffer = FlatBuffer(f"group{number}", mesh, shapes, axis="dp", align=align, per_rank=_PER_RANK)
    return fragments, {name: buffer.layout(name) for name in shapes}


def _is_aligned(shapes: dict[str, Shape], offsets: dict[str, int], align: int) -> bool:
    end = 0
    for name, shape in shapes.items():
        if offsets[name] != end:
            return False
        end = round_up(end + math.prod(shape), align)
    return True


def _check_lengths(rank: Partitions, number: int, lengths: set[int]) -> None:
    for slot, view in rank.slots[number].items():
        if len(view.shape) != 1 or view.shape[0] not in lengths:
            raise malformed(
                f"{slot!r} of flat buffer {number} has shape {view.shape}, not ({max(lengths)},);"
                " the file is from another save, or the optimizer is not element-wise",
                file=rank.saved.path,
            )
