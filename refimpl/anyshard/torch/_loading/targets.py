"""The tensors that a load fills: the job's own where it can, and otherwise new ones."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from anyshard._devices.torch_intake import PLAIN_TYPES
from anyshard._documents import packed
from anyshard._documents.catalog import TensorInfo
from anyshard._documents.conventions import label_of
from anyshard._documents.tags import FORM
from anyshard._errors import Code, Error, blame
from anyshard._job.job_names import SavedTensor
from anyshard._job.load_plan import LoadPlan
from anyshard._job.ownership import RankShare
from anyshard._state.shards import Shard
from anyshard.torch._live import subclasses
from anyshard.torch._live.forms import Form, new_like
from anyshard.torch._live.modules import Models
from anyshard.torch._live.placements import Placements, is_dense, local_tensor
from anyshard.torch._live.values import HOST, dtype_named, torch_dtype
from anyshard.torch._team import TorchTeam


def form_in(saved: SavedTensor) -> Form:
    form = saved.info.attributes.get(FORM)
    return form if isinstance(form, Mapping) else {}


def dtype_in(saved: SavedTensor) -> torch.dtype:
    return dtype_named(packed.FP4) if packed.is_fp4(saved.info) else torch_dtype(saved.info.dtype)


def is_plain(saved: SavedTensor) -> bool:
    return "" in saved.parts


class Targets:
    def __init__(
        self, plan: LoadPlan, models: Models, team: TorchTeam, placements: Placements
    ) -> None:
        self.plan, self._models, self._team, self._placements = plan, models, team, placements
        self._mesh = cache(self._new_mesh)

    def fill(self, name: str, saved: SavedTensor, live: Any) -> None:
        """In place, or by a `copy_` afterwards if its memory cannot take the elements as saved."""
        if (filled := self.filled(name, saved, live)) is not live:
            self.plan.afterwards.append(partial(live.copy_, filled))

    def filled(self, name: str, saved: SavedTensor, live: Any) -> Any:
        """`live`, or a tensor to `copy_` into it."""
        if not is_plain(saved):
            return self.assembled(name, saved, live, live, in_place=True)
        local = local_tensor(live) if is_dense(live) else None
        if local is not None and (subclasses.is_composite(local) or _is_lazy_view(local)):
            # A quantized weight takes a full one through its own `copy_`.
            bare = torch.empty(local.shape, dtype=live.dtype, device=live.device)
            live = _spread_like(live, bare)
            if saved.name in self.plan.grown:
                self.plan.refuse("it has grown, but its target cannot keep new elements", name)
        else:
            self.plan.own.add(name)
        self.add(name, live, saved.info)
        return live

    def new(
        self, name: str, saved: SavedTensor, model: Any, dtype: torch.dtype | None = None
    ) -> Any:
        """A tensor that is laid out as `model`, which may be None, or else as it was saved."""
        if not is_plain(saved):
            return self.assembled(name, saved, model, None, in_place=False)
        form, dtype = form_in(saved), dtype or dtype_in(saved)
        is_free = not is_dense(model) or ("own" in form and not isinstance(model, DTensor))
        if "like" in form and is_free:
            tensor = self._sharded_again(name, saved, dtype)
        else:
            tensor = new_like(_bare(model), saved.info.shape, dtype, form)
        self.add(name, tensor, saved.info)
        return tensor

    def add(self, name: str, target: Any, info: TensorInfo) -> None:
        array = target.array if isinstance(target, Shard | RankShare) else target
        if subclasses.FP4 and getattr(array, "dtype", None) is subclasses.FP4:
            if not packed.is_fp4(info) and not packed.structure_of(info):
                self.plan.refuse(f"the target is FP4, but {info.dtype} was saved", name)
            share = (
                target if isinstance(target, RankShare) else self._placements.shares_of(target)[0]
            )
            target = share._replace(array=share.array.view(torch.uint8))
        elif packed.is_fp4(info) and getattr(array, "dtype", None) is not torch.uint8:
            self.plan.refuse("FP4 was saved, and packed words cannot be converted", name)
        self.plan.add(name, target, info)

    def assembled(
        self, name: str, saved: SavedTensor, model: Any, live: Any, *, in_place: bool
    ) -> Any:
        """From parts: a subclass, or what was stored by shard. `model` says how it is sharded."""
        with blame(tensor=name):
            if isinstance(model, Shard):
                shard = self._placements.shard_name(self._placements.shares_of(model)[0])
                made = self._plain_shard(name, saved, shard, model.array, live)
            elif is_dense(model) or not in_place:
                model = model if is_dense(model) else None
                made = self._assembled(name, saved, model, live, in_place)
            else:
                made = None
        if made is not None:
            return made
        self.plan.passed_over.add(saved.name)
        self.plan.refuse(
            f"it was saved as {_described(saved)}, which cannot be cut in another way or made"
            " plain; load it into a job that holds and shards it as the one that saved it did",
            name,
        )
        return live

    def _assembled(
        self, name: str, saved: SavedTensor, model: Any, live: Any, in_place: bool
    ) -> Any:
        whole = None if model is None else self._placements.share_of(model)
        shard = "" if whole is None else self._placements.shard_name(whole)
        own = local_tensor(live) if is_dense(live) else None
        if shard and shard in saved.parts:
            return self._plain_shard(name, saved, shard, model, live if in_place else None)
        prefix = shard if any(suffix.startswith(f"{shard}.") for suffix in saved.parts) else ""
        parts = {
            k[len(prefix) + 1 :]: v for k, v in saved.parts.items() if k.startswith(f"{prefix}.")
        }
        structure = packed.structure_of(next(iter(parts.values()))) if parts else None
        is_cut = whole is not None and shard != prefix
        if structure is None or (is_cut and not subclasses.in_blocks(structure)):
            return None
        if live is model and live is not None and not subclasses.is_subclass(own):
            return None
        shape = tuple(label_of(next(iter(parts.values())))[0].shape)
        device = HOST if model is None else model.device

        def share(component: str, array: Any) -> Any:
            if whole is None or not is_cut:
                return array
            rows = parts[component].shape[0]
            return subclasses.block_share(whole, structure, component, array, rows)

        def leaf(component: str, present: Any) -> Any:
            info = parts[component]
            if in_place and isinstance(present, DTensor):
                return present
            own_shape = info.shape
            if is_cut:
                own_shape = self._placements.local_shape(share(component, _hollow(info.shape)))
            is_fp4 = getattr(present, "dtype", 0) is subclasses.FP4
            dtype = present.dtype if is_fp4 else torch_dtype(info.dtype)
            return _fitting(present if in_place else None, own_shape, dtype, device)

        try:
            if whole is not None and is_cut:
                if shape != whole.shape or not whole.array.numel():
                    return None
                if not all(share(key, _hollow(info.shape)) for key, info in parts.items()):
                    return None
                shape = tuple(whole.array.shape)
            local = subclasses.assembled(structure, shape, leaf, own)
        except (KeyError, TypeError, AttributeError, AssertionError) as error:
            cause = f"its class cannot be made of what was saved: {type(error).__name__}: {error}"
            raise Error(Code.MISMATCH, cause) from error
        made = live if local is own else _spread_like(model, local)
        for component, array in subclasses.tensors_in(local_tensor(made), structure).items():
            self.add(f"{name}{prefix}.{component}", share(component, array), parts[component])
        return made

    def _plain_shard(self, name: str, saved: SavedTensor, shard: str, model: Any, live: Any) -> Any:
        if (info := saved.parts.get(shard)) is None:
            return None
        own, form = local_tensor(live) if is_dense(live) else None, form_in(saved)
        local = _fitting(own, info.shape, torch_dtype(info.dtype), model.device)
        self.add(name + shard, local, info)
        return live if local is own else local if "plain" in form else _spread_like(model, local)

    def _sharded_again(self, name: str, saved: SavedTensor, dtype: torch.dtype) -> torch.Tensor:
        """It was a DTensor, and the job has none in its place yet."""
        form, shape = form_in(saved), saved.info.shape
        example = self._by_saved_name.get(str(form["like"]))
        if example is not None and example.shape == shape:
            return new_like(_bare(example), shape, dtype)
        if self._team.group is None:
            return new_like(None, shape, dtype)
        match form.get("cut"):
            case [str(kind), str() | None as axis, int() | None as dim]:
                placement = distributed.Replicate() if dim is None else distributed.Shard(dim)
                mesh = self._mesh(kind, axis)
                return distributed.empty(
                    shape, dtype=dtype, device_mesh=mesh, placements=[placement]
                )
        cause = "it was a DTensor, and the job has none to show its mesh; make one before the load"
        self.plan.refuse(cause, name)
        return new_like(None, shape, dtype)

    def _new_mesh(self, kind: str, axis: str | None) -> DeviceMesh:
        assert self._team.group is not None
        return DeviceMesh.from_group(
            self._team.group, kind, mesh_dim_names=(axis,) if axis else None
        )

    @cached_property
    def _by_saved_name(self) -> dict[str, torch.Tensor]:
        dense = (each for each in self._models.tensors if is_dense(each.tensor))
        return {self.plan.names.renamed(name): each.tensor for each in dense for name in each.names}


def _described(saved: SavedTensor) -> str:
    structures = filter(None, map(packed.structure_of, saved.parts.values()))
    kind = next((str(each["class"]).rpartition(".")[2] for each in structures), "plain tensor")
    is_by_shard = any(suffix.startswith("[") for suffix in saved.parts)
    return f"a {kind} for each shard" if is_by_shard else f"a {kind}"


def _is_lazy_view(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and (tensor.is_conj() or tensor.is_neg())


def _fitting(present: Any, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Any:
    if type(present) is torch.Tensor and (present.shape, present.dtype) == (shape, dtype):
        return present
    return torch.empty(shape, dtype=dtype, device=device)


def _hollow(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _bare(model: Any) -> torch.Tensor | None:
    """What `new_like` can go by. A quantized weight has no `empty_like` that is a plain tensor."""
    if not is_dense(model) or torch.nn.parameter.is_lazy(model):
        return None
    if not subclasses.is_composite(local := local_tensor(model)):
        return model  # type: ignore[no-any-return]
    return _spread_like(model, torch.empty(local.shape, dtype=model.dtype, device=model.device))


def _spread_like(model: Any, local: torch.Tensor) -> torch.Tensor:
    if not isinstance(model, DTensor):
        return local
    mesh, size, stride = model.device_mesh, model.shape, model.stride()
    made = DTensor.from_local(local, mesh, model.placements, shape=size, stride=stride)
    return made if made.device == model.device else made.to(model.device)
