"""The KServe bridge, through the real tritonclient and through plain HTTP."""

import contextlib
import gzip
import http.client
import json
import os
import secrets
import select
import signal
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support import fake
from tests.support.bridges import SSD, Bridge, serving
from tests.support.daemon import Daemon
from tests.support.needs import corpus
from tests.support.waiting import wait_until

pytest.importorskip("uvicorn")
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
INFER = "/v2/models/echo/infer"
LENGTH = "Inference-Header-Content-Length"


def write_models(folder, **models):
    for name, data in models.items():
        (folder / name).write_bytes(data)
    return serving(**{name: folder / name for name in models})


def await_models(daemon):
    wait_until(lambda: all(model.state != "loading" for model in daemon.status().models))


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
    with Bridge(daemon, "kserve", "--shared-memory", "--max-body-mib", 1) as started:
        yield started


@pytest.fixture(scope="module")
def corpus_bridge():
    pytest.importorskip("onnxruntime")
    config = serving(**{name: corpus(path) for name, path in CORPUS_MODELS.items()})
    with Daemon(config) as daemon, Bridge(daemon, "kserve", "--shared-memory") as bridge:
        await_models(daemon)
        yield daemon.connect(), bridge


@pytest.fixture
def client(bridge):
    with triton.InferenceServerClient(bridge.address) as connected:
        yield connected
        connected.unregister_system_shared_memory()


@pytest.fixture
def segment(client):
    """A segment of 4096 bytes, of which 64 from byte 32 are the region "r"."""
    path = Path("/dev/shm", f"tensord-test-{secrets.token_hex(8)}")
    path.write_bytes(bytes(32) + np.arange(1016, dtype=np.int32).tobytes())
    client.register_system_shared_memory("r", f"/{path.name}", 64, offset=32)
    yield path
    path.unlink()


def call(bridge, path, body=None, headers=None, method=None):
    """The status, and the reply's JSON."""
    with contextlib.closing(http.client.HTTPConnection(bridge.address, timeout=60)) as connection:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        response = connection.getresponse()
        content = response.read()
    return response.status, json.loads(content[: int(response.getheader(LENGTH, len(content)))] or "null")


def tensor(**changes):
    fields = {"name": "data", "shape": [4], "datatype": "INT32", "data": [1, 2, 3, 4]} | changes
    return {key: value for key, value in fields.items() if value is not None}


def request(**changes):
    return {"inputs": [tensor(**changes)]}


def command(value, verb=fake.ECHO, argument=0, **parameters):
    inputs = [
        tensor(data=[value] * 4),
        tensor(name="command", shape=[2], datatype="INT64", data=[verb, argument]),
    ]
    return "/v2/models/obedient/infer", {"inputs": inputs, "parameters": parameters}


def assert_works(bridge, headers=None):
    status, reply = call(bridge, INFER, request(), headers)
    assert status == 200, reply
    assert reply["outputs"][0]["data"] == [2, 3, 4, 5]


def triton_input(name, array, *, binary=True):
    made = triton.InferInput(name, list(array.shape), triton_utils.np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array, binary_data=binary)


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
        "platform": "fake",
        "inputs": [{"name": "data", "datatype": "FP32", "shape": [-1, 2]}],
        "outputs": [{"name": "echo", "datatype": "FP32", "shape": [-1, 2]}],
    }
    config = client.get_model_config("rows")
    assert config["max_batch_size"] == 0
    assert config["input"] == [{"name": "data", "data_type": "TYPE_FP32", "dims": [-1, 2]}]
    index = {entry["name"]: entry for entry in client.get_model_repository_index()}
    assert (index["echo"]["state"], index["broken"]["state"]) == ("READY", "UNAVAILABLE")
    assert index["broken"]["reason"]
    client.unregister_cuda_shared_memory()
    with pytest.raises(triton_utils.InferenceServerException, match="configuration decides"):
        client.unload_model("echo")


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
    for priority in (
        1,
        2,
        3,
    ):  # Executors are made beforehand, so that the requests below go straight to the queue.
        call(bridge, *command(0, priority=priority))
    with ThreadPoolExecutor() as threads:
        try:
            waiting = [threads.submit(call, bridge, *command(100, fake.GATE, 1))]
            gates.await_run(100)
            waiting += [
                threads.submit(call, bridge, *command(100 + level, priority=level)) for level in (3, 1)
            ]
            status, reply = call(bridge, *command(199, timeout=500_000))
        finally:
            gates.open_gate(1)
        assert [each.result()[0] for each in waiting] == [200] * 3
    assert (status, list(reply)) == (504, ["error"])
    assert [value for value in gates.runs() if value >= 100] == [100, 101, 103]


