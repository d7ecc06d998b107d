"""Run transformers' own converters on symbols, to learn what they would do with the tensors.

This needs both libraries, so it is imported only where there is a transformers model.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from anyshard._errors import Error, list_some
from anyshard._formats.huggingface.carried import Shapes
from anyshard._formats.huggingface.symbols import Symbol
from anyshard._sources.problems import refused
from anyshard._transforms.expressions import Blank, Expressions, stored


class Reading(NamedTuple):
    """What a model makes of some saved tensors, by its own names."""

    results: Expressions
    refusals: dict[str, Error]
    is_converted: bool  # and not taken as the model holds them, give or take its prefix


class ConversionTable:
    """Args:
    modules: the model's, by their names without wrappers. The first is the model.
    shapes: those of its state dict.
    """

    def __init__(self, modules: Mapping[str, Any], shapes: Shapes) -> None:
        self._modules, self.shapes = modules, shapes
        self._model = modules[""]
        self.prefix: str = self._model.base_model_prefix

    def read(self, saved: Shapes, *, is_from_folder: bool) -> Reading:
        """Some entries keep names and shapes, so what is not from a folder has to gain by it."""
        if is_from_folder:
            return self._converted(saved)
        plain = Reading(self._by_prefix(saved), {}, False)
        if len(fitting := self.fitting(plain.results)) == len(self.shapes):
            return plain
        converted = self._converted(saved)
        gains = len({*self.fitting(converted.results), *converted.refusals}) > len(fitting)
        return converted if gains else plain

    def written(self, held: Expressions) -> Expressions:
        """As `save_pretrained` packs them."""
        if self._library is None:
            return held
        with _tracing(None):
            symbols = {name: Symbol(each) for name, each in held.items()}
            results = self._library.revert_weight_conversion(self._stand_in, symbols)
            return {name: each.expression for name, each in results.items()}

    def fitting(self, results: Expressions) -> list[str]:
        return [name for name, each in results.items() if each.shape == self.shapes[name]]

    def excused(self, missing: set[str], unexpected: set[str]) -> tuple[set[str], set[str]]:
        """Those of each that `from_pretrained` does not mention."""
        left = SimpleNamespace(missing_keys={*missing}, unexpected_keys={*unexpected})
        try:
            self._model._adjust_missing_and_unexpected_keys(left)
        except (AttributeError, TypeError):  # Another version has another way.
            return set(), set()
        return missing - left.missing_keys, unexpected - left.unexpected_keys

    def _by_prefix(self, saved: Shapes) -> Expressions:
        """A base model takes the tensors of one with a head, and the reverse."""
        results: Expressions = {n: stored(n, saved[n]) for n in saved if n in self.shapes}
        for name in [name for name in saved if name not in self.shapes]:
            for other in (name.removeprefix(f"{self.prefix}."), f"{self.prefix}.{name}"):
                if other in self.shapes:
                    results.setdefault(other, stored(name, saved[name]))
                    break
        return results

    def _converted(self, saved: Shapes) -> Reading:
        if (library := self._library) is None:
            return Reading(self._by_prefix(saved), {}, False)
        with _tracing(None):
            entries = import_module(_MAPPING).get_model_conversion_mapping(self._stand_in)
            renamings = [each for each in entries if isinstance(each, library.WeightRenaming)]
            converters = [each for each in entries if isinstance(each, library.WeightConverter)]
            by_pattern = {p: each for each in converters for p in each.source_patterns}
            reading, groups = Reading({}, {}, True), dict[str, Any]()
            for name in sorted(saved, key=library.dot_natural_key):
                own = self.prefix, self.shapes
                target, pattern = library.rename_source_key(name, renamings, converters, *own)
                if target not in self.shapes and name in self.shapes:
                    target, pattern = library.rename_source_key(name, [], [], *own)
                if target in self.shapes and pattern is None:
                    reading.results.setdefault(target, stored(name, saved[name]))
                elif target in self.shapes:
                    if target not in groups:
                        groups[target] = deepcopy(by_pattern[pattern])
                    symbol = Symbol(stored(name, saved[name]))
                    groups[target].add_tensor(target, name, pattern, symbol)
        for target, group in groups.items():
            try:
                reading.results.update(self._run(group, target))
            except Error as error:
                reading.refusals[target] = error
        return reading

    def _run(self, converter: Any, target: str) -> Expressions:
        with _tracing(target, converter.layer_targets[target]):
            made = converter.convert(target, model=self._stand_in, config=self._model.config)
            made = made[0] if isinstance(made, tuple) else made  # 5.0 gives its errors with it.
            results: Expressions = {
                name: (each[0] if isinstance(each, list) else each).expression
                for name, each in made.items()
                if name in self.shapes
            }
            if any(isinstance(node, Blank) for each in results.values() for node in each.nodes()):
                raise refused("it adds elements that were not saved")
        return results

    @cached_property
    def _library(self) -> Any:
        """None for a version with no table, whose models hold tensors as their folders do."""
        try:
            return import_module(_LOADING)
        except ImportError:
            return None

    @cached_property
    def _stand_in(self) -> Any:
        """The model as it was before anything wrapped or sharded it. The table goes by classes."""
        modules = {name: _with_own_class(each) for name, each in self._modules.items()}
        model = modules[""] = _with_own_class(self._model, always=True)
        vars(model).update(
            named_modules=lambda *_, **__: iter(modules.items()),
            get_parameter=lambda name: torch.empty(
                self.shapes[name], dtype=torch.float32, device="meta"
            ),
        )
        return model


_LOADING, _MAPPING = "transformers.core_model_loading", "transformers.conversion_mapping"


def own_class(module: Any) -> type:
    """FSDP2 and `replicate` give a module a new class, whose first base is theirs."""
    kind = type(module)
    while len(kind.__bases__) == 2 and kind.__bases__[0].__module__.startswith("torch.distrib"):
        kind = kind.__bases__[1]
    return kind


def _with_own_class(module: Any, *, always: bool = False) -> Any:
    if (kind := own_class(module)) is type(module) and not always:
        return module
    copy: Any = object.__new__(kind)
    vars(copy).update(vars(module))
    return copy


@contextmanager
def _tracing(tensor: str | None, sources: set[str] | None = None) -> Iterator[None]:
    """Whatever the library's code raises is its refusal, or a sign of another version."""
    try:
        with torch.inference_mode(False), torch.device("cpu"):  # So that operations decompose.
            yield
    except Exception as error:
        cause = error.cause if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        what = f"makes it of {list_some(map(repr, sorted(sources)), 2)}, which" if sources else ""
        raise refused(
            f"transformers' conversion table {what}{' ' * bool(what)}cannot be followed: {cause}",
            tensor,
        ) from error
