"""Plays scenarios.c under the sanitizers, against real daemons."""

import contextlib
import json
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from tensord import QuantParams
from tensord_drivers.model.description import Tensor
from tests.support import fake, nnrt
from tests.support.c_library import call
from tests.support.daemon import Daemon
from tests.support.needs import corpus
from tests.support.subjects import tflite_model
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("nnrt")]

CONFIG = """
[service]
threads = 1
[devices.npu]
driver = "fake"
hardware = "npu"
[devices.mali]
driver = "fake"
hardware = "gpu0"
[devices.unplugged]
driver = "fake"
options.present = "/nonexistent"
"""


@pytest.fixture(scope="module")
def daemon():
    with Daemon(CONFIG) as started:
        yield started


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return nnrt.program(tmp_path_factory, nnrt.TESTS / "scenarios.c")


@pytest.fixture
def play(program, daemon):
    return lambda *words: call(program, *words, env=daemon.env, stdin=subprocess.DEVNULL).strip()


class Player:
    def __init__(self, process):
        self.process = process

    def reaches(self, point):
        assert self.process.stdout.readline().strip() == point

    def go_on(self):
        print(file=self.process.stdin, flush=True)

    def finish(self):
        self.go_on()
        assert self.process.wait() == 0


@pytest.fixture
def start(program, daemon):
    with contextlib.ExitStack() as stack:

        def start(*words, env=daemon.env):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(
                subprocess.Popen([program, *map(str, words)], env=env, text=True, **pipes)
            )
            stack.callback(process.kill)
            return Player(process)

        yield start


@pytest.fixture
def model(tmp_path):
    def write(**keywords):
        path = tmp_path / f"model{len(list(tmp_path.iterdir()))}"
        path.write_bytes(fake.model(**{"shape": (-1,)} | keywords))
        return path

    return write


@pytest.mark.parametrize("scenario", ["dynamic_shapes", "shared_descriptors", "bindings", "threads"])
def test_a_scenario_that_checks_itself(play, model, scenario):
    assert play(scenario, model()) == ""


def test_threads_and_callbacks_do_not_race(tmp_path_factory, daemon, model):
    program = nnrt.program(tmp_path_factory, nnrt.TESTS / "scenarios.c", sanitize="thread")
    env = daemon.env | {"TSAN_OPTIONS": f"suppressions={nnrt.TESTS.parent}/c/tsan.supp"}
    for scenario, printed in [("threads", ""), ("chained_runs", "destroyed\n")]:
        assert call("setarch", "-R", program, scenario, model(), env=env, input="\n") == printed


def test_one_models_output_is_anothers_input(play, model):
    assert play("chained_models", model(add=10)) == ""


def test_names_and_formats_reach_the_executor(play):
    pytest.importorskip("ai_edge_litert")
    assert play("descriptions") == ""


def test_auto_tells_which_operations_keep_a_model_from_running(play):
    pytest.importorskip("ai_edge_litert")
    assert play("partly_supported") == ""


def test_asynchronous_runs_queue_and_end_in_order(start, model, journal):
    player = start("queued_runs", model(journal=journal))
    player.reaches("queued")
    journal.open_gate()
    player.finish()
    assert journal.runs() == list(range(1, 65))


def test_a_callback_may_refill_a_full_queue(start, model, journal):
    player = start("full_queue", model(journal=journal))
    player.reaches("full")
    journal.open_gate()
    player.finish()
    assert journal.runs() == [1, *[2] * 63, 1]


def test_a_child_is_refused_an_inherited_executor_and_may_destroy_it(start, model, journal):
    player = start("destroyed_in_a_child", model(journal=journal))
    player.reaches("running")
    journal.await_run(1)
    player.go_on()
    player.reaches("child ended")
    journal.open_gate()
    player.finish()


def test_a_late_run_times_out_and_never_answers_the_next(start, model, journal):
    player = start("timeouts", model(journal=journal))
    player.reaches("timed out")
    journal.open_gate()
    player.finish()
    assert 2 not in journal.runs()


def test_a_callback_may_run_and_destroy_its_executor(start, model):
    player = start("chained_runs", model())
    player.reaches("destroyed")
    wait_until(lambda: psutil.Process(player.process.pid).num_threads() == 1)
    player.finish()


def test_a_death_is_reported_and_the_executor_goes_on(start, model, journal, daemon):
    player = start("crash", model(journal=journal))
    player.reaches("running")
    journal.await_run(1)
    daemon.kill_worker()
    player.finish()


def test_tensors_and_executors_outlive_the_daemon(start, model, start_daemon):
    own = start_daemon()
    player = start("restart", model(), env=own.env)
    player.reaches("ran")
    own.restart()
    player.go_on()
    player.reaches("ran again")
    own.stop()
    player.finish()


