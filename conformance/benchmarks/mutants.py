"""How many of cosmic-ray's mutants the suite's fixed cases catch, with no other test.

    python conformance/benchmarks/mutants.py [reader] [commit] [layout] [patch] [--seed N]

It prints each mutant that survives. Each is tried in a forked process and never written to disk:
cosmic-ray's own runner would start Python, and load the cases, once for every mutant.
"""

import argparse
import ast
import importlib
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
from collections import Counter
from difflib import unified_diff
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple

from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

from anyshard_conformance.cases import fixed_cases
from anyshard_conformance.runner import Runner

REPOSITORY = Path(__file__).resolve().parents[2]
SECONDS, BYTES = 30, 2**32  # for one case


class Target(NamedTuple):
    files: list[str]
    levels: list[str]
    sample: int | None
    functions: tuple[str, ...] = ()  # Only these are mutated, if any are named.
    topics: tuple[str, ...] = ("",)  # Only the cases with one of these in their names are run.


TARGETS = {
    "reader": Target(["conformance/anyshard_conformance/example/core_reader.py"], ["core"], None),
    "commit": Target(
        [
            f"refimpl/anyshard/{name}.py"
            for name in ("_write/commit", "_write/commit_checks", "_documents/merge")
        ],
        ["writer", "resharder"],
        300,
    ),
    "layout": Target(
        [f"refimpl/anyshard/_layout/{name}.py" for name in ("layout", "steps", "view", "buffer")],
        ["full", "writer", "resharder"],
        300,
    ),
    "patch": Target(
        [
            f"refimpl/anyshard/{name}.py"
            for name in (
                *("_documents/manifest", "_read/bases", "_read/save_reader", "_devices/xor"),
                *("_write/delta", "_write/commit_checks"),
            )
        ],
        ["core", "full", "writer", "resharder"],
        None,
        functions=(
            *("depth", "needs_base", "check_supplied_by", "features_for", "_version_for"),
            *("_encode_content", "_parse_patched", "_parse_base", "open_base", "chain"),
            *("has_patches", "layers", "read_layers", "_xor", "for_delta", "for_patches"),
            *("inherit_from", "_agreed_patches"),
        ),
        topics=("patch", "delta", "base"),
    ),
}


def mutants(target, seed):
    """Each as a file and its new text, in random order. A change to an annotation is none."""
    places = []
    for file in (REPOSITORY / name for name in target.files):
        lines = lines_of(file.read_text(), target.functions)
        nodes = list(ast_nodes(get_ast(file.read_text())))
        for name in sorted(plugins.operator_names()):
            if not (kind := plugins.get_operator(name)).arguments():
                starts = [at[0] for node in nodes for at in kind().mutation_positions(node)]
                places += [(file, kind, n) for n, (line, _) in enumerate(starts) if line in lines]
    random.Random(seed).shuffle(places)
    for file, kind, number in places:
        text = mutate_code(file.read_text(), kind(), number)
        if behaviour(text) not in (None, behaviour(file.read_text())):
            yield file, text


def lines_of(text, functions):
    if not functions:
        return range(1, text.count("\n") + 2)
    found = [x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.FunctionDef)]
    return {n for x in found if x.name in functions for n in range(x.lineno, x.end_lineno + 1)}


def behaviour(text):
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return None
    for node in ast.walk(tree):
        for field in {"annotation", "returns"} & set(node._fields):
            setattr(node, field, None)
    return ast.dump(tree)


def judge(file, text, levels, cases):
    """The number of the first case that fails, -1 if the import does, and None if all pass."""
    reached = multiprocessing.RawValue("i", -1)

    def run():
        resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
        signal.alarm(SECONDS)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        tempfile.tempdir, ordinary = folder, SourceFileLoader.get_code
        SourceFileLoader.get_code = lambda loader, name: (
            compile(text, file, "exec") if loader.path == str(file) else ordinary(loader, name)
        )
        if levels == ["core"]:
            answer = importlib.import_module("anyshard_conformance.example.core_reader").answer
        else:
            answer = importlib.import_module("anyshard_conformance.reference").Reference()
        reached.value = 0
        runner = Runner(answer, levels)
        for reached.value, case in enumerate(cases):
            signal.alarm(SECONDS)
            if any(result.is_failure for result in runner.cases([case])):
                os._exit(1)
        os._exit(0)

    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join()
    return reached.value if process.exitcode else None


def measure(name, seed):
    target, counts = TARGETS[name], Counter()
    cases = [case for case in fixed_cases() if case.level in target.levels]
    cases = [case for case in cases if any(topic in case.name for topic in target.topics)]
    assert judge(None, None, target.levels, cases) is None, "it fails with no mutation"
    for file, text in mutants(target, seed):
        failed = judge(file, text, target.levels, cases)
        if failed is None:
            changes = unified_diff(file.read_text().splitlines(), text.splitlines(), file.name, n=0)
            print(*(line.strip() for line in changes if line[:3] != "+++"), sep="\n", flush=True)
            counts["survived"] += 1
        elif failed >= 0:
            cases.insert(0, cases.pop(failed))  # It is likely to catch the next one too.
            counts["caught"] += 1
        if counts.total() == target.sample:
            break
    caught, total = counts["caught"], counts.total()
    return f"{name}: caught {caught} of {total} ({caught / total:.0%})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="|".join(TARGETS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    importlib.import_module("zarr")  # Once, and not in each process.
    print(*[measure(name, arguments.seed) for name in arguments.targets or TARGETS], sep="\n")
