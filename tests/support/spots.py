"""Small real int8 models for cameras, and pictures whose answers are known.

A picture is a grid of 8 by 8 cells. The detector `spots` finds each cell that is red, green or blue, and its box is
the cell with half a cell around it. The classifier `tints` says which of those colours a picture has most of, and
the semantic segmenter `patches` says so of each cell.
"""

import numpy as np

from tensord_drivers.model.description import Tensor
from tensord_shm.specs import QuantParams
from tests.support.subjects import constant, tflite_model

COLOURS = ("red", "green", "blue")
CELLS = 8
_SIDE = 64
_FRACTION = QuantParams((1 / 256,), (-128,))


def picture(*spots, size=(128, 128), level=255):
    """RGB. A spot is a colour, a column and a row."""
    cells = np.zeros((CELLS, CELLS, 3), np.uint8)
    for colour, column, row in spots:
        cells[row, column, COLOURS.index(colour)] = level
    return cells.repeat(size[1] // CELLS, 0).repeat(size[0] // CELLS, 1)


def numbered(number, size=(128, 128)):
    """One spot, whose colour and place follow from the number."""
    return picture((COLOURS[number % 3], 1 + number % 6, 1 + number // 6 % 6), size=size)


def painted(rgb):
    """The spots of a picture, read off its pixels."""
    height, width = (side // CELLS for side in rgb.shape[:2])
    centres = rgb[height // 2 :: height, width // 2 :: width]
    return sorted(
        (COLOURS[colour], int(column), int(row)) for row, column, colour in np.argwhere(centres > 127)
    )


def found(detections, size=(128, 128)):
    """The spots that detections stand for."""
    return sorted(
        (
            each.label,
            *(int((each.box[axis] + each.box[axis + 2]) / 2 * CELLS / size[axis]) for axis in (0, 1)),
        )
        for each in detections
    )


def served(folder):
    """Writes the models, and returns the configuration that serves them."""
    (folder / "colours.txt").write_text("\n".join(COLOURS))
    shared = f'labels = "{folder}/colours.txt"\nscale = {1 / 256}\nfit = "stretch"\n'
    tables = []
    for name, model, keys in (
        ("spots", _detector(), 'decoder = "yolov8"\n'),
        ("tints", _classifier(), ""),
        ("patches", _segmenter(), 'decoder = "class_map"\n'),
    ):
        (folder / f"{name}.tflite").write_bytes(model)
        tables.append(f'[models.{name}]\nmodel_path = "{folder}/{name}.tflite"\n{keys}{shared}')
    return "".join(tables)


def _fractions(*shape):
    return Tensor(dtype="int8", shape=shape, quantization=_FRACTION)


def _pool(side):
    return {
        "padding": "VALID",
        "stride_w": side,
        "stride_h": side,
        "filter_width": side,
        "filter_height": side,
    }


def _detector():
    cell, count = _SIDE // CELLS, CELLS * CELLS
    boxes = np.array([[(x + 0.5, y + 0.5, 2, 2) for y in range(CELLS) for x in range(CELLS)]]) / CELLS
    stored_boxes = constant((256 * boxes - 128).astype(np.int8), _FRACTION)
    tensors = [
        _fractions(1, _SIDE, _SIDE, 3),
        _fractions(1, CELLS, CELLS, 3),
        constant(np.int32([1, count, 3])),
    ]
    tensors += [_fractions(1, count, 3), stored_boxes, _fractions(1, count, 7)]
    tensors += [constant(np.int32([0, 2, 1])), _fractions(1, 7, count)]
    operations = [
        ("AVERAGE_POOL_2D", [0], [1], _pool(cell)),
        ("RESHAPE", [1, 2], [3]),
        ("CONCATENATION", [4, 3], [5], {"axis": 2}),
        ("TRANSPOSE", [5, 6], [7]),
    ]
    return tflite_model(tensors, operations, (0,), (7,))


def _classifier():
    tensors = [
        _fractions(1, 16, 16, 3),
        _fractions(1, 1, 1, 3),
        constant(np.int32([1, 3])),
        _fractions(1, 3),
        _fractions(1, 3),
    ]
    operations = [
        ("AVERAGE_POOL_2D", [0], [1], _pool(16)),
        ("RESHAPE", [1, 2], [3]),
        ("SOFTMAX", [3], [4], {"beta": 20.0}),
    ]
    return tflite_model(tensors, operations, (0,), (4,))


def _segmenter():
    tensors = [_fractions(1, _SIDE, _SIDE, 3), _fractions(1, CELLS, CELLS, 3)]
    return tflite_model(tensors, [("AVERAGE_POOL_2D", [0], [1], _pool(_SIDE // CELLS))], (0,), (1,))
