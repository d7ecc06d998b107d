"""Select, rename and cast, and what a Hugging Face folder needs."""

import json
import shutil
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import anyshard
from support.foreign import FIXTURES, as_numpy, imported, read_safetensors
from support.helpers import arange, assert_same, chunk, record_reads, refused, save_ranks, save_rows

ZERO3 = FIXTURES / "deepspeed-zero3-bf16"
EXPECTED = read_safetensors(ZERO3 / "expected.safetensors")


def test_state_follows_its_parameter(cli, path):
    patterns = ["--select", "blocks.1.*", "--select", "gate", "--exclude", "*.bias"]
    renames = ["--rename", "blocks.*.*=h.*/*", "--rename", "* = net.*"]
    cli("import", ZERO3 / "checkpoint", path, *patterns, *renames, "--exclude", "*/fp32_master")
    checkpoint = anyshard.open(path)
    layers = ("norm1", "norm2", "q", "k", "v", "o", "up", "down")
    names = {"net.gate", *(f"net.h.1/{layer}.weight" for layer in layers)}
    slots = {anyshard.slot_name(name, slot) for name in names for slot in ("exp_avg", "exp_avg_sq")}
    assert set(checkpoint.tensors) == names | slots
    optimizer = checkpoint.optimizers["optimizer"]
    assert optimizer.state.keys() == names
    assert {name for group in optimizer.groups.values() for name in group.parameters} == names
    moment = checkpoint.read("optimizer/net.h.1/up.weight/exp_avg")
    assert_same(moment, EXPECTED["optim:blocks.1.up.weight:exp_avg"])
    assert_same(checkpoint.read("net.gate"), EXPECTED["param:gate"])


def test_a_tied_name_stands_in_for_one_left_out(path):
    checkpoint = imported(ZERO3 / "checkpoint", path, exclude="embed.*")
    assert "embed.weight" not in checkpoint.tensors
    assert_same(checkpoint.read("head.weight"), EXPECTED["param:embed.weight"])
    moment = checkpoint.read("optimizer/head.weight/exp_avg")
    assert_same(moment, EXPECTED["optim:embed.weight:exp_avg"])
    assert checkpoint.optimizers["optimizer"].state["head.weight"] == {"step": 3}


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"select": "block.*"}, "unknown_tensor", "'block.*'"),
        ({"exclude": "*"}, "invalid_argument", "no tensor"),
        ({"rename": {"blocks.*.q.weight": "q"}}, "invalid_argument", "both get this name"),
        ({"rename": {"gate": "head.weight"}}, "invalid_argument", "head.weight"),
        ({"rename": {"gate": "*"}}, "invalid_argument", "stars"),
        ({"cast": "int8"}, "invalid_argument", "bfloat16"),
    ],
)
def test_a_mistake_is_refused(path, options, code, words):
    with refused(code, words):
        anyshard.import_checkpoint(ZERO3 / "checkpoint", path, **options)
    assert not path.exists()


def test_idle_patterns_and_misplaced_flags(cli, path):
    source = ZERO3 / "checkpoint"
    output = cli("import", source, path, "--exclude", "x", "--rename", "y=z").stderr
    assert "'x' of --exclude" in output
    assert "'y' of --rename" in output
    assert "OLD=NEW" in cli("import", source, path, "--rename", "y", status=2).stderr
    assert "--to zarr" in cli("export", path, "out", "--to", "dcp", "--raw", status=2).stderr
    sized = cli("export", path, "out", "--to", "safetensors", "--max-file-size", "1M", status=2)
    assert "--to huggingface or dcp" in sized.stderr
    assert (
        "is the source" in cli("export", path, path, "--to", "zarr", "--overwrite", status=2).stderr
    )


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float64", "float8_e4m3fn"])
def test_a_cast_rounds_as_torch_does(path, tmp_path, name):
    weight = torch.randn(700, 301)
    save_rows(path, {"w": weight.numpy(), "ids": arange(5)}, 3)
    anyshard.export(path, tmp_path / "out", to="safetensors", cast=name, max_memory="1MiB")
    loaded = load_file(tmp_path / "out")
    assert_same(as_numpy(loaded["w"]), as_numpy(weight.to(getattr(torch, name))))
    assert_same(loaded["ids"].numpy(), arange(5))


def test_a_cast_spares_optimizer_state_and_reports_overflow(path, tmp_path):
    big = np.float32([1, 1e6])
    anyshard.save(path, {"w": big, "m": anyshard.Shard(big, parameter="w", slot="m")})
    with pytest.warns(UserWarning, match="'w' has numbers that are too large for float16"):
        anyshard.export(path, tmp_path / "out", to="safetensors", everything=True, cast="fp16")
    assert_same(read_safetensors(tmp_path / "out")["m"], big)


