"""Studying a model. This needs the `onnx` package, which a worker that is handed an export never imports."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import onnx

from tensord_drivers.adapters import checked_signature, smallest
from tensord_drivers.formats.onnx import files, ports, shapes
from tensord_drivers.formats.onnx.cost import cost
from tensord_drivers.formats.onnx.shapes import TensorType
from tensord_drivers.runtimes.onnxruntime.description import METADATA_KEY, InputAxis, SessionFacts
from tensord_drivers.runtimes.onnxruntime.sessions import open_session
from tensord_shm.errors import InvalidModelError, UnsupportedModelError
from tensord_shm.specs import DYNAMIC, Cost, PortSpec, Shape

_FIRST_OPSET_WITH_AXES = 13
"""Of quantization. Before it, a tensor has one scale."""


def describe(model: onnx.ModelProto, session: Any, *, in_place: bool) -> SessionFacts:
    """`in_place` says whether the session computes in the host's memory."""
    inputs = ports.inputs(model, zero_copy=in_place)
    skeleton = shapes.skeleton(model)
    at_default = _resolved(skeleton, [port.default_shape for port in inputs])
    default_types = shapes.tensor_types(at_default)
    varying = shapes.shaped_by_values(model)
    computed = {name for node in model.graph.node for name in node.output}
    axes = {
        size: (index, axis)
        for index, argument in enumerate(session.get_inputs())
        for axis, size in enumerate(argument.shape)
        if isinstance(size, str)
    }

    arguments = session.get_outputs()
    defaults = [default_types.get(value.name, TensorType.of(value)) for value in model.graph.output]
    found = [
        default.shape if default.is_static or not argument.shape else _sizes(argument.shape)
        for default, argument in zip(defaults, arguments, strict=True)
    ]

    outputs, formulas, unbindable = [], [], set()
    for index, shape in enumerate(ports.output_shapes(model, found)):
        value, argument, default = model.graph.output[index], arguments[index], defaults[index]
        # The runtime lets an output be bound only in the shape that the file claims, right or wrong.
        doubted = (
            bool(argument.shape) and DYNAMIC not in _sizes(argument.shape) and shape != tuple(argument.shape)
        )
        if doubted or (value.name in varying and DYNAMIC in shape):
            unbindable.add(index)
        written_in_place = in_place and index not in unbindable and value.name in computed
        guess = default.shape if DYNAMIC in shape and default.shape is not None else shape
        port = PortSpec(
            name=value.name,
            dtype=default.dtype,
            shape=shape,
            default_shape=smallest(guess),
            zero_copy=written_in_place,
        )
        outputs.append(port)
        formulas.append(_formula(argument.shape, axes) if port.dynamic else port.shape)

    return SessionFacts(
        signature=msgspec.structs.replace(
            checked_signature(inputs, outputs),
            optional_inputs=tuple(ports.optional_inputs(model, zero_copy=in_place)),
        ),
        formulas=tuple(formulas),
        unbindable=frozenset(unbindable),
        default_cost=cost(at_default),
        weight_bytes=max(model.ByteSize() - skeleton.ByteSize(), 0),
    )


def as_trailer(description: SessionFacts) -> bytes:
    """Bytes that put the description into a model's metadata when appended, as protobuf merges messages."""
    entry = onnx.StringStringEntryProto(key=METADATA_KEY, value=msgspec.json.encode(description).decode())
    return bytes(onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def drop_premature_axes(optimised: onnx.ModelProto) -> bool:
    """The optimiser can give a quantization an `axis` that its operator set lacks, and the runtime then refuses
    the file that it saved. Returns whether there were any.
    """
    if any(not each.domain and each.version >= _FIRST_OPSET_WITH_AXES for each in optimised.opset_import):
        return False
    found = [
        node
        for node in files.nodes(optimised)
        if not node.domain and node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.attribute
    ]
    for node in found:
        node.ClearField("attribute")
    return bool(found)


def cost_at(model: onnx.ModelProto, input_shapes: Sequence[Shape]) -> Cost:
    return cost(_resolved(shapes.skeleton(model), input_shapes))


def node_judge(model: onnx.ModelProto, try_model: Callable[[bytes], object]) -> Callable[[int], bool]:
    """A function that says whether one node, by its index, can be compiled on its own."""
    typed = shapes.inferred(shapes.skeleton(model)).graph
    values = {value.name: value for value in (*typed.output, *typed.value_info, *typed.input)}
    constants = {tensor.name: tensor for tensor in typed.initializer}
    functions = {(function.domain, function.name) for function in model.functions}

    def runs(index: int) -> bool:
        node = model.graph.node[index]
        names = [name for name in dict.fromkeys(node.input) if name and name not in constants]
        if shapes.subgraphs(node) or not all(
            name in values and values[name].HasField("type") for name in names
        ):
            # Its inputs come from an unknown operator or an outer scope, so only its name can be judged.
            return (node.domain, node.op_type) in functions or onnx.defs.has(node.op_type, node.domain)
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [values[name] for name in names],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
            [constants[name] for name in set(node.input) if name in constants],
        )
        alone = onnx.ModelProto(
            ir_version=max(model.ir_version, 4),
            opset_import=model.opset_import,
            functions=model.functions,
            graph=graph,
        )
        try:
            try_model(alone.SerializeToString())
        except (InvalidModelError, UnsupportedModelError):
            return False
        return True

    return runs


def _sizes(shape: Sequence[int | str | None]) -> Shape:
    return tuple(size if isinstance(size, int) and size >= 0 else DYNAMIC for size in shape)


def _formula(shape: Sequence[Any], axes: dict[str, InputAxis]) -> tuple[int | InputAxis, ...] | None:
    if shape and all(isinstance(size, int) or size in axes for size in shape):
        return tuple(axes.get(size, size) for size in shape)
    return None


def _resolved(skeleton: onnx.ModelProto, input_shapes: Sequence[Shape]) -> onnx.GraphProto:
    """The graph with the shapes that its tensors have for these inputs.

    The runtime knows more than the standard's inference: it has operators of its own, and it folds the
    arithmetic that computes shapes. It tells only about outputs, so it is shown every tensor as one.
    """
    model = onnx.ModelProto()
    model.CopyFrom(skeleton)
    graph = model.graph
    for value, shape in zip(graph.input, input_shapes, strict=False):
        if value.type.HasField("tensor_type"):
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
    results = {value.name for value in graph.output}
    inner = [name for node in graph.node for name in node.output if name and name not in results]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    # The model may fit no input of these shapes. The standard's inference then gets as far as it can.
    with suppress(InvalidModelError, UnsupportedModelError):
        session = open_session(model.SerializeToString(), level=1)
        for value, argument in zip(graph.output, session.get_outputs(), strict=True):
            element = argument.type.removeprefix("tensor(").removesuffix(")").upper()
            if element in onnx.TensorProto.DataType.keys():  # noqa: SIM118
                sizes = [None if size == DYNAMIC else size for size in _sizes(argument.shape)]
                element_type = onnx.TensorProto.DataType.Value(element)
                value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, sizes or None))
    graph.value_info.extend(
        value for value in graph.output[len(skeleton.graph.output) :] if value.HasField("type")
    )
    del graph.output[len(skeleton.graph.output) :]
    return shapes.inferred(model).graph
