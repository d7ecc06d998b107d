"""A run on two ranks is imported and exported, and Megatron-Core resumes it on four."""

import signal
import warnings
from dataclasses import replace

import numpy as np
import pytest

import anyshard
from support.foreign import imported
from support.helpers import assert_same, refused

torch = pytest.importorskip("torch")

from support.megatron_jobs import Job, Setup, megatron_on_cpu  # noqa: E402
from support.torch_ranks import on_ranks  # noqa: E402

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:Megatron does not save")]

BUCKETS, WHOLE = "dp_reshardable", "fully_reshardable"
FP32, MOE = {"dtype": torch.float32}, {"experts": 4}
RESIZED = {
    "buckets, to a pipeline": (Setup(BUCKETS, bucket=900), Setup(BUCKETS, pp=2)),
    "buckets of tensor shards": (Setup(BUCKETS, tp=2), Setup(BUCKETS, bucket=700)),
    "to an optimizer that is not distributed": (Setup(WHOLE), Setup(tp=2, pp=2)),
    "to one that is": (Setup(pp=2), Setup(WHOLE, tp=2)),
    "float32": (Setup(tp=2, **FP32), Setup(pp=2, **FP32)),
    "float32, with no masters to load": (Setup(**FP32), Setup(BUCKETS, tp=2, **FP32)),
    "experts": (Setup(BUCKETS, ep=2, **MOE), Setup(BUCKETS, ep=4, **MOE)),
    "experts, gathered": (Setup(WHOLE, ep=2, **MOE), Setup(BUCKETS, pp=2, **MOE)),
    "experts, spread": (Setup(**MOE), Setup(ep=2, pp=2, **MOE)),
}
ONLY_SAVED = {
    "equal norms": Setup(BUCKETS, lr=1e-5, has_equal_norms=True),
    "equal norms, whole": Setup(WHOLE, lr=1e-5, has_equal_norms=True),
    "shifted": Setup(WHOLE, bucket=900),
}


def train_and_save(rank, folder):
    with megatron_on_cpu():
        for name, setup in ({name: pair[0] for name, pair in RESIZED.items()} | ONLY_SAVED).items():
            (job := Job(setup)).train(range(3))
            job.save(folder / name / "saved", 3)
            if name in RESIZED:
                job.train(range(3, 5))
                job.save(folder / name / "uninterrupted", 5)


def resume(rank, folder):
    rest = {}
    with megatron_on_cpu():
        for name, (_, setup) in RESIZED.items():
            job = Job(replace(setup, lr=0.5))  # The checkpoint's must win.
            state = job.load(folder / name / "export", chained_optim_avoid_prefix=setup.ep == 2)
            job.train(range(state["iteration"], 5))
            job.save(folder / name / "resumed", 5)
            flags = vars(state["args"])
            rest[name] = (
                state["rng_state"],
                flags | {"attention_backend": flags["attention_backend"].name},
            )
    return rest


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    on_ranks(2, train_and_save, folder)
    for name, (before, after) in RESIZED.items():
        own = folder / name
        with warnings.catch_warnings(action="ignore"):
            imported(own / "saved", own / "import")
        mesh = None if (before.ep > 1) == (after.ep > 1) else anyshard.Mesh(ep=after.ep)
        anyshard.export(own / "import", own / "export", to="megatron", mesh=mesh)
    return folder, on_ranks(4, resume, folder)[0]


@pytest.mark.parametrize("name", RESIZED)
def test_the_run_goes_on_as_if_it_had_not_stopped(runs, name):
    folder = runs[0] / name
    expected, resumed = (
        anyshard.open(folder / at, format="auto") for at in ("uninterrupted", "resumed")
    )
    assert sum(info.slot == "exp_avg" for info in expected.tensors.values()) >= 10
    for key in expected.tensors:
        assert_same(resumed.read(key), expected.read(key))
    ours, theirs = resumed.optimizers["optimizer"], expected.optimizers["optimizer"]
    assert ours.state == theirs.state
    for group, saved in zip(ours.groups.values(), theirs.groups.values(), strict=True):
        assert set(group.parameters) == set(saved.parameters)
        for key in ("lr", "weight_decay"):
            assert group.hyperparameters[key] == saved.hyperparameters[key]


def test_flags_and_random_state_come_back_as_themselves(runs):
    (random,), flags = runs[1]["experts"]
    assert torch.equal(random["torch"], torch.arange(9, dtype=torch.uint8))
    assert_same(random["numpy"], np.arange(3, dtype="u4"))
    assert flags == {"params_dtype": torch.bfloat16, "attention_backend": "auto", "signal": 15}
    assert flags["signal"] is signal.SIGTERM


def test_equal_weights_are_not_guessed_at(runs, path):
    with pytest.warns(UserWarning, match="cannot be proved.*equal weights: .*layer_norm"):
        found = imported(runs[0] / "equal norms/saved", path)
    expected = anyshard.open(runs[0] / "equal norms, whole/saved", format="auto")
    slots = {name for name, info in expected.tensors.items() if info.slot}
    assert slots & found.tensors.keys() == {name for name in slots if "layer_norm" not in name}
    for name in slots & found.tensors.keys():
        assert_same(found.read(name), expected.read(name))
    kept = np.concatenate([found.read(name) for name in found.tensors if ".exp_avg[" in name])
    for name in (each for each in slots - found.tensors.keys() if each.endswith("exp_avg")):
        assert np.isin(expected.read(name), kept).all()
    with refused("invalid_argument", "its parameter is not known"):
        anyshard.export(path, path.parent / "export", to="megatron")


def test_the_state_that_it_shifts_after_a_padded_bucket_is_refused(runs, path):
    with refused("corrupt", "master copies are not their weights"):
        imported(runs[0] / "shifted/saved", path)
