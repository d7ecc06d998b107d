"""Contents that hold the kinds of training state, each for a job of `n` ranks."""

from anyshard_conformance.content import inherited
from anyshard_conformance.generate.kit import (
    FLATTEN,
    bucket,
    content,
    flat_rows,
    mapping,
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

VALUES = {
    "step": 1000,
    "milestones": {"map": [[25, 1], ["25", 2], [None, []], [{"tuple": [1, "a"]}, {"map": []}]]},
    "floats": [number(each) for each in (0.0, -0.0, 1.0, 5e-324, float("-inf"), float("nan"))],
    "integers": [2**53 - 1, {"int": str(2**53)}, {"int": str(-(2**128))}, {"int": "7"}],
    "others": {"tuple": [None, True, "", "é\0", {"bytes": "AAH/"}, {"tuple": []}]},
    "array": {"array": {"dtype": "bfloat16", "shape": [2], "data": "AICBfw=="}},
}


def optimizer_state(n: int) -> Json:
    """`a` has all of AMSGrad's state, `b` none, frozen `c` one slot of zeros, `d` an empty slot."""
    a, b, d = (tensor(name, [3], rows(n), "bfloat16", trainable=True) for name in "abd")
    c = tensor("c", [2], rows(n), "bfloat16", trainable=False)
    slots = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "master")
    betas = {"tuple": [number(0.9), number(0.95)]}
    adam = {
        "name": "optimizer",
        "algorithm": "AdamW",
        "groups": [
            {"name": "decay", "parameters": ["a", "b"], "hyperparameters": {"betas": betas}},
            {"name": "no_decay", "parameters": ["c", "d"], "hyperparameters": {"decay": 0}},
        ],
        "state": {"a": {"step": 2**24 + 1}, "c": {"step": 3}, "d": {"momentum_buffer": None}},
    }
    state = [slot(a, name, 10 * k) for k, name in enumerate(slots, 1)]
    zeros = slot(c, "exp_avg", 0, dtype="bfloat16", data="00" * 4)
    return content(n, a, b, c, d, *state, zeros, optimizers=[adam])


def two_optimizers(n: int) -> Json:
    w, bias = tensor("w", [3, 2], rows(n)), tensor("bias", [3], rows(n), first=7)
    state = [
        slot(w, "row_var", 10, "adafactor", shape=[3, 1]),
        slot(w, "col_var", 20, "adafactor", shape=[1, 2], layout=on(mesh(dp=n))),
        slot(bias, "momentum", 30, "muon", dtype="bfloat16"),
    ]
    optimizers = [
        {"name": "adafactor", "algorithm": "Adafactor", "state": {"w": {"step": 5}}},
        {"name": "muon", "algorithm": "Muon", "attributes": {"ns_steps": 5}},
    ]
    return content(n, w, bias, *state, optimizers=optimizers)


def flat_optimizer(n: int) -> Json:
    """ZeRO-1: replicated weights, and two slots that share one aligned buffer."""
    everywhere, flat = on(mesh(dp=n)), on(mesh(dp=n), FLATTEN)
    weights = [tensor("a", [5], everywhere), tensor("b", [3], everywhere, first=6)]
    layouts = bucket({"a": ([5], flat), "b": ([3], flat)}, align=4)
    state = [
        slot(weight, name, first + 10 * index, layout=layouts[index], dtype="uint8")
        for name, first in (("exp_avg", 10), ("exp_avg_sq", 30))
        for index, weight in enumerate(weights)
    ]
    return content(n, *weights, *state)


def zero3_group(n: int) -> Json:
    shapes: Json = {"a": [2, 5], "b": [], "c": [4]}
    layouts = bucket({name: (shape, flat_rows(n)) for name, shape in shapes.items()}, axis="")
    names = enumerate(shapes)
    return content(n, *(tensor(x, shapes[x], layouts[k], first=20 * k + 1) for k, x in names))


def distributed_optimizer(dp: int, tp: int) -> Json:
    """Megatron's: a fused weight is cut by tp, and the buffer of what is left by dp."""
    grid = mesh(dp=dp, tp=tp)
    qkv, norm = on(grid, split("tp", sections=[4, 2, 2]), FLATTEN), on(grid, FLATTEN)
    first, second = bucket({"qkv": ([8], qkv), "norm": ([3], norm)}, align=2, per_rank=2)
    return content(dp * tp, tensor("qkv", [8], first), tensor("norm", [3], second, first=9))


def mixed_meshes(n: int) -> Json:
    """Data, tensor and expert parallel weights, each with a group and a size of its own."""
    return content(
        n,
        tensor("dense", [5], flat_rows(n)),
        tensor("attention", [2, 4], on(mesh([n - 1, 0], tp=2), split("tp", 1)), first=10),
        tensor("expert.0", [2], on(mesh(ep=n), own("ep", 0)), first=20),
        tensor("expert.1", [2], on(mesh(ep=n), own("ep", n - 1)), first=30),
    )


