"""Patterns of names: `*` stands for any text, and `{layer}` for a number."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property

from anyshard._sources.problems import refused

Captures = dict[str, str]  # by field: "{layer}", or "* number 1" for the first star

_FIELD = re.compile(r"(\*|\{[A-Za-z_]\w*\})")


class Pattern:
    def __init__(self, text: str) -> None:
        parts = _FIELD.split(text)
        self.text, self._literals = text, parts[::2]
        if not text or any(brace in part for part in self._literals for brace in "{}"):
            raise refused(f"{text!r} is not a pattern such as 'layers.{{n}}.*'")
        self._fields = [
            f"* number {parts[: at + 1].count('*')}" if parts[at] == "*" else parts[at]
            for at in range(1, len(parts), 2)
        ]
        self.fields = frozenset(self._fields)

    @cached_property  # Most of a preset's patterns are never matched against.
    def _regex(self) -> re.Pattern[str]:
        regex = re.escape(self._literals[0])
        for at, field in enumerate(self._fields):
            first = self._fields.index(field)
            capture = "0|[1-9][0-9]*" if field[0] == "{" else ".*?"
            regex += f"(?P<f{at}>{capture})" if first == at else f"((?P=f{first}))"
            regex += re.escape(self._literals[at + 1])
        return re.compile(regex, re.DOTALL)

    def match(self, name: str) -> Captures | None:
        found = self._regex.fullmatch(name)
        return found and dict(zip(self._fields, found.groups(), strict=True))

    def matches(self, name: str) -> bool:
        return self.match(name) is not None

    def filled(self, captures: Mapping[str, str]) -> str:
        rest = zip(self._fields, self._literals[1:], strict=True)
        return self._literals[0] + "".join([captures[field] + text for field, text in rest])

    def __repr__(self) -> str:
        return repr(self.text)
