"""Working out what a model's outputs mean. The daemon does it once, and a client again only if a call overrules it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from numpy.typing import NDArray

from tensord._answers import ImageLayout
from tensord._answers.structs import FIT_NAMES, VisionTensors, exception_of, head_from_c, head_to_c
from tensord._ports import Port
from tensord_native.vision import ffi, library
from tensord_shm.errors import InvalidArgumentError, UnsupportedModelError
from tensord_shm.labels import Labels, fit_labels
from tensord_shm.protocol.metadata import Head, OutputFacts, Statement


class Shapes(NamedTuple):
    """Of one run."""

    image: ImageLayout | None
    outputs: Sequence[OutputFacts]


def recognize(
    head: Head, shapes: Shapes, labels: Labels | None = None, arrays: Sequence[NDArray[Any]] | None = None
) -> Head:
    """With as many of its questions answered as the shapes allow, and the values if there are any."""
    tensors, error = VisionTensors(shapes.outputs), ffi.new("vision_error *")
    if arrays is not None:
        tensors.point_at(arrays)
    struct = head_to_c(head, len(labels.readings[0]) if labels else 0)
    run = tensors.as_run(shapes.image, takes_size=head.size_input is not None)
    fault = None if library.vision_recognize(struct, run, error) else exception_of(error)
    # Other faults, such as NaN, are those of one run.
    return replace(
        head_from_c(struct, head), refusal=str(fault) if isinstance(fault, UnsupportedModelError) else ""
    )


def blank(head: Head, decoder: str = "") -> Head:
    """Only what holds whatever the decoder."""
    return Head(decoder=decoder, score_step=head.score_step, size_input=head.size_input)


def overrule(head: Head, shapes: Shapes, decoder: str | None, labels: Labels | None) -> Head:
    """The head as it is once somebody has named its decoder or its classes."""
    if decoder and (decoder != head.decoder or head.refusal):
        return recognize(blank(head, decoder), shapes, labels)
    if decoder and head.decoded is False:  # That may have been assumed, to rule out other families.
        head = replace(head, decoded=None)
    if labels is None:
        return head
    # As many names as YOLOv8's table has columns for settle what the table left in doubt.
    if head.refusal or head.keypoint_count:
        plain = recognize(blank(head), shapes, labels)
        if plain.decoder == "yolov8" and plain.class_count == len(labels.readings[0]) != head.class_count:
            return plain if head.decoder != "rotated" else head
    return head if head.refusal else recognize(head, shapes, labels)


def check_frame_is_enough(head: Head, inputs: Sequence[Port]) -> None:
    """For whatever feeds a model nothing but frames. A further input, such as a mask, would stay all zeros."""
    if len(inputs) > 1 and head.size_input is None:
        names = ", ".join(repr(port.name) for port in inputs)
        raise InvalidArgumentError(f"the model takes the inputs {names}, and a frame fills only one of them")


def name_classes(head: Head, labels: Labels | None) -> tuple[Head, tuple[str, ...]]:
    """The names by class index. Labels that do not fit leave the model usable, and the head says what is wrong."""
    head = replace(head, label_fault="")
    if labels is None:
        return head, ()
    # A decoder that refuses the outputs may have miscounted them, and the labels are not what is wrong.
    is_refused = head.decoder and head.refusal
    if not is_refused and (head.class_count or head.background is not None):
        try:
            return head, fit_labels(labels, head.class_count or None, background=bool(head.background))
        except InvalidArgumentError as fault:
            head = replace(head, label_fault=str(fault))
    return head, labels.readings[0]


def fits(head: Head, shapes: Shapes) -> bool:
    """Whether the head's decoder is one for these shapes, even if it refuses them for another reason."""
    tensors = VisionTensors(shapes.outputs)
    return bool(library.vision_fits(head_to_c(head, 0), tensors.as_run(shapes.image)))


def convention(head: Head, shapes: Shapes) -> Statement:
    """How the head's family is customarily fed."""
    tensors = VisionTensors(shapes.outputs)
    wishes = library.vision_convention(head_to_c(head, 0), tensors.as_run(shapes.image))
    if not wishes:
        return Statement()
    fit = FIT_NAMES[wishes.fit]
    custom = {
        "fit": fit,
        "size": (wishes.side, wishes.side) if wishes.side else None,
        "pad": None if fit == "stretch" else wishes.pad,
        "channel_order": ("bgr" if wishes.bgr else "rgb") if wishes.scale_count else None,
        "mean": [wishes.mean[channel] for channel in range(wishes.mean_count)] or None,
        "scale": [wishes.scale[channel] for channel in range(wishes.scale_count)] or None,
    }
    return msgspec.convert(custom, Statement)
