"""A stand-in for the daemon and its worker, which serves any description of a model and gives any outputs."""

import contextlib
import json
import os
import selectors
import shutil
import socket
import struct
import tempfile
import threading
from pathlib import Path

import msgspec

from tensord_shm import memory
from tensord_shm.protocol import runs
from tensord_shm.specs import Metadata, Signature

TOKEN = bytes(range(0xA0, 0xB0))
HEADER = struct.Struct("<HHII")
_LARGEST_MEMORY = 1 << 28


def frame(message_id, message, descriptors=0):
    body = json.dumps(message).encode()
    return HEADER.pack(1, descriptors, message_id, len(body)) + body


class Puppet:
    """It serves bursts, on one thread. A test may replace `on_record`, `send_message` and `send_reply`."""

    def __init__(self):
        self.runtime_dir = Path(tempfile.mkdtemp(prefix="tensord-test-", dir="/tmp"))
        self.compiled = None
        self.outputs = []
        """The arrays that each run gives."""
        self.requests = []
        """All but releases."""
        self.records = []
        self._memories = {}
        self._lifeline = os.pipe()
        self._listener = socket.create_server(str(self.runtime_dir / "control.sock"), family=socket.AF_UNIX)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._thread = threading.Thread(target=self._serve)
        self._serving = True

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._serving = False
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()
        for fd in self._lifeline:
            os.close(fd)
        shutil.rmtree(self.runtime_dir)

    def serve_model(self, inputs, outputs, **metadata):
        self.compiled = msgspec.to_builtins(
            {
                "type": "Compiled",
                "config": {"device": "puppet"},
                "parts": [],
                "signatures": [Signature(inputs=inputs, outputs=outputs)],
                "metadata": Metadata(**metadata),
                "stateful": False,
                "backend": "",
                "weight_bytes": 0,
                "warnings": [],
            }
        )

    def hang_up(self):
        """As a daemon that dies. It goes on listening, as the next one would."""
        former, self._lifeline = self._lifeline, os.pipe()
        for key in list(self._selector.get_map().values()):
            if key.fileobj is not self._listener:
                with contextlib.suppress(OSError):
                    key.fileobj.shutdown(socket.SHUT_RDWR)
        for fd in former:
            os.close(fd)

    def send_message(self, peer, data, fds):
        socket.send_fds(peer, [data], fds)

    def send_reply(self, peer, data):
        peer.send(data)

    def on_record(self, record):
        _, _, frames, _, token, sequence, _ = runs.REQUEST.unpack_from(record)
        ports = runs.decode_ports(record[runs.REQUEST.size + frames * runs.FRAME.size :])
        for port, array in zip(reversed(ports), reversed(self.outputs), strict=False):
            os.pwrite(self._memories[port.memory].fileno(), array.tobytes(), port.offset)
        shapes = runs.encode_shapes(array.shape for array in self.outputs)
        return runs.REPLY.pack(1, runs.OK, token, sequence, 0, 0, 0) + shapes

    def _serve(self):
        while self._serving:
            for key, _ in self._selector.select():
                try:
                    key.data(key.fileobj)
                except (OSError, struct.error):  # The peer has gone.
                    self._selector.unregister(key.fileobj).fileobj.close()

    def _accept(self, listener):
        self._selector.register(listener.accept()[0], selectors.EVENT_READ, self._read_request)

    def _read_request(self, peer):
        header, fds, _, _ = socket.recv_fds(peer, HEADER.size, 4)
        brought = list(map(memory.Descriptor, fds))
        _, _, message_id, length = HEADER.unpack(header)
        request = json.loads(peer.recv(length, socket.MSG_WAITALL))
        if request["type"] != "Release":
            self.requests.append(request)
            answer, files = self._answer(request, brought)
            self.send_message(peer, frame(message_id, answer, len(files)), [file.fileno() for file in files])

    def _read_record(self, peer):
        record = peer.recv(runs.MAX_RECORD_BYTES)
        if runs.REQUEST.unpack_from(record)[1] != runs.CANCEL:
            self.records.append(record)
            self.send_reply(peer, self.on_record(record))

    def _answer(self, request, brought):
        match request["type"]:
            case "Hello":
                return {"type": "Welcome", "version": "1", "trusts_unsealed_memory": False}, []
            case "ListDevices":
                device = {"name": "puppet", "driver": "puppet", "hardware": "cpu", "available": True}
                return {"type": "Devices", "devices": [device]}, []
            case "Compile":
                return self.compiled, brought
            case "Allocate" if request["nbytes"] > _LARGEST_MEMORY:
                return {"type": "Failure", "code": "budget_exceeded", "message": "too much"}, []
            case "Allocate":
                file = self._memories[request["memory"]] = memory.create("puppet")
                os.ftruncate(file.fileno(), request["nbytes"])
                return {"type": "Done"}, [file]
            case "ImportMemory":
                self._memories[request["memory"]] = brought[0]
            case "CreateExecutor":
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                self._selector.register(ours, selectors.EVENT_READ, self._read_record)
                files = [memory.Descriptor(os.dup(self._lifeline[0])), memory.Descriptor(theirs.detach())]
                return {"type": "Attached", "endpoint": "", "token": TOKEN.hex()}, files
        return {"type": "Done"}, []
