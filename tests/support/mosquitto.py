"""A real MQTT broker on loopback, a subscriber to it, and the bridge as a process."""

import contextlib
import getpass
import json
import signal
import subprocess
import sys
import threading
import uuid

import pytest

from tests.support.needs import program
from tests.support.ports import reserved_port
from tests.support.waiting import wait_until


class _Logged:
    """A process whose standard error is kept in a file, over all its starts."""

    def __init__(self, command, log_path, env=None):
        self._command, self._log_path, self._env = list(map(str, command)), log_path, env
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        print(self.log())
        assert "Traceback" not in self.log()

    def start(self):
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, env=self._env, stdin=subprocess.DEVNULL, stderr=log
            )

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(60)

    def log(self):
        return self._log_path.read_text() if self._log_path.exists() else ""

    def await_log(self, text, times=1):
        def is_logged():
            assert self.process.poll() is None, self.log()
            return self.log().count(text) >= times

        wait_until(is_logged)


class Mosquitto(_Logged):
    """When it is stopped with SIGTERM, it keeps sessions and retained messages in `database`."""

    def __init__(self, folder, settings="allow_anonymous true"):
        self._reservation = contextlib.ExitStack()
        self.port = self._reservation.enter_context(reserved_port())
        self.database = folder / "mosquitto.db"
        config = folder / "mosquitto.conf"
        config.write_text(
            f"user {getpass.getuser()}\npersistence true\npersistence_location {folder}/\n"
            f"set_tcp_nodelay true\nlistener {self.port} 127.0.0.1\n{settings}\n"
        )
        super().__init__([program("mosquitto"), "-c", config], folder / "mosquitto.log")

    def __exit__(self, *_):
        with self._reservation:
            super().__exit__()

    def start(self):
        starts = self.log().count(" running\n")
        super().start()
        self.await_log(" running\n", starts + 1)


class MqttBridge(_Logged):
    def __init__(self, env, folder, port, *options):
        command = [sys.executable, "-m", "tensord_daemon", "bridge", "mqtt", "--broker", f"127.0.0.1:{port}"]
        super().__init__([*command, *options], folder / f"bridge-{uuid.uuid4()}.log", env)


class Subscriber:
    """Hears everything. The broker keeps its session, and so what is published while it is away."""

    def __init__(self, port):
        paho = pytest.importorskip("paho.mqtt.client")
        self.messages = []
        self._subscribed = False
        self._client = paho.Client(paho.CallbackAPIVersion.VERSION2, uuid.uuid4().hex, clean_session=False)
        self._client.on_connect = self._on_connect
        self._client.on_subscribe = lambda *_: setattr(self, "_subscribed", True)
        self._client.on_message = lambda _, __, message: self.messages.append(message)
        self._client.reconnect_delay_set(0.05, 0.2)
        self._client.connect("127.0.0.1", port)

    def __enter__(self):
        self._client.loop_start()
        wait_until(lambda: self._subscribed)
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()

    def payloads(self, topic):
        return [message.payload for message in list(self.messages) if message.topic == topic]

    def events(self, topic):
        return [json.loads(payload) for payload in self.payloads(topic)]

    def latest(self):
        """By topic, without those that were removed."""
        latest = {message.topic: message.payload for message in list(self.messages)}
        return {topic: payload for topic, payload in latest.items() if payload}

    def await_latest(self, expected):
        wait_until(lambda: expected.items() <= self.latest().items())

    def flush(self):
        """Returns once the broker has read the acknowledgements so far. Mosquitto 2.0 repeats messages if it is
        stopped with over twenty outstanding."""
        answered = threading.Event()
        self._client.on_unsubscribe = lambda *_: answered.set()
        self._client.unsubscribe("nothing")
        assert answered.wait(60)

    def _on_connect(self, client, _, flags, *__):
        if not flags.session_present:
            client.subscribe("#", qos=2)
