"""A program that was written for a library has no code for a daemon that goes away during a run."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from tensord import compat
from tensord._runs.runner import Runner
from tests.support.delegates import negation
from tests.support.engine.variables import store_and_apply
from tests.support.processes import freeze
from tests.support.subjects import dense, onnx_dense, sample

pytestmark = pytest.mark.system


@pytest.fixture
def daemon(start_daemon, monkeypatch):
    for runtime in ("ai_edge_litert", "onnxruntime"):
        pytest.importorskip(runtime)
    daemon = start_daemon()
    monkeypatch.setenv("TENSORD_RUNTIME_DIR", str(daemon.runtime_dir))
    return daemon


@pytest.fixture
def lose_next_run(daemon, monkeypatch):
    """The worker is frozen just before the run is sent, so it cannot answer before `end` has ended it."""

    def arrange(end):
        exchange, worker = Runner.exchange, daemon.worker()

        def lost(*arguments):
            monkeypatch.setattr(Runner, "exchange", exchange)
            freeze(worker.pid)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(end)
                return exchange(*arguments)

        monkeypatch.setattr(Runner, "exchange", lost)

    return arrange


def test_a_run_that_is_lost_is_repeated(daemon, lose_next_run):
    interpreter = compat.Interpreter(model_content=negation(2))
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.float32([1, 2]))
    lose_next_run(daemon.worker().kill)
    interpreter.invoke()
    assert interpreter.get_tensor(1).tolist() == [-1, -2]

    session, x = compat.InferenceSession(onnx_dense()), sample(1, "float32")
    lose_next_run(lambda: daemon.restart(signal.SIGKILL))
    np.testing.assert_allclose(session.run(None, {"x": x})[0], dense(x), atol=1e-4)


def test_lost_state_is_never_hidden(daemon, lose_next_run):
    store = compat.Interpreter(model_content=store_and_apply()).get_signature_runner("store")
    inputs = dict.fromkeys(store.get_input_details(), np.int32([5, 7]))
    store(**inputs)
    lose_next_run(daemon.worker().kill)
    with pytest.raises(RuntimeError) as failure:
        store(**inputs)
    assert isinstance(failure.value.__cause__, tensord.StateLostError)
