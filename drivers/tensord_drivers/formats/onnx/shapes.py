"""What can be known about an ONNX model's tensors without running it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from tensord_shm.specs import DYNAMIC, ITEM_SIZES, MAX_PORTS, MAX_RANK, Shape

_LARGEST_SHAPE_CONSTANT = 128
"""Elements. A larger constant is a weight, whose values decide no shape."""

_SIZED_BY_ALL = (
    "BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "If", "ImageDecoder", "Loop",
    "MelWeightMatrix", "NonMaxSuppression", "NonZero", "Range", "Unique",
)  # fmt: skip
_SIZED_BY_LATER = (
    "AffineGrid", "CenterCropPad", "Col2Im", "Compress", "DFT", "Expand", "OneHot", "Pad", "Reshape", "Resize",
    "STFT", "Slice", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample",
)  # fmt: skip
_FIRST_SIZING_INPUT = dict.fromkeys(_SIZED_BY_ALL, 0) | dict.fromkeys(_SIZED_BY_LATER, 1)
"""The operators whose output shapes depend on the values of their inputs, from this input on."""


@dataclass(frozen=True)
class TensorType:
    dtype: str
    """By numpy's name where there is one."""
    shape: Shape | None
    """None if not even the rank is known."""

    @property
    def is_static(self) -> bool:
        return self.shape is not None and DYNAMIC not in self.shape

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "TensorType":
        if not value.type.HasField("tensor_type"):
            return cls(str(value.type.WhichOneof("value")).removesuffix("_type"), None)
        tensor = value.type.tensor_type
        sizes = (dim.dim_value if dim.HasField("dim_value") else DYNAMIC for dim in tensor.shape.dim)
        shape = tuple(max(size, DYNAMIC) for size in sizes) if tensor.HasField("shape") else None
        return cls(dtype_name(tensor.elem_type), shape)


def dtype_name(element_type: int) -> str:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        return "unknown"
    if element_type == onnx.TensorProto.STRING:
        return "string"
    return str(onnx.helper.tensor_dtype_to_np_dtype(element_type).name)


def real_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def optional_inputs(model: onnx.ModelProto) -> list[tuple[onnx.ValueInfoProto, Shape]]:
    """The inputs that have an initializer for their default, each with the shape of that.

    Before version 4 of the format every weight had to be listed as an input, and none can be set. Some exporters
    still list them all, so of more than MAX_PORTS the smallest are taken.
    """
    defaults = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    found = [
        (value, defaults[value.name])
        for value in (model.graph.input if model.ir_version >= 4 else ())
        if value.name in defaults
        and TensorType.of(value).dtype in ITEM_SIZES
        and max(len(defaults[value.name]), len(TensorType.of(value).shape or ())) <= MAX_RANK
    ]
    return (
        found if len(found) <= MAX_PORTS else sorted(found, key=lambda each: math.prod(each[1]))[:MAX_PORTS]
    )


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def skeleton(model: onnx.ModelProto, *, with_defaults: bool = True) -> onnx.ModelProto:
    """The model without its weights, which become inputs after the real ones, or its claims about shapes.

    Unless `with_defaults`, an optional input is one like the others, of which only the type is known.
    """
    graph = model.graph
    inputs, constants = real_inputs(graph), []
    optional = {} if with_defaults else {value.name: value for value, _ in optional_inputs(model)}
    for tensor in graph.initializer:
        if tensor.name in optional:
            inputs.append(optional[tensor.name])
        elif math.prod(tensor.dims) > _LARGEST_SHAPE_CONSTANT:
            inputs.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        else:
            constants.append(tensor)
    nodes = []
    for node in graph.node:
        value = node.attribute[0].t if node.op_type == "Constant" and node.attribute and node.output else None
        if value is not None and math.prod(value.dims) > _LARGEST_SHAPE_CONSTANT:
            inputs.append(onnx.helper.make_tensor_value_info(node.output[0], value.data_type, value.dims))
        else:
            nodes.append(node)
    outputs = [onnx.ValueInfoProto(name=value.name) for value in graph.output]
    return onnx.ModelProto(
        ir_version=max(model.ir_version, 4),
        opset_import=model.opset_import,
        functions=model.functions,
        graph=onnx.helper.make_graph(
            nodes, "skeleton", inputs, outputs, constants, sparse_initializer=graph.sparse_initializer
        ),
    )


def inferred(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with as many types and shapes filled in as the standard's own rules give."""
    try:
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return model


def tensor_types(graph: onnx.GraphProto) -> Mapping[str, TensorType]:
    values = (*graph.output, *graph.value_info, *graph.input)
    types = {value.name: TensorType.of(value) for value in values if value.type.WhichOneof("value")}
    return types | {t.name: TensorType(dtype_name(t.data_type), tuple(t.dims)) for t in graph.initializer}


def shaped_by_values(model: onnx.ModelProto) -> set[str]:
    """The tensors whose shapes can differ between two runs on inputs of the same shapes."""
    graph, optional = model.graph, [value for value, _ in optional_inputs(model)]
    varying_value = {value.name for value in (*real_inputs(graph), *optional)}
    varying_shape = {value.name for value in optional if not TensorType.of(value).is_static}
    for node in graph.node:
        first = _FIRST_SIZING_INPUT.get(node.op_type, 1 if node.op_type.startswith("Reduce") else None)
        sized_by_value = first is not None and not varying_value.isdisjoint(node.input[first:])
        outputs = [name for name in node.output if name]
        if sized_by_value or not varying_shape.isdisjoint(node.input):
            varying_shape.update(outputs)
            varying_value.update(outputs)
        elif subgraphs(node) or (
            node.op_type not in ("Shape", "Size") and not varying_value.isdisjoint(node.input)
        ):
            varying_value.update(outputs)
    return varying_shape
