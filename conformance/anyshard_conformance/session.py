"""Take the steps of one case against an implementation, in a folder of their own."""

import json
from dataclasses import replace
from typing import Self

from anyshard_conformance.cases import Case
from anyshard_conformance.content import canonical
from anyshard_conformance.contract import Crashed, Hung, Implementation
from anyshard_conformance.decoder import Breach, decode
from anyshard_conformance.encoder import crc, version_for
from anyshard_conformance.folder import CaseFolder
from anyshard_conformance.judging import difference, judge
from anyshard_conformance.mixed import Turns, ask_reference
from anyshard_conformance.oracle import Json
from anyshard_conformance.steps import PATH

_PATHS = ("path", "destination", "base")
_CHANGING = ("save_part", "commit", "gc", "reshard", "link", "move", "remove", "truncate")


class Failure(Exception):
    """A step did not go as its case says.

    Attributes:
        outcome: "failed" for a wrong reply or wrong files, or "unsupported", "crashed" or "hung".
        case: the case up to that step.
        earlier: the steps before it that may have changed the files, in words.
    """

    def __init__(self, outcome: str, message: str, case: Case, earlier: list[str]) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.case = case
        self.earlier = earlier


class _Unsupported(Exception):
    """The implementation lacks what the step is there to test."""


class Session:
    """The state of a case under way.

    Args:
        quick: check only one written checkpoint in eight against the schemas.
    """

    def __init__(self, ask: Implementation, case: Case, *, quick: bool = False) -> None:
        self._ask = ask
        self._quick = quick
        self._case = replace(case, steps=[])
        self._folder = CaseFolder(case.files)
        self._turns = Turns(case.mixed)
        self._changes: list[str] = []
        self._receipts: dict[tuple[str, str], dict[int, Json]] = {}

    def take(self, *steps: Json) -> None:
        for step in steps:
            self._case.steps.append(step)
            is_reference = self._turns.is_reference(step)
            title = _title(step) + " by the reference" * is_reference
            outcome = "failed"
            try:
                fault = self._try(step, ask_reference if is_reference else self._ask)
            except _Unsupported as error:
                outcome, fault = "unsupported", str(error)
            except Crashed as error:
                outcome, fault = "crashed", str(error)
            except Hung as error:
                outcome, fault = "hung", str(error)
            if fault:
                fault = fault.replace(f"{self._folder.path}/", "")
                message = f"step {len(self._case.steps)}, {title}: {fault}"
                raise Failure(outcome, message, self._case, self._changes)
            if title.split()[0] in _CHANGING:
                self._changes.append(title)

    def _try(self, step: Json, ask: Implementation) -> str | None:
        if "request" not in step:
            return self._inspect(step) if "inspect" in step else self._folder.take(step)
        request, folder = step["request"], self._folder
        located = request | {k: str(folder.path / request[k]) for k in _PATHS if k in request}
        if self._case.mixed and request["op"] == "save_part":
            located["mixed"] = True
        receipts = self._receipts.setdefault((request["path"], request.get("save")), {})
        if request.get("receipts") == "returned":
            located["receipts"] = [receipts.get(rank) for rank in range(len(receipts))]
            if None in located["receipts"]:
                raise _Unsupported("save_part gave no receipt")
        if step.get("while_locked"):
            reply, fault = folder.while_locked(step, lambda: ask(located))
        else:
            reply, fault = ask(located), None
        if reply["status"] == "unsupported":
            raise _Unsupported(f"unsupported {reply.get('message', '')}".strip())
        if request["op"] == "save_part" and reply["status"] == "accepted":
            receipts[request["rank"]] = reply.get("receipt")
        return fault or judge(step, reply)

    def _inspect(self, step: Json) -> str | None:
        path, expected = self._folder.path / step["inspect"], step["content"]
        if expected is None:
            return "there is a root, and should be none" if (path / "zarr.json").exists() else None
        schemas = not self._quick or crc(json.dumps(expected).encode()) % 8 == 0
        try:
            decoded = decode(path, schemas=schemas, replica_crcs=step.get("replica_crcs"))
            found = canonical(decoded)
        except (Breach, ValueError) as error:
            return str(error)
        if decoded["version"] != version_for(decoded["features"]):
            return f"version {decoded['version']} for the features {decoded['features']} (VER-4)"
        expected = canonical(expected)
        if pinned := step.get("alone_or_on"):
            if decoded["base"] and decoded["base"]["manifest_sha256"] != pinned:
                return "it has another base (RES-5)"
            _hold_alike(found["tensors"], expected["tensors"])
        for name, tensor in found["tensors"].items():
            if "layout" not in expected["tensors"].get(name, {}):
                tensor.pop("layout", None)
        if "replaces" in step:
            found["replaces"], expected["replaces"] = decoded["replaces"], step["replaces"]
        fault = difference(found, expected)
        if not fault and step.get("compressed") and not decoded["compressed"]:
            raise _Unsupported("a part has no compressed array")
        return fault

    def close(self) -> None:
        self._folder.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _hold_alike(found: Json, expected: Json) -> None:
    """Expect each tensor to be whole, patched or inherited as it was found to be."""
    for name in found.keys() & expected.keys():
        expected[name] |= {key: found[name][key] for key in ("inherited", "patch")}
        if found[name]["inherited"]:
            expected[name].pop("layout", None)


def _title(step: Json) -> str:
    if "request" not in step:
        return " ".join(next(iter(step.items())))
    request = step["request"]
    name = f" {request['name']!r}" if "name" in request else ""
    save = f" of {request['save']}" if "save" in request else ""
    rank = f" on rank {request['rank']}" if "rank" in request else ""
    place = f" in {request['path']}" if request["path"] != PATH else ""
    return f"{request['op']}{name}{save}{rank}{place}"
