"""Chains of patches, in which no link need be laid out or stored as another is."""

import math

from hypothesis import strategies as st

from anyshard_conformance.chains import Link
from anyshard_conformance.content import entry, inherited, patched
from anyshard_conformance.oracle import Json
from anyshard_conformance.strategies.choices import one_in, pick
from anyshard_conformance.strategies.contents import contents, placed, storages
from anyshard_conformance.strategies.values import dtypes, shapes, tensor_data

_DTYPES, _SHAPES = dtypes(), shapes()


@st.composite
def chains(draw: st.DrawFn, *, compression: bool = True) -> list[Link]:
    """Two to five links, from the lowest. Each is drawn to suit the one above it."""
    links, content = [], draw(contents())
    top = pick(draw, (1, 2, 2, 3, 4))
    for depth in range(top, 0, -1):
        is_plain = depth == 1 < top and one_in(draw, 4)
        ways = ("whole", "inherited") + ("patched",) * (0 if is_plain else 3)
        held, below = [], []
        for tensor in content["tensors"]:
            match pick(draw, ways[::-1]):
                case "patched":
                    held.append(patched(tensor))
                    below.append(_earlier(draw, tensor))
                case "inherited":
                    held.append(inherited(tensor))
                    below.append(entry(tensor) | {"data": tensor["data"]})
                case "whole":
                    held.append(tensor)
                    below += _namesakes(draw, tensor)
        storage = draw(storages(compression=compression))
        links.append(Link(content | {"tensors": held}, storage, is_plain=is_plain))
        content = draw(placed({"tensors": below}))
    return [Link(content, draw(storages(compression=compression))), *reversed(links)]


def _earlier(draw: st.DrawFn, tensor: Json) -> Json:
    return entry(tensor) | {"data": draw(tensor_data(tensor["dtype"], math.prod(tensor["shape"])))}


def _namesakes(draw: st.DrawFn, tensor: Json) -> list[Json]:
    """Below a tensor that is whole, the base may have one like it, a different one, or none."""
    kind = pick(draw, ("alike", "different", "none"))
    if kind == "different":
        plain = {"name": tensor["name"], "role": "parameter"}
        tensor = plain | {"shape": draw(_SHAPES), "dtype": draw(_DTYPES)}
    return [] if kind == "none" else [_earlier(draw, tensor)]
