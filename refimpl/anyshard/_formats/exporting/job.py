"""What every exporter is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from anyshard._documents.catalog import TensorInfo
from anyshard._layout.layout import Mesh
from anyshard._options import Meter, Progress
from anyshard._sources.source import Source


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
