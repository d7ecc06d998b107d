"""Faults against spec/model.md, behind valid checksums."""

from collections.abc import Iterator

from anyshard_conformance.generate import training
from anyshard_conformance.generate.kit import (
    EMPTY,
    Fault,
    content,
    listing,
    mapping,
    number,
    setting,
    stored,
)
from anyshard_conformance.oracle import Json

_DOCUMENT = "invalid_document"


def faults() -> Iterator[Fault]:
    yield from _model()
    yield from _conventions()


def _model() -> Iterator[Fault]:
    def tensors(*changes: Json) -> Json:
        return content(1, *(EMPTY | {"name": f"e{n}"} | each for n, each in enumerate(changes)))

    def groups(*listed: tuple[str, str]) -> Json:
        found = [{"name": name, "parameters": [parameter]} for name, parameter in listed]
        return content(1, optimizers=[{"name": "optimizer", "groups": found}])

    def value(tree: Json) -> Json:
        return content(1, values={"v": tree})

    state = {"role": "optimizer", "parameter": "p", "optimizer": "optimizer", "slot": "m"}
    gradient = {"role": "gradient", "parameter": "p"}
    nan = {"float": "nan"}
    short = {"array": {"dtype": "uint16", "shape": [2], "data": "AAE="}}
    for name, cited, description, body in (
        ("empty-name", "MOD-1", "A name is empty.", tensors({"name": ""})),
        ("name-twice", "MOD-1", "Two tensors have one name.", tensors({}, {"name": "e0"})),
        (
            "alias-is-a-name",
            "MOD-1",
            "An alias is another's name.",
            tensors({}, {"aliases": ["e0"]}),
        ),
        ("group-name-twice", "MOD-1", "Two groups have one name.", groups(("g", "a"), ("g", "b"))),
        ("unknown-dtype", "MOD-2", "A dtype is not in the table.", tensors({"dtype": "float4"})),
        (
            "state-without-slot",
            "MOD-3",
            "State has no slot.",
            tensors(gradient | {"role": "optimizer", "optimizer": "o"}),
        ),
        ("parameter-with-slot", "MOD-3", "A parameter has a slot.", tensors({"slot": "m"})),
        ("slot-twice", "MOD-4", "Two tensors are one slot.", tensors(state, state)),
        ("gradient-twice", "MOD-4", "A parameter has two gradients.", tensors(gradient, gradient)),
        (
            "reduced-parameter",
            "MOD-5",
            "A parameter has a reduction.",
            tensors({"shape": [1, 0], "reduction": "sum"}),
        ),
        (
            "no-addends",
            "MOD-5",
            "An unreduced gradient has no rows.",
            tensors(gradient | {"reduction": "mean"}),
        ),
        ("in-two-groups", "MOD-6", "A parameter is in two groups.", groups(("g", "a"), ("h", "a"))),
        ("bare-float", "MOD-7", "A float has no tag.", value(0.5)),
        ("unknown-tag", "MOD-7 VER-3", "A value has an unknown tag.", value({"set": []})),
        (
            "equal-keys",
            "MOD-7",
            "A map has the keys 1 and true.",
            value({"map": [[1, 0], [True, 0]]}),
        ),
        ("nan-key-twice", "MOD-7", "Two keys are NaN.", value({"map": [[nan, 0], [nan, 1]]})),
        ("list-as-key", "MOD-7", "A map's key is a list.", value({"map": [[[1], 0]]})),
        ("unpadded-base64", "MOD-7", "Bytes lack their base64 padding.", value({"bytes": "AAE"})),
        ("short-array", "MOD-7", "A small array has too few bytes.", value(short)),
        (
            "optimizer-name-twice",
            "MOD-1",
            "Two optimizers have one name.",
            content(1, optimizers=[{"name": "o"}, {"name": "p"}, {"name": "o"}]),
        ),
        ("alias-twice", "MOD-1", "Two tensors have one alias.", tensors(*[{"aliases": ["a"]}] * 2)),
        ("empty-value-name", "MOD-1", "A value's name is empty.", content(1, values={"": 1})),
    ):
        yield Fault(name, cited, _DOCUMENT, description, stored(body))
    files = listing(setting("tensors", 0, "layout", to=...))
    yield Fault("no-layout", "MOD-8", _DOCUMENT, "A tensor has no layout, and no base.", files)
    files = stored(content(1, EMPTY), manifest_text=lambda text: text.replace(b'"e"', b'"\\ud800"'))
    yield Fault("lone-surrogate", "MOD-1", _DOCUMENT, "A name is not Unicode text.", files)
    files = stored(value("?"), manifest_text=lambda text: text.replace(b'"?"', b'"\\ud800"'))
    yield Fault("surrogate-in-value", "MOD-1", _DOCUMENT, "A string is not Unicode text.", files)


def _conventions() -> Iterator[Fault]:
    def components(*parts: tuple[str, int]) -> Json:
        common = {"weight": "w", "scheme": "nf4", "shape": [0], "components": ["packed", "scales"]}
        found = (mapping(**common, settings=mapping(block_size=n), component=p) for p, n in parts)
        attributes = ({"attributes": {"anyshard.quantized": each}} for each in found)
        return content(1, *(EMPTY | {"name": f"e{n}"} | a for n, a in enumerate(attributes)))

    def relabelled(**changes: Json) -> Json:
        body = components(("packed", 64), ("scales", 64))
        label = body["tensors"][1]["attributes"]["anyshard.quantized"]
        label["map"] = [[key, changes.get(key, value)] for key, value in label["map"]]
        return body

    def window(*tensors: Json, **changes: Json) -> Json:
        return content(1, *tensors, values=training.window(**changes))

    gradient = EMPTY | {"role": "gradient", "parameter": "p"}
    for name, cited, description, body in (
        (
            "component-absent",
            "MOD-10",
            "A quantized weight lacks its scales.",
            components(("packed", 64)),
        ),
        (
            "component-twice",
            "MOD-10",
            "Two tensors are one component.",
            components(("packed", 64), ("scales", 64), ("scales", 64)),
        ),
        (
            "components-disagree",
            "MOD-10",
            "Components have two block sizes.",
            components(("packed", 64), ("scales", 32)),
        ),
        *(
            (
                f"components-disagree-on-{key}",
                "MOD-10",
                f"Components differ in `{key}`.",
                relabelled(**{key: other}),
            )
            for key, other in (
                ("scheme", "awq"),
                ("shape", [1]),
                ("components", ["packed", "scales", "zeros"]),
            )
        ),
        ("unknown-window-key", "MOD-11", "The window has an unknown key.", window(tokens=5)),
        ("zero-loss-scale", "MOD-11", "The loss scale is 0.", window(loss_scale=number(0.0))),
        ("nan-weight", "MOD-11", "The window's weight is NaN.", window(weight={"float": "nan"})),
        (
            "gradient-outside-window",
            "MOD-11",
            "A gradient is pending after no microbatch.",
            window(gradient, microbatches=0, count=0, weight=number(0.0)),
        ),
    ):
        yield Fault(name, cited, _DOCUMENT, description, stored(body))
