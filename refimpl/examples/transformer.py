"""A small transformer that is awkward to checkpoint, and the ways to spread it over ranks.

No size divides by two or three, the head is tied to the embedding, one parameter is frozen, one
never gets a gradient, and two have fewer rows than there are ranks.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, CONTEXT, HEADS, HEAD_WIDTH, FEED_FORWARD = 97, 11, 2, 13, 43
WIDTH = HEADS * HEAD_WIDTH
STYLES = ("ddp", "zero", "fsdp", "hsdp", "fsdp-tp")


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.output = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, FEED_FORWARD), nn.Linear(FEED_FORWARD, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        normed = self.attention_norm(x)
        by_head = [
            project(normed).unflatten(2, (-1, HEAD_WIDTH)).movedim(2, 1)
            for project in (self.query, self.key, self.value)
        ]
        attended = functional.scaled_dot_product_attention(*by_head, is_causal=True)
        x = x + self.dropout(self.output(attended.movedim(1, 2).flatten(2)))
        return x + self.down(functional.silu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH), requires_grad=False)
        self.never_used = nn.Parameter(torch.randn(2, 5))
        self.logit_scale = nn.Parameter(torch.full((1,), WIDTH**-0.5))
        self.register_buffer("batches_seen", torch.tensor(0))
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        """The loss of predicting each token from those before it."""
        self.batches_seen += 1
        hidden = self.blocks(self.embed(tokens[:, :-1]) + self.positions)
        logits = self.head(hidden) * self.logit_scale
        return functional.cross_entropy(logits.movedim(2, 1), tokens[:, 1:])


class Batches:
    """Arithmetic sequences. Every rank draws the whole batch, so the position is shared state."""

    SIZE = 24

    def __init__(self, share, shares):
        self.share, self.shares = share, shares
        self.generator = torch.Generator().manual_seed(1)

    def __next__(self):
        start, stride = torch.randint(VOCABULARY, (2, self.SIZE, 1), generator=self.generator)
        tokens = (start + stride % 4 * torch.arange(CONTEXT + 1)) % VOCABULARY
        return tokens.chunk(self.shares)[self.share]

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


def parallelize(model, style, device="cpu"):
    """Returns the model, this rank's share of each batch, and the number of shares."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if style in ("ddp", "zero"):
        return DistributedDataParallel(model, find_unused_parameters=True), rank, size
    if style == "fsdp":
        mesh = init_device_mesh(device, (size,), mesh_dim_names=("dp",))
    elif style == "hsdp":
        mesh = init_device_mesh(device, (2, size // 2), mesh_dim_names=("replicate", "dp"))
    else:
        whole = init_device_mesh(device, (size // 2, 2), mesh_dim_names=("dp", "tp"))
        for block in model.blocks:
            split_by_tensor(block, whole["tp"])
        mesh, rank, size = whole["dp"], rank // 2, size // 2
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh), rank, size


def split_by_tensor(block, mesh):
    plan = dict.fromkeys(("query", "key", "value"), ColwiseParallel())
    plan |= {"output": RowwiseParallel(), "down": RowwiseParallel()}
    plan["up"] = ColwiseParallel(use_local_output=False)  # Only a DTensor can be cut unevenly.
    parallelize_module(block, mesh, plan)


def make_optimizer(model, style):
    """AdamW, with weight decay on the matrices only."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "lr": 0.01, "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim == 1], "lr": 0.003, "weight_decay": 0.0},
    ]
    if style == "zero":
        return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, eps=1e-6)
    return torch.optim.AdamW(groups, eps=1e-6)
