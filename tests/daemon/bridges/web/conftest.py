import pytest

from tests.support import spots
from tests.support.bridges import serving
from tests.support.daemon import Daemon
from tests.support.subjects import tflite_dense
from tests.support.web import WebBridge, parcel_models

CAMERAS = """
[cameras.door]
source = "program"
model = "parcels"
lines.gate = [[0.5, 0.0], [0.5, 1.0]]
[cameras.plain]
source = "program"
[cameras.reader]
source = "program"
model = "digits"
[cameras.map]
source = "program"
model = "patches"
[cameras.private]
source = "program"
group = 54321
"""


@pytest.fixture(scope="session")
def watched_daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    (folder / "dense.tflite").write_bytes(tflite_dense("int8"))
    with Daemon(
        parcel_models(folder) + spots.served(folder) + serving(dense=folder / "dense.tflite") + CAMERAS
    ) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def bridge(watched_daemon):
    with WebBridge(watched_daemon, "--rate=1000", "--allow-host=Board.example") as started:
        yield started
        assert started.token not in started.log() and started.token.encode().hex() not in started.log()
