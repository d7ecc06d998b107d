"""Where each public name is defined."""

# mypy: implicit-reexport
# ruff: noqa: F401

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
