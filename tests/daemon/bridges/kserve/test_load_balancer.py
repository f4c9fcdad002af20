"""Two boards behind HAProxy, configured as docs/howto/kserve.md says."""

import contextlib
import fcntl
import hashlib
import http.client
import re
import signal
import socket
import socketserver
import struct
import subprocess
import termios
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import fake
from tests.support.bridges import serving
from tests.support.needs import ROOT, program
from tests.support.ports import reserved_port
from tests.support.waiting import wait_until

pytest.importorskip("uvloop")
triton = pytest.importorskip("tritonclient.http")

pytestmark = pytest.mark.system

TOKEN = "0123456789abcdef"
SHAPE = (1, 300, 300, 3)
"""A real frame's size: HAProxy repeats only a request that fits its buffer."""


def start_haproxy(stack, folder, boards):
    """Only the addresses differ from the page's."""
    (config,) = re.findall(r"```haproxy\n(.*?)```", (ROOT / "docs/howto/kserve.md").read_text(), re.DOTALL)
    outer, inner = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2))
    for documented, ours in {
        "bind 127.0.0.1:9000": f"bind fd@{outer.fileno()}",
        "bind 127.0.0.1:9001": f"bind fd@{inner.fileno()}",
        "127.0.0.1:9001": address_of(inner),
        "192.0.2.11:8000": boards[0].address,
        "192.0.2.12:8000": boards[1].address,
    }.items():
        assert config.count(documented) == 1
        config = config.replace(documented, ours)
    (folder / "haproxy.cfg").write_text(config)
    command = [program("haproxy"), "-db", "-f", folder / "haproxy.cfg"]
    haproxy = subprocess.Popen(command, pass_fds=[outer.fileno(), inner.fileno()])
    stack.callback(stack.enter_context(haproxy).kill)
    address = address_of(outer)
    outer.close()  # Or clients would wait at it for an HAProxy that has refused its configuration.
    return address


def address_of(bound):
    return "{}:{}".format(*bound.getsockname())


