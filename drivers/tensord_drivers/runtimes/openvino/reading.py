"""From an IR, ONNX or TFLite file to an OpenVINO model and its ports."""

import re
import sys
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import msgspec
import numpy as np

from tensord_drivers.adapters import checked_signature, import_runtime, reason, require_release, smallest
from tensord_drivers.formats.onnx import looks_like_onnx
from tensord_drivers.formats.tflite.reader import is_tflite, read_model
from tensord_drivers.formats.tflite.survey import SurveyedEntry
from tensord_drivers.interface import ModelSource
from tensord_drivers.model.ports import signature_of
from tensord_drivers.model.shapes import infer
from tensord_drivers.runtimes.openvino.tflite_faults import checked_entry
from tensord_shm.errors import InvalidModelError, UnsupportedModelError
from tensord_shm.specs import DYNAMIC, PortSpec, Shape, Signature

_DTYPES = {
    "boolean": "bool",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_PEEPHOLES = 7
"""Their place among the inputs of ONNX's LSTM."""


def import_openvino() -> Any:
    # The package imports its converter, which reports that to Intel. None in `sys.modules` bars an import.
    for module in ("openvino_telemetry", "openvino.tools.ovc"):
        sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    openvino = import_runtime("openvino", extra="openvino")
    require_release(openvino, "2026")
    return openvino


def explain(error: Exception) -> str:
    """Without the trail of source lines that every message starts with."""
    return reason(re.sub(r"(Exception from|Check '.*?' failed at) \S+:\d+:", "", str(error)))


def is_ir(source: ModelSource) -> bool:
    return re.search(rb"<net\s", bytes(source.data[:512])) is not None and not is_tflite(source.data)


def recognizes(source: ModelSource) -> bool:
    return is_tflite(source.data) or looks_like_onnx(source) or is_ir(source)


def companions(source: ModelSource) -> list[str]:
    if is_tflite(source.data):
        return []
    if looks_like_onnx(source):
        from tensord_drivers.formats.onnx import files

        return files.companions(source)
    if "Const" not in _layer_types(source):
        return []
    if not source.name:
        raise InvalidModelError("an IR model has its weights in a .bin file; compile the .xml by its path")
    return [f"{PurePosixPath(source.name).stem}.bin"]


def operation_names(source: ModelSource) -> list[str]:
    if is_tflite(source.data):
        return [
            operation.origin.kind
            for graph in read_model(source.data).subgraphs
            for operation in graph.operations
        ]
    if looks_like_onnx(source):
        from tensord_drivers.formats.onnx import files

        return [node.op_type for node in files.parse(source).graph.node]
    return [kind for kind in _layer_types(source) if kind not in ("Const", "Parameter", "Result")]


def read(core: Any, source: ModelSource) -> Any:
    """Each format goes to its own frontend, and no frontend is told of a folder to look in."""
    ov = import_openvino()
    try:
        if is_tflite(source.data):
            checked_entry(source.data)
            with tempfile.TemporaryDirectory() as folder:
                link = Path(folder, "model.tflite")  # This frontend goes by the name.
                link.symlink_to(source.path)
                frontend = ov.frontend.FrontEndManager().load_by_framework("tflite")
                return frontend.convert(frontend.load(str(link)))
        if looks_like_onnx(source):
            from tensord_drivers.formats.onnx import files

            model = files.without_functions(files.load(source))  # The frontend knows nothing of those.
            if any(node.op_type == "LSTM" and any(node.input[_PEEPHOLES:]) for node in files.nodes(model)):
                raise UnsupportedModelError(
                    "OpenVINO computes an LSTM with peepholes wrongly; use onnxruntime"
                )
            return core.read_model(model=model.SerializeToString())
        names = companions(source)
        if names and names[0] not in source.companions:
            raise InvalidModelError(f"the model's weights, {names[0]}, did not come with it")
        weights = np.array(source.companions[names[0]], np.uint8) if names else np.empty(0, np.uint8)
        return core.read_model(model=bytes(source.data), weights=ov.Tensor(weights))
    except (InvalidModelError, UnsupportedModelError):
        raise
    except Exception as error:  # The frontends' exceptions have no base class of their own.
        if "Incorrect weights" in str(error) or "Empty weights" in str(error):
            raise InvalidModelError(f"the .bin file does not fit the model: {explain(error)}") from error
        raise UnsupportedModelError(f"OpenVINO cannot read the model: {explain(error)}") from error


def sizes(port: Any) -> Shape | None:
    """None if not even the rank is known."""
    shape = port.get_partial_shape()
    if shape.rank.is_dynamic:
        return None
    return tuple(size.get_length() if size.is_static else DYNAMIC for size in shape)


def dtype(port: Any) -> str:
    name = str(port.get_element_type().get_type_name())
    return _DTYPES.get(name, name)


def resized(model: Any, shapes: tuple[Shape, ...]) -> Any:
    """A copy with these input shapes, or the model itself if it cannot take them."""
    copy = model.clone()
    try:
        copy.reshape({index: list(shape) for index, shape in enumerate(shapes) if shape})
    except Exception:
        return model
    return copy


def signature(model: Any, source: ModelSource, *, in_place: bool) -> Signature:
    if is_tflite(source.data):
        return _tflite_signature(model, checked_entry(source.data), in_place)
    inputs = [_port(port, f"input_{n}", in_place, is_input=True) for n, port in enumerate(model.inputs)]
    outputs = [_port(port, f"output_{n}", in_place, is_input=False) for n, port in enumerate(model.outputs)]
    at_default = resized(model, tuple(port.default_shape for port in inputs)).outputs
    outputs = [
        msgspec.structs.replace(port, default_shape=smallest(sizes(example) or port.shape))
        for port, example in zip(outputs, at_default, strict=True)
    ]
    if looks_like_onnx(source):
        return _onnx_signature(source, inputs, outputs, [sizes(port) for port in at_default], in_place)
    return checked_signature(inputs, outputs)


def _onnx_signature(
    source: ModelSource,
    inputs: list[PortSpec],
    outputs: list[PortSpec],
    found: list[Shape | None],
    in_place: bool,
) -> Signature:
    """The ports that the file has on every device, in place of those that OpenVINO has worked out."""
    from tensord_drivers.formats.onnx import files, ports

    model = files.load_without_weights(source)
    common = ports.inputs(model, zero_copy=in_place)
    if [port.dtype for port in common] != [port.dtype for port in inputs] or len(outputs) != len(
        model.graph.output
    ):
        raise UnsupportedModelError("OpenVINO changes the number or the types of the model's ports")
    outputs = [
        msgspec.structs.replace(
            port,
            name=value.name,
            shape=shape,
            default_shape=port.default_shape if DYNAMIC in shape else shape,
            zero_copy=in_place and DYNAMIC not in shape,
        )
        for port, value, shape in zip(
            outputs, model.graph.output, ports.output_shapes(model, found), strict=True
        )
    ]
    return checked_signature(common, outputs)


def _tflite_signature(model: Any, entry: SurveyedEntry, in_place: bool) -> Signature:
    """The ports that the file has on every device."""
    graph = entry.graph
    for ports, tensors in ((model.inputs, graph.inputs), (model.outputs, graph.outputs)):
        if [dtype(port) for port in ports] != [graph.tensors[index].dtype for index in tensors]:
            raise UnsupportedModelError("OpenVINO changes the number or the types of the model's ports")
    # OpenVINO cannot work out every shape that the description can.
    inferred = infer(graph, entry.default_shapes).shapes
    defaults = [
        smallest(inferred[index]) if (found := sizes(port)) is None or DYNAMIC in found else found
        for index, port in zip(graph.outputs, resized(model, entry.default_shapes).outputs, strict=True)
    ]
    common = signature_of(graph, entry.point, entry.default_shapes, defaults, zero_copy=in_place)
    outputs = [
        msgspec.structs.replace(port, zero_copy=in_place and not port.dynamic) for port in common.outputs
    ]
    return checked_signature(common.inputs, outputs, common.name)


def _port(port: Any, unnamed: str, in_place: bool, *, is_input: bool) -> PortSpec:
    known = sizes(port)
    shape = (DYNAMIC,) if known is None else known
    # IR can bound a size from below.
    least = (1,) if known is None else [max(size.get_min_length(), 1) for size in port.get_partial_shape()]
    return PortSpec(
        name=port.get_any_name() if port.get_names() else unnamed,
        dtype=dtype(port),
        shape=shape,
        default_shape=tuple(low if size == DYNAMIC else size for size, low in zip(shape, least, strict=True)),
        zero_copy=in_place and (is_input or DYNAMIC not in shape),
        any_rank=is_input and known is None,
    )


def _layer_types(source: ModelSource) -> list[str]:
    try:
        root = ElementTree.fromstring(bytes(source.data))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InvalidModelError(f"the IR file is truncated or damaged: {error}") from error
    if root.tag != "net":
        raise InvalidModelError("the XML file is no IR model: its root is not <net>")
    return [layer.get("type", "") for layer in root.iter("layer")]
