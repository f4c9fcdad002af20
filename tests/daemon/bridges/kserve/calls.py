"""Requests to the KServe bridge, and the models of conftest.py that they are for."""

import contextlib
import http.client
import json
import socket

import pytest

from tests.support import fake
from tests.support.bridges import serving
from tests.support.waiting import wait_until

INFER = "/v2/models/echo/infer"
LENGTH = "Inference-Header-Content-Length"
TOKEN = "0123456789abcdef"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
PATIENT = "from tensord_daemon.bridges.kserve import repository\nrepository.PATIENCE = 60\n"
"""A prelude for a bridge that is not to take a daemon on a busy machine for a dead one."""


def write_models(folder, **models):
    for name, data in models.items():
        (folder / name).write_bytes(data)
    return serving(**{name: folder / name for name in models})


def await_models(daemon):
    wait_until(lambda: all(model.state != "loading" for model in daemon.status().models))


def call(bridge, path, body=None, headers=None, method=None, source=None):
    """The status, and the reply's JSON."""
    connection = http.client.HTTPConnection(bridge.address, timeout=60, source_address=source and (source, 0))
    with contextlib.closing(connection):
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
    datatype = pytest.importorskip("tritonclient.utils").np_to_triton_dtype(array.dtype)
    made = pytest.importorskip("tritonclient.http").InferInput(name, list(array.shape), datatype)
    return made.set_data_from_numpy(array, binary_data=binary)


def open_with(stack, bridge, data):
    host, port = bridge.address.split(":")
    peer = stack.enter_context(socket.socket())
    peer.settimeout(60)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    peer.connect((host, int(port)))
    peer.sendall(data)
    return peer


def head(length, path=INFER, more=""):
    headers = f"Host: bridge\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {length}\r\n{more}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n".encode()


def start_call(stack, bridge, path, body):
    """The connection on which the reply will come."""
    text = json.dumps(body).encode()
    return open_with(stack, bridge, head(len(text), path) + text)


def await_queue(daemon, length):
    wait_until(lambda: sum(worker.queued for worker in daemon.status().workers) == length)
