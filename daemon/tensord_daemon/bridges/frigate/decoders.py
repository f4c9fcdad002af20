"""Which of the vision library's decoders Frigate's six model types stand for, and Frigate's rules for the rows."""

from typing import NamedTuple

from tensord import UnsupportedModelError
from tensord._answers import BoxFilter, RunArrays
from tensord._answers.reader import AnswerReader
from tensord_daemon.bridges.frigate.wire import ROWS, ModelType, Row

THRESHOLD = 0.4
"""Frigate reads no row with a lower score."""

_WITHOUT_OVERLAPS = BoxFilter(THRESHOLD, iou=0.4, across_classes=True)
_AS_THEY_ARE = BoxFilter(THRESHOLD, iou=1)
"""For a model that has dropped overlaps itself."""


class _Type(NamedTuple):
    decoders: tuple[str, ...]
    """If the model's own is not among them, the first that takes its outputs."""
    selection: BoxFilter
    expects: str
    first_class: int = 0
    """The model's class that is class 0 to Frigate."""


_TYPES = {
    "ssd": _Type(
        ("ssd", "count_first"), _AS_THEY_ARE, "boxes (1, N, 4), classes and scores (1, N), and a count"
    ),
    "yologeneric": _Type(
        ("yolov8", "yolov5", "yolov10", "yolov9_split", "yolov7_grids"),
        _WITHOUT_OVERLAPS,
        "one output such as (1, 4 + classes, N), boxes (1, N, 64) with scores, or three grids",
    ),
    "yolox": _Type(("yolox",), _WITHOUT_OVERLAPS, "one output (1, grid cells, 5 + classes)"),
    "yolonas": _Type(("flat_list",), _AS_THEY_ARE, "one output (N, 7)"),
    "dfine": _Type(("boxes",), _WITHOUT_OVERLAPS, "labels (1, N), boxes (1, N, 4) and scores (1, N)"),
    "rfdetr": _Type(
        ("rfdetr",), _WITHOUT_OVERLAPS, "boxes (1, N, 4) and logits (1, N, classes)", first_class=1
    ),
}


class OutputDecoder:
    """Reads one model's outputs as the type that Frigate says it has. Any thread may use it."""

    def __init__(self, reader: AnswerReader) -> None:
        self._reader = reader
        self._by_type: dict[ModelType, AnswerReader] = {}

    def decode(self, model_type: ModelType, run: RunArrays) -> list[Row]:
        """What reaches the threshold, best first."""
        assert run.image is not None
        kind, (width, height) = _TYPES[model_type], run.image[:2]
        if (reader := self._by_type.get(model_type)) is None:
            reader = self._by_type[model_type] = self._choose(model_type, run)
        return [
            (index - kind.first_class, score, [y0 / height, x0 / width, y1 / height, x1 / width])
            for index, score, (x0, y0, x1, y1) in reader.boxes(run, kind.selection, ROWS)
            if index >= kind.first_class
        ]

    def _choose(self, model_type: ModelType, run: RunArrays) -> AnswerReader:
        """Frigate names the classes itself, so the model's labels are left out."""
        kind, head = _TYPES[model_type], self._reader.recognize(run)
        if head.decoder in (*kind.decoders, "rotated"):
            return self._reader.overruled(run, None, ())
        decoder = next((name for name in kind.decoders if self._reader.takes(run, name)), None)
        # YOLOv8's decoder takes any table, so it must not overrule a head that is known to be another's.
        if decoder and not (decoder == "yolov8" and head.decoder and not head.refusal):
            return self._reader.overruled(run, decoder, ())
        shapes = ", ".join(str(array.shape) for array in run.arrays)
        raise UnsupportedModelError(
            f"the model type {model_type} has {kind.expects}, but the model gives {shapes}"
            + (f", which the decoder {head.decoder} reads" if head.decoder else "")
            + "; correct model_type in Frigate's configuration"
        )
