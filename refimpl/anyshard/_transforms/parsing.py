"""From a preset's name, a file, or the same data in Python, to a list of steps."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anyshard._documents.envelope import Object, expect_only, expect_type, parse_json
from anyshard._errors import Code, Error, option
from anyshard._sources.problems import refused
from anyshard._storage.locations import local_path
from anyshard._storage.typed_files import read_typed
from anyshard._transforms.operations import OPERATIONS, Side
from anyshard._transforms.patterns import Pattern
from anyshard._transforms.sizes import parse_formula, read_config
from anyshard._transforms.steps import TransformStep, within

TransformChoice = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any]

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.json"))}

_INVERSE = "inverse:"
_SHARED = {"$schema", "description", "optional", "when", "require", "config"}  # of any object
_LISTS = ("sizes", "dims", "shape")
_MOST_DEPTH, _MOST_STEPS = 32, 10_000


def parse_steps(
    given: Any, origin: str = "", folder: str = "", depth: int = 0
) -> list[TransformStep]:
    """`origin` says where it stands, and `folder` is where its relative paths start."""
    if depth > _MOST_DEPTH:
        raise refused("transforms are nested too deeply; does one include itself?")
    if isinstance(given, str | os.PathLike):
        return _named(os.fspath(given), folder, depth + 1)
    if isinstance(given, list | tuple):
        steps: list[TransformStep] = []
        for number, each in enumerate(given, start=1):
            place = f"{origin}.{number}" if origin[-1:].isdigit() else f"{origin}step {number}"
            steps += parse_steps(each, place, folder, depth + 1)
            if len(steps) > _MOST_STEPS:
                raise refused(f"it has more than {_MOST_STEPS:,} steps")
        return steps
    label = origin.removesuffix(", ") or "the transform"
    with explained(label):
        if not isinstance(given, Mapping):
            raise refused(f"it must be a preset, a path, a step or a list, not {given!r:.80}")
        body = {key: list(each) if isinstance(each, tuple) else each for key, each in given.items()}
        kind, context = _kind_of(body), _context(body, folder)
        steps = [] if kind in ("steps", "inverse") else [_step(kind, body, label)]
    if not steps:
        steps = parse_steps(body[kind], origin, folder, depth + 1)
    steps = [within(step, *context) for step in steps]
    return _inverse(steps) if kind == "inverse" else steps


@contextmanager
def explained(label: str) -> Iterator[None]:
    """Whatever is wrong inside is a fault of this part of the transform."""
    try:
        yield
    except Error as error:
        error.code = error.code if error.code == Code.STORAGE else Code.INVALID_ARGUMENT
        error.cause = f"{label}: " + error.cause
        raise


def _named(name: str, folder: str, depth: int) -> list[TransformStep]:
    if name.startswith(_INVERSE):
        return _inverse(_named(name.removeprefix(_INVERSE).strip(), folder, depth))
    path = str(PRESETS.get(name) or local_path(os.path.join(folder, os.path.expanduser(name))))
    if not os.path.exists(path):
        cause = option("transform") + f" {name!r} is not one of {', '.join(PRESETS)}, nor a file"
        raise refused(cause)
    with explained(name):
        document = parse_json(read_typed(path).encode())
    return parse_steps(document, f"{name}, ", os.path.dirname(path), depth)


def _inverse(steps: list[TransformStep]) -> list[TransformStep]:
    undone = []
    for step in reversed(steps):
        with explained(f"{step.label} has no inverse"):
            undone += [] if step.operation == "drop" and step.is_optional else [step.inverse()]
    return undone


def _kind_of(body: Object) -> str:
    known = ["steps", "inverse", *OPERATIONS]
    if len(kinds := [key for key in known if key in body]) != 1:
        found = ", ".join(map(repr, kinds or body)) or "nothing"
        raise refused(f"it must have just one of {', '.join(known)}; it has {found}")
    members = {kinds[0], *_SHARED}
    if operation := OPERATIONS.get(kinds[0]):
        members.update(operation.required, operation.optional)
        members.update(["to"] * (operation.results is not Side.SAME))
    expect_only({str(key): None for key in body}, members, kinds[0])
    return kinds[0]


def _context(body: Object, folder: str) -> tuple[bool, Object, Object, Object]:
    config = body.get("config", {})
    if isinstance(config, str | os.PathLike):
        config = read_config(os.path.join(folder, os.path.expanduser(config)))
    when, require = (
        {
            str(name): list(value) if isinstance(value, list | tuple) else [value]
            for name, value in expect_type(body.get(key, {}), dict, repr(key)).items()
        }
        for key in ("when", "require")
    )
    is_optional = expect_type(body.get("optional", False), bool, "'optional'")
    return is_optional, expect_type(config, dict, "'config', unless it is a path,"), when, require


def _step(name: str, body: Object, label: str) -> TransformStep:
    operation = OPERATIONS[name]
    has_results = operation.results is not Side.SAME
    if absent := [key for key in (*operation.required, *["to"] * has_results) if key not in body]:
        raise refused(f"{name} needs {absent[0]!r}")
    sources = _patterns(body[name], operation.sources, name)
    results = _patterns(body["to"], operation.results, "to") if has_results else ()
    settings = {
        key: _setting(key, body[key], key in _LISTS or (key, name) == ("from", "reshape"))
        for key in (*operation.required, *operation.optional)
        if key in body
    }
    if len(settings.get("sizes", parts := max(sources, results, key=len))) != len(parts):
        raise refused(f"it has {len(settings['sizes'])} sizes for {len(parts)} parts")
    return TransformStep(name, sources, results, settings, label, is_optional=name == "forbid")


def _patterns(given: Any, kind: Side, key: str) -> tuple[Pattern, ...]:
    is_list = kind is Side.LISTED or (kind is Side.SAME and isinstance(given, list))
    texts = expect_type(given, list, repr(key)) if is_list else [given]
    if not texts or len(set(map(str, texts))) < len(texts):
        raise refused(f"{key!r} must list a pattern or more, each once")
    return tuple([Pattern(expect_type(text, str, f"a pattern of {key!r}")) for text in texts])


def _setting(key: str, given: Any, is_list: bool) -> Any:
    if is_list:
        return [_setting(key, each, False) for each in expect_type(given, list, repr(key))]
    if isinstance(given, str) and key not in ("dim", "dims"):
        parse_formula(given)
        return given
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise refused(f"{key!r} takes whole numbers, not {given!r:.80}")
    return int(given)
