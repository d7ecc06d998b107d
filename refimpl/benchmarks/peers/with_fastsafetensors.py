"""fastsafetensors on the CPU, with its own writer. It is made for GPUs, and fills no array."""

import os
from glob import glob
from unittest import mock

from fastsafetensors import ParallelLoader, ParallelSaver, SafeTensorsFileLoader

from peers.contender import TorchContender, copy_stream

_OWN_THREADS = 16
_BLOCK = 64 << 20  # By default a whole file is one block, and so has one thread.


class FastSafetensors(TorchContender):
    ways = ("buffered",)
    cold_ways = ("direct I/O", "direct I/O, its own 16 threads")

    def save(self):
        os.makedirs(self.path)
        saver = ParallelSaver(num_shards=self.threads, num_threads=self.threads, fsync=True)
        saver.save(self.tensors, f"{self.path}/model")

    def load_into(self, targets, way):
        largest = max(array.nbytes for array in targets.values())
        with self._settings(way):
            loader = ParallelLoader(
                None,
                self._files(),
                use_tqdm_on_load=False,
                max_batch_bytes=max(largest, _BLOCK),
                accumulate_resident=False,
                borrowed_tensors=True,
                **self._options(way),
            )
            copy_stream(loader.iterate_weights(), targets)
            loader.close()

    def load(self, way):
        with self._settings(way):
            loader = SafeTensorsFileLoader(None, **self._options(way))
            loader.add_filenames({0: self._files()})
            buffers = loader.copy_files_to_device(max_copy_block_size=_BLOCK)
            arrays = {name: buffers.get_tensor(name).numpy() for name in loader.get_keys()}
            buffers.close()
            loader.close()
        return arrays

    def _files(self):
        return sorted(glob(f"{self.path}/*.safetensors"))

    def _options(self, way):
        threads = _OWN_THREADS if "own" in way else self.threads
        return {"device": "cpu", "nogds": True, "max_threads": threads}

    def _settings(self, way):
        return mock.patch.dict(os.environ, FASTSAFETENSORS_ODIRECT=str(int("direct" in way)))
