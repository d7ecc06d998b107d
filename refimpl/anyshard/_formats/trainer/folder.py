"""Which files a save of Trainer or Accelerate has."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from anyshard._documents import keys
from anyshard._errors import Error
from anyshard._formats.deepspeed.folder import MARKERS
from anyshard._formats.huggingface.folder import ADAPTER_CONFIG
from anyshard._formats.importing.markers import is_step_name, names_in, read_marker
from anyshard._transforms.sizes import CONFIG

STATE_FILE, ARGUMENTS_FILE = "trainer_state.json", "training_args.bin"

_NUMBER, _RANK = r"(?:_(?P<number>[0-9]{1,4}))?", r"(?:_rank(?P<rank>[0-9]{1,6}))?"
# By the key that its content gets. Of a model's files, the first that is there counts.
_PATTERNS = {
    "model": (
        rf"model{_NUMBER}\.safetensors(?:\.index\.json)?",
        rf"pytorch_model{_NUMBER}\.bin(?:\.index\.json)?",
        r"adapter_model\.safetensors",
        r"adapter_model\.bin",
    ),
    "fsdp": (rf"pytorch_model_fsdp{_NUMBER}{_RANK}\.bin", rf"pytorch_model_fsdp{_NUMBER}"),
    "optimizer": (rf"optimizer{_NUMBER}{_RANK}\.(?:pt|bin)", r"optimizer_(?P<number>[0-9]{1,4})"),
    "scheduler": (rf"scheduler{_NUMBER}\.(?:pt|bin)",),
    "scaler": (r"scaler\.pt",),
    "sampler": (rf"sampler{_NUMBER}\.bin",),
    "loader": (rf"dl_state_dict{_NUMBER}\.bin",),
    "custom": (rf"custom_checkpoint{_NUMBER}\.pkl",),
    "rng": (
        r"rng_state_(?P<rank>[0-9]{1,6})\.pth",
        r"rng_state\.pth",
        r"random_states_(?P<rank>[0-9]{1,6})\.pkl",
    ),
}
_ANY_WEIGHTS = re.compile(r"(?!.*-of-[0-9]).*\.safetensors(\.index\.json)?|adapter_model\.bin")
_USUAL_TAG = re.compile(r"global_step[0-9]+|pytorch_model(_[0-9]+)?")
# Those of XLA's FSDP and of SageMaker's model parallelism.
_OF_OTHER_ENGINES = re.compile(r"rank[0-9]+-of-[0-9]+-optimizer\.pt|optimizer\.pt_[0-9_]+")


class SavedObject(NamedTuple):
    """One object: a file or a DCP folder under the rank None, or else each rank's file."""

    kind: str
    number: int
    paths: dict[int | None, str]

    @property
    def key(self) -> str:
        """As `anyshard.integrations.accelerate` has it."""
        kind = "model" if self.kind == "fsdp" else self.kind
        return f"{kind}_{self.number}" if self.number else kind

    @property
    def path(self) -> str:
        return next(iter(self.paths.values()))


def entries_in(folder: str, kind: str) -> list[SavedObject]:
    """For each number, those of the first pattern that has any."""
    entries: dict[int, SavedObject] = {}
    names = names_in(folder)
    for pattern in _PATTERNS[kind]:
        found: defaultdict[int, dict[int | None, str]] = defaultdict(dict)
        for match in filter(None, (re.fullmatch(pattern, name) for name in names)):
            number, rank = (match.groupdict().get(group) for group in ("number", "rank"))
            paths = found[int(number or 0)]
            paths.setdefault(None if rank is None else int(rank), os.path.join(folder, match[0]))
        entries = {
            number: SavedObject(kind, number, paths) for number, paths in found.items()
        } | entries
    return [entries[number] for number in sorted(entries)]


def of_other_engines(folder: str) -> list[str]:
    return list(filter(_OF_OTHER_ENGINES.fullmatch, names_in(folder)))


def models_in(folder: str) -> dict[str, SavedObject]:
    """By key. PEFT gives a further adapter a folder, as a hook of Accelerate's may any model."""
    models = {each.key: each for kind in ("fsdp", "model") for each in entries_in(folder, kind)}
    if not models and (file := _lone_weights(folder)):
        models["model"] = SavedObject("model", 0, {None: file})
    signs = [ADAPTER_CONFIG, *[CONFIG] * (not models)]
    for name in names_in(folder):
        path = os.path.join(folder, name)
        is_model = any(os.path.isfile(os.path.join(path, sign)) for sign in signs)
        if is_model and not is_step_name(name) and (file := _lone_weights(path)):
            key = f"model_{name}" if name in (*_PATTERNS, *models) else name
            models[key] = SavedObject(key, 0, {None: file})
    return models


def _lone_weights(folder: str) -> str | None:
    names = [name for name in names_in(folder) if _ANY_WEIGHTS.fullmatch(name)]
    return os.path.join(folder, names[0]) if len(names) == 1 else None


def deepspeed_tags(folder: str) -> list[str]:
    """Trainer's is named for the step, and each of Accelerate's for a model. Any other, such as
    a Universal Checkpoint, is known by DeepSpeed's marker."""
    names = list(filter(_USUAL_TAG.fullmatch, names_in(folder)))
    for marker in MARKERS:
        if not names and os.path.isfile(path := os.path.join(folder, marker)):
            with suppress(Error):
                names = [name for name in names_in(folder) if name == read_marker(path)]
    return list(filter(os.path.isdir, (os.path.join(folder, name) for name in names)))


def has_weights(folder: str) -> bool:
    return bool(entries_in(folder, "model") or entries_in(folder, "fsdp"))


def is_finished(folder: str) -> bool:
    """Each trainer writes one of these after the models and optimizers."""
    last = (os.path.join(folder, name) for name in (STATE_FILE, "random_states_0.pkl"))
    return any(map(os.path.isfile, last)) and not os.path.exists(os.path.join(folder, keys.ROOT))
