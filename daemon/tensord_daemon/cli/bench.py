"""`tensord bench`."""

import argparse
import os
import re
import statistics
import time
from pathlib import Path

import msgspec
import numpy as np

import tensord
from tensord_daemon.cli import shapes
from tensord_daemon.cli.common import add_json, add_runtime_dir, connect_or_launch, positive, print_json
from tensord_daemon.cli.tables import line, show, table
from tensord_shm.model_files import ModelFiles
from tensord_shm.specs import Shape

_ROUNDS = 10
"""Devices take turns, so that a board that heats up slows them all."""
_SAMPLE_RATE = re.compile(r"sr|sampl(e|ing)_?rate", re.IGNORECASE)
"""The names of an input for which zero is no sensible value."""


class _BenchTiming(msgspec.Struct):
    device: str
    runs: int
    median_ms: float
    p99_ms: float
    gmacs_per_second: float
    """In billions of multiply-adds."""
    shapes: dict[str, Shape]
    """Of the inputs that were timed."""


class _BenchReport(msgspec.Struct):
    devices: list[_BenchTiming]
    unable: dict[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model file")
    shapes.add_arguments(parser)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--device", action="append", help="time only this device; may be repeated")
    what.add_argument(
        "--layers", action="store_true", help="time each layer on the native engine, in this process"
    )
    parser.add_argument(
        "--threads", type=positive(int), default=1, metavar="N", help="for each run (default: 1)"
    )
    parser.add_argument("--seconds", type=positive(float), default=2.0, help="for each device (default: 2)")
    add_runtime_dir(parser)
    add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.layers:
        _profile_layers(arguments)
        return 0
    with connect_or_launch(arguments) as runtime:
        report = _compare(runtime, arguments)
    if arguments.json:
        print_json(report)
        return 0
    best = report.devices[0].median_ms
    rows = [
        (
            each.device,
            f"{each.median_ms:.3f}",
            f"{each.p99_ms:.3f}",
            f"{each.gmacs_per_second:.1f}",
            f"{each.median_ms / best:.2f}×",
        )
        for each in report.devices
    ]
    notes = [
        line(reason if reason.startswith(device) else f"{device}: {reason}")
        for device, reason in report.unable.items()
    ]
    timings = table(("device", ">median ms", ">p99 ms", ">GMAC/s", ">time"), rows)
    show(timings, "", *map(line, _timed_shapes(report)), *notes)
    return 0


def _timed_shapes(report: _BenchReport) -> list[str]:
    devices: dict[str, list[str]] = {}
    for each in report.devices:
        devices.setdefault(_listed(each.shapes), []).append(each.device)
    return [
        f"inputs{' on ' + ', '.join(names) if len(devices) > 1 else ''}: {listed}"
        for listed, names in devices.items()
    ]


def _listed(input_shapes: dict[str, Shape]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in input_shapes.items()) or "none"


def _shapes_of(executor: tensord.Executor) -> dict[str, Shape]:
    return {port.name: executor.get_input(port.index).shape for port in executor.inputs}


def _compare(runtime: tensord.Runtime, arguments: argparse.Namespace) -> _BenchReport:
    executors = {}
    unable = {}
    samples, wanted = shapes.read_inputs(runtime, arguments, (arguments.device or ["auto"])[0])
    for device in arguments.device or [device.name for device in runtime.devices()]:
        try:
            model = runtime.compile(arguments.model, device=device, threads=arguments.threads, shapes=wanted)
            executors[device] = _warm_executor(model, samples)
        except (tensord.NotFoundError, tensord.InvalidArgumentError):
            raise
        except tensord.Error as error:
            unable[device] = str(error)
    if not executors:
        reasons = dict.fromkeys(unable.values())
        raise tensord.UnsupportedModelError("\n  ".join([f"no device can run {arguments.model}", *reasons]))

    laps: dict[str, list[float]] = {device: [] for device in executors}
    for _ in range(_ROUNDS):
        for device, executor in executors.items():
            end = time.perf_counter() + arguments.seconds / _ROUNDS
            while True:
                start = time.perf_counter()
                executor.run()
                laps[device].append((now := time.perf_counter()) - start)
                if now >= end:
                    break
    timings = [
        _BenchTiming(
            device,
            runs=len(seconds),
            median_ms=statistics.median(seconds) * 1e3,
            p99_ms=float(np.percentile(seconds, 99)) * 1e3,
            gmacs_per_second=executors[device].flops / 2e9 / statistics.median(seconds),
            shapes=_shapes_of(executors[device]),
        )
        for device, seconds in laps.items()
    ]
    return _BenchReport(sorted(timings, key=lambda timing: timing.median_ms), unable)


def _warm_executor(model: tensord.CompiledModel, samples: shapes.Samples) -> tensord.Executor:
    executor = model.create_executor(burst=True)
    generator = np.random.default_rng(0)
    for port in model.inputs:
        tensor = executor.get_input(port.index)
        if port.dtype.kind == "f":
            tensor[...] = generator.random(tensor.shape)
        elif port.quantization:  # Other integers may be sizes or indices, and stay zero.
            tensor[...] = generator.integers(0, 128, tensor.shape)
        elif _SAMPLE_RATE.fullmatch(port.name) and port.dtype.itemsize > 1:
            tensor[...] = 16000
    for name, array in samples.items():
        executor.set_input(name, array)
    try:
        executor.run()
    except (tensord.RunFailedError, tensord.InvalidArgumentError) as error:
        dynamic = any(-1 in port.shape for port in model.inputs)
        advice = (
            "Give others with --shape NAME=1,576, or give sample files" if dynamic else "Give sample files"
        )
        raise tensord.RunFailedError(
            f"{error}. The inputs were {_listed(_shapes_of(executor))}. {advice}"
        ) from None
    return executor


def _profile_layers(arguments: argparse.Namespace) -> None:
    from tensord_drivers.runtimes.native.profile import input_shapes, profile_layers

    cores = len(os.sched_getaffinity(0))
    if arguments.threads > cores:
        raise tensord.InvalidArgumentError(f"threads must be from 1 to {cores} here, not {arguments.threads}")
    model = ModelFiles.from_path(arguments.model).file.view()
    wanted = shapes.shapes_of(
        arguments, shapes.read_samples(arguments.samples, lambda: list(input_shapes(model, {})))
    )
    layers = profile_layers(model, threads=arguments.threads, seconds=arguments.seconds, shapes=wanted)
    timed = input_shapes(model, wanted)
    if arguments.json:
        print_json({"layers": layers, "shapes": timed})
        return
    total = sum(layer.median_ms for layer in layers)

    def figures(macs: int, ms: float) -> tuple[str, ...]:
        return f"{ms:.3f}", f"{ms / (total or 1):.1%}", f"{macs / ms / 1e6:.1f}" if macs and ms else ""

    rows = [(each.index, each.operator, each.shape, *figures(each.macs, each.median_ms)) for each in layers]
    footer = ("", "all", "", *figures(sum(each.macs for each in layers), total))
    show(
        table((">#", "operator", "output", ">ms", ">share", ">GMAC/s"), [*rows, footer]),
        "",
        line(f"inputs: {_listed(timed)}"),
    )
