"""The names under which a framework's state is written in the format's values and attributes.

What values have no form for, such as a set or a tensor, becomes a map of its kind and its content.
The names say "torch" because checkpoints have them so. Any framework's adapter can use them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anyshard._documents.catalog import Catalog, Optimizer

TAG = "anyshard.torch"

# Kinds that only a framework can restore. A stored tensor's content is its name in the checkpoint,
# or in an optimizer's state its slot.
TENSOR, STORED_TENSOR, DTYPE, DEVICE = "tensor", "stored tensor", "dtype", "device"
LAZY = "lazy"  # a parameter that has no shape yet

# Kinds that take their class from the job. A saved class name is only compared, never looked up.
ENUM, OBJECT, STATEFUL, CODE, PARTIAL = "enum", "object", "stateful", "code", "partial"
PATH, BYTES_IO = "path", "BytesIO"
PAIRS = "pairs"  # a dict whose keys are enums or paths

MODEL = "model"  # The one key of a state that does not prefix the names below it.
OPTIMIZER_KEYS = frozenset(["opt_state", "optimizer", "optimizer_state"])  # those of a pytree
MASTER_SLOT = "fp32_master"
EXTRA_STATE = "_extra_state"  # ends the name of what a module or an optimizer keeps besides
METRIC = f"{TAG}.metric"  # the value by which a manager ranks its steps
CLASS_KEY = "__class__"  # in the dict that an import makes of a pickled object
HUGGINGFACE_FILES = "huggingface_files"  # the value that keeps a model's config, by file name
HUGGINGFACE_NOTES = "notes"  # in that value: what else an export needs
RECORDED = "save"  # as the "origin" in those notes: a save has taken it all from a live model
FOLDER = "folder"  # likewise: it came with the tensors, from a folder

# Attributes of a tensor.
KEY_ATTRIBUTE = f"{TAG}.key"  # the key of the state that it came from
PER_RANK_ATTRIBUTE = f"{TAG}.per_rank"  # on a buffer: each rank's is among its values
ROUTE = f"{TAG}.route"  # the containers that it was taken out of: see `routes`
MEMBERS = f"{TAG}.members"  # on a container's first: the routes of the values in it, by name
ROOT = f"{TAG}.root"  # on an imported model's: the keys that its name has lost
PART = f"{TAG}.part"  # the end of its name, if it is only a part of the job's tensor
FORM = f"{TAG}.form"  # its strides, device and sharding, where a load could not guess them
DEALT = "anyshard.dealt"  # (rank, ranks): where a job that deals tensors out in turn expects it
UNSAVED = f"{TAG}.unsaved"  # on a model's first: a few elements of each non-persistent buffer
LEAF = "anyshard.jax.leaf"  # where in a pytree it lay: see `orbax/leaf_notes`
OTHER_LEAVES = "anyshard.jax.other_leaves"  # on a few of a pytree's: where all but its tensors lay
KEY_IMPLEMENTATION = "anyshard.jax.key"  # on the data of typed PRNG keys: their implementation

# Attributes of an optimizer.
FROM_TORCH = TAG  # absent if it was imported
ORIGIN = f"{TAG}.origin"  # if it was: where its state dict lay, and how that named parameters
CONVERTED = f"{TAG}.converted"  # its `state_dict` does not give its state as it keeps it
STEP_DTYPE = f"{TAG}.step_dtype"  # present if step counts were tensors
SETTING_DTYPE = f"{TAG}.dtype."  # and the name of a hyperparameter that was a tensor
OTHER_STATE = f"{TAG}.state"  # entries of `state` that belong to no parameter

TreePath = tuple[Any, ...]  # the keys and indexes that lead to something in a tree


def tagged(kind: str, content: Any) -> dict[str, Any]:
    return {TAG: kind, "value": content}


def tag_of(value: Any) -> tuple[Any, Any] | None:
    """Its kind and its content, if it is tagged."""
    return (value[TAG], value.get("value")) if isinstance(value, dict) and TAG in value else None


def without_hints(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Less those that only help a load to put things back. They are no part of the content."""
    hints = [ROUTE, MEMBERS, ROOT, FORM, DEALT, UNSAVED, ORIGIN]
    hints += [LEAF, OTHER_LEAVES, KEY_IMPLEMENTATION]
    hints += [STEP_DTYPE] * (ORIGIN in attributes)
    kept = (key for key in attributes if key not in hints and not key.startswith(SETTING_DTYPE))
    return {key: attributes[key] for key in kept}


def without_notes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Less what a save or an import has only noted: a pytree's form, or for Hugging Face."""
    kept = {name: value for name, value in values.items() if name != OTHER_LEAVES}
    if isinstance(files := kept.get(HUGGINGFACE_FILES), dict) and HUGGINGFACE_NOTES in files:
        kept[HUGGINGFACE_FILES] = files = dict(files)
        notes = files.pop(HUGGINGFACE_NOTES)
        if isinstance(notes, dict) and notes.get("origin") != FOLDER:
            del kept[HUGGINGFACE_FILES]
    return kept


def origin_of(optimizer: Optimizer) -> Mapping[str, Any]:
    origin = optimizer.attributes.get(ORIGIN)
    return origin if isinstance(origin, dict) else {}


def model_extra_state(catalog: Catalog) -> list[str]:
    """The values that came from the model's `get_extra_state`, and from no other entry's."""
    names = [name for name in catalog.values if name.rpartition(".")[2] == EXTRA_STATE]
    keys = {str(i.attributes.get(KEY_ATTRIBUTE)) for i in catalog.tensors.values() if names}
    others = tuple(f"{key}." for key in {*keys, *catalog.optimizers} - {MODEL})
    return [name for name in names if not name.startswith(others)]
