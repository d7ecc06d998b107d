"""Published models through import, three reshards and export. `make test-models` runs these."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import anyshard
from support.helpers import REPOSITORY
from support.stock_readers import check_stored_arrays

pytestmark = pytest.mark.download


@pytest.mark.parametrize(
    ("model", "rules"),
    [("openai-community/gpt2", "gpt2"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama")],
)
def test_a_model_comes_back_bit_for_bit(cli, tmp_path, model, rules):
    from huggingface_hub import hf_hub_download

    file = hf_hub_download(model, "model.safetensors")
    original = load_file(file)
    steps = {
        "rows": ["--world-size", 8, "--layout", "fsdp2"],
        "grid": [
            "--mesh",
            "dp=3,tp=2",
            "--layout",
            REPOSITORY / f"refimpl/examples/rules/{rules}.json",
        ],
        "flat": ["--world-size", 5, "--layout", "flat"],
    }
    source = tmp_path / "one"
    cli("import", file, source)
    assert check_stored_arrays(source) == 2
    for name, arguments in steps.items():
        assert cli("reshard", source, tmp_path / name, *arguments).stderr == ""
        shutil.rmtree(source)
        source = tmp_path / name
        assert check_stored_arrays(source) == 2 * anyshard.open(source).world_size
        if (name, rules) == ("grid", "gpt2"):
            check_fused_attention(source, original["h.0.attn.c_attn.weight"])

    cli("export", source, tmp_path / "out.safetensors", "--to", "safetensors")
    cli("diff", file, tmp_path / "out.safetensors")
    exported = load_file(tmp_path / "out.safetensors")
    assert exported.keys() == original.keys()
    for name, tensor in original.items():
        assert (exported[name].dtype, exported[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(exported[name].view(torch.uint8), tensor.view(torch.uint8))


def check_fused_attention(path, whole):
    """Rank 3 is dp=1, tp=1: the middle rows of the second half of each of Q, K and V."""
    name, checkpoint = "h.0.attn.c_attn.weight", anyshard.open(path)
    held = checkpoint.read(name, layout=checkpoint.tensors[name].layout, rank=3)
    expected = torch.cat([each.chunk(2, 1)[1] for each in whole.chunk(3, 1)], 1).chunk(3)[1]
    assert torch.equal(torch.from_numpy(held), expected)
