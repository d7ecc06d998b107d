"""Files that ruda wrote: each imports to the job's live values, and comes back as it was."""

import json

import pytest

import anyshard
from anyshard import Accumulation, Mesh
from support import rust
from support.foreign import imported
from support.helpers import assert_same, refused
from support.ruda_writer import idstr
from support.rust import records_in

pytestmark = pytest.mark.filterwarnings("ignore")

UNREAD = {
    "recorder-bincode": "bincode",
    "recorder-json-gz": "JSON",
    "weights-json": "JSON",
    "weights-rudapack": "Rudapack",
}
CASES = [each for each in rust.cases("ruda") if each not in (*UNREAD, "weights-safetensors")]
# Whose tensors are carried as bytes, by the start of their keys.
CARRIED = {"zero2": "optim", "single-lbfgs": "optim"}
CARRIED |= {"weights-apply-lora": "param", "weights-quantized": "param"}
# The others have tests of their own, in test_ruda_jobs.py.
RESIZES = [r for r in rust.resizes("ruda") if r[0] not in ("single-adamw", "delta-beside-base")]

SLOTS = {"moment_1": "exp_avg", "moment_2": "exp_avg_sq", "max_moment_2": "max_exp_avg_sq"}
SLOTS |= {"velocity": "momentum_buffer", "buf": "momentum_buffer", "master": "fp32_master"}
BY_PATH = {  # No record names these algorithms.
    "single-lion": {"momentum": "state"},
    "single-lamb": {"moment_1": "1", "moment_2": "2"},
    "single-adafactor": {"second_moment": "1", "column_second_moment": "2"},
}
# The mesh, and the dimension along which `tp` cuts each named parameter.
CUTS = {
    "tp-adamw": ({"tp": 3}, {"up.local.weight": 1, "down.local.weight": 0}),
    "fsdp-tp": ({"dp": 2, "tp": 2}, {"up.weight": 1, "down.weight": 0}),
    "fsdp-experts": (
        {"dp": 2, "tp": 2},
        dict.fromkeys(("experts.up", "experts.gate", "experts.down"), 0),
    ),
}


def ruda(case, ranks=None):
    return rust.saved("ruda", case, ranks)


def told(case, folder):
    """The options that say how its partitions were cut."""
    if case not in CUTS:
        return {}
    axes, dims = CUTS[case]
    ids = {p["names"][0]: text for text, p in rust.facts("ruda", case)["parameters"].items()}
    rules = [
        {"match": [name, ids[name]], "steps": [{"step": "split", "axis": "tp", "dim": dim}]}
        for name, dim in dims.items()
    ]
    (folder / "rules.json").write_text(json.dumps({"rules": rules}))
    return {"mesh": Mesh(axes), "layout": folder / "rules.json"}


def assert_holds_expected(ckpt, case):
    names = {name: info.name for name, info in ckpt.tensors.items()}
    names |= {
        idstr(i.attributes["ruda_id"]): i.name
        for i in ckpt.tensors.values()
        if "ruda_id" in i.attributes
    }
    for key, value in rust.expected("ruda", case).items():
        kind, parameter, *rest = key.split(":")
        name = names.get(parameter, parameter)
        if kind == CARRIED.get(case):
            continue
        if kind == "optim":
            name = ckpt.slots(name)[BY_PATH.get(case, SLOTS).get(*rest, *rest)].name
        found = ckpt.read(anyshard.gradient_name(name) if kind == "grad" else name)
        if kind == "grad" and rest:
            found = found[int(rest[0].removeprefix("rank-"))]
        assert_same(found, value)
    facts = rust.facts("ruda", case)
    for parameter, scalars in facts.get("optimizer", {}).items() if case not in CARRIED else ():
        name, optimizer = names.get(parameter, parameter), ckpt.optimizers["optimizer"]
        assert optimizer.state.get(name, {}).get("step") == scalars.get("time")
        if "group" in scalars:
            assert name in optimizer.groups[str(scalars["group"])].parameters
    if window := facts.get("window"):
        found = Accumulation.from_values(ckpt.values)
        assert (found.count, found.loss_scale) == (window["global_count"], window["loss_scale"])


@pytest.mark.parametrize("case", CASES)
def test_a_job_imports_to_its_live_values(tmp_path, path, case):
    ckpt = imported(ruda(case), path, **told(case, tmp_path))
    assert ckpt.world_size == rust.facts("ruda", case)["world_size"]
    assert_holds_expected(ckpt, case)


@pytest.mark.parametrize("case", sorted({*CASES} - {"delta-beside-base"}))
def test_what_went_in_comes_back(tmp_path, path, case):
    imported(ruda(case), path)
    anyshard.export(path, tmp_path / "new", to="ruda-gz" if case == "recorder-gz" else "ruda")
    assert records_in(tmp_path / "new") == records_in(ruda(case), zeroed=case == "fsdp-adan")
    assert not (tmp_path / "new/names.json").exists()


