"""The Frigate bridge, through its socket."""

import json
import shutil
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.support import fake
from tests.support.bridges import SSD, Bridge, Frigate, pets
from tests.support.needs import corpus
from tests.support.processes import freeze
from tests.support.subjects import onnx_model
from tests.support.waiting import wait_until

DOG = 17
DOGS = [[DOG, 0.816, 0.114, 0.237, 0.678, 0.491], [DOG, 0.738, 0.379, 0.671, 0.853, 0.967]]
"""What LiteRT's reference kernels find in pets.jpg."""

PATIENT = """
from tensord_daemon.bridges.frigate import models, server
models.PATIENCE = server.FIRST_LOAD_SECONDS = 25
"""
"""A prelude for a bridge that is not to give up on a daemon that is only slow, on a busy machine."""


def assert_dogs(rows):
    assert rows.shape == (20, 6)
    np.testing.assert_allclose(rows[:2], DOGS, atol=0.01)
    assert (np.diff(rows[:, 1]) <= 0).all()
    assert not rows[rows[:, 1] < 0.4].any()


def spy(class_index=0, shape="1, 3, 8, 16", dtype="float"):
    """A YOLO-NAS whose one box, (2, 2) to (4, 6), has the frame's second value for a score."""
    text = f"""({dtype}[{shape}] image) => (float[1, 7] rows) {{
        real = Cast <to = 1> (image)
        flat = Reshape(real, flat_shape)
        second = Gather(flat, one)
        score = Mul(second, mask)
        rows = Add(score, row)
    }}"""
    weights = {
        "flat_shape": np.array([-1]),
        "one": np.array([1]),
        "mask": np.array([[0, 0, 0, 0, 0, 1 if dtype == "float" else 0.01, 0]], np.float32),
        "row": np.array([[0, 2, 2, 4, 6, 0, class_index]], np.float32),
    }
    return onnx_model(text, **weights).SerializeToString()


def frame(score=0.5, shape=(1, 3, 8, 16)):
    return np.full(shape, score, np.float32)


def stored(bridge, name):
    (path,) = bridge.state.glob(f"models/*/{name}")
    return path


@pytest.fixture(scope="module")
def bridge(shared_daemon):
    with Bridge(
        shared_daemon, "frigate", "--max-model-mib", 8, "--timeout-ms", 20, prelude=PATIENT
    ) as started:
        yield started


@pytest.fixture
def connect(stack):
    def connected(bridge, name, data=b"", model_type="yolonas", *, handshake=True, **keywords):
        frigate = stack.enter_context(Frigate(bridge.address, name, data, model_type=model_type, **keywords))
        assert not handshake or frigate.handshake()
        return frigate

    return connected


def test_the_ssd_finds_the_dogs(bridge, connect):
    assert_dogs(connect(bridge, "ssd.tflite", corpus(SSD).read_bytes(), "ssd").detect(pets()))


@pytest.mark.system
def test_the_ssd_finds_the_dogs_across_restarts_of_bridge_and_daemon(start_daemon, start_bridge, connect):
    daemon = start_daemon()
    bridge = start_bridge(daemon, "frigate", prelude=PATIENT)
    frigate = connect(bridge, "ssd.tflite", corpus(SSD).read_bytes(), "ssd")
    assert_dogs(frigate.detect(pets()))

    bridge.restart()
    assert_dogs(frigate.detect(pets()))  # On the old socket, with no handshake.

    daemon.restart()
    assert_dogs(frigate.detect(pets()))

    assert (frigate.uploads, frigate.timeouts) == (1, 0)
    assert bridge.stop() == 0
    assert "stopped after 2 frames" in bridge.log()


@pytest.mark.system
def test_an_outage_of_the_daemon_fails_no_handshake_and_detection_resumes_after_it(
    start_daemon, start_bridge, connect
):
    daemon = start_daemon()
    bridge = start_bridge(daemon, "frigate", "--endpoint", "tcp://127.0.0.1:*")
    running = connect(bridge, "old.onnx", spy(1))
    assert running.detect(frame())[0, 0] == 1

    assert daemon.stop() == 0  # A killed daemon's worker could live just long enough to answer.
    restarted = connect(bridge, "old.onnx", spy(1))
    newcomer = connect(bridge, "new.onnx", spy(2))
    for frigate in (running, restarted, newcomer):
        assert not frigate.detect(frame()).any()
    assert "no daemon listens" in newcomer.error

    daemon.start()
    assert [frigate.detect(frame())[0, 0] for frigate in (running, restarted, newcomer)] == [1, 1, 2]


