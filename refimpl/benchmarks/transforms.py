"""Loads and exports that transform a model of SmolLM2-135M's shapes, beside those that do not.

A load's time is that of the slowest of three FSDP2 ranks. Each export is a process of its own.
"""

import json
import os
import tempfile
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from convert import BUDGET, IMPORT, contender, remove
from harness import argument_parser, describe_run, interleaved
from ranks import on_ranks, say, slowest
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import anyshard
import anyshard.torch

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
LAYER = {
    "input_layernorm": (576,),
    "post_attention_layernorm": (576,),
    **{f"self_attn.{each}_proj": (576, 576) for each in "qo"},
    **{f"self_attn.{each}_proj": (192, 576) for each in "kv"},
    **{f"mlp.{each}_proj": (1536, 576) for each in ("gate", "up")},
    "mlp.down_proj": (576, 1536),
}
FUSE = {"concatenate": [f"*.{each}_proj.weight" for each in "qkv"], "to": "*.qkv_proj.weight"}
TRANSPOSE = {"permute": "*_proj.weight", "dims": [1, 0]}
# As `warm_free_memory`, at the last moment. The peak of memory then starts again.
WARM = "b'1' * {}; print(5, file=open('/proc/self/clear_refs', 'w'), flush=True)"


def write_model(folder, scale):
    """At 10x it has ten times the layers and the vocabulary, so its largest tensor grows too."""
    config = CONFIG | {"num_hidden_layers": 30 * scale, "vocab_size": 49152 * scale}
    shapes = {"embed_tokens": (config["vocab_size"], 576), "norm": (576,)}
    shapes |= {f"layers.{n}.{name}": LAYER[name] for n in range(30 * scale) for name in LAYER}
    tensors = {f"model.{n}.weight": torch.rand(s, dtype=torch.bfloat16) for n, s in shapes.items()}
    os.makedirs(folder)
    save_file(tensors, f"{folder}/model.safetensors")
    with open(f"{folder}/config.json", "w") as file:
        json.dump(config, file)


def write_inputs(work, threads):
    write_model(f"{work}/hf", 1)
    tensors = load_file(f"{work}/hf/model.safetensors")
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
        tensors[name.replace("q_proj", "qkv_proj")] = torch.cat(parts)
    os.makedirs(f"{work}/fused")
    save_file(tensors, f"{work}/fused/model.safetensors")
    anyshard.import_checkpoint(f"{work}/hf", f"{work}/native")


def sharded_model(tensors):
    model = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(leaf, nn.Parameter(tensor.clone()))
    return fully_shard(model)


class Rows(torch.Tensor):
    """A tensor of which a rank holds `rows` from `start`, by the protocol that DTensor uses."""

    def __create_chunk_list__(self):
        return [dcp.ChunkStorageMetadata(torch.Size([self.start, 0]), self.rows.shape)]

    def __get_tensor_shard__(self, index):
        return self.rows


def parts_of(name, fused):
    """This rank's share of a fused matrix, as rows of Q, K and V."""
    local, start, parts = fused.to_local(), 0, {}
    first = dist.get_rank() * len(local)
    for each in "qkv":
        shape = LAYER[f"self_attn.{each}_proj"]
        low, high = max(start, first), min(start + shape[0], first + len(local))
        if low < high:
            part = local.new_empty(()).expand(shape).as_subclass(Rows)
            part.rows, part.start = local[low - first : high - first], low - start
            parts[name.replace("qkv", each)] = part
        start += shape[0]
    return parts


