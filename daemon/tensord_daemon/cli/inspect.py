"""`tensord inspect`."""

import argparse
from collections import Counter
from pathlib import Path

import msgspec
from rich.console import RenderableType

import tensord
from tensord._runtime import list_operations
from tensord_daemon.cli.common import add_json, add_runtime_dir, connect_or_launch, open_served, print_json
from tensord_daemon.cli.tables import line, show, table
from tensord_shm.text import size


class _Port(msgspec.Struct):
    name: str
    dtype: str
    shape: tuple[int, ...]
    quantization: tensord.QuantParams | None
    zero_copy: bool


class _Signature(msgspec.Struct):
    name: str
    inputs: list[_Port]
    outputs: list[_Port]
    input_shapes: list[tuple[int, ...]]
    """Those that the figures hold for, since a port's shape may be dynamic."""
    flops: int
    memory_bytes: int


class _Report(msgspec.Struct):
    device: str
    """The one that the ports and figures are from."""
    signatures: list[_Signature]
    metadata: tensord.Metadata
    operators: dict[str, int]
    devices: dict[str, str | None]
    """Why each cannot run the model, or None if it can."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, or the name of a served model")
    parser.add_argument("--device", help="the device to describe a file on (default: auto)")
    add_runtime_dir(parser)
    add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    with connect_or_launch(arguments) as runtime:
        operators: Counter[str] = Counter()
        if model := open_served(runtime, arguments):
            devices: dict[str, str | None] = {model.device: None}
        else:
            path = Path(arguments.model)
            model = runtime.compile(path, device=arguments.device or "auto")
            operators.update(list_operations(runtime, path, model.device).names)
            devices = {device.name: _obstacle(runtime, path, device) for device in runtime.devices()}
        signatures = [_describe(model, name) for name in model.signatures]
    report = _Report(model.device, signatures, model.metadata, dict(operators.most_common()), devices)
    if arguments.json:
        print_json(report)
    else:
        show(*_view(report))
    return 0


def _obstacle(runtime: tensord.Runtime, path: Path, device: tensord.Device) -> str | None:
    try:
        found = list_operations(runtime, path, device.name)
    except tensord.Error as error:
        return str(error)
    missing = {name for name, supported in zip(found.names, found.supported, strict=True) if not supported}
    return f"cannot run {', '.join(sorted(missing))}" if missing else None


def _describe(model: tensord.CompiledModel, signature: str) -> _Signature:
    with model.create_executor(signature=signature) as executor:
        inputs, outputs = (
            [
                _Port(port.name, port.dtype.name, port.shape, port.quantization, port.zero_copy)
                for port in ports
            ]
            for ports in (executor.inputs, executor.outputs)
        )
        shapes = [executor.get_input(port.index).shape for port in executor.inputs]
        return _Signature(signature, inputs, outputs, shapes, executor.flops, executor.memory_usage)


def _view(report: _Report) -> list[RenderableType]:
    parts: list[RenderableType] = []
    for signature in report.signatures:
        name = f"signature {signature.name}: " if signature.name else ""
        cost = f"{signature.flops:,} FLOPs and {size(signature.memory_bytes)} on {report.device}"
        if signature.input_shapes != [port.shape for port in signature.inputs]:
            cost += f", for inputs of {', '.join(map(str, signature.input_shapes))}"
        rows = [
            (side, port.name, port.dtype, port.shape, _quantization(port.quantization), _yes(port.zero_copy))
            for side, ports in (("input", signature.inputs), ("output", signature.outputs))
            for port in ports
        ]
        parts += [
            line(name + cost),
            table(("", "name", "dtype", "shape", "quantization", "zero-copy"), rows),
            "",
        ]
    metadata = report.metadata
    first_labels = ", ".join(metadata.labels[:3]) + (", ..." if metadata.labels[3:] else "")
    facts = {
        "labels": metadata.labels and f"{len(metadata.labels)} ({first_labels})",
        "input": (metadata.mean or metadata.scale)
        and f"(pixel - {_numbers(metadata.mean or (0,))}) * {_numbers(metadata.scale or (1,))}",
        "channels": metadata.channel_order,
        "operators": ", ".join(f"{count} {name}" for name, count in report.operators.items()),
    }
    parts += [line(f"{title}: {fact}") for title, fact in facts.items() if fact]
    devices = sorted(report.devices.items(), key=lambda item: item[1] is not None)
    return [
        *parts,
        "",
        table(("device", "runs it"), ((name, f"no: {why}" if why else "yes") for name, why in devices)),
    ]


def _quantization(parameters: tensord.QuantParams | None) -> str:
    if parameters is None:
        return ""
    if len(parameters.scales) > 1:
        return f"{len(parameters.scales)} scales along axis {parameters.axis}"
    return f"scale {parameters.scales[0]:.6g}, zero point {parameters.zero_points[0]}"


def _numbers(values: tuple[float, ...]) -> str:
    text = ", ".join(f"{value:g}" for value in values)
    return f"[{text}]" if len(values) > 1 else text


def _yes(value: bool) -> str:
    return "yes" if value else "no"
