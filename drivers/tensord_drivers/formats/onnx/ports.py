"""An ONNX model's ports. Every device takes them from here, so that they are the same on all."""

from collections.abc import Sequence

import onnx

from tensord_drivers.formats.onnx import shapes
from tensord_drivers.formats.onnx.shapes import TensorType
from tensord_shm.specs import DYNAMIC, PortSpec, Shape


def inputs(model: onnx.ModelProto, *, zero_copy: bool) -> list[PortSpec]:
    return [_input(value, None, zero_copy) for value in shapes.real_inputs(model.graph)]


def optional_inputs(model: onnx.ModelProto, *, zero_copy: bool) -> list[PortSpec]:
    return [_input(value, default, zero_copy) for value, default in shapes.optional_inputs(model)]


def output_shapes(model: onnx.ModelProto, found: Sequence[Shape | None]) -> list[Shape]:
    """`found` is what a runtime knows of each output's shape for the default inputs, which may be nothing.

    Files are often wrong about an output, as after an edit has made the batch dynamic. So a shape that could
    vary is static only as far as the standard's inference bears that out.
    """
    resizable = not all(TensorType.of(value).is_static for value in shapes.real_inputs(model.graph))
    varying = shapes.shaped_by_values(model)
    proven = {}
    if resizable or varying:
        proven = {**shapes.tensor_types(shapes.inferred(shapes.skeleton(model, with_defaults=False)).graph)}
    results = []
    for value, known in zip(model.graph.output, found, strict=True):
        declared = TensorType.of(value).shape
        if resizable or value.name in varying:
            shape = _varying_shape(
                declared, proven[value.name].shape if value.name in proven else None, known
            )
        else:
            shape = declared if known is None else known
        results.append((DYNAMIC,) if shape is None else shape)
    return results


def _varying_shape(declared: Shape | None, proven: Shape | None, known: Shape | None) -> Shape | None:
    if declared and DYNAMIC in declared:
        if proven is None:
            return declared
        # While one size is dynamic the others bind no run, so the file's word for them does no harm.
        merged = tuple(
            claim if size == DYNAMIC else size for claim, size in zip(declared, proven, strict=False)
        )
        return merged if len(proven) == len(declared) and DYNAMIC in merged else proven
    if proven is not None:
        return proven
    ranked = known if declared is None else declared
    return ranked and (DYNAMIC,) * len(ranked)


def _input(value: onnx.ValueInfoProto, default_shape: Shape | None, zero_copy: bool) -> PortSpec:
    kind = TensorType.of(value)
    shape = (DYNAMIC,) if kind.shape is None else kind.shape
    return PortSpec(
        name=value.name,
        dtype=kind.dtype,
        shape=shape,
        default_shape=tuple(map(abs, shape)) if default_shape is None else default_shape,
        zero_copy=zero_copy,
        any_rank=kind.shape is None,
    )