def test_a_request_whose_client_left_while_it_waited_in_the_bridge_never_runs(bridge, gates, stack):
    def send(value, *verb):
        path, body = command(value, *verb, priority=3)
        return open_with(stack, bridge, head(len(json.dumps(body)), path) + json.dumps(body).encode())

    try:
        peers = [send(-8000, fake.GATE, 3) for _ in range(16)]
        gates.await_run(-8000)
        assert call(bridge, "/v2/health/live")[0] == 200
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
    assert call(bridge, *command(0, fake.CRASH))[0] == 503
    assert_works(bridge)
    assert call(bridge, *command(0))[0] == 200
    await_models(daemon)


def binary(size, tail, **changes):
    text = json.dumps(request(data=None, parameters={"binary_data_size": size}, **changes)).encode()
    return text + bytes(tail), {LENGTH: str(len(text))}


BAD_BODIES = {
    "truncated": (b'{"inputs": [', {}, 400, "cannot read"),
    "empty": (b"", {}, 400, "cannot read"),
    "not UTF-8": (b'{"id": "\xff", "inputs": []}', {}, 400, "cannot read"),
    "deep": (b'{"inputs": [{"data": ' + b"[" * 100_000, {}, 400, "cannot read"),
    "no inputs": ({"inputs": []}, {}, 400, "lacks the inputs 'data'"),
    "twice": ({"inputs": [tensor(), tensor()]}, {}, 400, "twice"),
    "unknown input": (request(name="date"), {}, 400, "did you mean 'data'"),
    "unknown output": (request() | {"outputs": [{"name": "x"}]}, {}, 400, "no output 'x'"),
    "datatype": (request(datatype="FP32"), {}, 400, "takes INT32, not 'FP32'"),
    "shape": (request(shape=[2, 2]), {}, 400, "takes the shape (4,)"),
    "negative shape": (request(shape=[-4]), {}, 400, "shape"),
    "huge shape": (request(shape=[0, 2**30, 2**30, 2**30], data=[]), {}, 400, "too large"),
    "too few values": (request(data=[1]), {}, 400, "has 1 values"),
    "fraction": (request(data=[1, 2, 3, 4.5]), {}, 400, "no INT32"),
    "out of range": (request(data=[1, 2, 3, 2**31]), {}, 400, "no INT32"),
    "text": (request(data=[1, 2, 3, "4"]), {}, 400, "no INT32"),
    "no data": (request(data=None), {}, 400, "exactly one of"),
    "data twice": (request(parameters={"binary_data_size": 16}), {}, 400, "exactly one of"),
    "wrong size": (*binary(12, 12), 400, "has 16"),
    "too few bytes": (*binary(16, 15), 400, "add up to 16, but 15"),
    "too many bytes": (*binary(16, 17), 400, "add up to 16, but 17"),
    "JSON longer than the body": (request(), {LENGTH: "999"}, 400, "has only"),
    "negative length": (request(), {LENGTH: "-1"}, 400, "number of bytes"),
    "priority": (request() | {"parameters": {"priority": -1}}, {}, 400, "priority"),
    "sequence": (request() | {"parameters": {"sequence_id": 7}}, {}, 400, "sequences are not supported"),
    "too large": (bytes(2 << 20), {}, 413, "limit of 1.0 MiB"),
    "too large in chunks": ([bytes(1 << 19)] * 3, {}, 413, "limit of 1.0 MiB"),
    "too large when inflated": (gzip.compress(bytes(8 << 20)), {"Content-Encoding": "gzip"}, 413, "limit"),
    "not gzip": (b"plain", {"Content-Encoding": "gzip"}, 400, "cannot decompress"),
    "short deflate": (zlib.compress(b"{}")[:-2], {"Content-Encoding": "deflate"}, 400, "cut short"),
    "long deflate": (zlib.compress(b"{}") + b"x", {"Content-Encoding": "deflate"}, 400, "goes on"),
    "HTTP/2": (request(), {"Connection": "Upgrade", "Upgrade": "h2c"}, 400, "only HTTP/1.1"),
    "encoding": (b"{}", {"Content-Encoding": "br"}, 415, "gzip or deflate"),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_gets_the_protocols_error_and_the_next_request_works(bridge, case):
    body, headers, expected, reason = BAD_BODIES[case]
    status, reply = call(bridge, INFER, body, headers)
    assert status == expected
    assert reason in reply["error"]
    assert_works(bridge)


@pytest.mark.parametrize(
    ("method", "path", "expected", "reason"),
    [
        ("POST", "/v2/models/ecko/infer", 404, "did you mean 'echo'"),
        ("POST", "/v2/models/a%0Ab%00/infer", 404, "serves no model"),
        ("POST", "/v2/models/echo/versions/2/infer", 404, "only the version 1"),
        ("POST", "/v2/models/broken/infer", 503, "not ready"),
        ("GET", INFER, 405, "takes POST"),
        ("POST", "/v1/models", 404, "no route"),
    ],
)
def test_a_bad_path_gets_the_protocols_error(bridge, method, path, expected, reason):
    status, reply = call(bridge, path, request(), method=method)
    assert status == expected
    assert reason in reply["error"]


def placed(size=16, offset=0, region="r"):
    return {"shared_memory_region": region, "shared_memory_byte_size": size, "shared_memory_offset": offset}


def shared(source, target):
    return request(data=None, parameters=source) | {"outputs": [{"name": "echo", "parameters": target}]}


def test_offsets_in_a_region_count_from_its_start(bridge, client, segment):
    expected = [{"name": "r", "key": f"/{segment.name}", "offset": 32, "byte_size": 64}]
    assert client.get_system_shared_memory_status() == client.get_system_shared_memory_status("r") == expected
    assert call(bridge, INFER, shared(placed(offset=4), placed(32, offset=32)))[0] == 200
    assert np.fromfile(segment, np.int32, offset=32)[7:13].tolist() == [7, 2, 3, 4, 5, 12]


@pytest.mark.parametrize(
    "bad",
    [
        placed(offset=49),
        placed(offset=-1),
        placed(offset=2**63 - 8),
        placed(offset=2**64 - 8),
        placed(2**64 - 1, offset=17),
        placed(15),
        placed(region="other"),
        {"shared_memory_region": "r"},
    ],
    ids=lambda bad: "-".join(map(str, bad.values())),
)
def test_a_tensor_outside_its_region_is_refused_and_nothing_is_written(bridge, segment, bad):
    before = segment.read_bytes()
    for body in (shared(bad, placed()), shared(placed(), bad)):
        status, reply = call(bridge, INFER, body)
        assert (status, bool(reply["error"])) == (400, True)
    assert segment.read_bytes() == before


def test_a_bad_registration_is_refused(bridge, segment):
    good = {"key": segment.name, "offset": 0, "byte_size": 4096}
    for region, changes, reason in [
        ("r", {}, "registered already"),
        ("s", {"offset": 1}, "would end at byte 4097"),
        ("s", {"offset": 2**63 - 1, "byte_size": 2**63 - 1}, "would end"),
        ("s", {"offset": 2**64 - 1, "byte_size": 2}, "offset"),
        ("s", {"key": f"{segment.name}-absent"}, "cannot open"),
        ("s", {"key": f"../shm/{segment.name}"}, "not the name"),
        ("s", {"key": f"{segment.name}\0"}, "not the name"),
    ]:
        status, reply = call(bridge, f"/v2/systemsharedmemory/region/{region}/register", good | changes)
        assert status == 400
        assert reason in reply["error"]


def test_a_segment_that_shrinks_fails_only_its_requests(bridge, segment):
    os.truncate(segment, 50)
    for body in (shared(placed(offset=16), placed()), shared(placed(), placed(offset=16))):
        status, reply = call(bridge, INFER, body)
        assert (status, "has shrunk" in reply["error"]) == (400, True)
    assert segment.stat().st_size == 50
    assert_works(bridge)


def test_a_region_outlives_its_name_until_the_run_ends_and_no_longer(bridge, client, segment, gates):
    path, body = command(-7000, fake.GATE, 2)
    with ThreadPoolExecutor() as threads:
        try:
            running = threads.submit(
                call, bridge, path, body | {"outputs": [{"name": "echo", "parameters": placed()}]}
            )
            gates.await_run(-7000)
            client.unregister_system_shared_memory("r")
        finally:
            gates.open_gate(2)
        assert running.result()[0] == 200
    assert np.fromfile(segment, np.int32, 4, offset=32).tolist() == [-7000] * 4
    wait_until(
        lambda: all(file.path != str(segment) for file in psutil.Process(bridge.process.pid).open_files())
    )


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "Origin"])
def test_shared_memory_is_out_of_reach_of_proxies_and_web_pages(bridge, client, segment, header):
    relayed = {header: "elsewhere"}
    registration = {"key": segment.name, "byte_size": 16}
    assert call(bridge, "/v2/systemsharedmemory/region/s/register", registration, relayed)[0] == 403
    assert call(bridge, INFER, shared(placed(), placed()), relayed)[0] == 403
    assert call(bridge, "/v2/systemsharedmemory/status", None, relayed) == (200, [])
    call(bridge, "/v2/systemsharedmemory/unregister", b"", relayed)
    assert len(client.get_system_shared_memory_status()) == 1


