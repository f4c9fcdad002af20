"""The board's topics, kept in step with the daemon. Any thread may use it."""

import logging
import threading
from collections.abc import Sequence

import msgspec

import tensord
from tensord_daemon.bridges.mqtt.camera import PublishedCamera, PublishingOptions
from tensord_daemon.bridges.mqtt.info import CameraInfo
from tensord_daemon.bridges.mqtt.outbox import BrokerOutbox
from tensord_daemon.bridges.mqtt.topics import OFFLINE, ONLINE, BoardTopics, CameraTopics, checked_prefix

log = logging.getLogger(__name__)


class PublishedBoard:
    def __init__(self, topics: BoardTopics, options: PublishingOptions, outbox: BrokerOutbox) -> None:
        self._topics = topics
        self._options = options
        self._outbox = outbox
        self._lock = threading.Lock()
        self._cameras: dict[str, PublishedCamera] = {}
        self._retained: dict[str, CameraInfo] = {}
        """What the broker had. It waits for the next listing: only the daemon can say that a camera is gone."""
        self.note_absent_daemon()

    def note_listing(self, cameras: Sequence[tensord.Camera]) -> None:
        listed = {camera.name: camera for camera in cameras}
        with self._lock:
            for name in {**self._cameras, **listed}:
                self._camera(name).note_listing(listed.get(name))
            while self._retained:
                name, info = self._retained.popitem()
                self._camera(name).note_retained(info)
            self._outbox.retain(self._topics.status, ONLINE)

    def note_absent_daemon(self) -> None:
        self._outbox.retain(self._topics.status, OFFLINE)

    def note_event(self, event: tensord.Event) -> None:
        with self._lock:
            self._camera(event.camera).note_event(event)

    def note_missed_events(self, count: int) -> None:
        log.warning("events that the daemon could not deliver to the bridge: %d", count)
        self._outbox.note_missed(count)
        with self._lock:
            for camera in self._cameras.values():
                camera.note_missed_events()

    def note_result(self, result: tensord.Result) -> None:
        assert result.camera is not None
        with self._lock:
            self._camera(result.camera).note_result(result)

    def note_retained(self, topic: str, payload: bytes) -> None:
        """A message that the broker has kept on one of the `info` topics."""
        try:
            info = msgspec.json.decode(payload, type=CameraInfo)
            if info.discovery_prefix:
                checked_prefix("discovery_prefix", info.discovery_prefix)
        except (msgspec.DecodeError, UnicodeError, RecursionError, tensord.ConfigError) as error:
            log.warning("ignoring %s, which this release did not write: %s", topic, error)
            return
        if CameraTopics(self._topics, info.camera).info == topic:
            with self._lock:
                self._retained[info.camera] = info

    def _camera(self, name: str) -> PublishedCamera:
        if name not in self._cameras:
            topics = CameraTopics(self._topics, name)
            self._cameras[name] = PublishedCamera(topics, self._options, self._outbox)
        return self._cameras[name]
