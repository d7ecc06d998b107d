"""The root, the manifest, the declaration and the tombstone (spec/storage.md)."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, replace

from anyshard import _limits
from anyshard._documents import envelope, keys
from anyshard._documents.catalog import Catalog, one_of_each_kind
from anyshard._documents.contents import encode_catalog, parse_catalog
from anyshard._documents.conventions import check_conventions
from anyshard._documents.envelope import (
    Object,
    count,
    digest,
    expect_pattern,
    invalid,
    list_of,
    optional,
)
from anyshard._documents.tables import unwrap_catalog, wrap_catalog
from anyshard._documents.values import check_text
from anyshard._errors import Code, Error

FIRST_VERSION, VERSION = "1.0", "1.1"
COMPRESSION, BASE, PATCH = "compression", "base", "patch"
FEATURES = frozenset({COMPRESSION, BASE, PATCH})
TOMBSTONE = envelope.wrap("tombstone", {})

_MOST_SPACES = 3500
_VERSION = re.compile(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})")
_LOCATOR = re.compile(r"[^/\\\x00][^\\\x00]*")


@dataclass(frozen=True)
class Root:
    save_id: str
    manifest_sha256: str
    features: frozenset[str]
    version: str = FIRST_VERSION

    @classmethod
    def of(cls, save_id: str, manifest_sha256: str, features: frozenset[str]) -> Root:
        return cls(save_id, manifest_sha256, features, _version_for(features))

    def encode(self) -> bytes:
        body = {"save": self.save_id, "manifest_sha256": self.manifest_sha256}
        return envelope.wrap("root", _encode_format(self.features) | body)

    @classmethod
    def parse(cls, data: bytes) -> Root:
        group = envelope.parse_json(data)
        if _kind_of(group) != "root":  # CORE-1
            hint = "; open the folder above it" if _kind_of(group) == "manifest" else ""
            raise Error(Code.NOT_A_CHECKPOINT, f"not the root of an anyshard checkpoint{hint}")
        features = _parse_format(group["attributes"]["anyshard"])  # VER-1: before all else.
        body = envelope.body_of(group, "root")
        return cls(
            expect_pattern(body.get("save"), keys.SAVE_ID, "'save'"),
            digest(body.get("manifest_sha256"), "'manifest_sha256'"),
            features,
            body["version"],
        )


@dataclass(frozen=True)
class Base:
    """The checkpoint that supplies the tensors which a delta patches, or does not store."""

    manifest_sha256: str
    locator: str | None
    depth: int | None = None  # how many bases lie below the delta; only with the feature `patch`


def depth_on(base: Base | None) -> int:
    """How many bases lie below a save."""
    return 0 if base is None else base.depth or 1


@dataclass(frozen=True)
class Manifest:
    save_id: str
    catalog: Catalog
    parts: tuple[str, ...]  # each part's SHA-256, by rank
    replaces: str | None  # the SHA-256 of the only root that this save may replace
    base: Base | None = None
    # Not in the catalog, so that nothing which copies a tensor's description can take this along.
    patched: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        check_conventions(self.catalog)

    @property
    def depth(self) -> int:
        return depth_on(self.base)

    def needs_base(self, name: str) -> bool:
        return name in self.patched or self.catalog.tensors[name].layout is None

    def check_supplied_by(self, base: Catalog, file: str) -> None:  # READ-4, READ-8, COM-15
        for name, info in self.catalog.tensors.items():
            if self.needs_base(name):
                theirs = base.tensors.get(name)
                if not theirs or (theirs.shape, theirs.dtype) != (info.shape, info.dtype):
                    cause = "the base does not have it with this shape and dtype"
                    raise Error(Code.BASE_MISMATCH, cause, tensor=name, file=file)

    def encode(self) -> bytes:
        body: Object = {"save": self.save_id}
        if self.replaces is not None:
            body["replaces"] = self.replaces
        if self.base is not None:
            body["base"] = {key: value for key, value in vars(self.base).items() if value}
        return _wrap("manifest", body, self.catalog, self.patched, {"parts": self.parts})

    def says_the_same_as(self, other: Manifest) -> bool:  # COM-9
        """Whatever the order of the tensors, the tables and JSON's keys."""
        return self._meaning() == other._meaning()

    def _meaning(self) -> tuple[object, ...]:
        tensors, optimizers = self.catalog.tensors, self.catalog.optimizers
        ordered = replace(
            self.catalog,
            tensors={name: tensors[name] for name in sorted(tensors)},
            optimizers={name: optimizers[name] for name in sorted(optimizers)},
        )
        content = json.dumps(encode_catalog(ordered), sort_keys=True)
        return self.parts, self.replaces, self.base, self.patched, content

    @classmethod
    def parse(cls, data: bytes, root: Root) -> Manifest:
        body, tensors = unwrap_catalog(data, "manifest")
        manifest = cls(
            expect_pattern(body.get("save"), keys.SAVE_ID, "'save'"),
            parse_catalog(body, tensors),
            tuple(digest(each, "a part's digest") for each in list_of(body, "parts", str)),
            _parse_replaces(body),
            _parse_base(optional(body, "base", dict), PATCH in root.features),
            _parse_patched(body, root.version, root.features),
        )
        if manifest.save_id != root.save_id:  # DOC-3
            raise invalid(f"it is the manifest of save {manifest.save_id}, not {root.save_id}")
        if len(manifest.parts) != manifest.catalog.world_size:  # DOC-3
            raise invalid(f"{len(manifest.parts)} parts for {manifest.catalog.world_size} ranks")
        if manifest.base is None:
            if PATCH in root.features:  # DOC-5
                raise invalid(f"the root lists the feature {PATCH!r}, but it has no base")
            _check_all_stored(manifest.catalog)
        elif BASE not in root.features:  # DOC-4
            raise invalid(f"it has a base, but the root does not list the feature {BASE!r}")
        return manifest


