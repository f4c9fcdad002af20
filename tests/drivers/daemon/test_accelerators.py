"""Devices made by the configuration, on the stand-in accelerator."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from tensord_daemon.supervisor.blame import STRIKES
from tensord_drivers.formats.tflite.foreign_operators import what_it_needs
from tests.support import fake
from tests.support.delegates import build_delegate, negation
from tests.support.drivers import open_driver
from tests.support.needs import ROOT
from tests.support.subjects import dense, sample, tflite_dense
from tests.support.waiting import wait_until

CLIENT = """
import sys
import numpy as np
import tensord
from tensord_daemon.supervisor.blame import STRIKES
from tests.support.delegates import negation
from tests.support.subjects import dense, sample, tflite_dense

number = int(sys.argv[1])
model, before = (negation(48), np.ravel) if number % 2 else (tflite_dense(batch=1, then="NEG"), dense)
with tensord.connect() as runtime:
    compiled = runtime.compile(model, device="stick")
    print("ready", flush=True)
    input()
    for step in range(200):
        x = sample(1000 * number + step, "float32")
        assert np.array_equal(compiled(x.reshape(compiled.input().shape))[0], 0.5 - before(x))
"""


@pytest.fixture
def configure(tmp_path):
    """The accelerator is plugged in while the file "device" exists."""
    open_driver("litert")

    def configuration(more="", variant="ACCELERATOR"):
        return f"""
            [devices.stick]
            driver = "litert"
            target = "{build_delegate(tmp_path, variant)}"
            options = {{ device = "{tmp_path / "device"}", offset = 0.5 }}
            {more}
        """

    return configuration


def stick(runtime):
    return next(device for device in runtime.devices() if device.name == "stick")


def test_four_processes_with_two_models_share_an_accelerator_that_admits_one(
    start_daemon, configure, tmp_path
):
    (tmp_path / "device").touch()
    daemon = start_daemon(configure())
    clients = [daemon.python(CLIENT, number) for number in range(4)]
    assert [client.stdout.readline() for client in clients] == ["ready\n"] * 4
    assert len(daemon.status().models) == 2
    for client in clients:
        print(file=client.stdin, flush=True)
    for client in clients:
        client.communicate(timeout=100)
    assert [client.returncode for client in clients] == [0] * 4
    assert (tmp_path / "device").read_text().split() == [str(daemon.worker("stick").pid)]


def test_an_unplugged_accelerator_is_reported_and_picked_up_when_it_returns(
    start_daemon, configure, tmp_path
):
    runtime = start_daemon(configure()).connect()
    with pytest.raises(tensord.DeviceUnavailableError, match="no accelerator is plugged in"):
        runtime.compile(negation(2), device="stick")
    (tmp_path / "device").touch()
    wait_until(lambda: stick(runtime).available)
    assert runtime.compile(negation(2), device="stick")(np.float32([1, 2]))[0].tolist() == [-0.5, -1.5]


def test_an_accelerator_that_is_unplugged_in_use_is_opened_again(start_daemon, configure, tmp_path):
    (tmp_path / "device").touch()
    runtime = start_daemon(configure()).connect()
    model, x = runtime.compile(negation(2), device="stick"), np.float32([1, 2])
    assert model(x)[0].tolist() == [-0.5, -1.5]
    (tmp_path / "device").unlink()
    lost = tensord.DeviceUnavailableError, tensord.WorkerLostError  # The worker's last reply races its end.
    with pytest.raises(lost):
        model(x)
    (tmp_path / "device").touch()

    def results():
        with contextlib.suppress(*lost):
            return model(x)

    assert wait_until(results)[0].tolist() == [-0.5, -1.5]


def test_a_fallback_to_the_cpu_is_a_warning_and_shows_in_the_status(start_daemon, configure):
    runtime = start_daemon(configure("cpu_fallback = true")).connect()
    with pytest.warns(match="running on the CPU.*no accelerator is plugged in"):
        model = runtime.compile(negation(2), device="stick")
    assert model(np.float32([1, 2]))[0].tolist() == [-1, -2]
    assert [status.on_fallback for status in runtime.status().models] == [True]


@pytest.mark.parametrize("variant", ["ABORT_ON_LOAD", "ABORT_ON_USE"])
def test_a_delegate_that_aborts_fails_its_probe_and_harms_no_other_device(
    start_daemon, configure, tmp_path, variant
):
    (tmp_path / "device").touch()
    runtime = start_daemon(configure(variant=variant)).connect()
    model = runtime.compile(tflite_dense(), device="litert")
    with pytest.raises(tensord.DeviceUnavailableError, match=r"libabort.*signal 6.*built for"):
        runtime.compile(negation(2), device="stick")
    x = sample(0, "float32")
    assert np.array_equal(model(x)[0], dense(x))


def test_the_documented_boards_are_a_valid_configuration(start_daemon):
    [boards] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/reference/devices.md").read_text(), re.DOTALL)
    open_driver("litert")
    runtime = start_daemon(boards).connect()
    with pytest.raises(tensord.DeviceUnavailableError, match=r"libedgetpu\.so\.1"):
        runtime.compile(negation(2), device="coral")


def test_models_come_and_go_beside_runs_without_two_threads_in_the_delegate(
    start_daemon, configure, tmp_path
):
    (tmp_path / "device").touch()
    daemon = start_daemon(configure().replace("offset = 0.5", "offset = 0.5, delay_ms = 10"))
    steady, finished = daemon.connect().compile(negation(2), device="stick"), threading.Event()

    def keep_running():
        while not finished.is_set():
            assert steady(np.float32([1, 2]))[0].tolist() == [-0.5, -1.5]

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        running = pool.submit(keep_running)
        stack.callback(finished.set)
        for size in (1, 3, 4):
            with daemon.connect() as runtime:
                assert (
                    runtime.compile(negation(size), device="stick")(np.zeros(size, "f"))[0].sum() == size / 2
                )
    running.result()
    assert not any(worker.restarts for worker in daemon.status().workers)


def test_two_coral_sticks_are_two_devices_although_opening_one_renumbers_them(start_daemon, tmp_path):
    open_driver("litert")
    library, ports = build_delegate(tmp_path, "EDGETPU"), [tmp_path / "usb-1", tmp_path / "usb-2"]
    for port in ports:
        port.touch()
    tables = (
        f'[devices.{name}]\ndriver = "litert"\ntarget = "{library}"\n'
        f'options = {{ device = "{stick}", offset = {offset} }}\n'
        for name, stick, offset in [("a", "usb", 1), ("b", "usb:1", 2), ("c", ports[0], 3), ("d", "usb:2", 4)]
    )
    daemon = start_daemon("".join(tables), env={"STICKS": str(tmp_path / "usb-*")})
    runtime = daemon.connect()
    for size, (name, offset) in enumerate([("a", 1), ("b", 2), ("a", 1)], 1):
        assert (
            runtime.compile(negation(size), device=name)(np.zeros(size, "f"))[0].tolist() == [offset] * size
        )
    assert [port.read_text().split() for port in ports] == [[str(daemon.worker(name).pid)] for name in "ab"]
    with pytest.raises(tensord.DeviceUnavailableError, match=r"cannot open the Edge TPU at .*usb-1"):
        runtime.compile(negation(2), device="c")
    with pytest.raises(tensord.DeviceUnavailableError, match=r"no Edge TPU 'usb:2'.*usb-1.*usb-2"):
        runtime.compile(negation(2), device="d")


@pytest.mark.system
def test_a_corals_usb_errors_are_never_blamed_on_a_model_that_is_being_loaded(start_daemon, tmp_path):
    open_driver("litert")
    port, brownout, x = tmp_path / "usb-1", tmp_path / "brownout", np.float32([1, 2])
    port.touch()
    brownout.touch()
    (tmp_path / "door.tflite").write_bytes(negation(2))
    configuration = f"""
        [devices.coral]
        driver = "litert"
        target = "{build_delegate(tmp_path, "EDGETPU")}"
        options = {{ brownout = "{brownout}" }}
        [models.door]
        model_path = "{tmp_path}/door.tflite"
        device = "coral"
    """
    daemon = start_daemon(configuration, env={"STICKS": str(port)})
    runtime = daemon.connect()

    def worker():
        return next((worker for worker in daemon.status().workers if worker.name == "coral"), None)

    def results():
        with contextlib.suppress(tensord.WorkerLostError):
            return runtime.open("door")(x)

    def recover_after(deaths):
        wait_until(lambda: worker() and worker().restarts >= deaths)
        brownout.unlink()
        assert wait_until(results)[0].tolist() == [-1, -2]

    # First its trial meets the errors, and once it is served, the loads in each new worker do.
    recover_after(1)
    brownout.touch()
    assert results() is None
    recover_after(worker().restarts + STRIKES + 1)
    assert "power supply" in worker().last_death and "strike" not in daemon.log()


def test_a_model_for_another_accelerator_is_told_which(start_daemon, configure, tmp_path):
    (tmp_path / "device").touch()
    model = tflite_dense(then="CUSTOM:ethos-u")
    with pytest.raises(tensord.UnsupportedModelError, match="compiled by Vela"):
        start_daemon(configure()).connect().compile(model, device="stick")
    assert what_it_needs(memoryview(model), "/usr/lib/libethosu_delegate.so") is None


def test_the_traceback_of_a_driver_that_fails_to_open_is_logged(start_daemon):
    daemon = start_daemon('[devices.broken]\ndriver = "fake"\noptions = { journal = "/" }\ntarget = "x"')
    with pytest.raises(tensord.DeviceUnavailableError, match=r"failed to open 'broken'.*IsADirectoryError"):
        daemon.connect().compile(fake.model(), device="broken")
    assert "fake_driver.py" in daemon.log()


@pytest.mark.system
def test_the_first_run_of_a_shape_has_as_long_as_a_load_and_later_ones_do_not(start_daemon):
    """That is when TensorRT builds an engine."""
    daemon = start_daemon('[service]\nrun_timeout = 0.5\n[devices.gpu]\ndriver = "fake"\ntarget = "gpu"')
    executor = daemon.connect().compile(fake.model(shape=(-1,)), device="gpu").create_executor()
    executor.set_input("data", np.zeros(3, np.int32))
    assert fake.run(executor, 5, fake.SLEEP, 1500) == 5
    with pytest.raises(tensord.WorkerLostError):
        fake.run(executor, 5, fake.SLEEP, 3600_000)
    wait_until(lambda: "longer than run_timeout" in daemon.log())
