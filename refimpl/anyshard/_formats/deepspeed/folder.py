"""Which files a DeepSpeed checkpoint has, and whether they belong together."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable

from anyshard._errors import Code, Error
from anyshard._formats.dcp.items import is_finished
from anyshard._formats.importing.markers import names_in, newest_step, read_marker, step_folder
from anyshard._formats.pytorch.saved import Saved, read_saved
from anyshard._sources.problems import malformed, unsupported

UNIVERSAL = "zero"  # the folder that holds one folder per parameter
UNIVERSAL_MARKER = "latest_universal"
MODEL_FILE, STAGE_3_PREFIX = "mp_rank_00_model_states.pt", "zero_pp_rank_"
STAGE_3_FILE = f"{STAGE_3_PREFIX}0_{MODEL_FILE}"

MODEL, OPTIMIZER, LAYER = "model", "optimizer", "layer"
EXPERT, EXPERT_OPTIMIZER = "expert", "experts' optimizer"

MARKERS = ("latest", UNIVERSAL_MARKER)
_NUMBER, _MP = "(?P<number>[0-9]{1,6})", "(?P<mp>[0-9]{1,6})"
_RANK = f"(?:(?:bf16_)?zero_pp_rank_{_NUMBER}_)?mp_rank_{_MP}"
_NAMES = {
    MODEL: re.compile(rf"{_RANK}_model_states\.pt"),
    OPTIMIZER: re.compile(rf"{_RANK}_optim_states\.pt"),
    LAYER: re.compile(rf"layer_{_NUMBER}(?:-model_{_MP})?-model_states\.pt"),
    EXPERT: re.compile(rf"(?:layer_([0-9]+)_)?expert_{_NUMBER}_mp_rank_{_MP}_model_states\.pt"),
    EXPERT_OPTIMIZER: re.compile(rf"expp_rank_{_NUMBER}_mp_rank_{_MP}_optim_states\.pt"),
}


class StepFolder:
    """The files of one save. It notes which are read, since any other is from another save."""

    def __init__(self, path: str, names: Iterable[str]) -> None:
        self.path = path
        self._files: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
        self._unread: dict[str, str] = {}
        names = list(names)
        self.is_universal = UNIVERSAL in names and os.path.isdir(self.locate(UNIVERSAL))
        # An export has a second model file, under the name that stage 3 looks for.
        self.has_twin = self.is_universal and {MODEL_FILE, STAGE_3_FILE} <= set(names)
        for name in names:
            if name == "offloaded_tensors":
                cause = "DeepSpeed's NVMe offload is not supported"
                raise unsupported(cause, file=self.locate(name))
            if (found := _parse(name)) and not (self.has_twin and name == STAGE_3_FILE):
                self._add(name, *found)

    def locate(self, name: str) -> str:
        return os.path.join(self.path, name)

    def names(self, kind: str, mp: int) -> dict[int, str]:
        """Those of one model-parallel rank, by their other number: a rank's, or a layer's."""
        return self._files[kind, mp]

    def read_models(self, mp: int) -> list[Saved]:
        """Before stage 3 there is one."""
        if names := self.names(MODEL, mp):
            return self.read_ranks(names, max(names) + 1)
        others = [
            name
            for (kind, _), held in self._files.items()
            if kind == MODEL
            for name in held.values()
        ]
        if not others:
            raise Error(Code.MISSING_OBJECT, "it has no *_model_states.pt", file=self.path)
        name = re.sub(r"(?<=mp_rank_)[0-9]+", f"{mp:02}", others[0])
        cause = f"the file of model-parallel rank {mp} is missing"
        raise Error(Code.MISSING_RANK, cause, file=self.locate(name))

    def read_ranks(self, names: dict[int, str], world_size: int) -> list[Saved]:
        self.check_ranks(names, world_size)
        return [self.read(names[rank]) for rank in range(world_size)]

    def check_ranks(self, names: dict[int, str], world_size: int) -> None:
        top = max(names)
        if top >= world_size:
            cause = f"the checkpoint has {world_size} ranks, so this file is from another"
            raise malformed(cause, file=self.locate(names[top]))
        if len(names) < world_size:
            rank = next(rank for rank in range(world_size) if rank not in names)
            name = re.sub(r"(?<=pp_rank_)[0-9]+", str(rank), names[top])
            cause = f"the file of rank {rank}, of {world_size}, is missing"
            raise Error(Code.MISSING_RANK, cause, file=self.locate(name))

    def read(self, name: str) -> Saved:
        if not os.path.lexists(self.locate(name)):
            raise Error(Code.MISSING_RANK, "the file is missing", file=self.locate(name))
        saved = read_saved(self.locate(name))
        self._unread.pop(name, None)
        # Ranks' files look alike, but torch.save has put the name that it was given inside.
        inside, outside = _identity(f"{saved.name}.pt"), _identity(name)
        if inside and outside and inside != outside:
            raise malformed(f"it was saved as {saved.name}.pt", file=saved.path)
        return saved

    def check_all_read(self, *, with_state: bool) -> None:
        for name, kind in self._unread.items():
            if with_state or kind not in (OPTIMIZER, EXPERT_OPTIMIZER):
                cause = (
                    f"the model file leaves no place for this {kind} file; it is from another save"
                )
                raise malformed(cause, file=self.locate(name))

    def _add(self, name: str, kind: str, match: re.Match[str]) -> None:
        self._unread[name] = kind
        if kind != EXPERT:  # Those are asked for by name.
            held = self._files[kind, int(match["mp"] or 0)]
            if (other := held.setdefault(int(match["number"] or 0), name)) != name:
                cause = f"{other} is for the same rank; one is from another save"
                raise malformed(cause, file=self.locate(name))


def kind_of_file(name: str) -> str | None:
    found = _parse(name)
    return found and found[0]


def is_checkpoint(path: str) -> bool:
    if _has_rank_files(path):
        return True
    is_marked = any(os.path.isfile(os.path.join(path, name)) for name in MARKERS)
    return is_marked and not newest_step(path, is_finished)  # Scripts that use DCP keep one too.


def find_step(path: str) -> StepFolder:
    if not _has_rank_files(path):
        markers = [os.path.join(path, name) for name in MARKERS]
        if marker := next(filter(os.path.isfile, markers), None):
            path = step_folder(marker, read_marker(marker))
    return StepFolder(path, names_in(path))


def _has_rank_files(path: str) -> bool:
    return any(map(_parse, names_in(path)))


def _parse(name: str) -> tuple[str, re.Match[str]] | None:
    matches = ((kind, pattern.fullmatch(name)) for kind, pattern in _NAMES.items())
    return next(((kind, match) for kind, match in matches if match), None)


def _identity(name: str) -> tuple[object, ...] | None:
    found = _parse(name)
    return found and (found[0], *found[1].groups())
