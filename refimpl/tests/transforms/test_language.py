"""How a transform is written: patterns, sizes, files, inverses, and the mistakes in each."""

import json

import numpy as np
import pytest

import anyshard
from anyshard._transforms.operations import OPERATIONS
from anyshard._transforms.parsing import PRESETS, parse_steps
from support.helpers import arange, assert_same, refused
from support.schemas import SCHEMAS, validator

PARTS = ["layers.{n}.q.*", "layers.{n}.k.*", "layers.{n}.v.*"]
FUSE = {"concatenate": PARTS, "to": "layers.{n}.qkv.*"}
SIZED = FUSE | {"sizes": ["heads * width", "kv * width", "kv * width"], "groups": "kv"}
CONFIG = {"heads": 4, "kv": 2, "width": 2}


def read_all(path, **options):
    checkpoint = anyshard.open(path, **options)
    return {name: checkpoint.read(name) for name in checkpoint.tensors}


def written(file, document):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(document))
    return file


def test_groups_take_their_share_of_each_part_in_turn(path, attention):
    found = read_all(path, transform=SIZED | {"config": CONFIG})
    assert list(found) == ["layers.0.qkv.weight", "layers.1.qkv.weight", "norm"]
    q, k, v = (attention[f"layers.1.{name}.weight"] for name in "qkv")
    expected = np.concatenate([q[:4], k[:2], v[:2], q[4:], k[2:], v[2:]])
    assert_same(found["layers.1.qkv.weight"], expected)


def test_interleaving_alternates_within_each_group(path):
    anyshard.save(path, {"w": arange(8)})
    step = {"interleave": "w", "groups": 2}
    assert read_all(path, transform=step)["w"].tolist() == [0, 2, 1, 3, 4, 6, 5, 7]
    assert read_all(path, transform={"interleave": "w"})["w"].tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_a_stack_goes_by_number_and_not_by_spelling(path):
    anyshard.save(path, {f"e.{n}.w": np.int8([n]) for n in sorted(range(12), key=str)})
    found = read_all(path, transform={"stack": "e.{n}.w", "to": "e.w"})
    assert found["e.w"].ravel().tolist() == list(range(12))


def test_a_stack_can_grow_by_whole_tensors(path):
    anyshard.save(path, {"e": arange(1, 2) + 1})
    steps = [{"grow": "e", "size": 3}, {"unstack": "e", "to": "e.{n}"}]
    found = read_all(path, transform=steps)
    assert [each.tolist() for each in found.values()] == [[1, 2], [0, 0], [0, 0]]


def test_numbers_can_change_places_and_a_number_is_no_word(path):
    anyshard.save(path, {name: arange(1) for name in ("a.1.b.20.w", "a.x.b.2.w")})
    step = {"rename": "a.{i}.b.{j}.*", "to": "*/{j}/{i}"}
    assert list(read_all(path, transform=step)) == ["w/20/1", "a.x.b.2.w"]


def test_one_file_serves_both_directions(cli, path, attention, tmp_path):
    config = written(tmp_path / "model/config.json", CONFIG)
    steps = [
        SIZED,
        {"stack": "layers.{n}.*", "to": "layers.*"},
        {"permute": "*qkv*", "dims": [0, 2, 1]},
    ]
    file = written(tmp_path / "fuse.json", {"steps": steps})
    validator("transform").validate(json.loads(file.read_text()))
    fused, back = tmp_path / "fused.safetensors", tmp_path / "back"
    cli("export", path, fused, "--to", "safetensors", "--transform", file, "--config", config)
    assert anyshard.open(fused, format="auto").tensors["layers.qkv.weight"].shape == (2, 3, 16)
    cli("import", fused, back, "--transform", f"inverse:{file}", "--config", config.parent)
    assert anyshard.diff(path, back, tensors_only=True) == []


def test_transforms_compose_and_a_file_finds_its_neighbours(path, attention, tmp_path):
    written(tmp_path / "own/config.json", CONFIG)
    written(tmp_path / "own/fuse.json", SIZED)
    outer = written(tmp_path / "own/all.json", {"config": "config.json", "steps": ["fuse.json"]})
    found = read_all(path, transform=[outer, {"drop": "layers.0.*"}, f"inverse:{outer}"])
    assert list(found) == [name for name in attention if "layers.0" not in name]
    assert_same(found["layers.1.k.weight"], attention["layers.1.k.weight"])


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("head_dim or hidden / heads", 3),
        ("null or absent or 2", 2),
        ("text.rows - (heads + 1)", 1),
        ("twice", 8),
        ("heads", 4),
    ],
)
def test_sizes_are_formulas_over_the_config(path, tmp_path, size, expected):
    anyshard.save(path, {"w": arange(9)})
    config = {"hidden": 12, "heads": 4, "null": None, "text": {"rows": 6}, "limit": float("inf")}
    step = {"crop": "w", "size": size, "config": {"twice": "2 * heads", "heads": "heads or 1"}}
    found = read_all(path, transform=step, config=written(tmp_path / "c.json", config))
    assert len(found["w"]) == expected


