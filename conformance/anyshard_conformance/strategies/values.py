"""Shapes, dtypes, tensor data, names and typed values."""

import base64
import math

from hypothesis import strategies as st

from anyshard_conformance import content
from anyshard_conformance.oracle import Json
from anyshard_conformance.strategies.choices import between, one_in, pick, several

_MAX_ELEMENTS = 360
_DTYPES = list(content.WIDTHS)
_AWKWARD = (".weight", "/", "/../x", " é", " e\u0301", "\0", '"\\', "\U0001f600", "*", "[a]", "\n")
_KEYS: tuple[Json, ...] = (
    *("1", 1, None, False, "", -7),
    *({"float": "0.5"}, {"bytes": "MQ=="}, {"tuple": [1, "1"]}, {"int": str(2**64)}),
)
_TEXT = st.text(max_size=4)
_BYTES = st.binary(max_size=4)
_FLOATS = st.floats()


@st.composite
def shapes(draw: st.DrawFn) -> list[int]:
    """Of 0 to 5 dimensions, and now and then with no elements."""
    ndim = pick(draw, (1, 2, 2, 0, 3, 3, 4, 5))
    shape: list[int] = []
    for _ in range(ndim):
        shape.append(between(draw, 1, min(24 // ndim, _MAX_ELEMENTS // math.prod(shape))))
    if shape and one_in(draw, 12):
        shape[between(draw, 0, ndim - 1)] = 0
    return shape


def dtypes() -> st.SearchStrategy[str]:
    return st.sampled_from(_DTYPES)


@st.composite
def tensor_data(draw: st.DrawFn, dtype: str, count: int) -> str:
    """Any bits, with runs of zeros, NaN payloads and -0.0. It shrinks to 1, 2, 3 and so on."""
    kind = pick(draw, ("counting", "noise", "fragile", "noise", "zeros"))
    seed = between(draw, 0, 2**16)
    if kind == "counting":
        return content.counting(dtype, count, seed + 1)
    head = between(draw, 0, count) if kind != "noise" else count
    if kind == "zeros":
        return content.noise(dtype, head, seed).ljust(2 * count * content.WIDTHS[dtype], "0")
    return content.noise(dtype, head, seed) + content.fragile(dtype, count - head, seed)


def name(draw: st.DrawFn, stem: str) -> str:
    """A name that starts with `stem`, and may go on with what trips up paths and patterns."""
    return stem + pick(draw, _AWKWARD) if one_in(draw, 5) else stem


@st.composite
def named_values(draw: st.DrawFn) -> Json:
    """One or two values of any form."""
    return {name(draw, stem): _value(draw, 2) for stem in ("step", "lr")[: between(draw, 1, 2)]}


def _value(draw: st.DrawFn, depth: int) -> Json:
    scalars = ("int", "float", "constant", "text", "big", "bytes", "array")
    match pick(draw, (*scalars, "list", "tuple", "map") if depth else scalars):
        case "int":
            return between(draw, 1 - 2**53, 2**53 - 1)
        case "float":
            return {"float": repr(draw(_FLOATS))}
        case "constant":
            return pick(draw, (None, False, True))
        case "text":
            return draw(_TEXT)
        case "big":
            return {"int": str(between(draw, -(2**130), 2**130))}
        case "bytes":
            return {"bytes": base64.b64encode(draw(_BYTES)).decode()}
        case "array":
            dtype, shape = pick(draw, _DTYPES), pick(draw, ([2], [], [0], [2, 1]))
            data = base64.b64encode(bytes.fromhex(draw(tensor_data(dtype, math.prod(shape)))))
            return {"array": {"dtype": dtype, "shape": shape, "data": data.decode()}}
        case "map":
            keys = several(draw, _KEYS, between(draw, 0, 3))
            return {"map": [[key, _value(draw, depth - 1)] for key in keys]}
        case kind:
            items = [_value(draw, depth - 1) for _ in range(between(draw, 0, 2))]
            return items if kind == "list" else {"tuple": items}
