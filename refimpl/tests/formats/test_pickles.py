"""Pickles are read as data, held against the standard library's writer."""

import argparse
import collections
import contextlib
import pickle
import random
import struct

import numpy as np
import pytest
import torch

import anyshard
from anyshard._formats.pytorch.allow_list import BUILDERS
from anyshard._formats.pytorch.unpickle import unpickle
from support.foreign import FIXTURES, imported, rewrite_pickle
from support.helpers import assert_same, refused

PLAIN = {
    "numbers": [0, -1, 255, 256, 65536, -(2**31), 2**31, -(2**200), 1.5, float("inf")],
    "text": ["", "é", "x" * 300, b"\x00\xff", b"", b"y" * 300],
    (1, ("a", None)): [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), True, False],
    7: {"long": list(range(1500)), "one": [1], "entry": {1: 2}},
}


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_plain_data(protocol):
    data = pickle.dumps(PLAIN, protocol)
    assert unpickle(data, BUILDERS) == (PLAIN, len(data))


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_objects_stay_inert(tmp_path, path, protocol):
    canary, array = tmp_path / "canary", np.arange(6, dtype=np.uint32).reshape(2, 3).T
    content = {
        "opens": Calls(open, (str(canary), "w")),
        "evaluates": Calls(eval, (f"open({str(canary)!r}, 'w')",)),
        "args": argparse.Namespace(lr=0.5, dtype=torch.bfloat16),
        "milestones": collections.Counter({25: 1}),
        "table": collections.defaultdict(list, a=[1]),
        "set": {3},
        "scalar": np.float32(0.5),
        "array": array,
    }
    torch.save(content, tmp_path / "in.pt", pickle_protocol=protocol)
    values = dict(imported(tmp_path / "in.pt", path).values)
    assert not canary.exists()
    assert_same(values.pop("array"), array)
    assert values.pop("evaluates")["__class__"] == "builtins.eval"
    assert values.pop("opens")["args"] == (str(canary), "w")
    assert values == {
        "args": {
            "__class__": "argparse.Namespace",
            "state": {"lr": 0.5, "dtype": "torch.bfloat16"},
        },
        "milestones": {25: 1},
        "table": {"a": [1]},
        "set": [3],
        "scalar": 0.5,
    }


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_training_state_in_protocol_1(tmp_path, is_zip):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(keep_vars=True), "optim": optimizer.state_dict()}
    for protocol in (1, 2):
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
        torch.save(state | {"tokens": 2**40}, tmp_path / f"{protocol}", **options)
    assert anyshard.diff(tmp_path / "1", tmp_path / "2") == []


def test_an_object_that_holds_itself_is_reported(tmp_path, path):
    loop = [1]
    loop.append(loop)
    torch.save({"loop": loop}, tmp_path / "in.pt")
    with pytest.warns(UserWarning, match="holds itself"):
        assert imported(tmp_path / "in.pt", path).values == {"loop": [1, None]}


def doubled(kind, times):
    value = kind([0])
    for _ in range(times):
        value = kind([value, value])
    return value


def as_key(data):
    return b"\x80\x02}" + data[2:-1] + b"Ns."


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**60), "invalid_source", "cut short"),
        (b"\x80\x02j\xff\xff\xff\x7f.", "invalid_source", "damaged"),
        (b"\x80\x02(ios\nsystem\n.", "invalid_source", "INST"),
        (b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".", "limit_exceeded", "depth"),
        (pickle.dumps(doubled(list, 22), 2), "invalid_source", "expands"),
        (as_key(pickle.dumps(doubled(tuple, 60), 2)), "unsupported_source", "as its key"),
        (as_key(b"\x80\x02)" + b"\x85" * 200_000 + b"."), "unsupported_source", "as its key"),
        (pickle.dumps(Calls(bytearray, (2**40,)), 2), "invalid_source", "bytes"),
    ],
    ids=["length", "memo", "opcode", "deep", "wide", "wide key", "deep key", "allocation"],
)
def test_a_short_pickle_cannot_ask_for_much(tmp_path, path, data, code, words):
    torch.save({}, tmp_path / "in.pt")
    rewrite_pickle(tmp_path / "in.pt", lambda _: data)
    with refused(code, "in.pt", words):
        anyshard.import_checkpoint(tmp_path / "in.pt", path)
    assert not path.exists()


def test_changed_bytes_end_in_an_error_or_in_data():
    data, chance = (
        (FIXTURES / "megatron-tp4/checkpoint/.metadata").read_bytes()[:3000],
        random.Random(0),
    )
    for _ in range(300):
        changed = bytearray(data)
        for _ in range(3):
            changed[chance.randrange(len(changed))] = chance.randrange(256)
        with contextlib.suppress(anyshard.Error):
            assert unpickle(bytes(changed), BUILDERS)[1] <= len(changed)
