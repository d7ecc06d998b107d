"""Saved values, with their tensors, as the job's own objects."""

from __future__ import annotations

from collections.abc import Container
from functools import cached_property
from typing import Any

from torch.distributed.tensor import DTensor

from anyshard._documents.tags import FROM_TORCH, KEY_ATTRIBUTE, TreePath, origin_of
from anyshard._errors import Code, Error, log
from anyshard._job.imported_values import Retagger
from anyshard._job.job_names import SavedTensor
from anyshard._job.load_plan import ABSENT
from anyshard._job.rebuilding import LiveTree
from anyshard._job.saved_trees import saved_tree, with_optimizers
from anyshard._state.names import require_tensor
from anyshard.torch._live.entries import join_name
from anyshard.torch._live.placements import is_dense, is_tensor
from anyshard.torch._live.values import from_value
from anyshard.torch._loading.targets import Targets


class SavedValues:
    def __init__(self, targets: Targets) -> None:
        self._targets, self._plan = targets, targets.plan

    def restored(
        self,
        name: str,
        value: Any,
        present: Any,
        *,
        among: Container[str] | None = None,
        is_beside_optimizer: bool = False,
    ) -> Any:
        """All that was saved under `name`, of which `value` is the part among the values.

        It is ABSENT if there is nothing. Its tensors are filled later.

        Args:
            among: for a plain value, the saved tensors that it may take. Any other goes to a
                `load_state_dict`, which needs objects where an import has left dicts.
            is_beside_optimizer: leave out the optimizer that an import found right there.
        """
        plan, live, is_for_code = self._plan, LiveTree(present), among is None

        def imported(path: TreePath) -> str | None:
            saved = plan.names.tensor(join_name(name, *path))
            is_found = saved and (value is ABSENT or KEY_ATTRIBUTE not in saved.info.attributes)
            return saved.name if saved and is_found else None

        def unknown(path: TreePath, kind: str) -> None:
            log.warning("%r was a %s, and the job gets it as a dict", join_name(name, *path), kind)

        def fetch(path: TreePath, saved_name: str) -> Any:
            saved, old = plan.names.stored(saved_name), live.at(path)
            saved = saved or SavedTensor(saved_name, {"": require_tensor(plan.saved, saved_name)})
            own = join_name(name, *path)
            if isinstance(old, DTensor) or (is_tensor(old) and not is_dense(old)):
                return self._targets.filled(own, saved, old)
            return self._targets.new(own, saved, old)

        is_imported = self.is_imported and (is_for_code or bool(plan.saved.tensors))
        retagger = Retagger(is_tensor, imported, is_imported, unknown if is_for_code else None)
        tree = saved_tree(plan, name, value, live, is_tensor, among)
        tree = with_optimizers(plan, name, tree, live, own=not is_beside_optimizer)
        if (tree := retagger.retagged(tree, present)) is ABSENT:
            return ABSENT
        return self.rebuilt(name, tree, live, fetch=fetch)

    def rebuilt(self, name: str, value: Any, live: Any, **options: Any) -> Any:
        """A value that does not fit the job is listed with the load's other faults."""
        try:
            return from_value(value, live, later=self._plan.afterwards.append, **options)
        except Error as error:
            if error.code != Code.MISMATCH:
                raise
            self._plan.refuse(error.cause, error.tensor or name)
            return None

    @property
    def is_from_dcp(self) -> bool:
        """As far as its optimizers show, whose parameters only DCP's helpers name."""
        origins = map(origin_of, self._plan.saved.optimizers.values())
        return any(each.get("keys") in ("names", "flat") for each in origins)

    @cached_property
    def is_imported(self) -> bool:
        """Whether it may be, since nothing in it shows that an adapter saved it."""
        saved = self._plan.saved
        if any(KEY_ATTRIBUTE in info.attributes for info in saved.tensors.values()):
            return False
        if saved.optimizers:
            return not any(FROM_TORCH in each.attributes for each in saved.optimizers.values())
        return all(info.trainable is None for info in saved.tensors.values())
