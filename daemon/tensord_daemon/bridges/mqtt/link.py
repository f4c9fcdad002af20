"""The connection to the broker, in MQTT 5. One thread runs it, and paho's callbacks run on that thread too.

Events go with QoS 2 in a session that outlasts the connection. So when that breaks while an event is on its way, paho
and the broker settle afterwards whether it has arrived, and it is neither lost nor repeated.
"""

import contextlib
import logging
import os
import select
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from tensord import ConfigError
from tensord_daemon.bridges.mqtt.broker import BrokerAddress, BrokerLogin
from tensord_daemon.bridges.mqtt.outbox import BrokerOutbox, Publication
from tensord_daemon.bridges.mqtt.topics import OFFLINE, BoardTopics, digest
from tensord_daemon.bridges.mqtt.trouble import LastingTrouble

log = logging.getLogger(__name__)

_KEEPALIVE_SECONDS = 30
_SESSION_SECONDS = 7 * 86400
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_STEADY_SECONDS = 2 * _LONGEST_PAUSE
"""Two bridges with one name throw each other out, so neither stays connected for this long."""
_BRIEF_CONNECTIONS_OF_A_TWIN = 3
_MAX_UNACKNOWLEDGED = 10
"""paho's own queue has no limit in bytes and drops the newest, so it is given only what the broker takes at once."""
_HEADER_BYTES = 10
_LOGIN_REFUSALS = ("Bad user name or password", "Not authorized")


class Doorbell:
    """Wakes a thread that waits in `select`."""

    def __init__(self) -> None:
        self._descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def fileno(self) -> int:
        return self._descriptor

    def ring(self) -> None:
        os.eventfd_write(self._descriptor, 1)

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._descriptor)


