"""Time and peak memory of import and export, beside torch's dcp_to_torch_save.

Each run is a process of its own. Seconds leave out its start and its imports; the peak is that
of the whole process, plus that of any child.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile

import foreign_checkpoints as foreign
import ml_dtypes
from harness import argument_parser, check_equal, describe_run, interleaved

import anyshard

BUDGET = "256MiB"
PEER = "dcp_to_torch_save"
IMPORT = "import anyshard; anyshard.open"  # The first use imports the API.
TIMED = """
import json, re, resource, sys, time
{setup}
source, destination = sys.argv[1:]
start = time.perf_counter()
{call}
seconds = time.perf_counter() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
peak += resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
print(json.dumps(dict(seconds=seconds, peak=peak)))
"""


def python(code, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", code, *map(str, arguments)]
    folder = os.path.dirname(os.path.abspath(__file__))
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=folder).stdout


def remove(path):
    if os.path.lexists(path):
        (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)


def contender(setup, call, source, destination):
    def run():
        remove(destination)
        return json.loads(python(TIMED.format(setup=setup, call=call), source, destination))

    return run


def check_import(path, shapes, masters=False):
    checkpoint = anyshard.open(path)
    for name, shape in shapes.items():
        for slot in foreign.SLOTS:
            expected = foreign.array_of(name, slot, shape)
            wanted = {anyshard.slot_name(name, slot) if slot else name: expected}
            if masters and not slot:
                wanted[name] = expected.astype(ml_dtypes.bfloat16)
                wanted[anyshard.slot_name(name, "fp32_master")] = expected
            check_equal({key: checkpoint.read(key) for key in wanted}, wanted)


def check_export(path, to, origin):
    if to == "zarr":
        import zarr

        group, checkpoint = zarr.open_group(path, mode="r"), anyshard.open(origin)
        for name in checkpoint.tensors:
            check_equal({name: group[name][...]}, {name: checkpoint.read(name)})
    elif anyshard.diff(path, origin, tensors_only=True):
        raise SystemExit(f"the export to {to} is not what was exported")


def measure(work, models, arguments):
    """Yields (what, measures). Inputs are made and removed in turn, to keep tmpfs small."""
    shapes = foreign.shapes_of(models)
    source, result, saved = (os.path.join(work, name) for name in ("in", "out", "in.pt"))
    options = f"max_memory={BUDGET!r}, threads={arguments.threads}"

    def make(writer):
        remove(source)
        code = f"import foreign_checkpoints as f; f.{writer}({source!r}, f.shapes_of({models}))"
        python(code)

    def importing(path):
        call = f"anyshard.import_checkpoint(source, destination, {options})"
        return contender(IMPORT, call, path, result)

    def timed(contenders):
        return interleaved(arguments.rounds, contenders).items()

    make("write_dcp")
    setup = f"from torch.distributed.checkpoint.format_utils import {PEER}"
    peer = contender(setup, f"{PEER}(source, destination)", source, saved)
    yield from timed({"import DCP": importing(source), PEER: peer})
    check_import(result, shapes)
    if arguments.dcp_only:
        return
    remove(source)
    for to in ("huggingface", "dcp", "zarr"):
        call = f"anyshard.export(source, destination, to={to!r}, everything=True, {options})"
        yield from timed({f"export {to}": contender(IMPORT, call, result, source)})
        check_export(source, to, result)
    yield from timed({"import torch.save": importing(saved)})
    check_import(result, shapes)
    remove(saved)
    for label, writer in (("ZeRO-3", "write_zero3"), ("Orbax", "write_orbax")):
        make(writer)
        yield from timed({f"import {label}": importing(source)})
        check_import(result, shapes, masters=label == "ZeRO-3")


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--models", type=int, nargs="+", default=[1, 2], help="copies of GPT-2")
    parser.add_argument("--dcp-only", action="store_true")
    parser.set_defaults(rounds=3)
    arguments = parser.parse_args()
    print(f"{describe_run(arguments)}, --max-memory {BUDGET}\n")
    print("| | GB | seconds | peak MiB |\n|---|--:|--:|--:|")
    for models in arguments.models:
        size = 12 * sum(map(math.prod, foreign.shapes_of(models).values())) / 1e9
        with tempfile.TemporaryDirectory(dir=arguments.folder) as work:
            for label, each in measure(work, models, arguments):
                row = f"| {label} | {size:.2f} | {each['seconds']:.2f} | {each['peak']:.0f} |"
                print(row, flush=True)


if __name__ == "__main__":
    main()
