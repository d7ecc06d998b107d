"""The source of the fixed cases. `python -m anyshard_conformance.generate` writes them out."""

from anyshard_conformance.cases import Case
from anyshard_conformance.generate import resharder, scenarios
from anyshard_conformance.generate.readers import (
    bad_layouts,
    compression,
    core,
    damage,
    every_field,
    full,
    malformed,
    patches,
    portability,
    validation,
    wide_integers,
)
from anyshard_conformance.generate.writers import (
    agreements,
    commits,
    deletions,
    deltas,
    links,
    merges,
    parts,
    repeats,
)


def all_cases() -> list[Case]:
    readers = core, full, damage, compression, bad_layouts, every_field, malformed, wide_integers
    writers = parts, agreements, merges, commits, repeats, deltas, links, deletions
    modules = scenarios, *readers, validation, portability, patches, *writers, resharder
    return [case for module in modules for case in module.cases()]
