"""One camera's topics, kept in step with the camera."""

from dataclasses import dataclass
from typing import Any

import msgspec

import tensord
from tensord_daemon.bridges.mqtt.census import Census
from tensord_daemon.bridges.mqtt.home_assistant import discovery
from tensord_daemon.bridges.mqtt.info import CameraInfo, Counted
from tensord_daemon.bridges.mqtt.outbox import BrokerOutbox
from tensord_daemon.bridges.mqtt.topics import OFFLINE, ONLINE, CameraTopics

_WORTH_A_SNAPSHOT = ("appeared", "entered", "crossed")
"""The picture of any other event shows an object that is leaving, and would replace a better one."""
_NO_CLASS = b"None"
"""What Home Assistant shows as unknown. An empty message would remove the topic."""


@dataclass(frozen=True)
class PublishingOptions:
    snapshots: bool
    discovery_prefix: str | None


class PublishedCamera:
    """Its events are published from the first. All else waits until the daemon has listed the camera."""

    def __init__(self, topics: CameraTopics, options: PublishingOptions, outbox: BrokerOutbox) -> None:
        self._topics = topics
        self._options = options
        self._outbox = outbox
        self._census = Census()
        self._listed: tensord.Camera | None = None
        self._info: CameraInfo | None = None
        self._count_topics: dict[Counted, str] = {}
        self._snapshot: bytes | None = None
        self._best_class = _NO_CLASS

    def note_listing(self, camera: tensord.Camera | None) -> None:
        """None if the daemon does not have it."""
        self._listed = camera
        if not camera:
            self._snapshot = None
        elif camera.state != "streaming" and not self._census.online:
            self._census.note_offline()
        self._update()
        if camera and camera.task:
            self._retain_totals(camera)

    def note_event(self, event: tensord.Event) -> None:
        """The event goes last, so that whoever acts on it finds its snapshot and the new counts."""
        self._census.note_event(event)
        if event.kind in _WORTH_A_SNAPSHOT and event.jpeg and self._options.snapshots:
            self._snapshot = event.jpeg
        elif event.kind == "offline":
            self._best_class = _NO_CLASS
        self._update()
        self._outbox.add_event(self._topics.events, _event_as_json(event))

    def note_missed_events(self) -> None:
        self._census.start_again()

    def note_result(self, result: tensord.Result) -> None:
        before = self._census.counts(), self._best_class
        try:
            self._census.note_result(result.time, result.detections())
        except tensord.UnsupportedModelError:  # It is a classifier.
            self._best_class = next((best.label.encode() for best in result.top_k(1)), b"") or _NO_CLASS
        if (self._census.counts(), self._best_class) != before:
            self._update()

    def note_retained(self, earlier: CameraInfo) -> None:
        """The broker has this from an earlier connection, or an earlier bridge."""
        self._update(earlier)
        self._remove_outdated(earlier, self._info)

    def _update(self, earlier: CameraInfo | None = None) -> None:
        info = self._describe(self._listed, earlier) if self._listed else None
        if info != self._info:
            self._announce(info)
        if not info:
            return
        retain, topics = self._outbox.retain, self._topics
        if info.is_classifier:
            retain(topics.best_class, self._best_class)
        if info.has_snapshot and self._snapshot:
            # Unacknowledged: it is sent again with each connection, and a broker may refuse it for its size.
            retain(topics.snapshot, self._snapshot, qos=0)
        if (counts := self._census.counts()) is not None:
            for counted, topic in self._count_topics.items():
                retain(topic, b"%d" % counts[counted])
        retain(topics.status, ONLINE if self._census.online else OFFLINE)

    def _retain_totals(self, camera: tensord.Camera) -> None:
        """They are the daemon's own, so they include the events that no bridge has heard."""
        assert self._info is not None
        retain, topics = self._outbox.retain, self._topics
        for zone, label in self._info.entered:
            entries = camera.entries if label is None else camera.entries_by_class.get(label, {})
            retain(topics.entries(zone, label), b"%d" % entries.get(zone, 0))
        for line, way, label in self._info.crossed:
            crossings = camera.crossings if label is None else camera.crossings_by_class.get(label, {})
            retain(topics.crossings(line, way, label), b"%d" % crossings.get(line, {}).get(way, 0))

    def _describe(self, camera: tensord.Camera, earlier: CameraInfo | None) -> CameraInfo:
        known = [info for info in (self._info, earlier) if info and info.task]
        if known and not camera.task and (camera.model or camera.state == "ended"):
            # Its model is still loading, or its configuration has a fault. That must not cost it its entities.
            model, task, classes, zones = known[0].model, known[0].task, known[0].classes, known[0].zones
            lines = known[0].lines
        else:
            model, zones = camera.model, tuple(camera.zones)
            lines = {name: tuple(counts) for name, counts in camera.crossings.items()}
            task = "classify" if camera.decoder == "class_map" else camera.task
            seen = self._census.labels.union(*(info.classes for info in known if info.model == model))
            classes = camera.classes or tuple(
                sorted(seen.union(camera.entries_by_class, camera.crossings_by_class))
            )
        return CameraInfo(
            camera=camera.name,
            model=model,
            task=task,
            classes=classes,
            zones=zones,
            lines=lines,
            snapshots=self._options.snapshots,
            discovery_prefix=self._options.discovery_prefix,
        )

    def _announce(self, info: CameraInfo | None) -> None:
        """In this order, the broker's info covers all the camera's topics, wherever the bridge is interrupted."""
        if self._info:
            self._remove_outdated(self._info, info)
        self._info = info
        if info:
            self._count_topics = {counted: self._topics.count(*counted) for counted in info.counted}
            self._outbox.retain(self._topics.info, msgspec.json.encode(info))
            for topic, payload in discovery(self._topics, info).items():
                self._outbox.retain(topic, payload)

    def _remove_outdated(self, old: CameraInfo, new: CameraInfo | None) -> None:
        kept = set(self._retained_topics(new) if new else ())
        for topic in self._retained_topics(old):
            if topic not in kept:
                self._outbox.remove(topic)

    def _retained_topics(self, info: CameraInfo) -> list[str]:
        topics = self._topics
        return [
            *discovery(topics, info),
            *(topics.count(*counted) for counted in info.counted),
            *(topics.entries(*entered) for entered in info.entered),
            *(topics.crossings(*crossed) for crossed in info.crossed),
            *([topics.snapshot] if info.has_snapshot else []),
            *([topics.best_class] if info.is_classifier else []),
            topics.status,
            topics.info,
        ]


def _event_as_json(event: tensord.Event) -> bytes:
    """As `tensord watch --events --json` prints it, but without a mask, whose size has no useful bound."""
    fields: dict[str, Any] = {"camera": event.camera, "kind": event.kind, "time": event.time}
    fields |= {key: value for key in ("name", "direction") if (value := getattr(event, key)) is not None}
    if found := event.detection:
        keys = ("index", "label", "score", "box", "track", "zones", "classes")
        fields["detection"] = {key: getattr(found, key) for key in keys}
        if found.keypoints:
            points = [(round(x, 1), round(y, 1), round(score, 3)) for x, y, score in found.keypoints]
            fields["detection"]["keypoints"] = points
    return msgspec.json.encode(fields)
