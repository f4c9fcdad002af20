"""Both clients against the same bytes, and libtensord against a daemon that is slow or talks nonsense."""

import json
import os
import queue
import random
import re
import socket
import subprocess
import time
from collections import Counter
from pathlib import Path

import msgspec
import pytest

import tensord
from tensord_shm.protocol import control, runs
from tensord_shm.specs import PortSpec
from tests.client.c.puppet import HEADER, frame
from tests.support import c_library
from tests.support.graphs import Sketch

HERE = Path(__file__).parent
CONVERSATION = json.loads((HERE / "conversation.json").read_text())


@pytest.fixture
def scripted(puppet):
    def on_record(record):
        entry = CONVERSATION["records"][min(runs.REQUEST.unpack_from(record)[5], 3) - 1]
        failure = json.dumps(entry["failure"]) if "failure" in entry else ""
        return bytes.fromhex("".join(entry["reply"])) + failure.encode()

    puppet.compiled = CONVERSATION["compiled"]
    puppet.on_record = on_record
    return puppet


def converse_in_c(puppet, tmp_path_factory, *, times=1, sanitize=""):
    build = c_library.build(tmp_path_factory, sanitize=sanitize)
    program = build.compile(tmp_path_factory.mktemp("conversation") / "program", HERE / "conversation.c")
    env = os.environ | {"TENSORD_RUNTIME_DIR": str(puppet.runtime_dir)}
    return subprocess.check_output([program, str(times)], env=env, text=True, errors="replace").split("\n")[
        :-1
    ]


def converse_in_python(puppet, _):
    with tensord.connect(puppet.runtime_dir) as runtime:
        runtime.devices()
        model = runtime.compile(b"model", **CONVERSATION["requests"][1]["config"])
        executor = model.create_executor(priority="high", burst=True)
        memory = runtime.allocate_memory(576)
        picture = runtime.import_frame(
            memory, 20, 12, "nv12", strides=(32, 32), matrix="bt709", full_range=True
        )
        executor.set_input_frame(
            picture, crop=(2, 2, 18, 10), fit="letterbox", filter="area", pad=114, shape=(1, 8, 8, 3)
        )
        executor.run(timeout=None)
        executor.set_input_with_memory(0, memory, shape=(1, 4, 2, 3))
        with pytest.raises(tensord.Error) as caught:
            executor.run(timeout=None)
    return [f"{caught.value.code}: {caught.value}"]


@pytest.mark.parametrize("converse", [converse_in_c, converse_in_python])
def test_a_client_holds_the_recorded_conversation(converse, scripted, tmp_path_factory):
    assert converse(scripted, tmp_path_factory) == ["run_failed: no luck"]

    hello, *requests = scripted.requests
    assert hello["type"] == "Hello"
    handles = {}
    for sent, recorded in zip(requests, CONVERSATION["requests"], strict=True):
        numbered = {
            key: handles.setdefault(value, sent[key]) if str(value).startswith("$") else value
            for key, value in recorded.items()
        }
        assert msgspec.convert(sent, control.Request) == msgspec.convert(numbered, control.Request)
    assert len(set(handles.values())) == len(handles)
    for sent, recorded in zip(scripted.records, CONVERSATION["records"], strict=True):
        digits = re.sub(
            r"\$\w+", lambda name: handles[name[0]].to_bytes(4, "little").hex(), " ".join(recorded["request"])
        )
        assert sent.hex(" ", -4) == bytes.fromhex(digits).hex(" ", -4)


ODD_VALUES = [
    None,
    True,
    -1,
    -2,
    0,
    1,
    2**31,
    2**63 - 1,
    2**64,
    0.5,
    "",
    "\0",
    "z" * 32,
    [],
    {},
    [None],
    [2**31 - 1] * 10,
    [1] * 11,
]


def with_odd_value(value, chance):
    """The JSON value with one member, at any depth, replaced or left out."""
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.05:
        return chance.choice(ODD_VALUES)
    changed = value.copy()
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = chance.choices(keys, [len(json.dumps(value[key])) for key in keys])[0]
    changed[key] = with_odd_value(value[key], chance)
    if chance.random() < 0.05:
        del changed[key]
    return changed


def damaged(data, chance):
    position = chance.randrange(len(data))
    tail = chance.choice(
        [b"", chance.randbytes(1) + data[position + 1 :], b"\xff" * 4 + data[position + 4 :]]
    )
    return data[:position] + tail


