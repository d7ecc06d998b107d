"""Read a small text file that a person may have edited: in any Unicode encoding, BOM or not."""

from __future__ import annotations

import json
from typing import Any

from anyshard._documents.envelope import invalid, parse_json
from anyshard._storage.files import storage_errors

_MOST_BYTES = 2**26


def read_typed(path: str) -> str:
    with storage_errors(path, "read"), open(path, "rb") as file:  # It may be a pipe.
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise invalid("it is far too large for a file of settings or a list of names")
    return _decoded(data)


def parse_typed_json(data: bytes) -> Any:
    return parse_json(_decoded(data).encode())


def _decoded(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise invalid(f"not Unicode text: {error}") from None
