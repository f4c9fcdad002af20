import pytest

from tests.daemon.bridges.kserve.calls import PATIENT, await_models, write_models
from tests.support import fake
from tests.support.bridges import Bridge
from tests.support.daemon import Daemon


@pytest.fixture(scope="module")
def gates(tmp_path_factory):
    return fake.Journal(tmp_path_factory.mktemp("gates") / "journal")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, gates):
    config = write_models(
        tmp_path_factory.mktemp("models"),
        echo=fake.model(commands=False, add=1),
        rows=fake.model(shape=(-1, 2), dtype="float32", commands=False),
        counter=fake.model(commands=False, stateful=True),
        obedient=fake.model(journal=gates),
        broken=b"junk",
    )
    with Daemon(f"[service]\nthreads = 1\npriority_floor = 0\n{config}") as started:
        await_models(started)
        yield started


@pytest.fixture(scope="module")
def bridge(daemon):
    with Bridge(daemon, "kserve", "--shared-memory", "--max-body-mib", 1, prelude=PATIENT) as started:
        yield started


@pytest.fixture
def client(bridge):
    with pytest.importorskip("tritonclient.http").InferenceServerClient(bridge.address) as connected:
        yield connected
        connected.unregister_system_shared_memory()