@pytest.mark.parametrize(
    ("times", "sanitize"), [(150, ""), pytest.param(2500, "address,undefined", marks=pytest.mark.system)]
)
def test_nonsense_from_the_daemon_is_a_status_and_no_crash_or_leak(
    times, sanitize, scripted, tmp_path_factory
):
    chance = random.Random(7)
    send_message, send_reply = scripted.send_message, scripted.send_reply

    def send_odd_message(peer, data, fds):
        _, _, message_id, _ = HEADER.unpack_from(data)
        message, luck = json.loads(data[HEADER.size :]), chance.random()
        if luck < (0.4 if message["type"] == "Compiled" else 0.03):
            send_message(peer, frame(message_id, with_odd_value(message, chance), len(fds)), fds)
        elif luck < 0.95:
            send_message(peer, data, fds)
        elif luck < 0.97:
            others = [peer.fileno()] * chance.choice([0, 1, 6]) if message["type"] != "Attached" else []
            send_message(peer, frame(message_id, message, chance.choice([len(fds), len(others)])), others)
        else:
            send_message(peer, damaged(data, chance), fds)
            scripted.hang_up()  # Or the client would wait for the rest.

    def send_odd_reply(peer, data):
        odd = damaged(data, chance) if chance.random() < 0.3 else data
        send_reply(peer, odd)
        if odd[:32] != data[:32]:
            scripted.hang_up()

    scripted.send_message, scripted.send_reply = send_odd_message, send_odd_reply
    endings = converse_in_c(scripted, tmp_path_factory, times=times, sanitize=sanitize)
    codes = Counter(ending.split(":")[0] for ending in endings)
    assert codes.total() == times
    assert codes.keys() >= {"protocol", "run_failed", "worker_lost"}


def test_each_answer_of_a_recovery_may_come_after_the_run_has_given_up(c, puppet):
    port = PortSpec(name="x", dtype="int8", shape=(-1,), default_shape=(1,))
    puppet.serve_model([port], [])
    with c.runtime(puppet.runtime_dir) as runtime, c.executor(runtime, b"model") as executor:
        c.executor_set_input(executor, 0, b"abc", 3, c.ffi.new("tensord_shape *", [1, [3]]))
        c.executor_run(executor, -1)
        withheld, send = queue.Queue(), puppet.send_message
        puppet.send_message = lambda peer, data, fds: withheld.put((peer, data, list(map(os.dup, fds))))
        puppet.hang_up()
        puppet.requests.clear()

        with pytest.raises(tensord.DeadlineExceededError):  # And not "has not come back", for it has.
            c.executor_run(executor, 0)
        steps = ["Hello", "Compile", "CreateExecutor", "Resize", "ImportMemory"]
        for _ in steps:
            while withheld.empty():
                with pytest.raises(tensord.DeadlineExceededError):
                    c.executor_run(executor, 2)
            peer, data, fds = withheld.get()
            send(peer, data, fds)
            for fd in fds:
                os.close(fd)
        c.executor_run(executor, -1)
        assert [request["type"] for request in puppet.requests] == steps


@pytest.mark.system
def test_a_burst_whose_socket_closes_gives_the_lifeline_a_second_to_follow(c, puppet):
    """Other executors go by the lifeline, and a run that they begin after this error must find the successor."""
    puppet.serve_model([], [])
    puppet.send_reply = lambda peer, _: peer.shutdown(socket.SHUT_RDWR)
    with c.runtime(puppet.runtime_dir) as runtime, c.executor(runtime, b"model") as executor:
        began = time.monotonic()
        with pytest.raises(tensord.WorkerLostError):
            c.executor_run(executor, -1)
        assert time.monotonic() - began >= 1


def test_a_graph_goes_to_the_daemon_once(c, puppet):
    puppet.serve_model([], [])
    with c.runtime(puppet.runtime_dir) as runtime, c.handle("graph", "graph_create") as graph:
        for _ in range(2):
            c.graph_add_tensor(
                graph, c.constant("float32"), c.ffi.new("tensord_shape *", [1, [2]]), None, None
            )
        c.graph_add_operation(graph, b"RELU", [0], 1, [1], 1, None)
        c.graph_specify_inputs_and_outputs(graph, [0], 1, [1], 1)
        with c.handle("model", "compile_graph", runtime, graph, None):
            assert [request["type"] for request in puppet.requests] == ["Hello", "Compile"]

    sketch = Sketch()
    with tensord.connect(puppet.runtime_dir) as runtime:
        runtime.compile(sketch.finish(sketch.op("RELU", [sketch.input([2])], [2])))
    sent = [request["type"] for request in puppet.requests if request["type"] != "Release"]
    assert sent == ["Hello", "Compile"] * 2
