"""Writer-level cases on what a rank may write, and on what ranks have to agree on."""

from collections.abc import Iterator

from anyshard_conformance.cases import Case
from anyshard_conformance.generate import training
from anyshard_conformance.generate.kit import (
    SMALL,
    W,
    case,
    content,
    explicit,
    laid_out,
    mesh,
    number,
    on,
    own,
    pad,
    rows,
    slot,
    split,
    tensor,
)
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import commit, inspect, rejected, save_part, save_parts


def cases() -> Iterator[Case]:
    yield from _parts()
    yield from _disagreements()


def _with_array(step: Json, **changes: Json) -> Json:
    first, *others = step["request"]["arrays"]
    return step | {"request": step["request"] | {"arrays": [first | changes, *others]}}


def _parts() -> Iterator[Case]:
    padded = content(2, tensor("w", [3], on(mesh(tp=2), pad("tp"), split("tp"))))
    trained = _with_array(save_part(padded, 1), data="0380")
    negative_zero = content(1, tensor("w", [1], on(mesh(tp=1), pad("", multiple=2)), "float16"))
    flat = training.zero3_group(2)
    for name, cited, code, description, step in (
        (
            "save-id-is-a-path",
            "WRI-1",
            "invalid_argument",
            "The save id has a slash.",
            save_part(SMALL, 0, "../s1"),
        ),
        (
            "other-local-shape",
            "WRI-2",
            "mismatch",
            "An array has the view's size and another shape.",
            _with_array(save_part(SMALL, 1), shape=[3, 2]),
        ),
        (
            "flat-array-too-long",
            "WRI-2",
            "mismatch",
            "A flat array has an element too many.",
            _with_array(save_part(flat, 0), shape=[9], data="00" * 9),
        ),
        ("trained-padding", "WRI-3", "nonzero_padding", "A padding row is not zero.", trained),
        (
            "negative-zero-padding",
            "WRI-3",
            "nonzero_padding",
            "Padding holds -0.0.",
            _with_array(save_part(negative_zero, 0), data="01000080"),
        ),
        (
            "name-too-long",
            "LIM-1",
            "limit_exceeded",
            "A name has 4,098 bytes in 1,366 characters.",
            save_part(content(2, W | {"aliases": ["\u20ac" * 1366]}), 0),
        ),
    ):
        yield case(f"writer/invalid/{name}", cited, description, {}, rejected(step, code))
    discarding = _with_array(save_part(padded, 1, discard_padding=True), data="0380")
    yield case(
        "writer/valid/padding-discarded",
        "WRI-3",
        "The user chooses to lose what is in the padding.",
        {},
        save_part(padded, 0),
        discarding,
        commit(),
        inspect(padded),
        optional=True,
    )
    state = training.flat_optimizer(2)
    last = save_part(state, 1)
    yield case(
        "writer/valid/flat-array-without-end-padding",
        "WRI-2",
        "A flat array stops at its last member.",
        {},
        save_part(state, 0),
        _with_array(last, shape=[5], data="eeee141516"),
        commit(),
        inspect(state),
        optional=True,
    )
    other = content(2, tensor("w", [5, 3], rows(2), first=50))
    yield case(
        "writer/invalid/rank-written-twice",
        "WRI-6",
        "A second writer of a rank changes nothing.",
        {},
        *save_parts(SMALL),
        rejected(save_part(other, 0), "exists"),
        commit(),
        inspect(SMALL),
    )
    for compression in ("zstd", "blosc"):
        hints = {"compression": compression, "chunk_bytes": 4, "object_bytes": 8}
        yield case(
            f"writer/valid/{compression}",
            "DOC-2 DOC-4 ARR-1 ARR-2 ARR-3 ARR-4",
            f"The hints ask for {compression}, and for tiny chunks and objects.",
            {},
            *save_parts(SMALL, hints=hints),
            commit(),
            inspect(SMALL),
        )

    def stage(rank: int, *names: str) -> Json:
        decay = {"decay": number(0.1), "no_decay": number(0.0)}
        groups = [
            {"name": name, "parameters": [f"{name}.{r}" for r in (0, 1) if rank in (r, -1)]}
            | {"hyperparameters": {"weight_decay": decay[name]}}
            for name in names
        ]
        layers = [tensor(f"decay.{r}", [2], on(mesh(pp=2), own("pp", r))) for r in (0, 1)]
        return content(2, *layers, optimizers=[{"name": "optimizer", "groups": groups}])

    yield case(
        "writer/valid/pipeline-stages",
        "WRI-4 COM-2 MOD-6",
        "Stages know only their own parameters, and list the groups in different orders.",
        {},
        save_part(stage(0, "decay", "no_decay"), 0),
        save_part(stage(1, "no_decay", "decay"), 1),
        commit(),
        inspect(stage(-1, "decay", "no_decay")),
    )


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
