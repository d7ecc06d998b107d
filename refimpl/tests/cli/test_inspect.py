"""What `anyshard inspect` prints: the folded table, the bytes by rank, and the maps."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import anyshard
from anyshard import FlatBuffer, Layout, Mesh, TensorInfo, slot_name
from anyshard._cli.notation import ranges
from anyshard._cli.rank_bytes import stored_bytes
from anyshard._documents.catalog import Catalog
from anyshard._documents.envelope import sha256
from anyshard._documents.manifest import Manifest, Root
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import open_store
from support.helpers import arange, save_rows

W = arange(6, 4, dtype=np.float32)
MESH, BYTE = Mesh(dp=3, tp=2), np.dtype("uint8")
SHAPE = (14, 5)
LAYOUTS = [
    Layout(MESH),
    MESH.split("dp", 0),
    MESH.split(("dp", "tp"), 1),
    MESH.split("tp", 1).split("dp", 0, "balanced"),
    MESH.split("tp", 0, sections=2).split("dp", 0),
    MESH.split("dp", 0, [1, 0, 13]),
    MESH.pad(0, 12).split(("tp", "dp"), 0, unit=3, sections=2),
    MESH.own("tp", [1]).flatten().pad(axis="dp").split("dp"),
    MESH.split("tp", 1).flatten().split("dp"),
    MESH.pad(1, 64).flatten().split(("dp", "tp")),
    FlatBuffer("b", MESH, {"v": (50,), "w": SHAPE}, axis=("dp", "tp")).layout("w"),
]


def describe(path, world_size, tensors):
    """A root and a manifest, which are all that inspect reads."""
    catalog = Catalog(world_size, {info.name: info for info in tensors})
    save_id = anyshard.new_save_id()
    manifest = Manifest(save_id, catalog, ("0" * 64,) * world_size, None).encode()
    (path / save_id).mkdir(parents=True)
    (path / save_id / "zarr.json").write_bytes(manifest)
    (path / "zarr.json").write_bytes(Root(save_id, sha256(manifest), frozenset()).encode())


def rows_of(result):
    return [re.split(r" {2,}", line) for line in result.output.splitlines()]


def owners_of(shape, layout):
    """The lowest rank that holds each element, which is replica 0."""
    owners = np.full(shape, -1)
    for rank in reversed(range(layout.mesh.size)):
        region = layout.region(shape, rank)
        axes = [[n for span in dim for n in range(*span)] for dim in region.intervals]
        held = arange(*shape)[np.ix_(*axes)].ravel()[slice(*region.flat)]
        owners.flat[held] = rank
    return owners


def test_layers_are_folded(cli, path):
    save_rows(path, {f"layers.{n}.w": W for n in range(12)}, 2, values={"step": 7})
    output = cli("inspect", path).output
    assert "layers.{0..11}.w     12  6 x 4  float32  1.1 KiB  split('dp', dim=0)" in output
    assert "step=7" in output
    names = re.findall(r"layers\S+", cli("inspect", path, "--all").output)
    assert names == [f"layers.{n}.w" for n in range(12)]
    described = json.loads(cli("inspect", path, "--json").output)
    assert (described["world_size"], described["tensors"][3]["name"]) == (2, "layers.3.w")


def test_stages_experts_and_slots_are_folded(cli, path):
    mesh, tensors = Mesh(pp=4, ep=8, dp=32), []
    for layer, expert in np.ndindex(8, 16):
        name = f"block{layer}.experts.{expert}.w"
        layout = mesh.own("pp", layer // 2).own("ep", expert // 2).split("dp")
        tensors.append(TensorInfo(name, (64,), BYTE, layout))
        for slot, shape in (("m", (64,)), ("v", (64,)), ("row", (8,))):
            state = ("optimizer", name, "optimizer", slot)
            tensors.append(TensorInfo(slot_name(name, slot), shape, BYTE, layout, *state))
    describe(path, 1024, tensors)
    stem = "block{0..7}.experts.{0..15}.w"
    steps = "own('pp', [0..3]).own('ep', [0..7]).split('dp', dim=0)"
    assert rows_of(cli("inspect", path))[-3:] == [
        [stem, "128", "64", "uint8", "8.0 KiB", steps],
        [f"optimizer/{stem}/{{m,v}}", "256", "64", "uint8", "16.0 KiB", steps],
        [f"optimizer/{stem}/row", "128", "8", "uint8", "1.0 KiB", steps],
    ]


def test_only_the_largest_rows_are_shown(cli, path):
    layout = Layout(Mesh(dp=1))
    describe(path, 1, [TensorInfo(f"w{n}", (n,), BYTE, layout) for n in range(110)])
    output = cli("inspect", path).output
    assert re.findall(r"^w(\d+)", output, re.MULTILINE) == [str(n) for n in range(10, 110)]
    assert "and 10 more tensors, 45 B; --all" in output


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ([3, 0, 1, 2, 8], "0..3,8"),
        (range(0, 1024, 8), "0,8,..,1016"),
        ([0, 2, 4, 6, 9, 11, 2**40], f"0,2,4,...,{2**40}"),
    ],
)
def test_ranges(numbers, text):
    assert ranges(numbers) == text


def test_bytes_by_rank(cli, path):
    save_rows(path, {"a": W, "b": W}, 4)
    assert rows_of(cli("inspect", path, "--ranks"))[1:] == [
        ["0..2", "64 B", "64 B"],
        ["3", "0 B", "0 B"],
        [""],
        ["Rank 0 stores the most: 1.33 times the mean of 48 B."],
    ]
    assert [row[0] for row in rows_of(cli("inspect", path, "--ranks", "--all"))[1:5]] == [*"0123"]


def test_of_many_unequal_ranks_the_extremes_are_shown(cli, path):
    layout = Mesh(dp=1024).split("dp", 0, range(1024))
    describe(path, 1024, [TensorInfo("w", (1023 * 512,), BYTE, layout)])
    firsts = [row[0] for row in rows_of(cli("inspect", path, "--ranks"))[1:18]]
    assert firsts.pop(8) == "... 1,008 more ranks; --all lists every one"
    assert list(map(int, firsts)) == [*range(1023, 1015, -1), *range(7, -1, -1)]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_bytes_and_the_svg_agree_with_each_element_s_owner(cli, path, layout):
    describe(path, 6, [TensorInfo("<w>", SHAPE, BYTE, layout)])
    owners = owners_of(SHAPE, layout)
    counts = np.bincount(owners.ravel(), minlength=6).tolist()
    assert stored_bytes(SaveReader(open_store(path))) == {"parameter": counts}

    svg = ElementTree.fromstring(cli("inspect", path, "--map", "<w>", "--svg").output)
    boxes = [
        (int(each[0].text.split()[1]), *(float(each.get(n)) for n in ("y", "x", "height", "width")))
        for each in svg.findall(".//{*}title/..")
    ]
    corner = np.min([box[1:3] for box in boxes], axis=0)
    scale = (np.max([np.add(box[1:3], box[3:]) for box in boxes], axis=0) - corner) / SHAPE
    drawn = np.zeros(SHAPE, int)
    for rank, *box in boxes:
        start = np.rint((box[:2] - corner) / scale).astype(int)
        drawn[*map(slice, start, start + np.rint(box[2:] / scale).astype(int))] += rank + 1
    assert np.array_equal(drawn - 1, owners)


def test_the_map_in_a_terminal(cli, path):
    layout = Mesh(dp=2, tp=2).split("tp", 1, sections=2).flatten().split("dp", 0, [1, 5])
    describe(path, 4, [TensorInfo("w", (3, 4), np.dtype("int32"), layout)])
    output = cli("inspect", path, "--map", "w").output
    assert output.splitlines()[3:9] == [
        "  0               1               2               3               4",
        "0 +---------------+---------------+---------------+---------------+",
        "  |    rank 0     |    rank 1     |    rank 2     |    rank 3     |",
        "1 +---------------+---------------+               |               |",
        "  |    rank 2     |    rank 3     |    rank 2     |    rank 3     |",
        "3 +---------------+---------------+---------------+---------------+",
    ]
    assert "rank 3  20 B  [0:3, 1:2+3:4] flat 1:6" in output
    cli("inspect", path, "--map", "absent", status=2)
    cli("inspect", path, "--svg", status=2)


def test_the_map_of_many_ranks_keeps_the_corners(cli, path):
    layout = Mesh(dp=32, tp=32).split("tp", 2).split("dp", 0)
    describe(path, 1024, [TensorInfo("w", (64, 7, 4096), BYTE, layout)])
    output = cli("inspect", path, "--map", "w").output
    assert "the slice [:, 0, :], and every other is the same" in output
    bands = [re.findall(r"\d+|\.\.\.", line) for line in output.splitlines() if " |" in line]
    assert bands[0] == ["0", "1", "2", "3", "...", "30", "31"]
    assert bands[-1] == ["992", "993", "994", "995", "...", "1022", "1023"]
    assert len(output.splitlines()) < 30
    assert max(map(len, output.splitlines())) <= 80
    assert cli("inspect", path, "--map", "w", "--all").output.count("\nrank ") == 1024


def test_the_map_names_the_replicas(cli, path):
    describe(path, 6, [TensorInfo("w", (8,), BYTE, MESH.split("tp", 0), replica=1)])
    assert "rank 3  4 B  [4:8]  also held by 1,5" in cli("inspect", path, "--map", "w").output


@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (2, 3, 4)])
def test_the_map_takes_any_shape(cli, path, shape):
    anyshard.save(path, {"w": np.zeros(shape)})
    assert ("rank 0" in cli("inspect", path, "--map", "w").output) == all(shape)
    svg = ElementTree.fromstring(cli("inspect", path, "--map", "w", "--svg").output)
    assert len(svg.findall(".//{*}title")) == all(shape)


def test_names_cannot_steer_the_terminal(cli, path):
    anyshard.save(path, {"\x1b[2Jx\ny": W})
    assert "\\x1b[2Jx\\ny" in cli("inspect", path).output
