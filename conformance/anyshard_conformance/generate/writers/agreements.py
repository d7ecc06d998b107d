"""Writer-level cases on what ranks have to agree on."""

from collections.abc import Iterator

from anyshard_conformance.cases import Case
from anyshard_conformance.content import member_layout
from anyshard_conformance.generate import training
from anyshard_conformance.generate.kit import (
    FLATTEN,
    SMALL,
    W,
    bucket,
    case,
    content,
    explicit,
    laid_out,
    mapping,
    mesh,
    number,
    on,
    own,
    pad,
    rows,
    series,
    setting,
    slot,
    split,
    stored,
    tensor,
    uncommitted,
)
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import commit, inspect, rejected, save_part, save_parts

# A name for a difference, and what each of two ranks has.
_Pairs = dict[str, tuple[Json, Json]]


def cases() -> Iterator[Case]:
    yield from _disagreements()
    yield from _differing_members()
    yield from _differing_documents()


def _disagreements() -> Iterator[Case]:
    def optimizer(**members: Json) -> Json:
        return SMALL | {"optimizers": [{"name": "optimizer", **members}]}

    def group(name: str, lr: float) -> Json:
        values = {"lr": number(lr)}
        return optimizer(groups=[{"name": name, "parameters": ["w"], "hyperparameters": values}])

    def halves(first: list[int], second: list[int]) -> Json:
        return laid_out(SMALL, 2, explicit((0, [[first], [[0, 3]]]), (1, [[second], [[0, 3]]])))

    def replica(first: int) -> Json:
        return content(2, tensor("w", [2], on(mesh(dp=2)), first=first))

    def value(tree: Json) -> Json:
        return SMALL | {"values": {"v": tree}}

    def alone(name: str, rank: int, **members: Json) -> Json:
        return content(2, tensor(name, [2], on(mesh(pp=2), own("pp", rank)), **members))

    moments = content(2, W, slot(W, "exp_avg", 1))
    for name, cited, code, description, first, second in (
        (
            "world-sizes",
            "COM-2",
            "disagreement missing_rank",
            "give different world sizes",
            content(2),
            content(3),
        ),
        (
            "dtypes",
            "COM-2",
            "disagreement",
            "give a slot different dtypes",
            moments,
            content(2, W, slot(W, "exp_avg", 1, dtype="bfloat16")),
        ),
        (
            "layouts",
            "COM-2",
            "disagreement",
            "give different rules for one split",
            SMALL,
            laid_out(SMALL, 2, rows(2, rule="balanced")),
        ),
        (
            "trainability",
            "COM-2",
            "disagreement",
            "differ on whether a weight is trained",
            content(2, W | {"trainable": True}),
            content(2, W | {"trainable": False}),
        ),
        (
            "step-counts",
            "COM-2",
            "disagreement",
            "give a parameter different step counts",
            optimizer(state={"w": {"step": 7}}),
            optimizer(state={"w": {"step": 8}}),
        ),
        (
            "hyperparameters",
            "COM-2",
            "disagreement",
            "give a group different rates",
            group("g", 0.1),
            group("g", 0.2),
        ),
        (
            "groups",
            "COM-2",
            "disagreement",
            "put a parameter in different groups",
            group("g", 0.1),
            group("h", 0.1),
        ),
        (
            "value-types",
            "COM-2 MOD-7",
            "disagreement",
            "give a shared value as 1 and as 1.0",
            value(1),
            value(number(1.0)),
        ),
        (
            "signed-zeros",
            "COM-2 MOD-7",
            "disagreement",
            "give a shared value as 0.0 and -0.0",
            value(number(0.0)),
            value(number(-0.0)),
        ),
        (
            "replicas",
            "COM-4 WRI-5",
            "disagreement",
            "hold different bits as replicas",
            replica(1),
            replica(3),
        ),
        ("slots", "COM-3 WRI-4", "gap", "differ on whether a slot exists", moments, SMALL),
        (
            "ties",
            "COM-11 MOD-1",
            "invalid_argument invalid_document",
            "have one name as an alias and as a tensor",
            alone("embed", 0, aliases=["head"]),
            alone("head", 1),
        ),
    ):
        yield case(
            f"writer/invalid/other-{name}",
            cited,
            f"Two ranks {description}.",
            {},
            save_part(first, 0),
            save_part(second, 1),
            rejected(commit(), *code.split()),
            inspect(None),
        )
    for code, body in (("gap", halves([0, 2], [3, 5])), ("overlap", halves([0, 3], [2, 5]))):
        yield case(
            f"writer/invalid/regions-{code}",
            "COM-3 MOD-9",
            f"Row 2 of explicit regions is the {code}.",
            {},
            *save_parts(body),
            rejected(commit(), code),
            inspect(None),
        )


