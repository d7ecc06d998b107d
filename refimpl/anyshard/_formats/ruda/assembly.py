"""From a job's records to a catalog. Its value `ruda` says how to write the same files again."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import replace
from operator import attrgetter
from typing import Any

from anyshard._documents import catalog as model
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.conventions import ACCUMULATION, Accumulation
from anyshard._documents.layouts import LayoutTables
from anyshard._dtypes import named
from anyshard._errors import blame, list_some, option
from anyshard._formats.importing import partitions
from anyshard._formats.importing.packed_source import PackedTensor
from anyshard._formats.importing.partitions import HeldByRank, Share
from anyshard._formats.importing.ranks import RANK, path_of
from anyshard._formats.importing.request import TWO_SAVES, Request
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda import parts, placing
from anyshard._formats.ruda.accounts import Accounts, Hole, OutlinesByRank, holes_in, unify_ids
from anyshard._formats.ruda.containers import DELTA, GRADIENTS, MODEL, OPTIMIZER, PLAIN
from anyshard._formats.ruda.patterns import Columns, bind
from anyshard._formats.ruda.records import ITSELF, window_of
from anyshard._formats.ruda.states import STEP
from anyshard._formats.ruda.wire import CODES, DETAILS, SPELLING
from anyshard._layout.layout import Mesh
from anyshard._sources.origins import RUDA_ID, RUDA_PART
from anyshard._sources.problems import as_source, malformed, report

_BESIDE = "beside"  # the owner of a plain record's values that a sharded record holds too
_FACTS = {"config_key", "base_id", "group_count", "owners", "job_size"}
_MOST_IN_A_VALUE = 2**16


class JobAssembly:
    def __init__(self, job: OutlinesByRank, world_size: int, root: str, request: Request) -> None:
        self._size, self._holes = world_size, holes_in(job)
        self._tensors, self._payloads = dict[str, TensorInfo](), dict[str, TensorInfo]()
        self.pieces, self.rank_values = dict[str, Any](), list[dict[str, Any]]()
        self._shares, self._details = dict[int, list[Share]](), defaultdict[str, Any](dict)
        # By id, by owner and slot, and by rank. By owner and id, and by rank. By owner and name.
        self._held = defaultdict[int, Any](lambda: defaultdict(dict))
        self._scalars, self._state = defaultdict[Any, Any](dict), defaultdict[str, Any](dict)

        self._details["own_ids"] = unify_ids(self._holes, world_size, request)
        for hole in (each for each in self._holes if each.first["job_size"]):
            parts.check_group([*hole.records.values()])
            if hole.container is table.ZERO1 and hole.first.facts["job_size"] != world_size:
                hole.container = table.UNJOINED  # Several groups have one each.
        self._accounts = Accounts(self._of(MODEL, DELTA, OPTIMIZER, GRADIENTS, table.NOTES), root)
        values = self._window()
        self._gather(is_reduced=bool(values))
        self._add_parameters(request)
        for hole in () if values else self._of(GRADIENTS):
            self._add_unreduced(hole)
        optimizers = self._optimizers()
        unknown = [self._add_part(hole) for hole in self._of(*table.CARRIED)]
        if listed := list_some(filter(None, unknown), separator="; "):
            report(f"anyshard does not read these, and carries them as bytes: {listed}")
        self._details["files"] = self._files(job)
        if not self._accounts.has_names_file:
            self._details["names"] = placing.digest(self._accounts.names)
        values[DETAILS] = dict(self._details)
        self.catalog = Catalog(world_size, self._tensors, optimizers, values, len(self.rank_values))
        self.in_files = replace(self.catalog, tensors=self._payloads)  # in the payloads' dtypes

    def _of(self, *categories: str) -> list[Hole]:
        return [hole for hole in self._holes if hole.container.category in categories]

    def _window(self) -> dict[str, Any]:
        """As shared values, if it is the same on all ranks. Then gradients are reduced."""
        agreed: Columns = {}
        for hole in (each for each in self._of(GRADIENTS, table.NOTES) if each.first["loss_scale"]):
            for rank, record in hole.records.items():
                with as_source(record.path):
                    window, dtype = window_of(record.facts), record.facts["window_dtype"]
                    shared = {k: v for k, v in vars(window).items() if v is not None}
                    if hole.container is table.LOCAL_WINDOW:
                        self.rank_values = self.rank_values or [{}] * self._size
                        self.rank_values[rank] = window.to_values()
                        shared = {"loss_scale": window.loss_scale}
                    for name, value in (shared | {"dtype": dtype}).items():
                        bind(agreed, name, {None: value}, f"{TWO_SAVES}: the windows give")
                    if record["real"] and (
                        not window.microbatches or {*record["real"].values()} != {dtype}
                    ):
                        raise malformed(f"its gradients do not fit {window} in {dtype}")
        facts = {name: column[None] for name, column in agreed.items()}
        self._details |= {"gradient_dtype": facts.pop("dtype")} if facts else {}
        return Accumulation(**facts).to_values() if "count" in facts else {}

    def _gather(self, *, is_reduced: bool) -> None:
        """A delta beside its base is applied to it. Alone, it brings only its updates."""
        names, models = self._accounts.names, self._of(MODEL)
        sharded = set().union(*(hole.ids for hole in models if hole.container is not PLAIN))
        signed = set().union(*(hole.ids for hole in self._of(DELTA)))
        if sharded and signed and (odd := sharded ^ signed):
            cause = "only one of the delta's signatures and the module beside it has this parameter"
            raise malformed(cause, tensor=names[min(odd)][0])
        weights = signed.union(*(hole.ids for hole in models))
        is_all = weights and not any(hole.container is table.QUANTIZED for hole in self._holes)
        for hole in self._of(MODEL, DELTA, OPTIMIZER, *[GRADIENTS] * is_reduced):
            if is_all and (strangers := [names[n][0] for n in hole.ids if n not in weights]):
                cause = (
                    f"it has state for {list_some(strangers, 3)}, which the model beside it lacks"
                )
                if len(strangers) == len(hole.ids):
                    raise malformed(f"{cause}; it is of another run", file=hole.first.path)
                report(f"{hole.first.path}: {cause}")
            owner = _BESIDE if hole.container is PLAIN and sharded & hole.ids.keys() else hole.owner
            for rank, record in hole.records.items():
                for number, slots in record["tensors"].items():
                    held = self._held[number]
                    for slot, tensor in slots.items():
                        other = held[owner, slot].setdefault(rank, tensor)
                        if other is not tensor and not (
                            other.path == tensor.path and other.equals(tensor)
                        ):
                            cause = f"rank {rank} has it twice: here, and in {self._file_of(other)}"
                            raise malformed(cause, tensor=names[number][0], file=record.path)
                for number, scalars in record["scalars"].items():
                    self._scalars[owner, number][rank] = scalars

    def _file_of(self, tensor: PackedTensor) -> str:
        records = (record for hole in self._holes for record in hole.records.values())
        return next(r.path for r in records for x in r["tensors"].values() if tensor in x.values())

    def _add_parameters(self, request: Request) -> None:
        accounts, pieces, stale = self._accounts, [], []
        self._ranks = defaultdict[str, set[int]](set)  # that have a record of each owner
        for hole in (each for each in self._holes if each.container is not table.ZERO1):
            self._ranks[hole.owner].update(hole.records)
        owners = dict.fromkeys(hole.owner for hole in self._of(OPTIMIZER))
        with blame() as culprit:
            for number, names in accounts.names.items():
                culprit.tensor, held, seats = names[0], self._held[number], accounts.seats[number]
                marks = {
                    "is_local": number in accounts.local,
                    "is_piece": number in accounts.facts["is_shard"],
                }
                shares = partitions.shares_of(
                    names, tuple(seats), held.values(), self._size, request, **marks
                )
                self._shares[number] = shares
                pieces += [repr(names[0])] if shares[0].suffix else []
                for owner in owners:
                    self._add_scalars(owner, number)
                for share in shares:
                    stale += self._add_share(number, share)
        if pieces:
            cause = f"the ranks hold pieces of {list_some(pieces, 3)}, kept apart as NAME@rank-N,"
            cause += " and equal pieces look like copies. If they are of one save, join them with "
            report(cause + option("mesh") + " and " + option("layout"))
        if stale:
            report(
                f"the plain module record has another {list_some(stale, 3)}; only its names count"
            )

    def _add_scalars(self, owner: str, number: int) -> None:
        """Partitions are updated together. Only experts have counts of their own."""
        by_rank, shares = self._scalars[owner, number], self._shares[number]
        if shares[1:] and not any(hole.container is table.EXPERTS for hole in self._holes):
            _agreed({rank: each.get(STEP) for rank, each in by_rank.items()}, "step count")
        for share in shares:
            own = {rank: by_rank[rank] for rank in share.ranks if rank in by_rank}
            if scalars := _agreed(own, "step count or branch"):
                self._state[owner][self._accounts.names[number][0] + share.suffix] = scalars

    def _add_share(self, number: int, share: Share) -> list[str]:
        """Returns its name, if a plain record has another value for it than the sharded one."""
        name, *aliases = (each + share.suffix for each in self._accounts.names[number])
        facts = {
            k: column[number] for k, column in self._accounts.facts.items() if number in column
        }
        values = {}
        for (owner, slot), held in self._held[number].items():
            if share.suffix:
                held = {rank: held[rank] for rank in share.ranks if rank in held}
            if 0 < len(held) < len(share.ranks) and (
                absent := (self._ranks[owner] & {*share.ranks}) - {*held}
            ):
                what = slot or ("gradient" if owner == GRADIENTS else "value")
                raise malformed(f"rank {list_some(sorted(absent))} lacks its {what}, unlike others")
            if held and owner == GRADIENTS:
                if facts.get("trainable") is False:
                    raise malformed("it is frozen, and has a gradient")
                self._add(model.gradient_name(name), share, held, role="gradient", parameter=name)
            elif held and slot == ITSELF:
                values[owner] = held
            elif held:
                dealt = not self._ranks[owner] and Mesh(dp=self._size).own("dp", held)
                at = Share(share.shape, dealt, tuple(held)) if dealt else share
                about = {"optimizer": owner[1:], "parameter": name, "slot": slot}
                self._add(
                    model.slot_name(name, slot, owner[1:]), at, held, role="optimizer", **about
                )
        if placing.splits_of(share.layout):
            self._details["cut"][number] = True
        if not (held := values.get(DELTA) or values.get(MODEL) or values.get(_BESIDE)):
            self._details["parameters"][name] = self._unstored(number, aliases, share) | facts
            return []
        for first in held.values():
            first.real = facts.get("dtype", first.real)
        attributes = {RUDA_ID: number} | (
            {} if first.spelling == CODES[first.dtype] else {SPELLING: first.spelling}
        )
        about = {"trainable": facts.get("trainable"), "aliases": tuple(aliases)}
        self._add(name, share, held, attributes=attributes, **about)
        for rank, ours in values.get(_BESIDE, {}).items():
            theirs, region = (
                values.get(MODEL, held).get(rank, ours),
                partitions.regions_of(share)[0][rank],
            )
            if (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and not ours.equals(
                theirs, region.size
            ):
                return [repr(name)]
        return []

    def _add(self, name: str, share: Share, held: HeldByRank, /, **about: Any) -> None:
        first = next(iter(held.values()))
        if len(set(map(attrgetter("dtype", "real"), held.values()))) > 1:
            raise malformed(f"the ranks hold {name!r} in different dtypes, or precisions")
        if not partitions.is_cut_as(share, held):  # It is whole, though its parameter may not be.
            if ranks := partitions.differing_copies(held, {}):
                raise malformed(
                    f"{ranks} hold different {name!r}, in a shape that cannot be joined"
                )
            share = Share(first.shape, placing.as_box(share.layout, self._size, False), tuple(held))
        info = TensorInfo(name, share.shape, named(first.real), share.layout, **about)
        if self._tensors.setdefault(name, info) is not info:
            raise malformed("two tensors would have this name", tensor=name)
        is_same, regions = first.dtype == first.real, partitions.regions_of(share)[0]
        self._payloads[name] = info if is_same else replace(info, dtype=named(first.dtype))
        self.pieces[name] = dict(zip(map(regions.__getitem__, held), held.values(), strict=True))

    def _unstored(self, number: int, aliases: list[str], share: Share) -> dict[str, Any]:
        """A parameter that the records list, and whose value they do not hold."""
        described = {"id": number, "aliases": aliases, "shape": share.shape}
        if share.layout != flat_layout(Mesh(dp=self._size)):
            (tables := LayoutTables()).number(share.layout)
            described |= {"world_size": self._size, "layout": json.dumps(tables.tables)}
        return described

    def _add_unreduced(self, hole: Hole) -> None:
        """Each rank's own sums. Without a window, only those of a lone rank have a meaning."""
        size, shares = self._size, {number: self._shares[number][0] for number in hole.ids}
        is_whole = all(not share.layout.steps for share in shares.values())
        is_on_all = [len(record["id"]) for record in hole.records.values()] == [len(shares)] * size
        if shares and not (is_whole and is_on_all and (size == 1 or all(self.rank_values or [0]))):
            hole.container = table.UNJOINED
            return
        for number, share in shares.items():
            held = {
                rank: record["tensors"][number][ITSELF] for rank, record in hole.records.items()
            }
            about = {"role": "gradient", "parameter": (name := self._accounts.names[number][0])}
            if self.rank_values:
                if not all(own[ACCUMULATION]["weight"] for own in self.rank_values):
                    raise malformed(
                        "it has gradients, but their total weight is 0", file=hole.first.path
                    )
                share = Share((size, *share.shape), Mesh(dp=size).split("dp"), share.ranks)
                held = {rank: replace(each, shape=(1, *each.shape)) for rank, each in held.items()}
                about["reduction"] = "sum"
            self._add(model.gradient_name(name), share, held, **about)
            hole.entry["job_size"] = size

    def _optimizers(self) -> dict[str, model.Optimizer]:
        optimizers, known = {}, defaultdict[str, Columns](dict)
        for hole in self._of(OPTIMIZER):
            for record in hole.records.values():
                with as_source(record.path):
                    roles = {n: table.ROLES[flag] for n, flag in record["use_muon"].items()}
                    bind(known[hole.owner], "group", record["group"] | roles, "the ranks give")
            members = {str(n): list[str]() for n in range(hole.first.facts.get("group_count", 0))}
            for number, label in known[hole.owner]["group"].items():
                own = (self._accounts.names[number][0] + s.suffix for s in self._shares[number])
                members.setdefault(str(label), []).extend(own)
            groups = {label: model.ParameterGroup(names) for label, names in members.items()}
            optimizers[hole.owner[1:]] = model.Optimizer("", groups, self._state[hole.owner])
        return optimizers

    def _add_part(self, hole: Hole) -> str | None:
        """Returns a word of it for the user, if its content is unknown."""
        kind, label = hole.container, hole.pattern + f"/{hole.first.key}" * bool(hole.first.key)
        is_shared = self._size > 1 and not RANK.search(hole.pattern)
        follows = hole.first.container is kind and parts.can_follow(
            [*hole.records.values()], is_shared=is_shared
        )
        hole.entry = {"record": kind.name, "part": label} | (
            {} if follows else {"job_size": self._size}
        )
        for rank, record in [*hole.records.items()][: 1 if follows else None]:
            data = record.data
            assert data is not None
            if follows and data.nbytes <= _MOST_IN_A_VALUE:
                hole.entry["bytes"] = data.read()
                continue
            tensor = PackedTensor(
                data.path, data.offset, data.nbytes, (data.nbytes,), "uint8", "uint8"
            )
            share = Share(tensor.shape, model.everywhere(self._size), (rank,))
            about = {"role": "other", "attributes": {RUDA_PART: [label, rank, kind.name]}}
            self._add(f"{DETAILS}/{path_of(label, rank)}", share, {rank: tensor}, **about)
        if kind.category != table.OPAQUE or (follows and parts.is_hollow(hole.first.tree)):
            return None
        return (
            f"{RANK.sub('*', label)}, a {kind.name}, for {'any' if follows else 'the same'} ranks"
        )

    def _described(self, hole: Hole) -> dict[str, Any]:
        records = hole.records
        entry = {"record": hole.container.name, "ids": [*hole.ids], "optimizer": hole.owner[1:]}
        for name in hole.first.facts.keys() & _FACTS:
            entry[name] = _agreed({rank: each.facts[name] for rank, each in records.items()}, name)
        entry["placement"] = {n: axis for r in records.values() for n, axis in r["axis"].items()}
        if hole.container is PLAIN:
            entry["trees"] = sorted(
                {(r.tree, tuple(n for n, _ in r.leaves)) for r in records.values()}
            )
        held = () if hole.container.is_flat else hole.first["tensors"].items()
        entry["is_whole"] = not all(  # though another record may have shards of the same
            partitions.is_cut_as(self._shares[number][0], {min(records): tensor})
            for number, own in held
            for tensor in own.values()
            if not self._shares[number][0].suffix
        )
        return entry | hole.entry

    def _files(self, job: OutlinesByRank) -> list[dict[str, Any]]:
        files, is_merged = [], any(hole.container is not PLAIN for hole in self._of(MODEL))
        for pattern, outlines in job.items():
            first, holes = (
                next(iter(outlines.values())),
                [h for h in self._holes if h.pattern == pattern],
            )
            file = {"path": pattern, "metadata": first.metadata, "outline": first.packed}
            file |= (
                {"ranks": [*outlines], "job_size": self._size} if len(outlines) < self._size else {}
            )
            entries = [h.entry if "part" in h.entry else self._described(h) for h in holes]
            if not (is_merged and [hole.container.category for hole in holes] == [DELTA]):
                files.append(file | {"holes": entries})
        return files


def _agreed(by_rank: dict[int, Any], what: str) -> Any:
    (rank, first), *others = by_rank.items() or [(0, None)]
    for other, value in others:
        if value is not first and value != first:
            sides = f"rank {rank} has {first!r:.200} and rank {other} {value!r:.200}"
            raise malformed(f"{TWO_SAVES}: as its {what}, {sides}")
    return first
