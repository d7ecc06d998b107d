"""Each contender's way to save a dict of arrays and to load it back, in one process.

A contender takes (path, state, targets, threads) and returns its `save` and `load`. `save` ends
with the data durable. `load` returns the arrays: `targets` filled in place where the library can
do that, and otherwise new ones.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import safetensors.numpy
import tensorstore
import torch
import torch.distributed.checkpoint as dcp
import zarr
from harness import plain_read, plain_write

import anyshard


def sync_tree(path):
    """For the libraries that do not fsync."""
    for folder, _, names in os.walk(path):
        for name in [*names, "."]:
            descriptor = os.open(os.path.join(folder, name), os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)


def with_plain_io(path, state, targets, threads):
    def load():
        plain_read(path, targets.values(), threads)
        return targets

    return lambda: plain_write(path, state.values(), threads), load


def with_anyshard(path, state, targets, threads):
    def load():
        anyshard.open(path, threads=threads).load_into(targets)
        return targets

    return lambda: anyshard.save(path, state, threads=threads), load


def with_dcp(path, state, targets, threads):
    tensors, into = ({k: torch.from_numpy(v) for k, v in each.items()} for each in (state, targets))

    def save():
        writer = dcp.FileSystemWriter(path, thread_count=threads)
        dcp.save(tensors, storage_writer=writer, no_dist=True)

    def load():
        dcp.load(into, checkpoint_id=path, no_dist=True)
        return targets

    return save, load


def with_safetensors(path, state, targets, threads):
    """One file per thread, as a sharded Hugging Face model has."""
    names = sorted(state, key=lambda name: -state[name].nbytes)
    files = {f"{path}/{n}.safetensors": names[n::threads] for n in range(threads)}

    def write(file):
        safetensors.numpy.save_file({name: state[name] for name in files[file]}, file)

    def save():
        os.makedirs(path)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(write, files))
        sync_tree(path)

    def load():
        with ThreadPoolExecutor(threads) as pool:
            return {
                k: v
                for each in pool.map(safetensors.numpy.load_file, files)
                for k, v in each.items()
            }

    return save, load


def with_tensorstore(path, state, targets, threads):
    """Zarr v3 on OCDBT in one transaction, as Orbax writes, but with no compression."""

    def open_all(**options):
        limits = {f"{kind}_concurrency": {"limit": threads} for kind in ("data_copy", "file_io")}
        context = tensorstore.Context(limits)
        opening = {}
        for number, (name, array) in enumerate(state.items()):
            store = {"driver": "ocdbt", "base": f"file://{path}", "path": f"{number}/"}
            spec = {"driver": "zarr3", "kvstore": store}
            if options:
                grid = {"name": "regular", "configuration": {"chunk_shape": array.shape}}
                spec["metadata"] = {
                    "shape": array.shape,
                    "data_type": array.dtype.name,
                    "chunk_grid": grid,
                }
            opening[name] = tensorstore.open(spec, context=context, **options)
        return {name: future.result() for name, future in opening.items()}

    def save():
        with tensorstore.Transaction(atomic=True) as transaction:
            for name, array in open_all(create=True, transaction=transaction).items():
                array.write(state[name], can_reference_source_data_indefinitely=True).result()

    def load():
        reading = {name: array.read() for name, array in open_all().items()}
        return {name: future.result() for name, future in reading.items()}

    return save, load


def with_zarr_python(path, state, targets, threads):
    """One uncompressed array per tensor, in one chunk."""
    numbers = {name: str(number) for number, name in enumerate(state)}

    def write(name):
        array = state[name]
        zarr.create_array(
            f"{path}/{numbers[name]}", data=array, chunks=array.shape, compressors=None
        )

    def read(name):
        return zarr.open_array(f"{path}/{numbers[name]}", mode="r")[...]

    def save():
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(write, state))
        sync_tree(path)

    def load():
        with ThreadPoolExecutor(threads) as pool:
            return dict(zip(state, pool.map(read, state), strict=True))

    return save, load


CONTENDERS = {
    "writev/readv": with_plain_io,
    "anyshard": with_anyshard,
    "DCP": with_dcp,
    "safetensors": with_safetensors,
    "TensorStore": with_tensorstore,
    "zarr-python": with_zarr_python,
}
