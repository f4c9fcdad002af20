"""What a TFLite file says about how it can be run."""

from dataclasses import dataclass

import numpy as np

from tensord_drivers.adapters import ROOMY
from tensord_drivers.formats.tflite.flatbuffer import Flatbuffer
from tensord_drivers.formats.tflite.reader import TfliteModel, read_model
from tensord_drivers.formats.tflite.shapes import infer_shapes
from tensord_shm.errors import UnsupportedModelError
from tensord_shm.graph import ABSENT, GraphForm, Operation, Tensor
from tensord_shm.specs import DYNAMIC, PortSpec, Shape

_EXTERNAL_BUFFER_GROUPS = 8
"""The slot of a field of the file's root, newer than our schema, that names files for a runtime to open."""

_SIZING_INPUTS = {
    **dict.fromkeys(("FILL", "MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"), slice(0, 1)),
    **dict.fromkeys(("BROADCAST_ARGS", "RANGE", "UNIQUE", "WHERE"), slice(0, None)),
    **dict.fromkeys(("CONV_3D_TRANSPOSE", "SPLIT", "TRANSPOSE_CONV"), slice(0, 1)),
    **dict.fromkeys(("ONE_HOT", "PAD", "PADV2", "SPARSE_TO_DENSE"), slice(1, 2)),
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "SCATTER_ND"), slice(2, 3)),
    **dict.fromkeys(
        (
            *("ARG_MAX", "ARG_MIN", "BATCH_TO_SPACE_ND", "BROADCAST_TO", "DILATE", "EXPAND_DIMS", "MEAN"),
            *("MIRROR_PAD", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "RESHAPE"),
            *(
                "RESIZE_BILINEAR",
                "RESIZE_NEAREST_NEIGHBOR",
                "RFFT2D",
                "SEGMENT_SUM",
                "SLICE",
                "SPLIT_V",
                "SUM",
            ),
            *("SPACE_TO_BATCH_ND", "STRIDED_SLICE", "TILE", "TOPK_V2", "TRANSPOSE"),
        ),
        slice(1, None),
    ),
}
"""The inputs whose values decide the shapes of an operator's outputs."""

_OPAQUE = (
    *("BUILTIN_", "CUSTOM:", "EMBEDDING_LOOKUP_SPARSE", "HASHTABLE", "IF", "REDUCE_WINDOW", "SKIP_GRAM"),
    *("STABLEHLO_", "UNSORTED_SEGMENT_", "WHILE"),
)
"""How the names start of operators whose output shapes may depend on anything."""

_PLAIN_CUSTOM = {
    "CUSTOM:Convolution2DTransposeBias",
    "CUSTOM:MaxPoolingWithArgmax2D",
    "CUSTOM:MaxUnpooling2D",
    "CUSTOM:TFLite_Detection_PostProcess",
    "CUSTOM:edgetpu-custom-op",
}


@dataclass(frozen=True)
class Entry:
    """A signature, or the main subgraph of a file that has none. Ports are in the subgraph's order."""

    name: str
    subgraph: int
    graph: GraphForm
    inputs: dict[str, int]
    """From a port's name to its tensor."""
    outputs: dict[str, int]
    shaped_by_values: frozenset[int]
    """The tensors whose shapes can differ between two runs on inputs of the same shapes."""
    sized_late: bool
    """Whether the runtime may learn some tensor's shape only during a run. It then takes an output out of the
    buffer that it was given, or writes past that buffer's end."""
    bindable: bool
    """Whether each port is a tensor of its own that a run reads or writes, of a size known beforehand."""

    @property
    def input_tensors(self) -> list[Tensor]:
        return [self.graph.tensors[index] for index in self.inputs.values()]

    @property
    def default_shapes(self) -> tuple[Shape, ...]:
        return tuple(tensor.default_shape or tensor.shape for tensor in self.input_tensors)

    @property
    def resizable(self) -> bool:
        return any(DYNAMIC in tensor.shape for tensor in self.input_tensors)

    def shapes_with(self, size: int) -> tuple[Shape, ...]:
        """Input shapes with this size wherever there is a choice."""
        return tuple(tuple(size if n == DYNAMIC else n for n in t.shape) for t in self.input_tensors)

    def input_ports(self, shapes: tuple[Shape, ...], *, zero_copy: bool) -> list[PortSpec]:
        return [
            _port(name, tensor, tensor.shape, default, zero_copy)
            for name, tensor, default in zip(self.inputs, self.input_tensors, shapes, strict=True)
        ]

    def output_ports(self, allocated: list[Shape], *, zero_copy: bool) -> list[PortSpec]:
        """`allocated` are the shapes that the runtime worked out. A file's own may be missing."""
        ports = []
        for (name, index), default in zip(self.outputs.items(), allocated, strict=True):
            tensor = self.graph.tensors[index]
            stated = len(tensor.shape) == len(default)
            if index in self.shaped_by_values:
                shape = tensor.shape if DYNAMIC in tensor.shape else (DYNAMIC,) * max(len(default), 1)
            elif self.resizable:
                shape = tensor.shape if stated else (DYNAMIC,) * max(len(default), 1)
                if DYNAMIC not in shape and self._grows(index):  # As after an edit made an input dynamic.
                    shape = (DYNAMIC,) * len(shape)
            else:
                shape = tensor.shape if self.sized_late and DYNAMIC in tensor.shape else default
            ports.append(_port(name, tensor, shape, default, zero_copy))
        return ports

    def _grows(self, tensor: int) -> bool:
        small, large = (
            infer_shapes(self.graph, dict(zip(self.inputs.values(), shapes, strict=True)), strict=False)
            for shapes in (self.shapes_with(ROOMY), self.shapes_with(2 * ROOMY))
        )
        return small[tensor] != large[tensor]


