"""Save a training checkpoint from any sharding, load it into any other, and lose no bit.

The names listed here are the public API. Modules that start with an underscore are not.
"""

from anyshard._documents.catalog import (
    Explicit,
    Optimizer,
    ParameterGroup,
    TensorInfo,
    gradient_name,
    slot_name,
)
from anyshard._documents.conventions import Accumulation, Quantized
from anyshard._documents.keys import new_save_id
from anyshard._engine.arrays import cut, load_arrays
from anyshard._engine.audit import validate, verify
from anyshard._engine.background import AsyncSaver, PendingSave
from anyshard._engine.checkpoint import Checkpoint, open  # noqa: A004
from anyshard._engine.cleanup import gc
from anyshard._engine.commit import commit
from anyshard._engine.compare import Difference
from anyshard._engine.gradients import squared_norm
from anyshard._engine.in_memory import ReshardPlan
from anyshard._engine.manager import Manager
from anyshard._engine.matching import LoadReport
from anyshard._engine.materialize import materialize
from anyshard._engine.part_writer import Receipt
from anyshard._engine.reshard import reshard
from anyshard._engine.save import save, save_part
from anyshard._engine.shards import FlatShard, Shard
from anyshard._errors import Error
from anyshard._formats.operations import diff, export, import_checkpoint, zarr_view
from anyshard._layout.buffer import FlatBuffer
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.region import Region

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
    "Layout",
    "LoadReport",
    "Manager",
    "Mesh",
    "Optimizer",
    "ParameterGroup",
    "PendingSave",
    "Quantized",
    "Receipt",
    "Region",
    "ReshardPlan",
    "Shard",
    "TensorInfo",
    "commit",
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
    "reshard",
    "save",
    "save_part",
    "slot_name",
    "squared_norm",
    "validate",
    "verify",
    "zarr_view",
]
