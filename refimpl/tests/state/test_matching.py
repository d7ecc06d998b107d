"""Ties, trainability, and strict, partial, renamed and cast loads."""

import numpy as np
import pytest

import anyshard
from anyshard import Mesh, Shard
from support.helpers import arange, assert_same, chunk, record_reads, refused, save_ranks


def blank(*shape, dtype=np.int32):
    return np.full(shape, -1, dtype)


@pytest.fixture
def tied(tmp_path):
    rows = Mesh(dp=2).split("dp")
    states = [
        {
            "embed": Shard(chunk(arange(4, 2), 2, rank), (4, 2), rows, aliases=["head"]),
            "moment": Shard(arange(4, 2) + 1, parameter="head", slot="m"),
        }
        for rank in range(2)
    ]
    save_ranks(tmp_path / "two", states)
    anyshard.reshard(tmp_path / "two", tmp_path / "one", world_size=1, fsync=False)
    return anyshard.open(tmp_path / "one")


def test_a_tie_is_stored_once_and_loads_under_both_names(tied):
    assert list(tied.tensors) == ["embed", "moment"]
    assert tied.tensors["head"].aliases == ("head",)
    one, untied = blank(4, 2), [blank(4, 2), blank(4, 2)]
    tied.load_into({"embed": one, "head": one}, partial=True)
    tied.load_into({"embed": untied[0], "head": untied[1]}, partial=True)
    for array in (one, *untied):
        assert_same(array, arange(4, 2))


def test_a_target_is_found_by_its_alias(tied):
    target = blank(4, 2)
    tied.load_into({"output": Shard(target, aliases=["embed"])}, partial=True)
    assert_same(target, arange(4, 2))


@pytest.mark.parametrize("name", ["embed", "head"])
def test_state_is_found_under_any_name_of_its_parameter(tied, name):
    assert list(tied.slots(name)) == ["m"]
    target = blank(4, 2)
    tied.load_into({"whatever": Shard(target, parameter=name, slot="m")}, partial=True)
    assert_same(target, arange(4, 2) + 1)


def test_a_tie_that_was_saved_as_two_copies_loads_back(path):
    anyshard.save(path, {"embed": arange(4), "head": arange(4), "other": arange(4) + 1})
    ckpt, one = anyshard.open(path), blank(4)
    with refused("mismatch", "'other'", "'embed'", "not saved as tied"):
        ckpt.load_into({"embed": one, "other": one}, partial=True)
    assert_same(one, blank(4))
    ckpt.load_into({"embed": one, "head": one}, partial=True)
    assert_same(one, arange(4))


def test_check_reports_every_difference_and_reads_no_tensor(path, monkeypatch):
    names = ["fine", "shape", "both", "frozen", "embed", "head", "extra"]
    anyshard.save(path, {name: Shard(arange(4), trainable=True) for name in names})
    model = {
        "fine": Shard(blank(4), trainable=True),
        "shape": blank(2, 2),
        "both": blank(5, dtype=np.int8),
        "frozen": Shard(blank(4), trainable=False),
        "embed": Shard(blank(4), aliases=["head"]),
        "new": blank(4),
    }
    ckpt, reads = anyshard.open(path), record_reads(monkeypatch)
    differences = ckpt.check(model)
    expected = [
        ("shape", "(2, 2)"),
        ("both", "int8"),
        ("both", "(5,)"),
        ("frozen", "saved trainable"),
        ("embed", "tied to 'head'"),
        ("new", "not in the checkpoint"),
        ("head", "not asked for"),
        ("extra", "not asked for"),
    ]
    for error, (tensor, words) in zip(differences, expected, strict=True):
        assert (error.code, error.tensor) == ("mismatch", tensor)
        assert words in error.cause
    assert reads == []
    assert ckpt.check({"fine": model["fine"]}, partial=True) == []
    assert_same(model["fine"].array, blank(4))


def test_trainability_does_not_stop_a_load(path):
    anyshard.save(path, {"w": Shard(arange(4), trainable=True)})
    target = blank(4)
    anyshard.open(path).load_into({"w": Shard(target, trainable=False)})
    assert_same(target, arange(4))


def test_strictness_has_two_sides(path):
    anyshard.save(path, {"a": arange(2), "b": arange(2)})
    ckpt, state = anyshard.open(path), {"a": blank(2), "c": blank(2)}
    with refused("mismatch", "'b'", "'c'") as caught:
        ckpt.load_into(state)
    assert [error.tensor for error in caught.value.problems] == ["c", "b"]
    with refused("mismatch", "'c'"):
        ckpt.load_into(state, partial=True)
    assert_same(state["a"], blank(2))
    assert ckpt.load_into(state, strict=False) == anyshard.LoadReport(("a",), ("c",), ("b",))
    assert [array.tolist() for array in state.values()] == [[0, 1], [-1, -1]]


@pytest.mark.parametrize("rename", [{"module.w": "w"}, lambda name: name.removeprefix("module.")])
def test_state_follows_its_renamed_parameter(path, rename):
    anyshard.save(path, {"w": arange(3), "m": Shard(arange(3) + 5, parameter="w", slot="m")})
    state = {"module.w": blank(3), "moment": Shard(blank(3), parameter="module.w", slot="m")}
    anyshard.open(path).load_into(state, rename=rename)
    assert (state["module.w"].tolist(), state["moment"].array.tolist()) == ([0, 1, 2], [5, 6, 7])


