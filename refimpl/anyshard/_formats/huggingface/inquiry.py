"""Ask transformers how a config's model is written, and whether it can load some tensors."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from anyshard._errors import Error, list_some
from anyshard._formats.huggingface.carried import Shapes
from anyshard._formats.huggingface.repacking import Repacking
from anyshard._transforms.expressions import Expressions, Stored, stored

if TYPE_CHECKING:
    from anyshard._formats.huggingface.table import ConversionTable

MODELING = "transformers.modeling_utils"

_PATIENCE = 300  # seconds
_MAY_NAME_CODE = ("auto_map", "trust_remote_code", "attn_implementation", "experts_implementation")


class Question(NamedTuple):
    config: str
    shapes: Shapes
    ties: Mapping[str, str]  # from each alias to its tensor's first name
    is_from_folder: bool
    is_transformed: bool
    is_for_optimizer: bool = False  # The answer's change is then for the optimizer's state.


class Answer(NamedTuple):
    model: str
    change: Repacking
    faults: Sequence[str]
    parameters: Shapes  # in the model's order, by their saved names where they have one


def ask(question: Question) -> Answer | None:
    """None if the libraries are absent, or cannot build the model by themselves.

    They take hundreds of MiB, so unless they are loaded already, a process that ends loads them.
    """
    if MODELING in sys.modules:
        return _answer(question)
    if not (find_spec("torch") and find_spec("transformers") and sys.executable):
        return None
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with suppress(OSError, subprocess.SubprocessError):
        printed = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as own; own.serve()"],
            input=json.dumps(question).encode(),
            env=environment,
            capture_output=True,
            timeout=_PATIENCE,
            check=True,
        ).stdout
        if reply := json.loads(printed.splitlines()[-1]):
            parameters = {name: tuple(shape) for name, shape in reply[3].items()}
            return Answer(reply[0], Repacking.decoded(reply[1]), reply[2], parameters)
    return None


def serve() -> None:
    config, shapes, *rest = json.load(sys.stdin)
    answer = _answer(Question(config, {name: tuple(shapes[name]) for name in shapes}, *rest))
    reply = answer and [answer.model, answer.change.encoded(), answer.faults, answer.parameters]
    print("\n" + json.dumps(reply), flush=True)
    os._exit(0)  # Unloading the libraries takes a second.


def _answer(question: Question) -> Answer | None:
    """A config that names no class may be for any of its type's, so the best by names speaks."""
    best: tuple[int, Answer] | None = None
    with _offline():
        for model in _models(json.loads(question.config, object_hook=_without_code)):
            with suppress(Error):  # The table is of a version that cannot be followed.
                found = _judged(model, question)
                best = found if best is None or found[0] < best[0] else best
            if best and not best[0]:
                break
    return best and best[1]


def _judged(model: Any, question: Question) -> tuple[int, Answer]:
    from anyshard._formats.huggingface.table import ConversionTable

    held = model.state_dict(keep_vars=True)
    shapes = {name: tuple(each.shape) for name, each in held.items() if hasattr(each, "shape")}
    table = ConversionTable(dict(model.named_modules()), shapes)
    reading = table.read(question.shapes, is_from_folder=question.is_from_folder)
    results, faults = reading.results, list[str]()
    omitted = _omitted(model, results, question.ties)
    change = Repacking()
    if not reading.is_converted and _sources(results) == results.keys():  # with no prefix changed
        kept = {name: each for name, each in results.items() if name not in omitted}
        try:
            if (written := table.written(kept)) != kept:
                change = Repacking.giving(written, _sources(results))
        except Error as error:
            faults.append(f"the tensors stay as they were saved, since {error.cause}")
    if not change and question.is_transformed:
        change = Repacking(gone=_sources({name: results[name] for name in omitted}))

    present = {id(held[name]) for name in (*results, *reading.refusals)}
    missing = {name for name in shapes if id(held[name]) not in present}
    unexpected = set() if reading.refusals else question.shapes.keys() - _sources(results)
    optional, spare = table.excused(missing, unexpected)
    missing, unexpected = missing - optional, unexpected - spare
    findings = _findings(table, results, missing, unexpected)
    faults += [f"{what} {list_some(names, 3)}" for what, names in findings.items() if names]
    saved_as = {name: each.name for name, each in results.items() if isinstance(each, Stored)}
    parameters = {saved_as.get(name, name): shapes[name] for name, _ in model.named_parameters()}
    if question.is_for_optimizer:
        joined = (name for name in parameters if name in results and name not in saved_as)
        fused: Expressions = {name: stored(name, shapes[name]) for name in joined}
        change = Repacking.giving(table.written(fused)) if fused else Repacking()
    answer = Answer(type(model).__name__, change, faults, parameters)
    return len(missing) + len(unexpected), answer


def _findings(
    table: ConversionTable, results: Expressions, missing: set[str], unexpected: set[str]
) -> dict[str, list[str]]:
    return {
        "it lacks": [repr(name) for name in table.shapes if name in missing],
        "the model has no place for": sorted(map(repr, unexpected)),
        "shapes differ for": [
            f"{name!r} ({each.shape}, not {table.shapes[name]})"
            for name, each in results.items()
            if each.shape != table.shapes[name]
        ],
    }


def _omitted(model: Any, results: Expressions, ties: Mapping[str, str]) -> set[str]:
    """What `save_pretrained` leaves out: a tie's copies, and what the model computes."""
    whole = {
        name: stored(ties.get(each.name, each.name), each.shape)
        for name, each in results.items()
        if isinstance(each, Stored)
    }
    tied = getattr(model, "all_tied_weights_keys", {})
    copies = {name for name in tied if name in whole and whole[name] == whole.get(tied[name])}
    return copies | (whole.keys() & set(getattr(model, "_keys_to_ignore_on_save", None) or ()))


def _sources(results: Expressions) -> set[str]:
    return {name for each in results.values() for name in each.stored_names()}


def _models(settings: dict[str, Any]) -> Iterator[Any]:
    """With no memory. Only classes that transformers itself has are tried."""
    torch, library = import_module("torch"), import_module("transformers")
    kind, names = settings["model_type"], settings.get("architectures")
    if not names:
        tables = vars(import_module("transformers.models.auto.modeling_auto")).items()
        found = (each.get(kind) for name, each in tables if name.endswith("_MAPPING_NAMES"))
        names = [name for each in found for name in (each if type(each) is tuple else [each])]
    for name in dict.fromkeys(filter(None, map(str, names))) if isinstance(names, list) else ():
        model = None
        with suppress(Exception), torch.random.fork_rng([]), torch.device("meta"):
            if issubclass(build := getattr(library, name), library.PreTrainedModel):
                config = library.CONFIG_MAPPING[kind].from_dict(json.loads(json.dumps(settings)))
                config._attn_implementation = "eager"
                model = build(config)
        if model is not None:
            yield model


def _without_code(settings: dict[str, Any]) -> Any:
    if settings.keys() == {"__float__"}:  # as transformers writes an infinity
        return float(settings["__float__"] in ("Infinity", "-Infinity") and settings["__float__"])
    return {key: each for key, each in settings.items() if key.lstrip("_") not in _MAY_NAME_CODE}


@contextmanager
def _offline() -> Iterator[None]:
    """Some configs look up a backbone's on the Hub."""
    hub: Any = import_module("huggingface_hub.constants")
    was_offline, hub.HF_HUB_OFFLINE = hub.HF_HUB_OFFLINE, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        hub.HF_HUB_OFFLINE = was_offline
