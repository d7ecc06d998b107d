"""Import one torch.save file of DTensors or ShardedTensors per rank, as verl and others write."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from anyshard._documents.tags import HUGGINGFACE_FILES, MODEL
from anyshard._errors import Code, Error, list_some
from anyshard._formats.dcp.ownership import lay_out
from anyshard._formats.huggingface.carried import Carried
from anyshard._formats.huggingface.folder import config_values
from anyshard._formats.importing.markers import chosen_step, names_in, newest_step, read_marker
from anyshard._formats.importing.ranks import rank_label
from anyshard._formats.importing.request import Request
from anyshard._formats.megatron.keys import LATEST
from anyshard._formats.pytorch.importer import read_file
from anyshard._formats.pytorch.rank_trees import in_rank_order, join_job, read_own
from anyshard._formats.pytorch.state_dicts import read_state
from anyshard._formats.trainer.contents import Contents
from anyshard._formats.trainer.folder import entries_in
from anyshard._formats.trainer.random_states import RNG, as_rng
from anyshard._formats.trainer.training_state import as_saved, read_training_state
from anyshard._sources.problems import as_source, malformed, mixed
from anyshard._sources.source import Source

_VERL_FILE = re.compile(r"(model|optim|extra_state)_world_size_([0-9]{1,6})_rank_([0-9]{1,6})\.pt")
_VERL_STEP = re.compile(r"global_step_([0-9]+)")
_FIRST_ROLE = "actor"
_SHARDED = re.compile(rb"torch\.distributed\.[\w.]*\W{1,4}(DTensor|ShardedTensor)")
_HEAD_BYTES = 2**20  # The pickle is the first record of its zip.


def recognises(path: str) -> bool:
    if not os.path.isdir(path):
        return False
    if os.path.isfile(os.path.join(path, LATEST)):
        return newest_step(path, _is_verls) is not None
    if _is_verls(path):
        return True
    firsts = (paths[min(paths)] for paths in _by_stem(path).values())
    return any(map(_has_shards, firsts)) and not entries_in(path, "model")


def open_source(path: str, request: Request) -> Source:
    if os.path.isfile(marker := os.path.join(path, LATEST)):
        if not os.path.isdir(path := os.path.join(path, f"global_step_{read_marker(marker)}")):
            raise malformed(f"it names {os.path.basename(path)}, which is not there", file=marker)
    elif not _is_verls(path) and not _by_stem(path):
        path = chosen_step(path, _is_verls)
    with as_source(path):
        return _read_verl(path, request) if _is_verls(path) else _read_any(path)


def _roles_in(folder: str) -> dict[str, str]:
    """The folder of each model, by the model's key. The actor, or a lone one, is the model."""
    if any(map(_VERL_FILE.fullmatch, names_in(folder))):
        return {MODEL: folder}
    found = {}
    for name in names_in(folder):
        with suppress(OSError):
            path = os.path.join(folder, name)
            if not _VERL_STEP.fullmatch(name) and any(map(_VERL_FILE.fullmatch, names_in(path))):
                found[name] = path
    first = _FIRST_ROLE if _FIRST_ROLE in found else next(iter(found), None)
    return {} if first is None else {MODEL: found.pop(first)} | found


def _is_verls(folder: str) -> bool:
    roles = _roles_in(folder)
    is_step = _VERL_STEP.fullmatch(os.path.basename(os.path.abspath(folder)))
    return bool(roles) and bool(
        is_step or roles[MODEL] in (folder, os.path.join(folder, _FIRST_ROLE))
    )


