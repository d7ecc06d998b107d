"""`average`, against exact fractions."""

import json
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from safetensors.numpy import save_file

import anyshard
from anyshard import Mesh, Shard
from support.foreign import FIXTURES, NAMES
from support.helpers import arange, assert_same, random_bits, refused, save_rows


@pytest.fixture
def saved(tmp_path):
    def save(*states, **options):
        paths = [tmp_path / f"step-{number}" for number in range(len(states))]
        for path, state in zip(paths, states, strict=True):
            anyshard.save(path, state, fsync=False, **options)
        return paths

    return save


def averaged(sources, path, **options):
    anyshard.average(sources, path, fsync=False, **options)
    return anyshard.open(path)


def like(array, **details):
    return Shard(array, array.shape, Mesh(dp=1), **details)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_no_number_is_nearer_to_the_true_mean(tmp_path, path, dtype):
    arrays = [np.random.default_rng(n).normal(size=(31, 9)).astype(dtype) for n in range(7)]
    for number, array in enumerate(arrays):
        save_rows(tmp_path / str(number), {"w": array}, world_size=1 + number % 3)
    found = averaged([tmp_path / str(number) for number in range(7)], path).read("w")
    assert found.dtype == dtype
    for index in np.ndindex(found.shape):
        mean = sum(Fraction(float(array[index])) for array in arrays) / 7
        near = [np.nextafter(found[index], found.dtype.type(end)) for end in (-9, 9)]
        error, *others = (abs(Fraction(float(each)) - mean) for each in (found[index], *near))
        assert error <= min(others)


def test_it_rounds_once(saved, path):
    """Through float32, each mean would fall on a tie, and go to the even side."""
    numbers = [[2, 2], [2, 2], [2**-6, 3 * 2**-6], [2**-40, -(2**-40)]]
    sources = saved(*({"w": np.array(each, "bfloat16")} for each in numbers))
    assert averaged(sources, path).read("w").tolist() == [1 + 2**-7] * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "complex64", "float64"])
def test_the_mean_of_equals_is_the_same_however_large_or_small(saved, path, dtype):
    if dtype == "float64" and np.finfo(np.longdouble).nmant == 52:
        pytest.skip("nothing is wider than float64 here")
    bits = random_bits((50_001,), dtype)
    with np.errstate(invalid="ignore"):
        state = {"w": np.append(bits[~np.isnan(bits)], np.array([-0.0, np.inf], dtype))}
    state |= {"scalar": np.ones((), dtype), "empty": np.ones((0, 3), dtype)}
    anyshard.average((sources := saved(state)) * 11, path)
    assert anyshard.diff(sources[0], path) == []


def test_what_is_kept_and_what_is_left_out(saved, path):
    def state(n):
        return {
            "w": like(np.float32([n]), aliases=["tied"]),
            "mean": like(np.float32([2 * n]), role="buffer"),
            "batches": like(np.array(n), role="buffer"),
            "mask": like(np.array([n == 1, n == 3]), role="buffer"),
            "words": like(arange(4)),
            "fp8._extra_state": like(arange(n, dtype=np.uint8), role="buffer"),
            "m": like(np.float32([n]), parameter="w", slot="m"),
            "g": like(np.float32([n]), parameter="w", role="gradient"),
            "rng": like(arange(n), role="other"),
        }

    values = {"step": 5, "loader": [{"anyshard.torch": "stored tensor", "value": "rng"}]}
    values |= anyshard.Accumulation(2).to_values()
    found = averaged(saved(state(1), state(3), values=values, rank_values={"seed": 1}), path)
    assert {name: found.read(name).tolist() for name in found.tensors} == {
        "w": [2],
        "mean": [4],
        "batches": 3,
        "mask": [False, True],
        "words": [0, 1, 2, 3],
        "fp8._extra_state": [0, 1, 2],
    }
    assert found.tensors["w"].aliases == ("tied",)
    assert (found.values, found.optimizers) == ({"step": 5}, {})


