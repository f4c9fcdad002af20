"""A client written from docs/reference/protocol.md alone. It shares no code with ours, and can misbehave."""

import fcntl
import json
import mmap
import os
import socket
import struct

import zmq

from tensord_shm import linux

HEADER = struct.Struct("<HHII")
FOREVER = 2**63


def sealed(data):
    fd = linux.memfd_create("model")
    os.write(fd, data)
    fcntl.fcntl(fd, linux.F_ADD_SEALS, linux.F_SEAL_WRITE | linux.F_SEAL_SHRINK | linux.F_SEAL_GROW)
    return fd


def port(memory, offset, length, *shape):
    return struct.pack(f"<IQQI{len(shape)}I", memory, offset, length, len(shape), *shape)


class WireClient:
    def __init__(self, runtime_dir, *, hello=True):
        self.runtime_dir = runtime_dir
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(
            str(runtime_dir / "control.sock")
        )  # With a timeout it would fail on a full backlog.
        self.socket.settimeout(60)
        self.fds = []
        self.dealer = None
        self.token = bytes(16)
        if hello:
            assert self.ask("Hello")["type"] == "Welcome"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        for fd in self.fds:
            os.close(fd)
        if self.dealer:
            self.dealer.close(linger=0)

    def send(self, body, fds=()):
        message = HEADER.pack(1, len(fds), 7, len(body)) + body
        self.socket.sendall(message[socket.send_fds(self.socket, [message], fds) :])

    def receive(self):
        """The next reply but for Working, or None if the daemon has hung up."""
        header, fds, _, _ = socket.recv_fds(self.socket, HEADER.size, 4)
        if not header:
            return None
        self.fds += fds
        body = b""
        while missing := HEADER.unpack(header)[3] - len(body):
            body += self.socket.recv(missing)
        reply = json.loads(body)
        return self.receive() if reply["type"] == "Working" else reply

    def ask(self, kind, fds=(), **keys):
        self.send(json.dumps({"type": kind, **keys}).encode(), fds)
        return self.receive()

    def attach(self, source):
        """Memory 1, model 2 and executor 3. Returns the memory."""
        assert self.ask("Allocate", memory=1, nbytes=4096) == {"type": "Done"}
        memory = mmap.mmap(self.fds[-1], 4096)
        self.fds.append(sealed(source))
        parts = [{"name": "model", "offset": 0, "nbytes": len(source)}]
        self.compiled = self.ask("Compile", self.fds[-1:], model=2, parts=parts)
        attached = self.ask("CreateExecutor", executor=3, model=2)
        self.token = bytes.fromhex(attached["token"])
        self.dealer = zmq.Context.instance().socket(zmq.DEALER)
        self.dealer.rcvtimeo = 60_000
        self.dealer.connect(f"ipc://{self.runtime_dir / attached['endpoint']}")
        return memory

    def record(self, entries, *, version=1, kind=0, frames=0, token=None, sequence=1, deadline=FOREVER):
        return (
            struct.pack("<BBHI16sQQ", version, kind, frames, 0, token or self.token, sequence, deadline)
            + entries
        )

    def exchange(self, *parts):
        """A failure's JSON, or the bytes of the output shapes."""
        self.dealer.send_multipart(parts)
        reply = self.dealer.recv()
        return json.loads(reply[56:]) if reply[1] == 1 else reply[56:]