@dataclass(frozen=True)
class Declaration:
    """What one or more ranks know of a save. Only `commit` reads it."""

    catalog: Catalog
    features: frozenset[str]
    patched: frozenset[str] = frozenset()

    def encode(self) -> bytes:
        return _wrap("declaration", _encode_format(self.features), self.catalog, self.patched, {})

    @classmethod
    def parse(cls, data: bytes) -> Declaration:
        body, tensors = unwrap_catalog(data, "declaration")
        features = _parse_format(body)
        catalog = parse_catalog(body, tensors)
        _check_all_stored(catalog)
        return cls(catalog, features, _parse_patched(body, body["version"], features))


@dataclass(frozen=True)
class Seal:
    """What decides a save's fate, from a manifest that no root vouches for."""

    save_id: object
    replaces: str | None


def sized_unlike(root: bytes, replaced: bytes | None) -> bytes:
    """`root` with spaces after it, so that its size is not that of the roots before it.

    Tools such as `aws s3 sync` take a file of the same size for the same file.
    """
    bare = root.rstrip()
    if replaced is None:  # One may have been here and been deleted, so leave it to chance.
        return bare.ljust(len(bare) + hashlib.sha256(bare).digest()[0])
    size = max(len(replaced) + 1, len(bare))
    return bare.ljust(size if size <= len(bare) + _MOST_SPACES else len(bare))


def is_locator(path: str) -> bool:
    return bool(_LOCATOR.fullmatch(path)) and path.encode(errors="replace").decode() == path


def seal_of(data: bytes) -> Seal | None:
    """Of what is at a manifest's key. None, if that is a tombstone."""
    group = envelope.parse_json(data)
    if _kind_of(group) == "tombstone":
        return None
    body = envelope.body_of(group, "manifest")
    return Seal(body.get("save"), _parse_replaces(body))


def features_for(manifest: bytes) -> frozenset[str]:
    """All that a manifest may need, where no root says which."""
    base = envelope.unwrap(manifest, "manifest").get("base")
    return FEATURES if isinstance(base, dict) and "depth" in base else FEATURES - {PATCH}


def _kind_of(group: object) -> object:
    for name in ("attributes", "anyshard", "document"):
        group = group.get(name) if isinstance(group, dict) else None
    return group


def _version_for(features: frozenset[str]) -> str:  # VER-4
    return VERSION if PATCH in features else FIRST_VERSION


def _encode_format(features: frozenset[str]) -> Object:
    return {"version": _version_for(features), "features": sorted(features)}


def _wrap(
    kind: str, head: Object, catalog: Catalog, patched: frozenset[str], tail: Object
) -> bytes:
    if not patched:
        return wrap_catalog(kind, head, catalog, tail)
    body = encode_catalog(catalog)
    for entry in body["tensors"]:
        if entry["name"] in patched:
            entry["patch"] = True
    return envelope.wrap(kind, head | body | tail)


def _parse_patched(body: Object, version: str, features: frozenset[str]) -> frozenset[str]:
    if version == FIRST_VERSION and PATCH not in features:  # VER-3: it is an unknown field there.
        return frozenset()
    entries = [entry for entry in body["tensors"] if optional(entry, "patch", bool)]
    for entry in entries:
        if PATCH not in features:  # DOC-5
            cause = f"it is a patch, but the feature {PATCH!r} is not listed"
        elif "layout" not in entry:  # MOD-13
            cause = "it is a patch, but has no layout"
        else:
            continue
        raise Error(Code.INVALID_DOCUMENT, cause, tensor=entry["name"])
    return frozenset(entry["name"] for entry in entries)


def _parse_format(body: Object) -> frozenset[str]:
    version = expect_pattern(body.get("version"), _VERSION, "'version'")
    if version.split(".")[0] != VERSION.split(".")[0]:  # VER-1
        raise Error(
            Code.UNSUPPORTED_VERSION,
            f"it is in format version {version}, and this anyshard implements {VERSION}",
        )
    features = frozenset(list_of(body, "features", str, required=True))
    if unknown := features - FEATURES:  # VER-2
        raise Error(
            Code.UNSUPPORTED_FEATURE,
            f"it requires the feature {min(unknown)!r}, which this anyshard does not implement",
        )
    return features


def _parse_replaces(body: Object) -> str | None:
    return digest(body["replaces"], "'replaces'") if "replaces" in body else None


def _parse_base(body: Object | None, has_depth: bool) -> Base | None:
    if body is None:
        return None
    locator = optional(body, "locator", str)
    if locator is not None:
        check_text(expect_pattern(locator, _LOCATOR, "the base's locator"), "the base's locator")
    pinned = digest(body.get("manifest_sha256"), "the base's 'manifest_sha256'")
    if not has_depth:
        return Base(pinned, locator)
    depth = count(body.get("depth"), "the base's 'depth'", 1, _limits.CHAIN_DEPTH)  # DOC-5, LIM-1
    return Base(pinned, locator, depth)


def _check_all_stored(catalog: Catalog) -> None:
    for info in one_of_each_kind(catalog.tensors):
        if info.layout is None:  # MOD-8
            raise Error(Code.INVALID_DOCUMENT, "it has no layout and no base", tensor=info.name)
