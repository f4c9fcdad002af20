"""Triton's system shared memory, also with clients that misplace or shrink their segments."""

import contextlib
import http.client
import json
import os
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from tensord_daemon.bridges.kserve.peers import user_of_peer
from tests.daemon.bridges.kserve.calls import INFER, assert_works, call, command, request
from tests.support import fake
from tests.support.waiting import wait_until

pytest.importorskip("uvloop")


@pytest.fixture
def segment(client):
    """A segment of 4096 bytes, of which 64 from byte 32 are the region "r"."""
    path = Path("/dev/shm", f"tensord-test-{secrets.token_hex(8)}")
    path.write_bytes(bytes(32) + np.arange(1016, dtype=np.int32).tobytes())
    client.register_system_shared_memory("r", f"/{path.name}", 64, offset=32)
    yield path
    path.unlink()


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


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_user_can_reach_neither_the_segments_nor_the_regions_of_another(bridge, client, segment, stack):
    def as_other(path, body):
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        return response.status, response.read().decode()

    connection = stack.enter_context(
        contextlib.closing(http.client.HTTPConnection(bridge.address, timeout=60))
    )
    os.seteuid(65534)
    try:
        connection.sock = socket.socket()
    finally:
        os.seteuid(0)
    connection.sock.connect((connection.host, connection.port))

    registration = "/v2/systemsharedmemory/region/s/register", {"key": segment.name, "byte_size": 16}
    status, reply = as_other(*registration)
    assert (status, "belongs to another user" in reply) == (403, True)
    assert "no region named 'r'" in as_other(INFER, shared(placed(), placed()))[1]
    assert as_other("/v2/systemsharedmemory/unregister", {})[0] == 200
    assert len(client.get_system_shared_memory_status()) == 1

    os.chown(segment, 65534, -1)
    assert as_other(*registration)[0] == 200
    as_other("/v2/systemsharedmemory/unregister", {})


@pytest.mark.parametrize(
    ("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::ffff:127.0.0.1")]
)
def test_the_user_of_a_loopback_connection_is_known_only_while_it_is_open(stack, family, host):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    with socket.socket(family) as peer:
        peer.connect((host, listener.getsockname()[1]))
        accepted = stack.enter_context(listener.accept()[0])
        assert user_of_peer(accepted) == os.geteuid()
    assert user_of_peer(accepted) is None


def test_the_user_of_a_unix_connection_is_known():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert user_of_peer(ours) == os.geteuid()
