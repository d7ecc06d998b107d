"""The one exception, and the closed list of codes in spec/errors.md."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterable, Mapping
from enum import Enum, StrEnum
from itertools import islice
from typing import Any

log = logging.getLogger("anyshard")  # for what a user should know, and that fails nothing


class Code(StrEnum):
    NOT_FOUND = "not_found"
    NOT_A_CHECKPOINT = "not_a_checkpoint"
    UNSUPPORTED_VERSION = "unsupported_version"
    UNSUPPORTED_FEATURE = "unsupported_feature"
    INVALID_DOCUMENT = "invalid_document"
    INVALID_LAYOUT = "invalid_layout"
    LIMIT_EXCEEDED = "limit_exceeded"
    MISSING_OBJECT = "missing_object"
    CORRUPT = "corrupt"
    GAP = "gap"
    OVERLAP = "overlap"
    BASE_MISMATCH = "base_mismatch"
    MISSING_RANK = "missing_rank"
    DISAGREEMENT = "disagreement"
    NONZERO_PADDING = "nonzero_padding"
    EXISTS = "exists"
    CONFLICT = "conflict"
    UNKNOWN_TENSOR = "unknown_tensor"
    MISMATCH = "mismatch"
    RESIZE_REFUSED = "resize_refused"
    INVALID_ARGUMENT = "invalid_argument"
    INVALID_SOURCE = "invalid_source"
    UNSUPPORTED_SOURCE = "unsupported_source"
    STORAGE = "storage"
    DEVICE = "device"


class Wording(str):
    """Text that names options: as keywords, and in `with_flags` as a command's flags.

    Join it to other text with `+`, which keeps both forms. An f-string keeps only the first.
    """

    with_flags: str

    @classmethod
    def of(cls, with_keywords: str, with_flags: str) -> Wording:
        made = cls(with_keywords)
        made.with_flags = with_flags
        return made

    def __add__(self, other: str) -> Wording:
        return Wording.of(f"{self}{other}", self.with_flags + for_command(other))

    def __radd__(self, other: str) -> Wording:
        return Wording.of(f"{other}{self}", for_command(other) + self.with_flags)


def option(keyword: str, value: str | bool | None = None) -> Wording:
    """A keyword to a program, and its flag to whoever typed a command."""
    flag = "--" + keyword.replace("_", "-")
    if isinstance(value, str):
        return Wording.of(f"{keyword}={value!r}", f"{flag} {shlex.quote(value)}")
    return Wording.of(f"{keyword}={value or ''}", flag)


def for_command(text: str) -> str:
    return text.with_flags if isinstance(text, Wording) else text


class Hint(Enum):
    """A finding whose remedy depends on the caller, so each words that for itself."""

    REPLICAS_DIFFER = "replicas differ"
    VALUES_DIFFER = "shared values differ"
    PART_IS_ABSENT = "a rank's part is absent"
    SAVES_ARE_MIXED = "another tool's folder mixes two saves"


Advice = Mapping[Hint, str]


class Error(Exception):
    """Any failure of anyshard.

    Attributes:
        code: the kind of failure, a string from the spec's list.
        cause: what is wrong, in words.
        tensor: the tensor concerned, if there is one.
        file: the file concerned, if there is one.
        touched: the targets that a failed load may have changed.
        problems: every fault that `validate` or `verify` found, each an Error.
    """

    def __init__(
        self,
        code: Code,
        cause: str,
        *,
        tensor: str | None = None,
        file: str | None = None,
        hint: Hint | None = None,
    ) -> None:
        super().__init__(code, cause)
        self.code = code
        self.cause = cause
        self.tensor = tensor
        self.file = file
        self.touched: tuple[str, ...] = ()
        self.problems: tuple[Error, ...] = ()
        self._hint = hint

    def __str__(self) -> str:
        return str(self._around(self.cause))

    def _around(self, text: str) -> str:
        if self.tensor is not None:
            text = f"tensor {self.tensor!r}: {text}"
        if self.file is not None:
            text = f"{self.file}: {text}"
        if self.touched:
            text += f". The load may have changed {list_some(map(repr, self.touched))}"
        return text


def command_message(error: Error) -> str:
    """`str(error)`, but naming flags."""
    return error._around(for_command(error.cause))


def advise(error: Error, advice: Advice) -> None:
    """End its cause with the advice for its hint, if there is any."""
    if error._hint is not None and error._hint in advice:
        error.cause += "; " + advice[error._hint]


class blame:  # noqa: N801  (reads as a statement: `with blame(tensor=name):`)
    """Give an Error from the block the tensor and file that the code inside could not know.

    A loop over thousands of tensors enters it once, and sets `tensor` as it goes.
    """

    __slots__ = ("file", "tensor")

    def __init__(self, *, tensor: str | None = None, file: str | None = None) -> None:
        self.tensor = tensor
        self.file = file

    def __enter__(self) -> blame:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Error):
            error.tensor = self.tensor if error.tensor is None else error.tensor
            error.file = self.file if error.file is None else error.file


def printable(text: str) -> str:
    """Names come from strangers, and must not move the cursor or start a new line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def list_some(items: Iterable[object], most: int = 8, separator: str = ", ") -> str:
    """Join the first few items for a message, and count the others."""
    remaining = iter(items)
    shown = separator.join(map(str, islice(remaining, most)))
    others = sum(1 for _ in remaining)
    return f"{shown} and {others} more" if others else shown
