import pytest


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """PEFT and its imports look things up on the Hub."""
    if not request.node.get_closest_marker("download"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def hub(tmp_path):
    """Where a folder that transformers writes can go."""
    return tmp_path / "hub"


@pytest.fixture
def out(tmp_path):
    """Where an export can go."""
    return tmp_path / "out"
