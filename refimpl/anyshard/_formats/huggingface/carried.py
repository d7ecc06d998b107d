"""What a checkpoint carries of a Hugging Face model, in the value HUGGINGFACE_FILES."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from anyshard._documents.catalog import Catalog
from anyshard._documents.envelope import sha256
from anyshard._documents.tags import (
    FOLDER,
    HUGGINGFACE_FILES,
    HUGGINGFACE_NOTES,
    MODEL,
    without_notes,
)
from anyshard._errors import Code, Error, blame
from anyshard._formats.huggingface import folder
from anyshard._formats.importing.markers import read_text
from anyshard._layout.integers import Shape
from anyshard._sources.adapted import AdaptedSource
from anyshard._sources.problems import report
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._sources.source import Source
from anyshard._storage.locations import Location, local_path
from anyshard._transforms.sizes import CONFIG, config_path, parse_config

Shapes = Mapping[str, Shape]

OTHER = "other"


@dataclass(frozen=True)
class Carried:
    """Attributes:
    configs: their texts, by file name.
    origin: FOLDER if the tensors are packed as in one, RECORDED if they are a live model's, and
        OTHER if that is not known.
    outline: a digest of the names and shapes that came with this config from a folder.
    packed: the companions, compressed, since every load parses the value.
    key: that of the live model in its state.
    adapters: by name, each one's config and the prefix of its layers' attributes.
    """

    configs: Mapping[str, str] = field(default_factory=dict)
    origin: str = OTHER
    outline: str = ""
    packed: Mapping[str, bytes] = field(default_factory=dict)
    key: str = MODEL
    adapters: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, catalog: Catalog) -> Carried:
        """A stranger may have written the value, so whatever is malformed is passed over."""
        if not isinstance(value := catalog.values.get(HUGGINGFACE_FILES), dict):
            return cls()
        configs = {
            name: value[name] for name in _of_type(value, str) if name in folder.CONFIG_FILES
        }
        if not isinstance(notes := value.get(HUGGINGFACE_NOTES), dict):
            is_packed = is_from_folder(catalog)
            return (
                cls(configs, FOLDER, outline_of(shapes_of(catalog))) if is_packed else cls(configs)
            )
        texts, adapters = _of_type(notes, str), _of_type(notes.get("adapters"), list)
        return cls(
            configs,
            texts.get("origin", OTHER),
            texts.get("outline", ""),
            _of_type(notes.get("packed"), bytes),
            texts.get("key", MODEL),
            {name: each for name, each in adapters.items() if [*map(type, each)] == [str, str]},
        )

    def value(self) -> dict[str, Any]:
        notes = {name: each for name, each in vars(self).items() if each and name != "configs"}
        return {**self.configs, HUGGINGFACE_NOTES: notes}

    def given(self, config: Location | None) -> Carried:
        """With the config that the user has named. A folder's generation config comes with it."""
        if config is None:
            return self
        text = read_text(path := config_path(config))
        with blame(file=path):
            parse_config(text)
        configs = {**self.configs, CONFIG: text}
        if os.path.isfile(path := os.path.join(local_path(config), folder.GENERATION_CONFIG)):
            configs[folder.GENERATION_CONFIG] = read_text(path)
        outline = self.outline if text == self.configs.get(CONFIG) else ""
        return replace(self, configs=configs, outline=outline)

    def companions(self, config: Location | None, read: Iterable[str]) -> dict[str, bytes]:
        """All from one place, as two tokenizers do not mix. `read` has the source's files."""
        given = None if config is None else local_path(config)
        for place in filter(None, (given, folder.folder_of(read))):
            if os.path.isdir(place) and (found := folder.read_companions(place)):
                return found
        found, room = {}, folder.MOST_COMPANION_BYTES
        for name, packed in self.packed.items():
            if folder.is_companion(name):
                found[name] = _unpacked(name, packed, room)
                room -= len(found[name])
            else:
                report(f"the checkpoint carries {name!r:.80}, which is no tokenizer's; left out")
        return found


def carrying(source: Source, original: Source, config: Location | None, read: list[str]) -> Source:
    """`source`, which was made of `original`, with all that a later export needs."""
    carried = Carried.of(original.catalog).given(config)
    if not carried.configs:
        return source
    files = carried.companions(config, read)
    carried = replace(carried, packed={name: zlib.compress(files[name], 1) for name in files})
    return _with_values(source, {**source.catalog.values, HUGGINGFACE_FILES: carried.value()})


def for_other_formats(source: Source, *, is_transformed: bool) -> Source:
    """A config stays only beside the tensors of the folder that it came from."""
    values = without_notes(source.catalog.values)
    if is_transformed:
        values.pop(HUGGINGFACE_FILES, None)
    return _with_values(source, values) if HUGGINGFACE_FILES in source.catalog.values else source


def is_from_folder(catalog: Catalog) -> bool:
    """A job may save a folder's value beside its live model, but no folder says what is trained."""
    if not isinstance(value := catalog.values.get(HUGGINGFACE_FILES), dict):
        return False
    if isinstance(notes := value.get(HUGGINGFACE_NOTES), dict):
        return notes.get("origin") == FOLDER
    return all(info.trainable is None for info in catalog.tensors.values())


def shapes_of(catalog: Catalog) -> dict[str, Shape]:
    """Of the weights, under each of their names."""
    weights = (info for info in catalog.tensors.values() if info.role in WEIGHT_ROLES)
    return {name: info.shape for info in weights for name in (info.name, *info.aliases)}


def outline_of(shapes: Shapes) -> str:
    return sha256(ascii(sorted(shapes.items())).encode())


def _with_values(source: Source, values: Mapping[str, Any]) -> Source:
    return AdaptedSource(source, replace(source.catalog, values=values), source.catalog.tensors)


def _of_type(members: Any, kind: type) -> dict[str, Any]:
    pairs = members.items() if isinstance(members, dict) else ()
    return {key: each for key, each in pairs if isinstance(key, str) and isinstance(each, kind)}


def _unpacked(name: str, packed: bytes, most_bytes: int) -> bytes:
    unpacker = zlib.decompressobj()
    try:
        data = unpacker.decompress(packed, most_bytes + 1)
    except zlib.error:
        data = b""
    if not unpacker.eof or len(data) > most_bytes:
        raise Error(Code.CORRUPT, f"the {name} that the checkpoint carries is damaged or too large")
    return data
