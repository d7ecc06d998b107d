"""boostr's file names, and its two JSON documents."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from anyshard import _limits
from anyshard._documents.envelope import (
    Object,
    count,
    expect_type,
    invalid,
    list_of,
    member,
    optional,
)
from anyshard._errors import list_some
from anyshard._formats.importing.markers import read_object
from anyshard._sources.problems import as_source, report

META, STATE = "sharding_meta.json", "training_state.json"
MODEL, OPTIMIZER = "model.safetensors", "optimizer.safetensors"
REPLICATED, ZERO, TENSOR_PARALLEL = "Replicated", "ZeroPartitioned", "TensorParallel"
VERSION = 2

# The optimizers' state dictionaries, since 0.10.0. Only AdamW and LAMB take a step count.
STEP_KEY, MASTER = "__step", "master"
UNCOUNTED_SLOTS = frozenset({"momentum_buffer", "sum_sq", MASTER})
SLOTS = UNCOUNTED_SLOTS | {"exp_avg", "exp_avg_sq"}

# What an import adds, so that an export can write the same files again.
VERSION_VALUE, STAGE_VALUE = "boostr_version", "boostr_zero_stage"
RANKS_VALUE = "boostr_distributed"  # present if the job had rank folders, even just one
KEY_ATTRIBUTE = "boostr_optimizer_key"


@dataclass(frozen=True)
class Sharding:
    world_size: int
    strategy: str
    split_dims: dict[str, int]
    stage: int | None = None

    def encode(self, owned: list[list[str]]) -> Object:
        """Both schemas in one: each version of boostr ignores the keys of the other."""
        common = {
            "world_size": self.world_size,
            "strategy": {ZERO: {"stage": self.stage}} if self.strategy == ZERO else self.strategy,
            "split_dims": self.split_dims,
        }
        shards = [{"rank": n, "owned_params": names, **common} for n, names in enumerate(owned)]
        return {"version": VERSION, **common, "shards": shards}


def rank_folder(rank: int) -> str:
    return f"rank_{rank}"


def read_sharding(path: str) -> Sharding:
    with as_source(path):
        body = read_object(path)
        member(body, "version", int)
        world_size = count(member(body, "world_size", int), "'world_size'", 1, _limits.RANKS)
        known = {"version", "world_size", "strategy", "split_dims", "shards"}
        report_unknown(path, body.keys() - known, body["version"])
        entries = [body] if "strategy" in body or "shards" not in body else []
        if "shards" in body:
            shards = list_of(body, "shards", dict)
            if not shards:
                raise invalid("'shards' is empty")
            entries += shards

        # In 0.1.0 only the first shard is real, and the others have empty placeholders.
        split_dims: dict[str, int] = {}
        strategy, stage = _strategy(entries[0])
        for entry in entries:
            if (_strategy(entry), entry.get("world_size")) != ((strategy, stage), world_size):
                raise invalid("its entries differ in strategy or world size")
            dims: Object = optional(entry, "split_dims", dict) or {}
            for name, dim in dims.items():
                if split_dims.setdefault(name, count(dim, f"the axis of {name!r}")) != dim:
                    raise invalid(f"its entries split {name!r} along different axes")
        if strategy == TENSOR_PARALLEL and not split_dims:
            raise invalid(f"the strategy is {TENSOR_PARALLEL}, but 'split_dims' is empty")
        is_split = strategy == TENSOR_PARALLEL
        return Sharding(world_size, strategy, split_dims if is_split else {}, stage)


def read_state(path: str) -> dict[str, Any]:
    """The training state as values, with boostr's defaults and any keys that it would ignore."""
    with as_source(path):
        body: Object = read_object(path)
        for name, value in {"version": 1, "epoch": 0, "learning_rate": 0.0}.items():
            body.setdefault(name, value)
        for name in ("version", "step", "epoch"):
            count(member(body, name, int), repr(name), limit=2**64 - 1)
        if not is_rate(body["learning_rate"]):
            raise invalid(f"'learning_rate' must be a number, not {body['learning_rate']!r:.80}")
        for name, text in expect_type(body.setdefault("metadata", {}), dict, "'metadata'").items():
            expect_type(text, str, f"metadata {name!r}")
        body["learning_rate"] = float(body["learning_rate"])
        report_unknown(path, (), body["version"])
        body[VERSION_VALUE] = body.pop("version")
        return body


def report_unknown(path: str, fields: Iterable[str], version: int = VERSION) -> None:
    if names := list_some(map(repr, sorted(fields))):
        report(f"{path} has {names}, which anyshard does not know; not imported")
    if version > VERSION:
        report(f"{path} has version {version}, and is read as version {VERSION}")


def is_rate(value: Any) -> bool:
    """Whether boostr's f64 can hold it as JSON."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    return abs(value) <= sys.float_info.max if isinstance(value, int) else math.isfinite(value)


def _strategy(entry: Object) -> tuple[str, int | None]:
    match entry.get("strategy"):
        case "Replicated" | "TensorParallel" as name:
            return name, None
        case {"ZeroPartitioned": {"stage": stage}}:
            return ZERO, count(stage, "'stage'", limit=255)
        case other:
            expected = f"{REPLICATED}, {ZERO} or {TENSOR_PARALLEL}"
            raise invalid(f"'strategy' must be {expected}, not {other!r:.80}")
