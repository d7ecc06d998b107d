"""Valid contents that some language's usual types would change, each for a job of `n` ranks."""

from anyshard_conformance.generate.kit import (
    content,
    mapping,
    mesh,
    number,
    on,
    rows,
    slot,
    split,
    tensor,
)
from anyshard_conformance.oracle import Json

_SPECIAL = (
    *("__proto__", "constructor", "toString", "hasOwnProperty", "toJSON", "length", "self"),
    *(
        "__class__",
        "null",
        "0",
        "00",
        "-1",
        "int",
        "map",
        "name",
        "Name",
        "$ref",
        "a.b",
        " ",
        "%s{}",
    ),
)
_UNSORTED = ("k", "10", "c", "a", "2", "f", "B", "l", "1", "j", "d", "h")


def names(n: int) -> Json:
    """The tensors are replicas, so that their names are keys in `replica_crcs` too."""
    everywhere = on(mesh(constructor=n))
    tensors = [tensor(name, [1], everywhere, first=k) for k, name in enumerate(_SPECIAL[:6], 1)]
    values = {name: k for k, name in enumerate(_SPECIAL)}
    few = {"__proto__": 1, "constructor": 2}
    aliases = ["valueOf", "w ", " w", "\ufffd"]
    joined = [  # Their parameters and slots differ, until they are joined by a slash.
        slot(tensors[0] | {"name": parameter}, name, 7) | {"name": f"state.{name}"}
        for parameter, name in (("a/b", "c"), ("a", "b/c"))
    ]
    axes = {"axes": [{"name": "__proto__", "size": n}, {"name": "ranks", "size": 1}]}
    cut = tensor("w", [2], on(axes, split("__proto__")), aliases=aliases, attributes=few)
    group = {"name": "__proto__", "parameters": list(few), "hyperparameters": few}
    optimizer = {"name": "constructor", "groups": [group], "attributes": few}
    return content(
        n,
        *tensors,
        cut,
        *joined,
        slot(tensors[0], "__proto__", 9, "constructor"),
        optimizers=[optimizer | {"state": dict.fromkeys(few, few)}],
        values=values | {"keys": {"map": [list(pair) for pair in values.items()]}},
        rank_values=[few, few],
    )


def orders(n: int) -> Json:
    groups = [{"name": name, "parameters": []} for name in _UNSORTED]
    groups[1]["parameters"] = list(_UNSORTED)
    keyed = {"map": [[key, None] for key in (*_UNSORTED, 3, 1, 2)]}
    return content(
        n,
        tensor("w", [2], rows(n), aliases=list(_UNSORTED[:4]), attributes={"a": keyed}),
        optimizers=[{"name": "optimizer", "groups": groups}],
        values={"v": [keyed]},
        rank_values=[{"v": keyed}, {}],
    )


def numbers(n: int) -> Json:
    edges = [
        sign * (2**bits + by)
        for bits in (31, 32, 53, 63, 64)
        for by in (-1, 0, 1)
        for sign in (1, -1)
    ]
    spellings = ("1E2", "-0", "1e999", "-1e-999", "9007199254740993", "2.2250738585072011e-308")
    keys = ({"int": str(2**53 + 1)}, number(2.0**53), 2**32, 0, {"int": str(2**64)}, "0", None)
    tuples = ({"tuple": ["a", "b"]}, {"tuple": ["a,b"]}, "a,b", {"bytes": "YSxi"}, "null")
    values = {
        "integers": [x if abs(x) < 2**53 else {"int": str(x)} for x in edges],
        "floats": [{"float": each} for each in spellings],
        "keys": {"map": [[key, k] for k, key in enumerate((*keys, *tuples, number(float("nan"))))]},
        "most-digits": {"int": "-" + "9" * 4096},
        "spare-bits": {"bytes": "AB=="},
        "text": "\u2028<&>\x7f\uffff\ufffd",
    }
    return content(n, tensor("w", [2], rows(n)), values=values)


def nothings(n: int) -> Json:
    array = {"array": {"dtype": "bool", "shape": [0], "data": ""}}
    scalar = {"array": {"dtype": "uint8", "shape": [], "data": "AA=="}}
    empty: Json = (
        None,
        False,
        0,
        "",
        [],
        {"tuple": []},
        mapping(),
        {"bytes": ""},
        number(0.0),
        array,
        scalar,
    )
    values = {f"v{k}": each for k, each in enumerate(empty)}
    optimizer = {"name": "o", "groups": [{"name": "g", "parameters": []}], "state": {"w": {}}}
    weight = tensor("w", [2], rows(n), trainable=False, attributes=values)
    return content(n, weight, optimizers=[optimizer], values=values, rank_values=[{}, {"v": None}])


def extents(n: int) -> Json:
    return content(n, *(tensor(f"w{x}", [0, x], rows(n)) for x in (2**31, 2**32 + 1, 2**53 - 1)))


def bools(n: int) -> Json:
    return content(n, tensor("mask", [4], rows(n), "bool", data="0002ff01"))
