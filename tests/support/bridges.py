"""Bridges as real processes, and a client that behaves as Frigate's detector does."""

import json
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import zmq
from PIL import Image

from tests.support.needs import corpus
from tests.support.waiting import wait_until

SSD = "tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite"


def pets():
    """pets.jpg as Frigate would hand it to the SSD."""
    return np.asarray(
        Image.open(corpus("images/pets.jpg")).convert("RGB").resize((300, 300), Image.BILINEAR)
    )[None]


def serving(**paths):
    """A daemon's configuration."""
    return "".join(f'[models.{name}]\nmodel_path = "{path}"\n' for name, path in paths.items())


class Bridge:
    """`tensord bridge KIND` for a daemon, on a Unix socket or on loopback. `prelude` is Python that runs first."""

    def __init__(self, daemon, kind, *options, prelude=""):
        self._temporary = tempfile.TemporaryDirectory(prefix="tensord-bridge-", dir="/tmp")
        self.folder = Path(self._temporary.name)
        self.state = self.folder / "frigate"
        self.env = daemon.env | {"STATE_DIRECTORY": str(self.folder)}
        where = {
            "frigate": ["--endpoint", f"ipc://{self.folder}/detector"],
            "kserve": ["--listen", "127.0.0.1:0"],
            "web": ["--listen", "127.0.0.1:0"],
        }
        script = f"{prelude}\nfrom tensord_daemon.cli import main\nraise SystemExit(main())"
        self.command = [sys.executable, "-c", script, "bridge", kind, *where[kind], *map(str, options)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        log = self.log()
        self._temporary.cleanup()
        print(log)
        assert "Traceback" not in log

    def start(self):
        def address():
            assert self.process.poll() is None, self.log()
            return re.search(r"listening at (\S+)\n", self.log())

        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log
            )
        self.address = wait_until(address)[1]

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(60)

    def restart(self):
        self.stop(signal.SIGKILL)
        self.start()

    def log(self):
        return (self.folder / "log").read_text()


class Frigate:
    """One detector process: a handshake at the start, and a new socket and handshake after each timeout.

    By default it is more patient than Frigate, so that a busy machine fails no test.
    """

    def __init__(self, endpoint, name, data=b"", *, model_type="ssd", timeout_ms=60_000):
        self.endpoint, self.name, self.data = endpoint, name, data
        self.model_type, self.timeout_ms = model_type, timeout_ms
        self.uploads = self.timeouts = 0
        self.error = None
        """What the bridge said of the latest frame. Frigate itself ignores it."""
        self.socket = None
        self.reconnect()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def reconnect(self):
        if self.socket:
            self.socket.close()
        self.socket = zmq.Context.instance().socket(zmq.REQ)
        self.socket.linger = 0
        self.socket.connect(self.endpoint)

    def send(self, *parts):
        self.socket.send_multipart(
            [json.dumps(part).encode() if isinstance(part, dict) else part for part in parts]
        )

    def exchange(self, *parts, timeout_ms=30_000):
        self.socket.rcvtimeo = timeout_ms
        self.send(*parts)
        return self.socket.recv_multipart()

    def check(self):
        (reply,) = self.exchange({"model_request": True, "model_name": self.name})
        return json.loads(reply)

    def upload(self):
        self.uploads += 1
        (reply,) = self.exchange({"model_data": True, "model_name": self.name}, self.data)
        return json.loads(reply)

    def handshake(self):
        """Whether the model is ready."""
        if (reply := self.check())["model_available"]:
            return reply["model_loaded"]
        reply = self.upload()
        return reply["model_saved"] and reply["model_loaded"]

    def detect(self, tensor):
        header = {"shape": tensor.shape, "dtype": tensor.dtype.name, "model_type": self.model_type}
        try:
            reply = self.exchange(header, tensor.tobytes(), timeout_ms=self.timeout_ms)
        except zmq.Again:
            self.timeouts += 1
            self.reconnect()
            self.handshake()
            return np.zeros((20, 6), np.float32)
        header = json.loads(reply[0]) if len(reply) == 2 else {"shape": (20, 6), "dtype": "float32"}
        self.error = header.get("error")
        return np.frombuffer(reply[-1], header["dtype"]).reshape(header["shape"])
