"""Finds the facts about a compiled model: from its file, its ports, and one run on a blank picture."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord._answers import fitting, heads
from tensord_daemon.model_facts import ModelFacts, PictureInput
from tensord_daemon.worker.meaning.settling import Statements, recognize_as_said
from tensord_drivers import ModelSource, Program
from tensord_drivers.formats.metadata.endings import Ending
from tensord_drivers.formats.metadata.files import read_facts
from tensord_shm.protocol.metadata import Head, OutputFacts, Statement
from tensord_shm.specs import DYNAMIC, PortSpec, Shape, Signature, image_sides, sized_shape

Arrays = list[NDArray[Any]]

_TRIAL_SIDE = 256
"""For an input of any size: quick to run, and a multiple of every stride."""
_LARGEST_TRIAL_SIDE = 1280


def study(program: Program, source: ModelSource, run: Callable[[Arrays], Arrays | None]) -> ModelFacts:
    """`run` gives the first signature's outputs for these inputs, or None if the model refuses them."""
    signature, file = program.signatures[0], read_facts(source)
    counted = Statement(class_count=file.graph.class_count)
    everything = (("the driver", Statement.of(program.metadata)), *file.statements, ("the graph", counted))
    statements = tuple((origin, statement) for origin, statement in everything if statement.said())
    said = Statements(statements).merged()

    picture = _find_picture(signature, file.graph.picture_shape, said.size)
    head = Head(size_input=_find_size_input(signature) if picture else None)
    endings = [file.graph.endings.get(port.name, Ending()) for port in signature.outputs]
    arrays = None
    if picture and not _is_plain_classifier(signature.outputs, endings):
        arrays = run(_blank_inputs(signature, picture, head.size_input))

    shapes = [array.shape for array in arrays] if arrays else _declared_shapes(signature)
    outputs = None
    if shapes is not None:
        outputs = tuple(
            OutputFacts(port, shape, ending.logits, ending.hidden_step, varies=_varies(port, signature))
            for port, shape, ending in zip(signature.outputs, shapes, endings, strict=True)
        )
        image = fitting.image_of(picture.port, picture.tried_shape) if picture else None
        head = recognize_as_said(head, heads.Shapes(image, outputs), said, arrays)
    gives_mask = any(
        ending.squashed and output.shape == port.shape and output.shape[-1:] not in ((), (1,))
        for output, ending in zip(signature.outputs, endings, strict=True)
        for port in signature.inputs
    )
    return ModelFacts(
        statements=statements, picture=picture, outputs=outputs, head=head, gives_mask=gives_mask
    )


def _find_picture(
    signature: Signature, hint: Shape | None, size: tuple[int, int] | None
) -> PictureInput | None:
    sides = size if size and 1 < min(size) <= max(size) <= _LARGEST_TRIAL_SIDE else (_TRIAL_SIDE,) * 2
    for port in signature.inputs:
        shape = (1, *port.shape[1:]) if len(port.shape) == 4 and port.shape[0] == DYNAMIC else port.shape
        if hint and (port.any_rank or shape == (1, DYNAMIC, DYNAMIC, DYNAMIC)):
            shape = hint
        if port.dynamic and fitting.image_of(port, port.default_shape):
            shape = port.default_shape
        tried = shape
        if len(shape) == 4 and DYNAMIC in shape and {shape[1], shape[3]} & {1, 3}:
            stated = image_sides(shape)
            tried = sized_shape(
                shape, *(b if a == DYNAMIC else a for a, b in zip(stated, sides, strict=True))
            )
        if fitting.image_of(port, tried):
            return PictureInput(port=port, shape=shape, tried_shape=tried)
    return None


def _find_size_input(signature: Signature) -> int | None:
    """RT-DETR and D-FINE scale their boxes by a second input."""
    for index, port in enumerate(signature.inputs):
        is_pair = port.shape in ((1, 2), (DYNAMIC, 2)) and port.dtype in ("int32", "int64", "float32")
        if len(signature.inputs) == 2 and is_pair and "size" in port.name.lower():
            return index
    return None


def _is_plain_classifier(outputs: Sequence[PortSpec], endings: Sequence[Ending]) -> bool:
    """Whether the graph and the shapes leave nothing for a run to show."""
    if len(outputs) != 1 or outputs[0].dynamic or endings[0].logits is None:
        return False
    return sum(size != 1 for size in outputs[0].shape) <= 1


def _blank_inputs(signature: Signature, picture: PictureInput, size_input: int | None) -> Arrays:
    arrays = []
    for index, port in enumerate(signature.inputs):
        array = np.zeros(picture.tried_shape if port is picture.port else port.default_shape, port.dtype)
        if index == size_input:
            array[...] = image_sides(picture.tried_shape)
        elif port.quantization and len(port.quantization.scales) == 1:
            array[...] = port.quantization.quantize(0)
        arrays.append(array)
    return arrays


def _declared_shapes(signature: Signature) -> list[Shape] | None:
    """For a batch of one. None if more than the batch is left to each run."""
    if any(_varies(port, signature) for port in signature.outputs):
        return None
    return [tuple(map(abs, port.shape)) for port in signature.outputs]


def _varies(output: PortSpec, signature: Signature) -> bool:
    batched = any(port.shape[:1] == (DYNAMIC,) for port in signature.inputs)
    return DYNAMIC in output.shape[batched:]
