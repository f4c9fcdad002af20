"""A session on the broker, in MQTT 5 or 3.1.1. One thread uses it, and paho's callbacks run on that thread too.

Events go with QoS 2, and the session outlasts its connections. So when one breaks while an event is on its way, paho
and the broker settle on the next whether it has arrived, and it is neither lost nor repeated.
"""

import logging
import select
import ssl
from collections.abc import Callable
from typing import Any, Literal

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from tensord_daemon.bridges.mqtt.broker import Broker
from tensord_daemon.bridges.mqtt.outbox import Publication
from tensord_daemon.bridges.mqtt.topics import OFFLINE, BoardTopics, digest

log = logging.getLogger(__name__)

MqttVersion = Literal["5", "3.1.1"]

_KEEPALIVE_SECONDS = 30
_SESSION_SECONDS = 7 * 86400
_MAX_UNACKNOWLEDGED = 10
"""paho's own queue has no limit in bytes and drops the newest, so it is given only what the broker takes at once."""
_HEADER_BYTES = 10
_LOGIN_REFUSALS = ("Bad user name or password", "Not authorized")


class BrokerError(Exception):
    """There is no connection, and the text tells the user why."""


class NoMqttAnswerError(BrokerError):
    """The server hung up or sent nonsense. Some brokers do that when they do not know the version."""


class MqttVersionError(BrokerError):
    """The broker says that it does not know the version."""


class _PahoClient(paho.Client):
    """A broker refuses a message of QoS 2 in its PUBREC. paho ignores that, and goes on to report a success."""

    def _handle_pubrec(self) -> MQTTErrorCode:
        packet = self._in_packet["packet"]
        if self.on_publish and len(packet) > 2:  # Two bytes number the message, and the third is the reason.
            reason = ReasonCode(PacketTypes.PUBREC, identifier=packet[2])
            if reason.is_failure:
                report: Callable[..., None] = self.on_publish
                report(self, None, int.from_bytes(packet[:2], "big"), reason, None)
        return super()._handle_pubrec()


