"""Import and export ruda and boostr checkpoints of GPT-2 small with Adam's moments.

Neither framework is run. The peer in each row does the least that a script would: it loads and
stores each rank's files whole with the format's library, with no checksum, check or resharding.
"""

import shutil
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import msgpack
import numpy as np
from harness import argument_parser, describe_run, gpt2_shapes, interleaved, seconds
from safetensors.numpy import load_file, save_file

import anyshard


def save_source(path, world_size, layers):
    random, rows = np.random.default_rng(0), anyshard.Mesh(dp=world_size).split("dp")
    shapes = {
        name: shape
        for name, shape in gpt2_shapes().items()
        if not name.startswith("h.") or int(name.split(".")[1]) < layers
    }
    state = {}
    for name, shape in shapes.items():
        state[name] = random.random(shape, np.float32)
        for slot in ("exp_avg", "exp_avg_sq"):
            array = random.random(shape, np.float32)
            state[anyshard.slot_name(name, slot)] = anyshard.Shard(array, parameter=name, slot=slot)
    adam = anyshard.Optimizer("Adam", state={name: {"step": 7} for name in shapes})
    anyshard.save(path, state, optimizers=adam)
    anyshard.reshard(path, path, layout={"*": rows}, overwrite=True)


def copy_with_library(source, destination):
    destination.mkdir()
    for number, file in enumerate(sorted(source.glob("*/*"))):
        if file.suffix == ".mpk":
            tree = msgpack.unpackb(file.read_bytes())
            (destination / str(number)).write_bytes(msgpack.packb(tree))
        elif file.suffix == ".safetensors":
            save_file(load_file(file), destination / str(number))


def measure(root, form, arguments):
    """Seconds, and the peak of Python's and NumPy's allocations, by operation."""
    source, foreign, out = root / "source", root / form, root / "out"
    threads = {"threads": arguments.threads}
    anyshard.export(source, foreign, to=form, **threads)
    operations = {
        "import": lambda: anyshard.import_checkpoint(foreign, out, **threads),
        "export": lambda: anyshard.export(source, out, to=form, **threads),
        "library, load and store": lambda: copy_with_library(foreign, out),
    }

    def timed(operation):
        taken = seconds(operation)
        shutil.rmtree(out)
        return {"seconds": taken}

    times = interleaved(arguments.rounds, {k: lambda v=v: timed(v) for k, v in operations.items()})
    for name, operation in operations.items():
        tracemalloc.start()
        operation()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        if name in ("import", "export") and anyshard.diff(source, out, tensors_only=True):
            raise SystemExit(f"{form}: the {name} differs from its source")
        shutil.rmtree(out)
        print(f"| {form} | {name} | {times[name]['seconds']:.2f} | {peak / 2**20:.0f} |")
    shutil.rmtree(foreign)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--world-size", type=int, default=4)
    parser.add_argument("--layers", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "boostr has no place")
        root = Path(folder)
        save_source(root / "source", arguments.world_size, arguments.layers)
        total = sum(info.nbytes for info in anyshard.open(root / "source").tensors.values())
        print(f"{total / 1e9:.2f} GB on {arguments.world_size} ranks; {describe_run(arguments)}\n")
        print("| Format | Operation | Seconds | Peak MiB |\n|---|---|---:|---:|")
        for form in ("ruda", "boostr"):
            measure(root, form, arguments)


if __name__ == "__main__":
    main()
