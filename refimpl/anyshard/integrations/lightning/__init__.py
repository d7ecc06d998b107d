"""Lightning's Trainer and Fabric, with anyshard checkpoints. See docs/integrations.md."""

from anyshard.integrations.lightning._plugin import CheckpointIO, load_from_checkpoint
from anyshard.integrations.lightning._strategies import (
    FabricModelParallelStrategy,
    ModelParallelStrategy,
)

__all__ = [
    "CheckpointIO",
    "FabricModelParallelStrategy",
    "ModelParallelStrategy",
    "load_from_checkpoint",
]
