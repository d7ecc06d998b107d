"""Save a training checkpoint from any sharding, load it into any other, and lose no bit.

The names listed here are the public API. Modules that start with an underscore are not.
"""

# ruff: noqa: F403, F405

import typing as _typing

if _typing.TYPE_CHECKING:
    from anyshard._api import *
else:

    def __getattr__(name: str) -> object:
        """Import the API on first use, so that a command pays only for the modules it needs."""
        if name not in __all__:
            raise AttributeError(f"module 'anyshard' has no attribute {name!r}")
        from anyshard import _api

        return globals().setdefault(name, getattr(_api, name))

    def __dir__() -> list[str]:
        return list({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "Accumulation",
    "AsyncSaver",
    "Checkpoint",
    "Difference",
    "Error",
    "Explicit",
    "FlatBuffer",
    "FlatShard",
    "Follower",
    "Layout",
    "LoadReport",
    "Manager",
    "Mesh",
    "Optimizer",
    "ParameterGroup",
    "PendingSave",
    "Publisher",
    "Quantized",
    "Receipt",
    "Region",
    "ReshardPlan",
    "Shard",
    "TensorInfo",
    "average",
    "commit",
    "copy",
    "cut",
    "diff",
    "export",
    "gc",
    "gradient_name",
    "import_checkpoint",
    "load_arrays",
    "materialize",
    "new_save_id",
    "open",
    "rebase",
    "reshard",
    "save",
    "save_part",
    "slot_name",
    "squared_norm",
    "validate",
    "verify",
    "zarr_view",
]
