"""Which files a DeepSpeed checkpoint has, and whether they belong together."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from anyshard._errors import Code, Error
from anyshard._formats.dcp.items import is_finished
from anyshard._formats.importing.markers import names_in, newest_step, read_marker, step_folder
from anyshard._formats.pytorch.saved import Saved, read_saved
from anyshard._sources.problems import malformed, unsupported

UNIVERSAL = "zero"  # the folder that holds one folder per parameter

_MARKERS = ("latest", "latest_universal")
_RANK_FILE = re.compile(
    r"(?:(?:bf16_)?zero_pp_rank_(?P<dp>[0-9]{1,6})_)?mp_rank_(?P<mp>[0-9]+)"
    r"_(?P<kind>model|optim)_states\.pt"
)
_REFUSED = {
    re.compile(r"(layer_[0-9]+_)?expert_[0-9]+_.*\.pt|expp_rank_.*\.pt"): "expert parallelism",
    re.compile(r"layer_[0-9]+-model.*\.pt"): "pipeline parallelism",
    re.compile(r"offloaded_tensors"): "NVMe offload",
}


@dataclass(frozen=True)
class StepFolder:
    """The names of its files by data-parallel rank. Before stage 3 there is one model file."""

    path: str
    models: dict[int, str]
    optimizers: dict[int, str]

    def read_models(self) -> list[Saved]:
        if not self.models:
            raise Error(Code.MISSING_OBJECT, "it has no *_model_states.pt", file=self.path)
        return self.read_ranks(self.models, max(self.models) + 1)

    def read_ranks(self, names: dict[int, str], world_size: int) -> list[Saved]:
        self.check_ranks(names, world_size)
        return [self.read(names[rank]) for rank in range(world_size)]

    def check_ranks(self, names: dict[int, str], world_size: int) -> None:
        top = max(names)
        if top >= world_size:
            cause = f"the checkpoint has {world_size} ranks, so this file is from another"
            raise malformed(cause, file=os.path.join(self.path, names[top]))
        if len(names) < world_size:
            rank = next(rank for rank in range(world_size) if rank not in names)
            name = re.sub(r"(?<=zero_pp_rank_)[0-9]+", str(rank), names[top])
            cause = f"the file of rank {rank}, of {world_size}, is missing"
            raise Error(Code.MISSING_RANK, cause, file=os.path.join(self.path, name))

    def read(self, name: str) -> Saved:
        saved = read_saved(os.path.join(self.path, name))
        # Ranks' files look alike, but torch.save has put the name that it was given inside.
        inside, outside = _RANK_FILE.fullmatch(f"{saved.name}.pt"), _RANK_FILE.fullmatch(name)
        if inside and outside and inside.groups() != outside.groups():
            raise malformed(f"it was saved as {saved.name}.pt", file=saved.path)
        return saved


def is_checkpoint(path: str) -> bool:
    names = names_in(path)
    if any(map(_RANK_FILE.fullmatch, names)):
        return True
    is_marked = any(os.path.isfile(os.path.join(path, name)) for name in _MARKERS)
    return is_marked and not newest_step(path, is_finished)  # Scripts that use DCP keep one too.


def find_step(path: str) -> StepFolder:
    if not any(map(_RANK_FILE.fullmatch, names_in(path))):
        markers = [os.path.join(path, name) for name in _MARKERS]
        if marker := next(filter(os.path.isfile, markers), None):
            path = step_folder(marker, read_marker(marker))
    found: dict[str, dict[int, str]] = {"model": {}, "optim": {}}
    for name in names_in(path):
        file = os.path.join(path, name)
        match = _RANK_FILE.fullmatch(name)
        feature = next((what for sign, what in _REFUSED.items() if sign.fullmatch(name)), None)
        if feature or (match and int(match["mp"])):
            cause = f"DeepSpeed's {feature or 'tensor or pipeline parallelism'} is not supported"
            raise unsupported(cause, file=file)
        if (
            match
            and (other := found[match["kind"]].setdefault(int(match["dp"] or 0), name)) != name
        ):
            raise malformed(f"{other} is for the same rank; one is from another save", file=file)
    return StepFolder(path, found["model"], found["optim"])