@pytest.mark.system
def test_a_daemon_that_hangs_holds_up_no_handshake_for_a_stored_model_and_few_frames(
    start_daemon, start_bridge, connect
):
    daemon = start_daemon()
    bridge = start_bridge(daemon, "frigate", prelude=PATIENT + "models.PATIENCE = 600")
    connect(bridge, "stored.onnx", spy(1))
    freeze(daemon.process.pid)
    try:
        bridge.restart()
        frigate = connect(bridge, "stored.onnx", spy(1), timeout_ms=50)
        wait_until(lambda: not frigate.detect(frame()).any() and frigate.error)
        assert frigate.error == "the model is still loading"
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    frigate.timeout_ms = 60_000
    wait_until(lambda: frigate.detect(frame())[0, 0] == 1)


def test_a_changed_file_is_used_at_once_and_another_frigate_keeps_its_own_of_that_name(bridge, connect):
    frigates = [connect(bridge, "model.onnx", spy(index)) for index in (0, 1, 0)]
    assert [frigate.detect(frame())[0, :2].tolist() for frigate in frigates] == [[0, 0.5], [1, 0.5], [0, 0.5]]


def test_a_repeated_handshake_neither_saves_nor_loads_nor_runs_the_model(
    bridge, connect, journal, shared_daemon
):
    frigate = connect(bridge, "counted", fake.model(shape=(1, 8, 8, 3), commands=False, journal=journal))
    before = journal.lines(), stored(bridge, "counted").stat().st_mtime_ns
    for _ in range(100):
        frigate.reconnect()
        assert frigate.handshake()
    assert (journal.lines(), stored(bridge, "counted").stat().st_mtime_ns) == before
    (model,) = [model for model in shared_daemon.status().models if model.name == "counted"]
    assert model.activity.runs == 1


def test_late_replies_are_counted_and_frames_that_frigate_gave_up_on_never_run(
    bridge, connect, journal, shared_daemon, runtime, tmp_path
):
    def worker():
        return next(worker for worker in shared_daemon.status().workers if worker.name == "cpu")

    def pixels(value):
        return np.full((1, 8, 8, 3), value, np.uint8)

    frigate = connect(
        bridge, "slow", fake.model(shape=(1, 8, 8, 3), dtype="uint8", commands=False, journal=journal)
    )
    (tmp_path / "blocker").write_bytes(fake.model(journal=journal))
    blocker = runtime.compile(tmp_path / "blocker")
    blocked = []
    for lane in range(worker().lanes):
        blocked.append(fake.prepare(blocker.create_executor(), 100 + lane, fake.GATE).submit())
        journal.await_run(100 + lane)

    late = frigate.upload()["counts"]["late"]
    frigate.send(header(shape=[1, 8, 8, 3], dtype="uint8"), pixels(1).tobytes())
    wait_until(lambda: worker().queued)
    frigate.reconnect()
    wait_until(lambda: frigate.handshake() and not worker().queued)
    wait_until(lambda: frigate.upload()["counts"]["late"] > late)
    wait_until(lambda: "too late for Frigate" in bridge.log())

    journal.open_gate()
    for run in blocked:
        run.result()
    frigate.detect(pixels(2))
    assert [value for value in journal.runs() if value < 100] == [2]


