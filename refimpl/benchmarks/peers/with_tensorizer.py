"""tensorizer, with its hashes checked: a CRC-32 and a SHA-256 of each tensor."""

import os

from tensorizer import TensorDeserializer, TensorSerializer

from peers.contender import TorchContender, copy_stream

_TENSORS_PER_FILE = 1000  # A file has 256 KiB for their descriptions.


class Tensorizer(TorchContender):
    def save(self):
        os.makedirs(self.path)
        named = list(self.tensors.items())
        for start, file in self._files():
            serializer = TensorSerializer(file, limit_cpu_concurrency=self.threads)
            serializer.write_state_dict(dict(named[start : start + _TENSORS_PER_FILE]))
            serializer.close()
        self.sync()

    def load_into(self, targets, way):
        """Its `load_into_module` replaces a module's tensors, and fills none."""
        each = (found for opened in self._opened(lazy_load=True) for found in opened.read_tensors())
        copy_stream(((name, data) for *_, name, data in each), targets)

    def load(self, way):
        each = (found for opened in self._opened(lazy_load=False) for found in opened.items())
        return {name: tensor.detach().numpy() for name, tensor in each}

    def _files(self):
        starts = range(0, len(self.state), _TENSORS_PER_FILE)
        return [(start, f"{self.path}/{start}.tensors") for start in starts]

    def _opened(self, lazy_load):
        options = {"lazy_load": lazy_load, "num_readers": self.threads, "verify_hash": True}
        for _, file in self._files():
            with TensorDeserializer(file, "cpu", **options) as opened:
                yield opened
