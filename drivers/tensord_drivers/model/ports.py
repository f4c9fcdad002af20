"""A model's ports. Every device that reads the file through its description takes them from here."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tensord_drivers.model.description import EntryPoint, Model, Operation, Subgraph
from tensord_drivers.model.operators import Opaque, ShapeOf
from tensord_drivers.model.shapes import infer
from tensord_drivers.model.sizes import UNKNOWN
from tensord_shm.specs import DYNAMIC, PortSpec, Shape, Signature

ROOMY = 64
"""A size to try for dynamic dimensions where 1 is too small for the model's windows."""


def shapes_with(graph: Subgraph, size: int) -> tuple[Shape, ...]:
    """Input shapes with this size wherever there is a choice."""
    return tuple(tuple(size if n == DYNAMIC else n for n in graph.tensors[i].shape) for i in graph.inputs)


def default_shapes(graph: Subgraph) -> tuple[Shape, ...]:
    """Of the inputs: the file's, unless the operations do not take those and do take larger ones."""
    if graph.resizable and infer(graph).failures and not infer(graph, shapes_with(graph, ROOMY)).failures:
        return shapes_with(graph, ROOMY)
    return tuple(graph.tensors[index].usual_shape for index in graph.inputs)


def starting_from(model: Model, shapes: Mapping[str, Shape]) -> Model:
    """The model with these usual shapes for the inputs of these names, wherever an input takes its shape."""
    subgraphs = list(model.subgraphs)
    for entry in model.entry_points if shapes else ():
        graph = subgraphs[entry.subgraph]
        tensors = list(graph.tensors)
        for name, index in zip(entry.input_names, graph.inputs, strict=True):
            stated, shape = tensors[index].shape, shapes.get(name)
            if shape and len(shape) == len(stated):
                sizes = zip(stated, shape, strict=True)
                if all(wanted in (DYNAMIC, size) for wanted, size in sizes):
                    tensors[index] = replace(tensors[index], default_shape=tuple(shape))
        subgraphs[entry.subgraph] = replace(graph, tensors=tensors)
    return replace(model, subgraphs=tuple(subgraphs))


def guessed_outputs(graph: Subgraph, inputs: Sequence[Shape]) -> list[Shape]:
    """For `signature_of`, where the model does not run on inputs of these shapes."""
    guesses = infer(graph, inputs).shapes
    known = infer(graph, shapes_with(graph, DYNAMIC)).known
    return [
        tuple(guess if size is UNKNOWN else size for size, guess in zip(shape, guesses[index], strict=True))
        if len(shape := known[index].shape) == len(guesses[index])
        else guesses[index]
        for index in graph.outputs
    ]


def signature_of(
    graph: Subgraph, entry: EntryPoint, inputs: Sequence[Shape], outputs: Sequence[Shape], *, zero_copy: bool
) -> Signature:
    """`outputs` are the shapes that a runtime worked out for `inputs`. A file's own may be missing or stale."""

    def ports(*columns: Sequence[Any]) -> tuple[PortSpec, ...]:
        return tuple(
            PortSpec(
                name=name,
                dtype=graph.tensors[index].dtype,
                shape=shape,
                default_shape=default,
                quantization=graph.tensors[index].quantization,
                zero_copy=zero_copy,
            )
            for name, index, shape, default in zip(*columns, strict=True)
        )

    return Signature(
        name=entry.name,
        inputs=ports(entry.input_names, graph.inputs, shapes_with(graph, DYNAMIC), inputs),
        outputs=ports(entry.output_names, graph.outputs, _output_shapes(graph, outputs), outputs),
    )


def _output_shapes(graph: Subgraph, defaults: Sequence[Shape]) -> list[Shape]:
    """The default shapes, with DYNAMIC for each size that another run could change."""
    _, by_values = varying_tensors(graph)
    if not graph.resizable and by_values.isdisjoint(graph.outputs):
        return list(defaults)
    known = infer(graph, shapes_with(graph, DYNAMIC)).known
    trial = functools.cache(lambda size: infer(graph, shapes_with(graph, size)))

    def varies(index: int, axis: int, default: Shape) -> bool:
        claimed = graph.tensors[index].shape
        if len(claimed) == len(default) and claimed[axis] == DYNAMIC:
            return index in by_values or known[index].shape[axis] is UNKNOWN
        if known[index].shape[axis] is not UNKNOWN:
            return False
        # Unknown sizes can cancel out, as when (n, 4, 4) is reshaped to (n, -1). Trying some will tell.
        tried = [trial(size) for size in (ROOMY, 2 * ROOMY + 1)]
        return all(each.failures for each in tried) or any(
            each.known[index].shape[axis : axis + 1] != default[axis : axis + 1] for each in tried
        )

    shapes = []
    for index, default in zip(graph.outputs, defaults, strict=True):
        shape = anything = (DYNAMIC,) * max(len(default), 1)
        if len(known[index].shape) == len(default):
            shape = tuple(DYNAMIC if varies(index, i, default) else size for i, size in enumerate(default))
        shapes.append(anything if index in by_values and DYNAMIC not in shape else shape)
    return shapes


def sizing_inputs(operation: Operation) -> list[int] | None:
    """The tensors whose values decide the shapes of the outputs, or None if there is no telling."""
    operator = operation.operator
    positions = operator.sized_by if isinstance(operator, Opaque) else operator.sizing
    return None if positions is None else [x for i, x in enumerate(operation.inputs) if i in positions]


def varying_tensors(graph: Subgraph) -> tuple[set[int], set[int]]:
    """Those whose values, and those whose shapes, can differ between two runs on inputs of the same shapes."""
    varying_value = set(graph.inputs)
    varying_shape: set[int] = set()
    for operation in graph.operations:
        sizing = sizing_inputs(operation)
        if (
            sizing is None
            or varying_value.intersection(sizing)
            or varying_shape.intersection(operation.inputs)
        ):
            varying_shape.update(operation.outputs)
            varying_value.update(operation.outputs)
        elif operation.origin.kind == "READ_VARIABLE" or (
            varying_value.intersection(operation.inputs) and not isinstance(operation.operator, ShapeOf)
        ):
            varying_value.update(operation.outputs)
    return varying_value, varying_shape