def test_each_detector_gets_its_own_models_answer_to_its_own_frame(bridge, connect):
    frigates = [connect(bridge, f"spy{index % 2}.onnx", spy(index % 2)) for index in range(4)]

    def work(index):
        for score in np.linspace(0.5, 0.6, 50, dtype=np.float32) + np.float32(index / 10):
            expected = [index % 2, score, 2 / 8, 2 / 16, 6 / 8, 4 / 16]
            assert frigates[index].detect(frame(score))[0].tolist() == expected

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_after_a_restart_a_frame_that_two_models_could_take_makes_frigate_say_which(
    shared_daemon, start_bridge, connect
):
    bridge = start_bridge(shared_daemon, "frigate")
    first, second = (connect(bridge, f"spy{index}.onnx", spy(index)) for index in (1, 2))
    other = connect(bridge, "other.onnx", spy(3, "1, 3, 8, 8"))
    for frigate, pixels in ((first, frame()), (second, frame()), (other, frame(shape=(1, 3, 8, 8)))):
        frigate.detect(pixels)
    shutil.rmtree(stored(bridge, "spy1.onnx").parent)
    bridge.restart()

    assert other.detect(frame(shape=(1, 3, 8, 8)))[0, 0] == 3
    for index, frigate in enumerate((first, second), 1):
        frigate.timeout_ms = 200
        assert not frigate.detect(frame()).any()
        frigate.timeout_ms = 60_000
        assert frigate.detect(frame())[0, 0] == index
    assert [(frigate.timeouts, frigate.uploads) for frigate in (first, second)] == [(1, 2), (1, 2)]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (1, 2, 0, 3), (1, 2, 3, 0)])
def test_every_layout_reaches_the_model_in_its_own(bridge, connect, axes):
    pixels = np.zeros((1, 8, 16, 3), np.float32)
    pixels[0, 0, 1, 0] = 0.75
    rows = connect(bridge, "spy0.onnx", spy()).detect(pixels.transpose(axes))
    assert rows[0].tolist() == [0, 0.75, 2 / 8, 2 / 16, 6 / 8, 4 / 16]


def test_a_dynamic_model_takes_the_frames_size(bridge, connect):
    frigate = connect(bridge, "dynamic.onnx", spy(shape="N, 3, H, W"))
    for height, width in ((8, 16), (32, 8)):
        rows = frigate.detect(frame(shape=(1, 3, height, width)))
        assert rows[0, 2:].tolist() == [2 / height, 2 / width, 6 / height, 4 / width]


def test_an_int8_model_gets_pixels_less_128(bridge, connect):
    frigate = connect(bridge, "int8.onnx", spy(dtype="int8"))
    assert frigate.detect(np.full((1, 3, 8, 16), 128 + 70, np.uint8))[0, 1] == pytest.approx(0.7)


def test_dfine_is_told_the_size_of_the_frame(bridge, connect):
    text = """(float[N, 3, 8, 16] images, int64[N, 2] orig_target_sizes)
        => (int64[1, 1] labels, float[1, 1, 4] boxes, float[1, 1] scores) {
        size = Cast <to = 1> (orig_target_sizes)
        sizes = Concat <axis = 1> (size, size)
        boxes = Mul(fractions, sizes)
        labels = Identity(label)
        scores = Identity(score)
    }"""
    fractions = np.array([[[0.125, 0.25, 0.5, 0.75]]], np.float32)
    model = onnx_model(text, fractions=fractions, label=np.array([[5]]), score=np.array([[0.5]], np.float32))
    rows = connect(bridge, "dfine.onnx", model.SerializeToString(), "dfine").detect(frame())
    assert rows[0].tolist() == [5, 0.5, 0.25, 0.125, 0.75, 0.5]


