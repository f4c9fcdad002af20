import pytest


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr("tensord_daemon.quantize.running._TIMING_SECONDS", 0)
