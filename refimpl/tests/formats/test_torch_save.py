"""Single files that torch.save wrote."""

import json
import zipfile

import pytest
import torch
from torch import nn

import anyshard
from support.foreign import as_numpy, flip_bit, imported
from support.helpers import assert_same, refused

DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2"),
]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "in.pt"


def assert_imports(tensors, file, path, **options):
    checkpoint = imported(file, path, **options)
    for name, tensor in tensors.items():
        assert_same(checkpoint.read(name), as_numpy(tensor))
    return checkpoint


def test_every_dtype(file, path):
    tensors = {name: torch.arange(6).reshape(2, 3).to(getattr(torch, name)) for name in DTYPES}
    torch.save(tensors, file)
    assert_imports(tensors, file, path)


@pytest.mark.parametrize("zipped", [True, False])
def test_views_of_one_storage(file, path, tmp_path, zipped):
    base = torch.randn(600, 700)
    tensors = {
        "whole": base,
        "tied": base,
        "rows": base[7:300],
        "columns": base[:, 3:500:2],
        "transposed": base.T,
        "permuted": base.view(20, 30, 7, 100).permute(2, 0, 3, 1),
        "expanded": base[5].expand(40, 700),
        "windows": base[0].unfold(0, 5, 2),
        "scalar": base[3, 4],
        "empty": base[:0],
    }
    torch.save(tensors, file, _use_new_zipfile_serialization=zipped)
    checkpoint = assert_imports(tensors, file, path, max_memory="1MiB")
    assert checkpoint.tensors["whole"].aliases == ("tied",)
    assert len(checkpoint.tensors) == len(tensors) - 1


def test_zip64(file, path, monkeypatch):
    """As in a file of over 4 GiB, where the directory's numbers are all in their wide forms."""
    tensors = {"w": torch.randn(50), "b": torch.randn(60)}
    torch.save(tensors, file)
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 1)
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in records.items():
                archive.writestr(name, data)
    file.write_bytes(file.read_bytes()[:-10] + b"\xff" * 8 + b"\0\0")
    assert_imports(tensors, file, path)


def trained(groups):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    optimizer = torch.optim.Adam(groups(model), lr=0.1)
    for _ in range(2):
        model(torch.randn(5, 3)).square().sum().backward()
        optimizer.step()
    return model, optimizer


def assert_has_state(checkpoint, model, optimizer):
    for name, parameter in model.named_parameters():
        assert checkpoint.optimizers["optimizer"].state[name] == {"step": 2}
        for slot in ("exp_avg", "exp_avg_sq"):
            saved = checkpoint.read(anyshard.slot_name(name, slot))
            assert_same(saved, as_numpy(optimizer.state[parameter][slot]))


def test_a_training_checkpoint(file, path):
    model, optimizer = trained(nn.Module.parameters)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [25])
    content = {"epoch": 4, "model_state_dict": model.state_dict(), "ema": model.state_dict()}
    content |= {"opt": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    torch.save(content | {"rng": [torch.get_rng_state(), 7]}, file)
    with pytest.warns(UserWarning, match="named by matching their order"):
        checkpoint = assert_imports(model.state_dict(), file, path)
    assert_has_state(checkpoint, model, optimizer)
    roles = {name: info.role for name, info in checkpoint.tensors.items()}
    assert roles["1.running_mean"] == roles["1.num_batches_tracked"] == "buffer"
    assert roles["ema.0.weight"] == roles["rng.0"] == "other"
    assert checkpoint.values == {"epoch": 4, "scheduler": scheduler.state_dict(), "rng": [None, 7]}


@pytest.mark.filterwarnings("error")
def test_an_optimizer_that_knows_its_names(file, path):
    model, optimizer = trained(lambda model: list(model.named_parameters())[::-1])
    torch.save(
        {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}, file
    )
    assert_has_state(imported(file, path), model, optimizer)


def test_numbered_state_is_not_given_to_a_guess(file, path):
    model, optimizer = trained(lambda model: [model[1].weight])  # Three parameters have its shape.
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    with pytest.warns(UserWarning, match="kept under those numbers"):
        checkpoint = imported(file, path)
    expected = optimizer.state[model[1].weight]["exp_avg"]
    assert_same(checkpoint.read("optimizer/0/exp_avg"), as_numpy(expected))


def test_parameters_keep_their_flags(file, path):
    torch.save({"a": nn.Parameter(torch.ones(2)), "b": nn.Parameter(torch.ones(2), False)}, file)
    assert [info.trainable for info in imported(file, path).tensors.values()] == [True, False]


def test_a_hugging_face_folder_of_bin_files(tmp_path, path):
    tensors, folder = {"a": torch.randn(2), "b": torch.randn(3)}, tmp_path / "model"
    folder.mkdir()
    for name, tensor in tensors.items():
        torch.save({name: tensor}, folder / f"{name}.bin")
    index = {"weight_map": {"a": "a.bin", "b": "b.bin"}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert_imports(tensors, folder, path)
    (folder / "b.bin").unlink()
    with refused("missing_object", "b.bin"):
        anyshard.import_checkpoint(folder, tmp_path / "again")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.Linear(2, 2), "torch.nn.modules.linear.Linear"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "_rebuild_sparse_tensor"),
        (lambda: {"w": torch.ones(1).expand(2**40)}, "expanded view"),
        (lambda: {"w": torch.ones(2, device="meta")}, "_rebuild_meta_tensor"),
    ],
)
def test_what_is_not_supported_is_named(file, path, make, words):
    torch.save(make(), file)
    with refused("unsupported_source", "in.pt", words):
        anyshard.import_checkpoint(file, path)
    assert not path.exists()


@pytest.mark.parametrize("part", [slice(None), slice(0, 3)])
def test_a_flipped_bit_is_caught(file, path, part):
    base = torch.randn(100)
    torch.save({"w": base[part]}, file)
    flip_bit(file, as_numpy(base).tobytes())
    with refused("corrupt", "in.pt", "'w'", "CRC"):
        anyshard.import_checkpoint(file, path)
    assert not path.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_cut_anywhere_is_refused(file, path, zipped):
    torch.save({"w": torch.randn(10)}, file, _use_new_zipfile_serialization=zipped)
    data = file.read_bytes()
    for length in range(0, len(data), 13):
        file.write_bytes(data[:length])
        with refused("invalid_source", "in.pt"):
            anyshard.import_checkpoint(file, path)
    assert not path.exists()
