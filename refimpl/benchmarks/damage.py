"""Flip one random bit of a 4 MB checkpoint, load it, and count what comes back.

The contenders are set up as in peers/. Zarr's optional crc32c codec, which those do not turn on,
would catch a flipped bit too, though not a chunk that is absent or from another step.
"""

import argparse
import random
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from peers import contender_named

OUTCOMES = ("right data", "an error", "wrong data, no error")


def outcome(contender):
    state, loaded = contender.state, contender.targets
    for array in loaded.values():
        array[:] = 0
    try:
        contender.load_into(loaded, contender.ways[0])
    except KeyboardInterrupt:
        raise
    except BaseException:  # DCP's own exception is no Exception.
        return "an error"
    same = all(loaded[name].tobytes() == state[name].tobytes() for name in state)
    return "right data" if same else "wrong data, no error"


def count_outcomes(kind, path, flips):
    state = {f"t{n}": np.random.default_rng(n).random((250, 250), np.float32) for n in range(16)}
    targets = {name: np.zeros_like(array) for name, array in state.items()}
    contender = kind(str(path), state, targets, 1)
    contender.save()
    if outcome(contender) != "right data":
        raise SystemExit(f"{kind.__name__} fails on an undamaged checkpoint")
    files = {file: file.read_bytes() for file in sorted(path.rglob("*")) if file.is_file()}
    chance, counts = random.Random(0), Counter()
    for file in chance.choices(list(files), list(map(len, files.values())), k=flips):
        data = bytearray(files[file])
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        file.write_bytes(data)
        counts[outcome(contender)] += 1
        file.write_bytes(files[file])
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flips", type=int, default=100)
    flips = parser.parse_args().flips
    warnings.simplefilter("ignore")
    print(f"| {flips} flipped bits | {' | '.join(OUTCOMES)} |\n|---|---|---|---|")
    for name in ("anyshard", "tensorizer", "DCP", "safetensors", "TensorStore", "zarr-python"):
        with tempfile.TemporaryDirectory() as folder:
            counts = count_outcomes(contender_named(name), Path(folder, "checkpoint"), flips)
        print(f"| {name} | {' | '.join(str(counts[each]) for each in OUTCOMES)} |", flush=True)


if __name__ == "__main__":
    main()
