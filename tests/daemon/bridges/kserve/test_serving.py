"""The KServe bridge at work, through the real tritonclient and through plain HTTP."""

import http.client
import json
import secrets
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.daemon.bridges.kserve.calls import (
    INFER,
    LENGTH,
    PATIENT,
    assert_works,
    await_models,
    await_queue,
    call,
    command,
    head,
    open_with,
    request,
    start_call,
    triton_input,
    write_models,
)
from tests.support import fake
from tests.support.bridges import SSD, Bridge, serving
from tests.support.daemon import Daemon
from tests.support.needs import corpus
from tests.support.subjects import onnx_model
from tests.support.waiting import wait_until

pytest.importorskip("uvloop")
triton = pytest.importorskip("tritonclient.http")
triton_utils = pytest.importorskip("tritonclient.utils")
triton_shm = pytest.importorskip("tritonclient.utils.shared_memory")


CORPUS_MODELS = {
    "ssd": SSD,
    "kws": "tflite/mlperf_kws_dscnn_int8.tflite",
    "lstm": "tflite/lstm_mnist_float.tflite",
    "angle": "onnx/ppocr_text_angle_dynamic.onnx",
}


MODES = ["json", "binary", "shared memory"]


@pytest.fixture(scope="module")
def corpus_bridge():
    pytest.importorskip("onnxruntime")
    config = serving(**{name: corpus(path) for name, path in CORPUS_MODELS.items()})
    with Daemon(config) as daemon, Bridge(daemon, "kserve", "--shared-memory", prelude=PATIENT) as bridge:
        await_models(daemon)
        yield daemon.connect(), bridge


def through_shared_memory(client, model, inputs, outputs, expected):
    arrays = [*inputs.values(), *expected]
    offsets = np.cumsum([0, *(array.nbytes for array in arrays)]).tolist()
    key = f"/tensord-test-{secrets.token_hex(8)}"
    handle = triton_shm.create_shared_memory_region("all", key, offsets[-1])
    try:
        triton_shm.set_shared_memory_region(handle, list(inputs.values()))
        client.register_system_shared_memory("all", key, offsets[-1])
        tensors = [
            *(triton_input(*item) for item in inputs.items()),
            *map(triton.InferRequestedOutput, outputs),
        ]
        for each, array, offset in zip(tensors, arrays, offsets, strict=False):
            each.set_shared_memory("all", array.nbytes, offset)
        result = client.infer(model, tensors[: len(inputs)], outputs=tensors[len(inputs) :])
        return [
            triton_shm.get_contents_as_numpy(
                handle, triton_utils.triton_to_np_dtype(output["datatype"]), output["shape"], offset
            ).copy()
            for output, offset in zip(map(result.get_output, outputs), offsets[len(inputs) :], strict=False)
        ]
    finally:
        client.unregister_system_shared_memory("all")
        triton_shm.destroy_shared_memory_region(handle)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CORPUS_MODELS)
def test_tritonclient_gets_the_bytes_that_our_own_client_gets(corpus_bridge, name, mode):
    runtime, bridge = corpus_bridge
    model = runtime.open(name)
    port = model.input()
    shape = {"angle": (2, 3, 48, 192), "kws": (2, 49, 10, 1)}.get(name, port.shape)
    array = np.random.default_rng(MODES.index(mode)).uniform(0, 1 if port.dtype.kind == "f" else 127, shape)
    array = array.astype(port.dtype)
    expected = model(array)
    outputs = [port.name for port in model.outputs]
    with triton.InferenceServerClient(bridge.address) as client:
        if mode == "shared memory":
            actual = through_shared_memory(client, name, {port.name: array}, outputs, expected)
        else:
            wanted = [triton.InferRequestedOutput(each, binary_data=False) for each in outputs]
            inputs = [triton_input(port.name, array, binary=mode == "binary")]
            result = client.infer(name, inputs, outputs=wanted if mode == "json" else None)
            assert ("data" in result.get_output(outputs[0])) == (mode == "json")
            actual = list(map(result.as_numpy, outputs))
    assert [(each.dtype, each.shape, each.tobytes()) for each in actual] == [
        (each.dtype, each.shape, each.tobytes()) for each in expected
    ]


