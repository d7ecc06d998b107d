"""`validate` checks every document, and `verify` every byte. Both go on after a fault."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import NamedTuple

from anyshard._devices.host import Scratch
from anyshard._documents.catalog import Explicit, TensorInfo
from anyshard._documents.index import StoredPiece
from anyshard._errors import Code, Error, list_some
from anyshard._layout.holders import replica_number
from anyshard._layout.integers import Shape, ceil_div
from anyshard._layout.layout import Layout
from anyshard._layout.region import Region
from anyshard._layout.view import view_on_rank
from anyshard._options import BATCH_BYTES, Meter, Progress
from anyshard._read.documents import read_declaration
from anyshard._read.part_reader import PartReader
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import Location, open_store
from anyshard._storage.objects import ArrayReader, DamagedChunk
from anyshard._storage.overlap import Lookup, ask_together
from anyshard._storage.store import reading_threads
from anyshard._threads import map_threads, share_out
from anyshard._tools.tasks import PinnedSave, check_executor, rank_shares, run_tasks


def validate(path: Location, *, base: Location | None = None) -> None:
    """Check every document and index against the spec, and read no tensor data.

    Raises an Error whose `problems` lists each fault.
    """
    findings = _Findings()
    audits = _audits(path, base, findings)
    for audit in audits:
        audit.check_parts(audit.ranks)
    findings.conclude()


def verify(
    path: Location,
    *,
    base: Location | None = None,
    threads: int | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> None:
    """Check the documents, and every stored byte against its checksum, a delta's bases included.

    Raises an Error whose `problems` names each damaged tensor.

    Args:
        executor: check the parts as its tasks, each with `threads` threads. Its workers must see
            the checkpoint at the same path.
    """
    check_executor(executor)
    findings = _Findings()
    audits = _audits(path, base, findings)
    if executor is None:
        for audit in audits:
            audit.check_parts(audit.ranks)
        meter = Meter(progress, sum(audit.stored_bytes for audit in audits))
        for audit in audits:
            audit.check_data(threads, meter)
    else:
        saves = [(PinnedSave.of(audit.reader), len(audit.ranks)) for audit in audits]
        tasks = [
            _VerifyTask(save, each, threads) for save, ranks in saves for each in rank_shares(ranks)
        ]
        infos = [info for audit in audits for info in audit.reader.catalog.tensors.values()]
        total = sum(info.nbytes for info in infos if info.layout is not None)
        for problems in run_tasks(executor, _run, tasks, Meter(progress, total), total):
            for problem in problems:
                findings.note(problem)
    findings.conclude()


def faults_of(
    reader: SaveReader, threads: int | None, meter: Meter, parts: slice = slice(None)
) -> list[Error]:
    """All that is wrong with one save, or with some of its parts, leaving its base aside."""
    findings = _Findings()
    audit = _Audit(reader, findings)
    audit.check_explicit_regions()
    audit.check_parts(audit.ranks[parts])
    audit.check_data(threads, meter)
    return list(findings.problems.values())


class _VerifyTask(NamedTuple):
    save: PinnedSave
    ranks: range
    threads: int | None


def _run(task: _VerifyTask) -> list[Error]:
    findings = _Findings()
    audit = _Audit(task.save.open(), findings)
    audit.check_parts(task.ranks)
    audit.check_data(task.threads, Meter())
    return list(findings.problems.values())


def _audits(path: Location, base: Location | None, findings: _Findings) -> list[_Audit]:
    """The checkpoint and its bases, with what spans their parts already checked."""
    reader = SaveReader(open_store(path), base=base)
    reader.look_for_newer_save()
    audits, needed = [], list(reader.catalog.tensors)
    try:
        for link in reader.chain():
            audits.append(_Audit(link, findings))
            needed = list(filter(link.manifest.needs_base, needed))
    except Error as error:
        findings.note(error, needed if error.tensor is None else ())
    for audit in audits:
        audit.check_explicit_regions()
    return audits


class _Findings:
    def __init__(self) -> None:
        self.problems: dict[tuple[str | None, str | None, Code], Error] = {}

    def note(self, error: Error, tensors: Iterable[str] = ()) -> None:
        names: list[str | None] = list(tensors)
        for tensor in names or [error.tensor]:
            noted = Error(error.code, error.cause, tensor=tensor, file=error.file)
            self.problems.setdefault((tensor, error.file, error.code), noted)

    @contextmanager
    def noting(self, *tensors: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.note(error, tensors)

    def conclude(self) -> None:
        if not self.problems:
            return
        # A file's fault is listed under each tensor that it affects, or else by itself.
        with_tensors = {(file, code) for tensor, file, code in self.problems if tensor is not None}
        problems = [
            error
            for (tensor, file, code), error in self.problems.items()
            if tensor is not None or (file, code) not in with_tensors
        ]
        problems.sort(key=lambda each: (each.tensor is None, each.tensor or "", each.file or ""))
        first = problems[0]
        others = dict.fromkeys(
            each.tensor for each in problems if each.tensor not in (None, first.tensor)
        )
        also = f" (also damaged: {list_some(map(repr, others))})" if others else ""
        error = Error(first.code, first.cause + also, tensor=first.tensor, file=first.file)
        error.problems = tuple(problems)
        raise error


class _TensorChunks(NamedTuple):
    tensor: str
    chunks: range


class _Audit:
    """The checks of one save. Those of a rank need no other rank's part."""

    def __init__(self, reader: SaveReader, findings: _Findings) -> None:
        self.reader = reader
        self.ranks = range(reader.catalog.world_size)
        self._findings = findings
        self._extents: dict[ArrayReader, list[_TensorChunks]] = {}
        self._declarations: set[str] = set()
        self._explicit: defaultdict[Explicit, list[TensorInfo]] = defaultdict(list)
        # Thousands of tensors differ only in their names, and so have the same regions.
        self._alike: defaultdict[tuple[Shape, Layout, int], list[TensorInfo]] = defaultdict(list)
        self._lost: set[tuple[Shape, Layout, int]] = set()
        for info in reader.catalog.tensors.values():
            if isinstance(info.layout, Explicit):
                self._explicit[info.layout].append(info)
            elif info.layout is not None and info.size:
                self._alike[info.shape, info.layout, info.replica].append(info)

    @property
    def stored_bytes(self) -> int:
        return sum(array.metadata.chunks * array.metadata.chunk_bytes for array in self._extents)

    def check_explicit_regions(self) -> None:
        for infos in self._explicit.values():
            for info in infos:
                with self._findings.noting(info.name):
                    self.reader.explicit_pieces(info)

    def check_parts(self, ranks: range) -> None:
        explicit: defaultdict[int, list[TensorInfo]] = defaultdict(list)
        for layout, infos in self._explicit.items():
            for rank in filter(ranks.__contains__, layout.ranks):
                explicit[rank] += infos
        opened = map_threads(self._open, ranks, self.reader.store.lookups)
        for rank, part in zip(ranks, opened, strict=True):
            if isinstance(part, Error):
                self._note_lost_part(rank, part)
            else:
                self._check_part(part, explicit[rank])

    def check_data(self, threads: int | None, meter: Meter) -> None:
        jobs = []
        for array in self._extents:
            step = max(BATCH_BYTES // array.metadata.chunk_bytes, 1)
            for chunks in map(array.metadata.chunks_in, range(array.metadata.objects)):
                jobs += [(array, chunks[at : at + step]) for at in range(0, len(chunks), step)]

        def worker(taken: Iterator[tuple[ArrayReader, range]]) -> None:
            scratch = Scratch()
            for array, chunks in taken:
                self._check_chunks(array, chunks, scratch)
                meter.advance(len(chunks) * array.metadata.chunk_bytes)

        # All shard indexes first, or the threads that share an object would all wait for its.
        objects = [(each, n) for each in self._extents for n in range(each.metadata.objects)]
        ask_together(self.reader.store, [Lookup(array.open, number) for array, number in objects])
        share_out(jobs, worker, reading_threads(self.reader.store, threads))

    def _open(self, rank: int) -> PartReader | Error:
        """Fetch a part's documents. The Error is one that costs every piece of the part."""
        try:
            part = self.reader.part(rank)
            documents, unused = Lookup(part.fetch_documents), Lookup(part.check_index_metadata)
            ask_together(self.reader.store, [documents, unused])
            documents.answer()
        except Error as error:
            return Error(error.code, error.cause, file=error.file)
        with self._findings.noting():
            unused.answer()
        for number in range(len(part.part.arrays)):
            with self._findings.noting():
                self._extents.setdefault(part.array(number), [])
        return part

    def _note_lost_part(self, rank: int, error: Error) -> None:
        """Name each tensor for the first lost part only, or a bare manifest could fill memory."""
        self._findings.note(error)
        for kind, infos in self._alike.items():
            if kind not in self._lost and _stored_region(*kind, rank):
                self._lost.add(kind)
                self._findings.note(error, [info.name for info in infos])

    def _check_part(self, part: PartReader, explicit: list[TensorInfo]) -> None:
        rank, findings = part.part.rank, self._findings
        expected = {info.name for info in explicit}
        for kind, infos in self._alike.items():
            if region := _stored_region(*kind, rank):
                for info in infos:
                    expected.add(info.name)
                    try:
                        self._add_extent(part, info, self.reader.stored_piece(info, rank, region))
                    except Error as error:
                        findings.note(error, [info.name])
        for info in explicit:
            with findings.noting(info.name):
                for piece in part.pieces(info):
                    self._add_extent(part, info, piece)
        for name in part.part.pieces:
            if name not in expected:  # IDX-3, IDX-4
                code = (
                    Code.OVERLAP if name in self.reader.catalog.tensors else Code.INVALID_DOCUMENT
                )
                cause = f"rank {rank} stores a piece that the manifest does not give it"
                findings.note(Error(code, cause, file=part.index_file), [name])
        if part.part.declaration not in self._declarations:
            self._declarations.add(part.part.declaration)
            with findings.noting():
                read_declaration(self.reader.store, part.part.save_id, part.part.declaration)

    def _add_extent(self, part: PartReader, info: TensorInfo, piece: StoredPiece) -> None:
        array = part.array_of(piece)
        length = array.metadata.chunk_length
        chunks = range(piece.offset // length, ceil_div(piece.offset + piece.region.size, length))
        self._extents.setdefault(array, []).append(_TensorChunks(info.name, chunks))

    def _check_chunks(self, array: ArrayReader, chunks: range, scratch: Scratch) -> None:
        metadata = array.metadata
        while chunks:
            data = scratch.take(len(chunks) * metadata.chunk_bytes)
            try:
                array.read(chunks, [data.data], verify=True)
            except Error as error:
                bad = (
                    range(error.chunk, error.chunk + 1)
                    if isinstance(error, DamagedChunk)
                    else chunks
                )
                extents = self._extents[array]
                self._findings.note(error, [name for name, held in extents if _meet(held, bad)])
                chunks = range(bad.stop, chunks.stop)
                continue
            end = metadata.length * metadata.dtype.itemsize - chunks.start * metadata.chunk_bytes
            if data[end:].any():  # ARR-3
                cause = "the last chunk is not padded with zeros"
                self._findings.note(Error(Code.CORRUPT, cause, file=array.locate(chunks[-1])))
            return


def _stored_region(shape: Shape, layout: Layout, replica: int, rank: int) -> Region | None:
    if replica_number(layout, rank) != replica:
        return None
    region = view_on_rank(shape, layout, rank).region
    return region if region.size else None


def _meet(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop
