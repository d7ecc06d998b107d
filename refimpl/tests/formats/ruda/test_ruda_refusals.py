"""What ruda refuses in stored data is refused here too. Each case is one edit of a real job."""

import gzip
import shutil
import struct
from contextlib import suppress

import msgpack
import numpy as np
import pytest

import anyshard
from fuzz.runner import capped
from support import rust
from support.helpers import refused
from support.ruda_writer import exact
from support.rust import edit_record, read_record, write_item

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The first parameters by id: a matrix, a frozen one and a bias. A rank has 12 of the matrix.
MATRIX, FROZEN, BIAS = 816711354307826052, 4647383876573430958, 7454965835572353016
ONE, TWO, NORM = "gj8omjd6h9agm", "lq20iig3qdv40", "qm3ebfk4ktu90"
ZEROS = exact(np.zeros(12, "f4"))
DELETE = ...  # Unlike object(), it has one repr in all processes, so test ids agree.

RECORDS = {
    "module": "fsdp-adamw/model",
    "storage": "packed-awq-nf4/model",
    "delta": "delta-beside-base/delta",
    "elementwise": "fsdp-adamw/optimizer",
    "grouped": "fsdp-groups-choice/optimizer",
    "muon": "fsdp-muon/optimizer",
    "gradients": "fsdp-adamw/gradients",
    "weighted": "fsdp-weighted-window/gradients",
    "unreduced": "ddp-window/gradients",
    "split muon": "tp-muon/optimizer",
    "plain": "ddp/model",
    "zero1": "zero1/optimizer",
    "training": "job-training-record/training",
    "sampler": "job-parts/sampler",
}
# The record, the place in rank 1's item, what is put there, and words of the refusal.
EDITS = [
    ("module", [0], 2, "version 2"),
    ("module", [1, 0, 0], 0, "version 0"),
    ("module", [1, 0, 3], 0, "world size must be at least 1"),
    ("module", [1, 0, 2], 3, "rank 3 is not below"),
    ("module", [1, 0, 2], 0, "missing for 1"),
    ("module", [1, 0, 1], [-7, 5], "not -7"),
    ("module", [1, 0, 1], [5, 7], "differ in shape"),
    ("module", [1, 0, 4], "I32", "'I32' is not one of"),
    ("module", [1, 0, 4], "BF16", "'bfloat16' as the dtype"),
    ("module", [1, 0, 5], False, "trainable"),
    ("module", [1, 0, 6, "id"], "zzzzzzzzzzzzz", "not a parameter id"),
    ("module", [1, 0, 6, "id"], "040000000000000", "not a parameter id"),
    ("module", [1, 0, 6, "id"], TWO, "twice"),
    ("module", [1, 0, 6, "note"], 1, "'note'"),
    ("module", [1, 0, 6, "param"], exact(np.zeros(7, "f4")), "this rank holds (12,)"),
    ("module", [1, 0, 6, "param"], exact(np.zeros(12, "i4")), "payload is int32"),
    ("module", [1, 0, 6, "param"], exact(np.zeros(12, "f8")), "precision"),
    ("module", [1, 0, 6, "param", "bytes"], bytes(47), "47 bytes"),
    ("module", [1, 2], DELETE, "missing for 1"),
    ("storage", [2, 0, 5], exact(np.zeros(1, "i2")), "'I16' is not one of"),
    ("storage", [2, 0, 4], 952371069887747417, "both (10, 2) and (2, 1)"),
    ("delta", [1], "", "base_id is empty"),
    ("delta", [1], "another", "base_id"),
    ("delta", [2, 0], DELETE, "does not list"),
    ("delta", [2, 0, 5], False, "trainable"),
    ("delta", [2, 1, 4], "U8", "'U8' is not one of"),
    ("delta", [2, 1, 1], [], "scalar or empty"),
    ("delta", [2, 1, 1], [0, 2], "scalar or empty"),
    ("delta", [3, 1, 1], DELETE, "rank 1 lacks its value"),
    ("elementwise", [1, 1, 0], MATRIX, "twice"),
    ("elementwise", [1, 0], DELETE, "does not list"),
    ("elementwise", [1, 1, 1], [5, 2], "differ in shape"),
    ("elementwise", [2, ONE], DELETE, "rank 1 lacks its exp_avg"),
    ("elementwise", [2, ONE], {"fast": ZEROS, "slow": ZEROS}, "step count or branch"),
    ("elementwise", [2, ONE, "momentum", "moment_1"], exact(np.zeros(12, "i4")), "is int32"),
    ("elementwise", [2, ONE, "momentum", "moment_1"], exact(np.zeros(35, "f4")), "rank holds"),
    ("elementwise", [2, ONE, "momentum", "moment_1"], None, "dtype list"),
    ("elementwise", [2, ONE, "momentum", "time"], 8, "two saves"),
    ("elementwise", [2, ONE, "momentum", "time"], -1, "time"),
    ("elementwise", [3, 0], DELETE, "dtype list"),
    ("elementwise", [3, 0, 1], ["F32"], "dtype list"),
    ("elementwise", [3, 0, 1], ["F64", "F64"], "is float64, and must be"),
    ("grouped", [3], 0, "at least 1"),
    ("grouped", [3], 4, "group_count"),
    ("grouped", [2, 1], DELETE, "no route"),
    ("grouped", [2, 0, 0], FROZEN, "twice"),
    ("grouped", [2, 0, 1], 2, "out of range"),
    ("grouped", [2, 0, 1], 1, "as the group"),
    ("muon", [1], "flat-fsdp-muon-adamw-v1:other", "config_key"),
    ("muon", [2, 0], DELETE, "does not list"),
    ("muon", [3, 1], DELETE, "no placement"),
    ("muon", [2, 0, 1], 9, "both 9 and 12"),
    ("muon", [2, 0, 2], False, "frozen, empty or not a matrix"),
    ("muon", [3, 1, 4], True, "frozen, empty or not a matrix"),
    ("muon", [3, 0, 4], False, "use_muon"),
    ("muon", [4, ONE, 1], None, "expected a state"),
    ("muon", [4, ONE, 2], {}, "one variant"),
    ("muon", [4, ONE, 1, 1], 0, "as the rank"),
    ("muon", [4, NORM, 2, "momentum", "time"], 0, "time is 0"),
    ("split muon", [3, 0, 0], 9, "does not list"),
    ("split muon", [3, 0, 3, "axis"], 2, "as the axis"),
    ("split muon", [3, 0, 3, "lengths"], [3, 3, 1], "as the lengths"),
    ("split muon", [2, 0, 1], [3, 5], "does not fit"),
    ("split muon", [4, ONE, 1], 0, "as the rank"),
    ("split muon", [4, ONE, 4], [5, 7], "as the shape"),
    ("plain", ["head", "weight", "param"], exact(np.ones((11, 5), "f4")), "'head.weight' differ"),
    ("plain", ["head", "weight", "param", "shape"], [5, 11], "'head.weight' differ"),
    ("gradients", [2, "dtype"], "F16", "'F16' is not one of"),
    ("gradients", [2, "loss_scale"], 0.0, "above 0"),
    ("gradients", [2, "loss_scale"], 1e39, "does not fit in float32"),
    ("gradients", [2, "loss_scale"], 2.0, "two saves"),
    ("gradients", [2, "global_count"], 1, "two saves"),
    ("gradients", [2, "microbatches"], 0, "no microbatches"),
    ("gradients", [2, "momentum"], 0, "'momentum'"),
    ("gradients", [1, "gradients", 0, 0], 9, "does not list"),
    ("gradients", [1, "gradients", 1], [MATRIX, "F32", ZEROS], "twice"),
    ("gradients", [1, "gradients", 0, 1], "F64", "gradients do not fit"),
    ("gradients", [1, "gradients", 0], DELETE, "rank 1 lacks its gradient"),
    ("weighted", [1], ZEROS, "not one float32"),
    ("weighted", [1], exact(np.array([-1], "f4")), "at least 0"),
    ("weighted", [1], exact(np.array([np.inf], "f4")), "finite"),
    ("weighted", [1], exact(np.array([99], "f4")), "two saves"),
    ("unreduced", [1, "total_weight"], -1.0, "at least 0"),
    ("unreduced", [1, "total_weight"], 0.0, "total weight is 0"),
    ("unreduced", [1, "loss_scale"], 2.0, "loss_scale"),
    ("zero1", [3, 1], 0, "not its own"),
    ("zero1", [3, 1], DELETE, "do not match"),
    ("training", [0], 2, "version 2"),
    ("training", [2, "entries", 0, 2], "F16", "as the dtype"),
    ("training", [4], 99, "scheduler"),
    ("sampler", ["epoch"], 1, "two saves"),
    ("sampler", ["version"], 2, "version 2"),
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


def job_of(record, folder):
    """The ranks' files of that one record."""
    case, stem = RECORDS[record].split("/")
    for file in rust.saved("ruda", case).glob(f"*/{stem}.mpk"):
        (folder / "job" / file.parent.name).mkdir(parents=True)
        shutil.copy(file, folder / "job" / file.parent.name / "x.mpk")
    return folder / "job"


def assert_refused(source, code, *words):
    with refused(code, *words):
        anyshard.import_checkpoint(source, source.with_name("imported"), fsync=False)
    assert not source.with_name("imported").exists()


@pytest.mark.parametrize("record", RECORDS)
def test_the_unedited_job_imports(tmp_path, path, record):
    anyshard.import_checkpoint(job_of(record, tmp_path), path, fsync=False)
    assert anyshard.open(path).world_size == 3


@pytest.mark.parametrize(("record", "place", "value", "words"), EDITS, ids=lambda v: f"{v!s:.24}")
def test_an_edit_is_refused(tmp_path, record, place, value, words):
    job = job_of(record, tmp_path)
    edit_record(job / "rank-1/x.mpk", lambda item: edited(item, place, value))
    assert_refused(job, "invalid_source", words, "job")


def test_a_gradient_of_a_frozen_parameter_is_refused(tmp_path):
    job = job_of("gradients", tmp_path)
    for file in job.glob("*/x.mpk"):
        edit_record(file, lambda item: edited(item, [3, 0, 5], False))
    assert_refused(job, "invalid_source", "frozen", ONE)


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [(["committed"], 99, "do not add up"), (["indices", 0], 97, "one sample twice")],
)
def test_a_faulty_sampler_is_not_dealt_out(tmp_path, place, value, words):
    job = job_of("sampler", tmp_path)
    edit_record(job / "rank-1/x.mpk", lambda item: edited(item, place, value))
    with refused("invalid_source", words, "ruda/rank-*/x.mpk"):
        rust.resized(job, tmp_path, "ruda", world_size=2)


