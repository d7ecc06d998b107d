"""A change of tensors as plain data, so that one process can work it out for others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from anyshard._errors import Code, Error
from anyshard._sources.problems import refused
from anyshard._transforms import expressions
from anyshard._transforms.expressions import Expression, Expressions, Stored


@dataclass
class Repacking:
    """Attributes:
    made: the new tensors, over the present names.
    gone: the names that they replace, and any that are dropped. All others stay.
    spare: names that stay, and that the model is known to have no use for.
    is_moved: whether the checkpoint's model is for another key of the state than "model".
    """

    made: Expressions = field(default_factory=dict)
    gone: set[str] = field(default_factory=set)
    spare: set[str] = field(default_factory=set)
    is_moved: bool = False

    @classmethod
    def giving(cls, results: Expressions, dropped: Iterable[str] = ()) -> Repacking:
        """The results replace what they are made of."""
        same = {name for name, e in results.items() if isinstance(e, Stored) and e.name == name}
        made = {name: each for name, each in results.items() if name not in same}
        used = {name for each in made.values() for name in each.stored_names()}
        return cls(made, {*used, *dropped} - same)

    @classmethod
    def merged(cls, several: Iterable[Repacking]) -> Repacking:
        """Each is for one model, or for one stage of a pipeline."""
        whole = cls()
        for each in several:
            for name, expression in each.made.items():
                if whole.made.setdefault(name, expression) != expression:
                    cause = "two ranks or stages have models that convert it in different ways"
                    raise Error(Code.DISAGREEMENT, cause, tensor=name)
            whole.gone |= each.gone
            whole.spare |= each.spare
            whole.is_moved |= each.is_moved
        return whole

    @classmethod
    def decoded(cls, tree: Any) -> Repacking:
        made, gone, spare, is_moved = tree
        return cls({name: _decoded(each) for name, each in made}, {*gone}, {*spare}, is_moved)

    def encoded(self) -> list[Any]:
        made = [[name, _encoded(each)] for name, each in self.made.items()]
        return [made, sorted(self.gone), sorted(self.spare), self.is_moved]

    def __bool__(self) -> bool:
        return bool(self.made or self.gone or self.spare)

    def __call__(self, tensors: Expressions) -> Expressions:
        """Each result takes the place of its first source."""
        heirs: defaultdict[str, Expressions] = defaultdict(dict)
        for name, expression in self.made.items():
            if name in tensors and name not in self.gone:
                origin = expression.stored_names()[0]
                raise refused(f"the checkpoint has it, and {origin!r} becomes it too", name)
            heirs[expression.stored_names()[0]][name] = expression.over(lambda e: tensors[e.name])
        results: Expressions = {}
        for name, expression in tensors.items():
            results |= ({} if name in self.gone else {name: expression}) | heirs[name]
        return results


def _encoded(expression: Expression) -> list[Any]:
    shape, operands, *rest = (getattr(expression, each.name) for each in fields(expression))
    return [type(expression).__name__, list(map(_encoded, operands)), shape, *rest]


def _decoded(tree: Any) -> Expression:
    kind, operands, *rest = tree
    shape, *rest = (tuple(each) if isinstance(each, list) else each for each in rest)
    made: Expression = getattr(expressions, kind)(shape, tuple(map(_decoded, operands)), *rest)
    return made
