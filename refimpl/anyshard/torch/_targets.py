"""What one rank's load will do, gathered before anything changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from anyshard._documents.catalog import TensorInfo
from anyshard._errors import Code, Error
from anyshard._read.checkpoint import Checkpoint
from anyshard._state.matching import Rename, mismatch
from anyshard.torch._imported_values import value_named


class Targets:
    """Attributes:
    tensors: what to fill, by the name that the job knows it by.
    sources: the saved tensor behind each of those.
    missing: what the job has and the checkpoint lacks.
    passed_over: saved tensors that are knowingly left out.
    afterwards: what to do once the tensors are filled.
    values_read: the saved values that were asked for.
    refilled: the ids of the containers that have taken a saved value.
    """

    def __init__(
        self,
        saved: Checkpoint,
        rename: Rename | None,
        rank_values: Callable[[], Mapping[str, Any] | None],
    ) -> None:
        self.saved = saved
        self.rank_values = rank_values  # None if the job starts them afresh
        self.tensors: dict[str, torch.Tensor] = {}
        self.sources: dict[str, str] = {}
        self.missing: list[str] = []
        self.problems: list[Error] = []
        self.passed_over: set[str] = set()
        self.afterwards: list[Callable[[], object]] = []
        self.values_read: set[str] = set()
        self.refilled: set[int] = set()
        self._rename = rename or {}

    def renamed(self, name: str) -> str:
        return self._rename(name) if callable(self._rename) else self._rename.get(name, name)

    def find(self, name: str) -> TensorInfo | None:
        return (
            self.saved.tensors[found]
            if (found := self.renamed(name)) in self.saved.tensors
            else None
        )

    def value(self, name: str) -> Any:
        """The shared value that the job knows by `name`, or ABSENT."""
        self.values_read.add(saved_name := self.renamed(name))
        return value_named(self.saved.values, saved_name)

    def saved_names(self, names: Iterable[str]) -> list[str]:
        """Every name under which the state of a parameter with these names may have been saved."""
        own = [self.renamed(name) for name in names]
        tied = [self.saved.tensors[name] for name in own if name in self.saved.tensors]
        return own + [name for info in tied for name in (info.name, *info.aliases)]

    def add(self, name: str, tensor: torch.Tensor, source: TensorInfo) -> None:
        if self.tensors.setdefault(name, tensor) is not tensor:
            raise Error(
                Code.INVALID_ARGUMENT, "the state has two tensors of this name", tensor=name
            )
        self.sources[name] = source.name

    def refuse(self, cause: str, tensor: str | None = None) -> None:
        self.problems.append(mismatch(cause, tensor))


def new_like(model: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Laid out as `model` if it has its shape, and otherwise whole on each of its ranks."""
    if tuple(model.shape) == shape:
        return torch.empty_like(model, dtype=dtype)
    whole = torch.empty(shape, dtype=dtype, device=model.device)
    if not isinstance(model, DTensor):
        return whole
    # That moves it to the mesh's device, where an offloaded parameter is not.
    return DTensor.from_local(whole, model.device_mesh).to(model.device)
