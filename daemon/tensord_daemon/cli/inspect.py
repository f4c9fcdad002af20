"""`tensord inspect`."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from rich.console import RenderableType

import tensord
from tensord._model import meaning_of
from tensord._runtime import list_operations
from tensord_daemon.cli import shapes
from tensord_daemon.cli.common import add_json, add_runtime_dir, connect_or_launch, open_served, print_json
from tensord_daemon.cli.tables import line, show, table
from tensord_shm.protocol.metadata import Head
from tensord_shm.specs import DYNAMIC, Shape, image_sides
from tensord_shm.text import size


class _PortReport(msgspec.Struct):
    name: str
    dtype: str
    shape: tuple[int, ...]
    quantization: tensord.QuantParams | None
    zero_copy: bool


class _SignatureReport(msgspec.Struct):
    name: str
    inputs: list[_PortReport]
    outputs: list[_PortReport]
    optional_inputs: list[_PortReport]
    input_shapes: list[tuple[int, ...]]
    """Those that the figures hold for, since a port's shape may be dynamic."""
    flops: int
    memory_bytes: int


class _InspectReport(msgspec.Struct):
    device: str
    """The one that the ports and figures are from."""
    signatures: list[_SignatureReport]
    metadata: tensord.Metadata
    origins: dict[str, str]
    """Where each field of the metadata came from."""
    head: Head
    operators: dict[str, int]
    devices: dict[str, str | None]
    """Why each cannot run the model, or None if it can."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, or the name of a served model")
    shapes.add_arguments(parser)
    parser.add_argument("--device", help="the device to describe a file on (default: auto)")
    add_runtime_dir(parser)
    add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    with connect_or_launch(arguments) as runtime:
        operators: Counter[str] = Counter()
        if served := open_served(runtime, arguments):
            model = served
            devices: dict[str, str | None] = {model.device: None}
            names = [port.name for port in model.inputs]
            wanted = shapes.shapes_of(arguments, shapes.read_samples(arguments.samples, lambda: names))
            for name in wanted:
                model.input(name)
        else:
            path = Path(arguments.model)
            _, wanted = shapes.read_inputs(runtime, arguments, arguments.device or "auto")
            model = runtime.compile(path, device=arguments.device or "auto", shapes=wanted)
            operators.update(list_operations(runtime, path, model.device).names)
            devices = {device.name: _obstacle(runtime, path, device) for device in runtime.devices()}
        signatures = [
            _describe(model, name, wanted if served and name == model.signatures[0] else {})
            for name in model.signatures
        ]
        meaning = meaning_of(model)
    counts = dict(operators.most_common())
    report = _InspectReport(
        model.device, signatures, model.metadata, meaning.origins, meaning.head, counts, devices
    )
    if arguments.json:
        print_json(report)
    else:
        show(*_view(report))
    return 0


def _obstacle(runtime: tensord.Runtime, path: Path, device: tensord.Device) -> str | None:
    try:
        found = list_operations(runtime, path, device.name)
        if not any(found.supported):  # The cause is then the whole model, and the refusal names it.
            runtime.compile(path, device=device.name).close()
    except tensord.Error as error:
        return str(error)
    missing = {name for name, supported in zip(found.names, found.supported, strict=True) if not supported}
    return f"cannot run {', '.join(sorted(missing))}" if missing else None


def _describe(model: tensord.CompiledModel, signature: str, resized: dict[str, Shape]) -> _SignatureReport:
    with model.create_executor(burst=True, signature=signature) as executor:
        for port in executor.inputs:
            if port.name in resized:
                executor.set_input(port.index, np.zeros(resized[port.name], port.dtype))
        inputs, outputs, optional = (
            [
                _PortReport(port.name, port.dtype.name, port.shape, port.quantization, port.zero_copy)
                for port in ports
            ]
            for ports in (executor.inputs, executor.outputs, executor.optional_inputs)
        )
        sizes = [executor.get_input(port.index).shape for port in executor.inputs]
        return _SignatureReport(
            signature, inputs, outputs, optional, sizes, executor.flops, executor.memory_usage
        )


def _view(report: _InspectReport) -> list[RenderableType]:
    parts: list[RenderableType] = []
    for signature in report.signatures:
        name = f"signature {signature.name}: " if signature.name else ""
        cost = f"{signature.flops:,} FLOPs and {size(signature.memory_bytes)} on {report.device}"
        if signature.input_shapes != [port.shape for port in signature.inputs]:
            cost += f", for inputs of {', '.join(map(str, signature.input_shapes))}"
        optional = _names(tuple(port.name for port in signature.optional_inputs))
        rows = [
            (side, port.name, port.dtype, port.shape, _quantization(port.quantization), _yes(port.zero_copy))
            for side, ports in (("input", signature.inputs), ("output", signature.outputs))
            for port in ports
        ]
        parts += [
            line(name + cost),
            table(("", "name", "dtype", "shape", "quantization", "zero-copy"), rows),
            *([line(f"inputs with a default: {optional}")] if optional else []),
            "",
        ]
    if choices := list(_choices(report)):
        parts += [table(("choice", "value", "from"), choices), ""]
    faults = (report.head.label_fault, report.metadata.input_shape and report.head.refusal)
    parts += [line(f"no answers: {fault}") for fault in faults if fault]
    if report.operators:
        parts.append(
            line(f"operators: {', '.join(f'{count} {name}' for name, count in report.operators.items())}")
        )
    devices = sorted(report.devices.items(), key=lambda item: item[1] is not None)
    return [
        *parts,
        "",
        table(("device", "runs it"), ((name, f"no: {why}" if why else "yes") for name, why in devices)),
    ]


def _choices(report: _InspectReport) -> Iterator[tuple[str, str, str]]:
    """What was settled, with where it came from."""
    metadata, head = report.metadata, report.head
    values = {
        "task": metadata.task,
        "decoder": metadata.decoder,
        "labels": _names(metadata.labels),
        "keypoint_names": _names(metadata.keypoint_names),
        "input_shape": metadata.input_shape and _sides(metadata.input_shape),
        "fit": metadata.fit,
        "pad": None if metadata.pad is None else str(metadata.pad),
        "channel_order": metadata.channel_order,
        "mean": _numbers(metadata.mean or ()),
        "scale": _numbers(metadata.scale or ()),
    }
    defaults = _defaults(report) if metadata.input_shape else {}
    for name, value in values.items():
        if value:
            yield name, value, report.origins.get(name, "")
        elif name in defaults:
            yield name, *defaults[name]
    if metadata.task and metadata.decoder != "class_map" and not head.refusal:
        yield "scores", *_answer(head.logits, "logits", "probabilities")
    if head.in_pixels is not None:
        yield "boxes", *_answer(head.in_pixels, "in pixels", "in fractions of the input")


def _defaults(report: _InspectReport) -> dict[str, tuple[str, str]]:
    metadata = report.metadata
    defaults = {"fit": "stretch", "channel_order": "rgb"}
    if metadata.fit in ("letterbox", "top_left"):
        defaults["pad"] = "0"
    shown = {name: (value, "the default") for name, value in defaults.items()}
    if not (metadata.mean or metadata.scale):
        is_float = any(
            port.dtype.startswith("float") and len(port.shape) > 2 for port in report.signatures[0].inputs
        )
        unknown = "unknown", "nothing says: give mean and scale"
        shown["scale"] = unknown if is_float else ("the pixels as they are", "the default for 8 bits")
    return shown


def _answer(answer: bool | None, yes: str, no: str) -> tuple[str, str]:
    if answer is None:
        return f"{yes} or {no}", "each run's values"
    return yes if answer else no, "the graph and the outputs"


def _names(names: tuple[str, ...]) -> str:
    return f"{len(names)} ({', '.join(names[:3])}{', ...' if names[3:] else ''})" if names else ""


def _sides(shape: tuple[int, ...]) -> str:
    return " x ".join("any" if side == DYNAMIC else str(side) for side in image_sides(shape))


def _quantization(parameters: tensord.QuantParams | None) -> str:
    if parameters is None:
        return ""
    if len(parameters.scales) > 1:
        return f"{len(parameters.scales)} scales along axis {parameters.axis}"
    return f"scale {parameters.scales[0]:.6g}, zero point {parameters.zero_points[0]}"


def _numbers(values: tuple[float, ...]) -> str:
    text = ", ".join(f"1/{1 / value:g}" if 0 < value < 0.1 else f"{value:g}" for value in values)
    return f"[{text}]" if len(values) > 1 else text


def _yes(value: bool) -> str:
    return "yes" if value else "no"
