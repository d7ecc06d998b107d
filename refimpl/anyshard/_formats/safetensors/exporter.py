"""Write safetensors: one file, or a Hugging Face folder with an index."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from anyshard import _dtypes
from anyshard._devices.host import Scratch
from anyshard._documents.catalog import TensorInfo
from anyshard._documents.envelope import Object, dump_json
from anyshard._documents.packed import is_fp4, unpacked_shape
from anyshard._documents.tags import model_extra_state
from anyshard._errors import Error, list_some
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_file, staged_folder, write_whole
from anyshard._formats.huggingface.folder import ADAPTER_CONFIG, is_companion, read_weight_map
from anyshard._formats.safetensors.importer import DTYPES, FP4_CODE, METADATA_VALUE
from anyshard._options import Meter
from anyshard._sources.problems import refused, report
from anyshard._sources.source import Read, Source, in_batches, nbytes_of
from anyshard._storage.files import read_small, sync
from anyshard._threads import share_out
from anyshard._transforms.sizes import CONFIG

Named = Sequence[tuple[str, TensorInfo]]  # the name to write, and the tensor to read

_CODES = {name: code for code, name in DTYPES.items()}
_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


def export_file(job: ExportJob) -> None:
    tensors = _every_name(job)
    with staged_file(job) as path:
        write_file(
            path, job, tensors, _metadata(job.source), job.meter(info for _, info in tensors)
        )


def export_folder(job: ExportJob) -> None:
    tensors = _every_name(job)
    meter = job.meter(info for _, info in tensors)
    files = _less_those_present(job.files, job.destination) if job.overwrite else job.files
    metadata = {"format": "pt"} | _metadata(job.source)  # transformers looks for a format.
    # PEFT reads one file, by a name of its own. A base model in the same folder stays.
    is_adapter = ADAPTER_CONFIG in files and CONFIG not in files
    lone = "adapter_model.safetensors" if is_adapter else "model.safetensors"
    groups = [tensors] if is_adapter else _grouped(tensors, job.max_file_bytes)
    names = [f"model-{n + 1:05d}-of-{len(groups):05d}.safetensors" for n in range(len(groups))]
    planned = [*files, *([lone] if len(groups) == 1 else [*names, _INDEX])]

    def earlier(folder: str) -> list[str]:
        return [*planned, *([] if is_adapter else _weight_files(folder))]

    with staged_folder(job, earlier, planned) as folder:
        for name, content in files.items():
            os.makedirs(os.path.dirname(path := os.path.join(folder, name)), exist_ok=True)
            write_whole(path, content)
        if len(groups) == 1:
            write_file(os.path.join(folder, lone), job, tensors, metadata, meter)
            return
        places: dict[str, str] = {}
        for file, group in zip(names, groups, strict=True):
            write_file(os.path.join(folder, file), job, group, metadata, meter)
            places |= {name: file for name, _ in group}
        total = sum(info.nbytes for _, info in tensors)
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        write_whole(os.path.join(folder, _INDEX), index.encode())


def write_file(
    path: str, job: ExportJob, tensors: Named, metadata: Mapping[str, str], meter: Meter
) -> None:
    # Widest first, as the library orders them, so that every tensor is aligned.
    ordered = sorted(tensors, key=lambda named: -named[1].dtype.itemsize)
    header = _header(ordered, metadata)
    batches, offset = [], len(header)
    for reads in in_batches([info for _, info in ordered], job.batch_bytes):
        batches.append((offset, reads))
        offset += nbytes_of(reads)

    def worker(taken: Iterator[tuple[int, list[Read]]]) -> None:
        scratch = Scratch()
        with open(path, "r+b") as own:
            for offset, reads in taken:
                buffer = scratch.take(nbytes_of(reads), offset).data
                job.source.read_regions(reads, buffer)
                own.seek(offset)
                own.write(buffer)
                meter.advance(len(buffer))

    with open(path, "xb") as file:
        file.write(header)
        file.flush()
        share_out(batches, worker, job.threads)
        sync(file.fileno())


def _less_those_present(files: Mapping[str, bytes], folder: str) -> Mapping[str, bytes]:
    """A tokenizer in the destination may be the user's own. It stays, and two are never mixed."""

    def differs(name: str) -> bool:
        with suppress(Error):
            return read_small(os.path.join(folder, name), len(files[name])) != files[name]
        return True

    ours = [name for name in files if is_companion(name)]
    present = [name for name in ours if os.path.lexists(os.path.join(folder, name))]
    if unlike := list_some(name for name in present if differs(name)):
        report(f"{folder} has another {unlike}, so its tokenizer stays; delete that to replace it")
    return {name: files[name] for name in files if name not in (ours if unlike else present)}


def _weight_files(folder: str) -> list[str]:
    """Of the model that `folder` holds now. A shard that its index does not list is not one."""
    listed: Iterable[str] = ()
    with suppress(Error):
        listed = set(read_weight_map(os.path.join(folder, _INDEX)).values())
    return ["model.safetensors", _INDEX, *filter(_SHARD.fullmatch, listed)]


def _every_name(job: ExportJob) -> Named:
    """safetensors has no ties, so a tied tensor is written under each of its names."""
    if values := list_some(map(repr, model_extra_state(job.source.catalog)), 3):
        report(f"safetensors holds only tensors, so the model's {values} is left out")
    return [(name, info) for info in job.tensors for name in (info.name, *info.aliases)]


def _metadata(source: Source) -> dict[str, str]:
    kept = source.catalog.values.get(METADATA_VALUE)
    pairs = kept.items() if isinstance(kept, dict) else ()
    return {key: value for key, value in pairs if isinstance(key, str) and isinstance(value, str)}


def _grouped(tensors: Named, most_bytes: int) -> list[Named]:
    groups: list[list[tuple[str, TensorInfo]]] = [[]]
    size = 0
    for name, info in tensors:
        if groups[-1] and size + info.nbytes > most_bytes:
            groups.append([])
            size = 0
        groups[-1].append((name, info))
        size += info.nbytes
    return list(groups)


def _header(tensors: Named, metadata: Mapping[str, str]) -> bytes:
    header: Object = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, info in tensors:
        code = FP4_CODE if is_fp4(info) else _CODES.get(_dtypes.name_of(info.dtype))
        if code is None or name == "__metadata__":
            cause = "safetensors reserves this name" if code else f"safetensors has no {info.dtype}"
            raise refused(cause, tensor=name)
        header[name] = {
            "dtype": code,
            "shape": unpacked_shape(info.shape) if code == FP4_CODE else info.shape,
            "data_offsets": [end, end + info.nbytes],
        }
        end += info.nbytes
    text = dump_json(header)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
