"""The Python API and the command lines are a promise, written down in public_api.txt.

A release may add a name, or an argument that has a default. Nothing may go, or change its meaning.
"""

import dataclasses
import functools
import importlib
import inspect
import pydoc
import re
import typing
from pathlib import Path

import click
import pytest

import anyshard
import anyshard.jax
import anyshard.torch
from anyshard._cli.main import main
from anyshard_conformance.commands import group

ONLY_RETURNED = re.compile("Checkpoint|Difference|Error|Explicit|LoadReport|PendingSave|TensorInfo")
PROTOCOLS = ("__enter__", "__iter__", "__getitem__")


def signature(function):
    """Without annotations, and with the names that `**options` takes."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if typed := re.fullmatch(r"Unpack\[(\w+)\]", str(each.annotation)):
            module = inspect.getmodule(function.__init__ if inspect.isclass(function) else function)
            options = typing.get_type_hints(getattr(module, typed[1]))
            parameters += [inspect.Parameter(n, each.KEYWORD_ONLY, default=...) for n in options]
        elif each.name != "self":
            parameters.append(each)
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def attributes(kind):
    """Fields, and what the docstring lists under "Attributes"."""
    _, _, listed = inspect.getdoc(kind).partition("Attributes:\n")
    names = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, ]+):", listed, re.MULTILINE)))
    if dataclasses.is_dataclass(kind):
        names += [each.name for each in dataclasses.fields(kind)]
    return {*names, *getattr(kind, "_fields", ())}


def members(kind):
    found = dict.fromkeys(attributes(kind), "")
    for base in kind.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("anyshard") else ():
            if name.startswith("_") and name not in PROTOCOLS:
                continue
            if isinstance(member, property | functools.cached_property):
                found.setdefault(name, "")
            elif inspect.isroutine(getattr(kind, name)):
                found.setdefault(name, "" if name in PROTOCOLS else signature(getattr(kind, name)))
    return sorted(found.items())


def python_lines(module):
    for name in sorted(module.__all__):
        item, label = getattr(module, name), f"{module.__name__}.{name}"
        if not inspect.isclass(item):
            yield label + signature(item)
            continue
        yield label + ("" if ONLY_RETURNED.fullmatch(name) else signature(item))
        yield from (f"{label}.{member}{arguments}" for member, arguments in members(item))


def command_lines(program, commands):
    for name in sorted(commands.list_commands(click.Context(commands))):
        yield f"{program} {name}"
        for each in commands.get_command(click.Context(commands), name).params:
            words = [program, name, each.human_readable_name.upper()]
            if isinstance(each, click.Option):
                words[-1] = "/".join([*each.opts, *each.secondary_opts])
                words += [] if each.is_flag else ["VALUE"]
            if isinstance(each.type, click.Choice):
                words[-1] = "|".join(each.type.choices)
            words += ["..."] if each.multiple or each.nargs == -1 else []
            words += ["(required)"] if each.required else []
            if isinstance(each.default, str | int | float) and each.default is not False:
                words += [f"(default {each.default})"]
            yield " ".join(words)


def surface():
    return [
        *python_lines(anyshard),
        *python_lines(anyshard.torch),
        *python_lines(anyshard.jax),
        *command_lines("anyshard", main),
        *command_lines("anyshard-conformance", group),
    ]


def test_the_public_surface_is_the_promised_one():
    assert surface() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("host", "names"),
    [
        ("accelerate", "Accelerator"),
        (
            "lightning",
            "CheckpointIO FabricModelParallelStrategy ModelParallelStrategy load_from_checkpoint",
        ),
        ("torchtitan", "CheckpointManager"),
        ("transformers", "Trainer TrainerMixin"),
    ],
)
def test_the_integrations_have_the_promised_names(host, names):
    """Their signatures are their hosts'."""
    assert importlib.import_module(f"anyshard.integrations.{host}").__all__ == names.split()


def test_help_shows_every_option():
    """A signature with `**options` shows none of them, so its docstring must list each."""
    lines = [line for line in surface() if "=..." in line]
    assert len(lines) > 10
    for line in lines:
        text = pydoc.render_doc(pydoc.locate(line.partition("(")[0]))
        for keyword in re.findall(r"(\w+)=\.\.\.", line):
            assert re.search(rf"^[ |]+{keyword}: \S", text, re.MULTILINE), (line, keyword)
    loading = inspect.signature(anyshard.Checkpoint.load_into).parameters.keys() - {"self"}
    assert loading <= set(re.findall(r"\w+", anyshard.Manager.resume.__doc__))