def test_transformers_loads_an_export(tmp_path, path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=33, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    model = LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "hub", max_shard_size="5KB")
    imported(tmp_path / "hub", path)
    anyshard.reshard(path, tmp_path / "three", world_size=3, layout="flat", fsync=False)
    anyshard.export(
        tmp_path / "three", tmp_path / "cast", to="huggingface", cast="bf16", max_file_size="4KB"
    )
    torch.save(
        {"model": {f"module.{k}": v for k, v in model.state_dict().items()}}, tmp_path / "ddp.pt"
    )
    options = {"rename": {"module.*": "*"}, "config": tmp_path / "hub"}
    anyshard.export(tmp_path / "ddp.pt", tmp_path / "tied", to="huggingface", **options)

    for folder, dtype in (("cast", torch.bfloat16), ("tied", torch.float32)):
        loaded, report = LlamaForCausalLM.from_pretrained(
            tmp_path / folder, output_loading_info=True
        )
        assert not any(report.values())
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        for name, tensor in model.state_dict().items():
            assert_same(as_numpy(loaded.state_dict()[name]), as_numpy(tensor.to(dtype)))


def test_the_hugging_face_cache(tmp_path, path):
    """Its files are links to blobs that are named by hash. The index has been edited on Windows."""
    anyshard.export(ZERO3 / "checkpoint", tmp_path / "blobs", to="huggingface", max_file_size="9KB")
    index = tmp_path / "blobs/model.safetensors.index.json"
    index.write_text(
        json.dumps(json.loads(index.read_text()), indent="\t"), "utf-8-sig", newline="\r\n"
    )
    (tmp_path / "snapshot").mkdir()
    for number, file in enumerate(sorted((tmp_path / "blobs").iterdir())):
        file.rename(file.with_name(f"{number:040x}"))
        (tmp_path / "snapshot" / file.name).symlink_to(f"../blobs/{number:040x}")
    assert_same(imported(tmp_path / "snapshot", path).read("pos"), EXPECTED["param:pos"])


def test_weights_export_within_the_budget_and_read_no_moments(path, tmp_path, monkeypatch):
    weight = np.arange(2**26, dtype=np.int32).view(np.float32).reshape(2**13, 2**13)  # 256 MiB
    rows = anyshard.Mesh(dp=4).split("dp", 0)
    states = [
        {
            anyshard.slot_name("w", slot) if slot else "w": anyshard.Shard(
                chunk(weight, 4, rank), weight.shape, rows, parameter=slot and "w", slot=slot
            )
            for slot in (None, "exp_avg", "exp_avg_sq")
        }
        for rank in range(4)
    ]
    save_ranks(path, states)
    reads = record_reads(monkeypatch)
    tracemalloc.start()
    try:
        anyshard.export(path, tmp_path / "out", to="safetensors", max_memory="32MiB", threads=8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        shutil.rmtree(path)
    loaded = load_file(tmp_path / "out")
    (tmp_path / "out").unlink()
    assert peak < 32 * 2**20
    assert not [key for key, _ in reads if "optimizer" in key]
    assert sum(size for _, size in reads) < 1.01 * weight.nbytes
    assert loaded.keys() == {"w"}
    assert np.array_equal(loaded["w"].numpy().view(np.int32), weight.view(np.int32))


def test_rename_takes_a_function(path, tmp_path):
    slot = anyshard.Shard(np.ones(2), parameter="w", slot="m")
    anyshard.save(path, {"w": np.ones(2), "optimizer/w/m": slot})
    names = anyshard.export(path, tmp_path / "a", to="dcp", rename=str.upper)
    assert names == ["W", "optimizer/W/m"]
    anyshard.import_checkpoint(tmp_path / "a", tmp_path / "b", rename=str.lower)
    assert "w" in anyshard.open(tmp_path / "b").tensors
    with refused("invalid_argument", "'w'", "gave None"):
        anyshard.export(path, tmp_path / "c", to="zarr", rename={}.get)
    with refused("invalid_argument", "a dict or a function"):
        anyshard.export(path, tmp_path / "c", to="zarr", rename=5)


def test_excluding_optimizer_state_warns_only_if_some_stays(tmp_path):
    weights, adam = {"w": np.ones(2, np.float32)}, {"adam": anyshard.Optimizer("Adam")}
    anyshard.save(tmp_path / "bare", weights)
    anyshard.save(tmp_path / "trained", weights, optimizers=adam)
    options = {"to": "safetensors", "exclude": "optimizer/*"}
    with warnings.catch_warnings(action="error"):
        anyshard.export(tmp_path / "bare", tmp_path / "1.safetensors", **options)
    with pytest.warns(UserWarning, match="matches no tensor"):
        anyshard.export(tmp_path / "trained", tmp_path / "2.safetensors", **options)
