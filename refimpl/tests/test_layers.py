"""Each layer of the package imports only those before it."""

import ast

import pytest

from helpers import REPOSITORY

PACKAGE = REPOSITORY / "refimpl/anyshard"
LAYERS = [
    {"_collector", "_errors", "_limits", "_dtypes", "_threads"},
    {"_layout"},
    {"_documents"},
    {"_storage", "_devices"},
    {"_engine"},
    {"_formats"},
    {"__init__", "_api"},
    {"torch"},
    {"_cli"},
    {"__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
PURE = {"_layout", "_documents"}
INPUT_AND_OUTPUT = {"io", "os", "pathlib", "shutil", "socket", "subprocess", "threading"}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "layer",
    sorted(p.stem for p in PACKAGE.glob("*") if p.suffix == ".py" or (p / "__init__.py").exists()),
)
def test_a_layer_imports_only_earlier_ones(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    for file, (package, *inner) in ((f, name) for f in files for name in imports_of(f)):
        if package == "anyshard":
            imported = inner[0] if inner and inner[0] in LEVELS else "__init__"
            assert LEVELS[imported] <= LEVELS[layer], f"{file} imports {imported}"
        elif layer in PURE:
            assert package not in INPUT_AND_OUTPUT, f"{file} imports {package}"