def read_self_contained(data: memoryview) -> TfliteModel:
    model = read_model(data)
    if Flatbuffer(data).root().tables(_EXTERNAL_BUFFER_GROUPS):
        raise UnsupportedModelError("the model keeps weights in other files; convert it to a single file")
    return model


def entries(model: TfliteModel) -> list[Entry]:
    if not model.signatures:
        graph = model.subgraphs[0]
        return [_entry("", 0, graph, _named(graph, graph.inputs), _named(graph, graph.outputs))]
    return [
        _entry(
            signature.name,
            signature.subgraph,
            graph := model.subgraphs[signature.subgraph],
            _in_order(signature.inputs, graph.inputs),
            _in_order(signature.outputs, graph.outputs),
        )
        for signature in model.signatures
    ]


def is_stateful(model: TfliteModel) -> bool:
    return any(
        any(tensor.variable for tensor in graph.tensors)
        or any(operation.op == "ASSIGN_VARIABLE" for operation in graph.operations)
        for graph in model.subgraphs
    )


def reuses_quantized_weights(model: TfliteModel) -> bool:
    """Whether two operators have the same quantized constants.

    XNNPACK packs an operator's scales and zero points in with its weights, but its cache knows an entry by
    the weights and the bias alone. It would give the second operator the first one's.
    """
    seen = set()
    for graph in model.subgraphs:
        for operation in graph.operations:
            if "CONV" in operation.op or operation.op in ("FULLY_CONNECTED", "BATCH_MATMUL"):
                tensors = [graph.tensors[index] for index in operation.inputs if index != ABSENT]
                if any(tensor.quantization for tensor in tensors):
                    key = tuple(np.frombuffer(t.data, np.uint8).ctypes.data for t in tensors if t.data)
                    if key and key in seen:
                        return True
                    seen.add(key)
    return False


def _port(name: str, tensor: Tensor, shape: Shape, default: Shape, zero_copy: bool) -> PortSpec:
    return PortSpec(
        name=name,
        dtype=tensor.dtype,
        shape=shape,
        default_shape=default,
        quantization=tensor.quantization,
        zero_copy=zero_copy,
    )


def _named(graph: GraphForm, indices: tuple[int, ...]) -> dict[str, int]:
    ports: dict[str, int] = {}
    for position, index in enumerate(indices):
        name = graph.tensors[index].name
        while name in ports:
            name = f"{name}:{position}"
        ports[name] = index
    return ports


def _in_order(ports: dict[str, int], order: tuple[int, ...]) -> dict[str, int]:
    positions = {index: position for position, index in enumerate(order)}
    return dict(sorted(ports.items(), key=lambda port: positions.get(port[1], len(order))))


def _sizing_inputs(operation: Operation) -> tuple[int, ...] | None:
    """None if there is no telling."""
    if operation.op.startswith(_OPAQUE) and operation.op not in _PLAIN_CUSTOM:
        return None
    return operation.inputs[_SIZING_INPUTS.get(operation.op, slice(0))]


def _sizes_late(graph: GraphForm, operation: Operation) -> bool:
    sizing = _sizing_inputs(operation)
    if sizing is None or any(index != ABSENT and graph.tensors[index].data is None for index in sizing):
        return True
    if operation.op in ("SLICE", "TOPK_V2"):  # Their kernels wait for the run if any size could change.
        return any(DYNAMIC in graph.tensors[index].shape for index in operation.inputs[:1])
    return operation.op == "READ_VARIABLE" and not all(graph.tensors[i].shape for i in operation.outputs)


def _entry(
    name: str, subgraph: int, graph: GraphForm, inputs: dict[str, int], outputs: dict[str, int]
) -> Entry:
    varying_value = set(graph.inputs)
    varying_shape: set[int] = set()
    for operation in graph.operations:
        sizing = _sizing_inputs(operation)
        if (
            sizing is None
            or not varying_value.isdisjoint(sizing)
            or not varying_shape.isdisjoint(operation.inputs)
        ):
            varying_shape.update(operation.outputs)
            varying_value.update(operation.outputs)
        elif operation.op == "READ_VARIABLE" or (
            operation.op not in ("SHAPE", "RANK") and not varying_value.isdisjoint(operation.inputs)
        ):
            varying_value.update(operation.outputs)
    sized_late = any(_sizes_late(graph, operation) for operation in graph.operations)
    ports = (*inputs.values(), *outputs.values())
    bindable = (
        ports == (*graph.inputs, *graph.outputs)
        and len(set(ports)) == len(ports)
        and not any(0 in graph.tensors[index].shape for index in ports)
        and varying_value.issuperset(graph.outputs)
        and not sized_late
    )
    return Entry(name, subgraph, graph, inputs, outputs, frozenset(varying_shape), sized_late, bindable)
