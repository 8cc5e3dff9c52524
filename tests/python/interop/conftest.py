from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

import tensord
from support import Daemon


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real language model in bf16."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for name in ["config.json", "generation_config.json"]:
        hf_hub_download(model, name)
    return Path(hf_hub_download(model, "model.safetensors")).parent


@pytest.fixture(scope="session")
def minilm():
    """The folder of a real sentence-transformers model."""
    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    return Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted))


@pytest.fixture
def daemon(root, smollm, minilm, monkeypatch):
    """Serves the real models too."""
    with Daemon(root, smollm, minilm) as running:
        monkeypatch.setenv("TENSORD_ENDPOINT", running.endpoints["unix"])
        yield running


@pytest.fixture
def moved(monkeypatch):
    """The sizes of what was private first, and was then shared by its content."""
    sizes, share = [], tensord.Client._share

    def note(client, blocks, *rest):
        sizes.extend(size for _, size in blocks)
        return share(client, blocks, *rest)

    monkeypatch.setattr(tensord.Client, "_share", note)
    return sizes