def loads(work, rounds, threads):
    model = sharded_model(load_file(f"{work}/fused/model.safetensors"))
    shards = [each.detach().to_local() for each in model.parameters()]
    expected = [each.clone() for each in shards]
    anyshard.torch.save(f"{work}/own", model)

    def one_round(load):
        for shard in shards:
            shard.fill_(-1)
        took = slowest(load)
        if not all(map(torch.equal, shards, expected)):
            raise SystemExit("the model was not loaded as it was saved")
        return {"seconds": took}

    def with_dcp(folder, state):
        reader = dcp.HuggingFaceStorageReader(f"{work}/{folder}", thread_count=threads)
        dcp.load(state, storage_reader=reader)

    def fusing_with_dcp():
        """Code for this model: each rank reads its own rows of Q, K and V straight into place."""
        state = model.state_dict()
        for name in [name for name in state if "qkv_proj" in name]:
            state |= parts_of(name, state.pop(name))
        with_dcp("hf", state)

    ours = partial(anyshard.torch.load, state=model, threads=threads)
    contenders = {
        "the folder, fusing": partial(ours, f"{work}/hf", format="auto", transform=FUSE),
        "its import, fusing": partial(ours, f"{work}/native", transform=FUSE),
        "the job's own checkpoint": partial(ours, f"{work}/own"),
        "the folder, fusing, by DCP": fusing_with_dcp,
        "a folder that is already fused, by DCP": lambda: with_dcp("fused", model.state_dict()),
    }
    medians = interleaved(rounds, {name: partial(one_round, f) for name, f in contenders.items()})
    first = medians["the folder, fusing"]["seconds"]
    for name, each in medians.items():
        say(f"| {name} | {each['seconds']:.3f} | {first / each['seconds']:.2f} |")


def exports(work, scale, arguments):
    """Yields (what, plain, transformed). Each checkpoint is cut into rows over 4 ranks."""
    original, source, result = (f"{work}/{name}" for name in (f"hf-{scale}", "in", "out"))
    write_model(original, scale)
    size = os.path.getsize(f"{original}/model.safetensors")
    with open(f"{original}/config.json") as given, open(f"{work}/config.json", "w") as apart:
        json.dump(json.load(given), apart, indent=2)  # So that it is not known to fit the weights.

    def exporting(to="safetensors", **options):
        options |= {"to": to, "max_memory": BUDGET, "threads": arguments.threads}
        call = f"anyshard.export(source, destination, **{options!r})"
        return contender(f"{IMPORT}; import ml_dtypes; {WARM.format(size)}", call, source, result)

    folder = partial(exporting, "huggingface", transform="megatron-to-hf")
    for transform, others in (
        (
            "megatron-to-hf",
            {
                "the same as a folder, `config=` the original's": folder(config=original),
                "the same, `config=` a file, so transformers checks it": folder(config=apart.name),
            },
        ),
        ("torchtitan-to-hf", {}),
        (TRANSPOSE, {}),
    ):
        anyshard.import_checkpoint(original, result, transform={"inverse": transform})
        anyshard.reshard(result, source, world_size=4, layout="fsdp2")
        name = "every projection transposed" if transform is TRANSPOSE else transform
        contenders = {name: exporting(transform=transform), **others}
        medians = interleaved(arguments.rounds, {"plain": exporting(), **contenders})
        for name, run in contenders.items():
            run()
            if anyshard.diff(result, original, tensors_only=True):
                raise SystemExit(f"{name}: the export is not the model")
            yield name, medians["plain"], medians[name]
        remove(source)
        remove(result)
    remove(original)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=["load", "export"])
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    print(f"{describe_run(arguments)}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as work:
        if arguments.only != "export":
            print("\n| Into 3 ranks, from | Seconds | The first row's time over this |")
            print("|---|--:|--:|")
            on_ranks(1, arguments.threads, write_inputs, work)
            on_ranks(3, arguments.threads, loads, work, 5 * arguments.rounds)
        if arguments.only != "load":
            print("\n| Transform | Size | Plain | Transformed | Ratio | Plain, MiB | Transformed |")
            print("|---" + "|--:" * 6 + "|")
            for scale in arguments.scales:
                for name, plain, own in exports(work, scale, arguments):
                    times = f"{plain['seconds']:.2f} | {own['seconds']:.2f}"
                    ratio = f"{own['seconds'] / plain['seconds']:.2f}"
                    peaks = f"{plain['peak']:.0f} | {own['peak']:.0f}"
                    print(f"| {name} | {scale}x | {times} | {ratio} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
