"""From a job's records to a catalog, whose value `ruda` says how to write the same files again."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

from anyshard import _dtypes
from anyshard._documents.catalog import (
    Catalog,
    Optimizer,
    ParameterGroup,
    TensorInfo,
    everywhere,
    gradient_name,
    slot_name,
)
from anyshard._documents.conventions import Accumulation
from anyshard._documents.layouts import LayoutTables
from anyshard._errors import blame, list_some, option
from anyshard._formats.importing.file_source import FilePiece, packed_piece
from anyshard._formats.importing.request import TWO_SAVES, Request
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda import parts, placing
from anyshard._formats.ruda.accounts import Accounts, Hole, holes_in, unify_ids
from anyshard._formats.ruda.containers import DELTA, GRADIENTS, MODEL, PLAIN
from anyshard._formats.ruda.folder import RANK, Job, path_of
from anyshard._formats.ruda.joining import (
    Held,
    Parameter,
    Share,
    differing_copies,
    is_cut_as,
    regions_of,
    shares_of,
)
from anyshard._formats.ruda.outline import CARRIED
from anyshard._formats.ruda.patterns import Columns, bind
from anyshard._formats.ruda.placing import CODE_ATTRIBUTE, DETAILS
from anyshard._formats.ruda.records import ITSELF, window_of
from anyshard._formats.ruda.states import STEP
from anyshard._formats.ruda.wire import CODES, Tensor
from anyshard._layout.layout import Mesh
from anyshard._layout.steps import Own, Split
from anyshard._sources.origins import RUDA_ID, RUDA_PART
from anyshard._sources.problems import as_source, malformed, report

_BESIDE = "beside"  # the owner of a plain record's values that a sharded record holds too
_FACTS = ("config_key", "base_id", "group_count", "owners", "world_size")


class Assembly:
    def __init__(self, job: Job, world_size: int, root: str, request: Request) -> None:
        self.pieces: dict[str, list[FilePiece]] = {}
        self.payloads: dict[str, TensorInfo] = {}  # each tensor in the dtype of its files
        self.rank_values: list[dict[str, Any]] = []
        self._tensors: dict[str, TensorInfo] = {}
        self._state: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self._details: defaultdict[str, Any] = defaultdict(dict)
        self._world_size, self._holes = world_size, holes_in(job)
        self._shares: dict[int, list[Share]] = {}

        if own_ids := unify_ids(self._holes, world_size, request):
            self._details["own_ids"] = own_ids
        for hole in self._holes:
            if hole.container is table.ZERO1 and not self._spans_job(hole):
                hole.container = table.UNKNOWN
        self._accounts = Accounts(self._of_category(*table.LIFTED), root)
        self._ranks_of: defaultdict[str, set[int]] = defaultdict(set)
        values = self._window()
        self._gather()
        self._add_parameters(request)
        self._add_unreduced()
        optimizers = self._optimizers()
        for hole in self._holes:
            (self._add_part if hole.container.category in CARRIED else self._describe)(hole)
        self._report_unknown()
        self._details["files"] = self._files(job)
        values[DETAILS] = details = dict(self._details)
        self.catalog = Catalog(world_size, self._tensors, optimizers, values, len(self.rank_values))
        if not self._accounts.has_names_file:
            details["names"] = placing.digest([p.names for p in self._accounts.parameters.values()])
        for hole in self._of_category(table.BY_PARTITION):
            hole.entry["holdings"] = placing.holdings(self.catalog)

    def _of_category(self, *categories: str) -> list[Hole]:
        return [hole for hole in self._holes if hole.container.category in categories]

    def _spans_job(self, hole: Hole) -> bool:
        seats = {
            (r.facts["world_rank"] - n, r.facts["world_size"]) for n, r in hole.records.items()
        }
        return seats == {(0, self._world_size)}

    def _window(self) -> dict[str, Any]:
        """One that is the same on all ranks goes with reduced gradients."""
        agreed: Columns = {}
        for hole in self._of_category(GRADIENTS, table.NOTES):
            for rank, record in hole.records.items():
                if "window_dtype" not in record.columns:
                    continue
                with as_source(record.path):
                    window = window_of(record.facts)
                    shared = {
                        "dtype": record.facts["window_dtype"],
                        "loss_scale": window.loss_scale,
                    }
                    if hole.container is table.LOCAL_WINDOW:
                        self.rank_values = self.rank_values or [{}] * self._world_size
                        self.rank_values[rank] = window.to_values()
                    else:
                        shared |= {k: v for k, v in vars(window).items() if v is not None}
                    for name, value in shared.items():
                        bind(agreed, name, {None: value}, f"{TWO_SAVES}: the windows give")
        facts = {name: column[None] for name, column in agreed.items()}
        if facts:
            self._details["gradient_dtype"] = facts.pop("dtype")
        return Accumulation(**facts).to_values() if "count" in facts else {}

    def _gather(self) -> None:
        """A delta beside its base is applied to it. Alone, it brings only its updates."""
        accounts, models, deltas = (
            self._accounts,
            self._of_category(MODEL),
            self._of_category(DELTA),
        )
        sharded = {n for hole in models if hole.container is not PLAIN for n in hole.ids}
        signed = {number for hole in deltas for number in hole.ids}
        if sharded and signed and (odd := sharded ^ signed):
            cause = "only one of the delta's signatures and the module beside it has this parameter"
            raise malformed(cause, tensor=accounts.parameters[min(odd)].names[0])
        is_reduced = not self.rank_values and "gradient_dtype" in self._details
        for hole in self._of_category(MODEL, DELTA, table.OPTIMIZER, GRADIENTS):
            if hole.container is PLAIN and sharded.intersection(hole.ids):
                hole.owner = _BESIDE
            if hole.container is not table.BARE_GRADIENTS or is_reduced:
                accounts.add_tensors(hole, hole.owner)
                self._ranks_of[hole.owner].update(hole.records)
        weights = signed.union(*(hole.ids for hole in models))
        is_all = weights and not any(hole.container is table.QUANTIZED for hole in self._holes)
        for hole in self._of_category(table.OPTIMIZER, GRADIENTS) if is_all else ():
            if strangers := [n for n in hole.ids if n not in weights]:
                names = list_some((accounts.parameters[n].names[0] for n in strangers), 3)
                cause = f"it has state for {names}, which the model beside it lacks"
                if len(strangers) == len(hole.ids):
                    raise malformed(f"{cause}; it is of another run", file=hole.first.path)
                report(f"{hole.first.path}: {cause}")

    def _add_parameters(self, request: Request) -> None:
        accounts, pieces = self._accounts, []
        self._owned = {h.owner for h in self._holes if h.container is table.ZERO1}
        for number, parameter in accounts.parameters.items():
            with blame(tensor=parameter.names[0]):
                marks = {
                    "is_local": number in accounts.local,
                    "is_shard": number in accounts.shards,
                }
                shares = self._shares[number] = shares_of(
                    parameter, self._world_size, request, **marks
                )
                for share in shares:
                    self._add_share(parameter, share)
                if shares[0].suffix:
                    pieces.append(repr(parameter.names[0]))
                    self._check_steps(parameter)
        if pieces:
            cause = (
                f"the ranks hold different pieces of {list_some(pieces, 3)}, which are kept apart"
            )
            cause += " as NAME@rank-N. If they are not of two saves, join them with "
            report(cause + option("mesh") + " and " + option("layout"))

    def _check_steps(self, parameter: Parameter) -> None:
        """Partitions are updated together. Only experts have counts of their own."""
        for states in () if self._of_category(table.BY_PARTITION) else parameter.states.values():
            _agreed({rank: scalars.get(STEP) for rank, scalars in states.items()}, "step count")

    def _add_share(self, parameter: Parameter, share: Share) -> None:
        name, *aliases = (each + share.suffix for each in parameter.names)
        number, facts, ranks = parameter.number, self._accounts.facts, set(share.ranks)
        held = {}
        for key, by_rank in parameter.tensors.items():
            own = by_rank if not share.suffix else {r: by_rank[r] for r in ranks & by_rank.keys()}
            if own and key[0] not in self._owned and len(own) < len(ranks):
                if absent := (ranks & self._ranks_of[key[0]]) - own.keys():
                    what = key[1] or ("gradient" if key[0] == GRADIENTS else "value")
                    raise malformed(
                        f"rank {list_some(sorted(absent))} lacks its {what}, unlike others"
                    )
            if own:
                held[key] = own
        values = [
            held.pop(key) for kind in (DELTA, MODEL, _BESIDE) if (key := (kind, ITSELF)) in held
        ]
        if values:
            tensor = next(iter(values[0].values()))
            for each in values[0].values():
                each.real = facts["dtype"].get(number, each.real)
            attributes = {RUDA_ID: number}
            if tensor.code != CODES[tensor.dtype]:
                attributes[CODE_ATTRIBUTE] = tensor.code
            details = {"trainable": facts["trainable"].get(number), "aliases": tuple(aliases)}
            self._add(name, share, values[0], attributes=attributes, **details)
            self._check_beside(parameter, share, values[0])
        else:
            self._details["parameters"][name] = self._unstored(number, aliases, share)
        if any(type(step) is Split for step in placing.before_flatten(share.layout)):
            self._details.setdefault("cut", []).append(number)
        for owner, states in parameter.states.items():
            if scalars := _agreed(
                {r: states[r] for r in ranks & states.keys()}, "step count or branch"
            ):
                self._state[owner][name] = scalars
        for (owner, slot), own in held.items():
            if owner == GRADIENTS:
                if facts["trainable"].get(number) is False:
                    raise malformed("it is frozen, and has a gradient")
                self._add(gradient_name(name), share, own, role="gradient", parameter=name)
                continue
            at = share
            if owner in self._owned:
                at = Share(share.shape, Mesh(dp=self._world_size).own("dp", own), tuple(own))
            details = {"optimizer": owner[1:], "parameter": name, "slot": slot}
            self._add(slot_name(name, slot, owner[1:]), at, own, role="optimizer", **details)

    def _check_beside(self, parameter: Parameter, share: Share, chosen: Held) -> None:
        for rank, tensor in parameter.tensors.get((_BESIDE, ITSELF), {}).items():
            other, size = chosen.get(rank, tensor), regions_of(share).get(rank)
            is_comparable = (other.shape, other.dtype) == (tensor.shape, tensor.dtype)
            if (
                other is not tensor
                and size
                and is_comparable
                and not other.equals(tensor, size[0].size)
            ):
                self._stale = parameter.names[0]

    def _add(self, name: str, share: Share, held: Held, /, **details: Any) -> None:
        first = next(iter(held.values()))
        if len({(each.dtype, each.real) for each in held.values()}) > 1:
            raise malformed(f"the ranks hold {name!r} in different dtypes")
        if not is_cut_as(share, held):  # It is whole, though its parameter may not be.
            if ranks := differing_copies(held, {}):
                raise malformed(
                    f"{ranks} hold different {name!r}, in a shape that cannot be joined"
                )
            is_whole = all(type(step) is Own for step in share.layout.steps)
            layout = share.layout if is_whole else everywhere(self._world_size)
            share = Share(first.shape, layout, tuple(held))
        info = TensorInfo(name, share.shape, _dtypes.named(first.real), share.layout, **details)
        if self._tensors.setdefault(name, info) is not info:
            raise malformed("two tensors would have this name", tensor=name)
        dtype, regions = _dtypes.named(first.dtype), regions_of(share)
        self.payloads[name] = info if first.dtype == first.real else replace(info, dtype=dtype)
        blobs = {regions[rank][0]: tensor.blob for rank, tensor in held.items()}
        self.pieces[name] = [
            packed_piece(blob.path, blob.offset, region, dtype.itemsize)
            for region, blob in blobs.items()
            if region.size
        ]

    def _unstored(self, number: int, aliases: list[str], share: Share) -> dict[str, Any]:
        """A parameter that the records list, and whose value they do not hold."""
        described = {"id": number, "aliases": aliases, "shape": share.shape}
        described |= {k: v[number] for k, v in self._accounts.facts.items() if number in v}
        if share.layout != flat_layout(Mesh(dp=self._world_size)):
            (tables := LayoutTables()).number(share.layout)
            described |= {"world_size": self._world_size, "layout": json.dumps(tables.tables)}
        return described

    def _add_unreduced(self) -> None:
        """Each rank's own sums of whole gradients. Without a window, only one rank's have a meaning."""
        size = self._world_size
        for hole in self._holes:
            if hole.container is not table.BARE_GRADIENTS or GRADIENTS in self._ranks_of:
                continue
            held = {
                n: {r: x.tensors[n][ITSELF] for r, x in hole.records.items() if n in x.tensors}
                for n in hole.ids
            }
            shapes = {n: self._shares[n][0] for n in held}
            is_whole = all(
                not s.suffix and not s.layout.steps and len(held[n]) == size
                for n, s in shapes.items()
            )
            if held and not (is_whole and (size == 1 or all(self.rank_values or [None]))):
                hole.container = table.UNKNOWN
                continue
            for number, tensors in held.items():
                name, share = self._accounts.parameters[number].names[0], shapes[number]
                details = {"role": "gradient", "parameter": name}
                if self.rank_values:
                    share = Share((size, *share.shape), Mesh(dp=size).split("dp"), share.ranks)
                    tensors = {r: replace(t, shape=(1, *t.shape)) for r, t in tensors.items()}
                    details["reduction"] = "sum"
                self._add(gradient_name(name), share, tensors, **details)
                hole.entry["world_size"] = size

    def _optimizers(self) -> dict[str, Optimizer]:
        optimizers = {}
        for hole in self._of_category(table.OPTIMIZER):
            known: Columns = {"group": {}, "use_muon": {}}
            for record in hole.records.values():
                for name in known:
                    with as_source(record.path):
                        bind(known, name, record[name], "it and another rank's record give")
            labels = known["group"] | {n: table.ROLES[x] for n, x in known["use_muon"].items()}
            earlier = optimizers.get(hole.owner[1:], Optimizer()).groups
            members = {str(n): [] for n in range(hole.first.facts.get("group_count", 0))}
            members |= {label: [*group.parameters] for label, group in earlier.items()}
            for number, label in labels.items():
                name = self._accounts.parameters[number].names[0]
                members.setdefault(str(label), []).extend(
                    name + s.suffix for s in self._shares[number]
                )
            groups = {label: ParameterGroup(names) for label, names in members.items()}
            optimizers[hole.owner[1:]] = Optimizer("", groups, self._state[hole.owner])
        return optimizers

    def _describe(self, hole: Hole) -> None:
        entry, records = hole.entry, hole.records
        entry |= {"record": hole.container.name, "ids": hole.ids}
        for name in hole.first.facts.keys() & _FACTS:
            entry[name] = _agreed({rank: each.facts[name] for rank, each in records.items()}, name)
        if hole.container.category == table.OPTIMIZER:
            entry["optimizer"] = hole.owner[1:]
        if axes := {n: axis for each in records.values() for n, axis in each["axis"].items()}:
            entry["placement"] = axes
        if hole.container is PLAIN:
            trees = {(each.tree, tuple(n for n, _ in each.leaves)) for each in records.values()}
            entry["trees"] = sorted(trees)
        if not hole.container.is_flat:
            entry["holds_shards"] = any(
                self._is_shard(number, rank, tensor)
                for rank, each in records.items()
                for number, tensors in each.tensors.items()
                for tensor in tensors.values()
            )

    def _is_shard(self, number: int, rank: int, tensor: Tensor) -> bool:
        seat = self._accounts.parameters[number].seats[rank]
        return bool(seat.world) and seat.axis is None and tensor.shape != seat.shape

    def _add_part(self, hole: Hole) -> None:
        records = list(hole.records.values())
        if hole.container.category == table.SAMPLER:
            parts.check_samplers(records)
        for record in records:
            record.container = hole.container
        is_shared = self._world_size > 1 and not RANK.search(hole.pattern)
        follows = parts.can_follow(records, is_shared=is_shared)
        label = hole.pattern + f"/{hole.first.key}" * bool(hole.first.key)
        hole.entry |= {"record": hole.container.name, "part": label}
        hole.entry |= {} if follows else {"world_size": self._world_size}
        for rank, record in hole.records.items():
            assert record.blob is not None
            if follows and (data := parts.small_bytes(record.blob)) is not None:
                hole.entry["bytes"] = data
                return
            tensor = Tensor(record.blob, (record.blob.nbytes,), "uint8", "uint8", "U8")
            share = Share(tensor.shape, everywhere(self._world_size), (rank,))
            attributes = {RUDA_PART: [label, rank, hole.container.name]}
            name = f"{DETAILS}/{path_of(label, rank)}"
            self._add(name, share, {rank: tensor}, role="other", attributes=attributes)
            if follows:
                return

    def _report_unknown(self) -> None:
        unknown = [h for h in self._of_category(table.OPAQUE) if not parts.is_hollow(h.first.tree)]
        for hole in unknown[:8]:
            where = f" at {hole.first.key!r}" * bool(hole.first.key)
            fate = "to any ranks" if "world_size" not in hole.entry else "only to the same ranks"
            what = f"{hole.first.path} has a {hole.container.name}{where}"
            more = f", as are {len(unknown) - 8} more parts" * (
                hole is unknown[7:8] and len(unknown) > 8
            )
            report(f"{what}; it is carried as bytes, which return {fate}{more}")
        if name := getattr(self, "_stale", None):
            report(f"the plain module record has another {name!r}; only its names are taken")

    def _files(self, job: Job) -> list[dict[str, Any]]:
        files, is_merged = [], bool(self._of_category(MODEL)) and MODEL in self._ranks_of
        for pattern, outlines in job.items():
            first, holes = (
                next(iter(outlines.values())),
                [h for h in self._holes if h.pattern == pattern],
            )
            is_merged = any(h.container is not PLAIN for h in self._of_category(MODEL))
            if is_merged and [hole.container.category for hole in holes] == [DELTA]:
                continue
            file = {"path": pattern, "metadata": first.metadata, "outline": first.packed}
            if len(outlines) < self._world_size:
                file |= {"ranks": list(outlines), "world_size": self._world_size}
            files.append(file | {"holes": [hole.entry for hole in holes]})
        return files


def _agreed(by_rank: dict[int, Any], what: str) -> Any:
    (rank, first), *others = by_rank.items() or [(0, None)]
    for other, value in others:
        if value is not first and value != first:
            sides = f"rank {rank} has {first!r:.200} and rank {other} {value!r:.200}"
            raise malformed(f"{TWO_SAVES}: as its {what}, {sides}")
    return first