def test_formats_mix_and_the_config_travels(cli, saved, tmp_path, path):
    (folder := tmp_path / "hub").mkdir()
    save_file({"embed": np.float32([1, 2])}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"hidden_size": 2}')
    (native,) = saved({"head": like(np.float32([3, 6]), aliases=["embed"])})
    assert "1 tensor" in cli("average", folder, native, path).output
    assert anyshard.open(path).read("embed").tolist() == [2, 4]
    anyshard.export(path, tmp_path / "out", to="huggingface")
    assert json.loads((tmp_path / "out/config.json").read_text())["hidden_size"] == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted({name.split("-")[0]: name for name in NAMES}.values()))
def test_other_tools_checkpoints(name, path):
    original = anyshard.open(source := FIXTURES / name / "checkpoint", format="auto")
    found = averaged([source] * 3, path)
    weights = [n for n, info in original.tensors.items() if info.role in ("parameter", "buffer")]
    assert set(found.tensors) == set(weights)
    for each in weights:
        assert_same(found.read(each), original.read(each))


def test_a_delta_is_read_through_its_base(saved, tmp_path, path):
    (base,) = saved({"frozen": np.float32([7]), "w": np.float32([1])})
    anyshard.save(tmp_path / "delta", {"w": np.float32([2])}, base=base)
    found = averaged([base, tmp_path / "delta"], path)
    assert (found.read("frozen").item(), found.read("w").item()) == (7, 1.5)


SCALES = anyshard.Quantized("q", "mine", [2], ["scales"]).attributes("scales")
ONES = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("first", "last", "words"),
    [
        ({"v": ONES}, {"v": ONES, "w": ONES}, "not here"),
        ({"v": ONES, "w": ONES}, {"v": ONES}, "a tensor here, and not in"),
        ({"v": ONES, "w": 2 * ONES}, {"v": like(ONES, aliases=["w"])}, "tied to another"),
        ({"w": ONES[:1]}, {"w": ONES}, "float32 (1,) here, and float32 (2,)"),
        ({"w": ONES.astype("bfloat16")}, {"w": ONES}, "bfloat16 (2,) here"),
        ({"w": like(ONES, attributes=SCALES)}, {"w": ONES}, "quantized"),
        (*({"w": like(n * ONES, attributes=SCALES)} for n in (1, 2)), "cannot be averaged"),
        (*({"v": arange(2), "w": n * arange(2)} for n in (1, 2)), "int32 weights"),
        (*({"w": (n * ONES).astype("float8_e4m3fn")} for n in (1, 2)), "float8_e4m3fn weights"),
    ],
)
def test_sources_that_do_not_fit_are_refused(saved, path, first, last, words):
    with refused("invalid_argument", "'w'", "step-0", "step-1", words):
        anyshard.average(saved(first, last), path)
    assert not path.exists()


def test_a_forgotten_destination_harms_no_source(cli, saved):
    sources = saved(*({"w": n * ONES} for n in (1, 2, 6)))
    assert "--overwrite" in cli("average", *sources, status=2).stderr
    assert "two sources" in cli("average", sources[0], sources[1], status=2).stderr
    assert averaged(sources, sources[0], overwrite=True).read("w").tolist() == [3, 3]
    anyshard.verify(sources[0])


def test_a_source_that_changes_meanwhile_fails(tmp_path, path):
    for name in "ab":
        save_file({"w": ONES}, tmp_path / f"{name}.safetensors")

    def change(*_):
        save_file({"w": np.ones(3)}, tmp_path / "a.safetensors")

    with refused("conflict", "a.safetensors"):
        anyshard.average(sorted(tmp_path.iterdir()), path, progress=change)
    assert not path.exists()


def test_memory_grows_neither_with_the_sources_nor_their_size(saved, path):
    sources = saved(*({"w": np.full((2001, 1001), n, "bfloat16")} for n in (1, 2)))
    anyshard.average(sources, path, fsync=False)  # Modules are imported.
    tracemalloc.start()
    anyshard.average(sources * 6, path, max_memory="4MiB", fsync=False, overwrite=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20
    assert (anyshard.open(path).read("w") == 1.5).all()