class BrokerSession:
    def __init__(
        self,
        broker: Broker,
        topics: BoardTopics,
        version: MqttVersion,
        *,
        is_clean: bool,
        on_refused: Callable[[Publication, str], None],
        on_retained: Callable[[str, bytes], None],
    ) -> None:
        """A clean session discards the one that the broker has, and ends with its connection."""
        self.version = version
        self.unacknowledged: dict[int, Publication] = {}
        """By paho's numbers."""
        self._broker = broker
        self._topics = topics
        self._is_clean = is_clean
        self._on_refused = on_refused
        self._on_retained = on_retained

        # What the broker has said on the present connection.
        self._answer: ReasonCode | None = None
        self._limits: Properties | None = None
        self._farewell: ReasonCode | None = None

        # Every broker has to accept an id of 23 letters and digits.
        self._client = client = _PahoClient(
            CallbackAPIVersion.VERSION2,
            client_id=f"tensord{digest(topics.root)}"[:23],
            protocol=paho.MQTTv5 if version == "5" else paho.MQTTv311,
            clean_session=None if version == "5" else is_clean,
            reconnect_on_failure=False,
        )
        client.will_set(topics.status, OFFLINE, qos=1, retain=True)
        if broker.tls:
            client.tls_set_context(broker.tls)
        client.on_connect = self._on_connect
        client.on_disconnect = self._on_disconnect
        client.on_subscribe = self._on_subscribe
        client.on_publish = self._on_publish
        client.on_message = self._on_message

    @property
    def unacknowledged_events(self) -> int:
        """Any thread may ask."""
        return sum(not message.retain for message in list(self.unacknowledged.values()))

    @property
    def has_room(self) -> bool:
        window = min(_MAX_UNACKNOWLEDGED, getattr(self._limits, "ReceiveMaximum", _MAX_UNACKNOWLEDGED))
        is_writable = self._client.socket() is not None and not self._client.want_write()
        return is_writable and len(self.unacknowledged) < window

    def connect(self) -> None:
        """Returns once the broker has accepted."""
        self._answer = self._limits = self._farewell = None
        self._open_socket()
        while self._answer is None and self._client.socket():
            self._exchange()
        broker = self._broker
        if self._answer is None:
            wish = "a client certificate, give --cert-file" if broker.tls else "TLS, give --tls"
            raise NoMqttAnswerError(f"{broker} did not answer in MQTT; if it wants {wish}")
        if str(self._answer) == "Unsupported protocol version":
            raise MqttVersionError(f"{broker} does not speak MQTT {self.version}")
        if str(self._answer) in _LOGIN_REFUSALS:
            who = f"of {broker.login.username!r}" if broker.login.username else "without a user name"
            raise BrokerError(
                f"{broker} refused the login {who} ({self._answer}); check --username and --password-file"
            )
        if self._answer.is_failure:
            raise BrokerError(f"{broker} refused the connection: {self._answer}")

    def publish(self, message: Publication) -> None:
        size = len(message.topic.encode()) + len(message.payload) + _HEADER_BYTES
        if size > (limit := getattr(self._limits, "MaximumPacketSize", size)):
            self._on_refused(message, f"it has {size} bytes, and the broker's limit is {limit}")
            return
        qos = min(message.qos, getattr(self._limits, "MaximumQoS", 2))
        sent = self._client.publish(message.topic, message.payload, qos, message.retain)
        if qos:
            self.unacknowledged[sent.mid] = message

    def wait(self, doorbell: int) -> None:
        """Serve the connection until the broker has news or the descriptor is readable, or for a second."""
        if self._client.socket():
            self._exchange(doorbell)
        if not self._client.socket():
            farewell = self._farewell
            raise BrokerError(f"{self._broker} hung up: {farewell}" if farewell else f"lost {self._broker}")

    def disconnect(self) -> None:
        """The broker then drops the last will."""
        self._client.disconnect()

    def _open_socket(self) -> None:
        broker, options = self._broker, dict[str, Any]()
        if self.version == "5":
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = 0 if self._is_clean else _SESSION_SECONDS
            options = {"clean_start": self._is_clean, "properties": properties}
        self._client.username_pw_set(broker.login.username, broker.login.read_password())
        try:
            self._client.connect(broker.address.host, broker.address.port, _KEEPALIVE_SECONDS, **options)
        except ssl.SSLCertVerificationError as error:
            raise BrokerError(
                f"the certificate of {broker} is not trusted: {error.verify_message.rstrip('.')}; name the "
                "broker as its certificate does, and its authority with --ca-file"
            ) from None
        except (ssl.SSLError, ConnectionResetError) as error:
            raise BrokerError(
                f"cannot agree on TLS with {broker}: {error.strerror}; is that its port for TLS?"
            ) from None
        except OSError as error:
            raise BrokerError(f"cannot reach {broker}: {error.strerror or error}") from None

    def _exchange(self, *descriptors: int) -> None:
        sock: Any = self._client.socket()
        if not (isinstance(sock, ssl.SSLSocket) and sock.pending()):  # `select` cannot see what TLS has read.
            select.select([sock, *descriptors], [sock] if self._client.want_write() else [], [], 1)
        try:
            self._client.loop_read()
        except Exception as error:  # paho lets whatever its parser raises pass.
            sock.close()
            raise NoMqttAnswerError(f"{self._broker} sent something that is not MQTT ({error!r})") from None
        self._client.loop_write()
        self._client.loop_misc()

    def _on_connect(
        self, _: paho.Client, __: Any, flags: paho.ConnectFlags, reason: ReasonCode, limits: Properties | None
    ) -> None:
        self._answer, self._limits = reason, limits
        if reason.is_failure or self._is_clean:
            return
        if (events := self.unacknowledged_events) and not flags.session_present:
            log.warning("the broker has forgotten its sessions; events that it may have lost: %d", events)
        # Before anything is published, so that the broker answers with what it had until now.
        self._client.subscribe(self._topics.every_info)

    def _on_disconnect(
        self, _: paho.Client, __: Any, flags: paho.DisconnectFlags, reason: ReasonCode, ___: Properties | None
    ) -> None:
        if flags.is_disconnect_packet_from_server and reason.is_failure:
            self._farewell = reason

    def _on_subscribe(self, _: paho.Client, __: Any, ___: int, reasons: list[ReasonCode], ____: Any) -> None:
        if any(reason.is_failure for reason in reasons):
            log.warning(
                "the bridge may not read %s, so it cannot remove what an earlier one left",
                self._topics.every_info,
            )

    def _on_publish(self, _: paho.Client, __: Any, number: int, reason: ReasonCode, ___: Properties) -> None:
        message = self.unacknowledged.pop(number, None)
        # A broker that passed an event on just before the connection broke no longer knows its number.
        if message and reason.is_failure and str(reason) != "Packet identifier not found":
            self._on_refused(message, str(reason))

    def _on_message(self, _: paho.Client, __: Any, message: paho.MQTTMessage) -> None:
        if message.retain:  # Any other is the echo of what this bridge has just published.
            self._on_retained(message.topic, bytes(message.payload))
