"""What ruda refuses in stored data is refused here too. Each case is one edit of a valid job."""

import gzip
import json
from functools import partial

import numpy as np
import pytest

import anyshard
from support import ruda_writer as ruda
from support.helpers import refused
from support.ruda_examples import numbers, trained
from support.ruda_writer import Param, exact, idstr

ONE, TWO = idstr(1), idstr(2)
PARAMS = [trained(1, (5, 3), algorithm="sgd"), trained(2, (4,)), Param(3, numbers((2,)), False)]
WORDS = [*PARAMS, Param(4, np.arange(4, dtype="i4"), False)]
ZEROS = exact(np.zeros(8, "f4"))
DELETE = ...  # Unlike object(), it has one repr in all processes, so test ids agree.


def unreduced(rank, world):
    window = {"dtype": "F32", "loss_scale": 1.0, "total_weight": 1.0, "microbatches": 1}
    return [{"gradients": [[1, "F32", exact(np.zeros(8, "f4"))]]}, window]


def split_muon(lengths, rank, world):
    return ruda.split_muon(PARAMS[:2], {1: (0, lengths if world > 1 else [5])}, rank, world)


def tied(rank, world):
    return {name: {"id": ONE, "param": exact(np.zeros(8, "f4"))} for name in ("w", "tied")}


