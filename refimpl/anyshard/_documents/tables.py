"""Documents whose tables of layouts and tensors are those of an earlier one, byte for byte.

Those tables are nearly all of a declaration or a manifest, and stay the same from save to save. So
their text is cut out of a document or pasted into it, and only the rest goes through JSON.
"""

from __future__ import annotations

import secrets
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

from anyshard import _limits
from anyshard._documents import envelope
from anyshard._documents.catalog import Catalog, TensorTable
from anyshard._documents.contents import encode_catalog, encode_tables, parse_tensors
from anyshard._documents.envelope import Object, count, dump_json, invalid, parse_json
from anyshard._errors import Error
from anyshard._memo import Memo

# It stands where the tables were. No document can have it, so finding it shows where that was.
_MARK = secrets.token_hex(16)
_STAND_IN: Object = {"meshes": [], "buffers": [], "layouts": [], "tensors": _MARK}
_STAND_IN_TEXT = dump_json(_STAND_IN)[1:-1]
_BEFORE, _AFTER = b',"meshes":[', b'],"optimizers":['
_SCALARS = frozenset([type(None), bool, int, float, str, bytes])


class _ParsedTables(NamedTuple):
    tensors: TensorTable
    nested: list[str]  # those whose attributes have containers, which a load may give to the job
    patches: list[Object]  # the entries that have the member "patch"


_texts = Memo[bytes]()
_parsed = Memo[_ParsedTables]()


def wrap_catalog(kind: str, head: Object, catalog: Catalog, tail: Object) -> bytes:
    """A document of the members of `head`, `catalog` and `tail`."""
    if not isinstance(tensors := catalog.tensors, TensorTable):
        return envelope.wrap(kind, head | encode_catalog(catalog) | tail)
    if (text := _texts.recall(tensors.identity)) is None:
        text = dump_json(encode_tables(tensors))[1:-1]
        _texts.remember(tensors.identity, text, text_bytes=len(text))
    rest = encode_catalog(replace(catalog, tensors={})) | _STAND_IN
    data = envelope.wrap(kind, head | rest | tail).replace(_STAND_IN_TEXT, text, 1)
    _limits.check(f"the size of the {kind}", len(data), _limits.DOCUMENT_BYTES)
    return data


def unwrap_catalog(data: bytes, kind: str) -> tuple[Object, TensorTable | None]:
    """A document's body, and perhaps its tensors. The body then lists only those with "patch"."""
    start = data.find(_BEFORE) + 1
    stop = data.find(_AFTER, start) + 1
    if start and stop:
        with suppress(Error):  # The whole document says better what is wrong, if anything is.
            body = envelope.unwrap(data[:start] + _STAND_IN_TEXT + data[stop:], kind)
            if body.get("tensors") == _MARK:
                world_size = count(body.get("world_size"), "'world_size'", 1, _limits.RANKS)
                tensors, nested, patches = _parse(data[start:stop], world_size)
                own = {name: tensors[name] for name in nested}
                own = {n: replace(t, attributes=deepcopy(t.attributes)) for n, t in own.items()}
                return body | {"tensors": patches}, tensors.with_equals(own)
    return envelope.unwrap(data, kind), None


def _parse(text: bytes, world_size: int) -> _ParsedTables:
    if (parsed := _parsed.recall((world_size, text))) is None:
        tables = parse_json(b"{%b}" % text)
        if tables.keys() != _STAND_IN.keys():
            raise invalid("other members lie among the tables")
        tables["world_size"] = world_size
        tensors = TensorTable.checked(parse_tensors(tables), world_size)
        nested = [
            name
            for name, info in tensors.items()
            if info.attributes and not _SCALARS.issuperset(map(type, info.attributes.values()))
        ]
        patches = [entry for entry in tables["tensors"] if "patch" in entry]
        parsed = _ParsedTables(tensors, nested, patches)
        items = len(tensors) + len(nested) + len(patches)
        _parsed.remember((world_size, text), parsed, items, 4 * len(text))
    return parsed
