"""Orbax on NumPy arrays, with OCDBT and no compression. It takes no threads, and fills no array."""

import jax
import orbax.checkpoint as ocp

from peers.contender import Contender

jax.config.update("jax_platforms", "cpu")  # Or JAX would look for accelerators.


class Orbax(Contender):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        jax.devices()  # A job has started JAX before its first save.
        self._checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))

    def save(self):
        self._checkpointer.save(self.path, self.state)
        self.sync()

    def load(self, way):
        return self._checkpointer.restore(self.path)
