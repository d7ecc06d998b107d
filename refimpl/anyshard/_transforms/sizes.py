"""Sizes that a transform works out from a model's config.json."""

from __future__ import annotations

import ast
import json
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyshard._documents.tags import HUGGINGFACE_FILES
from anyshard._errors import Code, Error, option
from anyshard._sources.problems import refused
from anyshard._storage.locations import Location, local_path
from anyshard._storage.typed_files import read_typed

CONFIG = "config.json"

Config = Mapping[str, Any]
Size = int | str  # or a formula, such as "head_dim or hidden_size / num_attention_heads"

_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}
_SYNTAX = (ast.Name, ast.Attribute, ast.Load, ast.BinOp, ast.BoolOp, ast.Or, *_ARITHMETIC)
_MOST_CHARACTERS = 200


class _Absent(Error):
    """What `or` passes over."""


@dataclass(frozen=True)
class Scope:
    """A name is looked up in `configs` in turn. A formula that uses its own name looks further."""

    configs: tuple[Config, ...]

    def size(self, size: Size) -> int:
        return size if isinstance(size, int) else self._evaluate(parse_formula(size), frozenset())

    def is_among(self, name: str, values: Sequence[Any]) -> bool:
        """A name may be absent only where None is listed, or a step could be skipped unawares."""
        if not (found := self._definitions(name)) and None not in values:
            raise self._absent(name)
        return not found or found[0][1] in values

    def require(self, name: str, values: Sequence[Any]) -> None:
        if not self.is_among(name, values):
            shown = (self._definitions(name)[0][1], *values)
            found, *wanted = (json.dumps(each, default=repr) for each in shown)
            raise refused(f"it requires {name} to be {' or '.join(wanted)}, not {found:.80}")

    def _definitions(self, name: str) -> list[tuple[int, Any]]:
        found = []
        for depth, value in enumerate(self.configs):
            held: Any = value
            for key in name.split("."):
                held = held.get(key) if isinstance(held, Mapping) else None
            found += [] if held is None else [(depth, held)]
        return found

    def _evaluate(self, node: ast.expr, busy: frozenset[tuple[int, str]]) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.BoolOp(values=[*preferred, last]):
                for each in preferred:
                    try:
                        return self._evaluate(each, busy)
                    except _Absent:
                        continue
                return self._evaluate(last, busy)
            case ast.BinOp(left=left, op=op, right=right):
                first, second = self._evaluate(left, busy), self._evaluate(right, busy)
                if isinstance(op, ast.Div) and (not second or first % second):
                    raise refused(f"{ast.unparse(node)} is {first} / {second}, which is not whole")
                return _ARITHMETIC[type(op)](first, second)
        name = ast.unparse(node)
        for depth, value in self._definitions(name):
            if (depth, name) in busy:
                continue
            if type(value) not in (int, str):
                raise refused(f"the config's {name} is {value!r}, which is not a whole number")
            return self._evaluate(parse_formula(str(value)), busy | {(depth, name)})
        raise self._absent(name)

    def _absent(self, name: str) -> _Absent:
        cause: str = f"it needs {name!r}, which the config does not have"
        if not self.configs[-1]:
            cause = f"it needs {name!r} from the model's {CONFIG}; give that as " + option("config")
        return _Absent(Code.INVALID_ARGUMENT, cause)


def parse_formula(text: str) -> ast.expr:
    try:
        tree = ast.parse(text.strip() if len(text) < _MOST_CHARACTERS else "", mode="eval").body
    except (SyntaxError, ValueError):
        tree = None
    if tree is None or not all(map(_is_allowed, ast.walk(tree))):
        cause = f"{text!r:.200} is not made of whole numbers, the config's names, + - * / and or"
        raise refused(cause)
    return tree


def _is_allowed(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) is int
    return isinstance(node, _SYNTAX)


def config_path(location: Location) -> str:
    """Of a config.json, or of the one in a folder."""
    path = local_path(location)
    return os.path.join(path, CONFIG) if os.path.isdir(path) else path


def read_config(location: Location) -> Config:
    path = config_path(location)
    try:
        return parse_config(read_typed(path))
    except Error as error:
        code = error.code if error.code == Code.STORAGE else Code.INVALID_ARGUMENT
        raise Error(code, error.cause, file=path) from None


def parse_config(text: str) -> dict[str, Any]:
    """Not as strictly as our own documents: transformers writes Infinity."""
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refused(f"not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise refused("it is not a JSON object")
    return config


def carried_config(values: Mapping[str, Any]) -> Config:
    """That of a checkpoint with these values. Empty if it has none that can be read."""
    try:
        return parse_config(values[HUGGINGFACE_FILES][CONFIG])
    except (Error, LookupError, TypeError):
        return {}
