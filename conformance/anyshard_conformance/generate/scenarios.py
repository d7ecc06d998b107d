"""Valid checkpoints, each in two layouts, and the cases that they make at each level."""

from collections.abc import Iterator
from typing import NamedTuple

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.content import WIDTHS, fragile
from anyshard_conformance.encoder import Storage
from anyshard_conformance.generate import training, traps
from anyshard_conformance.generate.kit import (
    FLATTEN,
    bucket,
    case,
    content,
    explicit,
    flat_rows,
    laid_out,
    mapping,
    mesh,
    on,
    own,
    pad,
    rows,
    split,
    stored,
    tensor,
)
from anyshard_conformance.oracle import Json

_OF_CORE = ("MOD-1", "MOD-2", "LAY-11", "LIM-1")
_ALL = "core full writer resharder"
_ABOVE_CORE = "full writer resharder"


class Scenario(NamedTuple):
    name: str
    levels: str
    requirements: str
    description: str
    saved: Json
    target: Json


def cases() -> Iterator[Case]:
    for name, levels, cited, description, saved, target in (*_layouts(), *_training(), *_traps()):
        files, describe = stored(saved, Storage(8, 4)), steps.describe(saved)
        by_level = {
            "core": ("CORE-6", files, steps.read_all(saved)),
            "full": (
                "READ-2",
                files,
                [describe, *steps.load_all(target), steps.request("validate")],
            ),
            "writer": (
                "MOD-9 IDX-3",
                {},
                [*steps.save_parts(saved), steps.commit(), steps.inspect(saved, replica_crcs=True)],
            ),
            "resharder": (
                "RES-1",
                files,
                [steps.reshard(target, steps.PATH, "result"), steps.inspect(target, "result")],
            ),
        }
        for level in levels.split():
            duty, given, taken = by_level[level]
            own_ids = [each for each in cited.split() if _binds(each, level)]
            requirements = " ".join(dict.fromkeys([*duty.split(), *own_ids]))
            yield case(f"{level}/valid/{name}", requirements, description, given, *taken)


def _binds(requirement: str, level: str) -> bool:
    if level == "core":  # It finds its regions in the index, and needs no layouts.
        return requirement in _OF_CORE
    return level == "writer" or not requirement.startswith("WRI-")


def _one(
    name: str,
    levels: str,
    cited: str,
    description: str,
    shape: list[int],
    *layouts: tuple[int, Json],
) -> Scenario:
    saved, target = (content(n, tensor("w", shape, layout)) for n, layout in layouts)
    return Scenario(name, levels, cited, description, saved, target)


def _many_splits(dp: int, tp: int, shift: int) -> Json:
    """`shift` pairs each tensor with another layout."""
    grid, shape = mesh(dp=dp, tp=tp), [18, 2]
    splits = [
        split("dp", rule=rule, unit=unit, sections=sections)
        for rule in ("ceil", "balanced")
        for unit in (1, 2, 5)
        for sections in (1, [7, 3, 8])
    ]
    layouts = [on(grid, each, split("tp", unit=2)) for each in splits]
    layouts += [on(grid, split("dp", rule="even", unit=unit)) for unit in (1, 3)]
    layouts += [on(grid, split("tp dp", rule=rule)) for rule in ("ceil", "even")]
    members = {name: (shape, on(grid, FLATTEN)) for name in "abc"}
    layouts += bucket(members, axis="dp tp", align=5, per_rank=3)
    layouts = layouts[shift:] + layouts[:shift]
    return content(dp * tp, *(tensor(f"w{n}", shape, x, first=n) for n, x in enumerate(layouts)))


def _near_twins() -> Json:
    flat = on(mesh(dp=2), FLATTEN)
    late = on(mesh(dp=2), FLATTEN, pad("", multiple=3))
    return content(
        2,
        *(tensor(f"on{rank}", [2], on(mesh([rank], dp=1))) for rank in (0, 1)),
        *(tensor(x, [2], bucket({x: ([2], flat)})[0]) for x in "ab"),
        tensor("empty", [0], bucket({"empty": ([0], flat)}, offsets=[0], length=0)[0]),
        tensor("crc0", [4], late, data="ab9be09b"),
    )


