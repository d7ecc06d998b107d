"""What goes with a parameter: its optimizer state, gradient, group and ties."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyshard
from anyshard import Optimizer, ParameterGroup, Quantized, Shard, gradient_name, slot_name
from anyshard._documents.packed import fp4_attributes, is_fp4
from support.helpers import arange, assert_same, data_files, record_reads, refused, save_rows

A, B = arange(2, 4, dtype=np.float32), arange(2, 4, dtype=np.float32) + 10
FUSE = {"concatenate": ["a", "b"], "to": "ab", "dim": 1, "sizes": [4, 4]}


def slot(parameter, name, array):
    return {slot_name(parameter, name): Shard(array, parameter=parameter, slot=name)}


def save(path, more=(), *, groups=("c a b",), steps=(3, 3, 3)):
    state = {
        "c": arange(1, dtype=np.float32),
        "a": A,
        "b": B,
        **slot("a", "m", -A),
        **slot("b", "m", -B),
    }
    optimizer = Optimizer(
        "Adam",
        {str(n): ParameterGroup(names.split(), {"lr": n}) for n, names in enumerate(groups)},
        {name: {"step": step} for name, step in zip("abc", steps, strict=True)},
    )
    anyshard.save(path, state | dict(more), optimizers={"optimizer": optimizer})


def test_state_groups_and_step_counts_follow_there_and_back(path, tmp_path):
    scalars = slot("a", "product", np.array(0.5)) | slot("b", "product", np.array(0.5))
    gradients = {
        gradient_name(n): Shard(2 * x, role="gradient", parameter=n)
        for n, x in (("a", A), ("b", B))
    }
    save(path, scalars | gradients, groups=["a b c"], steps=(3, 3, 7))
    anyshard.reshard(path, tmp_path / "fused", transform=FUSE)
    fused, both = anyshard.open(tmp_path / "fused"), np.concatenate([A, B], 1)
    assert_same(fused.read("optimizer/ab/m"), -both)
    assert_same(fused.read("gradient/ab"), 2 * both)
    assert_same(fused.read("optimizer/ab/product"), np.array(0.5))
    optimizer = fused.optimizers["optimizer"]
    assert optimizer.groups == {"0": ParameterGroup(["ab", "c"], {"lr": 0})}
    assert optimizer.state == {"ab": {"step": 3}, "c": {"step": 7}}
    anyshard.reshard(tmp_path / "fused", tmp_path / "back", transform={"inverse": FUSE})
    assert anyshard.diff(path, tmp_path / "back") == []


def test_each_row_of_an_unreduced_gradient_follows(path):
    rows = {name: np.stack([x, 3 * x]) for name, x in (("a", A), ("b", B))}
    save(
        path,
        {
            gradient_name(n): Shard(x, role="gradient", parameter=n, reduction="sum")
            for n, x in rows.items()
        },
    )
    fused = anyshard.open(path, transform=FUSE)
    assert_same(fused.read("gradient/ab"), np.concatenate([*rows.values()], 2))
    assert_same(fused.read("gradient/ab", reduce=True), 4 * np.concatenate([A, B], 1))


def test_an_optimizer_that_was_saved_alone_follows_too(path):
    anyshard.save(path, slot("a", "m", A) | slot("b", "m", B))
    fused = anyshard.open(path, transform=FUSE)
    assert list(fused.tensors) == ["optimizer/ab/m"]
    assert_same(fused.read("optimizer/ab/m"), np.concatenate([A, B], 1))


FACTORED = slot("a", "row", A[:, 0].copy()) | slot("b", "row", B[:, 0].copy())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"more": FACTORED}, ["'optimizer/a/row'", "'ab'", "(2,)"]),
        ({"more": slot("b", "v", B)}, ["'optimizer/b/v'", "'a' has no such state"]),
        ({"more": slot("a", "s", np.array(1)) | slot("b", "s", np.array(2))}, ["differs"]),
        ({"groups": ["a c", "b"]}, ["'ab'", "different groups"]),
        ({"steps": (3, 4, 3)}, ["'ab'", "different step counts"]),
    ],
)
def test_state_that_cannot_follow_is_refused_but_does_not_block_the_weights(
    path, tmp_path, arguments, words
):
    save(path, **arguments)
    with refused("invalid_argument", *words, "drop 'optimizer/*'"):
        anyshard.open(path, transform=FUSE)
    with refused("invalid_argument", *words):
        anyshard.export(path, tmp_path / "dcp", to="dcp", transform=FUSE)
    assert anyshard.export(path, tmp_path / "w", to="safetensors", transform=FUSE) == ["c", "ab"]
    weights = anyshard.open(path, transform=[FUSE, {"drop": "optimizer/*"}])
    assert (list(weights.tensors), weights.optimizers) == (["c", "ab"], {})


def test_any_state_follows_a_rename_and_goes_with_a_drop(path):
    save(path, FACTORED)
    result = anyshard.open(path, transform=[{"rename": "a", "to": "x"}, {"drop": "b"}])
    assert set(result.tensors) == {"c", "x", "optimizer/x/m", "optimizer/x/row"}
    assert_same(result.read("optimizer/x/row"), A[:, 0])
    assert result.optimizers["optimizer"].groups["0"].parameters == ("c", "x")


def test_a_tie_holds_while_both_names_are_treated_alike(path):
    anyshard.save(path, {"embed": Shard(A, aliases=["head"]), **slot("head", "m", -A)})
    both = anyshard.open(path, transform={"crop": ["embed", "head"], "size": 1})
    assert both.tensors["embed"].aliases == ("head",)
    assert_same(both.read(both.slots("head")["m"].name), -A[:1])
    one = anyshard.open(path, transform={"permute": "head", "dims": [1, 0]})
    assert_same(one.read("embed"), A)
    assert_same(one.read("head"), A.T)
    assert list(anyshard.open(path, transform={"drop": "embed"}).tensors) == [
        "head",
        "optimizer/head/m",
    ]


def test_fp4_is_counted_in_numbers_and_never_cut_across_a_byte(path):
    words = arange(2, 4, dtype=np.uint8)
    anyshard.save(path, {"w": Shard(words, attributes=fp4_attributes("w", words.shape))})
    split = {"split": "w", "to": ["x", "y"], "dim": 1}
    result = anyshard.open(path, transform=split | {"sizes": [2, 6]})
    assert_same(result.read("y"), words[:, 1:])
    assert is_fp4(result.tensors["y"])
    assert result.quantized["y"][0].shape == (2, 6)
    for step in (
        split | {"sizes": [3, 5]},
        {"permute": "w", "dims": [1, 0]},
        {"interleave": "w", "dim": 1},
    ):
        with refused("invalid_argument", "share a byte"):
            anyshard.open(path, transform=step)


def test_the_components_of_a_quantized_weight_can_only_be_renamed(path):
    weight = Quantized("w", "own", (2, 32), ["words", "scales"])
    state = {
        f"w.{each}": Shard(A.copy(), attributes=weight.attributes(each))
        for each in weight.components
    }
    anyshard.save(path, state)
    renamed = anyshard.open(path, transform={"rename": "w.*", "to": "v.*"})
    assert renamed.quantized["w"][1]["words"].name == "v.words"
    with refused("invalid_argument", "'w.words'", "quantized 'w'"):
        anyshard.open(path, transform={"crop": "w.*", "size": 1})
    with refused("invalid_argument", "lacks 'scales'"):
        anyshard.open(path, transform={"drop": "w.scales"})


def test_a_master_copy_is_not_given_zeros_for_rows_that_the_target_keeps(path):
    anyshard.save(path, {"a": A, **slot("a", "fp32_master", A)})
    grown = anyshard.open(path, transform={"grow": "a", "size": 3})
    state = {name: np.ones((3, 4), np.float32) for name in grown.tensors}
    with refused("invalid_argument", "'optimizer/a/fp32_master'", "drop '*/fp32_master'"):
        grown.load_into(state)
    assert all((array == 1).all() for array in state.values())
    grown = anyshard.open(path, transform=[{"grow": "a", "size": 3}, {"drop": "*/fp32_master"}])
    grown.load_into({"a": state["a"]})
    assert state["a"].tolist() == [*A.tolist(), [1] * 4]


def test_a_share_of_a_fused_tensor_reads_only_its_own_sources(path, monkeypatch):
    experts = {f"e.{n}": arange(256, 256) + n for n in range(8)}
    save_rows(path, experts, 2, chunk_bytes=4096)
    stack = anyshard.open(path, transform={"stack": "e.{n}", "to": "e"})
    reads = record_reads(monkeypatch)
    share = stack.read("e", layout=anyshard.Mesh(ep=4).split("ep", 0), rank=2)
    assert_same(share, np.stack([experts["e.4"], experts["e.5"]]))
    read = sum(size for key, size in reads if "/parameter." in key and "/c." in key)
    assert share.nbytes <= read < share.nbytes + 4 * 4096  # A chunk at each end, on each rank.


def test_damage_names_the_stored_tensor_and_the_targets_that_may_have_changed(path):
    anyshard.save(path, {"a": A, "b": B})
    (file,) = data_files(path)
    file.write_bytes(b"\xff" + file.read_bytes()[1:])
    with refused("corrupt", "'a'") as caught:
        anyshard.open(path, transform=FUSE).load_into({"ab": np.zeros((2, 8), np.float32)})
    assert caught.value.touched == ("ab",)


def test_a_renamed_tensor_keeps_its_layout_and_a_delta_becomes_whole(path, tmp_path):
    save_rows(tmp_path / "base", {"a": A, "b": B}, 2)
    anyshard.save(path, {"c": A}, base=tmp_path / "base", inherit=["a", "b"])
    anyshard.reshard(path, tmp_path / "whole", transform=[FUSE, {"rename": "c", "to": "d"}])
    anyshard.reshard(tmp_path / "base", tmp_path / "x", transform={"rename": "a", "to": "x"})
    (tmp_path / "base").rename(tmp_path / "gone")
    assert_same(anyshard.open(tmp_path / "whole").read("ab"), np.concatenate([A, B], 1))
    assert anyshard.open(tmp_path / "x").tensors["x"].layout == anyshard.Mesh(dp=2).split("dp", 0)


def test_tasks_and_workers_apply_the_transform(path, tmp_path):
    save(path)
    options = {"world_size": 2, "layout": "fsdp2", "transform": FUSE}
    with ThreadPoolExecutor(2) as pool:
        anyshard.reshard(path, tmp_path / "tasks", executor=pool, **options)
    # The same shapes by another way: these parts must not be taken up.
    other = options | {"transform": FUSE | {"concatenate": ["b", "a"]}}
    anyshard.reshard(path, tmp_path / "workers", worker=(0, 2), **other)
    for number in (1, 0):
        anyshard.reshard(path, tmp_path / "workers", worker=(number, 2), **options)
    for name in ("tasks", "workers"):
        assert_same(anyshard.open(tmp_path / name).read("ab"), np.concatenate([A, B], 1))
