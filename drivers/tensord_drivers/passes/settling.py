"""Replaces what a file claims about its tensors by what follows from its operations."""

from collections.abc import Sequence

from msgspec.structs import replace

from tensord_drivers.model.description import ABSENT, Subgraph
from tensord_drivers.model.operators import Opaque
from tensord_drivers.model.ports import shapes_with
from tensord_drivers.model.refusals import MalformedError
from tensord_drivers.model.shapes import infer
from tensord_drivers.passes.rewriting import refused
from tensord_shm.specs import DYNAMIC, Shape


def settle_shapes(graph: Subgraph, shapes: Sequence[Shape]) -> Subgraph:
    """`shapes` become the inputs' usual ones. A size is DYNAMIC unless it is the same in every run.

    An operation becomes opaque if it does not fit its tensors, reads one too early, or writes one again.
    """
    usual = infer(graph, shapes)
    general = infer(graph, shapes_with(graph, DYNAMIC)) if graph.resizable else usual
    tensors, operations = list(graph.tensors), []
    for index, shape in zip(graph.inputs, shapes, strict=True):
        tensors[index] = replace(tensors[index], data=None, default_shape=shape)
    written = {ABSENT, *graph.inputs}
    written.update(i for i, t in enumerate(tensors) if t.data is not None or t.variable or 0 in t.shape)
    for position, operation in enumerate(graph.operations):
        failure = usual.failures.get(position)
        if not written.issuperset(operation.inputs) and not isinstance(operation.operator, Opaque):
            failure = MalformedError(
                f"it reads tensor {min({*operation.inputs} - written)} before anything has written it"
            )
        for index in operation.outputs:
            if index in written and 0 not in tensors[index].shape:
                failure = MalformedError(f"it writes tensor {index}, which already has a value")
                continue
            written.add(index)
            default, shape = usual.shapes[index], tuple(map(int, general.known[index].shape))
            shape = shape if len(shape) == len(default) else (DYNAMIC,) * len(default)
            tensors[index] = replace(tensors[index], shape=shape, default_shape=default, data=None)
        operations.append(refused(operation, failure) if failure else operation)
    return replace(graph, tensors=tensors, operations=operations)
