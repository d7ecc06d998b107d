"""What the model files hold beside the model: the engine's counters, and the script's own state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshard._documents.values import same
from anyshard._formats.deepspeed.tensor_parallel import RECORDS
from anyshard._formats.importing.inventory import Inventory, as_values
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import Saved
from anyshard._sources.problems import as_source

WRAPPER = "zero_optimizer"  # the value with the loss scale, and what else DeepSpeed's wrapper keeps
LISTS = {"buffer_names", "param_shapes", "shared_params", "frozen_param_shapes"}
STRUCTURE = {"module", "optimizer", "frozen_param_fragments", *LISTS}


def add_values(
    inventory: Inventory,
    files: Sequence[Saved],
    wrapper: dict[str, Any],
    *,
    is_cut: bool,
    is_lone: bool,
) -> list[dict[str, Any]]:
    """Returns, by file, the values that are not the same in all. They become per-rank values."""
    used = STRUCTURE | ({RECORDS} if is_cut else set())
    used -= LISTS if is_lone else set()  # Whoever opens one file may want any of its entries.
    trees = [
        to_plain_tree({key: held for key, held in saved.content.items() if key not in used}, saved)
        for saved in files
    ]
    with as_source(files[0].path):
        own: list[dict[str, Any]] = [as_values(tree) for tree in trees] if trees[1:] else []
        shared = {
            key
            for key in trees[0]
            if all(key in tree and same(tree[key], own[0][key]) for tree in own)
        }
        inventory.add_rest({key: value for key, value in trees[0].items() if key in shared})
        wrapper = {key: value for key, value in wrapper.items() if key not in used}
        inventory.add_rest({WRAPPER: wrapper} if wrapper else {})
    own = [{str(key): tree[key] for key in tree if key not in shared} for tree in own]
    return own if any(own) else []