TOKEN = "0123456789abcdef"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def guarded(daemon, tmp_path_factory):
    """It has a token and no shared memory, and is quick to hang up."""
    token_file = tmp_path_factory.mktemp("token") / "token"
    token_file.write_text(f"{TOKEN}\r\n", "utf-8-sig")
    prelude = "from tensord_daemon.bridges.kserve import connection\nconnection.WATCH_SECONDS = 0.5"
    with Bridge(
        daemon, "kserve", "--token-file", token_file, "--max-body-mib", 8, prelude=prelude
    ) as started:
        yield started


def test_all_but_health_needs_the_token(guarded):
    for wrong in ("", TOKEN, "Bearer", f"Bearer {TOKEN}0", "Bearer é", f"Basic {TOKEN}"):
        assert call(guarded, INFER, request(), {"Authorization": wrong})[0] == 401
    assert [call(guarded, path)[0] for path in ("/v2", "/v2/models/echo/ready", "/v2/health/ready")] == [
        401,
        401,
        200,
    ]
    with triton.InferenceServerClient(guarded.address) as client:
        result = client.infer("echo", [triton_input("data", np.zeros(4, np.int32))], headers=dict(BEARER))
    assert result.as_numpy("echo").tolist() == [1] * 4


def test_shared_memory_is_off_by_default(guarded):
    status, reply = call(
        guarded, "/v2/systemsharedmemory/region/r/register", {"key": "k", "byte_size": 1}, BEARER
    )
    assert (status, "--shared-memory" in reply["error"]) == (403, True)
    assert "system_shared_memory" not in call(guarded, "/v2", None, BEARER)[1]["extensions"]


