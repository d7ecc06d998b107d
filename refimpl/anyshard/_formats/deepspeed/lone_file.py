"""A file of a DeepSpeed checkpoint that is opened by itself."""

from __future__ import annotations

import os
from contextlib import suppress

from anyshard._errors import Error
from anyshard._formats.deepspeed.folder import (
    EXPERT,
    LAYER,
    MODEL,
    MODEL_FILE,
    STAGE_3_PREFIX,
    kind_of_file,
)
from anyshard._formats.pytorch.allow_list import TensorView
from anyshard._formats.pytorch.saved import Saved, read_saved
from anyshard._sources.problems import report, unsupported

_ADVICE = "this file of a DeepSpeed checkpoint holds {}; import the folder that it is in"


def is_model_file(path: str) -> bool:
    """One whose module is a plain state dict. A script's own nesting is for the torch importer."""
    if os.path.basename(path) == MODEL_FILE:
        with suppress(Error):
            match read_saved(path).content:
                case {"module": dict(module), "buffer_names": list(), "dp_world_size": int()}:
                    return any(isinstance(held, TensorView) for held in module.values())
    return False


def refuse_a_part(saved: Saved) -> None:
    """Refuse a file that looks like a whole model, and holds only a part of one."""
    if part := _unit_in(saved) or _share_in(saved):
        raise unsupported(_ADVICE.format(part), file=saved.path)


def check_a_torch_file(saved: Saved, *, is_named: bool) -> None:
    """A layer's or an expert's file is a sound state dict. The others are read only by request."""
    if part := _unit_in(saved) or (is_named and _share_in(saved)):
        report(f"{saved.path}: {_ADVICE.format(part)}")
    else:
        refuse_a_part(saved)


def _names_of(saved: Saved) -> tuple[str, str]:
    return os.path.basename(saved.path), f"{saved.name}.pt"  # It may have been renamed.


def _unit_in(saved: Saved) -> str | None:
    kinds = (kind for kind in map(kind_of_file, _names_of(saved)) if kind in (LAYER, EXPERT))
    return next((f"only one {kind}" for kind in kinds), None)


def _share_in(saved: Saved) -> str | None:
    if any(kind_of_file(name) == MODEL and STAGE_3_PREFIX in name for name in _names_of(saved)):
        return "no weights, which ZeRO stage 3 spreads over the ranks"
    match saved.content:
        case {"module": None, "dp_world_size": _}:
            return "no weights, which a pipeline saves by layer"
        case {"module": _, "dp_world_size": _, "mp_world_size": int(size)} if size > 1:
            return f"only the share of one of {size} model-parallel ranks"
        case {"module": _, "dp_world_size": _, "num_experts": [_, *_] | int()}:
            return "the model without its experts"
        case {"module": _, "dp_world_size": _, "ds_config": {"zero_optimization": {"stage": 3}}}:
            return "no weights, which ZeRO stage 3 spreads over the ranks"
    return None
