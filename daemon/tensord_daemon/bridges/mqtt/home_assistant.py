"""Home Assistant's discovery messages. Each camera is a device, and each of its topics an entity."""

from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

import msgspec

from tensord_daemon.bridges.mqtt.info import CameraInfo
from tensord_daemon.bridges.mqtt.topics import OFFLINE, ONLINE, CameraTopics, digest

_VERSION = metadata.version("tensord")
_EVENT_TYPES = ("appeared", "entered", "crossed", "exited", "vanished")
# Home Assistant wants the key `event_type`, and ignores the empty text that `online` and `offline` give.
# No name of a user's may ever be part of a template.
_EVENT_TEMPLATE = (
    "{% if value_json.detection is defined %}"
    "{{ dict(event_type=value_json.kind, name=value_json.get('name'), direction=value_json.get('direction'), "
    "label=value_json.detection.label, score=value_json.detection.score, track=value_json.detection.track) "
    "| to_json }}{% endif %}"
)


class _Entity(NamedTuple):
    component: str
    name: str
    topic: str
    options: dict[str, Any]
    needs_the_camera: bool = False
    """Whether it is unavailable while the camera is offline. Otherwise only the bridge has to be online."""


def discovery(topics: CameraTopics, info: CameraInfo) -> dict[str, bytes]:
    """The messages, by their topics."""
    if not info.discovery_prefix:
        return {}
    device = {
        "identifiers": [f"tensord_{digest(topics.root)}"],
        "name": topics.name,
        "manufacturer": "tensord",
        "model": f"Camera on {topics.board.name}",
        "sw_version": _VERSION,
    }
    messages = {}
    for entity in _entities(topics, info):
        # An id may have only letters, digits, `_` and `-`. Spelling names in those would merge some.
        unique_id = f"tensord_{digest(entity.topic)}"
        needed = (topics.board.status, topics.status) if entity.needs_the_camera else (topics.board.status,)
        messages[f"{info.discovery_prefix}/{entity.component}/{unique_id}/config"] = msgspec.json.encode(
            {
                "name": entity.name,
                "unique_id": unique_id,
                "image_topic" if entity.component == "image" else "state_topic": entity.topic,
                **entity.options,
                "availability": [{"topic": topic} for topic in needed],
                "availability_mode": "all",
                "device": device,
                "origin": {"name": "tensord", "sw_version": _VERSION},
            }
        )
    return messages


def _entities(topics: CameraTopics, info: CameraInfo) -> Iterator[_Entity]:
    connectivity = {
        "device_class": "connectivity",
        "entity_category": "diagnostic",
        "payload_on": ONLINE.decode(),
        "payload_off": OFFLINE.decode(),
    }
    yield _Entity("binary_sensor", "Online", topics.status, connectivity)
    if info.is_classifier:
        yield _Entity("sensor", "Class", topics.best_class, {"icon": "mdi:label"}, needs_the_camera=True)
    if info.is_detector:
        options = {"event_types": _EVENT_TYPES, "value_template": _EVENT_TEMPLATE, "qos": 2}
        yield _Entity("event", "Event", topics.events, options)
    if info.has_snapshot:
        yield _Entity("image", "Snapshot", topics.snapshot, {"content_type": "image/jpeg"})
    for zone, label in info.counted:
        name = _named("object" if label is None else label, "count" if zone is None else f"count in {zone}")
        counter = {"state_class": "measurement", "icon": "mdi:counter"}
        yield _Entity("sensor", name, topics.count(zone, label), counter, needs_the_camera=True)
    # Home Assistant takes a fall of such a sensor for a new start, as when the daemon restarts, and goes on adding.
    total = {"state_class": "total_increasing", "icon": "mdi:sigma"}
    for zone, label in info.entered:
        yield _Entity("sensor", _named(label, f"entries into {zone}"), topics.entries(zone, label), total)
    for line, way, label in info.crossed:
        name = _named(label, f"crossings of {line} going {way}")
        yield _Entity("sensor", name, topics.crossings(line, way, label), total)


def _named(label: str | None, quantity: str) -> str:
    name = quantity if label is None else f"{label} {quantity}"
    return name[:1].upper() + name[1:]
