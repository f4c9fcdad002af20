"""Our ROUTER, with libzmq's sockets and with bare ones as its peers."""

import contextlib
import resource
import socket
import struct
import threading

import psutil
import pytest
import zmq

from tensord_daemon.bridges.frigate.endpoint import Endpoint
from tensord_daemon.transport import zmtp
from tests.support import fake, needs
from tests.support.waiting import wait_until

MIB = 1 << 20


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def echo(stack):
    """Starts three threads that send every message back, and returns their endpoint."""

    def start(address, seconds=60):
        endpoint = Endpoint(max_message_bytes=4 * MIB, max_held_bytes=6 * MIB, max_message_seconds=seconds)
        bound = endpoint.bind(address)

        def serve():
            while message := endpoint.receive():
                message.sender.reply([bytes(part[:300]) for part in message.parts])

        for thread in [threading.Thread(target=serve) for _ in range(3)]:
            thread.start()
            stack.callback(thread.join)
        stack.callback(endpoint.close)
        return bound

    return start


def zmq_peer(stack, kind, endpoint, **options):
    peer = stack.enter_context(zmq.Context.instance().socket(kind))
    for name, value in {"linger": 0, "rcvtimeo": 60_000, **options}.items():
        setattr(peer, name, value)
    peer.connect(endpoint)
    return peer


def bare_peer(stack, path, data=b""):
    peer = stack.enter_context(socket.socket(socket.AF_UNIX))
    peer.connect(str(path))
    peer.settimeout(60)
    with contextlib.suppress(ConnectionError):
        peer.sendall(data)
    return peer


def await_hang_up(peer):
    with contextlib.suppress(ConnectionResetError):
        while peer.recv(4096):
            pass


def unfinished(nbytes):
    return zmtp.OPENING + struct.pack(">BQ", 2, nbytes + 1) + bytes(nbytes)


@pytest.mark.parametrize("kind", [zmq.REQ, zmq.DEALER])
@pytest.mark.parametrize("address", ["ipc://{}/socket", "ipc://@{}", "tcp://127.0.0.1:*"])
def test_libzmq_exchanges_messages_of_any_size_with_it(stack, echo, tmp_path, kind, address):
    peer = zmq_peer(stack, kind, echo(address.format(tmp_path)), routing_id=b"named")
    for size in (1, 255, 256, 1022, 1024, 3 * MIB):
        peer.send_multipart([b"header", b"x" * size])
        assert peer.recv_multipart() == [b"header", b"x" * min(size, 300)]


def test_a_heartbeat_is_answered(stack, echo, tmp_path):
    echo(f"ipc://{tmp_path}/socket")
    peer = bare_peer(stack, tmp_path / "socket", zmtp.OPENING + b"\x04\x09\x04PING\0\0hi")
    assert (
        stack.enter_context(peer.makefile("rb")).read(len(zmtp.OPENING) + 9).endswith(b"\x04\x07\x04PONGhi")
    )


def test_the_oldest_unfinished_message_goes_when_there_are_too_many(stack, echo, tmp_path):
    echo(f"ipc://{tmp_path}/socket")
    first, second = (bare_peer(stack, tmp_path / "socket", unfinished(4 * MIB - 1)) for _ in range(2))
    await_hang_up(first)
    second.sendall(b"\0")
    assert stack.enter_context(second.makefile("rb")).read(len(zmtp.OPENING) + 309).endswith(bytes(300))


def test_a_message_that_never_ends_is_dropped_in_time(stack, echo, tmp_path):
    echo(f"ipc://{tmp_path}/socket", seconds=0.1)
    await_hang_up(bare_peer(stack, tmp_path / "socket", unfinished(100)))


def test_leaked_connections_and_endless_messages_neither_end_nor_swell_a_worker(stack, start_daemon):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[1], 4096), limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    daemon = start_daemon(prefix=[needs.program("prlimit"), "--nofile=512:512"])
    model = daemon.connect().compile(fake.model())
    steady = model.create_executor()
    assert fake.run(steady, 1) == 1
    worker, [path] = daemon.worker(), daemon.runtime_dir.glob("run-*.sock")
    memory, descriptors = worker.memory_info().rss, worker.num_fds()

    await_hang_up(bare_peer(stack, path, zmtp.OPENING + (b"\x01\xff" + bytes(255)) * 100_000))
    with contextlib.ExitStack() as leaks:
        for _ in range(600):
            bare_peer(leaks, path, unfinished(100_000))
        idle = [bare_peer(leaks, path) for _ in range(600)]
        await_hang_up(idle[0])
        newcomer = model.create_executor()
        assert (fake.run(steady, 2), fake.run(newcomer, 3)) == (2, 3)
        assert psutil.Process(worker.pid).memory_info().rss < memory + 12 * MIB
    newcomer.close()
    wait_until(lambda: worker.num_fds() <= descriptors)
    assert not daemon.status().workers[0].restarts
