"""`inspect --stats`, and `inspect` on other tools' files."""

import json
import math
import tracemalloc

import numpy as np
import pytest

import anyshard
from anyshard._dtypes import NAMES
from support import foreign
from support.helpers import arange, data_files, random_bits, save_rows


@pytest.fixture
def stats(cli):
    def of(path, *options):
        text = cli("inspect", path, "--stats", "--json", *options).stdout
        return json.loads(text, parse_constant=pytest.fail)["stats"]

    return of


@pytest.mark.parametrize("dtype", NAMES)
def test_every_dtype_against_python(stats, path, dtype):
    array = arange(700, 3) % 3 == 0 if dtype == "bool" else random_bits((700, 3), dtype)
    save_rows(path, {"w": array}, 3)
    with np.errstate(invalid="ignore"):
        numbers = [
            (each.real, each.imag)[: 1 + ("complex" in dtype)] for each in array.ravel().tolist()
        ]
    finite = [part for each in numbers if all(map(math.isfinite, each)) for part in each]
    nans = sum(any(map(math.isnan, each)) for each in numbers)
    norm = math.hypot(*finite)
    assert stats(path)["w"] == {
        "norm": None if math.isinf(norm) else pytest.approx(norm, rel=1e-12),
        "min": min(finite),
        "max": max(finite),
        "nans": nans,
        "infinities": sum(not all(map(math.isfinite, each)) for each in numbers) - nans,
    }


def test_extremes(cli, stats, path):
    state = {
        "empty": np.ones((0, 2), np.float32),
        "lost": np.full(3, np.nan, "bfloat16"),
        "mixed": np.float16([-np.inf, 3, np.nan, -4, np.inf]),
        "huge": np.float64([3e300, -4e300]),
        "tiny": np.float64([3e-300, 4e-300]),
        "beyond": np.full(4, 1e308),
        "count": np.array(2**63 - 1),
    }
    anyshard.save(path, state)
    assert {name: list(each.values()) for name, each in stats(path).items()} == {
        "empty": [0, None, None, 0, 0],
        "lost": [0, None, None, 3, 0],
        "mixed": [5, -4, 3, 1, 2],
        "huge": [pytest.approx(5e300), -4e300, 3e300, 0, 0],
        "tiny": [pytest.approx(5e-300, abs=0, rel=1e-12), 3e-300, 4e-300, 0, 0],
        "beyond": [None, 1e308, 1e308, 0, 0],
        "count": [2**63, 2**63 - 1, 2**63 - 1, 0, 0],
    }
    lines = [" ".join(line.split()) for line in cli("inspect", path, "--stats").stdout.splitlines()]
    assert {"mixed 5 float16 5 -4 3 1 2", "lost 3 bfloat16 0 - - 3 0"} < set(lines)
    assert lines[-1] == "NaN or infinity in 2 tensors: 'lost', 'mixed'"


def test_a_large_tensor_is_streamed_and_checked(cli, stats, path):
    array = np.full(30_000_001, 2, np.int8)
    array[[0, -1]] = -2, 0
    anyshard.save(path, {"w": array}, fsync=False)
    tracemalloc.start()
    found = stats(path, "--threads", 2)["w"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 2**20
    assert list(found.values()) == [pytest.approx(2 * math.sqrt(30e6)), -2, 2, 0, 0]
    foreign.flip_bit(data_files(path)[0], b"\2" * 9)
    assert "'w'" in cli("inspect", path, "--stats", status=1).stderr


@pytest.mark.parametrize(
    ("name", "is_checked"),
    [
        ("dcp-fsdp2", True),
        ("megatron-tp4", True),
        ("deepspeed-zero3-bf16", True),
        ("orbax-nnx", False),
    ],
)
def test_another_tools_checkpoint_looks_like_its_import(cli, stats, path, name, is_checked):
    cli("import", source := foreign.FIXTURES / name / "checkpoint", path)
    document = json.loads(cli("inspect", source, "--json").stdout)
    assert (document["format"], document["checksums"]) == (name.split("-")[0], is_checked)
    assert ("can go unnoticed" in cli("inspect", source).stdout) != is_checked
    assert stats(source) == stats(path)
    largest = max(anyshard.open(path).tensors.values(), key=lambda info: info.size).name
    assert (
        cli("inspect", source, "--map", largest).stdout
        == cli("inspect", path, "--map", largest).stdout
    )
    assert cli("inspect", source, "--ranks").stdout.startswith("rank")


def test_safetensors_has_no_checksums(cli, path, tmp_path):
    anyshard.save(path, {"w": arange(2, 3)})
    anyshard.export(path, file := tmp_path / "w.safetensors", to="safetensors")
    lines = cli("inspect", file).stdout.splitlines()
    assert lines[0].split() == ["format", "safetensors"]
    assert lines[1].startswith("checksums") and "none" in lines[1]
    assert "only one of" in cli("inspect", file, "--stats", "--ranks", status=2).stderr