def test_a_step_can_depend_on_the_config(path, attention):
    steps = [
        {"rename": "norm", "to": "first", "when": {"kind": ["a", "b"]}},
        {"rename": "norm", "to": "second", "when": {"kind": "c", "tied": [None, False]}},
    ]
    for kind, name in ("b", "first"), ("c", "second"):
        assert name in read_all(path, transform={"config": {"kind": kind}, "steps": steps})
    with refused("invalid_argument", "no step of the transform applies"):
        anyshard.open(path, transform={"config": {"kind": "d"}, "steps": steps})
    with refused("invalid_argument", "'kind'", "config="):
        anyshard.open(path, transform=steps)


MALFORMED = [
    ({"concat": PARTS, "to": "x"}, "just one of"),
    ({"drop": "a", "crop": "a"}, "just one of"),
    (FUSE | {"axis": 0}, "takes no 'axis'"),
    ({"drop": "a", "to": "b"}, "takes no 'to'"),
    ({"rename": "a"}, "needs 'to'"),
    ({"crop": "a"}, "needs 'size'"),
    ({"rename": ["a"], "to": "b"}, "must be a string"),
    ({"concatenate": "a", "to": "b"}, "must be a"),
    ({"concatenate": ["a", "a"], "to": "b"}, "each once"),
    ({"drop": []}, "a pattern or more"),
    ({"drop": "a.{}.b"}, "is not a pattern"),
    ({"drop": "a", "optional": "yes"}, "'optional'"),
    ({"drop": "a", "when": "b"}, "'when'"),
    ({"drop": "a", "config": 3}, "'config'"),
    (FUSE | {"dim": "0"}, "whole numbers"),
    (FUSE | {"dim": True}, "whole numbers"),
    ({"crop": "a", "size": 1.5}, "whole numbers"),
    ({"permute": "a", "dims": 1}, "'dims'"),
    ({"steps": [3]}, "step 1: it must be"),
]


@pytest.mark.parametrize(("step", "words"), MALFORMED)
def test_the_parser_and_the_schema_refuse_a_malformed_step(step, words):
    assert not validator("transform").is_valid(step)
    with refused("invalid_argument", words):
        parse_steps(step)


def test_the_schema_has_each_operation_with_its_members():
    listed = {
        each["required"][0]: each
        for each in SCHEMAS["transform.schema.json"]["$defs"]["step"]["oneOf"]
    }
    assert listed.keys() == {"steps", "inverse", *OPERATIONS}
    for name, operation in OPERATIONS.items():
        assert listed[name]["properties"].keys() - {name, "to"} == {
            *operation.required,
            *operation.optional,
        }


