"""Flip one random bit of a 4 MB checkpoint, load it, and count what comes back.

The contenders are set up as in peers.py. Zarr's optional crc32c codec, which those do not turn on,
would catch a flipped bit too, though not a chunk that is absent or from another step.
"""

import argparse
import random
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from peers import CONTENDERS

OUTCOMES = ("right data", "an error", "wrong data, no error")


def outcome(load, state, targets):
    for array in targets.values():
        array[:] = 0
    try:
        loaded = load()
    except KeyboardInterrupt:
        raise
    except BaseException:  # DCP's own exception is no Exception.
        return "an error"
    same = all(name in loaded and loaded[name].tobytes() == state[name].tobytes() for name in state)
    return "right data" if same else "wrong data, no error"


def count_outcomes(contender, path, flips):
    state = {f"t{n}": np.random.default_rng(n).random((250, 250), np.float32) for n in range(16)}
    targets = {name: np.zeros_like(array) for name, array in state.items()}
    save, load = contender(str(path), state, targets, 1)
    save()
    if outcome(load, state, targets) != "right data":
        raise SystemExit(f"{contender.__name__} fails on an undamaged checkpoint")
    files = {file: file.read_bytes() for file in sorted(path.rglob("*")) if file.is_file()}
    chance, counts = random.Random(0), Counter()
    for file in chance.choices(list(files), list(map(len, files.values())), k=flips):
        data = bytearray(files[file])
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        file.write_bytes(data)
        counts[outcome(load, state, targets)] += 1
        file.write_bytes(files[file])
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flips", type=int, default=100)
    flips = parser.parse_args().flips
    warnings.simplefilter("ignore")
    print(f"| {flips} flipped bits | {' | '.join(OUTCOMES)} |\n|---|---|---|---|")
    for name in ("anyshard", "DCP", "safetensors", "TensorStore", "zarr-python"):
        with tempfile.TemporaryDirectory() as folder:
            counts = count_outcomes(CONTENDERS[name], Path(folder, "checkpoint"), flips)
        print(f"| {name} | {' | '.join(str(counts[each]) for each in OUTCOMES)} |", flush=True)


if __name__ == "__main__":
    main()