def _differing_members() -> Iterator[Case]:
    """The tensor has no elements, so that the difference is the only fault."""
    empty = tensor("e", [0, 8], rows(2))
    groups: tuple[tuple[str, _Pairs, Json], ...] = (
        ("tensor", _tensor_members(), lambda each: content(2, empty | each)),
        ("layout", _layouts(), lambda each: content(2, empty | {"layout": each})),
        ("value", _values(), lambda each: content(2, values={"v": each})),
        ("optimizer", _optimizers(), lambda each: content(2, optimizers=[{"name": "o"} | each])),
    )
    for kind, pairs, build in groups:
        for name, (first, second) in pairs.items():
            yield case(
                f"writer/invalid/other-{kind}-{name}",
                "COM-2",
                f"Two ranks differ on one {kind}, in only this: {name.replace('-', ' ')}.",
                {},
                save_part(build(first), 0),
                save_part(build(second), 1),
                rejected(commit(), "disagreement"),
                inspect(None),
            )


def _tensor_members() -> _Pairs:
    state = {"role": "optimizer", "parameter": "p", "optimizer": "o", "slot": "m"}
    addends = {"role": "gradient", "parameter": "p", "shape": [2, 0]}
    return {
        "extent": ({}, {"shape": [0, 9]}),
        "extent-beyond-32-bits": ({}, {"shape": [0, 2**32 + 8]}),
        "dimensions": ({}, {"shape": [0, 8, 1]}),
        "carrier": ({}, {"dtype": "float8_e5m2"}),
        "role": ({}, {"role": "buffer"}),
        "parameter": (state, state | {"parameter": "q"}),
        "optimizer": (state, state | {"optimizer": "muon"}),
        "slot": (state, state | {"slot": "v"}),
        "reduction": (addends | {"reduction": "sum"}, addends | {"reduction": "mean"}),
        "reduction-given": (addends, addends | {"reduction": "sum"}),
        "trainable-given": ({}, {"trainable": False}),
        "more-aliases": ({"aliases": ["a"]}, {"aliases": ["a", "b"]}),
        "fewer-aliases": ({"aliases": ["a"]}, {}),
        "order-of-aliases": ({"aliases": ["a", "b"]}, {"aliases": ["b", "a"]}),
        "attribute": ({"attributes": {"a": 1}}, {"attributes": {"a": 2}}),
        "more-attributes": ({}, {"attributes": {"a": None}}),
        "fewer-attributes": ({"attributes": {"a": 1}}, {}),
    }


def _layouts() -> _Pairs:
    two, grid = mesh(dp=2), mesh(dp=2, tp=1)
    flat = on(two, FLATTEN)

    def member(other: Json = None, **settings: Json) -> Json:
        buffer = bucket({"e": ([0, 8], flat), "idle": ([2], flat)})[0]["steps"][-1]["buffer"]
        ours, idle = buffer["members"]
        return member_layout(buffer | {"members": [ours, idle | (other or {})]} | settings, 0)

    twins = bucket({"e": ([0, 8], flat), "f": ([0, 8], flat)})

    def padded(axis: str = "", dim: int = 0, **options: Json) -> Json:
        return on(two, pad(axis, dim, **options))

    return {
        "axis-name": (on(two), on(mesh(tp=2))),
        "axis-sizes": (on(grid), on(mesh(dp=1, tp=2))),
        "more-axes": (on(two), on(grid)),
        "order-of-axes": (on(grid), on(mesh(tp=1, dp=2))),
        "ranks-listed": (on(two), on(mesh([0, 1], dp=2))),
        "order-of-ranks": (on(mesh([0, 1], dp=2)), on(mesh([1, 0], dp=2))),
        "more-steps": (rows(2), on(two, split("dp"), FLATTEN)),
        "owners": (on(two, own("dp", 0)), on(two, own("dp", 0, 1))),
        "split-axis": (on(grid, split("dp")), on(grid, split("tp"))),
        "split-dim": (rows(2), on(two, split("dp", 1))),
        "dim-from-the-end": (rows(2), on(two, split("dp", -2))),
        "unit": (rows(2), rows(2, unit=2)),
        "parts-given": (rows(2), rows(2, parts=2)),
        "sections": (rows(2), rows(2, sections=2)),
        "sizes": (on(two, split("dp", 1, rule=[3, 5])), on(two, split("dp", 1, rule=[5, 3]))),
        "pad-dim": (padded(), padded(dim=1)),
        "pad-axis": (padded(), padded("dp")),
        "pad-multiple": (padded(), padded(multiple=2)),
        "pad-per-rank": (padded(), padded(per_rank=2)),
        "explicit-regions": (rows(2), explicit((1, [[[0, 0]], [[0, 8]]]))),
        "buffer-name": (member(), member(name="bucket1")),
        "buffer-axis": (member(), member(axis=[])),
        "buffer-align": (member(), member(align=2)),
        "buffer-multiple": (member(), member(multiple=2)),
        "buffer-per-rank": (member(), member(per_rank=2)),
        "buffer-offsets": (member(offsets=[0, 0]), member(offsets=[0, 2])),
        "buffer-length": (member(offsets=[0, 0]), member(offsets=[0, 0], length=2)),
        "member-index": (twins[0], twins[1]),
        "member-name": (member(), member({"name": "other"})),
        "member-shape": (member(), member({"shape": [4]})),
        "member-layout": (member(), member({"layout": on(two, FLATTEN, pad(""))})),
    }


