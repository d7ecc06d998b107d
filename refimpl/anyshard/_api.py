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
from anyshard._errors import Error
from anyshard._formats.averaging import average
from anyshard._formats.opening import open  # noqa: A004
from anyshard._formats.operations import diff, export, import_checkpoint, zarr_view
from anyshard._job.background import AsyncSaver, PendingSave
from anyshard._job.publishing.follower import Follower
from anyshard._job.publishing.publisher import Publisher
from anyshard._job.steps.manager import Manager
from anyshard._layout.buffer import FlatBuffer
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.region import Region
from anyshard._read.checkpoint import Checkpoint
from anyshard._read.gradients import squared_norm
from anyshard._state.matching import LoadReport
from anyshard._state.reshard_plan import ReshardPlan
from anyshard._state.shards import FlatShard, Shard
from anyshard._state.whole_arrays import cut, load_arrays
from anyshard._tools.copying import copy
from anyshard._tools.diff import Difference
from anyshard._tools.materialize import materialize
from anyshard._tools.rebase import rebase
from anyshard._tools.reshard.operation import reshard
from anyshard._tools.verify import validate, verify
from anyshard._write.commit import commit
from anyshard._write.garbage import gc
from anyshard._write.part_writer import Receipt
from anyshard._write.save import save, save_part
