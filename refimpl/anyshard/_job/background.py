"""Saves that return after a snapshot, and write while the caller goes on."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, Self, TypeVar, Unpack

from anyshard._documents.catalog import as_names
from anyshard._errors import log
from anyshard._options import WriteOptions, listing_options
from anyshard._state.shards import State
from anyshard._state.snapshot import SnapshotBuffer, copy_of
from anyshard._storage.locations import Location, open_store
from anyshard._threads import thread_count
from anyshard._write.part_writer import Receipt
from anyshard._write.prepare import Optimizers
from anyshard._write.save import save, save_part

Result = TypeVar("Result")


class PartOptions(WriteOptions, total=False):
    """The optional arguments of `anyshard.save_part`.

    optimizers: an Optimizer, or several by name, as far as this rank knows them.
    values: values that all ranks agree on, such as the step.
    rank_values: values of this rank alone, such as its RNG state.
    """

    optimizers: Optimizers | None
    values: Mapping[str, Any] | None
    rank_values: Mapping[str, Any] | None


class SaveOptions(PartOptions, total=False):
    """The optional arguments of `anyshard.save`.

    base: a checkpoint that supplies the tensors that this one leaves out.
    inherit: the names that `base` supplies. By default, all but optimizer state and gradients.
    overwrite: replace the checkpoint at the path. It stays whole until the new one is.
    """

    base: Location | None
    inherit: Iterable[str] | None
    overwrite: bool


def absolute_location(path: Location) -> str:
    """The same place, whatever the working directory has become when the save runs."""
    return open_store(path).location


class PendingSave(Generic[Result]):
    """A save that is being written. The interpreter does not exit before it has ended."""

    def __init__(self, write: Callable[[], Result]) -> None:
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._reported = False
        self._claim = threading.Lock()
        thread = threading.Thread(
            target=self._run, args=[write], name="anyshard-save", daemon=False
        )
        try:
            thread.start()
        except BaseException:  # After Ctrl-C no one knows of this save, and its buffer is reused.
            if not self._claim.acquire(blocking=False):
                self._ended.wait()
            raise

    def done(self) -> bool:
        """Whether the save has ended, well or badly."""
        return self._ended.is_set()

    def wait(self, timeout: float | None = None) -> Result:
        """Return or raise what the blocking save would have.

        Raises TimeoutError, and lets the save go on, if it needs more than `timeout` seconds.
        """
        if not self._ended.wait(timeout):
            raise TimeoutError(f"the save is still being written after {timeout} s")
        if self._error is not None:
            self._reported = True
            raise self._error
        return self._result

    def _run(self, write: Callable[[], Result]) -> None:
        time.sleep(0.001)  # Or the caller, still in `Thread.start`, would wait 5 ms for the GIL.
        if not self._claim.acquire(blocking=False):
            return
        try:
            self._result = write()
        except BaseException as error:
            self._error = error
            log.error("a background save failed: %s", error)  # No one may ever wait for it.
        finally:
            self._ended.set()


class AsyncSaver:
    """Saves in the background, one at a time, from a host buffer that it reuses.

    Each call first waits for the save before it. If that one failed and no `wait` has said so, the
    call raises its error and saves nothing.
    """

    def __init__(self) -> None:
        self._buffer = SnapshotBuffer()
        self._pending: PendingSave[Any] | None = None
        self._process, self._lock = os.getpid(), threading.RLock()

    @listing_options(SaveOptions, PartOptions, WriteOptions)
    def save(
        self, path: Location, state: State, **options: Unpack[SaveOptions]
    ) -> PendingSave[str]:
        """As `anyshard.save`. The arrays and values may change as soon as this returns."""
        return self._save_with(partial(save, absolute_location(path)), state, options)

    @listing_options(PartOptions, WriteOptions)
    def save_part(
        self,
        path: Location,
        state: State,
        *,
        rank: int,
        world_size: int,
        save_id: str,
        spread_replicas: bool = True,
        **options: Unpack[PartOptions],
    ) -> PendingSave[Receipt]:
        """As `anyshard.save_part`. Commit once every rank's `wait` has returned."""
        write = partial(
            save_part,
            absolute_location(path),
            rank=rank,
            world_size=world_size,
            save_id=save_id,
            spread_replicas=spread_replicas,
        )
        return self._save_with(write, state, options)

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error unless that has been raised before."""
        with self._alone():
            if self._pending is not None:
                self._pending._ended.wait()  # If this is interrupted, the buffer is still in use.
                pending, self._pending = self._pending, None
                if not pending._reported:
                    pending.wait()

    def close(self) -> None:
        """Wait, and free the buffer. A later save makes a new one."""
        with self._alone():
            try:
                self.wait()
            finally:
                self._buffer.release()

    def _save_with(
        self, write: Callable[..., Result], state: State, given: Mapping[str, Any]
    ) -> PendingSave[Result]:
        options = copy_of(given)
        if options.get("base") is not None:
            options["base"] = absolute_location(options["base"])
        if options.get("inherit") is not None:
            options["inherit"] = as_names(options["inherit"], "an inherited name")
        threads = thread_count(options.get("threads"))
        return self._start(
            lambda buffer: partial(write, buffer.copy_state(state, threads), **options)
        )

    def _start(
        self, snapshot: Callable[[SnapshotBuffer], Callable[[], Result]]
    ) -> PendingSave[Result]:
        """`snapshot` fills the buffer, and returns the work for the background."""
        with self._alone():
            self.wait()
            self._pending = pending = PendingSave(snapshot(self._buffer))
        return pending

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Another thread's snapshot would overwrite one that is being written."""
        if self._process != os.getpid():  # After a fork, the parent's save would never end here.
            self._process, self._lock, self._pending = os.getpid(), threading.RLock(), None
        with self._lock:
            yield

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