RECORDS = {
    "module": partial(ruda.module, PARAMS),
    "storage": partial(ruda.storage, WORDS),
    "delta": partial(ruda.delta, PARAMS, PARAMS[:2]),
    "elementwise": partial(ruda.elementwise, PARAMS),
    "grouped": partial(ruda.grouped, PARAMS),
    "muon": partial(ruda.flat_muon, PARAMS),
    "gradients": partial(ruda.gradients, PARAMS),
    "weighted": partial(ruda.weighted, PARAMS),
    "unreduced": unreduced,
    "split muon": partial(split_muon, [1, 4]),
    "plain": tied,
}
# The record, the place in rank 1's item, what is put there, and words of the refusal.
EDITS = [
    ("module", [0], 2, "version 2"),
    ("module", [1, 0, 0], 0, "version 0"),
    ("module", [1, 0, 3], 0, "world size must be at least 1"),
    ("module", [1, 0, 2], 2, "rank 2 is not below"),
    ("module", [1, 0, 2], 0, "missing for 1"),
    ("module", [1, 0, 1], [-5, 3], "not -5"),
    ("module", [1, 0, 1], [3, 5], "differ in shape"),
    ("module", [1, 0, 4], "I32", "'I32' is not one of"),
    ("module", [1, 0, 4], "BF16", "differ in shape, dtype"),
    ("module", [1, 0, 5], False, "trainability"),
    ("module", [1, 0, 6, "id"], "zzzzzzzzzzzzz", "not a parameter id"),
    ("module", [1, 0, 6, "id"], "040000000000000", "not a parameter id"),
    ("module", [1, 0, 6, "id"], TWO, "twice"),
    ("module", [1, 0, 6, "param"], exact(np.zeros(7, "f4")), "this rank holds (8,)"),
    ("module", [1, 0, 6, "param"], exact(np.zeros(8, "i4")), "payload is int32"),
    ("module", [1, 0, 6, "param"], exact(np.zeros(8, "f8")), "precision"),
    ("module", [1, 0, 6, "param", "bytes"], bytes(31), "31 bytes"),
    ("module", [1, 2], DELETE, "missing for 1"),
    ("storage", [2, 0, 5], exact(np.zeros(2, "i2")), "'I16' is not one of"),
    ("storage", [2, 0, 4], 1, "twice"),
    ("delta", [1], "", "base_id is empty"),
    ("delta", [1], "another", "differ in base_id"),
    ("delta", [2, 0, 0], 9, "ascend"),
    ("delta", [2, 0], DELETE, "does not list"),
    ("delta", [2, 0, 5], False, "contradicts its signature"),
    ("delta", [2, 2, 4], "U8", "'U8' is not one of"),
    ("delta", [2, 2, 1], [], "scalar or empty"),
    ("delta", [2, 2, 1], [0, 2], "scalar or empty"),
    ("delta", [3, 1, 1], DELETE, "which tensors exist"),
    ("elementwise", [1, 1, 0], 1, "twice"),
    ("elementwise", [1, 0], DELETE, "does not list"),
    ("elementwise", [1, 2, 1], [3], "differ in shape"),
    ("elementwise", [2, ONE], DELETE, "which tensors exist"),
    ("elementwise", [2, ONE], {"speed": ZEROS}, "not the state of"),
    ("elementwise", [2, ONE], {"Left": {"momentum": {"velocity": ZEROS}}}, "time or branch"),
    ("elementwise", [2, ONE, "momentum", "velocity"], exact(np.zeros(8, "i4")), "not a float"),
    ("elementwise", [2, ONE, "momentum", "velocity"], exact(np.zeros(15, "f4")), "rank holds"),
    ("elementwise", [2, TWO, "momentum", "time"], 8, "time or branch"),
    ("elementwise", [2, TWO, "momentum", "time"], -1, "time"),
    ("elementwise", [3, 0], DELETE, "dtype list"),
    ("elementwise", [3, 0, 1], ["F32", "F32"], "dtype list"),
    ("elementwise", [3, 0, 1], ["F16"], "must be float32"),
    ("grouped", [3], 0, "at least 1"),
    ("grouped", [3], 4, "group_count"),
    ("grouped", [2, 0], DELETE, "no route"),
    ("grouped", [2, 0, 0], 2, "twice"),
    ("grouped", [2, 0, 1], 3, "out of range"),
    ("grouped", [2, 0, 1], 1, "parameter group"),
    ("muon", [1], "flat-fsdp-muon-adamw-v1:other", "config_key"),
    ("muon", [2, 0], DELETE, "different parameters"),
    ("muon", [2, 0, 1], 9, "9 slots"),
    ("muon", [2, 0, 2], False, "frozen, empty or not a matrix"),
    ("muon", [2, 1, 2], False, "frozen"),
    ("muon", [3, 1, 4], True, "not a matrix"),
    ("muon", [3, 0, 4], False, "contradicts its role"),
    ("muon", [4, ONE, 1], None, "one variant"),
    ("muon", [4, ONE, 2], {}, "one variant"),
    ("muon", [4, ONE, 1, 1], 0, "contradicts its placement"),
    ("muon", [4, TWO, 2, "momentum", "time"], 0, "time is 0"),
    ("split muon", [3, 0, 0], 9, "that its manifest does not"),
    ("split muon", [3, 0, 3, "axis"], 2, "does not fit"),
    ("split muon", [3, 0, 3, "lengths"], [0, 4], "at least 1"),
    ("split muon", [3, 0, 3, "lengths"], [1, 4, 1], "does not fit"),
    ("split muon", [3, 0, 3, "lengths"], [2, 3], "does not fit"),
    ("split muon", [4, ONE, 1], 0, "contradicts its placement"),
    ("split muon", [4, ONE, 4], [3, 5], "contradicts its placement"),
    ("plain", ["tied", "param"], exact(np.ones(8, "f4")), "'w' and 'tied' differ"),
    ("plain", ["tied", "param", "shape"], [2, 4], "'w' and 'tied' differ"),
    ("gradients", [2, "dtype"], "F16", "'F16' is not one of"),
    ("gradients", [2, "loss_scale"], 0.0, "above 0"),
    ("gradients", [2, "loss_scale"], 1e39, "not a finite float32"),
    ("gradients", [2, "loss_scale"], 2.0, "differ in window"),
    ("gradients", [2, "global_count"], 1, "differ in window"),
    ("gradients", [2, "microbatches"], 0, "no microbatches"),
    ("gradients", [1, "gradients", 0, 0], 3, "frozen"),
    ("gradients", [1, "gradients", 0, 0], 9, "does not list"),
    ("gradients", [1, "gradients", 1], [1, "F32", ZEROS], "twice"),
    ("gradients", [1, "gradients", 0, 1], "F64", "window is float32"),
    ("gradients", [1, "gradients", 0], DELETE, "which tensors exist"),
    ("weighted", [1], ZEROS, "not one float32"),
    ("weighted", [1], exact(np.array([-1], "f4")), "at least 0"),
    ("weighted", [1], exact(np.array([np.inf], "f4")), "finite"),
    ("weighted", [1], exact(np.array([2], "f4")), "differ in window"),
    ("unreduced", [1, "total_weight"], -1.0, "at least 0"),
    ("unreduced", [1, "total_weight"], 0.0, "total weight is 0"),
    ("unreduced", [1, "loss_scale"], 2.0, "loss_scale"),
    ("unreduced", [0, "gradients", 0], DELETE, "only rank 0"),
]


