"""Take the steps of one case against an implementation, in a folder of their own."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from anyshard_conformance.cases import Case, unpack
from anyshard_conformance.content import WIDTHS, canonical, canonical_values
from anyshard_conformance.contract import Crashed, Hung, Implementation
from anyshard_conformance.decoder import Breach, decode
from anyshard_conformance.encoder import crc
from anyshard_conformance.oracle import Json

_PATHS = ("path", "destination", "base")


class Failure(Exception):
    """A step did not go as its case says.

    Attributes:
        outcome: "failed" for a wrong reply or wrong files, or "unsupported", "crashed" or "hung".
        case: the case up to that step.
    """

    def __init__(self, outcome: str, message: str, case: Case) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.case = case


class Tally:
    """Counts the examples that pass before any fails, and keeps the last failure: the smallest."""

    def __init__(self) -> None:
        self.passed = 0
        self.failure: Failure | None = None

    def count(self) -> None:
        self.passed += self.failure is None

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.failure = failure
            raise


class Session:
    """The state of a case under way.

    Args:
        quick: check only one written checkpoint in eight against the schemas.
    """

    def __init__(self, ask: Implementation, case: Case, *, quick: bool = False) -> None:
        self._ask = ask
        self._quick = quick
        self._case = replace(case, steps=[])
        self._folder = Path(tempfile.mkdtemp(prefix="anyshard-conformance-"))
        self._receipts: dict[tuple[str, str], dict[int, Json]] = {}
        unpack(case.files, self._folder)

    def take(self, *steps: Json) -> None:
        for step in steps:
            self._case.steps.append(step)
            try:
                outcome, fault = self._try(step)
            except Crashed as error:
                outcome, fault = "crashed", str(error)
            except Hung as error:
                outcome, fault = "hung", str(error)
            if fault:
                fault = fault.replace(f"{self._folder}/", "")
                message = f"step {len(self._case.steps)}, {_title(step)}: {fault}"
                raise Failure(outcome, message, self._case)

    def _try(self, step: Json) -> tuple[str, str | None]:
        if "request" not in step:
            return "failed", self._inspect(step) if "inspect" in step else self._on_files(step)
        request = step["request"]
        located = request | {k: str(self._folder / request[k]) for k in _PATHS if k in request}
        receipts = self._receipts.setdefault((request["path"], request.get("save")), {})
        if request.get("receipts") == "returned":
            located["receipts"] = [receipts.get(rank) for rank in range(len(receipts))]
        reply = self._ask(located)
        if reply["status"] == "unsupported":
            return "unsupported", f"unsupported {reply.get('message', '')}".strip()
        if "receipt" in reply:
            receipts[request["rank"]] = reply["receipt"]
        return "failed", _judge(step, reply)

    def _inspect(self, step: Json) -> str | None:
        path, expected = self._folder / step["inspect"], step["content"]
        if expected is None:
            return "there is a root, and should be none" if (path / "zarr.json").exists() else None
        schemas = not self._quick or crc(json.dumps(expected).encode()) % 8 == 0
        try:
            found = canonical(decode(path, schemas=schemas, replica_crcs=step.get("replica_crcs")))
        except (Breach, ValueError) as error:
            return str(error)
        expected = canonical(expected)
        for name, tensor in found["tensors"].items():
            if "layout" not in expected["tensors"].get(name, {}):
                tensor.pop("layout", None)
        return difference(found, expected)

    def _on_files(self, step: Json) -> str | None:
        ((action, pattern),) = step.items()
        files = sorted(file for file in self._folder.glob(pattern) if file.is_file())
        if action == "absent":
            return f"{files[0]} is still there" if files else None
        for file in files:
            if action == "remove":
                file.unlink()
            elif action == "truncate":
                file.write_bytes(file.read_bytes()[:-1])
        return None if files else "there is no such file"

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def difference(found: Json, expected: Json, where: str = "") -> str | None:
    """The first place at which two JSON trees differ, in words."""
    if isinstance(found, dict) and isinstance(expected, dict):
        for key in {**expected, **found}:
            inner = f"{where}[{key!r}]" if where else str(key)
            if key not in found or key not in expected:
                return f"{inner} is {'missing' if key in expected else 'not expected'}"
            if key == "data" and expected.get("dtype") in WIDTHS:
                fault = _in_data(found[key], expected[key], expected["dtype"], inner)
            else:
                fault = difference(found[key], expected[key], inner)
            if fault:
                return fault
        return None
    if found == expected:
        return None
    wrong, right = (json.dumps(tree, default=str)[:300] for tree in (found, expected))
    return f"{where} is {wrong}, and should be {right}"


def _judge(step: Json, reply: Json) -> str | None:
    request, codes = step["request"], step.get("rejected", [])
    if reply["status"] == "rejected":
        if reply.get("code") not in codes:
            wanted = f"rejected as {' or '.join(codes)}" if codes else "accepted"
            return (
                f"rejected as {reply.get('code')} ({reply.get('message')}), and should be {wanted}"
            )
        if step.get("unchanged"):
            return _in_arrays(reply, [array["data"] for array in request["arrays"]], request)
        return None
    if "accepted" not in step:
        return f"accepted, and should be rejected as {' or '.join(codes)}"
    expected = step["accepted"]
    try:
        match request["op"]:
            case "describe":
                return difference(canonical(reply), canonical(expected))
            case "rank_values":
                found = canonical_values(reply["values"])
                return difference(found, canonical_values(expected["values"]))
            case "load":
                return _in_arrays(reply, expected["arrays"], request)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        return f"the reply is malformed: {error!r}"
    return difference({key: reply[key] for key in expected if key in reply}, expected)


def _in_arrays(reply: Json, expected: list[str], request: Json) -> str | None:
    arrays = reply.get("arrays")
    if not isinstance(arrays, list) or len(arrays) != len(expected):
        return f"the reply does not have {len(expected)} arrays"
    for found, wanted, array in zip(arrays, expected, request["arrays"], strict=True):
        where = f"the array of {array.get('name') or array['names']!r}"
        if fault := _in_data(found, wanted, array["dtype"], where):
            return fault
    return None


def _in_data(found: Json, expected: str, dtype: str, where: str) -> str | None:
    if found == expected:
        return None
    if not isinstance(found, str) or len(found) != len(expected):
        return f"{where} is {str(found)[:80]!r}, and should have {len(expected)} hexadecimal digits"
    digits = 2 * WIDTHS[dtype]
    number = next(at for at, digit in enumerate(found) if digit != expected[at]) // digits
    wrong, right = (data[number * digits :][:digits] for data in (found, expected))
    return f"{where} has the bytes {wrong} as element {number}, and should have {right}"


def _title(step: Json) -> str:
    if "request" not in step:
        return " ".join(next(iter(step.items())))
    request = step["request"]
    name = f" {request['name']!r}" if "name" in request else ""
    rank = f" on rank {request['rank']}" if "rank" in request else ""
    return f"{request['op']}{name}{rank}"
