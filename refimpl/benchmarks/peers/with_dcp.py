"""PyTorch's torch.distributed.checkpoint. Its writer fsyncs, and its reader takes no threads."""

import torch
import torch.distributed.checkpoint as dcp

from peers.contender import TorchContender


class Dcp(TorchContender):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._targets = _as_tensors(self.targets)  # A job has its tensors already.

    def save(self):
        writer = dcp.FileSystemWriter(self.path, thread_count=self.threads)
        dcp.save(self.tensors, storage_writer=writer, no_dist=True)

    def load_into(self, targets, way):
        into = self._targets if targets is self.targets else _as_tensors(targets)
        dcp.load(into, checkpoint_id=self.path, no_dist=True)


def _as_tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