def open_with(stack, bridge, data):
    host, port = bridge.address.split(":")
    peer = stack.enter_context(socket.socket())
    peer.settimeout(60)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    peer.connect((host, int(port)))
    peer.sendall(data)
    return peer


def head(length, path=INFER, more=""):
    return f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def test_clients_that_stall_delay_nobody_and_are_hung_up_on(guarded, stack):
    starts = [b"", b"POST /v2/mod", head(100) + b"{", b"\0 junk", b"GET / HTTP/1.1\r\nX: " + b"x" * 66_000]
    peers = [open_with(stack, guarded, start) for start in starts]
    deaf = open_with(
        stack, guarded, head(7 << 20, "/v2/models/rows/infer", f"{LENGTH}: 0\r\n") + bytes(7 << 20)
    )
    assert_works(guarded, BEARER)
    replies = [peer.makefile("rb").read() for peer in peers]
    assert [reply[9:12] for reply in replies] == [b"", b"408", b"408", b"400", b"431"]
    assert all(json.loads(reply.partition(b"\r\n\r\n")[2])["error"] for reply in replies[1:])
    process = psutil.Process(guarded.process.pid)
    wait_until(lambda: all(each.raddr != deaf.getsockname() for each in process.net_connections("tcp")))


def test_a_slow_run_is_no_stall(guarded):
    assert call(guarded, *command(0, fake.SLEEP, 1200), BEARER)[0] == 200


def test_all_bodies_together_are_bounded(bridge):
    with contextlib.ExitStack() as stack:
        peers = [open_with(stack, bridge, head(1 << 20) + bytes((1 << 20) - 1)) for _ in range(5)]
        refused = select.select(peers, [], [], 60)[0][0]
        assert refused.recv(12) == b"HTTP/1.1 503"
    wait_until(lambda: call(bridge, INFER, request())[0] == 200)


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
    peer.sendall(b"GET /v2/health/ready HTTP/1.0\r\n\r\n")
    assert peer.recv(12) == b"HTTP/1.1 200"
    assert path.stat().st_mode & 0o777 == 0o660
