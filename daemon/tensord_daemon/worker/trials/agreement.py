"""Compares a runtime that is known to get some models wrong with the runtime of the model's own format."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tensord_daemon.worker.devices import driver_class, open_device
from tensord_daemon.worker.instances import ManagedInstance
from tensord_daemon.worker.programs import with_options
from tensord_daemon.worker.trials import samples
from tensord_daemon.worker.trials.samples import Arrays, answer, deviation
from tensord_daemon.worker_protocol import DeviceRecipe, Recipe
from tensord_drivers import CompileOptions, DeviceSettings, Driver, ModelSource, Program
from tensord_shm.errors import DeviceUnavailableError, InvalidModelError, UnsupportedModelError
from tensord_shm.specs import PortSpec, Shape, Signature

_FULL_PRECISION, _REDUCED_PRECISION = 0.01, 0.1
"""The share of an output's range by which it may always differ."""
_SENSITIVITY_FACTOR = 3
"""It may also differ by this many times what a slight change of the inputs does to the reference's own answer.
Rounding is amplified just as much, in a quantized network or by a choice among nearly equal scores."""
_QUANTIZATION_STEPS = 2
"""And by this many steps, if it is quantized."""
_MOST_SETTINGS = 4
_REFERENCE_OPTIONS = (CompileOptions(), CompileOptions(optimization_level=0))
"""A reference's fast kernels take short cuts too, so its slow and plain ones have the last word."""


class _Comparison(NamedTuple):
    inputs: Arrays
    expected: Arrays
    actual: Arrays


def check_agreement(driver: Driver, program: Program, source: ModelSource, recipe: Recipe) -> None:
    """Raise UnsupportedModelError if samples get other answers from the driver's reference, if that is installed."""
    shapes = recipe.options.shapes
    for name in driver.checked_against:
        differences = []
        for options in _REFERENCE_OPTIONS:
            if reference := _compile_reference(name, source, replace(options, shapes=shapes)):
                with closing(reference):
                    differences.append(_difference(program, reference, _tolerance(recipe)))
                if not differences[-1]:
                    return
        if differences:
            raise UnsupportedModelError(
                f"{recipe.device.name} computes this model wrongly: {differences[-1]}; use {name}"
            )


def _tolerance(recipe: Recipe) -> float:
    """Some accelerators have no float32 arithmetic."""
    settings = recipe.device.settings
    reduced = recipe.options.mixed_precision or settings.target or settings.options
    return _REDUCED_PRECISION if reduced else _FULL_PRECISION


def _compile_reference(name: str, source: ModelSource, options: CompileOptions) -> Program | None:
    with suppress(DeviceUnavailableError, InvalidModelError, UnsupportedModelError):
        if driver_class(name).recognizes(source):
            driver = open_device(DeviceRecipe(name, name, DeviceSettings()))
            return with_options(driver.compile(source, options, None), options)
    return None


def _difference(program: Program, reference: Program, tolerance: float) -> str:
    signature = reference.signatures[0]
    with (
        closing(ManagedInstance(program, 0, shared=False)) as ours,
        closing(ManagedInstance(reference, 0, shared=False)) as theirs,
    ):
        compared: list[_Comparison] = []
        for shapes in samples.shapes_to_try(signature):
            for inputs in _sample_inputs(signature, shapes):
                if (expected := answer(theirs, inputs)) and (actual := answer(ours, inputs)):
                    if len(actual) != len(expected):
                        return f"it has {len(actual)} outputs, not {len(expected)}"
                    compared.append(_Comparison(inputs, expected, actual))
            if compared:
                break

        nudged: list[Arrays] = []
        for index, port in enumerate(signature.outputs):
            pairs = [(each.actual[index], each.expected[index]) for each in compared]
            worst = max((deviation(*pair) for pair in pairs if not _within_steps(port, *pair)), default=0.0)
            if worst > (_REDUCED_PRECISION if port.quantization else tolerance):
                nudged = nudged or [
                    answer(theirs, _nudge(signature.inputs, each.inputs)) or each.expected
                    for each in compared
                ]
                sensitivity = max(
                    deviation(outputs[index], each.expected[index])
                    for outputs, each in zip(nudged, compared, strict=True)
                )
                if worst > _SENSITIVITY_FACTOR * sensitivity:
                    return f"on a sample, output {port.name!r} is off by {worst:.0%} of its range"
    return ""


def _sample_inputs(signature: Signature, shapes: Sequence[Shape]) -> list[Arrays]:
    """A few floats are settings, and not pixels. A voice's pace of 200 would ask for gigabytes of speech."""
    fractions, signed, pixels = (
        samples.make_inputs(signature, shapes, values)
        for values in (samples.FRACTIONS, samples.SIGNED, samples.PIXELS)
    )
    large = [
        small if small.dtype.kind == "f" and small.size <= _MOST_SETTINGS else big
        for small, big in zip(fractions, pixels, strict=True)
    ]
    return [fractions, signed, large]


def _within_steps(port: PortSpec, output: NDArray[Any], reference: NDArray[Any]) -> bool:
    if not port.quantization or output.shape != reference.shape:
        return False
    return bool(np.abs(output.astype(np.int64) - reference).max() <= _QUANTIZATION_STEPS)


def _nudge(ports: tuple[PortSpec, ...], inputs: Arrays) -> Arrays:
    """The inputs with floats changed by up to a thousandth, and one quantized value in twenty by a step."""
    generator = np.random.default_rng(1)
    nudged = []
    for port, array in zip(ports, inputs, strict=True):
        if array.dtype.kind == "f":
            array = np.asarray(array * generator.uniform(0.999, 1.001, array.shape), array.dtype)
        elif port.quantization or array.dtype == np.uint8:
            array = np.asarray(array ^ (generator.random(array.shape) < 0.05), array.dtype)
        nudged.append(array)
    return nudged