def header(**changes):
    return {"shape": [1, 3, 8, 16], "dtype": "float32", "model_type": "yolonas"} | changes


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ([b""], "header"),
        ([b"{"], "header"),
        ([b'{"model_name": "\xff"}'], "header"),
        ([b'{"x":' + b"[" * 4000], "header"),
        ([b" " * 5000], "at most 4096"),
        ([header()], "1536 bytes, not 0"),
        ([header(), bytes(1535)], "1536 bytes, not 1535"),
        ([header(), bytes(1536), b"more"], "one part of data"),
        ([header(shape=[1, 3, -8, -16]), bytes(1536)], "shape"),
        ([header(shape=[2**62] * 4), bytes(1536)], "shape"),
        ([header(shape=[2, 4, 4, 12]), bytes(1536)], "one colour image"),
        ([header(shape=[1, 3, 16, 8]), bytes(1536)], "takes 16x8 frames, not 8x16"),
        ([header(dtype="object"), bytes(1536)], "dtype"),
        ([header(dtype="uint8"), bytes(384)], "set input_dtype to float"),
        ([header(model_type="yolo99"), bytes(1536)], "model_type"),
        ([header(model_type="ssd"), bytes(1536)], "correct model_type"),
        ([header(), frame(np.nan).tobytes()], "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_no_detections_and_the_reason(bridge, connect, parts, reason):
    frigate = connect(bridge, "spy0.onnx", spy())
    reply, rows = frigate.exchange(*parts)
    assert json.loads(reply)["shape"] == [20, 6]
    assert reason in json.loads(reply)["error"]
    assert rows == bytes(480)
    assert frigate.detect(frame())[0, 1] == 0.5


def test_a_frame_for_no_model_gets_the_reason_once_frigate_would_have_timed_out(bridge, connect):
    frigate = connect(bridge, "never-sent", handshake=False)
    assert not frigate.check()["model_available"]
    assert not frigate.detect(frame()).any()
    assert "has not been uploaded" in frigate.error


@pytest.mark.parametrize("name", ["", ".", "..", "../escaped", "a/b", "a\0b", "a\nb", "é" * 128, "ABSOLUTE"])
def test_a_name_is_only_a_name(bridge, connect, name):
    frigate = connect(bridge, name.replace("ABSOLUTE", f"{bridge.folder}/escaped"), spy(), handshake=False)
    assert not frigate.check()["model_available"]
    reply = frigate.upload()
    assert (reply["model_saved"], reply["model_loaded"]) == (False, False)
    assert "without a folder" in reply["error"]
    assert not list(bridge.folder.rglob("escaped"))
    assert all(line.startswith("tensord: ") for line in bridge.log().splitlines())


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"junk" * 9, "format"),
        (fake.model(), "one colour image"),
        (bytes(9 << 20), "limit of 8.0 MiB"),
    ],
    ids=["empty", "junk", "no detector", "too large"],
)
def test_a_bad_upload_leaves_the_stored_model_serving(bridge, connect, data, reason):
    good = connect(bridge, "spy0.onnx", spy())
    reply = connect(bridge, "spy0.onnx", data, handshake=False).upload()
    assert not reply["model_saved"]
    assert reason in reply["error"]
    assert good.detect(frame())[0, 1] == 0.5
    assert stored(bridge, "spy0.onnx").read_bytes() == spy()


def test_a_stored_model_that_is_damaged_is_saved_again(bridge, connect):
    connect(bridge, "damaged", spy())
    stored(bridge, "damaged").write_bytes(spy()[:50])
    assert connect(bridge, "damaged", spy()).detect(frame())[0, 1] == 0.5
    assert spy() in [path.read_bytes() for path in bridge.state.glob("models/*/damaged")]


@pytest.mark.system
def test_only_the_latest_models_stay_loaded(bridge, connect, shared_daemon):
    frigates = [connect(bridge, f"many{index}", spy(10 + index)) for index in range(6)]

    def executors():
        return sum(
            client.executors for client in shared_daemon.status().clients if client.pid == bridge.process.pid
        )

    wait_until(lambda: executors() == 4)
    assert frigates[0].detect(frame())[0, 0] == 10


def test_a_client_that_stalls_delays_nobody(bridge, connect):
    with socket.socket(socket.AF_UNIX) as stalled:
        stalled.connect(bridge.address.removeprefix("ipc://"))
        stalled.sendall(b"\xff\0\0")
        assert connect(bridge, "spy0.onnx", spy()).detect(frame())[0, 1] == 0.5


def test_the_socket_is_for_the_user_and_group_and_nothing_listens_on_the_network(bridge):
    assert stat.S_IMODE((bridge.folder / "detector").stat().st_mode) == 0o660
    assert not psutil.Process(bridge.process.pid).net_connections("inet")


def test_a_second_bridge_takes_neither_the_socket_nor_the_folder_of_the_first(bridge, tmp_path):
    for options, reason in (
        ([], "another bridge is using"),
        (["--state-dir", tmp_path], "another program listens"),
    ):
        second = subprocess.run([*bridge.command, *options], env=bridge.env, capture_output=True, text=True)
        assert second.returncode != 0
        assert reason in second.stderr
