"""Each layer of the package imports only those before it, and names stay easy to find."""

import ast
import re
from collections import Counter

import pytest

from support.helpers import REPOSITORY

PACKAGE = REPOSITORY / "refimpl/anyshard"
LAYERS = [
    {"_errors", "_limits", "_dtypes", "_casting", "_threads"},
    {"_layout"},
    {"_documents"},
    {"_storage", "_devices", "_options"},
    {"_sources"},
    {"_transforms"},
    {"_state"},
    {"_read"},
    {"_write"},
    {"_tools"},
    {"_formats"},
    {"_job"},
    {"__init__", "_api"},
    {"torch", "jax"},
    {"integrations"},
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


def test_no_folder_is_crowded():
    sizes = Counter(file.parent for file in PACKAGE.rglob("*.py") if file.stem != "__init__")
    assert {folder for folder, size in sizes.items() if size > 20} == set()


def test_no_two_types_share_a_name():
    """But for the public classes that each framework has its own form of."""
    names = Counter(name for file in PACKAGE.rglob("*.py") for name in types_in(file))
    twice = {name for name, count in names.items() if count > 1}
    assert twice == {"Manager", "Publisher", "Follower"}


def types_in(file):
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.ClassDef):
            yield node.name.lstrip("_")
        elif isinstance(node, ast.Assign) and not isinstance(node.value, ast.Call):  # An alias.
            yield from re.findall(r"^_?([A-Z][a-z]\w*)$", ast.unparse(node.targets[0]))


def test_the_adapter_uses_private_attributes_in_one_module_only():
    def private_names(files, contexts):
        nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
        names = {n.attr for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) in contexts}
        if ast.Store in contexts:
            names |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
            names |= {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        return {name for name in names if re.match("_[^_]", name)}

    adapter = set(PACKAGE.glob("torch/**/*.py"))
    used = private_names(adapter, [ast.Load]) - private_names(adapter, [ast.Store])
    assert used == {"_replace"}, "PyTorch's private names belong in torch/_internals.py"
