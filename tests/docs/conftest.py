import pytest

from xpufuse.capture import capture


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """In an empty folder, and with a failed capture as an error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setitem(capture.CONFIG, "suppress_errors", False)
