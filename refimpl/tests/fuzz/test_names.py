"""Text in a checkpoint is never a path, and never talks to the terminal."""

import json
import os
from xml.etree import ElementTree

import numpy as np
import pytest

import anyshard
from anyshard import Mesh, Optimizer, ParameterGroup, Shard
from anyshard._formats.registry import EXPORTERS
from fuzz.sealing import files_of, sealed, write
from support.helpers import arange, assert_same, data_files, refused, rewrite_manifest

NAMES = ["../../escaped", "/escaped", "..", "a\\..\\b", "zarr.json", "\x1b[2J\x9b0m\x07"]
NAMES += ["one\nforged: all fine", "back\rover", "\u202egnp", "<script>&\"'", "nul\0", "{0}%s"]
PATHS = ["..", "../other", "/etc", "a/../../b", "a\\b", "", ".", "a\0", "s3://bucket/x"]


def assert_plain(text):
    for line in text.split("\n"):
        assert line.isprintable() and not line.startswith("forged"), line


@pytest.fixture
def named(tmp_path):
    """A checkpoint with hostile text wherever a document takes free text."""
    path, text = tmp_path / "a/b/checkpoint", "".join(NAMES)
    state = {name: arange(3) + number for number, name in enumerate(NAMES)}
    layout = Mesh(dp=1).split("dp")
    state["w"] = Shard(arange(3), (3,), layout, aliases=[text], attributes={text: text})
    state["m"] = Shard(arange(3), parameter=NAMES[0], slot=text, optimizer=text)
    optimizer = Optimizer(text, {text: ParameterGroup(NAMES, {text: text})}, {NAMES[0]: {text: 1}})
    anyshard.save(
        path, state, optimizers={text: optimizer}, values={text: text}, rank_values={text: 1}
    )
    return path


def test_names_come_back_and_are_in_no_key(named):
    for number, name in enumerate(NAMES):
        assert_same(anyshard.open(named).read(name), arange(3) + number)
    assert all(
        key.isascii() and key.isprintable() and "escaped" not in key for key in files_of(named)
    )


def test_reports_are_plain_text(named, cli, tmp_path):
    anyshard.save(tmp_path / "other", {NAMES[6]: np.zeros(3)}, values={NAMES[5]: NAMES[6]})
    for options in ([], ["--all"], ["--ranks"], ["--json"], ["--map", "w"], ["--map", NAMES[6]]):
        assert_plain(cli("inspect", named, *options).output)
    assert_plain(cli("diff", named, tmp_path / "other", status=1).output)
    assert_plain(cli("reshard", named, tmp_path / "x", "--mesh", "dp=2").output)
    for name in ("w", *NAMES[5:10]):
        (tmp_path / "map.svg").write_text(cli("inspect", named, "--map", name, "--svg").output)
        assert not any(
            "script" in each.tag for each in ElementTree.parse(tmp_path / "map.svg").iter()
        )

    for file in data_files(named):
        file.write_bytes(b"")
    assert_plain(cli("verify", named, status=1).output)
    report = cli("verify", named, "--json", status=1).output
    assert_plain(report)
    assert {each["tensor"] for each in json.loads(report)["problems"]} == {*NAMES, "w", "m"}


@pytest.mark.filterwarnings("ignore:.*has no place for")
@pytest.mark.parametrize("to", EXPORTERS)
def test_an_export_stays_in_its_destination(named, tmp_path, to):
    before = set(tmp_path.rglob("*"))
    try:
        anyshard.export(named, tmp_path / "a/b/out", to=to, everything=True)
    except anyshard.Error as error:
        assert_plain(str(error))
    assert all(
        each.is_relative_to(tmp_path / "a/b/out") for each in set(tmp_path.rglob("*")) - before
    )
    assert not os.path.exists("/escaped")


@pytest.mark.parametrize("text", PATHS)
@pytest.mark.parametrize("place", ["save", "array", "index", "declaration"])
def test_a_path_in_a_document_is_refused_before_it_is_opened(path, place, text):
    save_id = anyshard.save(path, {"w": arange(3)})
    files = files_of(path)
    key = "zarr.json" if place == "save" else f"{save_id}/rank-00000/zarr.json"
    document = json.loads(files[key])
    body = document["attributes"]["anyshard"]
    if place in ("save", "declaration"):
        body[place] = text
    else:
        (body["arrays"][0] if place == "array" else body["index"])["name"] = text
    write(path, sealed(files, key, json.dumps(document).encode()))
    with refused("invalid_document", path / key, "does not match"):
        anyshard.verify(path)


def test_a_base_locator_yields_only_the_checkpoint_that_it_pins(tmp_path):
    anyshard.save(tmp_path / "base", {"w": arange(3)})
    anyshard.save(tmp_path / "private", {"w": arange(3) + 1})
    anyshard.save(tmp_path / "delta", {}, base=tmp_path / "base")
    rewrite_manifest(tmp_path / "delta", lambda body: body["base"].update(locator="../private"))
    with refused("base_mismatch"):
        anyshard.open(tmp_path / "delta")


@pytest.mark.parametrize("kind", ["fifo", "folder", "loop", "other file"])
@pytest.mark.parametrize("pattern", ["zarr.json", "*/rank-*/zarr.json", "*/*/parameter.*/c.0"])
def test_something_else_in_a_files_place_neither_hangs_nor_leaks(path, pattern, kind):
    anyshard.save(path, {"w": arange(3)})
    (file,) = path.glob(pattern)
    secret = path.with_name("secret")
    secret.write_bytes((b"SECRET" * 999)[: file.stat().st_size])
    file.unlink()
    if kind in ("loop", "other file"):
        file.symlink_to(file if kind == "loop" else secret)
    else:
        os.mkfifo(file) if kind == "fifo" else file.mkdir()
    with pytest.raises(anyshard.Error) as caught:
        anyshard.open(path).read("w")
    assert "SECRET" not in str(caught.value)
