"""What every exporter is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from anyshard._documents.catalog import TensorInfo
from anyshard._layout.layout import Mesh
from anyshard._options import Meter, Progress
from anyshard._sources.problems import report
from anyshard._sources.source import Source

_STEP_VALUES = ("global_steps", "iteration", "global_step", "step")


@dataclass(frozen=True)
class ExportJob:
    source: Source
    source_files: Sequence[str]  # and folders, none of which it may replace
    confirm: Callable[[], None]  # fails if any of them has changed
    tensors: Sequence[TensorInfo]
    destination: str
    overwrite: bool
    threads: int
    batch_bytes: int
    max_file_bytes: int
    progress: Progress | None
    files: Mapping[str, bytes]  # what a Hugging Face folder has beside its weights, by name
    model_key: str
    optimizer_key: str
    raw: bool
    frozen: Sequence[str] | None  # patterns
    mesh: Mesh | None = None  # of the job that will load it

    def meter(self, written: Iterable[TensorInfo]) -> Meter:
        return Meter(self.progress, sum(info.nbytes for info in written))

    def step(self, usual: str) -> int:
        """The run's, by the format's `usual` name or another. Failing that, the optimizer's."""
        catalog = self.source.catalog
        named = (catalog.values.get(name) for name in (usual, *_STEP_VALUES))
        states = (own for each in catalog.optimizers.values() for own in each.state.values())
        counts = [int(n) for own in states if isinstance(n := own.get("step"), int | float)]
        return next((step for step in named if type(step) is int), max(counts, default=0))

    def report_rank_values(self, target: str) -> None:
        if count := self.source.catalog.value_ranks:
            report(f"{target} has no per-rank values, so those of {count} ranks are left out")