def _read_verl(folder: str, request: Request) -> Source:
    contents, roles, with_state = Contents(), _roles_in(folder), not request.is_for_first_model
    kinds = ["model", *["extra_state"] * with_state]
    kinds += ["optim"] * (with_state and not request.skips_state)
    roles = roles if with_state else {MODEL: roles[MODEL]}
    own: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    trains = {}
    for key, place in roles.items():
        prefix = "" if key == MODEL else f"{key}_"
        trains[f"{prefix}optimizer"] = key
        for kind, paths in _verl_files(place, kinds).items():
            trees = [read_own(path, rank) for rank, path in enumerate(paths)]
            if kind != "extra_state":
                if any(tree is not None for tree in trees):  # A job may have no optimizer.
                    contents.join(key if kind == "model" else f"{prefix}optimizer", trees, paths)
                continue
            for rank, tree in enumerate(trees):
                with as_source(paths[rank]):
                    if not isinstance(tree, dict):
                        raise malformed("it is no dict")
                    own[rank] |= {prefix + RNG: as_rng(tree.pop(RNG), rank)} if RNG in tree else {}
            for name in [name for name, held in trees[0].items() if held is not None]:
                ours = prefix + ("scheduler" if name == "lr_scheduler" else str(name))
                contents.join(ours, [tree.get(name) for tree in trees], paths)
    if with_state and os.path.isfile(loader := os.path.join(folder, "data.pt")):
        contents.tree["loader"] = read_file(loader)
    above = os.path.abspath(roles[MODEL]).split(os.sep)[-2:]
    if step := next(filter(None, map(_VERL_STEP.fullmatch, reversed(above))), None):
        contents.tree["step"] = int(step[1])
    inventory = read_training_state(contents.whole(), dict.fromkeys(roles, as_saved), trains)
    if configs := config_values(os.path.join(roles[MODEL], "huggingface")):
        inventory.values[HUGGINGFACE_FILES] = Carried(configs[HUGGINGFACE_FILES]).value()
    values_by_rank = [own[rank] for rank in range(len(own))] if any(own.values()) else []
    return inventory.source(lay_out(inventory, contents.size), values_by_rank)


def _verl_files(folder: str, kinds: list[str]) -> dict[str, list[str]]:
    found: defaultdict[str, dict[int, str]] = defaultdict(dict)
    sizes = set()
    for match in filter(None, map(_VERL_FILE.fullmatch, names_in(folder))):
        if match[1] in kinds:
            found[match[1]][int(match[3])] = os.path.join(folder, match[0])
            sizes.add(int(match[2]))
    if len(sizes) > 1:
        raise mixed(f"its files are of jobs with {list_some(sorted(sizes))} ranks", file=folder)
    if "model" not in found:
        raise Error(Code.MISSING_OBJECT, "it has no model_world_size_*_rank_*.pt", file=folder)
    return {kind: in_rank_order(paths, min(sizes)) for kind, paths in found.items()}


def _by_stem(folder: str) -> dict[str, dict[int, str]]:
    """The files with a rank in their names, by what comes before it, and then by rank."""
    found: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for name in names_in(folder):
        if name.endswith((".pt", ".pth", ".bin", ".ckpt")) and (label := rank_label(name)):
            stem = os.path.splitext(name[: label.start(1)] + "*" + name[label.end(1) :])[0]
            stem = re.sub(r"(?i)[-_.]?rank[-_.]?\*", "", stem).strip("-_.")
            found[stem].setdefault(int(label[1]), os.path.join(folder, name))
    return found


def _has_shards(path: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):  # A look at it is no read of the save, so it goes unwatched.
            with open(path, "rb") as file:
                return bool(_SHARDED.search(file.read(_HEAD_BYTES)))
    return False


def _read_any(folder: str) -> Source:
    """The keys are the script's choice. With several files to a rank, their names are keys too."""
    if not (stems := _by_stem(folder)):
        raise malformed("it has no torch.save files with a rank in their names", file=folder)
    size = max(rank for paths in stems.values() for rank in paths) + 1
    files = {stem: in_rank_order(paths, size) for stem, paths in stems.items()}
    trees: list[Any] = [
        {stem or "state": read_own(paths[rank], rank) for stem, paths in files.items()}
        for rank in range(size)
    ]
    if len(files) == 1 and all(isinstance(each, dict) for tree in trees for each in tree.values()):
        trees = [next(iter(tree.values())) for tree in trees]
    job = join_job(trees, next(iter(files.values())))
    inventory = read_state(job.tree)
    return inventory.source(lay_out(inventory, job.size), job.values_by_rank)
