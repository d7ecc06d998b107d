"""The files beside a Hugging Face folder's weights. None of this takes transformers."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest

import anyshard
from anyshard._formats.huggingface import exporting, folder
from support.helpers import files_under, refused

pytestmark = pytest.mark.filterwarnings("error")

W = {"w": np.ones((4, 3), np.float32)}
FILES = {
    "config.json": b'{"model_type": "llama", "dtype": "float32"}',
    "generation_config.json": b'{"eos_token_id": [2, 5]}',
    "tokenizer.json": '{"é": 1}'.encode(),
    "tokenizer.model": bytes(range(256)),
    "preprocessor_config.json": b"{}",
    "additional_chat_templates/tools.jinja": b"{{ tools }}\r\n",
}


def beside_the_weights(place):
    return {str(name): data for name, data in files_under(place).items() if name.stem != "model"}


@pytest.fixture
def hub(hub, tmp_path):
    anyshard.save(tmp_path / "bare", W, fsync=False)
    anyshard.export(tmp_path / "bare", hub, to="huggingface")
    (hub / "additional_chat_templates").mkdir()
    for name, data in (FILES | {"README.md": b"", "modeling_own.py": b""}).items():
        (hub / name).write_bytes(data)
    return hub


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """What transformers would have been asked, which takes seconds."""
    monkeypatch.setattr(exporting, "ask", (questions := []).append)
    return questions


def test_they_travel_from_a_folder_and_through_an_import(hub, path, out, tmp_path, asked):
    anyshard.import_checkpoint(hub, path)
    anyshard.reshard(path, tmp_path / "two", world_size=2, layout="fsdp2")
    for number, source in enumerate((hub, path, tmp_path / "two")):
        anyshard.export(source, out / str(number), to="huggingface")
        assert beside_the_weights(out / str(number)) == FILES
        assert anyshard.diff(hub, source) == []
    assert asked == []
    anyshard.import_checkpoint(hub, path, rename={"w": "v"}, overwrite=True)
    anyshard.export(path, out / "renamed", to="huggingface")
    assert [question.shapes for question in asked] == [{"v": (4, 3)}]


def test_they_travel_from_the_config_of_an_export_or_of_an_import(hub, path, out, tmp_path):
    file = hub / "model.safetensors"
    anyshard.import_checkpoint(file, path, config=hub)
    anyshard.export(path, out / "carried", to="huggingface")
    anyshard.export(file, out / "given", to="huggingface", config=hub)
    assert beside_the_weights(out / "carried") == beside_the_weights(out / "given") == FILES
    (other := tmp_path / "other").mkdir()
    for name in ("config.json", "vocab.txt"):
        (other / name).write_text("{}")
    anyshard.export(path, out / "other", to="huggingface", config=other)
    expected = {"config.json", "generation_config.json", "vocab.txt"}
    assert beside_the_weights(out / "other").keys() == expected


def test_a_transform_back_to_the_tensors_beside_the_config_needs_no_asking(hub, path, out, asked):
    anyshard.save(path, {"v": W["w"]})
    anyshard.export(path, out, to="huggingface", config=hub, transform=[{"rename": "v", "to": "w"}])
    assert anyshard.diff(hub, out) == asked == []


def test_another_format_gets_the_configs_only_and_only_with_the_folders_tensors(hub, path, out):
    anyshard.import_checkpoint(hub, path)
    anyshard.export(path, out, to="dcp")
    assert b"notes" not in (out / ".metadata").read_bytes()
    assert b"config.json" in (out / ".metadata").read_bytes()
    anyshard.export(path, out, to="dcp", transform={"rename": "w", "to": "v"}, overwrite=True)
    assert b"config.json" not in (out / ".metadata").read_bytes()


def test_a_direct_load_does_not_open_them(hub, monkeypatch):
    monkeypatch.setattr(folder, "read_small", pytest.fail)
    kept = anyshard.open(hub, format="auto").values["huggingface_files"]
    assert kept.keys() == {"config.json", "generation_config.json"}


def test_one_that_is_too_large_or_is_no_file_is_left_behind(hub, out, monkeypatch):
    monkeypatch.setattr(folder, "MOST_COMPANION_BYTES", 100)
    (hub / "vocab.txt").mkdir()
    with pytest.warns(UserWarning, match="(tokenizer.model|vocab.txt) is left behind") as caught:
        anyshard.export(hub, out, to="huggingface")
    assert len(caught) == 2
    assert beside_the_weights(out).keys() == FILES.keys() - {"tokenizer.model"}


@pytest.mark.parametrize(
    "name", ["../tokenizer.json", "/tokenizer.json", "additional_chat_templates/../a.jinja", "a.py"]
)
def test_a_strangers_names_stay_in_the_checkpoint(path, out, name):
    value = {name: "text", "notes": {"packed": {name: zlib.compress(b"text")}}}
    anyshard.save(path, W, values={"huggingface_files": value})
    with pytest.warns(UserWarning, match="left out"):
        anyshard.export(path, out / "inner", to="huggingface")
    assert list(files_under(out)) == [Path("inner/model.safetensors")]


@pytest.mark.parametrize("packed", [b"not zlib", zlib.compress(bytes(200))])
def test_a_carried_file_that_is_damaged_or_swells(path, out, monkeypatch, packed):
    monkeypatch.setattr(folder, "MOST_COMPANION_BYTES", 100)
    notes = {"packed": {"vocab.txt": packed}, "adapters": {"a": [1]}, "key": 2}
    anyshard.save(path, W, values={"huggingface_files": {"notes": notes}})
    with refused("corrupt", "vocab.txt"):
        anyshard.export(path, out, to="huggingface")


def test_overwriting_keeps_a_tokenizer_that_differs(hub, out):
    for _ in range(2):
        anyshard.export(hub, out, to="huggingface", overwrite=True)
    assert beside_the_weights(out) == FILES
    (out / "tokenizer.json").write_text("mine")
    (out / "tokenizer.model").unlink()
    with pytest.warns(UserWarning, match="has another tokenizer.json"):
        anyshard.export(hub, out, to="huggingface", overwrite=True)
    assert (out / "tokenizer.json").read_text() == "mine"
    assert not (out / "tokenizer.model").exists()


@pytest.mark.parametrize("cast", [None, "bfloat16"])
def test_the_configs_dtype_is_that_of_most_of_the_weights(path, out, tmp_path, cast):
    anyshard.save(path, {"norm": np.ones(3, np.float32), "w": np.ones((4, 3), np.float16)})
    config = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    anyshard.export(path, out, to="huggingface", config=tmp_path / "config.json", cast=cast)
    expected = json.dumps(config).replace("float32", cast or "float16")
    assert (out / "config.json").read_text() == expected
