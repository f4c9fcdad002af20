"""Operators that pick by index, or make tensors from sizes and indices."""

from collections.abc import Sequence

import numpy as np

from tensord_drivers.model.operators.base import Array, Operands, Operator
from tensord_drivers.model.refusals import require
from tensord_drivers.model.sizes import UNKNOWN, agree, axis_of, inserted, is_known, replaced
from tensord_shm.specs import Shape


class ShapeOf(Operator, frozen=True):
    def shape(self, op: Operands) -> Shape:
        return (len(op.shapes[0]),)


class Gather(Operator, frozen=True):
    """(x, indices)"""

    arity = (2, 2)

    axis: int = 0
    batch_dims: int = 0
    wraps: bool = False
    """Whether a negative index counts from the end."""

    def shape(self, op: Operands) -> Shape:
        x, indices = op.shapes
        axis = axis_of(self.axis, len(x))
        batch = self.batch_dims + (len(indices) if self.batch_dims < 0 else 0)
        require(0 <= batch <= min(axis, len(indices)), f"it has {self.batch_dims} batch dimensions")
        agree(x[:batch], indices[:batch])
        least = -1 * x[axis] if self.wraps else 0
        outside = any(index < least or index >= x[axis] for index in op.elements[1] or ())
        require(not outside, f"an index lies outside axis {axis} of {x}")
        return replaced(x, axis, *indices[batch:])

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array | None:
        if self.batch_dims or op.elements[1] is None or not is_known(op.elements[1]):
            return None
        return np.take(arrays[0], op.elements[1], self.axis).reshape(result)


def _indexed(shape: Shape, indices: Shape) -> Shape:
    """The shape of the parts of a tensor that rows of indices pick."""
    fits = indices and 1 <= indices[-1] <= len(shape)
    require(fits, f"the last size of the indices {indices} must be from 1 to {len(shape)}")
    return (*indices[:-1], *shape[indices[-1] :])


class GatherNd(Operator, frozen=True):
    """(x, rows of indices)"""

    arity = (2, 2)

    wraps: bool = False

    def shape(self, op: Operands) -> Shape:
        return _indexed(*op.shapes)


class ScatterNd(Operator, frozen=True):
    """(rows of indices, updates, shape)"""

    arity = (3, 3)
    sizing = (2,)

    def shape(self, op: Operands) -> Shape:
        agree(op.shapes[1], _indexed(op.integers(2), op.shapes[0]))
        return op.integers(2)


class OneHot(Operator, frozen=True):
    """(indices, depth, on, off)"""

    arity = (4, 4)
    sizing = (1,)

    axis: int = 0

    def shape(self, op: Operands) -> Shape:
        return inserted(op.shapes[0], self.axis, op.integers(1, 1)[0])


class Fill(Operator, frozen=True):
    """(shape, value)"""

    arity = (2, 2)
    sizing = (0,)

    def shape(self, op: Operands) -> Shape:
        return op.integers(0)


class Range(Operator, frozen=True):
    """(start, stop, step)"""

    arity = (3, 3)
    sizing = (0, 1, 2)

    def shape(self, op: Operands) -> Shape:
        bounds = [op.integers(i, 1)[0] for i in range(3)]
        return (len(range(*bounds)) if is_known(bounds) else UNKNOWN,)


class DetectionPostProcess(Operator, frozen=True):
    """SSD's decoding and suppression: from (box encodings, scores, anchors) to boxes, classes, scores, count."""

    arity = (3, 3)

    num_classes: int = 0
    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 100
    use_regular_nms: bool | int = False
    """Whether each class is suppressed by itself."""
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0

    def shape(self, op: Operands) -> list[Shape]:
        count = self.max_detections * self.max_classes_per_detection
        return [(1, count, 4), (1, count), (1, count), (1,)]