def test_each_preset_satisfies_the_schema():
    assert len(PRESETS) == 4
    for file in PRESETS.values():
        validator("transform").validate(json.loads(file.read_text()))


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        ("megatron-to-fh", ["not one of", "nor a file"]),
        ([FUSE, {"permute": "*.gate", "dims": [1, 0]}], ["step 2", "'*.gate' matches none"]),
        ({"drop": "*"}, ["leaves no tensor"]),
        ({"rename": "layers.{n}.q.weight", "to": "q"}, ["'q'", "two tensors get this name"]),
        ({"rename": "layers.0.q.weight", "to": "norm"}, ["'norm'", "two tensors"]),
        ({"rename": "layers.*", "to": "{n}.*"}, ["has {n}, which 'layers.*' lacks"]),
        ({"concatenate": ["*.q.weight", "*.u.weight"], "to": "*.x"}, ["'layers.0.u.weight'"]),
        ({"concatenate": ["*.q.weight", "norm"], "to": "x"}, ["same stars"]),
        (FUSE | {"dim": 1}, ["layers.0.q.weight", "(8, 3) and (4, 3)"]),
        (FUSE | {"dim": 2}, ["has no dimension 2"]),
        (FUSE | {"sizes": [8, 4]}, ["2 sizes for 3 parts"]),
        (FUSE | {"sizes": [4, 4, 8]}, ["[8, 4, 4], not [4, 4, 8]"]),
        (FUSE | {"groups": 8}, ["4 does not divide into 8 groups"]),
        (FUSE | {"groups": 0}, ["0 groups"]),
        (SIZED, ["'heads'", "config="]),
        (SIZED | {"config": {"heads": 4}}, ["'width'"]),
        (SIZED | {"config": CONFIG | {"kv": 2.0}}, ["kv is 2.0"]),
        (SIZED | {"config": CONFIG | {"kv": "width", "width": "kv"}}, ["it needs"]),
        ({"crop": "norm", "size": "3 / 2"}, ["not whole"]),
        ({"crop": "norm", "size": "3 / 0"}, ["not whole"]),
        ({"crop": "norm", "size": "__import__('os')"}, ["is not made of"]),
        ({"crop": "norm", "size": 4}, ["'norm'", "no range 0:4"]),
        ({"crop": "norm", "size": -1}, ["no range 0:-1"]),
        ({"grow": "norm", "size": 2}, ["already larger"]),
        ({"grow": "norm", "size": 5, "from": 4}, ["is not 4"]),
        ({"split": "norm", "to": ["a", "b"]}, ["3 does not divide into 2 equal parts"]),
        ({"split": "norm", "to": ["a", "b"], "sizes": [1, 1]}, ["not the sum of [1, 1]"]),
        ({"split": "norm", "to": ["a", "b"], "sizes": [4, -1]}, ["no range"]),
        ({"interleave": "norm"}, ["3 does not divide into 2 parts"]),
        ({"permute": "*.q.weight", "dims": [0, 0]}, ["not an order"]),
        ({"reshape": "norm", "shape": [2, -1]}, ["cannot become (2, -1)"]),
        ({"reshape": "norm", "shape": [3, 1], "from": [1, 3]}, ["not (1, 3)"]),
        ({"reshape": "norm", "shape": [1] * 40 + [3]}, ["dimensions"]),
        ({"stack": "layers.*.q.weight", "to": "q"}, ["one number"]),
        ({"stack": "layers.{n}.*", "to": "*", "count": 3}, ["count is 2, not 3"]),
        ([{"drop": "*.0.q.*"}, {"stack": "layers.{n}.*", "to": "*"}], ["'layers.0.q.weight'"]),
        ({"inverse": {"drop": "norm"}}, ["has no inverse", "lost"]),
        ({"inverse": FUSE}, ["has no inverse", '"sizes"']),
        ({"inverse": {"crop": "norm", "size": 2}}, ["has no inverse", '"from"']),
        ({"inverse": {"reshape": "norm", "shape": [3]}}, ["has no inverse", '"from"']),
        ({"inverse": {"rename": "a.{n}", "to": "b"}}, ["has no inverse", "lacks"]),
    ],
)
def test_a_mistake_is_refused_with_its_cause(path, attention, transform, words):
    with refused("invalid_argument", *words):
        anyshard.open(path, transform=transform)


def test_tensors_of_different_dtypes_are_not_joined(path):
    anyshard.save(path, {"a": arange(2), "b": arange(2, dtype=np.float32)})
    with refused("invalid_argument", "'ab'", "int32", "float32"):
        anyshard.open(path, transform={"concatenate": ["a", "b"], "to": "ab"})


def test_a_faulty_file_is_named_and_leaves_no_destination(cli, path, attention, tmp_path):
    out, file = tmp_path / "out", tmp_path / "t.json"
    for text, words in [
        ('{"steps": [}', "not valid JSON"),
        ('["t.json"]', "include itself"),
        ('{"steps": [{"drop": "norm"}, {"drop": "nrom"}]}', "t.json, step 2: 'nrom' matches none"),
    ]:
        file.write_text(text)
        assert words in cli("reshard", path, out, "--transform", file, status=2).stderr
        assert not out.exists()
    file.write_bytes('{"drop": "norm"}'.encode("utf-16"))
    cli("reshard", path, out, "--transform", file)
    assert "norm" not in anyshard.open(out).tensors


def test_a_dry_run_shows_each_result_with_its_sources(cli, path, attention, tmp_path):
    steps = [
        {"drop": "layers.1.*"},
        {"split": "*.q.weight", "to": ["*.a", "*.b"], "groups": 2},
        {"concatenate": ["*.k.weight", "*.v.weight"], "to": "*.kv", "dim": 1},
        {"grow": "norm", "size": 5},
    ]
    file, out = written(tmp_path / "t.json", steps), tmp_path / "out"
    expected = """\
layers.0.a  int32 (4, 3)
    from layers.0.q.weight[0:2+4:6, :]
layers.0.b  int32 (4, 3)
    from layers.0.q.weight[2:4+6:8, :]
layers.0.kv  int32 (4, 6)
    from layers.0.k.weight, rearranged
    from layers.0.v.weight, rearranged
norm  float32 (5,)
    from norm
    from new zeros, 2 of them
"""
    anyshard.export(path, plain := tmp_path / "plain.safetensors", to="safetensors")
    for command in ("reshard", path), ("import", plain), ("export", path, "--to", "dcp"):
        assert cli(*command, out, "--transform", file, "--dry-run").stdout == expected
        assert not out.exists()
