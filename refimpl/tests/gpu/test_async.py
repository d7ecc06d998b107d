"""Background saves of state that is on the GPU."""

import pytest

import anyshard
from helpers import arange, assert_same


def test_an_async_save_keeps_the_values_of_its_call(gpu, path):
    whole = arange(1500, 2000)
    state = {"w": gpu.put(whole), "t": gpu.put(whole[:9]).T}
    pending = anyshard.AsyncSaver().save(path, state, fsync=False, threads=1)
    anyshard.load_arrays(state, {"w": -whole, "t": gpu.put(-whole[:9].T)})
    pending.wait()
    assert_same(gpu.get(state["w"]), -whole)
    assert_same(gpu.get(state["t"]), -whole[:9].T)
    anyshard.open(path).load_into(state, atomic=True)
    assert_same(gpu.get(state["w"]), whole)
    assert_same(gpu.get(state["t"]), whole[:9].T)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pytorch_job_resumes(device, path):
    """The run on the host only rehearses this test."""
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    from anyshard.torch import load, save_async

    def new_job():
        model = torch.nn.Linear(300, 200, device=device, dtype=torch.bfloat16)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def step(job):
        for parameter in job["model"].parameters():
            parameter.grad = parameter.detach().sin()
        job["optimizer"].step()

    first, second = new_job(), new_job()
    step(first)
    pending = save_async(path, first)
    step(first)
    pending.wait()
    load(path, second)
    step(second)
    assert torch.equal(first["model"].weight, second["model"].weight)
