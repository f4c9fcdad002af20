import pytest


@pytest.fixture
def found(shared_daemon, monkeypatch):
    """The stand-ins of this process find the shared daemon."""
    monkeypatch.setenv("TENSORD_RUNTIME_DIR", str(shared_daemon.runtime_dir))
