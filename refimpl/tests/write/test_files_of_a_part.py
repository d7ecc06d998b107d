"""How a part's bytes are shared out among files, and when they are sent to the disk."""

from types import SimpleNamespace

import numpy as np
import pytest

import anyshard
from anyshard._documents.catalog import TensorInfo
from anyshard._layout.region import whole
from anyshard._options import MIB, WriteSettings
from anyshard._storage import files, local
from anyshard._storage.store import UPLOAD_BYTES, single_request_bytes
from anyshard._write.packing import Piece, pack
from support.helpers import arange, assert_same, data_files


def packed(mib_by_dtype, upload_bytes=0, **options):
    """Each array's metadata. No data is needed for that."""
    infos = [
        TensorInfo(name, (mib * MIB // np.dtype(name).itemsize,), np.dtype(name), None)
        for name, mib in mib_by_dtype.items()
    ]
    pieces = [Piece(info, whole(info.shape), None) for info in infos]
    store = SimpleNamespace(upload_bytes=upload_bytes)
    return [each.metadata for each in pack(pieces, WriteSettings.of(options), store)]


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_each_thread_gets_as_many_files_and_a_small_array_stays_whole(threads):
    *large, small = packed({"float32": 475, "float16": 950, "int8": 1}, threads=threads)
    assert [each.objects % threads for each in large] == [0, 0]
    assert small.objects == 1


@pytest.mark.parametrize(("mib", "objects"), [(256, 32), (768, 63), (1024, 4), (2048, 8)])
def test_objects_go_to_a_bucket_whole_or_are_few(mib, objects):
    (array,) = packed({"float32": mib}, UPLOAD_BYTES, threads=2)
    stored = array.chunks_per_object * (array.chunk_bytes + 20) + 4
    assert array.objects == objects
    assert (stored <= single_request_bytes(UPLOAD_BYTES)) == (objects > 8)


@pytest.mark.parametrize("fsync", [True, False])
def test_the_disk_starts_on_a_file_before_its_end(path, monkeypatch, fsync):
    begun, start_sync = [], files.start_sync
    monkeypatch.setattr(local, "_SYNC_BYTES", MIB)
    monkeypatch.setattr(files, "start_sync", lambda *a: begun.append(a[1:]) or start_sync(*a))
    anyshard.save(path, {"w": (saved := arange(3 * MIB // 4))}, threads=1, fsync=fsync)
    assert len(data_files(path)) == 1
    assert begun == [(n * MIB, (n + 1) * MIB) for n in range(3 * fsync)]
    assert_same(anyshard.open(path).read("w"), saved)
