"""Hypothesis strategies over the whole format. All of them give the spec's JSON, inline.

shape = data.draw(shapes())
layout = data.draw(layouts(shape, data.draw(meshes())))   # always fits
oracle.view(shape, layout, rank=0)
"""

from anyshard_conformance.strategies.chains import chains
from anyshard_conformance.strategies.contents import contents, placed, storages, write_hints
from anyshard_conformance.strategies.layouts import layouts, meshes, regions
from anyshard_conformance.strategies.values import dtypes, shapes

__all__ = [
    "chains",
    "contents",
    "dtypes",
    "layouts",
    "meshes",
    "placed",
    "regions",
    "shapes",
    "storages",
    "write_hints",
]