def places(node, here=()):
    """Of a long list or map, only the first two rows."""
    if isinstance(node, list | dict):
        keys = list(node) if isinstance(node, dict) else range(len(node))
        is_table = len({str(type(node[key])) for key in keys}) == 1 and len(keys) > 4
        for key in keys[:2] if is_table else keys:
            yield (*here, key)
            yield from places(node[key], (*here, key))


@pytest.mark.parametrize("record", RECORDS)
def test_no_wrong_type_gets_past_as_a_traceback(tmp_path, record):
    """On all ranks at once, so that their agreement does not catch it first."""
    job, refusals = job_of(record, tmp_path), 0
    sound = {file: file.read_bytes() for file in job.glob("*/x.mpk")}
    every = list(places(read_record(job / "rank-0/x.mpk")["item"]))
    for number, place in enumerate(every[:: 1 + len(every) // 18]):
        value = [None, "x", [], {}, 1.5, DELETE, [[]], 2**63, -1][number % 9]
        for file, data in sound.items():
            file.write_bytes(data)
            with suppress(LookupError):
                edit_record(file, lambda item: edited(item, place, value))  # noqa: B023
        try:
            if record == "sampler":  # Its content is read only to deal it out.
                rust.resized(job, tmp_path / str(number), "ruda", world_size=2)
            else:
                anyshard.export(job, tmp_path / str(number), to="ruda")
        except anyshard.Error:
            refusals += 1
    assert refusals


def joined(folder, **records):
    """A job with a file from each of several cases."""
    for stem, name in records.items():
        case, file = name.rsplit("/", 1)
        for source in (rust.unpacked("ruda") / case).glob(f"*/{file}.mpk"):
            (folder / source.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder / source.parent.name / f"{stem}.mpk")
    return folder


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("fsdp-adamw/checkpoint/model", "fsdp-adam/checkpoint/model", "twice"),
        ("packed-awq-nf4/checkpoint/model", "delta-beside-base/checkpoint/delta", "signatures"),
        ("packed-awq-nf4/checkpoint/model", "fsdp-adamw/checkpoint/optimizer", "another run"),
        ("fsdp-adamw/checkpoint/model", "fsdp-adamw/resharded-2/optimizer", "lacks rank-2/b.mpk"),
        ("fsdp-tp/checkpoint/model", "fsdp-replicated/checkpoint/optimizer", "as the shape"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, first, second, words):
    assert_refused(joined(tmp_path / "job", a=first, b=second), "invalid_source", words)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-20], "cut short"),
        (lambda data: data[:30], "cut short"),
        (lambda data: data + b"\0", "not one MessagePack value"),
        (lambda data: b"\xc1" + data[1:], "starts no value"),
        (lambda data: b"\x91" * 2000, "nest"),
        (lambda data: data.replace(b"\xa5embed", b"\xa5embed" + b"\x91" * 200, 1), "nest"),
        (lambda data: b"\xa1\xff", "UTF-8"),
        (lambda data: b"\x80", "not a ruda record"),
        (lambda data: data.replace(b"\xa6unused", b"\xa5embed"), "twice"),
        (lambda data: gzip.compress(data)[:-5], "gzip"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, words):
    file = tmp_path / "x.mpk"
    file.write_bytes(damage((rust.saved("ruda", "single-adamw") / "model.mpk").read_bytes()))
    assert_refused(file, "invalid_source", words, "x.mpk")