def test_priority_decides_who_runs_first(start, model, journal, daemon):
    path = model(journal=journal)
    low, medium, high = players = [start("prioritized", path, priority) for priority in (1, 2, 3)]
    for player in players:
        player.reaches("ready")
    with daemon.connect() as runtime:
        blocker = runtime.compile(fake.model(journal=journal)).create_executor(priority="low")
        running = fake.prepare(blocker, 9, fake.GATE).submit()
        journal.await_run(9)
        for queued, player in enumerate((low, medium), 1):
            player.go_on()
            wait_until(lambda queued=queued: sum(w.queued for w in runtime.status().workers) == queued)
        high.go_on()
        journal.await_run(3)  # It does not wait for the lane.
        journal.open_gate()
        running.result()
    assert [player.process.wait() for player in players] == [0, 0, 0]
    assert journal.runs() == [9, 3, 2, 1]


def test_destroyed_memory_goes_back_to_the_daemon(start, model, daemon):
    player = start("memory_is_returned", model())

    def held():
        return [c.shared_memory_bytes >> 20 for c in daemon.status().clients if c.pid == player.process.pid]

    for point, mebibytes in [("allocated", [8]), ("memory destroyed", [0])]:
        player.reaches(point)
        wait_until(lambda mebibytes=mebibytes: held() == mebibytes)
        player.go_on()
    player.reaches("executor destroyed")
    wait_until(lambda: held() == [])
    player.finish()


def test_the_devices_are_auto_and_then_the_available_ones(play, daemon):
    pytest.importorskip("ai_edge_litert")
    supported = {"native": ["0", "0"], "litert": ["1", "1"], "auto": ["1", "1"], "fake_code": ["0", "0"]}
    rows = {name: rest for name, *rest in map(str.split, play("devices", *supported).splitlines())}
    assert {name: rows.pop(f"{name}:operations") for name in supported} == supported
    with daemon.connect() as runtime:
        assert list(rows) == ["auto", *(device.name for device in runtime.devices() if device.available)]
    assert "unplugged" not in rows
    assert [rows[name][1] for name in ("auto", "native", "mali", "npu")] == ["0", "1", "2", "3"]
    assert rows["auto"][0] == "2453644182", "programs store IDs, and caches are named after them"
    assert len({device_id for device_id, _ in rows.values()}) == len(rows)


@pytest.mark.parametrize(
    ("name", "how", "needs"),
    [
        ("tflite/mobilenet_v1_0.25_128_uint8.tflite", "file", "numpy"),
        ("tflite/ssd_slim_face_120x160_int8.tflite", "buffer", "ai_edge_litert"),
        ("onnx/mnist_float.onnx", "file", "onnxruntime"),
        ("onnx/mnist_float.onnx", "buffer", "onnxruntime"),
    ],
)
def test_an_offline_model_gives_the_bytes_that_python_gets(play, daemon, tmp_path, name, how, needs):
    pytest.importorskip(needs)
    with daemon.connect() as runtime:
        compiled = runtime.compile(corpus(name))
        rng = np.random.default_rng(0)
        arrays = [rng.integers(0, 128, port.shape).astype(port.dtype) for port in compiled.inputs]
        (tmp_path / "in").write_bytes(b"".join(map(np.ndarray.tobytes, arrays)))
        play("offline", corpus(name), how, tmp_path / "in", tmp_path / "out")
        assert (tmp_path / "out").read_bytes() == b"".join(map(np.ndarray.tobytes, compiled(*arrays)))


def test_an_exported_cache_is_imported_unless_altered(play, model):
    assert play("exported", model(add=4)).splitlines() == ["gives 4", "code 6"]


def test_the_cache_goes_by_its_version(play, model, tmp_path):
    one, two, cache = model(add=1), model(add=2), tmp_path / "a cache"
    assert play("cached", one, cache, 5) == "code 8"
    cache.mkdir()
    assert play("cached", one, cache, 5) == "gives 1"
    assert play("cached", "-", cache, 5) == "gives 1"
    assert play("cached", two, cache, 4) == "code 2"
    assert play("cached", "-", cache, 6) == "code 2"
    assert play("cached", two, cache, 6) == "gives 2"
    assert play("cached", "-", cache, 6) == "gives 2"
    assert [path.name for path in cache.glob("*/*")] == ["model.nncache"]


def test_a_cache_never_stands_in_for_another_model_or_other_options(play, model, tmp_path):
    models = {add: model(add=add) for add in (1, 2)}
    for add in (1, 2, 1):
        assert play("cached", models[add], tmp_path, 1) == f"gives {add}"
        assert play("cached", "-", tmp_path, 1) == f"gives {add}"
    (file,) = tmp_path.glob("*/model.nncache")
    written = file.stat()
    assert play("cached", models[1], tmp_path, 1) == "gives 1"
    assert file.stat().st_ino == written.st_ino, "the same model leaves it alone"
    assert play("configured", models[1], tmp_path, "auto", "optimization_level", 2) == "gives 1"
    assert b'"optimization_level":2' in file.read_bytes()


