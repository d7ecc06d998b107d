"""Hypothesis strategies over the whole format. All of them give the spec's JSON, inline.

shape = data.draw(shapes())
layout = data.draw(layouts(shape, data.draw(meshes())))   # always fits
oracle.view(shape, layout, rank=0)
"""

from anyshard_conformance.strategies.contents import contents, placed, storages, write_hints
from anyshard_conformance.strategies.layouts import buffers, layouts, meshes, partitions, regions
from anyshard_conformance.strategies.values import dtypes, named_values, shapes, tensor_data

__all__ = [
    "buffers",
    "contents",
    "dtypes",
    "layouts",
    "meshes",
    "named_values",
    "partitions",
    "placed",
    "regions",
    "shapes",
    "storages",
    "tensor_data",
    "write_hints",
]