class BrokerLink:
    def __init__(
        self,
        address: BrokerAddress,
        login: BrokerLogin,
        tls: ssl.SSLContext | None,
        topics: BoardTopics,
        outbox: BrokerOutbox,
        doorbell: Doorbell,
        on_retained: Callable[[str, bytes], None],
    ) -> None:
        self._address = address
        self._login = login
        self._topics = topics
        self._outbox = outbox
        self._doorbell = doorbell
        self._on_retained = on_retained
        self._stopping = threading.Event()
        self._trouble = LastingTrouble()
        self._unacknowledged: dict[int, Publication] = {}
        self._has_session = False
        self._brief_connections = 0

        self._connected_at: float | None = None
        """These four are about the present attempt."""
        self._limits: Properties | None = None
        self._refusal: ReasonCode | None = None
        self._farewell: ReasonCode | None = None

        # Every broker has to accept an id of 23 letters and digits.
        client_id = f"tensord{digest(topics.root)}"[:23]
        self._client = client = paho.Client(CallbackAPIVersion.VERSION2, client_id, protocol=paho.MQTTv5)
        client.will_set(topics.status, OFFLINE, qos=1, retain=True)
        if tls:
            client.tls_set_context(tls)
        client.on_connect = self._on_connect
        client.on_disconnect = self._on_disconnect
        client.on_publish = self._on_publish
        client.on_message = self._on_message

    @property
    def undelivered_events(self) -> int:
        on_their_way = sum(not message.retain for message in list(self._unacknowledged.values()))
        return self._outbox.waiting_events + on_their_way

    def run(self) -> None:
        """Until `stop`."""
        pause = _SHORTEST_PAUSE
        while True:
            fault = self._attempt()
            if self._stopping.is_set():
                return
            if self._connected_at and time.monotonic() - self._connected_at > _STEADY_SECONDS:
                pause, self._brief_connections = _SHORTEST_PAUSE, 0
            elif self._connected_at:
                self._brief_connections += 1
            self._trouble.report(fault or self._why_it_ended())
            if self._stopping.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE)

    def stop(self) -> None:
        """`run` returns once a connected broker has all that waits."""
        self._stopping.set()
        self._doorbell.ring()

    def _attempt(self) -> str | None:
        """Connect, and publish while that lasts. Returns what went wrong, unless the broker just hung up."""
        self._connected_at = self._limits = self._refusal = self._farewell = None
        broker = f"the broker at {self._address}"
        try:
            self._connect()
        except ConfigError as error:
            return str(error)
        except ssl.SSLCertVerificationError as error:
            return (
                f"the certificate of {broker} is not trusted: {error.verify_message.rstrip('.')}; name the "
                "broker as its certificate does, and its authority with --ca-file"
            )
        except (ssl.SSLError, ConnectionResetError) as error:
            return f"cannot agree on TLS with {broker}: {error.strerror}; is that its port for TLS?"
        except OSError as error:
            return f"cannot reach {broker}: {error.strerror or error}"
        while sock := self._client.socket():
            self._send()
            if self._stopping.is_set() and not self._unacknowledged and not self._client.want_write():
                self._client.disconnect(ReasonCode(PacketTypes.DISCONNECT, "Disconnect with will message"))
            if self._client.socket() and not (isinstance(sock, ssl.SSLSocket) and sock.pending()):
                readers: list[Any] = [sock, self._doorbell]
                select.select(readers, [sock] if self._client.want_write() else [], [], 1)
            self._doorbell.silence()
            try:
                self._client.loop(0)
            except Exception as error:  # paho lets whatever its parser raises pass.
                return f"{broker} sent something that is not MQTT 5 ({error!r})"
        return None

    def _connect(self) -> None:
        self._client.username_pw_set(self._login.username, self._login.read_password())
        properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.SessionExpiryInterval = _SESSION_SECONDS
        self._client.connect(
            self._address.host,
            self._address.port,
            _KEEPALIVE_SECONDS,
            clean_start=not self._has_session,
            properties=properties,
        )

    def _send(self) -> None:
        window = min(_MAX_UNACKNOWLEDGED, getattr(self._limits, "ReceiveMaximum", _MAX_UNACKNOWLEDGED))
        while (
            self._connected_at
            and self._client.socket()
            and len(self._unacknowledged) < window
            and not self._client.want_write()
            and (message := self._outbox.take())
        ):
            size = len(message.topic.encode()) + len(message.payload) + _HEADER_BYTES
            if size > (limit := getattr(self._limits, "MaximumPacketSize", size)):
                self._give_up(message, f"it has {size} bytes, and the broker's limit is {limit}")
                continue
            qos = min(message.qos, getattr(self._limits, "MaximumQoS", 2))
            sent = self._client.publish(message.topic, message.payload, qos, message.retain)
            if qos:
                self._unacknowledged[sent.mid] = message

    def _give_up(self, message: Publication, reason: str) -> None:
        log.warning("the broker does not take %s: %s", message.topic, reason)
        if not message.retain:
            self._outbox.note_missed(1)

    def _why_it_ended(self) -> str:
        broker = f"the broker at {self._address}"
        if self._refusal is not None and str(self._refusal) in _LOGIN_REFUSALS:
            who = f"of {self._login.username!r}" if self._login.username else "without a user name"
            return f"{broker} refused the login {who} ({self._refusal}); check --username and --password-file"
        if self._refusal is not None:
            return f"{broker} refused an MQTT 5 connection: {self._refusal}"
        if not self._connected_at:
            wish = "a client certificate, give --cert-file" if self._address.tls else "TLS, give --tls"
            return f"{broker} did not answer in MQTT 5; if it wants {wish}"
        text = f"lost {broker}" if self._farewell is None else f"{broker} hung up: {self._farewell}"
        if self._brief_connections >= _BRIEF_CONNECTIONS_OF_A_TWIN:
            text += f"; if another bridge is also named {self._topics.name!r}, give each a --name of its own"
        return text

    def _on_connect(
        self, _: paho.Client, __: Any, flags: paho.ConnectFlags, reason: ReasonCode, limits: Properties | None
    ) -> None:
        if reason.is_failure:
            self._refusal = reason
            return
        self._trouble.end()
        log.info("publishing to %s under %s", self._address, self._topics.root)
        unsettled = self.undelivered_events - self._outbox.waiting_events
        if unsettled and not flags.session_present:
            log.warning("the broker has forgotten its sessions; events that it may have lost: %d", unsettled)
        self._connected_at, self._limits, self._has_session = time.monotonic(), limits, True
        # Before anything is published, so that the broker answers with what it had until now.
        self._client.subscribe(self._topics.every_info, options=SubscribeOptions(noLocal=True))
        self._outbox.repeat_retained()

    def _on_disconnect(
        self, _: paho.Client, __: Any, flags: paho.DisconnectFlags, reason: ReasonCode, ___: Properties | None
    ) -> None:
        if flags.is_disconnect_packet_from_server and reason.is_failure:
            self._farewell = reason

    def _on_publish(self, _: paho.Client, __: Any, number: int, reason: ReasonCode, ___: Properties) -> None:
        message = self._unacknowledged.pop(number, None)
        if message and reason.is_failure:
            self._give_up(message, str(reason))

    def _on_message(self, _: paho.Client, __: Any, message: paho.MQTTMessage) -> None:
        if message.retain:
            self._on_retained(message.topic, bytes(message.payload))
