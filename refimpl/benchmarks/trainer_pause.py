"""How long Transformers' Trainer stands still for a checkpoint: the stock one, and anyshard's.

Each trains GPT-2 (random weights) with AdamW in one process. A pause runs from the end of a step to
`on_save`, so it includes any wait for the save before. The first is shown apart, since an async run
then allocates its buffer. Old checkpoints are removed outside the pause, and the last is checked.
"""

import shutil
import statistics
import tempfile
import time
from functools import partial

import torch
import transformers
from harness import (
    argument_parser,
    check_equal,
    describe_run,
    seconds,
    warm_free_memory,
)
from safetensors.numpy import load_file

import anyshard
from anyshard.integrations.transformers import Trainer

SLOTS = ("exp_avg", "exp_avg_sq")


class Stopwatch(transformers.TrainerCallback):
    def __init__(self):
        self.pauses = []

    def on_step_end(self, *arguments, **others):
        self.stopped = time.perf_counter()

    def on_save(self, settings, state, *arguments, **others):
        self.pauses.append(time.perf_counter() - self.stopped)
        if before := state.global_step - settings.save_steps:
            shutil.rmtree(f"{settings.output_dir}/checkpoint-{before}")


def read_stock(folder, names):
    tensors = load_file(f"{folder}/model.safetensors")
    state = torch.load(f"{folder}/optimizer.pt", mmap=True)["state"]
    slots = ((name, slot, state[n][slot]) for n, name in enumerate(names) for slot in SLOTS)
    return tensors | {anyshard.slot_name(name, slot): each.numpy() for name, slot, each in slots}


def read_ours(folder, names):
    saved = anyshard.open(folder)
    return {name: saved.read(name) for name in saved.tensors}


def check(trainer, folder, read):
    by_parameter = {each: name for name, each in trainer.model.named_parameters()}
    parameters = [each for group in trainer.optimizer.param_groups for each in group["params"]]
    expected = {by_parameter[each]: each.detach().numpy() for each in parameters}
    names = list(expected)
    for name, each in zip(names, parameters, strict=True):
        state = trainer.optimizer.state[each]
        expected |= {anyshard.slot_name(name, slot): state[slot].numpy() for slot in SLOTS}
    check_equal(read(folder, names), expected)


def run(kind, read, model, arguments):
    steps, tokens = (arguments.rounds + 1) * arguments.interval, torch.arange(16)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            save_steps=arguments.interval,
            per_device_train_batch_size=1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        data, watch = [{"input_ids": tokens, "labels": tokens}] * steps, Stopwatch()
        trainer = kind(model, settings, train_dataset=data, callbacks=[watch])
        trainer.remove_callback(transformers.PrinterCallback)
        warm_free_memory([*model.parameters()] * 6)  # Two saves.
        took = seconds(trainer.train)
        check(trainer, f"{folder}/checkpoint-{steps}", read)
    first, *later = watch.pauses
    return {"first pause": first, "later pauses": statistics.median(later), "train()": took}


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--interval", type=int, default=2, help="steps between two saves")
    parser.set_defaults(rounds=3)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    kinds = {
        "stock": (transformers.Trainer, read_stock),
        "anyshard": (Trainer, read_ours),
        "anyshard, async_save=True": (partial(Trainer, async_save=True), read_ours),
    }
    results = {name: run(*each, model, arguments) for name, each in kinds.items()}
    print(f"{describe_run(arguments)}, transformers {transformers.__version__}\n")
    print("| Trainer | " + " | ".join(stock := results["stock"]) + " |\n" + "|---" * 4 + "|")
    for name, times in results.items():
        cells = (f"{took:.2f} s ({took / stock[what]:.2f}x)" for what, took in times.items())
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
