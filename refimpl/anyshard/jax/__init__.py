"""Save and load a JAX pytree, however it is sharded. See docs/jax.md."""

from anyshard.jax._checkpoints import Manager, load, save, save_async

__all__ = ["Manager", "load", "save", "save_async"]
