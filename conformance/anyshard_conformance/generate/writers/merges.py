"""Writer-level cases on how a commit merges what the ranks know."""

from collections.abc import Iterator

from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import Storage
from anyshard_conformance.generate.kit import (
    FLATTEN,
    SMALL,
    W,
    bucket,
    case,
    content,
    mapping,
    mesh,
    number,
    on,
    own,
    pad,
    rows,
    setting,
    split,
    stored,
    tensor,
    uncommitted,
)
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import commit, inspect, save_part

_DEFAULTS: Json = {
    "own": {"indices": [1, 0]},
    "pad": {"multiple": 1, "per_rank": 1},
    "split": {"rule": "ceil", "unit": 1, "sections": 1},
}


def cases() -> Iterator[Case]:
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
        "WRI-4 COM-2 COM-12 MOD-6",
        "Stages know only their own parameters, and list the groups in different orders.",
        {},
        save_part(stage(0, "decay", "no_decay"), 0),
        save_part(stage(1, "no_decay", "decay"), 1),
        commit(),
        inspect(stage(-1, "decay", "no_decay")),
    )

    def knowing(*names: str) -> Json:
        groups = [{"name": "all", "parameters": list(names)}]
        groups += [{"name": name, "parameters": []} for name in names]
        known = {"state": {x: {"step": 1} for x in names}, "attributes": dict.fromkeys(names)}
        optimizers = [{"name": "o", "groups": groups} | known, *({"name": x} for x in names)]
        return content(6, optimizers=optimizers, values=dict.fromkeys(names, 0))

    names = "dfbeac"
    yield case(
        "writer/valid/merged-by-rank",
        "COM-12 MOD-12",
        "Each of six ranks knows other parameters, groups and values. The ranks' order is kept.",
        {},
        *(save_part(knowing(names[rank]), rank) for rank in (3, 0, 5, 1, 4, 2)),
        commit(),
        inspect(knowing(*names)),
    )

    grid = mesh(dp=2, tp=1)
    steps = own("dp", 0, 1), pad(""), split("tp"), FLATTEN
    (member,) = bucket({"w": ([5, 3], on(grid, *steps))}, axis="")
    values: Json = {"map": mapping(b=1, a=2), "n": 7, "x": number(100.0), "b": {"bytes": "AA=="}}
    values |= {"nan": number(float("nan")), "inner": [{"tuple": [mapping(b=1, a=2)]}]}
    body = content(2, W | {"layout": member}, tensor("v", [2], rows(2)), values=values)
    body["optimizers"] = [{"name": "o"}]

    def respelt(declared: Json) -> None:
        for each in declared["tensors"]:
            each.update(replica=0, aliases=[], attributes={})
        for layout in declared["layouts"]:
            for step in layout["steps"]:
                step |= _DEFAULTS.get(step["step"], {})
        declared["buffers"][0].update(align=1, multiple=1, per_rank=1)
        declared["optimizers"][0].update(algorithm="", groups=[], state={}, attributes={})
        declared["values"] |= {"map": mapping(a=2, b=1), "n": {"int": "7"}}
        declared["values"] |= {"x": {"float": "1E2"}, "b": {"bytes": "AB=="}}
        declared["values"]["inner"] = [{"tuple": [mapping(a=2, b=1)]}]
        declared["value_ranks"] = 0

    reordered = stored(body | {"tensors": body["tensors"][::-1]}, declaration=respelt)
    yield case(
        "writer/valid/same-in-other-words",
        "COM-2 COM-12 LAY-12",
        "Ranks differ only in defaults, in how values are spelt, and in orders that do not count.",
        uncommitted(stored(body), reordered),
        commit(),
        inspect(body),
    )
    staged = content(3, tensor("w", [2], on(mesh([1, 2], dp=2)), replica=1))
    unaware = stored(staged, declaration=setting("tensors", 0, "replica", to=0))
    yield case(
        "writer/valid/replica-of-no-holder",
        "COM-2 WRI-4",
        "Rank 0 lists a tensor that it does not hold, and has no say in its replica.",
        uncommitted(unaware, stored(staged), stored(staged)),
        commit(),
        inspect(staged),
    )
    stray = {"checkpoint/s1/rank-00002/a0/c.0": b"lost"}
    yield case(
        "writer/valid/folder-without-part",
        "COM-1 COM-2",
        "A rank beyond the world has left an object, and no part.",
        uncommitted(stored(SMALL), stored(SMALL)) | stray,
        commit(),
        inspect(SMALL),
    )
    yield case(
        "writer/valid/feature-of-last-rank",
        "COM-12 DOC-4",
        "Only the last rank has compressed its arrays.",
        uncommitted(stored(SMALL), stored(SMALL, Storage(compression="zstd"))),
        commit(),
        inspect(SMALL),
    )
