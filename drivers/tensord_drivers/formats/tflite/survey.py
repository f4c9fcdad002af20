"""What a TFLite file says about how it can be run."""

from dataclasses import dataclass

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import ABSENT, EntryPoint, Model, Operation, Subgraph
from tensord_drivers.model.ports import default_shapes, sizing_inputs, varying_tensors
from tensord_shm.specs import DYNAMIC, Shape


@dataclass(frozen=True)
class SurveyedEntry:
    """An entry point, as LiteRT's kernels treat it."""

    point: EntryPoint
    graph: Subgraph
    default_shapes: tuple[Shape, ...]
    bindable: bool
    """Whether each port is a tensor of its own that a run reads or writes, of a size known beforehand."""


def entries(model: Model) -> list[SurveyedEntry]:
    return [_entry(point, model.subgraphs[point.subgraph]) for point in model.entry_points]


def is_stateful(model: Model) -> bool:
    return any(
        any(tensor.variable for tensor in graph.tensors)
        or any(operation.origin.kind == "ASSIGN_VARIABLE" for operation in graph.operations)
        for graph in model.subgraphs
    )


def reuses_quantized_weights(model: Model) -> bool:
    """Whether two operators have the same quantized constants.

    XNNPACK packs an operator's scales and zero points in with its weights, but its cache knows an entry by
    the weights and the bias alone. It would give the second operator the first one's.
    """
    seen = set()
    for graph in model.subgraphs:
        for operation in graph.operations:
            if "CONV" in (kind := operation.origin.kind) or kind in ("FULLY_CONNECTED", "BATCH_MATMUL"):
                tensors = [graph.tensors[index] for index in operation.inputs if index != ABSENT]
                if any(tensor.quantization for tensor in tensors):
                    key = tuple(np.frombuffer(t.data, np.uint8).ctypes.data for t in tensors if t.data)
                    if key and key in seen:
                        return True
                    seen.add(key)
    return False


def _sizes_late(graph: Subgraph, operation: Operation) -> bool:
    """Whether the kernel may learn a shape only during a run.

    It then takes an output out of the buffer that it was given, or writes past that buffer's end.
    """
    sizing = sizing_inputs(operation)
    if sizing is None or any(index != ABSENT and graph.tensors[index].data is None for index in sizing):
        return True
    if type(operation.operator) in (ops.Slice, ops.TopK):  # These wait for the run if any size could change.
        return any(DYNAMIC in graph.tensors[index].shape for index in operation.inputs[:1])
    reads_state = operation.origin.kind == "READ_VARIABLE"
    return reads_state and not all(graph.tensors[index].shape for index in operation.outputs)


def _entry(point: EntryPoint, graph: Subgraph) -> SurveyedEntry:
    ports = (*graph.inputs, *graph.outputs)
    bindable = (
        not point.stale
        and len(set(ports)) == len(ports)
        and not any(0 in graph.tensors[index].shape for index in ports)
        and varying_tensors(graph)[0].issuperset(graph.outputs)
        and not any(_sizes_late(graph, operation) for operation in graph.operations)
    )
    return SurveyedEntry(point, graph, default_shapes(graph), bindable)
