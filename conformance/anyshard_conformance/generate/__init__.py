"""The source of the fixed cases. `python -m anyshard_conformance.generate` writes them out."""

from anyshard_conformance.cases import Case
from anyshard_conformance.generate import (
    agreements,
    commits,
    compression,
    core,
    damage,
    deletions,
    every_field,
    full,
    malformed,
    parts,
    portability,
    resharder,
    scenarios,
    wide_integers,
)


def all_cases() -> list[Case]:
    modules = (
        scenarios,
        core,
        full,
        damage,
        compression,
        every_field,
        malformed,
        wide_integers,
        portability,
        parts,
        agreements,
        commits,
        deletions,
        resharder,
    )
    return [case for module in modules for case in module.cases()]
