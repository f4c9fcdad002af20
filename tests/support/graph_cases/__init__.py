"""Random uses of every operation, each with a numpy oracle, and the graphs that they make."""

import zlib
from dataclasses import dataclass

import numpy as np

from tests.support.graph_cases import arithmetic, arrangement, windows
from tests.support.graph_cases.draw import Draw, Fixed, Weights
from tests.support.graphs import Sketch, covering, symmetric

GENERATORS = {**arithmetic.GENERATORS, **arrangement.GENERATORS, **windows.GENERATORS}
QUANTIZED = ("int8", "uint8", "int16")
ROUNDED_TWICE = ("AVG_POOL", "RESIZE_BILINEAR", "SWISH")
"""Their integer kernels round to steps of about the input's size before the result takes its own scale."""


@dataclass
class Trial:
    graph: object
    feeds: list
    expected: list
    quantizations: list
    description: str
    tolerance: float

    def check(self, outputs):
        for output, expected, q in zip(outputs, self.expected, self.quantizations, strict=True):
            assert output.shape == expected.shape, self.description
            if q is not None:
                # int16 kernels keep fewer bits in their multipliers than in their results.
                steps = 2.01 if q.num_bits == 8 else 4
                np.testing.assert_allclose(
                    q.dequantize(output),
                    expected,
                    0,
                    steps * q.scales[0] + self.tolerance,
                    err_msg=self.description,
                )
            elif expected.dtype.kind == "f":
                np.testing.assert_allclose(
                    output, expected, self.tolerance, self.tolerance, err_msg=self.description
                )
            else:
                np.testing.assert_array_equal(output, expected, err_msg=self.description)


def trial(op, seed, reals="float32", *, dynamic=False, typical=False):
    """A graph of one operation, with its floats stored as `reals`.

    A `typical` one has constant weights, no plain integers for data, and outputs that span at least -1 to 1.
    """
    draw = Draw(
        zlib.crc32(f"{op} {seed} {reals} {dynamic}".encode()), floats_only=typical or reals != "float32"
    )
    case = GENERATORS[op](draw)
    sketch, inputs, feeds, exact = Sketch(), [], [], []
    for position, operand in enumerate(case.inputs):
        stored, q = _stored(operand, reals, draw)
        exact.append(q.dequantize(stored) if q else stored)
        fixed = isinstance(operand, Fixed) or (position > 0 and draw.flag() and not typical)
        if fixed or (isinstance(operand, Weights) and (typical or draw.flag())):
            inputs.append(sketch.constant(stored, quantization=q))
            continue
        free = dynamic and not isinstance(operand, Weights)
        shape = [
            -1 if free and axis not in case.fixed_axes and draw.flag() else n
            for axis, n in enumerate(stored.shape)
        ]
        if q and q.axis is not None:
            shape[q.axis] = stored.shape[q.axis]
        inputs.append(sketch.input(shape, stored.dtype, quantization=q, default_shape=stored.shape))
        feeds.append(stored)
    if not feeds:
        sketch.input([1])
        feeds.append(np.zeros(1, np.float32))
    expected = case.oracle(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in exact))
    expected = [np.asarray(x) for x in (expected if isinstance(expected, list | tuple) else [expected])]
    quantizations = [
        covering(np.append(x, [-typical, typical]), reals)
        if x.dtype.kind == "f" and reals in QUANTIZED
        else None
        for x in expected
    ]
    outputs = [
        sketch.graph.add_tensor(
            reals if x.dtype.kind == "f" else x.dtype,
            [-1] * x.ndim if draw.flag() else x.shape,
            quantization=q,
        )
        for x, q in zip(expected, quantizations, strict=True)
    ]
    sketch.graph.add_operation(op, inputs, outputs, **case.attributes)
    description = f"{op}, seed {seed}, {[(x.dtype.name, x.shape) for x in exact]}, {case.attributes}"
    tolerance = {"float32": 1e-4, "float16": 2e-3}.get(reals, 0)
    if reals in QUANTIZED and op in ROUNDED_TWICE:
        tolerance = covering(case.inputs[0], reals).scales[0]
    return Trial(sketch.finish(*outputs), feeds, expected, quantizations, description, tolerance)


def _stored(operand, reals, draw):
    array = np.asarray(operand.array if isinstance(operand, Fixed | Weights) else operand)
    if array.dtype.kind != "f":
        return array, None
    if reals not in QUANTIZED:
        return array.astype(reals), None
    if isinstance(operand, Weights) and reals != "uint8":
        q = symmetric(array, draw.choice([None, operand.axis]))
    else:
        q = covering(array, reals)
    return q.quantize(array), q
