"""The source of the fixed cases. `python -m anyshard_conformance.generate` writes them out."""

from anyshard_conformance.cases import Case
from anyshard_conformance.generate import commits, core, full, parts, resharder, scenarios


def all_cases() -> list[Case]:
    modules = scenarios, core, full, parts, commits, resharder
    return [case for module in modules for case in module.cases()]
