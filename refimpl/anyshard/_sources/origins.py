"""What a tensor's origin means for another framework that is given it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from anyshard._documents.catalog import TensorInfo
from anyshard._errors import list_some
from anyshard._sources.problems import report

# Attributes that an import from ruda gives a parameter, and a part that it carries as bytes.
RUDA_ID, RUDA_PART = "ruda_id", "ruda_part"

PIECE = re.compile(r"@rank-[0-9]+$")  # ends the name of a partition that was not joined


def report_leaving_ruda(tensors: Iterable[TensorInfo], parts: Iterable[TensorInfo] = ()) -> None:
    """No record says which matrices are a linear layer's, so none can be turned."""
    ours = [info for info in tensors if RUDA_ID in info.attributes]
    if matrices := _matrices(ours):
        report(
            f"{matrices} came from ruda or Burn, whose linear weights are [input, output]; nothing"
            " is transposed, so a framework that reads [output, input] must transpose those"
        )
    if pieces := [repr(info.name) for info in ours if PIECE.search(info.name)]:
        report(f"{list_some(pieces, 3)} are pieces of tensors, and not whole ones")
    kinds = {
        info.name: info.attributes[RUDA_PART] for info in parts if RUDA_PART in info.attributes
    }
    unread = (name for name, about in kinds.items() if "SamplerState" not in str(about))
    if names := list_some(map(repr, unread), 3):
        report(f"only ruda can read {names}, and any weights or state inside")


def report_entering_ruda(tensors: Iterable[TensorInfo]) -> None:
    if matrices := _matrices(info for info in tensors if RUDA_ID not in info.attributes):
        report(
            f"{matrices} did not come from ruda, whose linear weights are [input, output]; nothing"
            " is transposed, so the job must transpose any that are [output, input]"
        )


def _matrices(tensors: Iterable[TensorInfo]) -> str:
    names = (repr(i.name) for i in tensors if len(i.shape) == 2 and i.role == "parameter")
    return list_some(names, 3)
