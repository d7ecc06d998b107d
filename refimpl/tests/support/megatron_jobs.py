"""Megatron-Core's own model, optimizers, save and load, on CPU ranks."""

import argparse
import contextlib
import multiprocessing
import signal
import zlib
from dataclasses import dataclass

import numpy as np
import torch


class _OnCpu(torch.overrides.TorchFunctionMode):
    """Its optimizers ask for CUDA by name, and tell dtypes apart by CUDA's names for them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


@contextlib.contextmanager
def megatron_on_cpu():
    """With no compiler. Nothing that is replaced computes or names anything."""
    torch.compiler.set_stance("force_eager")
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # Without Transformer Engine, it forgets to define this.
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.Stream = lambda *_, **__: None
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    _mend_step_counts()
    multiprocessing.current_process().daemon = False  # Its save starts processes.
    with multiprocessing.get_context("fork").Manager() as queues:  # Its own would import torch.
        filesystem_async._results_queue = queues.Queue()
        yield


def _mend_step_counts():
    """Over PyTorch's AdamW, the distributed optimizer of 0.16.1 cannot load its own saves either.

    It gives all parameters one tensor with the saved count, and then looks for a count among each
    one's moments. Transformer Engine's optimizer has no such counts.
    """
    from megatron.core.optimizer import DistributedOptimizer

    put = DistributedOptimizer._set_main_param_and_optimizer_states

    def with_count(self, parameter, tensors):
        group, place = self.model_param_group_index_map[parameter]
        state = self.optimizer.state[self.optimizer.param_groups[group]["params"][place]]
        state["step"] = state["step"].clone()
        put(self, parameter, tensors | {"step": state["step"]})

    DistributedOptimizer._set_main_param_and_optimizer_states = with_count


@dataclass(frozen=True)
class Setup:
    """`form` is that of the distributed optimizer's saves, or None for no such optimizer."""

    form: str | None = None
    tp: int = 1
    pp: int = 1
    ep: int = 1
    bucket: int | None = None
    experts: int | None = None
    dtype: torch.dtype = torch.bfloat16
    lr: float = 2**-7
    has_equal_norms: bool = False


class Job:
    def __init__(self, setup):
        from megatron.core import distributed, optimizer, parallel_state, transformer
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs

        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            setup.tp, setup.pp, expert_model_parallel_size=setup.ep
        )
        precision = {"bf16": setup.dtype == torch.bfloat16, "params_dtype": setup.dtype}
        config = transformer.TransformerConfig(
            num_layers=2,
            hidden_size=20,
            ffn_hidden_size=14,
            num_attention_heads=2,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            add_qkv_bias=True,
            normalization="RMSNorm",
            num_moe_experts=setup.experts,
            tensor_model_parallel_size=setup.tp,
            pipeline_model_parallel_size=setup.pp,
            expert_model_parallel_size=setup.ep,
            pipeline_dtype=setup.dtype,
            use_cpu_initialization=True,
            **precision,
        )
        self.setup, self.backend = setup, config.attention_backend
        self.model = GPTModel(
            config,
            gpt_layer_specs.get_gpt_layer_local_spec(setup.experts, normalization="RMSNorm"),
            vocab_size=46,
            max_sequence_length=8,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            position_embedding_type="rope",
        ).to(setup.dtype)
        self._randomize()
        sharing = {"use_distributed_optimizer": setup.form is not None}
        buckets = distributed.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            bucket_size=setup.bucket,
            overlap_grad_reduce=setup.bucket is not None,
            **sharing,
        )
        settings = optimizer.OptimizerConfig(
            lr=setup.lr, min_lr=0.0, weight_decay=0.1, clip_grad=0.0, **precision, **sharing
        )
        with _OnCpu():
            wrapped = distributed.DistributedDataParallel(config, buckets, self.model)
            self.optimizer = optimizer.get_megatron_optimizer(settings, [wrapped])
        for group in self.optimizer.param_groups:  # Its scheduler would.
            group["weight_decay"] = 0.1 * group["wd_mult"]

    def _randomize(self):
        """By each shard's place, so that replicas agree."""
        for shard in self.model.sharded_state_dict().values():
            if isinstance(shard.data, torch.Tensor):
                first = shard.build()[0] if hasattr(shard, "build") else shard
                seed = zlib.crc32(f"{first.key}{first.global_offset}".encode())
                noise = torch.randn(shard.data.shape, generator=torch.Generator().manual_seed(seed))
                is_equal = self.setup.has_equal_norms and "layer_norm" in shard.key
                shard.data.data.copy_(torch.ones_like(noise) if is_equal else noise / 4)

    def train(self, steps):
        """Each gradient comes from its own weight, so a run is the same however it is laid out."""
        for step in steps:
            for parameter in self.model.parameters():
                parameter.main_grad.copy_(parameter.detach().float().square() - step / 32)
            with _OnCpu():
                assert self.optimizer.step()[0]

    def _state(self, metadata, **options):
        from megatron.core.dist_checkpointing.mapping import ShardedObject

        random = [{"torch": torch.arange(9, dtype=torch.uint8), "numpy": np.arange(3, dtype="u4")}]
        shared = ShardedObject("rng_state", random, (1,), (0,), torch.distributed.get_rank())
        state = {"model": self.model.sharded_state_dict(), "rng_state": shared}
        state["optimizer"] = self.optimizer.sharded_state_dict(state, metadata=metadata, **options)
        return state

    def save(self, folder, iteration):
        from megatron.core import dist_checkpointing

        metadata = {"distrib_optim_sharding_type": self.setup.form} if self.setup.form else {}
        args = argparse.Namespace(
            params_dtype=self.setup.dtype, attention_backend=self.backend, signal=signal.SIGTERM
        )
        folder.mkdir(parents=True, exist_ok=True)
        with _OnCpu():
            state = self._state(metadata) | {"iteration": iteration, "args": args}
        dist_checkpointing.save(state, folder, content_metadata=metadata)

    def load(self, folder, **metadata):
        """As Megatron-LM does, by the checkpoint's metadata. Returns what is left."""
        from megatron.core import dist_checkpointing

        metadata = dist_checkpointing.load_content_metadata(str(folder)) | metadata
        self.train([0])  # Over PyTorch's optimizer, it has no state to load into until then.
        with _OnCpu():
            wanted = self._state(metadata, is_loading=self.setup.form is not None)
            state = dist_checkpointing.load(wanted, str(folder))
            self.model.load_state_dict(state.pop("model"))
            self.optimizer.load_state_dict(state.pop("optimizer"))
        return state
