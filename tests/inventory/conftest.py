import pytest

from inventory import probe


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The folder that the probe takes for `/`."""
    monkeypatch.setattr(probe, "ROOT", tmp_path)
    return tmp_path