def test_health_metadata_configuration_and_index(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert [client.is_model_ready(name) for name in ("echo", "broken", "absent")] == [True, False, False]
    assert [client.is_model_ready("echo", version) for version in "12"] == [True, False]
    assert {"binary_tensor_data", "system_shared_memory"} < set(client.get_server_metadata()["extensions"])
    assert client.get_model_metadata("rows", "1") == {
        "name": "rows",
        "versions": ["1"],
        "platform": "tensord_fake",
        "inputs": [{"name": "data", "datatype": "FP32", "shape": [-1, 2]}],
        "outputs": [{"name": "echo", "datatype": "FP32", "shape": [-1, 2]}],
    }
    config = client.get_model_config("rows")
    assert config["max_batch_size"] == 0
    assert config["input"] == [
        {"name": "data", "data_type": "TYPE_FP32", "dims": [-1, 2], "format": "FORMAT_NONE"}
    ]
    index = {entry["name"]: entry for entry in client.get_model_repository_index()}
    assert (index["echo"]["state"], index["broken"]["state"]) == ("READY", "UNAVAILABLE")
    assert index["broken"]["reason"]
    client.unregister_cuda_shared_memory()
    with pytest.raises(triton_utils.InferenceServerException, match="configuration decides"):
        client.unload_model("echo")


def test_a_classifier_is_described_and_run_as_tritons_image_client_needs(
    start_daemon, start_bridge, tmp_path
):
    def brightest_channel(shape, axes):
        text = f"(float[{shape}] x) => (float[N, 3] y) {{ y = ReduceMax <axes = {axes}, keepdims = 0> (x) }}"
        model = onnx_model(text)
        model.opset_import[0].version = 13
        return model.SerializeToString()

    models = {
        "NCHW": brightest_channel("N, 3, 4, 6", [2, 3]),
        "NHWC": brightest_channel("1, 4, 6, 3", [1, 2]),
    }
    daemon = start_daemon(write_models(tmp_path, **models))
    bridge = start_bridge(daemon, "kserve", prelude=PATIENT)
    await_models(daemon)
    green = np.tile(np.array([0, 1, 0], np.float32), (4, 6, 1))
    with triton.InferenceServerClient(bridge.address) as client:
        for layout, picture in (("NCHW", green.transpose(2, 0, 1)), ("NHWC", green)):
            config = client.get_model_config(layout)
            assert (config["max_batch_size"], config["input"][0]["format"]) == (0, f"FORMAT_{layout}")
            shape = client.get_model_metadata(layout)["inputs"][0]["shape"]
            assert shape == config["input"][0]["dims"] == list(picture.shape)
            for sent in (picture, picture[None]):
                wanted = [triton.InferRequestedOutput("y", class_count=1)]
                result = client.infer(layout, [triton_input("x", sent)], outputs=wanted)
                assert result.as_numpy("y").tolist() == [b"1.0:1"]


def test_health_replies_have_the_bodies_that_kserves_own_client_reads(bridge):
    assert call(bridge, "/v2/health/live") == (200, {"live": True})
    assert call(bridge, "/v2/health/ready") == (200, {"live": True, "ready": True})
    assert call(bridge, "/v2/models/echo/ready") == (200, {"name": "echo", "ready": True})


def test_the_index_can_list_only_what_is_ready(bridge):
    names = [entry["name"] for entry in call(bridge, "/v2/repository/index", {"ready": True})[1]]
    assert names == ["echo", "rows", "counter", "obedient"]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_dynamic_shapes_ids_and_compression(client, compression):
    for rows in (3, 50_000, 0, 1):
        array = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
        result = client.infer(
            "rows",
            [triton_input("data", array)],
            request_id="seven",
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
        np.testing.assert_array_equal(result.as_numpy("echo"), array, strict=True)
        assert result.get_response()["id"] == "seven"


def test_nan_and_infinity_survive_a_json_reply(client):
    array = np.array([[np.nan, -np.inf]], np.float32)
    wanted = [triton.InferRequestedOutput("echo", binary_data=False)]
    np.testing.assert_array_equal(
        client.infer("rows", [triton_input("data", array)], outputs=wanted).as_numpy("echo"), array
    )


@pytest.mark.parametrize("binary", [True, False])
def test_classification(client, binary):
    wanted = [triton.InferRequestedOutput("echo", binary_data=binary, class_count=2)]
    result = client.infer("echo", [triton_input("data", np.array([1, 5, 9, 4], np.int32))], outputs=wanted)
    assert result.as_numpy("echo").astype(str).tolist() == ["10:2", "6:1"]


def test_nested_data_a_byte_order_mark_and_a_body_without_json(bridge):
    body = json.dumps(request(shape=[2, 2], datatype="FP32", data=[[1, 2.5], [3, 4]]), indent=1)
    reply = call(bridge, "/v2/models/rows/infer", body.replace("\n", "\r\n").encode("utf-8-sig"))[1]
    assert reply["outputs"][0]["data"] == [1, 2.5, 3, 4]
    (output,) = call(bridge, "/v2/models/rows/infer", bytes(24), {LENGTH: "0"})[1]["outputs"]
    assert (output["shape"], output["parameters"]) == ([3, 2], {"binary_data_size": 24})


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http_2_is_ignored(bridge, stack, chunked):
    """Java's client makes one by default."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    body = json.dumps(request()).encode()
    connection = http.client.HTTPConnection(bridge.address, timeout=60)
    stack.callback(connection.close)
    for _ in range(2):
        connection.request("POST", INFER, [body] if chunked else body, offer)
        assert json.load(connection.getresponse())["outputs"][0]["data"] == [2, 3, 4, 5]


def test_large_requests_can_follow_each_other_without_waiting_for_replies(bridge, stack):
    body = json.dumps(request()).encode().ljust(500_000)
    peer = open_with(stack, bridge, (head(len(body)) + body) * 50 + head(0, more="Connection: close\r\n"))
    assert peer.makefile("rb").read().count(b"HTTP/1.1 200") == 50


def test_no_request_sees_the_state_that_another_left(bridge):
    replies = [call(bridge, "/v2/models/counter/infer", request())[1] for _ in range(3)]
    assert [reply["outputs"][0]["data"] for reply in replies] == [[2, 3, 4, 5]] * 3


def test_each_of_many_requests_gets_its_own_answer_and_their_executors_are_given_back(bridge, daemon):
    def work(number):
        return call(bridge, *command(-number, fake.SLEEP, 1))[1]["outputs"][0]["data"][0]

    def executors():
        return next(model.executors for model in daemon.status().models if model.name == "obedient")

    with ThreadPoolExecutor(40) as threads:
        assert list(threads.map(work, range(200))) == [-number for number in range(200)]
    wait_until(lambda: executors() <= 3)


def test_priority_1_goes_first_and_a_request_past_its_timeout_never_runs(bridge, daemon, gates):
    with ThreadPoolExecutor() as threads:
        try:
            waiting = [threads.submit(call, bridge, *command(100, fake.GATE, 1))]
            gates.await_run(100)
            for level in (3, 2):
                waiting.append(threads.submit(call, bridge, *command(100 + level, priority=level)))
                await_queue(daemon, len(waiting) - 1)
            assert call(bridge, *command(101, priority=1))[0] == 200  # It does not even wait for the lane.
            status, reply = call(bridge, *command(199, timeout=50_000))
        finally:
            gates.open_gate(1)
        assert [each.result()[0] for each in waiting] == [200] * 3
    assert (status, list(reply)) == (504, ["error"])
    assert [value for value in gates.runs() if value >= 100] == [100, 101, 102, 103]


def test_a_request_whose_client_left_while_it_waited_in_the_bridge_never_runs(bridge, daemon, gates, stack):
    def send(value, *verb):
        return start_call(stack, bridge, *command(value, *verb, priority=3))

    try:
        peers = [send(-8000, fake.GATE, 3) for _ in range(16)]
        gates.await_run(-8000)
        await_queue(daemon, 15)
        gone = send(-8001)
        gone.shutdown(socket.SHUT_WR)
        assert gone.recv(1) == b""
        peers.append(send(-8002))
    finally:
        gates.open_gate(3)
    assert {peer.recv(12) for peer in peers} == {b"HTTP/1.1 200"}
    assert -8001 not in gates.runs()


def test_a_failed_run_is_the_requests_fault_and_a_crash_the_boards(bridge, daemon):
    assert call(bridge, *command(0, fake.FAIL))[0] == 400
    worker = daemon.worker()
    assert call(bridge, *command(0, fake.CRASH))[0] == 503
    wait_until(lambda: not worker.is_running())  # A request that reaches it while it dies gets 503 too.
    assert_works(bridge)
    assert call(bridge, *command(0))[0] == 200
    await_models(daemon)


@pytest.mark.system
def test_the_bridge_follows_reloads_and_restarts_and_stops_gracefully(
    start_daemon, start_bridge, tmp_path, journal
):
    def echo(**changes):
        return write_models(tmp_path, echo=fake.model(commands=False, add=1, **changes))

    daemon = start_daemon(echo())
    daemon.stop()
    bridge = start_bridge(daemon, "kserve")
    assert [call(bridge, f"/v2/health/{what}")[0] for what in ("live", "ready")] == [200, 503]
    assert call(bridge, INFER, request())[0] == 503
    daemon.start()
    wait_until(lambda: call(bridge, "/v2/health/ready")[0] == 200)
    assert_works(bridge)

    daemon.restart()
    await_models(daemon)
    assert_works(bridge)

    daemon.reload(echo(shape=(2,)))
    wait_until(lambda: call(bridge, INFER, request(shape=[2], data=[1, 2]))[0] == 200)

    daemon.stop(signal.SIGKILL)
    echo()
    daemon.start()
    await_models(daemon)
    wait_until(lambda: call(bridge, INFER, request())[0] == 200)

    daemon.reload(write_models(tmp_path, obedient=fake.model(journal=journal)))
    wait_until(lambda: call(bridge, INFER, request())[0] == 404)
    wait_until(
        lambda: [(model.name, model.state) for model in daemon.status().models] == [("obedient", "ready")]
    )

    with ThreadPoolExecutor() as threads:
        running = threads.submit(call, bridge, *command(5, fake.GATE))
        journal.await_run(5)
        bridge.process.terminate()
        process = psutil.Process(bridge.process.pid)
        wait_until(lambda: all(each.status != "LISTEN" for each in process.net_connections("tcp")))
        journal.open_gate()
        assert running.result()[0] == 200
    assert bridge.process.wait(60) == 0


def test_it_listens_on_a_unix_socket(daemon, start_bridge, stack):
    path = daemon.folder / "kserve.sock"
    start_bridge(daemon, "kserve", "--listen", f"unix:{path}")
    peer = stack.enter_context(socket.socket(socket.AF_UNIX))
    peer.connect(str(path))
    peer.sendall(b"GET /v2/health/ready HTTP/1.1\r\nHost: bridge\r\n\r\n")
    assert peer.recv(12) == b"HTTP/1.1 200"
    assert path.stat().st_mode & 0o777 == 0o660
