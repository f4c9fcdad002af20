"""Takes what is in the outbox to the broker, and connects again for ever. One thread runs it."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from tensord import ConfigError
from tensord_daemon.bridges.mqtt.broker import Broker
from tensord_daemon.bridges.mqtt.outbox import BrokerOutbox, Publication
from tensord_daemon.bridges.mqtt.session import (
    BrokerError,
    BrokerSession,
    MqttVersion,
    MqttVersionError,
    NoMqttAnswerError,
)
from tensord_daemon.bridges.mqtt.topics import OFFLINE, BoardTopics
from tensord_daemon.bridges.mqtt.trouble import LastingTrouble

log = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_STEADY_SECONDS = 2 * _LONGEST_PAUSE
"""Two bridges with one name throw each other out, so neither stays connected for this long."""
_SUSPICIOUS_BRIEF_CONNECTIONS = 3


class BrokerLink:
    def __init__(
        self,
        broker: Broker,
        topics: BoardTopics,
        outbox: BrokerOutbox,
        on_retained: Callable[[str, bytes], None],
    ) -> None:
        self._broker = broker
        self._topics = topics
        self._outbox = outbox
        self._new_session = partial(
            BrokerSession, broker, topics, on_refused=self._give_up, on_retained=on_retained
        )
        self._session: BrokerSession | None = None
        self._stopping = threading.Event()
        self._trouble = LastingTrouble()
        self._pause = _SHORTEST_PAUSE
        self._brief_connections = 0

    @property
    def undelivered_events(self) -> int:
        session = self._session
        return self._outbox.waiting_events + (session.unacknowledged_events if session else 0)

    def run(self) -> None:
        """Until `stop`."""
        self._attempt()
        while not self._stopping.wait(self._pause):
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._attempt()
        if self.undelivered_events:  # The broker may have come back during the pause.
            self._attempt()

    def stop(self) -> None:
        """`run` returns once a connected broker has all that waits."""
        self._stopping.set()
        self._outbox.doorbell.ring()

    def _attempt(self) -> None:
        try:
            self._publish_while_connected(self._connect())
        except (BrokerError, ConfigError) as error:  # The password file is read for each connection.
            self._trouble.report(str(error))

    def _connect(self) -> BrokerSession:
        session = self._session = self._session or self._new_session(self._greet(), is_clean=False)
        try:
            session.connect()
        except MqttVersionError as error:  # Another broker has taken the place of the one that was greeted.
            self._session = None
            for message in session.unacknowledged.values():
                self._give_up(message, str(error))
            raise
        self._trouble.end()
        log.info(
            "publishing to %s under %s, in MQTT %s", self._broker.address, self._topics.root, session.version
        )
        return session

    def _greet(self) -> MqttVersion:
        """Find the broker's version with a brief connection, which also discards an earlier bridge's session.

        This bridge numbers its messages from 1 again, and in that session they could pass for repeats.
        """
        try:
            (session := self._new_session("5", is_clean=True)).connect()
        except (MqttVersionError, NoMqttAnswerError):
            (session := self._new_session("3.1.1", is_clean=True)).connect()
        session.disconnect()
        return session.version

    def _publish_while_connected(self, session: BrokerSession) -> None:
        began, outbox = time.monotonic(), self._outbox
        outbox.repeat_retained()
        try:
            while True:
                outbox.doorbell.silence()
                is_stopping = self._stopping.is_set()
                while session.has_room and (message := outbox.take()):
                    session.publish(message)
                if is_stopping and session.has_room and not session.unacknowledged:
                    break
                session.wait(outbox.doorbell.descriptor)
        except BrokerError as error:
            self._brief_connections += 1
            if time.monotonic() - began > _STEADY_SECONDS:
                self._pause, self._brief_connections = _SHORTEST_PAUSE, 0
            raise BrokerError(f"{error}{self._advice(session)}") from None
        session.publish(Publication(self._topics.status, OFFLINE, qos=1, retain=True))
        session.disconnect()

    def _advice(self, session: BrokerSession) -> str:
        if self._brief_connections < _SUSPICIOUS_BRIEF_CONNECTIONS:
            return ""
        advice = f"; if another bridge is also named {self._topics.name!r}, give each a --name of its own"
        if session.version == "3.1.1":  # Such a broker cannot tell its limits, and hangs up instead.
            advice += "; if the broker limits the size of messages, give --no-snapshots"
        return advice

    def _give_up(self, message: Publication, reason: str) -> None:
        log.warning("the broker does not take %s: %s", message.topic, reason)
        if not message.retain:
            self._outbox.note_missed(1)
