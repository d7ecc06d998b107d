"""A Trainer's run in DeepSpeed goes on in DeepSpeed on other ranks, and without DeepSpeed."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

import anyshard
from support import deepspeed_trainer as jobs
from support.foreign import imported
from support.helpers import assert_same
from support.hugging_face_jobs import alone_and_offline  # noqa: F401

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


@pytest.fixture(scope="module")
def train():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
        yield lambda *job: server.submit(jobs.run, *job).result()


def assert_close(found, expected):
    """A step moves a weight by about 0.005. Other ranks add their gradients in another order."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("stage", "has_adapter"), [(2, False), (3, False), (2, True)])
def test_it_goes_on(train, tmp_path, path, stage, has_adapter):
    from anyshard.integrations.transformers import Trainer

    expected = train(2, stage, has_adapter, run := tmp_path / "run", None)
    last = imported(run, tmp_path / "last")
    assert last.values["step"] == last.values["scheduler"]["last_epoch"] == 4
    for name, tensor in expected.items():
        assert_same(last.read(name), tensor)

    anyshard.export(run, tmp_path / "model", to="huggingface")
    files = {"adapter_config.json", "adapter_model.safetensors"} if has_adapter else {"config.json"}
    assert files <= {file.name for file in (tmp_path / "model").iterdir()}

    imported(run / "checkpoint-2", path)
    ours = jobs.trainer_of(Trainer, 1, has_adapter, tmp_path / "ours", use_cpu=True)
    ours.train(str(path))
    assert_close(jobs.trained_weights(ours.model), expected)

    anyshard.export(path, back := tmp_path / "back", to="deepspeed-universal")
    for name in ("trainer_state.json", "scheduler.pt"):
        shutil.copy(run / "checkpoint-2" / name, back)
    assert_close(train(3, stage, has_adapter, tmp_path / "on", str(back)), expected)
