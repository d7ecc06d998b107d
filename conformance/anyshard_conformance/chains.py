"""The suite's own writer of chains of patches (spec/patches.md)."""

import json
from typing import NamedTuple

from anyshard_conformance.content import xor
from anyshard_conformance.encoder import Edits, Files, Storage, base_pin, encode, under
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import PATH


class Link(NamedTuple):
    """One checkpoint of a chain.

    Attributes:
        content: what it reads as. A tensor with `"patch": true` is stored as a patch.
        is_plain: it is a delta of version 1.0, without the feature.
        folder: by default `step-<depth>`, and `steps.PATH` for the last link.
    """

    content: Json
    storage: Storage | None = None
    edits: Edits | None = None
    is_plain: bool = False
    folder: str | None = None


def encode_chain(*links: Link) -> Files:
    """The files of each link in its folder. The first has no base."""
    files: Files = {}
    below: dict[str, str] = {}
    pin: Json = None
    for depth, link in enumerate(links):
        folder = link.folder or (PATH if depth == len(links) - 1 else f"step-{depth}")
        tensors = [
            each | {"data": xor(each["data"], below[each["name"]])} if each.get("patch") else each
            for each in link.content["tensors"]
        ]
        if pin:
            pin["locator"] = "../" * len(folder.split("/")) + pin["locator"]
            pin |= {} if link.is_plain else {"depth": depth}
        own = encode(link.content | {"tensors": tensors}, link.storage, link.edits, pin)
        files |= under(folder, own)
        below = {each["name"]: each["data"] for each in link.content["tensors"]}
        pin = base_pin(own, folder)
    return files


def pinned_by(files: Files) -> str:
    """The digest by which the last link pins its base."""
    manifest = json.loads(files[f"{PATH}/s1/zarr.json"])["attributes"]["anyshard"]
    return str(manifest["base"]["manifest_sha256"])