@pytest.mark.parametrize("case", CUTS)
def test_joined_partitions_return_to_their_ranks(tmp_path, path, case):
    imported(ruda(case), path, **told(case, tmp_path))
    anyshard.export(path, tmp_path / "new", to="ruda")
    assert records_in(tmp_path / "new") == records_in(ruda(case))


@pytest.mark.parametrize(("case", "ranks"), RESIZES)
def test_a_resized_job_is_what_ruda_writes(tmp_path, case, ranks):
    new = rust.resized(ruda(case), tmp_path, "ruda", world_size=ranks)
    assert records_in(new) == records_in(ruda(case, ranks))


@pytest.mark.parametrize(
    ("case", "mesh"), [("tp-adamw", {"tp": 2}), ("fsdp-tp", {"dp": 3, "tp": 3})]
)
def test_joined_partitions_are_cut_anew(tmp_path, path, case, mesh):
    options = told(case, tmp_path)
    imported(ruda(case), path, **options)
    anyshard.reshard(path, tmp_path / "moved", mesh=Mesh(mesh), fsync=False)
    anyshard.export(tmp_path / "moved", tmp_path / "new", to="ruda")
    item = rust.read_record(tmp_path / "new/rank-1/model.mpk")["item"]
    up = rust.expected("ruda", case)["param:pnvg83ueancac"]
    if case == "tp-adamw":
        assert item["up"]["local"]["weight"]["param"]["bytes"] == up[:, 3:].tobytes()
    else:
        assert item[1][-1][1:4] == [[5, 2], 0, 3]
        assert item[1][-1][6]["param"]["bytes"] == up[:, 2:4].ravel()[:4].tobytes()
    again = imported(tmp_path / "new", tmp_path / "again", **options | {"mesh": Mesh(mesh)})
    assert_holds_expected(again, case)


@pytest.mark.parametrize("case", CUTS)
def test_a_piece_is_never_taken_for_a_whole_tensor(tmp_path, path, case):
    assert "pieces" in rust.said(imported, ruda(case), path)
    whole = {array.shape for array in rust.expected("ruda", case).values()}
    for name, info in anyshard.open(path).tensors.items():
        assert ("@rank-" in name) != (info.shape in whole) or info.role == "other"
    assert "pieces" in rust.said(
        anyshard.export, path, tmp_path / "w.safetensors", to="safetensors"
    )
    anyshard.reshard(path, tmp_path / "moved", mesh=Mesh(dp=9), rebalance=True)
    with refused("resize_refused", "@rank-", "layout="):
        anyshard.export(tmp_path / "moved", tmp_path / "new", to="ruda")


@pytest.mark.parametrize(
    ("case", "options", "words"),
    [
        ("tp-adamw", {"mesh": Mesh(tp=2)}, "the job had 3"),
        ("tp-adamw", {"layout": {"up.*": Mesh(tp=3).own("tp", 0)}}, "does not give"),
        ("fsdp-experts", {"layout": {"3p34*": Mesh(dp=2, tp=2).split("tp", 1)}}, "does not give"),
        ("fsdp-tp", {"layout": {"pnvg*": Mesh(tp=2, dp=2).split("tp", 1)}}, "does not give"),
    ],
)
def test_rules_that_do_not_fit_the_files_are_refused(path, case, options, words):
    with refused("invalid_argument", words):
        anyshard.import_checkpoint(ruda(case), path, **options)


@pytest.mark.parametrize(("case", "name"), UNREAD.items())
def test_other_encodings_are_refused_by_name(path, case, name):
    for source in (ruda(case), min(ruda(case).rglob("*.*"))):
        with refused("unsupported_source", name, "NamedMpkFileRecorder", "safetensors"):
            anyshard.import_checkpoint(source, path)


@pytest.mark.parametrize("case", ["fsdp-adamw", "fsdp-muon-master", "packed-delta"])
def test_an_import_of_the_first_release_is_resized(tmp_path, case):
    frozen = rust.unpacked("first-imports/ruda") / case / "checkpoint"
    anyshard.reshard(frozen, tmp_path / "moved", world_size=2, fsync=False)
    anyshard.export(tmp_path / "moved", tmp_path / "new", to="ruda")
    ours, theirs = records_in(tmp_path / "new"), records_in(ruda(case, 2))
    assert {k: v["item"] for k, v in ours.items()} == {k: v["item"] for k, v in theirs.items()}


@pytest.mark.parametrize("case", rust.cases("first-imports/ruda"))
def test_an_import_of_the_first_release_exports_as_it_did(tmp_path, case):
    frozen = rust.unpacked("first-imports/ruda") / case
    anyshard.export(frozen / "checkpoint", tmp_path / "new", to="ruda")
    assert records_in(tmp_path / "new") == records_in(frozen / "export")
    names = [
        [f.read_text() for f in x.glob("names.json")] for x in (tmp_path / "new", frozen / "export")
    ]
    assert names[0] == names[1]