def _values() -> _Pairs:
    def array(dtype: str = "uint8", shape: tuple[int, ...] = (2,), data: str = "AAE=") -> Json:
        return {"array": {"dtype": dtype, "shape": list(shape), "data": data}}

    return {
        "bit-32": (1, 2**32 + 1),
        "bit-0-of-54": ({"int": str(2**53)}, {"int": str(2**53 + 1)}),
        "bit-64": ({"int": "1"}, {"int": str(2**64 + 1)}),
        "bit-128": ({"int": str(2**130)}, {"int": str(2**130 + 2**128)}),
        "last-bit-of-float": (number(0.3), number(0.1 + 0.2)),
        "nan-or-infinity": (number(float("nan")), number(float("inf"))),
        "true-or-1": (True, 1),
        "none-or-false": (None, False),
        "text-or-integer": ("1", 1),
        "text-or-bytes": ("AAE=", {"bytes": "AAE="}),
        "text-or-its-bytes": ("a", {"bytes": "YQ=="}),
        "normal-form": ("\u00e9", "e\u0301"),
        "list-or-tuple": ([1], {"tuple": [1]}),
        "order-of-items": ([1, 2], [2, 1]),
        "more-items": ([1], [1, 2]),
        "fewer-items": ({"tuple": [1, 2]}, {"tuple": [1]}),
        "more-keys": (mapping(a=1), mapping(a=1, b=None)),
        "type-of-key": ({"map": [[1, 0]]}, {"map": [[number(1.0), 0]]}),
        "item-of-map": (mapping(a=1, b=[2]), mapping(a=1, b=[3])),
        "array-dtype": (array(), array("int8")),
        "array-shape": (array(), array(shape=(2, 1))),
        "array-data": (array(), array(data="AAI=")),
    }


def _optimizers() -> _Pairs:
    def group(**values: Json) -> Json:
        return {"groups": [{"name": "g", "parameters": [], "hyperparameters": values}]}

    return {
        "algorithm": ({"algorithm": "Adam"}, {"algorithm": "AdamW"}),
        "algorithm-given": ({}, {"algorithm": "AdamW"}),
        "attribute": ({"attributes": {"a": 1}}, {"attributes": {"a": 2}}),
        "attribute-of-none": ({"attributes": {"a": None}}, {"attributes": {"a": 1}}),
        "attribute-named-proto": (
            {"attributes": {"__proto__": 1}},
            {"attributes": {"__proto__": 2}},
        ),
        "more-hyperparameters": (group(lr=1), group(lr=1, decay=0)),
        "fewer-hyperparameters": (group(lr=1), group()),
        "empty-state": ({"state": {"p": {}}}, {"state": {"p": {"step": 1}}}),
        "less-state": ({"state": {"p": {"step": 1, "mu": 0}}}, {"state": {"p": {"step": 1}}}),
        "more-state": ({"state": {"p": {"step": 1}}}, {"state": {"p": {"step": 1, "mu": 0}}}),
    }


