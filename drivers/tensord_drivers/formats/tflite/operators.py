"""TFLite's operators and their options as ours, and back."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import msgspec

from tensord_drivers.formats.tflite import schema
from tensord_drivers.model import operators as ops
from tensord_drivers.model import products
from tensord_drivers.model.description import Operation, Tensor
from tensord_drivers.model.refusals import MalformedError, RefusalError, UnsupportedOperationError, require
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.specs import Shape

_DETECTION = "CUSTOM:TFLite_Detection_PostProcess"
_ACTIVATIONS = {
    "NONE": ops.UNBOUNDED, "RELU": ops.RELU, "RELU6": ops.RELU6, "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0),
}  # fmt: skip
_PADDINGS: dict[str, ops.Padding] = {"SAME": "same", "VALID": ops.UNPADDED}

OPERATORS: dict[str, ops.Operator] = {
    **{name: ops.Unary(name) for name in get_args(ops.UnaryFunction) if name != "ERF"},
    **{name: ops.Binary(name) for name in get_args(ops.BinaryFunction)},
    **{name: ops.Reduce(name) for name in get_args(ops.ReduceFunction)},
    **{name: ops.Clamp(bounds) for name, bounds in _ACTIVATIONS.items() if name != "NONE"},
    "ARG_MAX": ops.ArgExtreme("ARG_MAX"), "ARG_MIN": ops.ArgExtreme("ARG_MIN"), "TOPK_V2": ops.TopK(),
    "AVERAGE_POOL_2D": ops.Pool("AVERAGE"), "MAX_POOL_2D": ops.Pool("MAX"), "L2_POOL_2D": ops.Pool("L2"),
    "RESIZE_BILINEAR": ops.Resize("BILINEAR"), "RESIZE_NEAREST_NEIGHBOR": ops.Resize("NEAREST"),
    "CONV_2D": ops.Convolution(), "DEPTHWISE_CONV_2D": ops.DepthwiseConvolution(),
    "TRANSPOSE_CONV": ops.TransposedConvolution(),
    "FULLY_CONNECTED": ops.FullyConnected(), "BATCH_MATMUL": ops.MatMul(),
    "QUANTIZE": ops.Quantize(), "DEQUANTIZE": ops.Dequantize(), "CAST": ops.Cast(), "SELECT_V2": ops.Select(),
    "SELECT": ops.SelectRows(), "LEAKY_RELU": ops.LeakyRelu(), "GELU": ops.Gelu(), "SOFTMAX": ops.Softmax(beta=0.0),
    "RESHAPE": ops.Reshape(), "SQUEEZE": ops.Squeeze(), "EXPAND_DIMS": ops.ExpandDims(),
    "CONCATENATION": ops.Concatenate(), "PACK": ops.Pack(), "UNPACK": ops.Unpack(),
    "SPLIT": ops.EvenSplit(), "SPLIT_V": ops.Split(), "SLICE": ops.Slice(), "STRIDED_SLICE": ops.StridedSlice(),
    "PADV2": ops.Pad(), "PAD": ops.Pad(), "MIRROR_PAD": ops.MirrorPad(),
    "TRANSPOSE": ops.Transpose(), "REVERSE_V2": ops.Reverse(), "TILE": ops.Tile(), "BROADCAST_TO": ops.BroadcastTo(),
    "DEPTH_TO_SPACE": ops.DepthToSpace(), "SPACE_TO_DEPTH": ops.SpaceToDepth(),
    "BATCH_TO_SPACE_ND": ops.BatchToSpace(), "SPACE_TO_BATCH_ND": ops.SpaceToBatch(),
    "GATHER": ops.Gather(), "GATHER_ND": ops.GatherNd(), "SCATTER_ND": ops.ScatterNd(), "ONE_HOT": ops.OneHot(),
    "SHAPE": ops.ShapeOf(), "FILL": ops.Fill(), "RANGE": ops.Range(),
    _DETECTION: ops.DetectionPostProcess(),
}  # fmt: skip
"""Each as it is in a file that leaves out its options."""

_RENAMED = {
    "squeeze_dims": "axes", "keep_num_dims": "keep_dims", "pot_scale_int16": "by_shifts",
    "adj_x": "transpose_a", "adj_y": "transpose_b",
}  # fmt: skip
"""From an option to its attribute. Most have the same name."""
_PAIRS = {
    "stride": ("stride_h", "stride_w"),
    "dilation": ("dilation_h_factor", "dilation_w_factor"),
    "kernel": ("filter_height", "filter_width"),
}


class _Weighted(ops.Opaque, frozen=True):
    """Has no shape rule, but multiplies too much to count as free."""

    def multiply_adds(self, op: ops.Operands, result: Shape) -> int:
        if "CONV" not in self.name.upper():
            return products.recurrence(op.shapes[0], (x for x in op.shapes[1:] if len(x) == 2))
        spread = result if self.name == "CONV_3D" else op.shapes[2 if self.name == "CONV_3D_TRANSPOSE" else 0]
        return products.convolution(spread, op.shapes[1][::-1])

    def shape(self, op: ops.Operands) -> Shape | list[Shape]:
        if self.name == "UNIDIRECTIONAL_SEQUENCE_LSTM":  # Files often leave this shape out.
            return (*op.shapes[0][:2], op.shapes[8][1])
        return super().shape(op)


class _SameShape(ops.Opaque, frozen=True):
    shape = ops.Operator.shape
    flops = ops.Elementwise.flops


_OPAQUE_KINDS: dict[str, type[ops.Opaque]] = {
    **dict.fromkeys(("CONV_3D", "CONV_3D_TRANSPOSE", "CUSTOM:Convolution2DTransposeBias", "SVDF"), _Weighted),
    **{
        f"{way}{cell}": _Weighted
        for way in ("", "UNIDIRECTIONAL_SEQUENCE_", "BIDIRECTIONAL_SEQUENCE_")
        for cell in ("RNN", "LSTM")
    },
    **dict.fromkeys(("ADD_N", "CUMSUM", "FAKE_QUANT", "L2_NORMALIZATION", "LOG_SOFTMAX"), _SameShape),
    **dict.fromkeys(("DYNAMIC_UPDATE_SLICE", "LOCAL_RESPONSE_NORMALIZATION", "ZEROS_LIKE"), _SameShape),
}
_SIZED_BY = {
    **dict.fromkeys(("MULTINOMIAL", "BROADCAST_ARGS"), (0, 1)),
    **dict.fromkeys(
        ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "UNIQUE", "WHERE", "CONV_3D_TRANSPOSE"), (0,)
    ),
    **dict.fromkeys(("SPARSE_TO_DENSE", "DILATE", "RFFT2D", "SEGMENT_SUM"), (1,)),
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), (2,)),
    **dict.fromkeys(("CUSTOM:Convolution2DTransposeBias", "CUSTOM:MaxPoolingWithArgmax2D"), ()),
    **dict.fromkeys(("CUSTOM:MaxUnpooling2D", "CUSTOM:edgetpu-custom-op"), ()),
}
_SIZED_BY_ANYTHING = (
    "BUILTIN_", "CUSTOM:", "EMBEDDING_LOOKUP_SPARSE", "HASHTABLE", "IF", "REDUCE_WINDOW", "SKIP_GRAM",
    "STABLEHLO_", "UNSORTED_SEGMENT_", "WHILE",
)  # fmt: skip
"""How the names of the others start, if their output shapes may depend on anything."""


def subgraphs_named(name: str, options: Mapping[str, Any]) -> tuple[int, ...]:
    builtin = not name.startswith(schema.CUSTOM_PREFIX)
    return tuple(value for option, value in options.items() if builtin and option.endswith("subgraph_index"))


def from_tflite(name: str, options: Mapping[str, Any]) -> ops.Operator:
    refusal = None
    if name in OPERATORS:
        try:
            return _typed(OPERATORS[name], options)
        except RefusalError as error:
            refusal = type(error)(*error.args)
    return _OPAQUE_KINDS.get(name, ops.Opaque)(
        name,
        options,
        sized_by=_SIZED_BY.get(name, None if name.startswith(_SIZED_BY_ANYTHING) else ()),
        calls=() if name == "CALL_ONCE" else subgraphs_named(name, options),
        chooses=name == "IF",
        refusal=refusal,
    )


def _typed(plain: ops.Operator, options: Mapping[str, Any]) -> ops.Operator:
    if isinstance(plain, ops.DetectionPostProcess):
        try:
            return msgspec.convert({**options, "rounding": plain.rounding}, type(plain))
        except msgspec.ValidationError as error:
            raise MalformedError(f"its options are wrong: {error}") from None
    found = {_RENAMED.get(option, option): value for option, value in options.items()}
    found |= {name: (options[y], options[x]) for name, (y, x) in _PAIRS.items() if y in options}
    found["narrow_sums"] = options.get("quantized_bias_type") == "INT32"
    if options.get("weights_format"):
        raise UnsupportedOperationError("its weights are shuffled")
    if (activation := options.get("fused_activation_function", "NONE")) != "NONE":
        if activation not in _ACTIVATIONS or not hasattr(plain, "bounds"):
            raise UnsupportedOperationError(f"it has the fused activation {activation}")
        found["bounds"] = _ACTIVATIONS[activation]
    if isinstance(plain, ops.Sliding):
        require(options.get("padding") in _PADDINGS, f"its padding is {options.get('padding')}")
        found["padding"] = _PADDINGS[options["padding"]]
    for name in found.keys() & {"axes", "new_shape"}:
        # Old converters wrote a scalar's shape as (0,).
        found[name] = () if name == "new_shape" and not found[name].any() else tuple(found[name].tolist())
    return msgspec.structs.replace(
        plain, **{name: found[name] for name in plain.__struct_fields__ if name in found}
    )


def _kind(operator: ops.Operator) -> object:
    """What tells the entries of OPERATORS apart."""
    return type(operator), getattr(operator, "bounds" if isinstance(operator, ops.Clamp) else "function", "")


_NAMES = {_kind(operator): name for name, operator in OPERATORS.items()}
_ACTIVATION_NAMES = {bounds: name for name, bounds in _ACTIVATIONS.items()}
_PADDING_NAMES = {padding: name for name, padding in _PADDINGS.items()}


def to_tflite(operation: Operation, tensors: Sequence[Tensor]) -> tuple[str, Mapping[str, Any]]:
    """The operator's name and options, or InvalidArgumentError if TFLite has no words for it."""
    operator = operation.operator
    if isinstance(operator, ops.Opaque):
        return operator.name, operator.options
    known = msgspec.structs.asdict(operator)
    name = _NAMES.get(_kind(operator))
    activation = _ACTIVATION_NAMES.get(known.get("bounds", ops.UNBOUNDED))
    padding = _PADDING_NAMES.get(known.get("padding", "same"))
    if known.pop("rounding") != "fixed_point" or name is None or activation is None or padding is None:
        raise InvalidArgumentError(f"TFLite cannot express {operator}")
    if name == _DETECTION:
        return name, known
    known |= {option: known[attribute] for option, attribute in _RENAMED.items() if attribute in known}
    for attribute in _PAIRS.keys() & known.keys():
        known.update(zip(_PAIRS[attribute], known[attribute], strict=True))
    known.update(
        fused_activation_function=activation, padding=padding, new_shape=known.get("new_shape") or None
    )
    known["quantized_bias_type"] = "INT32" if known.get("narrow_sums") else None
    # TFLite wants these said again, although the tensors show them.
    known.update(
        num=len(operation.outputs), num_splits=len(operation.outputs), values_count=len(operation.inputs)
    )
    for index in operation.outputs[:1]:
        known |= dict.fromkeys(("out_type", "output_type"), tensors[index].dtype.upper())
    if name == "DEPTHWISE_CONV_2D":
        inputs, outputs = (math.prod(tensors[i].usual_shape[3:]) for i in operation.inputs[:2])
        known["depth_multiplier"] = outputs // max(inputs, 1)
    table = schema.options_of(name)
    fields = schema.fields(table[1]) if table else {}
    options = {option: known[option] for option in fields if option in known}
    return "PADV2" if name == "PAD" and len(operation.inputs) > 2 else name, options