@pytest.mark.parametrize("atomic", [False, True])
def test_a_cast_is_explicit(path, atomic):
    whole = np.random.default_rng(0).standard_normal((2001, 1100), np.float32)
    anyshard.save(path, {"w": whole}, fsync=False)
    target = blank(1100, 2002, dtype="bfloat16").T
    state = {"w": Shard(target, layout=Mesh(dp=1).pad(0, 2))}
    with refused("mismatch", "bfloat16", "cast=True"):
        anyshard.open(path).load_into(state, rank=0, atomic=atomic)
    anyshard.open(path).load_into(state, rank=0, cast=True, atomic=atomic)
    assert_same(target, np.pad(whole, [(0, 1), (0, 0)]).astype("bfloat16"))


def moments(**fills):
    return {
        anyshard.slot_name(name, "m"): Shard(np.full(2, fill), parameter=name, slot="m")
        for name, fill in fills.items()
    }


def test_slots_follow_parameters_whose_names_have_shifted(path):
    """Their own names are in the checkpoint too, as those of another parameter's state."""
    anyshard.save(path, moments(a=1, b=2))
    state = moments(a=0, b=0)
    rename = {"a": "b", "b": "c"}
    report = anyshard.open(path).load_into(state, rename=rename, strict=False)
    assert [shard.array[0] for shard in state.values()] == [2, 0]
    assert (report.missing, report.unused) == (("optimizer/b/m",), ("optimizer/a/m",))


def test_what_a_slot_says_it_is_counts_above_its_key(path):
    anyshard.save(path, dict(zip("01", moments(a=1, b=2).values(), strict=True)))
    state = dict(zip("01", moments(b=0, a=0).values(), strict=True))
    anyshard.open(path).load_into(state)
    assert [shard.array[0] for shard in state.values()] == [2, 1]
    # A key that is itself renamed is taken at its word.
    anyshard.open(path).load_into({"x": state["0"]}, rename={"x": "0"}, partial=True)
    assert state["0"].array[0] == 1


@pytest.mark.parametrize(
    ("saved", "dtype", "fits"),
    [
        (np.array([2**31, 0]), "int32", False),
        (np.array([2**31 - 1, -(2**31)]), "int32", True),
        (np.array([-1, 1]), "uint8", False),
        (np.array([2.0**63, 0]), "int64", False),
        (np.array([np.nan, 0], "bfloat16"), "int16", False),
        (np.array([127.9, -128.9]), "int8", True),
        (np.array([70_000, 0]), "float16", False),
        (np.array([1e6, 0], "f4"), "float16", False),
        (np.array([1e3, 0], "f4"), "float8_e4m3fn", False),
        (np.array([np.inf, 0.1], "f4"), "float16", True),
        (np.array([1e300, 1j]), "complex64", False),
    ],
)
def test_a_cast_warns_of_numbers_out_of_range(path, recwarn, saved, dtype, fits):
    anyshard.save(path, {"t": saved}, fsync=False)
    anyshard.open(path).load_into({"t": np.zeros(2, dtype)}, cast=True)
    warning = f"tensor 't' has numbers that {dtype} cannot hold"
    assert [str(each.message) for each in recwarn] == ([] if fits else [warning])


def test_a_gradient_under_two_tied_names_is_not_counted_twice(tmp_path, path):
    state = {
        name: Shard(np.ones(2, "f4"), role="gradient", parameter=name[0]) for name in ("a'", "b'")
    }
    anyshard.save(path, state | {"a": Shard(np.ones(2, "f4"), aliases=["b"])})
    with refused("invalid_argument", "tied"):
        anyshard.open(path).gradient_norm()
    with refused("invalid_argument", "tied"):
        anyshard.export(path, tmp_path / "ruda", to="ruda")


def test_each_tied_name_may_have_state_of_its_own(path):
    def state(name, number):
        return Shard(np.full(2, number), parameter=name, slot="m")

    def gradient(name):
        return Shard(np.ones(2), role="gradient", parameter=name)

    tied = {"a": Shard(np.ones(2), aliases=["b", "c"]), "ga": gradient("a"), "gb": gradient("b")}
    anyshard.save(path, tied | {"ma": state("a", 1), "mb": state("b", 2)})
    checkpoint = anyshard.open(path)
    for name, saved, number in (("a", "ma", 1), ("b", "mb", 2), ("c", "ma", 1)):
        assert checkpoint.slots(name)["m"].name == saved
        checkpoint.load_into({"target": (target := state(name, 0))}, partial=True)
        assert target.array.tolist() == [number] * 2
    with refused("invalid_argument", "tied"):
        checkpoint.gradient_norm()


@pytest.mark.parametrize("cast", ["bfloat16", "bf16", np.dtype("bfloat16"), np.float64])
def test_a_load_casts_to_no_other_dtype_than_the_one_named(path, cast):
    anyshard.save(path, {"w": (whole := np.float32([1, 2]))})
    target = np.zeros(2, np.float16)
    with refused("mismatch", "'w'", "float16", "cast=True"):
        anyshard.open(path).load_into({"w": target}, cast=cast)
    with refused("mismatch", "'w'", "float16", "cast=True"):
        anyshard.load_arrays({"w": target}, {"w": whole}, cast=cast)
    assert not target.any()
    for each in (target, np.zeros(2, np.int32)):
        anyshard.open(path).load_into({"w": each}, cast="float16")
        assert each.tolist() == [1, 2]