def edited(item, place, value):
    node = item
    for key in place[:-1]:
        node = node[key]
    if value is DELETE:
        del node[place[-1]]
    else:
        node[place[-1]] = value
    return item


def assert_refused(source, code, *words):
    with refused(code, *words):
        anyshard.import_checkpoint(source, source.with_name("imported"), fsync=False)
    assert not source.with_name("imported").exists()


@pytest.mark.parametrize("record", RECORDS)
def test_the_unedited_job_imports(tmp_path, path, record):
    anyshard.import_checkpoint(ruda.write_job(tmp_path / "job", 2, x=RECORDS[record]), path)
    assert anyshard.open(path).world_size == 2


@pytest.mark.parametrize(("record", "place", "value", "words"), EDITS, ids=lambda v: f"{v!s:.24}")
def test_an_edit_is_refused(tmp_path, record, place, value, words):
    job = ruda.write_job(tmp_path / "job", 2, x=RECORDS[record])
    ruda.write(job / "rank-1/x.mpk", edited(RECORDS[record](1, 2), place, value))
    assert_refused(job, "invalid_source", words, "job")


def places(node, here=()):
    if isinstance(node, list | dict):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*here, key)
            yield from places(node[key], (*here, key))


@pytest.mark.parametrize("record", RECORDS)
def test_no_wrong_type_gets_past_as_a_traceback(tmp_path, record):
    file, refusals = tmp_path / "x.mpk", 0
    for number, place in enumerate(places(RECORDS[record](0, 1))):
        for value in [None, "x", [], {}, 1.5, DELETE, [[]], 2**63][number % 4 :: 4]:
            ruda.write(file, edited(RECORDS[record](0, 1), place, value))
            try:
                anyshard.diff(file, file)
            except anyshard.Error:
                refusals += 1
    assert refusals > number


@pytest.mark.parametrize(
    ("builders", "remove", "words"),
    [
        ({"a": RECORDS["module"]}, "rank-1/a.mpk", "missing for 1"),
        ({"a": RECORDS["module"], "b": RECORDS["module"]}, None, "twice"),
        (
            {"a": lambda r, w: ruda.module([Param(1, numbers((2,), seed=r))], 0, 1)},
            None,
            "different",
        ),
        (
            {"a": lambda r, w: ruda.module([Param(r, numbers((2,)))], 0, 1)},
            "rank-0/a.mpk",
            "rank 0",
        ),
        ({"a": partial(ruda.module, PARAMS[:2]), "b": RECORDS["delta"]}, None, "signatures"),
        (
            {"a": partial(ruda.module, [Param(1, numbers((15,)))]), "b": RECORDS["muon"]},
            None,
            "shape",
        ),
        (
            {"a": RECORDS["module"], "b": lambda r, w: RECORDS["grouped"](1 - r, w)},
            None,
            "placement",
        ),
        ({"a": unreduced}, "rank-0/a.mpk", "each of 2 ranks"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, builders, remove, words):
    job = ruda.write_job(tmp_path / "job", 2, **builders)
    if remove:
        (job / remove).unlink()
    assert_refused(job, "invalid_source", words)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-20], "cut short"),
        (lambda data: data[:30], "cut short"),
        (lambda data: data + b"\0", "not one MessagePack value"),
        (lambda data: b"\xc1" + data[1:], "byte 0"),
        (lambda data: b"\x91" * 200, "nest"),
        (lambda data: b"\xa1\xff", "UTF-8"),
        (lambda data: b"\x80", "not a ruda record"),
        (lambda data: gzip.compress(data)[:-5], "gzip"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, words):
    file = ruda.write(tmp_path / "x.mpk", RECORDS["module"](0, 1))
    file.write_bytes(damage(file.read_bytes()))
    assert_refused(file, "invalid_source", words, "x.mpk")


