"""Run:ai Model Streamer, which only reads. It is given the files that safetensors writes."""

import logging
import os
from unittest import mock

from runai_model_streamer import SafetensorsStreamer

from peers.contender import copy_stream
from peers.with_safetensors import Safetensors

logging.getLogger("runai_model_streamer").setLevel(logging.WARNING)


class RunaiStreamer(Safetensors):
    ways = ("buffered",)
    cold_ways = ("direct I/O, its own depth",)  # Its default.
    has_writer = False

    def load_into(self, targets, way):
        # A small ring of buffers that it reuses, so that it takes little fresh memory.
        ring = 2 * max(32 << 20, *(array.nbytes for array in targets.values())) + (16 << 20)
        settings = {"MEMORY_LIMIT": ring, "RING_BUFFERS": 2}
        copy_stream(self._stream(way, settings, owned=False), targets)

    def load(self, way):
        return {name: tensor.numpy() for name, tensor in self._stream(way, {}, owned=True)}

    def _stream(self, way, settings, owned):
        if way == "buffered":
            settings = settings | {"FS_STRATEGY": "sync_buffered", "CONCURRENCY": self.threads}
        variables = {f"RUNAI_STREAMER_{name}": str(value) for name, value in settings.items()}
        with mock.patch.dict(os.environ, variables), SafetensorsStreamer() as streamer:
            streamer.stream_files(list(self.files), owned=owned)
            yield from streamer.get_tensors()
