"""Windows over NHWC images, and matrix products."""

import math
from typing import Literal

from tensord_drivers.model import products
from tensord_drivers.model.operators.base import UNBOUNDED, Bounds, Operands, Operator
from tensord_drivers.model.refusals import MalformedError, require
from tensord_drivers.model.sizes import agree, broadcast, ceil_div, differ, exact_div, of_rank
from tensord_shm.specs import Shape

Margins = tuple[tuple[int, ...], ...]
"""What is added before and after the height, and the width."""
Padding = Margins | Literal["same"]
"""With "same" there is one window for each stride, and an odd margin's spare element goes after."""
UNPADDED: Margins = ((0, 0), (0, 0))


class Sliding(Operator, kw_only=True, frozen=True):
    """Pairs are for the height, then the width."""

    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: Padding = UNPADDED
    bounds: Bounds = UNBOUNDED

    def _reaches(self, kernel: Shape) -> list[int]:
        return [(taps - 1) * spacing + 1 for taps, spacing in zip(kernel, self.dilation, strict=True)]

    def margins(self, image: Shape, kernel: Shape) -> Margins:
        """The padding, spelled out for an image of known size."""
        if self.padding != "same":
            return self.padding
        axes = zip(image[1:3], self.stride, self._reaches(kernel), strict=True)
        totals = (max((ceil_div(size, step) - 1) * step + reach - size, 0) for size, step, reach in axes)
        return tuple((total // 2, total - total // 2) for total in totals)

    def windows(self, image: Shape, kernel: Shape) -> Shape:
        """The batch size, and how many windows fit along each axis."""
        for name, pair in (("stride", self.stride), ("dilation", self.dilation), ("kernel", kernel)):
            if pair[0] < 1 or pair[1] < 1:
                raise MalformedError(f"its {name} is {pair}")
        if self.padding == "same":
            return (image[0], *map(ceil_div, image[1:3], self.stride))
        counts = []
        for size, step, reach, margin in zip(
            image[1:3], self.stride, self._reaches(kernel), self.padding, strict=True
        ):
            if (size := size + sum(margin)) < reach:
                raise MalformedError(
                    f"a window that spans {reach} does not fit a size of {size}, padding included"
                )
            counts.append((size - reach) // step + 1)
        return (image[0], *counts)


class Convolution(Sliding, frozen=True):
    """(x, weights [output channel, y, x, input channel of its group], bias)"""

    arity = (2, 3)

    narrow_sums: bool = False
    """Whether products of int16 are summed in 32 bits even if no int32 bias says so."""

    def shape(self, op: Operands) -> Shape:
        x, weights = of_rank(op.shapes[0], 4), of_rank(op.shapes[1], 4, "the weights")
        groups = exact_div(x[3], weights[3], "the number of input channels")
        exact_div(weights[0], groups, "the number of output channels")
        return (*self.windows(x, weights[1:3]), weights[0])

    def multiply_adds(self, op: Operands, result: Shape) -> int:
        return products.convolution(result, op.shapes[1])


class DepthwiseConvolution(Convolution, frozen=True):
    """(x, weights [1, y, x, output channel], bias). Each input channel feeds consecutive outputs."""

    def shape(self, op: Operands) -> Shape:
        x, weights = of_rank(op.shapes[0], 4), of_rank(op.shapes[1], 4, "the weights")
        require(not differ(weights[0], 1), "the first size of its weights must be 1")
        exact_div(weights[3], x[3], "the number of output channels")
        return (*self.windows(x, weights[1:3]), weights[3])

    def multiply_adds(self, op: Operands, result: Shape) -> int:
        return products.convolution(result, op.shapes[1][::-1])


class TransposedConvolution(Sliding, frozen=True):
    """(the output's shape, weights [output channel, y, x, input channel], x, bias)

    The attributes are those of the convolution that would lead from the output back to x.
    """

    arity = (3, 4)
    sizing = (0,)

    narrow_sums: bool = False

    def shape(self, op: Operands) -> Shape:
        result, weights = op.integers(0, 4), of_rank(op.shapes[1], 4, "the weights")
        agree((*self.windows(result, weights[1:3]), weights[3]), op.shapes[2])
        return agree(result, (*result[:3], weights[0]))

    def multiply_adds(self, op: Operands, result: Shape) -> int:
        return products.convolution(op.shapes[2], op.shapes[1][::-1])


class Pool(Sliding, frozen=True):
    """Padding counts in no average and no maximum."""

    function: Literal["AVERAGE", "MAX", "L2"]
    kernel: tuple[int, ...] = (1, 1)

    def shape(self, op: Operands) -> Shape:
        x = of_rank(op.shapes[0], 4)
        return (*self.windows(x, self.kernel), x[3])

    def flops(self, op: Operands, result: Shape) -> int:
        return math.prod(result) * abs(math.prod(self.kernel))


class Resize(Operator, frozen=True):
    """(x, the new height and width)"""

    arity = (2, 2)
    sizing = (1,)

    function: Literal["NEAREST", "BILINEAR"]
    align_corners: bool = False
    half_pixel_centers: bool = False
    nearest: Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"] = "floor"
    """Which pixel is taken for a position between two, under ONNX's rounding."""

    def shape(self, op: Operands) -> Shape:
        x = of_rank(op.shapes[0], 4)
        return (x[0], *op.integers(1, 2), x[3])

    def flops(self, op: Operands, result: Shape) -> int:
        return 2 * 4 * math.prod(result) if self.function == "BILINEAR" else 0


class FullyConnected(Operator, frozen=True):
    """(x, weights [output, input], bias). Unless it keeps its dimensions, x is taken as a list of rows."""

    arity = (2, 3)

    keep_dims: bool = False
    bounds: Bounds = UNBOUNDED
    narrow_sums: bool = False

    def shape(self, op: Operands) -> Shape:
        x, (units, depth) = op.shapes[0], of_rank(op.shapes[1], 2, "the weights")
        if not self.keep_dims:
            return exact_div(math.prod(x), depth, "the number of input elements"), units
        require(not differ(x[-1], depth), f"the weights take {depth} values, but the input has {x[-1]}")
        return (*x[:-1], units)

    multiply_adds = Convolution.multiply_adds


class MatMul(Operator, frozen=True):
    """Of the last two axes. The others broadcast."""

    arity = (2, 2)

    transpose_a: bool = False
    transpose_b: bool = False

    def shape(self, op: Operands) -> Shape:
        a, b = op.shapes
        rows, inner_a = a[:-3:-1] if self.transpose_a else a[-2:]
        inner_b, columns = b[:-3:-1] if self.transpose_b else b[-2:]
        require(not differ(inner_a, inner_b), f"the inner sizes {inner_a} and {inner_b} must be equal")
        return (*broadcast(a[:-2], b[:-2]), rows, columns)

    def multiply_adds(self, op: Operands, result: Shape) -> int:
        return products.matrix_product(op.shapes[0], result, transpose_a=self.transpose_a)
