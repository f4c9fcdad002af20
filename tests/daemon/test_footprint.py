"""What the processes that stay import and hold. Every module costs them memory for as long as they live."""

import numpy as np
import psutil
import pytest

from tensord_shm.specs import QuantParams
from tests.support import spots
from tests.support.clips import write_clip
from tests.support.drivers import assert_same
from tests.support.engine.case import Case
from tests.support.processes import open_files
from tests.support.waiting import wait_until

NEEDED_BY_NONE = {
    *("difflib", "email", "importlib.metadata", "ssl"),
    *("PIL", "cffi", "flatbuffers", "prometheus_client", "pycparser", "rich", "tflite", "yaml", "zmq"),
    *("tensord_drivers.formats", "tensord_drivers.model", "tensord_daemon.worker.trials"),
}
OPENSSL = {"hashlib"} if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else set()
"""numpy 1 imports it by itself, for its random numbers."""

NOTE_IMPORTS = """
import os, sys

class Witness:
    @staticmethod
    def find_spec(name, *_):
        with open(os.path.join(os.path.dirname(__file__), str(os.getpid())), "a") as file:
            print(name, file=file)

sys.meta_path.insert(0, Witness)
"""


@pytest.fixture
def start_watched(start_daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NOTE_IMPORTS)
    return lambda config="": start_daemon(config, env={"PYTHONPATH": str(tmp_path)})


@pytest.fixture
def imported_by(tmp_path):
    return lambda process: set((tmp_path / str(process.pid)).read_text().split())


def wide_layer(channels=1100):
    """A file of 1 KiB for each channel."""
    case, unit = Case(0), QuantParams((1.0,), (0,))
    weights = case.constant(case.rng.integers(-127, 128, (channels, 1024), np.int8), unit)
    bias = case.constant(np.zeros(channels, np.int32), QuantParams((1.0,), (0,), 32))
    case.apply(
        "FULLY_CONNECTED",
        [case.input("int8", (1, 1024), unit), weights, bias],
        "int8",
        QuantParams((4000.0,), (0,)),
    )
    return case


def files_in_ram(*processes):
    """The sizes of the large ones."""
    files = [file for each in processes for name, file in open_files(each.pid) if "memfd:tensord" in name]
    return list({file.st_ino: file.st_size for file in files if file.st_size > 1 << 20}.values())


def test_a_quantized_model_is_served_with_no_compiler_no_numpy_and_one_copy_of_its_weights(
    start_watched, imported_by
):
    daemon, case = start_watched(), wide_layer()
    model = daemon.connect(timeout=60).compile(case.model, device="native")
    for outage in (lambda: None, daemon.kill_worker, daemon.restart):
        outage()
        assert_same(model(*case.inputs), case.expected())
        supervisor, worker = daemon.process, daemon.worker()
        assert imported_by(supervisor) & {*NEEDED_BY_NONE, "numpy", "tensord", "tensord_drivers"} == set()
        assert "tensord_drivers.runtimes.native.saved" in imported_by(worker)
        assert (
            imported_by(worker) & {*NEEDED_BY_NONE, "asyncio", "hashlib", "numpy", "shutil", "tensord"}
            == set()
        )
        wait_until(
            lambda: len(files_in_ram(daemon.process, daemon.worker())) == (1 if daemon.has_disk else 2)
        )


def test_the_weights_of_a_small_model_count_once(runtime, tmp_path):
    (path := tmp_path / "small.tflite").write_bytes(wide_layer(256).model)
    executor = runtime.compile(path, device="native").create_executor()
    [charged] = [model.memory_bytes for model in runtime.status().models if model.name == path.name]
    assert charged - path.stat().st_size == pytest.approx(executor.memory_usage, rel=0.2)


def test_the_camera_process_imports_no_runtime_and_no_openssl(start_watched, imported_by, tmp_path):
    pytest.importorskip("av")
    write_clip(tmp_path / "clip.mp4", [0, 100, 200])
    camera = f'[cameras.door]\nsource = "{tmp_path}/clip.mp4"\nloop = true\nmodel = "spots"\n'
    daemon = start_watched(camera + spots.served(tmp_path))
    wait_until(lambda: daemon.status().cameras[0].results)
    process = psutil.Process(daemon.status().cameras[0].pid)
    assert "av" in imported_by(process)
    assert imported_by(process) & {*NEEDED_BY_NONE, *OPENSSL, "tensord_drivers"} == set()
