"""An open checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Self

from anyshard._devices import intake
from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, Optimizer, TensorInfo
from anyshard._documents.conventions import Quantized, quantized_weights
from anyshard._documents.tags import without_notes
from anyshard._errors import Error, blame
from anyshard._layout.layout import Layout, Mesh
from anyshard._options import Progress
from anyshard._read.fill import fill, read_staged
from anyshard._read.gradients import saved_norm
from anyshard._read.loader import Loader
from anyshard._read.new_elements import keeping_new_elements
from anyshard._state.deliver import deliver_staged
from anyshard._state.matching import LoadReport, Matching, Wanted, name_faults, require_match
from anyshard._state.names import Rename, SavedNames, report_idle_renames, require_tensor
from anyshard._state.resolve import view_of
from anyshard._state.shards import State


class _Tensors(Mapping[str, TensorInfo]):
    """Lists each tensor once, and finds it by its aliases too."""

    def __init__(self, catalog: Catalog, path: str) -> None:
        self._catalog = catalog
        self._path = path

    def __getitem__(self, name: str) -> TensorInfo:
        return require_tensor(self._catalog, name, self._path)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._catalog.find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.tensors)

    def __len__(self) -> int:
        return len(self._catalog.tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors>"


class Checkpoint:
    """One committed save, from `anyshard.open`. It holds no file open between calls.

    Attributes:
        path: where it is, as an absolute path or a URL.
        id: the save's id. If the path is overwritten, reads fail; they never see the new save.
        world_size: how many ranks the tensors are laid out over.
        tensors: a TensorInfo by name or alias.
        optimizers: an Optimizer by name.
        values: the values that all ranks shared.
        value_ranks: how many ranks saved values of their own, or 0 if none did.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self._source = loader, loader.source
        self._catalog = catalog = loader.source.catalog
        self.path: str = loader.path
        self.id: str = loader.id
        self.world_size: int = catalog.world_size
        self.tensors: Mapping[str, TensorInfo] = _Tensors(catalog, loader.path)
        self.optimizers: Mapping[str, Optimizer] = catalog.optimizers
        self.values: Mapping[str, Any] = without_notes(catalog.values)
        self.value_ranks: int = catalog.value_ranks

    def read(
        self,
        name: str,
        *,
        layout: Layout | Mesh | None = None,
        rank: int | None = None,
        region: Any = None,
        device: str = "cpu",
        reduce: bool = False,
    ) -> Any:
        """A new array: the whole tensor, what `rank` holds of it in `layout`, or a region of it.

        A region is a Region, or slices as in `numpy.s_[2:4, :]`. Every dimension is kept.
        With `reduce`, the tensor is the sum or mean of an unreduced gradient's rows.
        """
        info = self.tensors[name]
        reduced = reduce and info.reduction is not None
        with blame(tensor=name):
            view = view_of(info.shape[1:] if reduced else info.shape, layout, region, rank)
            array, memory = intake.device_named(device).empty(view.shape, info.dtype)
        try:
            fill(
                self._source, [Wanted(name, info, view, memory, reduced)], [], self._loader.fetch()
            )
        except Error as error:
            error.touched = ()  # The caller never had the array.
            raise
        return array

    def load_into(
        self,
        state: State,
        *,
        rank: int | None = None,
        strict: bool = True,
        partial: bool = False,
        rename: Rename | None = None,
        cast: bool = False,
        reduce: bool = False,
        atomic: bool = False,
        progress: Progress | None = None,
    ) -> LoadReport:
        """Fill the arrays of `state` in place. Names, shapes and dtypes are all checked first.

        Args:
            state: arrays, Shards and FlatShards by name, in any layouts.
            rank: the loading rank, which sharded targets need.
            strict: refuse targets that were not saved, and saved tensors that have no target.
            partial: allow saved tensors that have no target, as a pipeline stage must.
            rename: from a target's name to its name in the checkpoint: a dict or a function.
            cast: convert where a target's dtype is not the saved one.
            reduce: give the targets of unreduced gradients the sum or mean of their rows.
            atomic: change nothing unless every byte has been read and verified. This holds a
                second copy of the targets on the host.
        """
        matching = self._match(state, rank, rename, cast, reduce)
        report = matching.report(self.tensors)
        require_match(report, matching.problems, strict=strict, partial=partial, file=self.path)
        if atomic:
            with keeping_new_elements(self._source, matching.wanted):
                staged = read_staged(self._source, matching.wanted, self._loader.fetch(progress))
                deliver_staged(staged, matching.padding)
        else:
            self._loader.fill(matching.wanted, matching.padding, progress)
        return report

    def check(
        self,
        state: State,
        *,
        rank: int | None = None,
        partial: bool = False,
        rename: Rename | None = None,
        cast: bool = False,
        reduce: bool = False,
    ) -> list[Error]:
        """Every way in which a prepared state differs from what was saved. Nothing is changed.

        That is all that would stop a strict `load_into` with these arguments, and also the
        trainability and the ties of Shards that declare them.
        """
        matching = self._match(state, rank, rename, cast, reduce)
        return [
            *matching.problems,
            *matching.remarks,
            *name_faults(matching.report(self.tensors), partial),
        ]

    def slots(self, parameter: str, optimizer: str = DEFAULT_OPTIMIZER) -> dict[str, TensorInfo]:
        """The optimizer's tensors for a parameter, by slot. Empty if it never had any."""
        owners = SavedNames(self._catalog).owners([parameter])
        found = (self._catalog.slots.get((optimizer, name), {}) for name in reversed(owners))
        return {slot: info for slots in found for slot, info in slots.items()}

    @cached_property
    def quantized(self) -> Mapping[str, tuple[Quantized, Mapping[str, TensorInfo]]]:
        """By name, each quantized weight and its tensors by component."""
        return quantized_weights(self._catalog.tensors.values())

    def gradient_norm(self) -> float:
        """The L2 norm of all pending gradients together, reduced, and with their loss scale."""
        return saved_norm(self._source, self._loader.fetch())

    def rank_values(
        self, rank: int, world_size: int, *, policy: str | None = None
    ) -> Mapping[str, Any]:
        """The per-rank values for `rank` of a job of `world_size` ranks.

        `rank_values(r, ckpt.value_ranks)` gives what rank r saved. Any other size needs a policy:
        "cycle" gives rank r the values of saved rank `r % value_ranks`, and "fresh" gives none.
        """
        return self._loader.rank_values(rank, world_size, policy) or {}

    def _match(
        self, state: State, rank: int | None, rename: Rename | None, cast: bool, reduce: bool
    ) -> Matching:
        matching = Matching(rank, cast=cast or False, reduce=reduce)
        matching.add_state(state, names := SavedNames(self._catalog, rename))
        report_idle_renames(key for key, matched in names.rename_keys().items() if not matched)
        self._loader.check_twins(matching)
        return matching

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {len(self.tensors)} tensors, {self.world_size} ranks>"