def _differing_documents() -> Iterator[Case]:
    """What no request can make a writer do, and what only a third rank does."""
    copies = content(3, tensor("w", [2], on(mesh(dp=3))))
    halves = content(4, tensor("w", [2], on(mesh(tp=2, dp=2), split("tp"))))
    counted = stored(copies, declaration=setting("value_ranks", to=3))
    good, later = stored(copies), stored(copies, declaration=setting("tensors", 0, "replica", to=1))
    for name, cited, description, files in (
        ("value-ranks", "COM-2", "Ranks give different `value_ranks`.", (good, good, counted)),
        ("replica", "COM-2 WRI-9", "Holders choose different replicas.", (good, good, later)),
    ):
        refusal = rejected(commit(), "disagreement")
        yield case(f"writer/invalid/other-{name}", cited, description, uncommitted(*files), refusal)
    staged = tensor("e", [0], on(mesh(pp=3), own("pp", 1, 2)))
    changed = halves["tensors"][0] | {"data": "0103"}
    for name, cited, code, description, body, last in (
        (
            "value-on-last-rank",
            "COM-2",
            "disagreement",
            "Only the last of three ranks gives a value differently.",
            copies | {"values": {"v": 1}},
            copies | {"values": {"v": 2}},
        ),
        (
            "tensor-on-last-rank",
            "COM-2",
            "disagreement",
            "Only the last of three ranks gives a tensor another role.",
            copies,
            content(3, copies["tensors"][0] | {"role": "buffer"}),
        ),
        (
            "tensor-on-later-ranks",
            "COM-2",
            "disagreement",
            "Two ranks differ on a tensor that rank 0 does not know.",
            content(3, staged),
            content(3, staged | {"role": "buffer"}),
        ),
        (
            "tensors-on-idle-replica",
            "COM-3 WRI-4",
            "gap disagreement",
            "A replica that would store nothing has not declared the tensor.",
            copies,
            content(3),
        ),
        (
            "bits-on-last-rank",
            "COM-4",
            "disagreement",
            "Only the last of three replicas holds other bits.",
            copies,
            content(3, tensor("w", [2], on(mesh(dp=3)), first=5)),
        ),
        (
            "bits-in-last-cut",
            "COM-4",
            "disagreement",
            "Only the replicas of the second cut hold different bits.",
            halves,
            content(4, changed),
        ),
        (
            "tensors-on-empty-rank",
            "COM-3 WRI-4",
            "gap",
            "A holder whose view is empty has not declared the tensor.",
            content(3, tensor("w", [2], rows(3))),
            content(3),
        ),
    ):
        *parts, _ = save_parts(body)
        taken = (
            *parts,
            save_part(last, len(parts)),
            rejected(commit(), *code.split()),
            inspect(None),
        )
        yield case(f"writer/invalid/other-{name}", cited, description, {}, *taken)
    checked = {
        n: stored(copies, part=setting("replica_crcs", to={"w": n})) for n in (0, 1, 2**32 - 1)
    }
    yield series(
        "writer/invalid/replica-crc-left-out",
        "COM-4",
        "One replica gives a CRC that might stand for none, and the others give none.",
        {str(n): uncommitted(files, good, good) for n, files in checked.items()},
        rejected(commit(), "disagreement"),
    )

    def apart(*tensors: Json, **members: Json) -> list[Json]:
        held = (on(mesh(pp=2), own("pp", rank)) for rank in (0, 1))
        placed = (each | {"layout": layout} for each, layout in zip(tensors, held, strict=False))
        return save_parts(content(2, *placed, **members))

    moment, gradient = slot(W, "m", 1), W | {"role": "gradient", "parameter": "p"}
    unopened = training.window(microbatches=0, count=0, weight=number(0.0))
    for name, cited, description, parts in (
        ("slot-twice", "MOD-4", "one slot under two names", apart(moment, moment | {"name": "m"})),
        (
            "component-absent",
            "MOD-10",
            "two of AWQ's three",
            apart(*training.quantized(2)["tensors"]),
        ),
        (
            "early-gradient",
            "MOD-11",
            "a gradient and no microbatch",
            [apart(gradient)[0], save_part(content(2, values=unopened), 1)],
        ),
    ):
        refusal = rejected(commit(), "invalid_argument", "invalid_document")
        description = f"Between them, the ranks have {description}."
        yield case(f"writer/invalid/{name}", f"COM-11 {cited}", description, {}, *parts, refusal)
