"""Resume the JAX job's checkpoint under FSDP2, train on, and save: SOURCE DESTINATION LAST_STEP."""

import json
import sys

import torch
import torch.distributed as dist
from task import HIDDEN, TO_TORCH, VOCABULARY, WEIGHT_DECAY, WIDTH, batch, learning_rate
from torch import nn
from torch.distributed.fsdp import fully_shard

import anyshard.torch


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH, eps=1e-6)
        self.up, self.head = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens):
        return self.head(torch.tanh(self.up(self.norm(self.embed(tokens)))))


def main(source, destination, last_step):
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    model = fully_shard(Model(), mesh=dist.init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    anyshard.torch.load(source, state, transform=TO_TORCH)

    losses = []
    for step in range(state["step"], last_step):
        tokens, targets = (torch.from_numpy(each).chunk(size)[rank] for each in batch(step))
        optimizer.param_groups[0]["lr"] = learning_rate(step)
        (loss := nn.functional.cross_entropy(model(tokens), targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach() / size)
        losses.append(loss.item())
    anyshard.torch.save(destination, state | {"step": last_step})
    if rank == 0:
        print(json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