def _layouts() -> Iterator[Scenario]:
    grid = mesh(dp=2, tp=2)
    yield _one(
        "uneven-tail",
        _ALL,
        "LAY-7",
        "Seven rows are cut 3, 3, 1, or else 4, 3.",
        [7, 2],
        (3, rows(3)),
        (2, rows(2)),
    )
    yield _one(
        "empty-last-ranks",
        _ALL,
        "LAY-7 WRI-4",
        "There are more ranks than a ceil split has use for.",
        [6],
        (4, rows(4)),
        (8, rows(8)),
    )
    yield _one(
        "balanced",
        _ABOVE_CORE,
        "LAY-7",
        "The first cuts each take one unit of the remainder.",
        [7],
        (3, rows(3, rule="balanced")),
        (3, rows(3, rule="balanced", unit=2)),
    )
    yield _one(
        "short-last-unit",
        _ABOVE_CORE,
        "LAY-7",
        "Five rows are three units of two, and seven are three units of three.",
        [5, 7],
        (2, rows(2, unit=2)),
        (2, on(mesh(dp=2), split("dp", 1, unit=3))),
    )
    yield _one(
        "short-last-unit-balanced",
        _ABOVE_CORE,
        "LAY-7",
        "Each section ends in a short unit, which counts as one.",
        [12],
        (2, rows(2, rule="balanced", unit=2, sections=[5, 7])),
        (3, rows(3, rule="balanced", unit=4, sections=2)),
    )
    yield Scenario(
        "many-splits",
        _ABOVE_CORE,
        "LAY-7 LAY-8",
        "Each rule meets each unit and kind of section, and aligned members meet a buffer's cuts.",
        _many_splits(3, 2, 0),
        _many_splits(2, 3, 7),
    )
    yield _one(
        "wide-options",
        _ABOVE_CORE,
        "LAY-6 LIM-1",
        "A unit and a number of parts are beyond 2^31 and 2^32.",
        [4, 4],
        (4, on(grid, split("dp", unit=2**32 + 1), split("tp", 1, parts=2**31))),
        (4, on(grid, split("dp", parts=2**32 + 1), split("tp", 1, unit=2**53 - 1))),
    )
    yield _one(
        "explicit-sizes",
        "full writer",
        "LAY-6",
        "A split has listed sizes, one of them 0.",
        [5],
        (3, rows(3, rule=[1, 0, 4])),
        (2, rows(2, rule=[3, 2])),
    )
    yield _one(
        "rows-to-columns",
        _ALL,
        "LAY-7",
        "Each piece of one layout meets each of the other.",
        [3, 4],
        (2, on(mesh(tp=2), split("tp", -1, rule="even"))),
        (3, rows(3)),
    )
    yield _one(
        "nested-splits",
        _ABOVE_CORE,
        "LAY-3",
        "Two splits cut one dimension, in the order given.",
        [7],
        (4, on(grid, split("tp"), split("dp"))),
        (4, on(grid, split("dp"), split("tp"))),
    )
    yield _one(
        "joined-axes",
        "full writer",
        "LAY-4",
        "Two axes act as one, in the order listed.",
        [9],
        (4, on(grid, split("tp dp"))),
        (6, on(mesh(dp=2, tp=3), split("tp dp"))),
    )
    yield _one(
        "sections",
        _ALL,
        "LAY-7 LAY-11",
        "Each rank has its share of each section of a fused weight.",
        [8, 2],
        (2, rows(2, sections=2)),
        (2, rows(2, sections=[4, 1, 3])),
    )
    yield _one(
        "fewer-heads-than-ranks",
        _ABOVE_CORE,
        "LAY-6",
        "Neighbouring ranks take the same cut.",
        [4],
        (4, rows(4, unit=2, parts=2)),
        (6, rows(6, parts=3)),
    )
    yield _one(
        "flat-ranges",
        _ALL,
        "LAY-3 LAY-11",
        "Cuts of a flattened tensor end in the middle of rows.",
        [2, 5],
        (3, flat_rows(3)),
        (4, on(grid, split("tp", 1), FLATTEN, pad("dp"), split("dp"))),
    )
    inner = on(mesh(dp=2), pad("", 1, multiple=4), FLATTEN, pad("dp", per_rank=5), split("dp"))
    yield _one(
        "padding-inside-flat",
        _ABOVE_CORE,
        "LAY-3",
        "Padded rows are flattened, padding and all.",
        [3, 3],
        (2, inner),
        (2, on(mesh(dp=2), pad("dp", 1, multiple=3), FLATTEN, split("dp"))),
    )
    yield _one(
        "some-ranks",
        _ABOVE_CORE,
        "LAY-2 LAY-5",
        "Only some ranks hold a tensor, in any order.",
        [5],
        (3, on(mesh([2, 0], tp=2), split("tp"))),
        (4, on(grid, own("dp", 1), split("tp"))),
    )
    regions = explicit(
        (0, [[[4, 6], [0, 2]], [[0, 4]]], [0, 5]),
        (2, [[[4, 6], [0, 2]], [[0, 4]]], [5, 16]),
        (0, [[[2, 4]], [[3, 4], [0, 3]]]),
    )
    yield _one(
        "explicit-regions",
        _ALL,
        "LAY-11",
        "A rank has several regions, whose intervals descend.",
        [6, 4],
        (3, regions),
        (2, rows(2)),
    )
    weight = tensor("w", [3], on(grid, split("tp")))
    hybrid = content(4, weight | {"replica": 1}, weight | {"name": "v"})
    yield Scenario(
        "replicas",
        _ALL,
        "LAY-10 WRI-5",
        "One replica of each cut stores it.",
        hybrid,
        laid_out(hybrid, 2, on(mesh(dp=2))),
    )
    cut, whole = bucket(
        {"w": ([3], on(grid, split("tp"), FLATTEN)), "v": ([3], on(grid, FLATTEN))}, per_rank=3
    )
    apart = content(4, tensor("w", [3], cut), tensor("v", [3], whole, first=4))
    yield Scenario(
        "replicas-cut-apart",
        _ALL,
        "LAY-10 WRI-5",
        "The member before it differs in length, so a tensor's replicas are cut in other places.",
        apart,
        laid_out(apart, 2, rows(2)),
    )
    yield Scenario(
        "nearly-equal-entries",
        "writer resharder",
        "LAY-12 WRI-5",
        "Meshes and flat buffers differ in one thing each, and a length and a replica CRC are 0.",
        _near_twins(),
        _near_twins(),
    )
    yield _one(
        "replicas-by-position",
        _ABOVE_CORE,
        "LAY-10",
        "Replica 0 is at the first mesh position, and is the last rank.",
        [1, 4],
        (2, on(mesh([1, 0], dp=2))),
        (2, on(mesh(dp=2), pad("", multiple=2), FLATTEN, split("dp", rule=[6, 2]))),
    )
    shapes: Json = {"scalar": [], "one": [1], "none": [0], "hollow": [2, 0, 3]}
    tiny = content(2, *(tensor(x, shapes[x], on(mesh(dp=2)), first=7) for x in shapes))
    yield Scenario(
        "scalars-and-empty",
        _ALL,
        "",
        "A scalar has one element and no dimension; others have none.",
        tiny,
        laid_out(tiny, 2, flat_rows(2), rows(2), rows(2), on(mesh(dp=2), split("dp", 2))),
    )
    bits = content(1, *(tensor(each, [5], rows(1), each, data=fragile(each, 5)) for each in WIDTHS))
    yield Scenario(
        "every-dtype",
        _ALL,
        "MOD-2",
        "Each dtype keeps -0.0, NaN payloads and signalling NaNs.",
        bits,
        laid_out(bits, 1, flat_rows(1)),
    )
    names = ("../zarr.json", "a/b", "A/B", "\u00e9", "e\u0301", "\0", "*", "\U0001f600")
    odd = content(1, *(tensor(name, [1], rows(1), first=k) for k, name in enumerate(names, 1)))
    yield Scenario(
        "awkward-names",
        _ALL,
        "MOD-1",
        "Names are neither paths nor patterns, nor normalised.",
        odd,
        laid_out(odd, 2, rows(2)),
    )
    deep: Json = 0
    for _ in range(29):
        deep = {"tuple": [deep]}
    whose = {"weight": "q", "scheme": "any", "components": ["e"], "component": "e"}
    label = mapping(**whose, shape=[0], settings=mapping(deep=deep))
    large = content(
        1,
        tensor("w", [2, *[1] * 14, 2], rows(1), aliases=["n" * 4096]),
        tensor("e", [0], rows(1, sections=1024), attributes={"anyshard.quantized": label}),
        values={"v": {"tuple": [{"tuple": [deep]}]}},
    )
    yield Scenario(
        "at-the-limits",
        "core full writer",
        "LIM-1",
        "16 dimensions, 1,024 sections, a 4,096-byte name, 32 nestings.",
        large,
        laid_out(large, 2, rows(2)),
    )
    yield Scenario(
        "buffer-offsets",
        _ABOVE_CORE,
        "LAY-8",
        "A flat buffer has explicit offsets and a length.",
        _at_offsets(2),
        _at_offsets(3),
    )


