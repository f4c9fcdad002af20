"""Between tensord's records and the structs of native/vision."""

from collections.abc import Sequence
from typing import Any

import msgspec
from numpy.typing import NDArray

from tensord._answers import ImageLayout
from tensord_native.vision import ffi, library
from tensord_shm.errors import Error, error_from_code
from tensord_shm.protocol.metadata import Head, OutputFacts

_ANSWERS = (None, False, True)
_QUESTIONS = ("logits", "background", "in_pixels", "keypoints_in_pixels", "swapped", "decoded")
_NUMBERS = ("class_count", "keypoint_count", "keypoint_fields", "score_step")


def _names(name_of: Any) -> tuple[str, ...]:
    names: list[str] = []
    while name := name_of(len(names)):
        names.append(ffi.string(name).decode())
    return tuple(names)


DECODER_NAMES = _names(library.vision_decoder_name)
TASK_NAMES = _names(library.vision_task_name)
FIT_NAMES = _names(library.vision_fit_name)


def exception_of(error: Any) -> Error:
    return error_from_code(
        ffi.string(error.code).decode(), ffi.string(error.message).decode(errors="replace")
    )


class VisionTensors:
    """An array of `vision_tensor`, and the memory that it points to."""

    def __init__(self, outputs: Sequence[OutputFacts]) -> None:
        self._fields = [_tensor_fields(output) for output in outputs]
        self.array = ffi.new("vision_tensor[]", self._fields)
        self._elements = list(self.array)

    def point_at(self, arrays: Sequence[NDArray[Any]]) -> None:
        """The caller keeps the arrays alive for as long as the library reads them."""
        for tensor, array in zip(self._elements, arrays, strict=True):
            tensor.data = ffi.from_buffer(array)

    def as_run(self, image: ImageLayout | None, *, takes_size: bool = False) -> Any:
        return ffi.new("vision_run *", [image or (), takes_size, len(self.array), self.array])


def _tensor_fields(output: OutputFacts) -> dict[str, Any]:
    port = output.port
    fields = {
        "name": ffi.new("char[]", port.name.encode(errors="replace")),
        "dtype": getattr(library, f"VISION_{port.dtype.upper()}"),
        "rank": len(output.shape),
        "sizes": output.shape,
        "logits": _ANSWERS.index(output.logits),
        "hidden_step": output.hidden_step,
        "varies": output.varies,
    }
    if quantization := port.quantization:
        fields["scale_count"] = len(quantization.scales)
        fields["scales"] = ffi.new("double[]", quantization.scales)
        fields["zero_points"] = ffi.new("int64_t[]", quantization.zero_points)
        fields["axis"] = quantization.axis or 0
    return fields


def head_to_c(head: Head, label_count: int) -> Any:
    return ffi.new(
        "vision_head *",
        {
            "decoder": _number(DECODER_NAMES, head.decoder),
            "task": _number(TASK_NAMES, head.task),
            "label_count": label_count,
            **{name: getattr(head, name) for name in _NUMBERS},
            **{name: _ANSWERS.index(getattr(head, name)) for name in _QUESTIONS},
        },
    )


def head_from_c(struct: Any, before: Head) -> Head:
    """`before` has the fields that the struct lacks."""
    return msgspec.structs.replace(
        before,
        decoder=DECODER_NAMES[struct.decoder],
        task=TASK_NAMES[struct.task],
        **{name: getattr(struct, name) for name in _NUMBERS},
        **{name: _ANSWERS[getattr(struct, name)] for name in _QUESTIONS},
    )


def _number(names: tuple[str, ...], name: str) -> int:
    """A later daemon may name what this client does not know. The outputs then speak for themselves."""
    return names.index(name) if name in names else 0
