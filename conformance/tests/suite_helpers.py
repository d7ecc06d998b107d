import ast
import sys
from pathlib import Path

from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from anyshard_conformance.commands import group

REPOSITORY = Path(__file__).resolve().parents[2]
SPEC = "\n".join(file.read_text() for file in sorted((REPOSITORY / "spec").glob("*.md")))
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def invoke(*arguments):
    return CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False)


def run(command, *arguments):
    return invoke("run", "--impl", command, *arguments)


def imports_of(file):
    """The packages that a module imports, other than the standard library."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    return {name.split(".")[0] for name in names} - sys.stdlib_module_names
