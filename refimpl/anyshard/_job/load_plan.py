"""What one rank's load will do, gathered before anything changes."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import cache
from typing import Any

from anyshard._documents.catalog import TensorInfo
from anyshard._documents.tags import CLASS_KEY
from anyshard._errors import Code, Error
from anyshard._job.job_names import JobNames, whole_name
from anyshard._state.matching import mismatch

ABSENT: Any = object()
FRESH: Any = object()  # The load's policy leaves this rank's value as the job made it.


class LoadPlan:
    """A framework's adapter fills it in.

    Attributes:
        saved: what the checkpoint holds, and `names`: the same, by the job's names.
        cast, strict: the load's options.
        needs_all: whether a tensor that this rank has no place for is sure to fail the load.
        grown: the saved tensors to which a transform has added new elements.
        rank_values: gives this rank's, or None if the job starts them afresh.
        keys, optimizers: the state's keys, and the saved optimizers that it asks for. Whatever
            was saved under these must not go unused.
        has_optimizers: whether the state has any, saved or not.
        tensors: what to fill, by the name that the job knows it by.
        sources: the saved tensor behind each of those.
        own: those that hold the job's present values, which a grown tensor's new elements keep.
        missing: what the job has and the checkpoint lacks.
        unwanted: what the checkpoint has for the job, and the adapter has found no place for.
        passed_over: saved tensors that are knowingly left out.
        afterwards: what to do once the tensors are filled. Only the job's own code can tell some
            faults, so these steps may add to `missing`, `problems` and `declined`.
        declined: what was offered to the job's own code, and not taken.
        values_read: the saved values that were asked for.
        refilled: the ids of the containers that have taken a saved value.
    """

    def __init__(
        self,
        names: JobNames,
        rank_values: Callable[[], Mapping[str, Any] | None],
        cast: Any,
        strict: bool,
        needs_all: bool,
        grown: Container[str],
    ) -> None:
        self.saved, self.names = names.catalog, names
        self.cast, self.strict, self.needs_all = cast, strict, needs_all
        self.rank_values, self.grown = cache(rank_values), grown
        self.keys: list[str] = []
        self.optimizers: set[str | None] = set()
        self.tensors: dict[str, Any] = {}
        self.sources: dict[str, TensorInfo] = {}
        self.own: set[str] = set()
        self.has_optimizers = False
        self.missing: list[str] = []
        self.unwanted: list[str] = []
        self.problems: list[Error] = []
        self.passed_over: set[str] = set()
        self.afterwards: list[Callable[[], object]] = []
        self.declined: list[str] = []
        self.values_read: set[str] = set()
        self.refilled: set[int] = set()

    def value(self, name: str) -> Any:
        """The shared value that the job knows by `name`, or ABSENT."""
        self.values_read.add(saved_name := self.names.renamed(name))
        return value_named(self.saved.values, saved_name)

    def value_of_any_kind(self, name: str) -> Any:
        """As `value`, for one that is saved for each rank if theirs differ. Or else FRESH."""
        if (value := self.value(name)) is not ABSENT or not self.saved.value_ranks:
            return value
        try:
            own = self.rank_values()
        except Error as error:
            if self.strict or error.code != Code.RESIZE_REFUSED:
                raise
            return ABSENT
        return FRESH if own is None else own.get(self.names.renamed(name), ABSENT)

    def add(self, name: str, tensor: Any, source: TensorInfo) -> None:
        if self.tensors.setdefault(name, tensor) is not tensor:
            cause = "the state has two tensors of this name"
            raise Error(Code.INVALID_ARGUMENT, cause, tensor=name)
        self.sources[name] = source

    def used(self) -> set[str]:
        """The saved tensors that this rank has a use for. A part stands for its whole."""
        return {whole_name(info) for info in self.sources.values()} | self.passed_over

    def refuse(self, cause: str, tensor: str | None = None) -> None:
        self.problems.append(mismatch(cause, tensor))


def value_named(values: Mapping[str, Any], name: str) -> Any:
    """The value `name`, which an import may have left inside that of a shorter name."""
    if name in values:
        return values[name]
    if CLASS_KEY in values and isinstance(values.get("state"), dict):
        return value_named(values["state"], name)
    outer, _, rest = name.partition(".")
    return value_named(values[outer], rest) if isinstance(values.get(outer), dict) else ABSENT
