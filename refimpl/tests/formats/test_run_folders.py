"""DeepSpeed, Megatron and Orbax: the folders that users point at, and those to be refused."""

import json
import os
import shutil
import struct

import pytest
import torch
import torch.distributed.checkpoint as dcp

import anyshard
from support.foreign import (
    FIXTURES,
    as_numpy,
    assert_holds_expected,
    copy_of,
    flip_bit,
    imported,
    read_safetensors,
    rewrite_pickle,
)
from support.helpers import assert_same, refused

pytestmark = pytest.mark.filterwarnings(
    "ignore:Megatron does not save", "ignore:torch.distributed", "ignore:reading"
)

ZERO2, ZERO3 = "deepspeed-zero2-bf16", "deepspeed-zero3-bf16"
UNIVERSAL, MEGATRON, ORBAX = "deepspeed-universal-zero2", "megatron-tp4", "orbax-ocdbt-bf16"
MODEL = "global_step3/mp_rank_00_model_states.pt"
GATE = "global_step3_universal/zero/gate"


def optim(rank):
    return f"global_step3/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def model(rank):
    return f"global_step3/zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


@pytest.mark.parametrize(
    ("name", "step"),
    [
        (ZERO3, "global_step3"),
        (UNIVERSAL, "global_step3_universal"),
        ("orbax-manager", "2"),
        ("orbax-manager", "2/state"),
    ],
)
def test_a_step_folder(path, name, step):
    assert_holds_expected(imported(FIXTURES / name / "checkpoint" / step, path), name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_and_markers_as_people_write_them(tmp_path, monkeypatch, cli, encoding):
    run = tmp_path / "my run"
    (run / "global_step3").mkdir(parents=True)
    for file in (FIXTURES / ZERO2 / "checkpoint/global_step3").iterdir():
        (run / "global_step3" / file.name).symlink_to(file)
    (run / "latest").write_text(" global_step3/\r\n", encoding, newline="")
    monkeypatch.setenv("HOME", str(tmp_path))
    cli("import", "~/my run/", "~/my import/", "--max-memory", "256mb")
    assert_holds_expected(anyshard.open(tmp_path / "my import"), ZERO2)


@pytest.mark.parametrize("marked", [True, False])
def test_a_megatron_run_folder(tmp_path, path, marked):
    shutil.copytree(FIXTURES / MEGATRON / "checkpoint", tmp_path / "run/iter_0000003")
    if marked:
        (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("3\n")
    checkpoint = imported(tmp_path / "run", path)
    assert_holds_expected(checkpoint, MEGATRON)
    assert checkpoint.values.keys() == {"iteration", "sharded_objects"}


def test_megatron_mixed_precision_and_buckets(tmp_path, path):
    """The keys are those that Megatron's other optimizers make. DCP itself writes them here."""
    bucket = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.bucket_idx_0.exp_avg"
    state = {"w": torch.ones(2, 3).bfloat16(), bucket: torch.randn(8)}
    state["chained_0.optimizer.state.fp32_param.w"] = master = torch.randn(2, 3)
    dcp.save(state, checkpoint_id=tmp_path / "in")
    shutil.copy(FIXTURES / MEGATRON / "checkpoint/metadata.json", tmp_path / "in")
    inner = {"optimizer": {"param_groups": [{"lr": 0.5, "step": 7}]}, "grad_scaler": {"scale": 2.0}}
    torch.save({"optimizer": {0: inner}}, tmp_path / "in/common.pt")
    with pytest.warns(UserWarning, match="stored by bucket"):
        checkpoint = imported(tmp_path / "in", path)
    assert_same(checkpoint.read("optimizer/w/fp32_master"), as_numpy(master))
    assert checkpoint.tensors[bucket].role == "other"
    assert checkpoint.optimizers["optimizer"].state == {"w": {"step": 7}}
    assert checkpoint.optimizers["optimizer"].groups["0"].parameters == ("w",)
    assert checkpoint.values["optimizer"][0]["grad_scaler"] == {"scale": 2.0}


def test_the_loss_scaler_is_kept(path):
    values = imported(FIXTURES / "deepspeed-zero2-fp16/checkpoint", path).values
    assert values["zero_optimizer"]["loss_scaler"]["state"]["cur_scale"] == 16


def test_stage_3_ranks_keep_their_own_values(tmp_path, path):
    folder = copy_of(ZERO3, tmp_path)
    for rank in range(3):  # One more entry in the outermost dict, as `client_state` adds.
        entry = b"X\x06\0\0\0cursorK" + bytes([10 + rank]) + b"s."
        rewrite_pickle(folder / model(rank), lambda data, entry=entry: data[:-1] + entry)
    checkpoint = imported(folder, path)
    assert [checkpoint.rank_values(rank, 3) for rank in range(3)] == [
        {"cursor": n} for n in (10, 11, 12)
    ]
    assert checkpoint.values["global_steps"] == 3


def test_a_deepspeed_model_file_gives_the_weights(path):
    checkpoint = imported(FIXTURES / ZERO2 / "checkpoint" / MODEL, path)
    expected = read_safetensors(FIXTURES / ZERO2 / "expected.safetensors")
    assert_same(checkpoint.read("head.weight"), expected["param:head.weight"])


def test_orbax_values(path, tmp_path):
    checkpoint = imported(FIXTURES / "orbax-zarr3/checkpoint", path)
    assert checkpoint.values == {"lr": 0.5, "note": "hello", "step": 2}
    assert checkpoint.read("seen").tolist() == [0, 1, 2]
    checkpoint = imported(FIXTURES / "orbax-manager/checkpoint", tmp_path / "managed")
    assert checkpoint.values == {"step": 2, "orbax_items": {"config": {"lr": 0.1}}}


def remove(name):
    return lambda folder: (shutil.rmtree if (folder / name).is_dir() else os.unlink)(folder / name)


def write(name, text=""):
    return lambda folder: (folder / name).write_text(text)


def cut(pattern):
    return lambda folder: [os.truncate(f, f.stat().st_size // 2) for f in folder.glob(pattern)]


def take(fixture, name, new_name=None):
    return lambda folder: shutil.copy(
        FIXTURES / fixture / "checkpoint" / name, folder / (new_name or name)
    )


def replace_in(name, old, new):
    return lambda folder: rewrite_pickle(folder / name, lambda data: data.replace(old, new))


def flip_a_moment(folder):
    expected = read_safetensors(FIXTURES / ZERO3 / "expected.safetensors")
    flip_bit(folder / optim(0), expected["optim:gate:exp_avg"].tobytes()[:16])


LATER = struct.pack(">d", 0.01), struct.pack(">d", 0.009)
ZARR_BACKEND = json.dumps({"sharded_backend": "zarr"})


@pytest.mark.parametrize(
    ("name", "damage", "code", "words"),
    [
        (ZERO2, remove(optim(1)), "missing_rank", [optim(1)]),
        (ZERO2, remove(optim(2)), "missing_rank", [optim(2)]),
        (ZERO2, remove(MODEL), "missing_object", ["model_states"]),
        (ZERO2, cut(optim(1)), "invalid_source", [optim(1), "cut short"]),
        (ZERO2, take(ZERO2, optim(0), optim(3)), "invalid_source", [optim(3), "3 ranks"]),
        (ZERO2, take(ZERO2, optim(0), optim(1)), "invalid_source", [optim(1), "saved as"]),
        (ZERO2, take(ZERO3, optim(1)), "invalid_source", [optim(1), "different saves"]),
        (ZERO2, take(f"{ZERO2}-roundrobin", optim(1)), "invalid_source", [optim(1), "master"]),
        (ZERO2, take("deepspeed-zero1-bf16-aligned", optim(1)), "invalid_source", [optim(1)]),
        (ZERO2, replace_in(optim(2), *LATER), "invalid_source", [optim(2), "param_groups"]),
        (ZERO2, write("latest", "global_step4"), "invalid_source", ["latest", "global_step4"]),
        (ZERO2, write("latest", "../x"), "invalid_source", ["latest"]),
        (ZERO2, write(MODEL.replace("00", "01")), "invalid_source", ["mp_rank_01", "another"]),
        (ZERO2, write("global_step3/layer_01-model_states.pt"), "invalid_source", ["layer_01"]),
        (
            ZERO2,
            write("global_step3/expp_rank_0_mp_rank_00_optim_states.pt"),
            "invalid_source",
            ["expp_rank_0", "another save"],
        ),
        (ZERO3, remove(model(2)), "missing_rank", [model(2)]),
        (ZERO3, remove(model(0)), "missing_rank", [model(0)]),
        (ZERO3, take(f"{ZERO3}-subgroups", model(1)), "invalid_source", [model(1), "different"]),
        (ZERO3, take(f"{ZERO3}-subgroups", optim(1)), "invalid_source", [optim(1), "different"]),
        (ZERO3, flip_a_moment, "corrupt", [optim(0), "CRC"]),
        (UNIVERSAL, remove(f"{GATE}/exp_avg.pt"), "missing_object", ["'gate'", "exp_avg.pt"]),
        (UNIVERSAL, remove(f"{GATE}/step.pt"), "invalid_source", ["'gate'", "step.pt"]),
        (UNIVERSAL, remove(GATE), "missing_object", ["'gate'"]),
        ("deepspeed-universal-roundrobin", lambda _: None, "invalid_source", ["round_robin"]),
        (MEGATRON, remove("common.pt"), "missing_object", ["common.pt"]),
        (MEGATRON, remove("__3_1.distcp"), "missing_object", ["__3_1.distcp"]),
        (MEGATRON, write("metadata.json", ZARR_BACKEND), "unsupported_source", ["'zarr'"]),
        (MEGATRON, lambda f: (f / "mp_rank_00").mkdir(), "unsupported_source", ["legacy"]),
        (ORBAX, remove("manifest.ocdbt"), "missing_object", ["buffers.scale"]),
        (ORBAX, remove("_METADATA"), "invalid_source", ["_METADATA"]),
        (ORBAX, cut("d/*"), "corrupt", ["TensorStore"]),
        (ORBAX, cut("_METADATA"), "invalid_source", ["_METADATA"]),
        ("orbax-folders", remove("params.dense.bias/2"), "missing_object", ["'dense.bias'"]),
        ("orbax-folders", cut("params.dense.bias/2"), "corrupt", ["'dense.bias'"]),
        ("orbax-manager", remove("2/config"), "invalid_source", ["'config'"]),
    ],
)
def test_a_refusal_leaves_no_destination(tmp_path, path, name, damage, code, words):
    damage(folder := copy_of(name, tmp_path))
    with refused(code, *words):
        anyshard.import_checkpoint(folder, path, fsync=False)
    assert not path.exists()
