"""tensorizer, with its hashes checked: a CRC-32 and a SHA-256 of each tensor."""

import os

from tensorizer import TensorDeserializer, TensorSerializer

from peers.contender import TorchContender, copy_stream


class Tensorizer(TorchContender):
    def save(self):
        os.makedirs(self.path)
        serializer = TensorSerializer(self._file(), limit_cpu_concurrency=self.threads)
        serializer.write_state_dict(self.tensors)
        serializer.close()
        self.sync()

    def load_into(self, targets, way):
        """Its `load_into_module` replaces a module's tensors, and fills none."""
        with self._open(lazy_load=True) as opened:
            copy_stream(((name, data) for *_, name, data in opened.read_tensors()), targets)

    def load(self, way):
        with self._open(lazy_load=False) as opened:
            return {name: tensor.detach().numpy() for name, tensor in opened.items()}

    def _file(self):
        return f"{self.path}/model.tensors"

    def _open(self, lazy_load):
        return TensorDeserializer(
            self._file(), "cpu", lazy_load=lazy_load, num_readers=self.threads, verify_hash=True
        )