@pytest.mark.parametrize(("marker", "byte"), [(b"\xdd", b"\x90"), (b"\xdb", b"\1"), (b"", b"\0")])
def test_a_damaged_file_stays_within_the_budget(tmp_path, path, marker, byte):
    """256 MiB of what is no tensor, in a few hundred kilobytes."""
    head = marker and marker + struct.pack(">I", 2**28)
    (file := tmp_path / "x.mpk.gz").write_bytes(
        gzip.compress(head) + gzip.compress(byte * 2**22) * 64
    )
    with capped(2, 2**26), refused("limit_exceeded", "x.mpk.gz", "max_memory"):
        anyshard.import_checkpoint(file, path, max_memory="16MiB", threads=1)


def test_what_anyshard_cannot_read_is_not_called_invalid(tmp_path):
    file = shutil.copy(rust.saved("ruda", "single-adamw") / "model.mpk", tmp_path / "x.mpk")
    (other := tmp_path / "y.mpk").write_bytes(msgpack.packb(read_record(file) | {"extra": 1}))
    assert_refused(other, "unsupported_source", "'extra'", "y.mpk")
    write_item(file, {"w": {"id": "67e55044-10b1-426f-9247-bb680e5fe0c8", "param": ZEROS}})
    assert_refused(file, "unsupported_source", "UUID", "x.mpk")
