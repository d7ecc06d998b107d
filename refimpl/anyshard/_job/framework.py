"""All that the ranks' shared save and load need to know of a framework.

An adapter implements these protocols, and `team.KeyValueStore`. The rest of this package is then
its `save`, `save_async`, `load` and `Manager`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from anyshard._documents.catalog import Optimizer
from anyshard._errors import Advice
from anyshard._formats.huggingface.repacking import Repacking
from anyshard._job.job_names import JobNames
from anyshard._job.load_plan import LoadPlan
from anyshard._job.team import Team
from anyshard._read.fill import Fill
from anyshard._state.shards import Shard, State
from anyshard._state.snapshot import SnapshotBuffer

AnyTeam = TypeVar("AnyTeam", bound=Team)
Options = Mapping[str, Any]  # the keyword arguments of the adapter's public function


class Described(NamedTuple):
    """What one member of a team writes, as the arguments of `save_part`.

    A member is one rank of the checkpoint, unless `by_device` gives it several in place of
    `shards`. Each of `device_count` ranks is then some member's.
    """

    shards: dict[str, Shard | list[Shard]]
    optimizers: dict[str, Optimizer]
    values: dict[str, Any]
    rank_values: dict[str, Any]
    by_device: Mapping[int, dict[str, Shard | list[Shard]]] | None = None
    device_count: int = 0

    def states(self, member: int) -> Mapping[int, dict[str, Shard | list[Shard]]]:
        return self.by_device or {member: self.shards}


class Description(Protocol):
    """One rank's state at the moment of a save. Only its making reads the live objects."""

    def snapshot(
        self, buffer: SnapshotBuffer, threads: int, skipped: Container[str]
    ) -> Callable[[], None]:
        """Replace its arrays with copies, and return what is left of that for the background."""

    def started(self) -> None:
        """The background save is under way, so what `snapshot` returned is sure to run."""

    def agree(self) -> Described:
        """Meet the other ranks, to learn who else holds each tensor. On any thread."""


class Framework(Protocol[AnyTeam]):
    package: str  # where users find its functions
    advice: Advice  # how to mend each kind of finding, in this framework's terms
    own_save_options: frozenset[str]  # the keywords that only `team` and `describe` read
    load_options: frozenset[str]  # all that its load takes

    def team(self, operation: str, options: Options) -> AnyTeam: ...

    def describe(self, team: AnyTeam, state: Any, options: Options) -> Description: ...

    def config_in(self, state: Any) -> Mapping[str, Any] | None:
        """That of the state's model, if it has one, for a transform's sizes."""

    def repacking(self, state: Any, names: JobNames, *, is_transformed: bool) -> Repacking:
        """How the library of this rank's models would convert the saved tensors, if at all."""

    def plan_load(self, team: AnyTeam, state: Any, plan: LoadPlan) -> State:
        """Add the state's targets to `plan`, and give each as a Shard. Nothing changes yet."""

    def share_reading(self, team: AnyTeam, plan: LoadPlan, options: Options) -> Fill:
        """How to fill the targets: by `_read.fill.fill`, or by that of an `Exchange`.

        This must meet the other ranks: it is their last chance to call the load off.
        """

    def arrays_in(self, state: Any) -> Iterable[tuple[str, Any]]:
        """This rank's arrays by name, found without running any of the job's code."""
