"""The formats that the native driver takes. Past this module there is only the description."""

import importlib.util
from collections.abc import Sequence

from msgspec.structs import replace

from tensord_drivers.formats.onnx import looks_like_onnx, mentions_quantization
from tensord_drivers.formats.tflite import reader as tflite
from tensord_drivers.interface import ModelSource
from tensord_drivers.model.description import Model, Origin, Subgraph
from tensord_drivers.model.ports import guessed_outputs
from tensord_shm.errors import UnsupportedModelError
from tensord_shm.specs import DYNAMIC, Signature

IT_IS_FLOAT = (
    "native does not run the model: it is float. `tensord quantize MODEL SAMPLES... --output FILE` makes an "
    "integer one of it; as it is, it needs another device"
)


def is_onnx(source: ModelSource) -> bool:
    """Only if the `onnx` package is there to read it."""
    is_other = tflite.is_tflite(source.data) or not looks_like_onnx(source)
    return not is_other and importlib.util.find_spec("onnx") is not None


def recognizes(source: ModelSource) -> bool:
    return tflite.is_tflite(source.data) or is_onnx(source)


def read(source: ModelSource) -> Model:
    if not is_onnx(source):
        return tflite.read_model(source.data)
    # `auto` brings every ONNX file here first, so a float one is turned away before the package is imported.
    if mentions_quantization(source):
        from tensord_drivers.formats.onnx import files, reader, shapes

        if reader.is_quantized(model := files.load(source)):
            if optional := shapes.optional_inputs(model):
                raise UnsupportedModelError(
                    f"native does not run the model: its input {optional[0][0].name[:80]!r} has a default, which a "
                    "run may replace. Use onnxruntime, or take the initializers out of the graph's inputs"
                )
            return reader.read_model(model)
    raise UnsupportedModelError(IT_IS_FLOAT)


def with_file_ports(signature: Signature, graph: Subgraph, source: ModelSource) -> Signature:
    """The description knows more about an ONNX file's shapes than other devices do, and ports must not show it."""
    if not is_onnx(source):
        return signature
    from tensord_drivers.formats.onnx import files, ports

    model = files.load_without_weights(source)
    inputs = ports.inputs(model, zero_copy=True)
    defaults = [port.default_shape for port in signature.outputs]
    if (usual := [port.default_shape for port in inputs]) != [
        port.default_shape for port in signature.inputs
    ]:
        defaults = guessed_outputs(graph, usual)
    outputs = (
        replace(port, shape=shape, default_shape=default if DYNAMIC in shape else shape, quantization=None)
        for port, shape, default in zip(
            signature.outputs, ports.output_shapes(model, defaults), defaults, strict=True
        )
    )
    return Signature(inputs=tuple(inputs), outputs=tuple(outputs))


def companions(source: ModelSource) -> Sequence[str]:
    if not is_onnx(source) or not mentions_quantization(source):
        return ()
    from tensord_drivers.formats.onnx import files

    return files.companions(source)


def origins(source: ModelSource) -> Sequence[Origin]:
    """The operators of a file that is refused as a whole."""
    if not is_onnx(source):
        return [origin for graph in tflite.read_model(source.data).subgraphs for origin in graph.origins]
    from tensord_drivers.formats.onnx import files, reader

    return reader.origins(files.parse(source))
