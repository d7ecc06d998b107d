"""Cut the ranks' flat partitions back into one tensor per parameter and slot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anyshard._documents.catalog import DEFAULT_OPTIMIZER
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import Code, Error, blame
from anyshard._formats.deepspeed.folder import StepFolder
from anyshard._formats.deepspeed.model import Model, check_same_save, flat_share, master_fits_weight
from anyshard._formats.deepspeed.partitions import Partitions, read_partitions
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import Inventory, as_values
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.pytorch.inert import get
from anyshard._formats.pytorch.saved import Saved
from anyshard._layout.buffer import FlatBuffer
from anyshard._layout.integers import Shape, ceil_div, round_up
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.region import Region, subrange, whole
from anyshard._sources.problems import as_source, malformed, unsupported

_ALIGNMENTS = (1, 8, 4)  # none, or `parameter_alignment`: 16 bytes of the training dtype
_PER_RANK = 2  # Every partition starts on a 4-byte boundary.
_MOST_SAMPLES = 16


class _Fragment(NamedTuple):
    rank: int
    start: int  # in the rank's partition
    region: Region


Fragments = dict[str, list[_Fragment]]


def add_optimizer(inventory: Inventory, folder: StepFolder, model: Model) -> Partitions:
    """Returns the first rank's partitions."""
    ranks = _read_ranks(folder, model)
    first = ranks[0]
    everything: Fragments = {}
    for number, shapes in enumerate(model.flat_buffers):
        cut = _stage_3 if first.is_stage_3 else _stage_1_or_2
        fragments, layouts = cut(ranks, number, shapes)
        everything |= fragments
        for name, shape in shapes.items():
            for slot, view in first.slots[number].items():
                pieces = []
                for rank, start, region in fragments[name]:
                    saved = ranks[rank].saved
                    with blame(tensor=name, file=saved.path):
                        held = ranks[rank].slots[number][slot]
                        pieces.append(saved.flat_piece(held, start, region, rank))
                stored = StoredTensor(shape, view.dtype, tuple(pieces))
                inventory.add_slot(name, slot, stored, layouts[name])
    state = {
        name: scalars
        for shapes, scalars in zip(model.flat_buffers, first.scalars, strict=True)
        for name in shapes
        if scalars
    }
    names = [list(shapes) for shapes in model.flat_buffers]
    inventory.optimizers[DEFAULT_OPTIMIZER] = first.optimizer(names, state)
    if not first.is_stage_3:
        _check_masters(inventory, everything, [rank.saved for rank in ranks])
    return first


def _read_ranks(folder: StepFolder, model: Model) -> list[Partitions]:
    if not folder.optimizers:
        hint = "" if model.is_partitioned else "; for the weights alone, import the model file"
        raise Error(Code.MISSING_RANK, f"it has no *_optim_states.pt{hint}", file=folder.path)
    ranks = []
    for saved in folder.read_ranks(folder.optimizers, model.world_size):
        with as_source(saved.path):
            fields = get(saved.content, "optimizer_state_dict", dict)
            ranks.append(own := read_partitions(saved, fields, len(model.flat_buffers)))
            if own.world_size != model.world_size or own.is_stage_3 != model.is_partitioned:
                raise malformed(
                    f"its stage or its {own.world_size} ranks are not those of the model file,"
                    f" which has {model.world_size}; they are from different saves"
                )
            if own.slots and MASTER_SLOT not in own.slots[0]:
                raise unsupported("it has no master weights where ZeRO keeps them")
        ours, theirs = _summary(ranks[0]), _summary(own)
        check_same_save(ranks[0].saved, saved, ours, theirs)
    return ranks


def _summary(rank: Partitions) -> dict[str, object]:
    return {
        "step": [scalars.get("step") for scalars in rank.scalars],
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


def _check_masters(inventory: Inventory, fragments: Fragments, ranks: Sequence[Saved]) -> None:
    """Weights are their masters rounded, which tells a rank's file from that of another run.

    A script may change a few weights itself, so only a file that mostly differs is refused.
    """
    held: list[list[tuple[str, Region]]] = [[] for _ in ranks]
    for name, each in fragments.items():
        for rank, _, region in each if name in inventory.stored else ():
            held[rank].append((name, region))
    for saved, own in zip(ranks, held, strict=True):
        samples = own[:: len(own) // _MOST_SAMPLES + 1]
        if 2 * sum(master_fits_weight(inventory, *sample) for sample in samples) < len(samples):
            cause = "its master weights are not the model file's; they are from different saves"
            raise malformed(cause, file=saved.path)
