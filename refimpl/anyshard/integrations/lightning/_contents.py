"""What Lightning pickles, as values. No class comes back from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from anyshard._documents.tags import CLASS_KEY, TreePath
from anyshard._documents.values import encode
from anyshard._errors import Code, Error, blame, list_some
from anyshard._job.saved_trees import stored_in
from anyshard._state.trees import code_name, fields_of, is_stateful
from anyshard.torch._live.values import to_value
from anyshard.torch._trees import without_classes

VERSION = "pytorch-lightning_version"  # Only a Trainer's checkpoint has it.
WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"
HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_CONTAINER_TYPES = ("hparams_type", "datamodule_hparams_type")


def storable(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A resume needs no hyperparameter, so any is taken. All else must be able to come back."""
    made = dict(checkpoint)
    for key, item in checkpoint.items():
        if key in HYPERPARAMETERS and isinstance(item, Mapping):
            made[key] = {name: _hyperparameter(each) for name, each in item.items()}
        elif key in _CONTAINER_TYPES:
            made[key] = code_name(item) or item
        elif places := classless_in(key, item):
            cause = "only a pickle could restore its class; keep a dict or a number there"
            raise Error(Code.INVALID_ARGUMENT, cause, tensor=list_some(places, 3))
    return made


def classless_in(name: str, item: Any) -> list[str]:
    """The places in it that a load with no template gives as dicts."""
    found: list[TreePath] = []
    with blame(tensor=name):
        without_classes(_as_value(item), (name,), found)
    return [".".join(map(str, path)) for path in found]


def _as_value(item: Any) -> Any:
    return to_value(item, keep=lambda path, tensor: "elsewhere")


def _hyperparameter(item: Any) -> Any:
    """Of an object such as a backbone or a tokenizer, only the name of its class is kept."""
    kind = {CLASS_KEY: f"{type(item).__module__}.{type(item).__qualname__}"}
    if isinstance(item, Mapping):
        entries = {key: _hyperparameter(each) for key, each in item.items()}
        return entries if isinstance(item, dict) else kind | {"entries": entries}
    if isinstance(item, Sequence) and not isinstance(item, str | bytes | bytearray):
        members = list(map(_hyperparameter, item))
        return tuple(members) if isinstance(item, tuple) else members
    if is_stateful(item):
        return kind
    try:
        encode(value := _as_value(item))
    except Error:
        return kind
    return kind if fields_of(item) and any(stored_in(value)) else item
