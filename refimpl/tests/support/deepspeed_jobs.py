"""Small training jobs in DeepSpeed itself, on the CPU, over gloo on loopback.

DeepSpeed is slow to import and changes PyTorch, so one process imports it and forks every rank.
"""

import faulthandler
import os
import pickle
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from support.foreign import as_numpy

VOCAB, WIDTH, INNER, EXPERTS, BATCH, LENGTH = 13, 12, 11, 6, 12, 4
DEADLINE = 120
GROUPS = [
    {"lr": 0.02, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1},
    {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.0},
]
_CUTS = [
    {"patterns": [r".*\.(out|down)\.weight$"], "partition_type": "row"},
    {"patterns": [r".*\.up\.weight$"], "partition_type": "column"},
    {
        "patterns": [r".*\.qkv\.weight$"],
        "partition_type": "column",
        "shape": [3, -1],
        "partition_dim": 0,
    },
]


@dataclass(frozen=True)
class Job:
    ranks: int
    stage: int
    dtype: str = "fp32"
    pp: int = 0
    tp: int = 1
    ep: int = 0
    is_fused: bool = False
    is_untidy: bool = False  # a pipeline with a frozen layer, and a module that is tied in part
    config: dict = field(default_factory=dict)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + self.out(q * k.sigmoid() + v)
        return x + self.down(self.up(x).tanh())


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(VOCAB, WIDTH) / 4)

    def forward(self, tokens):
        return functional.embedding(tokens, self.weight)


class ShiftedEmbedding(Embedding):
    """Only `weight` is tied, so each stage trains a `shift` of its own."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        if x.is_floating_point():
            return (x + self.shift) @ self.weight.T
        return super().forward(x) + self.shift


class Mixture(nn.Module):
    def __init__(self, ep):
        from deepspeed.moe.layer import MoE

        super().__init__()
        expert = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))
        self.moe = MoE(
            WIDTH, expert, EXPERTS, ep, capacity_factor=EXPERTS, min_capacity=0, use_rts=False
        )

    def forward(self, x):
        return x + self.moe(x)[0]


class Model(nn.Module):
    def __init__(self, ep):
        super().__init__()
        self.position = nn.Parameter(torch.linspace(-1, 1, LENGTH)[:, None], requires_grad=False)
        self.embed = Embedding()
        self.blocks = nn.Sequential(Block(), Mixture(ep) if ep else nn.Identity(), Block())
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, targets):
        return _loss(self.head(self.blocks(self.embed(tokens) + self.position)), targets)


def prepare():
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import deepspeed.moe.layer
    import deepspeed.runtime.zero.muon.muon_optimizer  # Each rank would spend seconds on it.

    # Without this faster all-reduce, which takes minutes to compile, DeepSpeed uses gloo's.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.set_num_threads(1)


def run(job, *, save=None, load=None):
    """Train two steps, after the `load`, and two more after the `save`. Returns the live state
    at the save or load, and at the end."""
    prepare()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (job, Path(scratch), save, load)
        torch.multiprocessing.start_processes(_rank, arguments, job.ranks, start_method="fork")
        return pickle.loads(Path(scratch, "result").read_bytes())


def join(rank, ranks, scratch):
    faulthandler.dump_traceback_later(DEADLINE, exit=True)  # A pipeline can wait for ever.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    store, timeout = dist.FileStore(str(scratch / "store"), -1), timedelta(seconds=DEADLINE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)


def _rank(rank, job, scratch, save, load):
    join(rank, job.ranks, scratch)
    engine = _engine(job, is_resumed=load is not None)
    if load:
        client_state = engine.load_checkpoint(load)[1]
    else:
        client_state = {"epoch": 7, "order": torch.arange(5)}
        _train(engine, job)
    first = _snapshot(engine, job) | {key: client_state[key] for key in ("epoch", "order")}
    first["order"] = first["order"].tolist()
    if save:
        engine.save_checkpoint(save, client_state=client_state)
    _train(engine, job)
    last = _snapshot(engine, job)
    if rank == 0:
        (scratch / "result").write_bytes(pickle.dumps((first, last)))
    dist.barrier()


def _engine(job, is_resumed):
    import deepspeed
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    if job.dtype == "fp16":  # It asks for instructions that make this fast, not for correctness.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    if job.is_fused:  # Its class alone selects the flat wrapper, and FusedAdam must be compiled.
        deepspeed.runtime.engine.FusedAdam = torch.optim.AdamW
    torch.manual_seed(is_resumed)
    if job.pp:
        head = TiedLayerSpec("embed", Embedding, forward_fn=lambda embed, x: x @ embed.weight.T)
        layers = [TiedLayerSpec("embed", Embedding), *[LayerSpec(Block)] * 3]
        layers += [LayerSpec(nn.LayerNorm, WIDTH), head]
        if job.is_untidy:
            layers[0] = layers[-1] = TiedLayerSpec("embed", ShiftedEmbedding)
            layers[2] = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        model = PipelineModule(layers, job.pp, loss_fn=_loss, partition_method="uniform")
    else:
        model = Model(job.ep)
    config = {
        "train_micro_batch_size_per_gpu": BATCH * max(job.pp, 1) * job.tp // job.ranks,
        "zero_optimization": {"stage": job.stage, "reduce_bucket_size": 10_000},
        "checkpoint": {"load_universal": is_resumed},
        "gradient_clipping": 0,
        "bf16": {"enabled": job.dtype == "bf16"},
        "fp16": {"enabled": job.dtype == "fp16", "initial_scale_power": 4 + is_resumed},
    }
    if job.tp > 1:
        cuts = {"use_default_specs": False, "layer_specs": _CUTS}
        config["tensor_parallel"] = {"autotp_size": job.tp, "partition_config": cuts}

    def optimizer(_):
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [
            settings | {"name": str(n), "params": [p for p in trained if (p.ndim == 1) == n]}
            for n, settings in enumerate(GROUPS)
        ]
        split = split_params_into_different_moe_groups_for_optimizer
        return torch.optim.AdamW(split(groups) if job.ep else groups)

    return deepspeed.initialize(
        model=model,
        model_parameters=model.parameters(),
        optimizer=optimizer,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
        config=config | job.config,
    )[0]


def _loss(logits, targets):
    return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def _train(engine, job):
    rank = engine.grid.get_data_parallel_id() if job.pp else dist.get_rank() // job.tp
    for _ in range(2):
        generator = torch.Generator().manual_seed(engine.global_steps)
        batch = torch.randint(VOCAB, (2, BATCH, LENGTH), generator=generator)
        tokens, targets = batch.split(engine.train_micro_batch_size_per_gpu(), 1)[rank]
        if job.pp:
            engine.train_batch(iter([(tokens, targets)]))
        else:
            engine.backward(engine(tokens, targets))
            engine.step()


def _snapshot(engine, job):
    """Whole tensors under anyshard's names, from live memory and not from any checkpoint code."""
    import deepspeed
    from deepspeed.utils import groups

    model, tensors = engine.module, {}
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=job.stage == 3):
        weights = {name: each.detach().clone() for name, each in model.state_dict().items()}
    states = _local_states(engine, job)
    for name, held in model.state_dict(keep_vars=True).items():
        start, mark, rest = name.partition("deepspeed_experts.")
        own = {"": weights[name]} | (states.get(held, {}) if name != "head.weight" else {})
        if mark:
            first = groups._get_expert_parallel_rank(f"ep_size_{job.ep}") * EXPERTS // job.ep
            name = f"{start}{mark}{first + int(rest[0])}{rest[1:]}"
        for slot, tensor in own.items():
            whole = _joined(name, tensor) if job.tp > 1 else tensor
            tensors[f"optimizer/{name}/{slot}" if slot else name] = as_numpy(whole)
    inner, by_rank = engine.basic_optimizer, _gathered(tensors)
    last_stage = {f"stage1/{name}": each for name, each in by_rank[-1].items() if ".shift" in name}
    return {
        "tensors": {name: each for own in by_rank[::-1] for name, each in own.items()} | last_stage,
        "steps": {int(state["step"]) for state in inner.state.values() if state},
        "groups": [{key: group[key] for key in GROUPS[0]} for group in inner.param_groups],
        "global_steps": engine.global_steps,
        "scheduler": engine.lr_scheduler.last_epoch,
        "scale": getattr(engine.optimizer, "cur_scale", None) if job.dtype == "fp16" else None,
    }