def _traps() -> Iterator[Scenario]:
    for name, levels, cited, description, build in (
        ("special-names", _ALL, "MOD-1", "Names mean something to some language.", traps.names),
        (
            "order-kept",
            _ABOVE_CORE,
            "MOD-12",
            "Maps, groups and lists keep their order.",
            traps.orders,
        ),
        (
            "wide-values",
            _ABOVE_CORE,
            "MOD-7",
            "Numbers and keys are exact at any width.",
            traps.numbers,
        ),
        (
            "nothing-values",
            _ABOVE_CORE,
            "MOD-7",
            "What is empty, zero or false is kept.",
            traps.nothings,
        ),
        (
            "wide-extents",
            _ALL,
            "LIM-1",
            "Empty tensors have extents up to 2^53 - 1.",
            traps.extents,
        ),
        ("bool-of-two", "core full resharder", "MOD-2", "A bool is neither 0 nor 1.", traps.bools),
        ("no-tensors", _ABOVE_CORE, "", "There is nothing but the world size.", content),
    ):
        yield Scenario(name, levels, cited, description, build(2), build(1))
    yield Scenario(
        "packed-labels",
        _ABOVE_CORE,
        "MOD-10",
        "FP4 words and a tensor subclass have schemes of their own, which no reader interprets.",
        training.packed(3),
        training.packed(2),
    )


