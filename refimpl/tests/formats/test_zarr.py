"""The Zarr view and the Zarr export, read by zarr, Dask and TensorStore."""

import asyncio
import pickle

import dask.array
import numpy as np
import pytest
import tensorstore
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype

import anyshard
from anyshard import _dtypes
from support.helpers import (
    arange,
    assert_same,
    data_files,
    random_bits,
    record_reads,
    refused,
    save_rows,
)


@pytest.fixture(params=["view", "export"])
def as_zarr(request, tmp_path):
    def open_group(path, raw=False):
        if request.param == "view":
            return zarr.open_group(anyshard.zarr_view(path, raw=raw), mode="r")
        anyshard.export(
            path, tmp_path / "out", to="zarr", raw=raw, overwrite=True, max_memory="1MiB"
        )
        return zarr.open_group(tmp_path / "out", mode="r")

    return open_group


def test_every_dtype(path, as_zarr):
    tensors = {name: random_bits((5, 3), name) for name in _dtypes.NAMES if name != "bool"}
    save_rows(path, tensors | {"bool": arange(4) > 1}, 2)
    group = as_zarr(path, raw=True)
    assert group["bool"][:].tolist() == [False, False, True, True]
    for name, array in tensors.items():
        assert_same(group[name][:].view(group[name].attrs["dtype"]), array)
    group = as_zarr(path)
    for name, array in tensors.items():
        is_widened = name.startswith(("bfloat", "float8"))
        with np.errstate(invalid="ignore"):
            assert_same(group[name][:], array.astype(np.float32) if is_widened else array)


def test_shapes_with_several_chunks_or_none(path, as_zarr):
    tensors = {
        "tall": arange(1101, 1001),
        "wide": arange(2, 1_100_001),
        "scalar": arange(),
        "empty": arange(0, 3),
    }
    anyshard.save(path, tensors, fsync=False)
    group = as_zarr(path)
    assert group["tall"].nchunks > 1 < group["wide"].nchunks
    for name, array in tensors.items():
        assert_same(np.asarray(group[name][...]), array)
    assert_same(group["tall"][500:600:7, -3], tensors["tall"][500:600:7, -3])


def test_any_name_is_an_array_of_its_own(path, as_zarr):
    names = [
        "a",
        "a/b",
        "a/b/",
        "/a",
        "a//b",
        "..",
        "../x",
        ".",
        "zarr.json",
        "__x",
        "a%",
        "a\\b",
        "é" * 300,
        "c.0",
    ]
    tensors = {name: np.int32([number]) for number, name in enumerate(names)}
    slot = anyshard.Shard(arange(2), parameter="w", slot="m")
    state = {"w": anyshard.Shard(arange(2), aliases=["head"]), "optimizer/w/m": slot}
    anyshard.save(path, tensors | state, fsync=False)
    group = as_zarr(path)
    arrays = [node for _, node in group.members(max_depth=None) if isinstance(node, zarr.Array)]
    found = {array.attrs["name"]: array[:].tolist() for array in arrays}
    shared = {name: [0, 1] for name in ("w", "head", "optimizer/w/m")}
    assert found == {name: array.tolist() for name, array in tensors.items()} | shared
    assert group["head"].attrs["alias_of"] == "w"
    assert group["optimizer"]["w"]["m"].attrs["slot"] == "m"


def test_tensorstore_reads_an_export(path, tmp_path, cli):
    save_rows(path, {"w": arange(7, 3), "old": arange(2)}, 3)
    cli("export", path, tmp_path / "out", "--to", "zarr")
    cli("export", path, tmp_path / "out", "--to", "zarr", "--select", "w", "--overwrite")
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["w", "zarr.json"]
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/out/w/"}
    assert_same(tensorstore.open(spec).result().read().result(), arange(7, 3))


def test_dask_reads_only_what_it_slices(path, monkeypatch):
    weight = arange(4096, 1024)
    save_rows(path, {"w": weight}, 3)
    reads = record_reads(monkeypatch)
    lazy = dask.array.from_zarr(anyshard.zarr_view(path), component="w")
    assert not [key for key, _ in reads if "parameter" in key]
    assert_same(lazy[2000:2010, ::5].compute(), weight[2000:2010, ::5])
    assert sum(size for _, size in reads) < weight.nbytes / 3
    assert lazy.sum().compute() == weight.sum()


def test_a_pickled_view_keeps_to_its_save(path):
    anyshard.save(path, {"w": arange(3)})
    first = pickle.dumps(anyshard.zarr_view(path))
    anyshard.save(path, {"w": arange(4)}, overwrite=True)
    view = anyshard.zarr_view(path)
    assert pickle.loads(pickle.dumps(view)) == view
    assert_same(zarr.open_array(pickle.loads(pickle.dumps(view)), path="w", mode="r")[:], arange(4))
    with refused("conflict"):
        zarr.open_array(pickle.loads(first), path="w", mode="r")


def test_a_view_is_read_only_and_gives_no_fill_values(path):
    save_rows(path, {"w": arange(6)}, 2)
    array = zarr.open_group(anyshard.zarr_view(path), mode="r")["w"]
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    data_files(path, rank=1)[0].unlink()
    with refused("missing_object", "'w'"):
        array[:]


def test_the_rest_of_the_store_interface(path):
    anyshard.save(path, {"g/w": arange(4, dtype=np.uint8)})
    view = anyshard.zarr_view(path)
    ranges = [RangeByteRequest(1, 3), OffsetByteRequest(3), SuffixByteRequest(9)]

    async def use():
        requests = [*(("g/w/c.0", each) for each in ranges), ("g/w/c.1", None)]
        parts = await view.get_partial_values(default_buffer_prototype(), requests)
        return (
            parts,
            [key async for key in view.list()],
            [key async for key in view.list_prefix("g/w")],
        )

    (*parts, absent), keys, some = asyncio.run(use())
    assert [list(part.to_bytes()) for part in parts] == [[1, 2], [3], [0, 1, 2, 3]]
    assert absent is None
    assert keys == ["zarr.json", "g/zarr.json", *some]
    assert some == ["g/w/zarr.json", "g/w/c.0"]
