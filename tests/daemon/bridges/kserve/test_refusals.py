"""Bad requests, missing tokens and clients that stall."""

import gzip
import http.client
import json
import select
import socket
import zlib

import numpy as np
import psutil
import pytest

from tests.daemon.bridges.kserve.calls import (
    BEARER,
    INFER,
    LENGTH,
    PATIENT,
    TOKEN,
    assert_works,
    call,
    command,
    head,
    open_with,
    request,
    start_call,
    tensor,
    triton_input,
)
from tests.support import fake
from tests.support.bridges import Bridge
from tests.support.waiting import wait_until

pytest.importorskip("uvloop")
triton = pytest.importorskip("tritonclient.http")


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


def test_all_bodies_together_are_bounded(bridge, stack):
    peers = [open_with(stack, bridge, head(1 << 20) + bytes((1 << 20) - 1)) for _ in range(5)]
    refused = select.select(peers, [], [], 60)[0][0]
    assert refused.recv(12) == b"HTTP/1.1 503"
    for peer in peers:
        peer.shutdown(socket.SHUT_WR)
        peer.makefile("rb").read()
    assert_works(bridge)


WATCH_ON_DEMAND = """
import asyncio, os
from tensord_daemon.bridges import http_server

http_server.WATCH_SECONDS = 0.05
look = http_server.HttpConnection._look

def look_on_demand(self):
    if os.path.exists(os.environ["STATE_DIRECTORY"] + "/watch"):
        look(self)
    else:
        self._watch = asyncio.get_running_loop().call_later(http_server.WATCH_SECONDS, self._look)

http_server.HttpConnection._look = look_on_demand
"""
"""Quick to hang up, but only once the test has sent all that it means to, however long that took."""


@pytest.fixture(scope="module")
def guarded(daemon, tmp_path_factory):
    """It has a token and no shared memory."""
    token_file = tmp_path_factory.mktemp("token") / "token"
    token_file.write_text(f"{TOKEN}\r\n", "utf-8-sig")
    options = ["--token-file", token_file, "--max-body-mib", 8]
    with Bridge(daemon, "kserve", *options, prelude=PATIENT + WATCH_ON_DEMAND) as started:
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


def test_clients_that_stall_delay_nobody_and_are_hung_up_on_but_a_slow_run_is_no_stall(guarded, gates, stack):
    endless = b"GET / HTTP/1.1\r\nX: ".ljust(65536, b"x")
    starts = [b"", b"\0 junk", b"POST /v2/mod", head(100) + b"{", endless]
    peers = [open_with(stack, guarded, start) for start in starts]
    for start in (b"POST /v2/mod", endless):  # As the second request of a connection, too.
        used = http.client.HTTPConnection(guarded.address, timeout=60)
        stack.callback(used.close)
        used.request("GET", "/v2/health/live")
        used.getresponse().read()
        used.sock.sendall(start)
        peers.append(used.sock)
    large = head(7 << 20, "/v2/models/rows/infer", f"{LENGTH}: 0\r\n") + bytes(7 << 20)
    deaf = open_with(stack, guarded, large)
    assert deaf.recv(12) == b"HTTP/1.1 200"
    assert_works(guarded, BEARER)

    stack.callback(gates.open_gate)
    slow = start_call(stack, guarded, *command(7, fake.GATE))
    gates.await_run(7)
    (guarded.folder / "watch").touch()
    stack.callback((guarded.folder / "watch").unlink)

    replies = [peer.makefile("rb").read() for peer in peers]
    assert [reply[9:12] for reply in replies] == [b"", b"400", b"408", b"408", b"431", b"408", b"431"]
    assert all(json.loads(reply.partition(b"\r\n\r\n")[2])["error"] for reply in replies[2:])
    process = psutil.Process(guarded.process.pid)
    wait_until(lambda: all(each.raddr != deaf.getsockname() for each in process.net_connections("tcp")))
    for _ in range(3):  # Each is another look at the slow run's connection too.
        assert open_with(stack, guarded, b"").recv(1) == b""
    gates.open_gate()
    assert slow.recv(12) == b"HTTP/1.1 200"
