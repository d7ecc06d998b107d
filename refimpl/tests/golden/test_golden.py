"""Checkpoints of a frozen format always load. See README.md before changing anything here."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import anyshard
from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.content import entry
from anyshard_conformance.generate.kit import flat_rows
from anyshard_conformance.reference import Reference
from anyshard_conformance.session import Session
from support.helpers import arange, assert_same, files_under

HERE = Path(__file__).parent
PINS = {
    "1.0/base": "36bdbc48e353909e5fcce74f3a9b8b34b89310ec73087cb7798c9a43d6612372",
    "1.0/blosc": "efe75a3558cc9ee9ebab99034991c73d5ffccc3f7e0c9376a491ca34a5008135",
    "1.0/buffers": "a2262c6248e8525f6a0695486f985c8a606b73ed4aa0625bbc5e14d08755a25b",
    "1.0/delta": "1d0823cdf82fe68cb6e964c6a451e254bf67a800ac0e11a26f0b7346c718afa1",
    "1.0/dtypes": "1300995633ce2c7e67bfc88086d29986b1c13358fa03d0cf6962d6e28eaabf4d",
    "1.0/other-writer": "7ed4ecd798833c19a07debef4bdc1bd85324519a571bfdf7ac56d87ed08cacbf",
    "1.0/overwritten": "1e6d8b56e3620fa4e8933874c31ba4ca4e63f6dabc12ea857926fd3f8fb096c7",
    "1.0/pytorch": "04c997c2dd6b87e67e14fb52f2c9742d834db3f4fe2ee025f8de0aff2e633916",
    "1.0/quantized": "8785b3c25e0e3f8c3c2499b6c9cfe893e62905603c49cce0aad42b0cef3e356b",
    "1.0/regions": "277f1bd4ef1951c7d072e4850ff1ae914f023cd7a107c91987243fe327f55c0e",
    "1.0/rows": "b1670b056f70f73d52d5033ec1867410229a8ba5246c3d17de405f72535e1788",
    "1.0/steps": "66be0a063eced2941c4227c8c86df588c3bc809c48343c7c42d8aaed0d84c643",
    "1.0/training": "9592a861daa19abbb604291553f67d1d78cf2c180ad74ab87410abab0c21d862",
    "1.0/values": "601970af4a3ee5a0ea3ed3a51954578ff9e9938506e06add508b76e573849bbf",
    "1.0/zstd": "576f12d892ad1d99ffff17a1758e7c8aeab610a87344bc07ce1ee78ca7a9fb17",
    "1.1/step-0": "54197f61010b07557a02ac94f26a0f7c92c9d6bac86e929d69769bed92fd476e",
    "1.1/step-1": "58f6dc1379bd4e3e84315f1e4ea8b5b28121e76bad637122f4f3fb6d2f0758cf",
    "1.1/step-2": "24d219f244f184c32697b50c95da6de0d61a116ce6a3222fd0c0db35b8117919",
    "1.1/step-3": "dc8bc7305fac9fd44136db64bb6b17da0a824eeb1ddcc7631a0f5bf22d55b4ed",
    "1.1/step-4": "7090967c17fa00fc5683a5ce597f782fb53eba45a25eeda7a12da90ae7df4f7f",
}


def digest_of(name):
    """Of a checkpoint's keys and bytes, and of what it must read as."""
    files = {key.as_posix(): data for key, data in files_under(HERE / name).items()}
    listing = [(key, hashlib.sha256(data).hexdigest()) for key, data in sorted(files.items())]
    expected = (HERE / f"{name}.json").read_bytes()
    return hashlib.sha256(json.dumps(listing).encode() + expected).hexdigest()


def golden(name):
    return str(HERE / name), json.loads((HERE / f"{name}.json").read_bytes())


def check(*taken):
    """Raises unless each reply, and each checkpoint written, is the one in its step."""
    with Session(Reference(), Case("golden", "", "full", []), quick=True) as session:
        session.take(*taken)


def test_none_has_changed_or_gone():
    names = {file.relative_to(HERE).as_posix() for file in HERE.glob("[0-9]*/*")}
    assert {name: digest_of(name) for name in {x.removesuffix(".json") for x in names}} == PINS


@pytest.mark.parametrize("name", PINS)
def test_it_verifies_and_reads_as_it_was_saved(name):
    path, content = golden(name)
    check(
        steps.request("validate", path),
        steps.describe(content, path),
        *steps.read_all(content, path),
        *steps.load_all(content, path),
    )


@pytest.mark.parametrize("name", PINS)
def test_it_reshards(name):
    path, content = golden(name)
    if name.startswith("1.1/"):  # A chain's result stands alone.
        whole = [
            entry(tensor) | {key: tensor[key] for key in ("layout", "data") if key in tensor}
            for tensor in content["tensors"]
        ]
        content |= {"tensors": whole}
    flat = [
        tensor if tensor.get("inherited") else tensor | {"layout": flat_rows(3)}
        for tensor in content["tensors"]
    ]
    target = content | {"world_size": 3, "tensors": flat}
    check(
        # Keeping the layouts shows that every step and option of them was read.
        steps.request("reshard", path, destination="same", world_size=content["world_size"]),
        steps.inspect(content, "same"),
        steps.reshard(target, path, "flat"),
        steps.inspect(target, "flat"),
    )


@pytest.mark.parametrize("name", [name for name in PINS if name.startswith("1.1/")])
def test_the_suite_s_decoder_reads_each_link_as_it_was_saved(name):
    path, content = golden(name)
    check(steps.inspect(content, path, replica_crcs=True))


def test_values_come_back_as_these_python_objects():
    """The other tests compare JSON, which a change to both the parser and the writer would pass."""
    checkpoint = anyshard.open(HERE / "1.0/rows")
    milestones, rates = {25: 1, "25": [2, (3, {})]}, [[0.1], {"a.b": {"c": None}}]
    expected = {"scheduler": {"milestones": milestones, "lr": rates}, "step": 2**70}
    assert repr(dict(checkpoint.values)) == repr(expected)
    assert checkpoint.rank_values(1, 2) == {"cursor": [1, {"epoch": 3}]}
    assert_same(checkpoint.read("layers.0/w"), arange(5, 3, dtype="bfloat16"))

    values = anyshard.open(HERE / "1.0/values").values
    assert repr(values["floats"]) == "[0.0, -0.0, 1.0, 5e-324, -inf, nan]"
    assert values["others"] == (None, True, "", "é\0", b"\0\1\xff", ())
    assert_same(values["matrix"], arange(2, 3, dtype="uint8"))


def test_it_can_be_collected_and_replaced(path):
    source, content = golden("1.0/overwritten")
    shutil.copytree(source, path)
    anyshard.gc(path, min_age=0)
    assert {file.name for file in path.iterdir()} == {"zarr.json", anyshard.open(source).id}
    check(*steps.read_all(content, str(path)))
    save_id = anyshard.save(path, {}, overwrite=True, fsync=False)
    assert {file.name for file in path.iterdir()} == {"zarr.json", save_id}
