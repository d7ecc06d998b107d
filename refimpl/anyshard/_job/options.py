"""The keyword arguments that every framework's functions have, and their descriptions."""

from __future__ import annotations

from typing import TypedDict

from anyshard._options import Progress
from anyshard._state.names import Rename
from anyshard._storage.locations import Location
from anyshard._transforms.parsing import TransformChoice


class ReadOptions(TypedDict, total=False):
    """How a load or a resume reads.

    strict: refuse what the state has and the checkpoint lacks, and the reverse.
    partial: allow saved tensors and members of the given entries that no rank asks for.
    rename: from a name in the job to the name in the checkpoint: a dict or a function.
    cast: convert tensors whose dtype is not the saved one.
    base: where a delta's base is, if it has moved.
    verify: False skips the CRCs of tensor data. Documents are always checked.
    threads: by default the number of cores, up to 8, and 16 for an object store.
    progress: called with the bytes done and the total, from any thread.
    format: "auto", or a format's name, also loads whatever `import_checkpoint` reads, in place.
    """

    strict: bool
    partial: bool
    rename: Rename | None
    cast: bool
    base: Location | None
    verify: bool
    threads: int | None
    progress: Progress | None
    format: str | None


class TransformOptions(TypedDict, total=False):
    """What a load takes, and a resume does not.

    transform: how the saved tensors become the job's: a preset's name, a JSON file, or steps.
    config: a config.json for the transform's sizes. By default, that of the state's model.
    """

    transform: TransformChoice | None
    config: Location | None
