import pytest
from huggingface_hub import constants
from inference.mock_model_hub import TOKEN, ModelHub


@pytest.fixture
def hub(monkeypatch):
    server = ModelHub()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)  # The client reads HF_ENDPOINT when it is imported.
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", "no-token")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield server
    server.shutdown()
