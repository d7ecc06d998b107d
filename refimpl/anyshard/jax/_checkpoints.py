"""The public save, load and Manager."""

from __future__ import annotations

from typing import Any, Unpack

from anyshard._job import collective_load, collective_save
from anyshard._job.background import PendingSave
from anyshard._job.options import ReadOptions, TransformOptions
from anyshard._job.steps import collective_manager
from anyshard._options import WriteOptions, check_keywords, listing_options
from anyshard._storage.locations import Location
from anyshard.jax._framework import JAX
from anyshard.jax._loading import TreeLoad
from anyshard.jax._options import (
    ProcessOptions,
    TreeLoadOptions,
    TreeResumeOptions,
    TreeSaveOptions,
)

_with_save_options = listing_options(TreeSaveOptions, WriteOptions, ProcessOptions)


@_with_save_options
def save(path: Location, tree: Any, **options: Unpack[TreeSaveOptions]) -> str:
    """Save and commit any pytree, and return its save id. Every process calls this."""
    return collective_save.save(JAX, path, tree, options)


@_with_save_options
def save_async(path: Location, tree: Any, **options: Unpack[TreeSaveOptions]) -> PendingSave[str]:
    """As `save`, but return once the arrays are safe on the host. They may then be donated.

    The next save or load waits for this one, and raises its error if no `wait` has.
    """
    return collective_save.save_async(JAX, path, tree, options)


@listing_options(ReadOptions, TransformOptions, ProcessOptions)
def load(path: Location, like: Any = None, **options: Unpack[TreeLoadOptions]) -> Any:
    """Return a new tree from a checkpoint of any sharding. Every process calls this.

    Args:
        like: a tree of arrays, or of ShapeDtypeStructs, whose structure and shardings the result
            gets. It does not change. With none, the result is the saved tree, in NumPy arrays.
    """
    collective_load.load(JAX, path, loading := TreeLoad(like), options)
    return loading.result


class Manager(collective_manager.JobFolders):
    """As `anyshard.Manager`, but every process makes one and calls each method listed here."""

    @_with_save_options
    def save(
        self, step: int, tree: Any, *, metric: Any = None, **options: Unpack[TreeSaveOptions]
    ) -> str:
        """Save as `anyshard.jax.save` does. The first process then prunes, and mirrors.

        Args:
            metric: one number for `keep_best` and `best`. The first process's counts.
        """
        return collective_manager.save_step(JAX, self, step, tree, {**options, "metric": metric})

    @_with_save_options
    def save_async(
        self, step: int, tree: Any, *, metric: Any = None, **options: Unpack[TreeSaveOptions]
    ) -> PendingSave[str]:
        """As `save`, but return early, as `anyshard.jax.save_async` does."""
        given = {**options, "metric": metric}
        return collective_manager.save_step_async(JAX, self, step, tree, given)

    @listing_options(ProcessOptions)
    def should_save(self, **options: Unpack[ProcessOptions]) -> bool:
        """Whether `save_minutes` have passed, or a signal has come to any process.

        Call it after each step. The nth call has the same answer in every process.
        """
        check_keywords(options, ProcessOptions.__annotations__)
        return collective_manager.should_save(JAX, self, options)

    @listing_options(ReadOptions, ProcessOptions)
    def resume(
        self,
        like: Any = None,
        *,
        step: int | None = None,
        fallback: bool = False,
        **options: Unpack[TreeResumeOptions],
    ) -> tuple[int | None, Any]:
        """Return the latest step and its tree, as `load` gives it. If there is none, (None, like).

        Args:
            step: load this one instead. The next save abandons the steps after it.
            fallback: verify the step first, and if it is damaged take the one before it.
        """
        loading = TreeLoad(like)
        found = collective_manager.resume(JAX, self, loading, options, step, fallback)
        return found, loading.result
