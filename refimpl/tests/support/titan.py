"""torchtitan on CPU ranks, which it does not support."""

import os
import sys
import time
from unittest.mock import MagicMock

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard


def start_torchtitan():
    """Uncompiled, and in float32. It imports two names for pipelines from a later torch."""
    from torch.distributed import pipelining

    torch.compiler.set_stance("force_eager")
    torch.Tensor.bfloat16 = lambda tensor: tensor  # Experts would round their input to that.
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(pipelining).setdefault(name, None)


def start_trainer():
    """Its Trainer also wants a GPU's statistics, and imports packages that no test uses."""
    start_torchtitan()
    os.environ["LOCAL_RANK"] = "0"
    unused = "datasets", "datasets.distributed", "renderers", "renderers.configs"
    for name in (*unused, "torch.utils.tensorboard"):
        sys.modules[name] = MagicMock(__spec__=sys.modules["os"].__spec__)
    from torchtitan.tools import utils

    device = MagicMock(**{"device_count.return_value": 1, "memory_stats.return_value": {}})
    device.get_device_name.return_value = "CPU"
    device.get_device_properties.return_value.total_memory = 2**30
    utils.device_type, utils.device_module = "cpu", device

    from torchtitan import trainer
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import FlexInnerAttention
    from torchtitan.models.common.decoder import Decoder

    Decoder._apply_fsdp = _shard
    trainer.time = MagicMock(perf_counter=time.perf_counter)  # It would sleep after each run.
    distributed.set_pg_timeouts = lambda **_: None
    FlexInnerAttention.forward = _causal_attention


def _shard(model, **_):
    """Its own calls of FSDP2 need a later torch. They too keep a stack of projections whole."""
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),), mesh_dim_names=("dp",))
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh, shard_placement_fn=lambda p: Shard(int(p.ndim == 3)))


def _causal_attention(self, q_THK, k_THK, v_THV, **_):  # noqa: N803
    """FlexAttention has no backward pass on a CPU."""
    heads = [each.transpose(-3, -2) for each in (q_THK, k_THK, v_THV)]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads, is_causal=True, enable_gqa=True).transpose(-3, -2)