class Board(socketserver.ThreadingTCPServer):
    """Echoes bodies. The boards share a list of faults, and the first to get a request suffers the next."""

    daemon_threads = True

    def __init__(self, faults):
        super().__init__(("127.0.0.1", 0), Exchange)
        # With Ethernet's segments and a small window, HAProxy is still sending when a board stops reading.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        self.address, self.faults = address_of(self.socket), faults
        self.silent = False
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Exchange(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            while (method := self.connection.recv(1, socket.MSG_PEEK)) and self.answer(method == b"P"):
                pass

    def answer(self, posted):
        """Whether the connection lives on."""
        stage, ending = self.server.faults.pop() if posted and self.server.faults else (None, None)
        if self.server.silent:
            return False
        if stage == "before reading":
            return self.end(ending)
        self.rfile.readline()
        length = int(http.client.parse_headers(self.rfile).get("content-length", 0))
        if stage == "in the request":
            self.rfile.read(length // 8)
            return self.end(ending)
        head = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % length
        reply = head + self.rfile.read(length)
        sent = {
            "before the reply": 0,
            "in the headers": len(head) // 2,
            "after the headers": len(head),
            "in the body": len(reply) // 2,
            "before the last byte": len(reply) - 1,
            None: len(reply),
        }[stage]
        self.wfile.write(reply[:sent])
        return stage is None or self.end(ending)

    def end(self, ending):
        if ending == "FIN":
            self.connection.shutdown(socket.SHUT_WR)
            self.rfile.read()
        elif ending == "silence":  # But health checks are refused, which spares the test their timeout.
            self.server.silent = True
            self.rfile.read()
        else:
            wait_until(lambda: not any(fcntl.ioctl(self.connection, termios.TIOCOUTQ, bytes(4))))
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        return False


STAGES = [
    "before reading",
    "in the request",
    "before the reply",
    "in the headers",
    "after the headers",
    "in the body",
    "before the last byte",
]


@pytest.fixture
def faults():
    return []


@pytest.fixture
def client(stack, tmp_path, faults):
    """Of HAProxy in front of two `Board`s. Unlike many clients, it repeats nothing itself."""
    boards = [stack.enter_context(Board(faults)) for _ in range(2)]
    connection = http.client.HTTPConnection(start_haproxy(stack, tmp_path, boards), timeout=60)
    return stack.enter_context(contextlib.closing(connection))


def assert_echoed(client, nbytes):
    body = np.random.default_rng(nbytes).bytes(nbytes)
    client.request("POST", "/", body)
    reply = client.getresponse()
    assert reply.status == 200
    assert hashlib.sha1(reply.read()).digest() == hashlib.sha1(body).digest()


@pytest.mark.parametrize("earlier_requests", [0, 4], ids=["new connections", "kept alive"])
@pytest.mark.parametrize("ending", ["FIN", "RST"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_board_that_breaks_off_loses_no_request(client, faults, stage, ending, earlier_requests):
    for nbytes in (100, 270_000):
        for _ in range(earlier_requests):
            assert_echoed(client, 10)
        faults.append((stage, ending))
        assert_echoed(client, nbytes)
        assert not faults


@pytest.mark.parametrize("stage", ["before the reply", "in the body"])
def test_a_board_that_loses_power_loses_no_request(client, faults, stage):
    assert_echoed(client, 10)
    faults.append((stage, "silence"))
    assert_echoed(client, 270_000)
    assert not faults


def test_the_stated_size_is_repeated_and_a_larger_one_still_gets_through(client, faults):
    faults.append(("before the last byte", "FIN"))
    assert_echoed(client, 2_000_000)
    assert not faults
    assert_echoed(client, 5_000_000)


@pytest.mark.parametrize("victim", ["daemon", "bridge"])
def test_two_boards_share_the_load_and_killing_one_loses_no_request(
    start_daemon, start_bridge, stack, tmp_path, victim
):
    program("haproxy")
    (tmp_path / "token").write_text(TOKEN)
    (tmp_path / "echo").write_bytes(fake.model(shape=SHAPE, dtype="uint8", commands=False, delay_ms=20))
    daemons = [start_daemon(serving(echo=tmp_path / "echo")) for _ in range(2)]
    options = ["--token-file", tmp_path / "token", "--listen"]
    bridges = [
        start_bridge(daemon, "kserve", *options, f"127.0.0.1:{stack.enter_context(reserved_port())}")
        for daemon in daemons
    ]
    for daemon in daemons:
        wait_until(lambda daemon=daemon: daemon.status().models[0].state == "ready")
    address = start_haproxy(stack, tmp_path, bridges)
    done = threading.Event()
    answered = [0] * 6

    def camera(number):
        random = np.random.default_rng(number)
        with triton.InferenceServerClient(address) as client:
            while not done.is_set():
                frame = random.integers(0, 256, SHAPE, np.uint8)
                inputs = [triton.InferInput("data", list(SHAPE), "UINT8").set_data_from_numpy(frame)]
                result = client.infer("echo", inputs, headers={"Authorization": f"Bearer {TOKEN}"})
                assert np.array_equal(result.as_numpy("echo"), frame)
                answered[number] += 1

    def runs(daemon):
        return daemon.status().models[0].activity.runs

    def await_traffic(condition):
        wait_until(lambda: any(each.done() for each in cameras) or condition())

    with ThreadPoolExecutor(len(answered)) as threads, contextlib.ExitStack() as ending:
        ending.callback(done.set)
        cameras = [threads.submit(camera, number) for number in range(len(answered))]
        await_traffic(lambda: min(map(runs, daemons)) >= 30)

        killed = {"daemon": daemons[0], "bridge": bridges[0]}[victim]
        killed.stop(signal.SIGKILL)
        before = np.array(answered)
        await_traffic(lambda: min(answered - before) >= 10)

        killed.start()
        before = runs(daemons[0])
        await_traffic(lambda: runs(daemons[0]) >= before + 10)
    for each in cameras:
        each.result()
