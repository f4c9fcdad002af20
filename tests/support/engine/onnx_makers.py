"""For each ONNX operator, a function that adds a random quantized use of it to an OnnxCase."""

import math
from functools import partial

import numpy as np

from tests.support.engine.case import WIDTHS
from tests.support.engine.onnx_case import OnnxCase, mutate, onnx


def _image(case, least=1, channels=None):
    return (
        case.between(1, 2),
        channels or case.pick(*WIDTHS[:14]),
        *(least + case.between(0, 9) for _ in "yx"),
    )


def _any_shape(case):
    return case.pick(_image(case), _image(case), case.shape())


def _window(case, kernel, *, dilated=False):
    """Attributes, and the least size that they fit."""
    spacing = [case.pick(1, 1, 2) if dilated else 1 for _ in kernel]
    strides = [case.pick(1, 1, 2, 3) for _ in kernel]
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": spacing}
    if max(spacing) == 1 and all(map(int.__ge__, kernel, strides)) and case.pick(True, False, False):
        attributes["auto_pad"] = case.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        attributes["pads"] = [case.between(0, taps // 2 + dilated) for taps in kernel * 2]
    return attributes, max(kernel) * max(spacing)


def _bias(case, channels, scales):
    """In the form that a quantizer leaves, or still in float."""
    values = case.rng.integers(-5000, 5000, channels).astype(np.int32)
    quantized = case.apply(
        "DequantizeLinear", case.constant(values), case.constant(np.asarray(scales)), axis=0
    )
    return case.pick([], [quantized], [quantized], [case.constant((values * scales).astype(np.float32))])


def _convolution_shapes(case):
    groups, inputs, outputs = case.pick(
        (1, case.pick(*WIDTHS[:14]), case.pick(*WIDTHS)),
        (case.pick(*WIDTHS[1:]), 1, case.pick(1, 1, 2)),
        (case.between(2, 3), case.pick(2, 8), case.pick(1, 3, 16)),
    )
    kernel = case.pick([1, 1], [3, 3], [3, 3], [case.between(1, 4), case.between(1, 4)], [case.between(1, 5)])
    attributes, least = _window(case, kernel, dilated=True)
    shape = _image(case, least, groups * inputs)[: 2 + len(kernel)]
    near = 0.05 * 0.01 * 128 * math.sqrt(inputs * math.prod(kernel))
    return shape, (groups * outputs, inputs, *kernel), attributes | {"group": groups}, near


def conv(case):
    shape, kernel, attributes, near = _convolution_shapes(case)
    x, (weights, scales) = case.input(shape, case.pick(case.dtype, "uint8")), case.weights(kernel)
    operands = [case.apply("DequantizeLinear", *each, axis=0) for each in (x, weights)]
    bias = _bias(case, kernel[0], scales * case.scale_of(x))
    case.finish(case.activated(case.apply("Conv", *operands, *bias, **attributes)), near)


def _fused_weights(case, shape, axis=0):
    """ONNX Runtime has no kernels for signed inputs with unsigned weights, nor for several zero points."""
    weights, scales = case.weights(shape, axis, case.pick("int8", case.dtype), bits=7)
    points = next(t for t in case.graph.initializer if t.name == weights[2])
    same = np.full(scales.shape, onnx.numpy_helper.to_array(points).flat[0])
    return [*weights[:2], case.constant(same)]


def qlinear_conv(case):
    shape, kernel, attributes, near = _convolution_shapes(case)
    bias = case.pick([], [case.constant(case.rng.integers(-5000, 5000, kernel[0]).astype(np.int32))])
    operands = *case.input(shape), *_fused_weights(case, kernel), *case.parameters(near), *bias
    case.output(case.apply("QLinearConv", *operands, **attributes))


def conv_of_trained_weights(case):
    """Training with quantization leaves float weights behind a Quantize, and floats at the ports."""
    x = case.apply("QuantizeLinear", case.port("float32", _image(case, 3, 5)), *(own := case.parameters(1)))
    parameters = case.weights((7, 5, 3, 3))[0][1:]
    weights = case.constant(case.rng.normal(0, 0.5, (7, 5, 3, 3)).astype(np.float32))
    weights = case.apply(
        "DequantizeLinear", case.apply("QuantizeLinear", weights, *parameters, axis=0), *parameters, axis=0
    )
    case.finish(case.apply("Conv", case.apply("DequantizeLinear", x, *own), weights), 3)


def conv_transpose(case):
    kernel, strides = ([case.between(1, most) for _ in "yx"] for most in (4, 3))
    x, outputs = case.input(shape := _image(case, 3)), case.pick(*WIDTHS[:12])
    weights, scales = case.weights((shape[1], outputs, *kernel), axis=1)
    operands = [case.apply("DequantizeLinear", *each) for each in (x, weights)]
    pads, extra = (
        [case.between(0, taps // 2) for taps in kernel * 2],
        [case.between(0, s - 1) for s in strides],
    )
    bias = _bias(case, outputs, scales * case.scale_of(x))
    y = case.apply("ConvTranspose", *operands, *bias, strides=strides, pads=pads, output_padding=extra)
    case.finish(case.activated(y), 0.3)


def gemm(case):
    rows, depth, units, flip_x, flip = (
        case.between(1, 5),
        case.pick(*WIDTHS),
        case.pick(*WIDTHS),
        *case.rng.integers(2, size=2).tolist(),
    )
    x, shape = (
        case.input((depth, rows) if flip_x else (rows, depth)),
        (units, depth) if flip else (depth, units),
    )
    near = 0.06 * math.sqrt(depth)
    if case.pick(True, False):
        bias = case.constant(case.rng.integers(-5000, 5000, units).astype(np.int32))
        operands = *x, *_fused_weights(case, shape, 1 - flip), bias, *case.parameters(near)
        case.output(case.apply("QGemm", *operands, transA=flip_x, transB=flip))
        return
    weights, scales = case.weights(shape, 1 - flip)
    operands = [case.apply("DequantizeLinear", *each, axis=1 - flip) for each in (x, weights)]
    bias = _bias(case, units, scales * case.scale_of(x))
    case.finish(case.activated(case.apply("Gemm", *operands, *bias, transA=flip_x, transB=flip)), near)


def mat_mul_by_weights(case):
    shape = case.shape()
    x, matrix, near = case.input(shape), (shape[-1], case.pick(*WIDTHS)), 0.06 * math.sqrt(shape[-1])
    if case.pick(True, False):
        case.output(case.apply("QLinearMatMul", *x, *_fused_weights(case, matrix, 1), *case.parameters(near)))
    else:
        operands = (case.apply("DequantizeLinear", *each) for each in (x, case.weights(matrix, 1)[0]))
        case.finish(case.activated(case.apply("MatMul", *operands)), near)


def mat_mul(case):
    """Of two computed matrices, as in attention."""
    rows, depth, columns = (case.pick(*WIDTHS[:15]) for _ in range(3))
    batch, near = case.pick((), (2,), (1, 3)), 0.3 * math.sqrt(depth)
    shapes = (*batch, rows, depth), (*case.pick(batch, ()), depth, columns)
    if case.pick(True, False, False):
        case.output(
            case.apply(
                "QLinearMatMul", *case.input(shapes[0]), *case.input(shapes[1]), *case.parameters(near)
            )
        )
    else:
        case.finish(case.activated(case.apply("MatMul", *map(case.reals, shapes))), near)


def softmax(case):
    case.opset, shape = case.pick(11, 13), _any_shape(case)
    axis, unit = (
        case.between(-1, len(shape) - 1),
        [case.constant(1 / 256, "float32"), case.constant(np.iinfo(case.dtype).min, case.dtype)],
    )
    # Over a single value, ONNX Runtime 1.23's own operator overflows and gives a probability of 0.
    if case.pick(True, False, False) and shape[axis] > 1:
        case.output(case.apply("QLinearSoftmax", *case.input(shape), *unit, axis=axis, opset=case.opset))
    else:
        case.output(case.apply("QuantizeLinear", case.apply("Softmax", case.reals(shape), axis=axis), *unit))


def float_parameters(case):
    """What a quantizer leaves in float: an operand that it did not touch, or a whole operator."""
    shape = _image(case)
    x = case.reals(shape)

    def floats(*shape):
        return case.constant(case.rng.uniform(0.5, 2, shape).astype(np.float32))

    if case.pick(True, False):
        y = case.apply(case.pick("Sub", "Div", "Mul"), x, floats(*case.pick(shape[1:], (shape[1], 1, 1))))
    else:
        y = case.apply("BatchNormalization", x, *(floats(shape[1]) for _ in range(4)), epsilon=0.01)
    case.finish(y, 0.1)


def gather(case):
    shape = _any_shape(case)
    axis = case.between(-len(shape), len(shape) - 1)
    by_element = [*shape[: axis % len(shape)], 5, *shape[axis % len(shape) + 1 :]]
    op, sizes = case.pick(("Gather", ()), ("Gather", (2, 3)), ("GatherElements", by_element))
    x, indices = case.reals(shape), np.asarray(case.rng.integers(-shape[axis], shape[axis], sizes))
    given = case.pick(True, False)
    positions = case.port("int64", sizes) if given else case.constant(indices)
    case.inputs[-1] = indices if given else case.inputs[-1]
    case.finish(case.apply(op, x, positions, axis=axis))


def best_boxes(case):
    """The end of a detector that needs no suppression."""
    boxes, classes, k = case.between(8, 90), case.between(2, 9), case.constant([case.between(1, 8)])
    scores = case.reals((1, boxes, classes))
    _, best = case.apply("TopK", case.apply("ReduceMax", scores, case.constant([-1]), keepdims=0), k, count=2)
    best = case.apply(
        "Tile", case.apply("Unsqueeze", best, case.constant([-1])), case.constant([1, 1, classes])
    )
    kept = case.apply("Flatten", case.apply("GatherElements", scores, best, axis=1))
    values, places = case.apply("TopK", kept, k, count=2)
    label = case.apply("Cast", case.apply("Mod", places, case.constant(classes)), to=1)
    sure = case.apply(case.pick("Greater", "Less"), values, case.constant(0.01, "float32"))
    case.output(case.apply("Where", sure, label, values))
    case.output(case.apply("Div", places, case.constant(classes)))


def binary(op, near, case):
    shape = _any_shape(case)
    other = case.pick(
        shape, shape, tuple(case.pick(1, size) for size in shape[case.between(0, len(shape)) :])
    )
    if op in ("Add", "Mul") and case.pick(True, False, False):
        case.output(
            case.apply(f"QLinear{op}", *case.input(shape), *case.input(other), *case.parameters(near))
        )
        return
    known = case.constant(np.asarray(case.elements(case.dtype, other))), *case.parameters()
    second = case.apply("DequantizeLinear", *known) if case.pick(True, False) else case.reals(other)
    case.finish(case.activated(case.apply(op, case.reals(shape), second)), near)


def unary(case):
    op, near, attributes = case.pick(
        *(
            (op, 0.05, {})
            for op in ("Abs", "Ceil", "Elu", "Exp", "Floor", "HardSwish", "Identity", "Neg", "Relu")
        ),
        *((op, 0.008, {}) for op in ("Erf", "HardSigmoid", "Sigmoid", "Tanh")),
        ("HardSigmoid", 0.008, {"alpha": 0.3, "beta": 0.4}),
        ("LeakyRelu", 0.05, {"alpha": 0.1}),
        ("Gelu", 0.05, {"approximate": case.pick("none", "tanh")}),
    )
    case.opset, x = 20, case.input(_any_shape(case))
    if op in ("Ceil", "Floor"):  # Where a product is nearly whole, its last bit would decide.
        x[1] = case.constant(0.125, "float32")
    if op in ("Sigmoid", "LeakyRelu") and case.pick(True, False):
        case.output(case.apply(f"QLinear{op}", *x, *case.parameters(near), **attributes))
    else:
        case.finish(case.activated(case.apply(op, case.apply("DequantizeLinear", *x), **attributes)), near)


def spelled_out_activation(case):
    x, (three, six, zero) = case.reals(_any_shape(case)), (case.constant(n, "float32") for n in (3, 6, 0))
    match case.between(0, 3):
        case 0:
            y = case.apply("Mul", x, case.apply("Sigmoid", x))
        case 1:
            y = case.apply(
                "Div", case.apply("Mul", x, case.apply("Clip", case.apply("Add", x, three), zero, six)), six
            )
        case 2:
            y = case.apply(
                "Mul",
                x,
                case.apply(
                    "Tanh",
                    case.apply("Log", case.apply("Sum", case.apply("Exp", case.apply("Min", x, six)), three)),
                ),
            )
        case _:
            y = case.apply("Sqrt", case.apply("Max", case.apply("Pow", x, three), zero))
    case.finish(y, 0.1)


def pool(op, case):
    attributes, least = _window(
        case, case.pick([case.between(1, 5), case.between(1, 5)], [case.between(1, 4)])
    )
    shape = _image(case, least)[: 2 + len(attributes.pop("dilations"))]
    extra = case.pick({}, {"count_include_pad": 1} if op == "AveragePool" else {}, {"ceil_mode": 1})
    attributes |= extra if "pads" in attributes or "ceil_mode" not in extra else {}
    if op == "AveragePool" and "ceil_mode" not in extra and case.pick(True, False):
        case.output(case.apply("QLinearAveragePool", *case.input(shape), *case.parameters(), **attributes))
    else:
        case.finish(case.activated(case.apply(op, case.reals(shape), **attributes)))


def global_pool(case):
    shape = _image(case)
    if case.pick(True, False, False):
        case.output(case.apply("QLinearGlobalAveragePool", *case.input(shape), *case.parameters()))
    else:
        case.finish(case.apply(case.pick("GlobalAveragePool", "GlobalMaxPool"), case.reals(shape)))


def reduce(case):
    op, near = case.pick(("ReduceMean", 0.05), ("ReduceMean", 0.05), ("ReduceMax", 0.05), ("ReduceSum", 2))
    case.opset, shape = case.pick(12, 19), _any_shape(case)
    axes = (
        case.rng.permutation(len(shape))[: case.between(1, len(shape))] - case.pick(0, len(shape))
    ).tolist()
    given = ([case.constant(axes)], {}) if case.opset > 17 else ([], {"axes": axes})
    case.finish(case.apply(op, case.reals(shape), *given[0], keepdims=case.between(0, 1), **given[1]), near)


def arg_extreme(case):
    shape = _any_shape(case)
    attributes = {"axis": case.between(-1, len(shape) - 1), "keepdims": case.between(0, 1)}
    case.output(case.apply(case.pick("ArgMax", "ArgMin"), case.reals(shape), **attributes))


def resize(case):
    x = case.input(shape := _image(case))
    scales = "", case.constant([1, 1, case.between(1, 3), case.between(2, 4)], "float32")
    sizes = "", "", case.constant([*shape[:2], case.between(2, 20), case.between(2, 20)])
    attributes = {
        "mode": case.pick("nearest", "linear"),
        "coordinate_transformation_mode": case.pick("half_pixel", "asymmetric", "align_corners"),
        "nearest_mode": case.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    }
    y = case.apply("Resize", case.apply("DequantizeLinear", *x), *case.pick(scales, sizes), **attributes)
    case.output(case.apply("QuantizeLinear", y, *x[1:]))


def concat(case):
    shape = _any_shape(case)
    axis = case.between(-len(shape), len(shape) - 1)
    shapes = [list(shape) for _ in range(case.between(2, 4))]
    for each in shapes:
        each[axis] = case.pick(1, 3, 16)
    if case.pick(True, False):
        parts = [name for each in shapes for name in case.input(each)]
        case.output(case.apply("QLinearConcat", *case.parameters(), *parts, axis=axis))
    else:
        case.finish(case.activated(case.apply("Concat", *map(case.reals, shapes), axis=axis)))


def split(case):
    shape, sizes = list(_any_shape(case)), [case.between(1, 9) for _ in range(case.between(2, 3))]
    axis, even = case.between(-len(shape), len(shape) - 1), case.pick(True, False)
    shape[axis] = 4 * len(sizes) - case.between(0, 1) if even else sum(sizes)
    given = ([], {"num_outputs": len(sizes)}) if even else ([case.constant(sizes)], {})
    for part in case.apply("Split", case.reals(shape), *given[0], count=len(sizes), axis=axis, **given[1]):
        case.finish(part)


def take_slice(case):
    shape, columns = _any_shape(case), []
    for axis in case.rng.permutation(len(shape))[: case.between(1, len(shape))].tolist():
        size, step = shape[axis], case.pick(1, 1, 2, -1, -2)
        low, high = sorted(case.between(0, size - 1) for _ in range(2))
        start, stop = (
            (low, case.pick(high + 1, 2**63 - 1)) if step > 0 else (high, case.pick(low - 1 - size, -(2**63)))
        )
        columns.append((case.pick(start, start - size), stop, case.pick(axis, axis - len(shape)), step))
    case.finish(case.apply("Slice", case.reals(shape), *map(case.constant, zip(*columns, strict=True))))


def pad(case):
    shape = _any_shape(case)
    pads, fill = [case.between(0, 2) for _ in shape * 2], case.pick([], [case.constant(0.7, "float32")])
    case.finish(case.activated(case.apply("Pad", case.reals(shape), case.constant(pads), *fill)))


def rearranging(case):
    case.opset, shape = case.pick(11, 19), _image(case, channels=4 * case.between(1, 3))
    x, axes = case.reals(shape), partial(_axes, case)
    match case.between(0, 5):
        case 0:
            y = case.apply("Transpose", x, **case.pick({}, {"perm": case.rng.permutation(4).tolist()}))
        case 1:
            y = case.apply("Flatten", x, axis=case.between(-1, 4))
        case 2:
            y = axes(
                "Squeeze",
                axes("Unsqueeze", case.apply("Reshape", x, case.constant([0, 2, -1])), [0, -1]),
                [0],
            )
        case 3:
            y = case.apply("DepthToSpace", x, blocksize=2, mode=case.pick("DCR", "CRD"))
        case 4:
            grouped = case.apply("Reshape", x, case.constant([shape[0], case.pick(2, 4), -1, *shape[2:]]))
            y = case.apply(
                "Reshape", case.apply("Transpose", grouped, perm=[0, 2, 1, 3, 4]), case.constant(shape)
            )
        case _:  # As exporters flatten for a dynamic batch.
            batch = axes("Unsqueeze", case.apply("Gather", case.apply("Shape", x), case.constant(-4)), [0])
            rest = case.apply(
                "Cast", case.apply("Constant", value=onnx.numpy_helper.from_array(np.int32([-1]))), to=7
            )
            y = case.apply("Reshape", x, case.apply("Concat", batch, rest, axis=0))
            case.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    case.finish(y)


def _axes(case, op, x, axes):
    return case.apply(op, x, case.constant(axes)) if case.opset >= 13 else case.apply(op, x, axes=axes)


def quantize(case):
    parameters = case.parameters(2)[: case.pick(1, 2, 2)]
    stored = case.apply("QuantizeLinear", case.port("float32", case.shape()), *parameters)
    case.output(stored)
    case.output(case.apply("DequantizeLinear", stored, *parameters))


ONNX_MAKERS = {
    **{
        op: partial(binary, op, near)
        for op, near in (
            ("Add", 0.1),
            ("Sub", 0.1),
            ("Mul", 0.3),
            ("PRelu", 0.1),
            ("Div", 0.1),
            ("Max", 0.05),
        )
    },
    **{op: partial(pool, op) for op in ("AveragePool", "MaxPool")},
    **{
        make.__name__: make
        for make in (
            *(conv, qlinear_conv, conv_of_trained_weights, conv_transpose, gemm, mat_mul_by_weights, unary),
            *(
                spelled_out_activation,
                global_pool,
                reduce,
                arg_extreme,
                resize,
                concat,
                split,
                take_slice,
            ),
            *(pad, rearranging, quantize, mat_mul, softmax, float_parameters, gather, best_boxes),
        )
    },
}


def make_onnx_case(name, seed):
    case = OnnxCase(seed)
    ONNX_MAKERS[name](case)
    return case


def mutated_onnx_graph(seed):
    from tensord_drivers.formats.onnx.nodes import READERS  # It needs the onnx package.

    return mutate(make_onnx_case(list(ONNX_MAKERS)[seed % len(ONNX_MAKERS)], seed), list(READERS))


def mutated_onnx_bytes(seed):
    data = np.frombuffer(
        make_onnx_case(list(ONNX_MAKERS)[seed % len(ONNX_MAKERS)], seed).model, np.uint8
    ).copy()
    rng = np.random.default_rng(seed)
    # The nodes come first and the ports last. Between them it is mostly weights.
    for at in rng.integers(-min(len(data), 100), min(len(data), 500), rng.integers(1, 3)):
        data[at] = rng.choice([0, 1, 127, 255, data[at] ^ 1, data[at] ^ 2, data[at] ^ 8])
    return data.tobytes()
