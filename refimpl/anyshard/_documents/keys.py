"""The names of a checkpoint's objects (spec/storage.md, "Keys")."""

import re
import secrets
import time

from anyshard._errors import Code, Error

METADATA = "zarr.json"
ROOT = METADATA
ROOT_LOCK = f".{ROOT}.lock"
SAVE_ID = re.compile(r"[0-9a-z][0-9a-z_-]{0,63}")
NEW_SAVE_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{16}")  # as new_save_id makes them
NODE_NAME = re.compile(r"[a-z][0-9a-z_.-]{0,127}")
STAGED_METADATA = re.compile(r"\.zarr\.json\.[0-9a-f]{12}\.tmp")  # WRI-8

_RANK = r"rank-((?:[1-9][0-9]?)?[0-9]{5})"
_PART = re.compile(rf"[^/]+/{_RANK}/zarr\.json")
_DOCUMENT = rf"(zarr\.json|\.zarr\.json\.lock|{STAGED_METADATA.pattern})"
_NOTE = r"deltas-[0-9a-f]{16}"
NOTE_OF_DELTAS = re.compile(rf"[^/]+/{_NOTE}/zarr\.json")
# Everything that a writer can leave in a save. Nothing else is ever deleted (GC-3).
WRITTEN_IN_SAVE = re.compile(
    rf"((declaration-[0-9a-f]{{64}}|{_NOTE}|{_RANK})/)?{_DOCUMENT}"
    rf"|{_RANK}/{NODE_NAME.pattern}/({_DOCUMENT}|c\.(0|[1-9][0-9]*))"
)


def new_save_id() -> str:
    """An id for one attempt to save. Make it once and share it with every rank of that attempt."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(8)}"


def time_of(save_id: str) -> str:
    """When a save began, as text that sorts. Empty for an id that `new_save_id` did not make."""
    return save_id[:15] if NEW_SAVE_ID.fullmatch(save_id) else ""


def check_save_id(save_id: str) -> None:
    if not (isinstance(save_id, str) and SAVE_ID.fullmatch(save_id)):  # WRI-1
        raise Error(
            Code.INVALID_ARGUMENT,
            f"save id {save_id!r} does not match {SAVE_ID.pattern}; use anyshard.new_save_id()",
        )


def new_node_name(label: str) -> str:
    """A name that no other writer of the same rank will choose (WRI-6)."""
    return f"{label}.{secrets.token_hex(6)}"


def manifest(save_id: str) -> str:
    return f"{save_id}/{METADATA}"


def declaration(save_id: str, digest: str) -> str:
    return f"{save_id}/declaration-{digest}/{METADATA}"


def note_of_deltas(save_id: str, digest: str) -> str:
    return f"{save_id}/deltas-{digest[:16]}/{METADATA}"


def rank_group(save_id: str, rank: int) -> str:
    return f"{save_id}/rank-{rank:05d}"


def part(save_id: str, rank: int) -> str:
    return f"{rank_group(save_id, rank)}/{METADATA}"


def array_metadata(group: str, name: str) -> str:
    return f"{group}/{name}/{METADATA}"


def array_object(group: str, name: str, number: int) -> str:
    return f"{group}/{name}/c.{number}"


def rank_of_part(key: str) -> int | None:
    match = _PART.fullmatch(key)
    return int(match[1]) if match else None
