"""How a frame fills an input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensord._answers import ImageLayout
from tensord._answers.structs import FIT_NAMES, VisionTensors, exception_of
from tensord_native.vision import ffi, library
from tensord_shm.protocol.frames import Box
from tensord_shm.protocol.metadata import OutputFacts
from tensord_shm.specs import Metadata, PortSpec, Shape


class Fitting(NamedTuple):
    image: ImageLayout
    source: Box
    target: Box
    gain: tuple[float, float, float]
    bias: tuple[float, float, float]


def image_of(port: PortSpec, shape: Shape) -> ImageLayout | None:
    tensors, image = VisionTensors([OutputFacts(port, shape)]), ffi.new("vision_image *")
    return _image(image) if library.vision_image_of(tensors.array, image, ffi.new("vision_error *")) else None


def plan(
    port: PortSpec, shape: Shape, wishes: Metadata, frame_size: tuple[int, int], crop: Box | None
) -> Fitting:
    tensors, wanted = VisionTensors([OutputFacts(port, shape)]), _Wishes(wishes)
    made, error = ffi.new("vision_plan *"), ffi.new("vision_error *")
    box = ffi.NULL if crop is None else ffi.new("vision_box *", crop)
    if not library.vision_plan_frame(tensors.array, wanted.struct, *frame_size, box, made, error):
        raise exception_of(error)
    source, target = made.placement.source, made.placement.target
    return Fitting(_image(made.image), _box(source), _box(target), _three(made.gain), _three(made.bias))


def keeps_levels(port: PortSpec, scale: Sequence[float]) -> bool:
    """Whether an 8-bit input still shows a picture after this scale."""
    tensors, wanted = VisionTensors([OutputFacts(port, ())]), _Wishes(Metadata(scale=tuple(scale)))
    return bool(library.vision_keeps_levels(tensors.array, wanted.struct))


class _Wishes:
    """A `vision_wishes`, and the memory that it points to."""

    def __init__(self, wishes: Metadata) -> None:
        self._mean, self._scale = (
            ffi.new("double[]", values or ()) for values in (wishes.mean, wishes.scale)
        )
        fields = {"fit": FIT_NAMES.index(wishes.fit or "stretch")}
        fields |= {"mean_count": len(self._mean), "scale_count": len(self._scale)}
        self.struct = ffi.new("vision_wishes *", fields | {"mean": self._mean, "scale": self._scale})


def _image(image: Any) -> ImageLayout:
    return ImageLayout(image.width, image.height, image.channels, bool(image.channels_first))


def _box(box: Any) -> Box:
    return box.x0, box.y0, box.x1, box.y1


def _three(values: Any) -> tuple[float, float, float]:
    return values[0], values[1], values[2]
