"""What one rank's load will do, gathered before anything changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from anyshard._documents.catalog import TensorInfo
from anyshard._errors import Code, Error
from anyshard._job.saved_values import value_named
from anyshard._state.matching import mismatch
from anyshard._state.names import SavedNames


class LoadPlan:
    """A framework's adapter fills it in.

    Attributes:
        saved: what the checkpoint holds, and `names`: the same, by the job's names.
        cast: whether tensors may be converted.
        rank_values: gives this rank's, or None if the job starts them afresh.
        keys, optimizers: the state's keys, and the saved optimizers that it asks for. Whatever
            was saved under these must not go unused.
        tensors: what to fill, by the name that the job knows it by.
        sources: the saved tensor behind each of those.
        missing: what the job has and the checkpoint lacks.
        passed_over: saved tensors that are knowingly left out.
        afterwards: what to do once the tensors are filled.
        values_read: the saved values that were asked for.
        refilled: the ids of the containers that have taken a saved value.
    """

    def __init__(
        self, names: SavedNames, rank_values: Callable[[], Mapping[str, Any] | None], cast: Any
    ) -> None:
        self.saved, self.names = names.catalog, names
        self.cast = cast
        self.rank_values = cache(rank_values)
        self.keys: list[str] = []
        self.optimizers: set[str | None] = set()
        self.tensors: dict[str, Any] = {}
        self.sources: dict[str, TensorInfo] = {}
        self.missing: list[str] = []
        self.problems: list[Error] = []
        self.passed_over: set[str] = set()
        self.afterwards: list[Callable[[], object]] = []
        self.values_read: set[str] = set()
        self.refilled: set[int] = set()

    def value(self, name: str) -> Any:
        """The shared value that the job knows by `name`, or ABSENT."""
        self.values_read.add(saved_name := self.names.renamed(name))
        return value_named(self.saved.values, saved_name)

    def add(self, name: str, tensor: Any, source: TensorInfo) -> None:
        if self.tensors.setdefault(name, tensor) is not tensor:
            cause = "the state has two tensors of this name"
            raise Error(Code.INVALID_ARGUMENT, cause, tensor=name)
        self.sources[name] = source

    def refuse(self, cause: str, tensor: str | None = None) -> None:
        self.problems.append(mismatch(cause, tensor))