def test_a_cache_of_format_1_loads_and_a_damaged_one_does_not(play, model, tmp_path):
    whole = (nnrt.TESTS / "fixtures" / "cache-v1.nncache").read_bytes()  # As 0.1.0 wrote it.
    file = tmp_path / "2453644182" / "model.nncache"
    file.parent.mkdir()
    file.write_bytes(whole)
    assert play("cached", "-", tmp_path, 7) == "gives 3"
    later_format = whole[:8] + b"\2" + whole[9:]
    for damaged in [b"", whole[:10], whole[:16], whole[:-1], b"x" + whole[1:], later_format, whole + b"x"]:
        file.write_bytes(damaged)
        assert play("cached", model(), tmp_path, 7) == "code 6"
        assert file.read_bytes() == damaged


@pytest.mark.parametrize(
    ("operations", "formats", "outcome"),
    [
        ("p", "CC", "2 operation 0 (MAX_POOL) computes in NHWC, but tensor 1 is NCHW"),
        ("rrp", "C---", "2 operation 2 (MAX_POOL) computes in NHWC, but tensor 0 is NCHW"),
        ("prr", "---C", "2 operation 0 (MAX_POOL) computes in NHWC, but tensor 3 is NCHW"),
        ("rr", "CCC", "2 input 0 is NCHW, not NHWC"),
        ("p", "HH", "0"),
        ("p", "--", "0"),
        ("rtpt", "C---C", "2 input 0 is NCHW, not NHWC"),
    ],
)
def test_a_format_is_honoured_or_refused(play, operations, formats, outcome):
    """A model that is accepted gets as far as the run, on tensors that say NHWC."""
    assert play("formats", operations, formats).startswith(outcome)


def test_a_cache_that_cannot_be_saved_fails_the_build(play, model, tmp_path):
    (tmp_path / "2453644182").symlink_to("gone")
    assert play("cached", model(), tmp_path, 1) == "code 12"


@pytest.mark.parametrize(("performance", "uses_zeromq"), [(0, True), (1, True), (3, False), (4, False)])
def test_high_performance_modes_are_bursts(start, model, performance, uses_zeromq):
    player = start("options", model(), "npu", performance, 0)
    player.reaches("code 0")
    sockets = psutil.Process(player.process.pid).net_connections("unix")
    assert any(each.type == socket.SOCK_SEQPACKET for each in sockets) != uses_zeromq
    player.finish()


@pytest.mark.parametrize(("dtype", "code"), [("uint8", 0), ("float32", 7)])
def test_float16_matters_only_to_a_float_model(start, tmp_path, dtype, code):
    unit = QuantParams([1], [0])
    tensors = [
        Tensor(dtype=dtype, shape=(4,), quantization=unit if dtype == "uint8" else None),
        Tensor(dtype="int8", shape=(4,), quantization=unit),
    ]
    (tmp_path / "model").write_bytes(tflite_model(tensors, [("QUANTIZE", [0], [1])], (0,), (1,)))
    player = start("options", tmp_path / "model", "native", 0, 1)
    player.reaches(f"code {code}")
    player.finish()


def test_options_reach_the_daemon(play, model, tmp_path):
    """The cache holds an exported model, whose manifest has the configuration that it was compiled with."""
    settings = [
        "batch_size",
        4,
        "optimization_level",
        0,
        "compile_mode",
        "default",
        "mixed_precision",
        "TRUE",
    ]
    assert play("configured", model(), tmp_path, "mali", *settings) == "gives 0"
    (cache,) = tmp_path.glob("*/model.nncache")
    after_key = cache.read_bytes().partition(b'"config":')[2]
    config, _ = json.JSONDecoder().raw_decode(after_key.decode(errors="replace"))
    wanted = {"batch_size": 4, "optimization_level": 0, "compile_mode": "default", "mixed_precision": True}
    assert config == config | wanted | {"device": "mali", "num_workers": 1}


def test_without_a_daemon_each_call_says_so(program):
    done = subprocess.run(
        [program, "unreachable", "14"],
        env={"TENSORD_RUNTIME_DIR": "/nonexistent", "TENSORD_NNRT_LOG": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "/nonexistent" in done.stdout
    assert done.stderr == f"nnrt: {done.stdout}" * 4


def test_nonsense_from_the_socket_is_a_connection_exception(program):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(Path(folder, "control.sock")))
        listener.listen()

        def babble():
            for _ in range(4):
                with listener.accept()[0] as peer, contextlib.suppress(ConnectionError):
                    peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                    while peer.recv(4096):
                        pass

        threading.Thread(target=babble, daemon=True).start()
        assert call(program, "unreachable", 11, env={"TENSORD_RUNTIME_DIR": folder}).strip()


def test_every_function_is_used_where_it_must_succeed(program):
    used = call("nm", "--undefined-only", program) + "".join(
        p.read_text() for p in nnrt.SOURCE.glob("examples/*")
    )
    names = [function.name for function in nnrt.declared_functions()]
    assert [name for name in names if f"{name}\n" not in used and f"{name}(" not in used] == []