GRADS, STORAGE = {"gradients": []}, [1, [], []]
QUANTIZED = ZEROS | {"dtype": {"QFloat": {}}}


@pytest.mark.parametrize(
    ("item", "name"),
    [
        ([1, "contract", 2, [], STORAGE], "ExpertOwnedStorageRecord"),
        ([1, "contract", 2, [], [1, "base", [], STORAGE]], "ExpertOwnedAdapterRecord"),
        ([1, 0, 2, [0], [1], {}], "Zero1Record"),
        ([1, 0, 2, [1], {}], "Zero2Record"),
        ([1, 0, [4, 4], {"history_s": [], "history_y": []}], "LBFGSShardedState"),
        ([1, 0, 2, {"shape": [2, 2]}, "F32", {"momentum": {}}], "MuonFlatShardedState"),
        ([1, 0, 0, [1, 1], [2, 2], {"momentum": {}}], "MuonShardedState"),
        ([{}, {}, None, GRADS, None], "TrainingRecord"),
        ([1, {}, {"entries": []}, {}, None, GRADS, None], "ModelStateTrainingRecord"),
        ({"version": 1, "source_id": "a", "indices": []}, "a SamplerState"),
        ({"version": 1, "source_id": "a", "remaining": []}, "ConsolidatedSamplerState"),
        ({"entries": [[1, True, "F32"]]}, "ModuleDTypeRecord"),
        ({"state": {}, "placement": []}, "contract"),
        (GRADS, "bare gradients"),
        (2**64 - 1, "scheduler"),
        ({"w": {"id": ONE, "param": QUANTIZED}}, "QFloat"),
        ({"w": {"id": ONE, "param": ZEROS}, "bare": ZEROS}, "not a Param"),
        ({"w": {"id": "67e55044-10b1-426f-9247-bb680e5fe0c8", "param": ZEROS}}, "UUID"),
    ],
)
def test_other_records_are_refused_by_name(tmp_path, item, name):
    assert_refused(ruda.write(tmp_path / "x.mpk", item), "unsupported_source", name, "x.mpk")


@pytest.mark.parametrize(
    ("suffix", "recorder"),
    [
        (".bin", "BinFileRecorder"),
        (".bin.gz", "BinGzFileRecorder"),
        (".json", "PrettyJsonFileRecorder"),
        (".json.gz", "JsonGzFileRecorder"),
    ],
)
def test_other_recorders_are_refused_by_name(tmp_path, suffix, recorder):
    label = f"ruda_model::record::file::{recorder}<FullPrecisionSettings>"
    data = json.dumps(
        {"metadata": {"float": "f32", "int": "i32", "format": label}}, indent=2
    ).encode()
    if suffix.startswith(".bin"):
        data = b"\3f32\3i32" + bytes([len(label)]) + label.encode()
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / f"x{suffix}").write_bytes(gzip.compress(data) if "gz" in suffix else data)
    assert_refused(tmp_path / "job", "unsupported_source", recorder)
