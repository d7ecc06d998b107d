"""The headline ratios, in a few minutes: anyshard's time over each other's. Below 1, it is faster.

The work and the checks are those of save_load.py and resharding.py, with fewer peers and rounds.
"""

import resharding
import save_load
from harness import argument_parser, describe_run, gpt2_with_adam, print_table
from peers import BASELINE

PEERS = ("DCP", "safetensors")


def row(work, times):
    ours = times["anyshard"]
    others = map(times.get, (BASELINE, *PEERS))
    return [work, ours, *(each and f"{ours / each:.2f}x" for each in others)]


def reshards(arguments):
    state = gpt2_with_adam(arguments.scale)
    for case in resharding.TIMED[:2]:
        yield row(resharding.label(*case), resharding.time_load(case, state, arguments))
    times = resharding.time_offline(resharding.OFFLINE[0], state, arguments)
    yield row("offline reshard, against a file copy", times)


def saves_and_loads(label, workload, peers, arguments):
    times, _ = save_load.compare(workload, [BASELINE, "anyshard", *peers], arguments)
    for measure in (save_load.SAVE, save_load.IN_PLACE, save_load.FRESH):
        yield row(f"{label}: {measure}", {name: own[measure] for name, own in times.items()})


def main():
    parser = argument_parser(__doc__, scalable=True)
    parser.set_defaults(rounds=3)
    arguments = parser.parse_args()
    print(describe_run(arguments), flush=True)
    resharded = list(reshards(arguments))  # First, as its ranks are forks: no library has threads.
    whole = list(saves_and_loads("GPT-2 + Adam", "gpt2", PEERS, arguments))
    small = list(saves_and_loads("small tensors, again", "small", ["safetensors"], arguments))
    header = ["Work", "anyshard, s", *(f"Time / {name}" for name in (BASELINE, *PEERS))]
    print_table(header, [*whole, *resharded, *small])


if __name__ == "__main__":
    main()
