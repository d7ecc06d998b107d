"""An error names keywords to a program, and flags to whoever typed a command."""

import ast
import pickle
import re

import pytest

import anyshard
from anyshard._errors import command_message
from support.helpers import REPOSITORY, arange, refused, save_ranks, save_rows

MISTAKES = [
    ("reshard", {"max_memory": "1"}, "max_memory= must be", "--max-memory must be"),
    ("reshard", {"max_memory": "much"}, "max_memory= 'much'", "--max-memory 'much'"),
    ("reshard", {"layout": "rows"}, "layout= 'rows'", "--layout 'rows'"),
    ("reshard", {"world_size": 3}, "its sizes with split_rule=", "its sizes with --split-rule"),
    ("reshard", {"job": "a"}, "job= needs worker=", "--job needs --worker"),
    ("export", {"to": "dcp", "config": "c"}, "config= goes with to=", "--config goes with --to"),
    ("export", {"to": "dcp", "cast": "int8"}, "cast= 'int8'", "--cast 'int8'"),
    ("export", {"to": "dcp", "select": "v"}, "select= 'v'", "--select 'v'"),
]


@pytest.mark.parametrize(("operation", "options", "with_keywords", "with_flags"), MISTAKES)
def test_each_front_end_names_its_own(path, cli, operation, options, with_keywords, with_flags):
    layout = anyshard.Mesh(dp=2).split("dp", 0, [1, 2])
    save_ranks(path, [{"w": anyshard.Shard(arange(n), (3,), layout)} for n in (1, 2)])
    options = {"world_size": 2} | options if operation == "reshard" else options
    with pytest.raises(anyshard.Error, match=re.escape(with_keywords)) as caught:
        getattr(anyshard, operation)(path, path.with_name("out"), **options)
    assert "--" not in caught.value.cause
    # As it comes back from an executor's worker.
    assert with_flags in command_message(pickle.loads(pickle.dumps(caught.value)))
    flags = [word for key, v in options.items() for word in ("--" + key.replace("_", "-"), v)]
    assert with_flags in cli(operation, path, path.with_name("out"), *flags, status=2).stderr


def test_a_switch_and_a_warning(path, cli):
    save_rows(path, {"w": arange(4)}, 2)
    with refused("exists", "pass overwrite=True to"):
        anyshard.reshard(path, path, world_size=3)
    assert "pass --overwrite to" in cli("reshard", path, path, "--world-size", 3, status=2).stderr
    with refused("invalid_argument", "world_size= must be at least 1"):
        anyshard.reshard(path, path.with_name("out"), world_size=0)
    with pytest.warns(match="'x' of exclude= matches"):
        anyshard.export(path, path.with_name("out"), to="zarr", exclude="x")


def test_only_the_commands_spell_out_flags():
    package, found = REPOSITORY / "refimpl/anyshard", set()
    for file in set(package.rglob("*.py")) - set(package.glob("_cli/*")):
        texts = [n.value for n in ast.walk(ast.parse(file.read_text())) if type(n) is ast.Constant]
        found.update(re.findall(r"--[a-z][a-z-]+", " ".join(map(str, texts))))
    assert found == {"--ckpt-format"}  # Megatron's