def tied(n: int) -> Json:
    embed = tensor("embed", [4, 2], rows(n), aliases=["head"], trainable=True)
    frozen = tensor("frozen", [3], rows(n), first=10, trainable=False)
    return content(n, embed, frozen, tensor("mask", [2], on(mesh(dp=n)), "bool", role="buffer"))


def tied_state(n: int) -> Json:
    embed = tensor("embed", [3], rows(n), aliases=["head"])
    head = embed | {"name": "head"}
    return content(n, embed, slot(embed, "exp_avg", 10), slot(head, "exp_avg", 20))


def quantized(n: int) -> Json:
    """AWQ and NF4 weights, cut at storage words that are in the middle of a group."""

    def weight(name: str, scheme: str, settings: Json, parts: Json) -> list[Json]:
        common = {"weight": name, "scheme": scheme, "shape": [4, 8], "settings": settings}
        return [
            tensor(f"{name}.{part}", shape, flat_rows(n), dtype, 7 * k + 1)
            | {
                "attributes": {
                    "anyshard.quantized": mapping(**common, components=[*parts], component=part)
                }
            }
            for k, (part, (shape, dtype)) in enumerate(parts.items())
        ]

    awq = {"qweight": ([4, 1], "int32"), "qzeros": ([1, 1], "int32"), "scales": ([1, 8], "float16")}
    nf4 = {"packed": ([16], "uint8"), "scales": ([2], "float32")}
    return content(
        n,
        *weight("up", "awq", mapping(group_size=4), awq),
        *weight("down", "nf4", mapping(block_size=16), nf4),
    )


def packed(n: int) -> Json:
    def labelled(name: str, shape: list[int], dtype: str, /, **label: Json) -> Json:
        attributes = {"anyshard.quantized": mapping(**label), "anyshard.torch.future": None}
        return tensor(name, shape, rows(n), dtype, attributes=attributes)

    fp4: Json = {
        "weight": "a",
        "scheme": "float4_e2m1fn_x2",
        "shape": [3, 4],
        "settings": mapping(),
    }
    subclass: Json = {"weight": "b", "scheme": "a.Class", "shape": [3, 2], "components": ["x", "y"]}
    subclass["settings"] = mapping(structure=mapping(inner=mapping(x=None, y=None)))
    return content(
        n,
        labelled("a", [3, 2], "uint8", **fp4, components=["packed"], component="packed"),
        labelled("b.x", [3, 2], "int8", **subclass, component="x"),
        labelled("b.y", [3], "float32", **subclass, component="y"),
    )


def window(**changes: Json) -> Json:
    members = {"microbatches": 3, "loss_scale": number(1024.0), "count": 3, "weight": number(2.5)}
    return {"anyshard.accumulation": mapping(**members | changes)}


def reduced_gradients(n: int) -> Json:
    """One gradient is replicated, which is where a careless merge would add it up again."""
    w, bias = tensor("w", [5], rows(n)), tensor("bias", [2], on(mesh(dp=n)))
    gradients = [
        tensor(f"gradient/{each['name']}", each["shape"], each["layout"], "float32", 2**30)
        | {"role": "gradient", "parameter": each["name"]}
        for each in (w, bias)
    ]
    return content(n, w, bias, *gradients, values=window())


def unreduced_gradients(n: int) -> Json:
    """The addends of three ranks, wherever they now lie."""
    gradients = [
        tensor(f"gradient/{name}", [3, 2], rows(n), "float32", 2**30, reduction=reduction)
        | {"role": "gradient", "parameter": name}
        for name, reduction in (("a", "sum"), ("b", "mean"))
    ]
    return content(n, *gradients)


def padded_vocabulary(n: int) -> Json:
    embed = tensor("embed", [7, 2], on(mesh(tp=n), pad("tp"), split("tp")))
    return content(n, embed, slot(embed, "exp_avg", 20, dtype="uint8"))


def values(n: int) -> Json:
    """The per-rank values are those of three ranks, wherever they now lie."""
    own_values = [{"cursor": 10, "rng": {"bytes": "AAE="}}, {}, {"cursor": 12}]
    return content(n, tensor("w", [3], rows(n)), values=VALUES, rank_values=own_values)


BASE = content(2, tensor("frozen", [5], rows(2), trainable=False), tensor("lora", [3], rows(2)))


def delta(n: int) -> Json:
    """On BASE, whose own `lora` is out of date."""
    lora = tensor("lora", [3], rows(n), first=50)
    return content(n, inherited(BASE["tensors"][0]), lora, values={"step": 2})
