"""What Ultralytics' exporters write: one dictionary, in a TFLite archive, ONNX's metadata or a metadata.yaml."""

import ast
import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from tensord_shm.errors import InvalidArgumentError
from tensord_shm.labels import documents, labels_from
from tensord_shm.protocol.metadata import SIDECAR, Statement

ORIGIN = "Ultralytics' metadata"

_MAX_LITERAL_CHARACTERS = 1 << 20
_LITERAL_KEYS = ("names", "imgsz", "args", "end2end", "kpt_shape", "kpt_names")
_MARKS = ("stride", "imgsz")
"""Any exporter might write "names" or "task". These show that it was Ultralytics'."""
_BY_TASK: dict[str, dict[str, Any]] = {
    "classify": {"task": "classify"},
    "detect": {"task": "detect"},
    "pose": {"task": "pose"},
    "segment": {"task": "segment"},
    "semantic": {"task": "segment", "decoder": "class_map"},
    "obb": {"decoder": "rotated"},
}
_FITS: dict[str, dict[str, Any]] = {
    "classify": {"fit": "center_crop"},
    "semantic": {"fit": "letterbox", "pad": 114},
}
"""A detector's fit goes by its head, since YOLO and RT-DETR differ in it."""

_log = logging.getLogger(__name__)


class _Facts(msgspec.Struct):
    description: str = ""
    task: str = ""
    head: str = ""
    imgsz: tuple[int, int] | int | None = None
    """Height and width."""
    names: Any = None
    args: dict[str, Any] = {}
    end2end: bool = False
    kpt_shape: tuple[int, int] | None = None
    kpt_names: dict[Any, tuple[str, ...]] | None = None
    """For each class."""


def from_text(text: str) -> Statement:
    """JSON, or a dictionary as Python prints it."""
    try:
        return _statement(msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return _statement(_literal(text))


def from_properties(properties: Mapping[str, str]) -> Statement:
    """ONNX's, each of whose values is as Python prints it."""
    literals = {key: _literal(properties[key]) for key in _LITERAL_KEYS if key in properties}
    return _statement({**properties, **literals})


def from_sidecar(text: str) -> Statement:
    """Nothing if the file is not Ultralytics'. People edit this one, so a fault in it raises ValueError."""
    document = documents.load(text, ".yaml")
    if isinstance(document, dict) and any(key in document for key in (*_MARKS, "task")):
        return _read(document, SIDECAR)
    return Statement()


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text) if len(text) <= _MAX_LITERAL_CHARACTERS else None
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def _statement(document: object) -> Statement:
    """A model runs without its metadata, so a fault in that is only logged."""
    try:
        return _read(document, ORIGIN) if isinstance(document, dict) else Statement()
    except ValueError as error:
        _log.warning("ignoring %s: %r", ORIGIN, str(error)[:300])
        return Statement()


def _read(document: dict[Any, Any], source: str) -> Statement:
    given = {key: value for key, value in document.items() if isinstance(key, str) and value is not None}
    try:
        facts = msgspec.convert(given, _Facts, strict=False)
        task = facts.task.lower()
        fields = _BY_TASK.get(task, {}) | _sizes(facts)
        if facts.names:
            fields["labels"] = labels = labels_from(facts.names, source)
            fields["class_count"] = len(labels.readings[0])
        # YOLOv5's exporter names no task, and normalises its classifiers otherwise.
        if task and any(key in document for key in _MARKS):
            fields |= {"scale": (1 / 255,), "channel_order": "rgb"} | _FITS.get(task, {})
        return Statement(**{"decoder": _decoder(facts), **fields}).checked()
    except (msgspec.ValidationError, InvalidArgumentError) as error:
        raise ValueError(str(error)) from None


def _decoder(facts: _Facts) -> Any:
    """Only where the shapes would leave doubt."""
    name = facts.description.partition(" trained on")[0]  # Such as "Ultralytics rt-detr-l model".
    if facts.head == "RTDETRDecoder" or "rtdetr" in name.lower().replace("-", ""):
        return "rtdetr"
    return "yolov10" if facts.end2end or str(facts.args.get("nms")).lower() == "true" else None


def _sizes(facts: _Facts) -> dict[str, Any]:
    names = next(iter((facts.kpt_names or {}).values()), None)
    sides = (facts.imgsz,) * 2 if isinstance(facts.imgsz, int) else facts.imgsz
    return {"size": sides and sides[::-1], "keypoint_shape": facts.kpt_shape, "keypoint_names": names}
