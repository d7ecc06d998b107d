"""Size and speed with each codec, on trained bfloat16 weights. It downloads them: 0.27 GB."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import argument_parser, check_equal, describe_run, interleaved, seconds
from huggingface_hub import hf_hub_download

import anyshard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def as_bits(state):
    return {name: array.view(np.uint16) for name, array in state.items()}


def one_round(path, state, targets, compression, threads):
    for target in targets.values():
        target.fill(-1)
    saving = seconds(lambda: anyshard.save(path, state, compression=compression, threads=threads))
    loading = seconds(lambda: anyshard.open(path, threads=threads).load_into(targets))
    check_equal(as_bits(targets), as_bits(state))
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    shutil.rmtree(path)
    return {"size": size, "save": saving, "load": loading}


def main():
    arguments = argument_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        anyshard.import_checkpoint(hf_hub_download(MODEL, "model.safetensors"), f"{folder}/model")
        model = anyshard.open(f"{folder}/model")
        state = {name: model.read(name) for name in model.tensors}
        targets = {name: np.empty_like(array) for name, array in state.items()}
        run = partial(one_round, Path(folder, "run"), state, targets, threads=arguments.threads)
        codecs = {codec: partial(run, codec) for codec in (None, "zstd", "blosc")}
        medians = interleaved(arguments.rounds, codecs)
    nbytes = sum(array.nbytes for array in state.values())
    print(f"{describe_run(arguments)}; {MODEL}, {nbytes / 1e6:.0f} MB")
    print(
        "| `compression` | Size / the arrays' | Save, seconds | Load, seconds |\n|---|--:|--:|--:|"
    )
    for codec, each in medians.items():
        print(
            f"| {codec} | {each['size'] / nbytes:.3f} | {each['save']:.2f} | {each['load']:.2f} |"
        )


if __name__ == "__main__":
    main()
