"""Files that ruda wrote: each imports to the job's live values, and comes back as it was."""

import json

import pytest

import anyshard
from anyshard import Mesh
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
        for field, value in scalars.items() - {("group", scalars.get("group"))}:
            state = ckpt.optimizers["optimizer"].state[names.get(parameter, parameter)]
            assert state["step" if field == "time" else field] == value


@pytest.mark.parametrize("case", CASES)
def test_a_job_imports_to_its_live_values(tmp_path, path, case):
    ckpt = imported(ruda(case), path, **told(case, tmp_path))
    assert ckpt.world_size == rust.facts("ruda", case)["world_size"]
    assert_holds_expected(ckpt, case)


@pytest.mark.parametrize("case", sorted({*CASES} - {"delta-beside-base"}))
def test_what_went_in_comes_back(tmp_path, path, case):
    imported(ruda(case), path)
    anyshard.export(path, tmp_path / "new", to="ruda-gz" if case == "recorder-gz" else "ruda")
    assert records_in(tmp_path / "new") == records_in(ruda(case))


@pytest.mark.parametrize("case", CUTS)
def test_joined_partitions_return_to_their_ranks(tmp_path, path, case):
    imported(ruda(case), path, **told(case, tmp_path))
    anyshard.export(path, tmp_path / "new", to="ruda")
    assert records_in(tmp_path / "new") == records_in(ruda(case))


@pytest.mark.parametrize(("case", "ranks"), rust.resizes("ruda"))
def test_a_resized_job_is_what_ruda_writes(tmp_path, case, ranks):
    layout = "flat" if case == "single-adamw" else None
    new = rust.resized(ruda(case), tmp_path, "ruda", world_size=ranks, layout=layout)
    assert records_in(new) == records_in(ruda(case, ranks))


@pytest.mark.parametrize(("case", "name"), UNREAD.items())
def test_other_encodings_are_refused_by_name(path, case, name):
    for source in (ruda(case), min(ruda(case).rglob("*.*"))):
        with refused("unsupported_source", name, "NamedMpkFileRecorder", "safetensors"):
            anyshard.import_checkpoint(source, path)


@pytest.mark.parametrize("case", rust.cases("first-imports/ruda"))
def test_an_import_of_the_first_release_exports_as_it_did(tmp_path, case):
    frozen = rust.unpacked("first-imports/ruda") / case
    anyshard.export(frozen / "checkpoint", tmp_path / "new", to="ruda")
    assert records_in(tmp_path / "new") == records_in(frozen / "export")
    names = [
        [f.read_text() for f in x.glob("names.json")] for x in (tmp_path / "new", frozen / "export")
    ]
    assert names[0] == names[1]
