"""From a job's records to a catalog. Its value `ruda` says how to write the same files again."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import replace
from operator import attrgetter
from typing import Any

from anyshard._documents import catalog
from anyshard._documents.catalog import Catalog, Optimizer, ParameterGroup, TensorInfo
from anyshard._documents.conventions import ACCUMULATION, Accumulation
from anyshard._documents.layouts import LayoutTables
from anyshard._dtypes import named
from anyshard._errors import blame, list_some, option
from anyshard._formats.importing import partitions
from anyshard._formats.importing.packed_source import PackedTensor
from anyshard._formats.importing.partitions import HeldByRank, Share
from anyshard._formats.importing.ranks import RANK, path_of
from anyshard._formats.importing.request import Request
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda import parts, placing
from anyshard._formats.ruda.accounts import BESIDE, Accounts, Hole, JobFiles, holes_in, unify_ids
from anyshard._formats.ruda.containers import DELTA, GRADIENTS, MODEL, NOTES, OPTIMIZER, PLAIN
from anyshard._formats.ruda.patterns import Columns, bind
from anyshard._formats.ruda.records import ITSELF, window_of
from anyshard._formats.ruda.states import STEP
from anyshard._formats.ruda.wire import CODES, DETAILS, SPELLING
from anyshard._layout.layout import Mesh
from anyshard._sources.origins import RUDA_ID, RUDA_PART
from anyshard._sources.problems import as_source, malformed, mixed, report

_FACTS = {"config_key", "base_id", "group_count", "owners", "job_size"}
_MOST_IN_A_VALUE = 2**16


class JobAssembly:
    def __init__(self, job: JobFiles, world_size: int, root: str, request: Request) -> None:
        self._size, self._holes = world_size, holes_in(job)
        self._tensors, self._payloads = dict[str, TensorInfo](), dict[str, TensorInfo]()
        self.pieces, self.rank_values = dict[str, Any](), list[dict[str, Any]]()
        self._shares, self._state = dict[int, list[Share]](), defaultdict[str, Any](dict)
        self._details = defaultdict[str, Any](dict, own_ids=unify_ids(self._holes, request))
        for hole in (each for each in self._holes if each.first["job_size"]):
            parts.check_group([*hole.records.values()])
            if hole.container is table.ZERO1 and hole.first.facts["job_size"] != world_size:
                hole.container = table.UNJOINED  # Several groups have one each.
        self._accounts = Accounts(self._of(MODEL, DELTA, OPTIMIZER, GRADIENTS, NOTES), root)
        values = self._window()
        reduced = [GRADIENTS] if values else []
        has_all = not any(hole.container is table.QUANTIZED for hole in self._holes)
        self._accounts.gather(self._of(MODEL, DELTA, OPTIMIZER, *reduced), has_all)
        self._add_parameters(request)
        for hole in () if reduced else self._of(GRADIENTS):
            self._add_unreduced(hole)
        optimizers, self._details["files"] = self._optimizers(), self._files(job)
        self._details["names"] = self._accounts.names_digest
        layouts = (share.layout for own in self._shares.values() for share in own)
        self._details["copies"] = sorted(placing.copy_numbers(layouts, world_size), key=str)
        values[DETAILS] = dict(self._details)
        self.catalog = Catalog(world_size, self._tensors, optimizers, values, len(self.rank_values))
        self.in_files = replace(self.catalog, tensors=self._payloads)  # in the payloads' dtypes

    def _of(self, *categories: str) -> list[Hole]:
        return [hole for hole in self._holes if hole.container.category in categories]

    def _window(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for hole in (each for each in self._of(GRADIENTS, NOTES) if each.first["loss_scale"]):
            for rank, record in hole.records.items():
                with as_source(record.path):
                    shared = vars(window := window_of(record))
                    if hole.container is table.LOCAL_WINDOW:
                        self.rank_values = self.rank_values or [{}] * self._size
                        self.rank_values[rank] = window.to_values()
                        shared = {"loss_scale": window.loss_scale}
                    for name, value in (shared | {"dtype": record.facts["window_dtype"]}).items():
                        if value is not None and facts.setdefault(name, value) != value:
                            both = f"{facts[name]!r:.80} and {value!r:.80}"
                            raise mixed(f"the windows give both {both} as the {name}")
        self._details |= {"gradient_dtype": facts.pop("dtype")} if facts else {}
        return Accumulation(**facts).to_values() if "count" in facts else {}

    def _add_parameters(self, request: Request) -> None:
        accounts, owners = self._accounts, dict.fromkeys(hole.owner for hole in self._of(OPTIMIZER))
        has_experts = any(hole.container is table.EXPERTS for hole in self._holes)
        with blame() as culprit:
            for number, names in accounts.names.items():
                culprit.tensor, sighting = names[0], accounts.sighting(number)
                shares = self._shares[number] = partitions.shares_of(sighting, self._size, request)
                for owner in owners:
                    by_rank = accounts.scalars[owner, number]
                    if shares[1:] and not has_experts:  # Partitions are updated together.
                        _agreed({rank: x.get(STEP) for rank, x in by_rank.items()}, "step count")
                    for share in shares:
                        if scalars := _agreed(_on(share, by_rank), "step count or branch"):
                            self._state[owner][names[0] + share.suffix] = scalars
                for share in shares:
                    self._add_share(number, share)
        if cut := [repr(accounts.names[n][0]) for n, own in self._shares.items() if own[0].suffix]:
            self._details["pieces_of"] = self._size
            cause = f"the ranks hold pieces of {list_some(cut, 3)}, kept apart as NAME@rank-N,"
            cause += " and equal pieces look like copies. If they are of one save, join them with "
            report(cause + option("mesh") + " and " + option("layout"))

    def _add_share(self, number: int, share: Share) -> None:
        accounts, values = self._accounts, {}
        name, *aliases = (each + share.suffix for each in accounts.names[number])
        facts = {key: column[number] for key, column in accounts.facts.items() if number in column}
        for (owner, slot), everyones in accounts.held[number].items():
            held, at = _on(share, everyones), share
            if held and owner not in accounts.ranks_with:  # ZeRO-1 has it on its owner alone.
                at = Share(share.shape, Mesh(dp=self._size).own("dp", held), tuple(held))
            elif held and (absent := accounts.ranks_with[owner] & ({*share.ranks} - {*held})):
                what = slot or ("gradient" if owner == GRADIENTS else "value")
                raise malformed(f"rank {list_some(sorted(absent))} lacks its {what}, unlike others")
            if held and slot:
                about = {"optimizer": owner[1:], "parameter": name, "slot": slot}
                self._add(catalog.slot_name(**about), at, held, role="optimizer", **about)
            elif held and owner == GRADIENTS:
                if facts.get("trainable") is False:
                    raise malformed("it is frozen, and has a gradient")
                self._add(catalog.gradient_name(name), at, held, role="gradient", parameter=name)
            else:
                values[owner] = held
        if any(step.axes == ("dp",) for step in placing.splits_of(share.layout)):
            self._details["cut"][number] = True
        if not (held := values.get(DELTA) or values.get(MODEL) or values.get(BESIDE, {})):
            self._details["parameters"][name] = self._unstored(number, aliases, share) | facts
            return
        for tensor in held.values():
            tensor.real = facts.get("dtype", tensor.real)
        spelling = {} if tensor.spelling == CODES[tensor.dtype] else {SPELLING: tensor.spelling}
        marks = {"trainable": facts.get("trainable"), "attributes": {RUDA_ID: number, **spelling}}
        self._add(name, share, held, aliases=tuple(aliases), **marks)
        for rank, ours in values.get(BESIDE, {}).items():
            theirs = values.get(MODEL, held).get(rank, ours)
            is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            if is_alike and not ours.equals(theirs, partitions.regions_of(share)[0][rank].size):
                report(f"the plain module record has another {name!r}; only its name counts")
                break

    def _add(self, name: str, share: Share, held: HeldByRank, /, **about: Any) -> None:
        first = next(iter(held.values()))
        if len(set(map(attrgetter("dtype", "real"), held.values()))) > 1:
            raise malformed(f"the ranks hold {name!r} in different dtypes, or precisions")
        if not partitions.is_cut_as(share, held):  # It is whole, though its parameter may not be.
            if ranks := partitions.differing_copies(held, {}):
                raise malformed(f"{ranks} hold different {name!r}, in shapes that do not join")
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
        weights = [own[ACCUMULATION]["weight"] for own in self.rank_values if own]
        if shares and not all(weights):
            raise malformed("it has gradients, but their total weight is 0", file=hole.first.path)
        is_whole = all(not share.layout.steps for share in shares.values())
        is_on_all = [len(record["id"]) for record in hole.records.values()] == [len(shares)] * size
        if shares and not (is_whole and is_on_all and size in (1, len(weights))):
            hole.container = table.UNJOINED
            return
        for number, share in shares.items():
            held = {rank: each["tensors"][number][ITSELF] for rank, each in hole.records.items()}
            about = {"role": "gradient", "parameter": (name := self._accounts.names[number][0])}
            if weights:
                share = Share((size, *share.shape), Mesh(dp=size).split("dp"), share.ranks)
                held = {rank: replace(each, shape=(1, *each.shape)) for rank, each in held.items()}
                about["reduction"] = "sum"
            self._add(catalog.gradient_name(name), share, held, **about)
            hole.first.columns["job_size"] = {None: size}

    def _optimizers(self) -> dict[str, Optimizer]:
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
            groups = {label: ParameterGroup(names) for label, names in members.items()}
            optimizers[hole.owner[1:]] = Optimizer("", groups, self._state[hole.owner])
        return optimizers

    def _files(self, job: JobFiles) -> list[dict[str, Any]]:
        files, is_merged = [], any(hole.container is not PLAIN for hole in self._of(MODEL))
        entries = {hole: self._add_part(hole) for hole in self._of(*table.CARRIED)}
        parts.report_unknown(entries)
        for pattern, outlines in job.items():
            first = next(iter(outlines.values()))
            file: dict[str, Any] = {
                "path": pattern,
                "metadata": first.metadata,
                "outline": first.packed,
            }
            if len(outlines) < self._size:
                file |= {"ranks": [*outlines], "job_size": self._size}
            holes = [hole for hole in self._holes if hole.pattern == pattern]
            if not (is_merged and [hole.container.category for hole in holes] == [DELTA]):
                files.append(file | {"holes": [entries.get(h) or self._entry(h) for h in holes]})
        return files

    def _add_part(self, hole: Hole) -> dict[str, Any]:
        kind, label = hole.container, hole.pattern + f"/{hole.first.key}" * bool(hole.first.key)
        entry: dict[str, Any] = {"record": kind.name, "part": label}
        follows = parts.can_follow(hole, is_shared=self._size > 1 and not RANK.search(label))
        for rank, record in [*hole.records.items()][: 1 if follows else None]:
            data: Any = record.data
            if (size := data.nbytes) <= _MOST_IN_A_VALUE and follows:
                return entry | {"bytes": data.read()}
            tensor = PackedTensor(data.path, data.offset, size, (size,), "uint8", "uint8")
            share = Share(tensor.shape, catalog.everywhere(self._size), (rank,))
            about = {"role": "other", "attributes": {RUDA_PART: [label, rank, kind.name]}}
            self._add(f"{DETAILS}/{path_of(label, rank)}", share, {rank: tensor}, **about)
        return entry if follows else entry | {"job_size": self._size}

    def _entry(self, hole: Hole) -> dict[str, Any]:
        records, kind = hole.records, hole.container
        entry: dict[str, Any] = {"record": kind.name, "optimizer": hole.owner[1:]}
        for name in hole.first.facts.keys() & _FACTS:
            entry[name] = _agreed({n: r[name][None] for n, r in records.items() if r[name]}, name)
        entry["placement"] = {n: axis for r in records.values() for n, axis in r["axis"].items()}
        trees = {(r.tree, tuple(n for n, _ in r.leaves)) for r in records.values() if r.leaves}
        tensors = hole.first["tensors"].items()
        held = ((self._shares[number][0], x) for number, own in tensors for x in own.values())
        # Its tensors may be whole, though another record has shards of them.
        is_cut = (s.suffix or partitions.is_cut_as(s, {min(records): tensor}) for s, tensor in held)
        is_whole = not (kind.is_flat or all(is_cut))
        return entry | {"ids": [*hole.ids], "trees": sorted(trees), "is_whole": is_whole}


def _on(share: Share, by_rank: dict[int, Any]) -> dict[int, Any]:
    return {n: by_rank[n] for n in share.ranks if n in by_rank} if share.suffix else by_rank


def _agreed(by_rank: dict[int, Any], what: str) -> Any:
    (rank, first), *others = by_rank.items() or [(0, None)]
    for other, value in others:
        if value is not first and value != first:
            sides = f"rank {rank} has {first!r:.200} and rank {other} {value!r:.200}"
            raise mixed(f"as its {what}, {sides}")
    return first
