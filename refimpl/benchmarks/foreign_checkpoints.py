"""The conversion benchmark's inputs: GPT-2 with Adam on four ranks, in other tools' formats.

DCP is written by PyTorch itself. The ZeRO-3 and Orbax files are put together here, with torch.save
and TensorStore, in the form that DeepSpeed and Orbax write.
"""

import json
import os
import zlib

import numpy as np
from harness import gpt2_shapes

RANKS = 4
SLOTS = (None, "exp_avg", "exp_avg_sq")


def shapes_of(models):
    """`models` copies of GPT-2 side by side."""
    return {f"{n}.{name}": shape for n in range(models) for name, shape in gpt2_shapes().items()}


def array_of(name, slot, shape):
    return np.random.default_rng(zlib.crc32(f"{name}/{slot}".encode())).random(shape, np.float32)


def write_dcp(folder, shapes):
    import torch.multiprocessing

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(_dcp_rank, (folder, shapes), RANKS, start_method="fork")


def _dcp_rank(rank, folder, shapes):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    store = f"file://{folder}.rendezvous"
    torch.distributed.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (RANKS,))

    def sharded(name, slot):
        whole = torch.from_numpy(array_of(name, slot, shapes[name]))
        return distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)

    state = {
        name: {"step": torch.tensor(3.0)} | {slot: sharded(name, slot) for slot in SLOTS[1:]}
        for name in shapes
    }
    optimizer = {"state": state, "param_groups": [{"lr": 0.001, "params": list(shapes)}]}
    model = {name: sharded(name, None) for name in shapes}
    dcp.save({"model": model, "optim": optimizer}, checkpoint_id=folder)
    torch.distributed.destroy_process_group()


def write_zero3(folder, shapes):
    import torch

    def partitions(slot):
        rows = []
        for name, shape in shapes.items():
            flat = array_of(name, slot, shape).reshape(-1)
            rows.append(np.pad(flat, (0, -len(flat) % RANKS)).reshape(RANKS, -1))
        return [torch.from_numpy(np.concatenate(each)) for each in zip(*rows, strict=True)]

    os.makedirs(folder)
    masters, first, second = map(partitions, SLOTS)
    for rank in range(RANKS):
        model = {
            "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes},
            "buffer_names": [],
            "param_shapes": [{name: torch.Size(shape) for name, shape in shapes.items()}],
            "dp_world_size": RANKS,
        }
        state = {0: {"step": 3, "exp_avg": first[rank], "exp_avg_sq": second[rank]}}
        optimizer = {
            "partition_count": RANKS,
            "fp32_flat_groups": [masters[rank]],
            "optimizer_state_dict": {"state": state, "param_groups": [{"params": [0]}]},
        }
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, f"{folder}/{stem}_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, f"{folder}/bf16_{stem}_optim_states.pt")


def write_orbax(folder, shapes):
    import tensorstore

    roots = {None: ["params"], "exp_avg": ["opt_state", "mu"], "exp_avg_sq": ["opt_state", "nu"]}
    leaves, shardings = {}, {}
    for name, shape in shapes.items():
        for slot, root in roots.items():
            key = ".".join([*root, name])
            chunks = [*shape[:-1], shape[-1] // RANKS]
            metadata = {"chunks": chunks, "compressor": {"id": "zstd", "level": 1}}
            keys = {"driver": "ocdbt", "base": f"file://{folder}/", "path": f"{key}/"}
            spec = {"driver": "zarr", "kvstore": keys, "metadata": metadata}
            store = tensorstore.open(spec, create=True, shape=shape, dtype=np.float32).result()
            store[...] = array_of(name, slot, shape)
            leaves[key] = {
                "key_metadata": [{"key": part} for part in (*root, name)],
                "value_metadata": {"value_type": "jax.Array"},
            }
            sharding = {"sharding_type": "NamedSharding", "shape": [RANKS], "axis_names": ["fsdp"]}
            sharding["partition_spec"] = [None] * (len(shape) - 1) + ["fsdp"]
            shardings[key] = json.dumps(sharding)
    for file, document in (("_METADATA", {"tree_metadata": leaves}), ("_sharding", shardings)):
        with open(os.path.join(folder, file), "w") as opened:
            json.dump(document, opened)
