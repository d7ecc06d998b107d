"""How `inspect --stats` shows what it has measured."""

from __future__ import annotations

import math
from collections.abc import Mapping

from anyshard._cli.folding import place_of
from anyshard._cli.notation import shape_text
from anyshard._cli.terminal import counted, table
from anyshard._documents.catalog import Catalog
from anyshard._documents.envelope import Object
from anyshard._dtypes import name_of
from anyshard._errors import list_some
from anyshard._tools.statistics import Statistics


def stats_table(catalog: Catalog, measured: Mapping[str, Statistics]) -> str:
    tensors = sorted(catalog.tensors.values(), key=place_of)
    rows: list[tuple[str, ...]] = [("tensor", "shape", "dtype", "norm", "min", "max", "NaN", "inf")]
    for info in tensors:
        numbers = map(_number_text, measured[info.name])
        rows.append((info.name, shape_text(info.shape), name_of(info.dtype), *numbers))
    faulty = [repr(i.name) for i in tensors if measured[i.name].nans + measured[i.name].infinities]
    verdict = f"NaN or infinity in {counted(len(faulty), 'tensor')}: {list_some(faulty, 3)}"
    return table(rows, right=range(3, 8)) + "\n\n" + (verdict if faulty else "No NaN or infinity.")


def stats_json(measured: Mapping[str, Statistics]) -> Object:
    """JSON has no infinity, so a norm that float64 cannot hold is null."""
    return {
        name: each._asdict() | ({"norm": None} if math.isinf(each.norm) else {})
        for name, each in measured.items()
    }


def _number_text(number: float | None) -> str:
    if number is None:
        return "-"
    return f"{number:,}" if isinstance(number, int) else f"{number:.6g}"
