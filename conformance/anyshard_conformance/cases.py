"""Case files (schemas/case.schema.json)."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anyshard_conformance.encoder import Files
from anyshard_conformance.oracle import Json
from anyshard_conformance.resources import CASES, schema_fault


@dataclass(frozen=True)
class Case:
    """Files to start from, and steps to take.

    Attributes:
        features: what a reader has to implement to read the files, or what the case tests.
        optional: the spec leaves this to choice, so `unsupported` is a fair reply.
        mixed: the reference writes every other rank, and this says who commits first.
    """

    name: str
    description: str
    level: str
    requirements: list[str]
    files: Files = field(default_factory=dict)
    steps: list[Json] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    optional: bool = False
    mixed: str | None = None

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """Hypothesis would otherwise spell out every file of a failing example."""
        printer.text(self.name)

    def text(self) -> str:
        """JSON with a line for each file and each step."""
        members = {
            "description": json.dumps(self.description),
            "level": json.dumps(self.level),
            "requirements": json.dumps(self.requirements),
            **({"features": json.dumps(self.features)} if self.features else {}),
            **({"optional": "true"} if self.optional else {}),
            **({"mixed": json.dumps(self.mixed)} if self.mixed else {}),
            "files": _block(
                "{}", (f"{json.dumps(key)}: {_file(key, data)}" for key, data in self.files.items())
            ),
            "steps": _block("[]", map(json.dumps, self.steps)),
        }
        return "{\n" + ",\n".join(f' "{key}": {text}' for key, text in members.items()) + "\n}\n"

    def write(self, folder: Path) -> Path:
        file = folder / f"{self.name}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(self.text())
        return file


def read_case(file: Path, name: str | None = None) -> Case:
    """A case from a file that a user has named, so it is checked against the schema."""
    body = json.loads(file.read_bytes())
    if fault := schema_fault("case", body):
        raise ValueError(f"not a case: {fault}")
    return _case(name or file.stem, body)


def fixed_cases() -> list[Case]:
    files = sorted(CASES.rglob("*.json"))
    names = (file.relative_to(CASES).with_suffix("").as_posix() for file in files)
    return [_case(name, json.loads(f.read_bytes())) for name, f in zip(names, files, strict=True)]


def unpack(files: Files, folder: Path) -> None:
    for parent in {key.rpartition("/")[0] for key in files}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for key, data in files.items():
        with open(f"{folder}/{key}", "wb") as file:
            file.write(data)


def _case(name: str, body: Json) -> Case:
    files = {
        key: data.encode() if isinstance(data, str) else bytes.fromhex(data["hex"])
        for key, data in body["files"].items()
    }
    return Case(name, **body | {"files": files})


def _file(key: str, data: bytes) -> str:
    is_text = key.endswith((".json", ".txt")) and data.decode(errors="ignore").encode() == data
    return json.dumps(data.decode() if is_text else {"hex": data.hex()})


def _block(brackets: str, lines: Iterable[str]) -> str:
    inside = ",\n".join(f"  {line}" for line in lines)
    return f"{brackets[0]}\n{inside}\n {brackets[1]}" if inside else brackets
