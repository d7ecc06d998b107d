"""What a delta checkpoint takes from its base when it is committed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from anyshard import _limits
from anyshard._documents import keys
from anyshard._documents.catalog import Catalog, TensorInfo, as_names
from anyshard._documents.envelope import sha256
from anyshard._documents.manifest import Base, Manifest, is_locator
from anyshard._errors import Code, Error
from anyshard._read.documents import has_root, read_if_present
from anyshard._read.save_reader import SaveReader
from anyshard._state.names import require_tensor
from anyshard._storage.locations import Location, open_store, relative_locator
from anyshard._storage.store import Store
from anyshard._write.dependents import leave_note


@dataclass(frozen=True)
class Inheritance:
    base: Base
    tensors: tuple[TensorInfo, ...]
    reader: SaveReader
    leaves_note: bool = True
    is_new: bool = False  # whether `tensors` are the base's own entries, and not a delta's

    @classmethod
    def of(cls, base: SaveReader, store: Store, tensors: tuple[TensorInfo, ...]) -> Inheritance:
        """For a delta in `store`."""
        locator = relative_locator(store, base.store)
        if locator == ".":  # COM-14
            cause = "a delta cannot replace its own base"
            raise Error(Code.INVALID_ARGUMENT, cause, file=store.location)
        if locator is not None and not is_locator(locator):  # Its readers must say where it is.
            locator = None
        return cls(Base(base.root.manifest_sha256, locator), tensors, base)

    def for_delta(self) -> Inheritance:
        """Whatever the base's run trained, this one has left unchanged."""
        _check_stands_alone(self.reader)
        frozen = (replace(i, trainable=False) if i.trainable else i for i in self.tensors)
        return replace(self, tensors=tuple(frozen)) if self.is_new else self

    def for_patches(self) -> Inheritance:  # COM-15
        depth = self.reader.manifest.depth + 1
        _limits.check("the depth of the chain of patches", depth, _limits.CHAIN_DEPTH)
        return replace(self, base=replace(self.base, depth=depth))

    def secure(self, store: Store, ours: Manifest) -> None:
        """Just before the commit: see that the base is still there, and tell it of the delta."""
        ours.check_supplied_by(self.reader.catalog, self.reader.store.location)
        manifest = read_if_present(self.reader.store, keys.manifest(self.reader.root.save_id))
        if manifest is None or sha256(manifest) != self.base.manifest_sha256:
            raise replaced_meanwhile(self.reader.store.location)
        if self.leaves_note:
            leave_note(self.reader, store)

    def added_to(self, catalog: Catalog) -> Catalog:
        """`catalog`, and the inherited tensors under those of their names that it leaves free."""
        inherited = {}
        for info in self.tensors:
            if catalog.find(info.name) is None:
                aliases = tuple(alias for alias in info.aliases if catalog.find(alias) is None)
                inherited[info.name] = replace(info, layout=None, replica=0, aliases=aliases)
            elif lost := [alias for alias in info.aliases if catalog.find(alias) is None]:
                cause = f"the base ties it to {lost[0]!r}; save it with that alias, or save both"
                raise Error(Code.BASE_MISMATCH, cause, tensor=info.name)
        return replace(catalog, tensors={**inherited, **catalog.tensors})


def inherit_from(
    base: Location | None, names: Iterable[str] | None, store: Store, *, may_patch: bool = False
) -> Inheritance | None:
    if base is None:
        if names is not None:
            raise Error(Code.INVALID_ARGUMENT, "inherit= needs base=")
        return None
    reader = SaveReader(open_store(base)) if may_patch else open_as_base(base)
    if names is None:  # The optimizer state of another run is not this run's.
        tensors = [info for info in reader.catalog.tensors.values() if info.parameter is None]
    else:
        tensors = [
            require_tensor(reader.catalog, name, reader.store.location)
            for name in as_names(names, "an inherited name")
        ]
    inheritance = Inheritance.of(reader, store, tuple(tensors))
    if may_patch and reader.manifest.base and has_root(store):
        for link in reader.chain():  # COM-14
            Inheritance.of(link, store, ())
    return replace(inheritance, is_new=True)


def open_as_base(base: Location) -> SaveReader:
    _check_stands_alone(reader := SaveReader(open_store(base)))
    return reader


def _check_stands_alone(base: SaveReader) -> None:  # MOD-8
    if base.manifest.base is not None:
        cause = "it is a delta itself, so it cannot be a base; materialize it first"
        raise Error(Code.BASE_MISMATCH, cause, file=base.store.location)


def replaced_meanwhile(base: str) -> Error:
    cause = "the base was replaced or removed while the delta was being saved"
    return Error(Code.BASE_MISMATCH, cause, file=base)
