"""What a worker and its daemon hold, as the kernel counts it."""

import contextlib
import os

import numpy as np
import psutil
import pytest

import tensord
from tensord_drivers import QuantParams
from tensord_drivers.model.description import Tensor
from tests.support.daemon import Daemon
from tests.support.drivers import open_driver
from tests.support.subjects import constant, onnx_model, tflite_model
from tests.support.waiting import wait_until

MIB = 1 << 20
WIDTH = 4096


@pytest.fixture(scope="module")
def daemon():
    with Daemon("[service]\nthreads = 2\n[limits.client]\nshared_memory = '64MiB'") as daemon:
        yield daemon


def anonymous(process):
    memory = process.memory_info()
    return memory.rss - memory.shared


def wide_onnx():
    """Both models widen each row of the input to WIDTH elements, and narrow it again."""
    weights = {"up": np.ones((1, WIDTH), np.float32), "down": np.ones((WIDTH, 1), np.float32) / WIDTH}
    text = "(float[N, 1] x) => (float[N, 1] y) { wide = MatMul(x, up) y = MatMul(wide, down) }"
    return onnx_model(text, **weights).SerializeToString()


def wide_tflite():
    unit = QuantParams((1.0,), (0,))
    x, wide, y = (Tensor(dtype="int8", shape=(-1, n), quantization=unit) for n in (1, WIDTH, 1))
    up = constant(np.ones((WIDTH, 1), np.int8), unit)
    down = constant(np.ones((1, WIDTH), np.int8), QuantParams((1 / WIDTH,), (0,)))
    operations = [("FULLY_CONNECTED", [0, 1, -1], [2]), ("FULLY_CONNECTED", [2, 3, -1], [4])]
    return tflite_model([x, up, wide, down, y], operations, (0,), (4,))


@pytest.mark.parametrize(
    ("device", "build", "what_goes"),
    [
        ("onnxruntime", wide_onnx, "executor"),
        ("openvino", wide_onnx, "executor"),
        ("litert", wide_tflite, "executor"),
        ("litert", wide_tflite, "shape"),
    ],
)
@pytest.mark.system
def test_working_memory_goes_back(daemon, device, build, what_goes):
    open_driver(device)
    with daemon.connect() as runtime:
        model = runtime.compile(build(), device=device)
        dtype = model.input().dtype

        def run(executor, rows):
            executor.set_input(0, np.ones((rows, 1), dtype))
            executor.run(timeout=60)
            assert (executor.get_output() == 1).all()

        staying, growing = model.create_executor(), model.create_executor()
        run(staying, 2)
        worker = daemon.worker()
        before = anonymous(worker)
        run(growing, 28 * MIB // (WIDTH * dtype.itemsize))
        assert anonymous(worker) > before + 24 * MIB
        if what_goes == "executor":
            growing.close()
        else:
            run(growing, 2)
        wait_until(lambda: anonymous(worker) < before + 6 * MIB)
        run(staying, 3)


def unswappable(daemon):
    """The anonymous memory and the memory files of the supervisor, the worker and this client."""
    processes, files = [psutil.Process(daemon.process.pid), daemon.worker()], {}
    for pid in (os.getpid(), *(process.pid for process in processes)):
        for entry in os.scandir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if "memfd:" in os.readlink(entry):  # noqa: PTH115
                    files[entry.stat().st_ino] = entry.stat().st_size
    return sum(map(anonymous, processes)) + sum(files.values())


def test_a_large_onnx_model_is_in_memory_once_and_outlives_its_daemon(daemon):
    open_driver("onnxruntime")
    weights = {f"w{n}": np.eye(1024, dtype=np.float32) * (n + 1) for n in range(4)}
    steps = " ".join(f"t{n + 1} = MatMul(t{n}, w{n})" for n in range(4))
    source = onnx_model(
        f"(float[N, 1024] t0) => (float[N, 1024] t4) {{ {steps} }}", **weights
    ).SerializeToString()
    x = np.ones((1, 1024), np.float32)
    most = (1.3 if daemon.has_disk else 2.3) * len(source)
    with daemon.connect(timeout=60) as runtime:
        runtime.compile(wide_onnx(), device="onnxruntime")(np.ones((1, 1), np.float32))
        before, charged = unswappable(daemon), daemon.used("model_memory")
        model = runtime.compile(source)  # After a refusal by native, whose error must not hold the file.
        executor = model.create_executor()
        assert (model(x)[0] == 24).all()
        wait_until(lambda: unswappable(daemon) - before < most)
        assert daemon.used("model_memory") - charged < most
        assert len(model.export()) > 2 * len(source)
        executor.set_input(0, np.ones((3, 1024), np.float32))
        assert executor.flops == 2 * 3 * 4 * 1024**2

        for outage in (daemon.kill_worker, daemon.restart):
            outage()
            assert (model(x)[0] == 24).all()
            wait_until(lambda: unswappable(daemon) - before < most)


def test_outputs_that_their_client_has_no_room_for_do_not_pile_up_in_the_worker(daemon):
    open_driver("onnxruntime")
    text = "(int64[1] length) => (uint8[N] y) { y = Expand(one, length) }"
    with daemon.connect() as runtime:
        model = runtime.compile(onnx_model(text, one=np.uint8([1])).SerializeToString(), device="onnxruntime")
        executors = [model.create_executor() for _ in range(8)]
        before = anonymous(daemon.worker())
        with runtime.allocate_memory(32 * MIB):
            for executor in executors:
                executor.set_input(0, np.array([40 * MIB]))
                with pytest.raises(tensord.BudgetExceededError, match="shared_memory"):
                    executor.run()
        # One output waits, and the heap keeps two more for reuse.
        assert anonymous(daemon.worker()) - before < 4 * 40 * MIB
        executors[0].run()
        assert executors[0].get_output(0).all()