def _local_states(engine, job):
    wrapper, inner = engine.optimizer, engine.basic_optimizer
    trained = [each for each in engine.module.parameters() if each.requires_grad]

    def slots(master):
        moments = {slot: inner.state[master][slot] for slot in ("exp_avg", "exp_avg_sq")}
        return moments | ({} if wrapper is inner else {"fp32_master": master.detach()})

    if wrapper is inner:
        return {each: slots(each) for each in trained}
    if hasattr(wrapper, "fp32_groups"):
        pairs = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
        return {low: slots(high) for pair in pairs for low, high in zip(*pair, strict=True)}
    states = {}
    if job.stage == 3:  # A rank has an equal share of each parameter, end to end.
        flats = wrapper.fp32_partitioned_groups_flat
        for members, master in zip(wrapper.fp16_groups, flats, strict=True):
            for slot, flat in slots(master).items():
                rows = torch.stack(_gathered(flat, wrapper.dp_process_group))
                shares = rows.split([each.partition_numel() for each in members], 1)
                for each, share in zip(members, shares, strict=True):
                    whole = share.flatten()[: each.ds_numel].view(each.ds_shape)
                    states.setdefault(each, {})[slot] = whole
        return states
    names = ("bit16_groups", "bf16_groups", "fp16_groups")
    members = next(getattr(wrapper, name) for name in names if hasattr(wrapper, name))
    for number, group in enumerate(inner.param_groups):  # A parameter is a view of a flat buffer.
        for slot, flat in slots(group["params"][0]).items():
            if not job.is_fused:
                flat = torch.cat(_gathered(flat, wrapper.real_dp_process_group[number]))
            for each in members[number]:
                own = flat[each.storage_offset() :][: each.numel()]
                states.setdefault(each, {})[slot] = own.view(each.shape)
    return states


def _joined(name, shard):
    from deepspeed.utils import groups

    shards = _gathered(shard, groups.get_tensor_model_parallel_group())
    if name.endswith("qkv.weight"):
        return torch.cat([each.unflatten(0, (3, -1)) for each in shards], 1).flatten(0, 1)
    if name.endswith(("out.weight", "down.weight")):
        return torch.cat(shards, 1)
    return torch.cat(shards) if ".up." in name else shard


def _gathered(own, group=None):
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own.clone() if torch.is_tensor(own) else own, group)
    return everyone