def _at_offsets(n: int) -> Json:
    flat = [3], on(mesh(dp=n), FLATTEN)
    a, b = bucket({"a": flat, "b": flat}, offsets=[1, 6], length=10, multiple=4)
    return content(n, tensor("a", [3], a), tensor("b", [3], b, first=4))


def _training() -> Iterator[Scenario]:
    table = (
        (
            "optimizer-state",
            training.optimizer_state,
            _ABOVE_CORE,
            "MOD-3 MOD-6",
            "Steps, groups and slot dtypes survive. Absent, empty and zero state stay apart.",
        ),
        (
            "two-optimizers",
            training.two_optimizers,
            _ABOVE_CORE,
            "MOD-3 MOD-4",
            "Adafactor's slots have shapes of their own, and Muon has another parameter.",
        ),
        (
            "flat-optimizer",
            training.flat_optimizer,
            _ALL,
            "LAY-8 LAY-9",
            "Each rank has one flat array a slot, with alignment between the members.",
        ),
        (
            "zero3-group",
            training.zero3_group,
            _ABOVE_CORE,
            "LAY-8 LAY-9",
            "Each member is padded and cut, and the cuts are joined in one flat array.",
        ),
        (
            "mixed-meshes",
            training.mixed_meshes,
            _ALL,
            "LAY-1 LAY-2 LAY-5 WRI-4",
            "Data, tensor and expert parallel weights each have their own group of ranks.",
        ),
        (
            "tied-and-frozen",
            training.tied,
            _ALL,
            "MOD-1",
            "A tied weight has two names and is stored once, and trainability survives.",
        ),
        (
            "state-under-tied-names",
            training.tied_state,
            _ABOVE_CORE,
            "MOD-4",
            "A tied weight has a slot under each of its names, and both are kept.",
        ),
        (
            "quantized-words",
            training.quantized,
            _ABOVE_CORE,
            "MOD-10",
            "AWQ and NF4 components are cut in mid-group, and keep their attributes.",
        ),
        (
            "reduced-gradients",
            training.reduced_gradients,
            _ABOVE_CORE,
            "MOD-3 MOD-11",
            "In mid-window, gradients, the loss scale and counters are copied, never summed.",
        ),
        (
            "unreduced-gradients",
            training.unreduced_gradients,
            _ABOVE_CORE,
            "MOD-5",
            "Every rank's addend survives a change in the number of ranks.",
        ),
        (
            "padded-vocabulary",
            training.padded_vocabulary,
            _ALL,
            "LAY-7",
            "Padding rows are not stored, and read as zeros, for a weight and for its state.",
        ),
        (
            "values",
            training.values,
            _ABOVE_CORE,
            "MOD-7",
            "Values keep their types: integer keys, tuples, bytes, NaN and -0.0.",
        ),
    )
    for name, build, levels, cited, description in table:
        yield Scenario(name, levels, cited, description, build(3), build(2))
    yield Scenario(
        "distributed-optimizer",
        _ABOVE_CORE,
        "LAY-8 LAY-9",
        "Members are cut by one axis, and their buffer by another.",
        training.distributed_optimizer(2, 2),
        training.distributed_optimizer(3, 1),
    )
