"""Compares a runtime that is known to get some models wrong with the runtime of the model's own format."""

from contextlib import closing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_daemon.worker.devices import driver_class, open_device
from tensord_daemon.worker.instances import ManagedInstance
from tensord_daemon.worker.trials import samples
from tensord_daemon.worker.trials.samples import Arrays, answer, deviation
from tensord_daemon.worker_protocol import DeviceRecipe, Recipe
from tensord_drivers import CompileOptions, DeviceSettings, Driver, ModelSource, Program
from tensord_shm.errors import DeviceUnavailableError, InvalidModelError, UnsupportedModelError
from tensord_shm.specs import PortSpec

_FULL_PRECISION, _REDUCED_PRECISION = 0.01, 0.1
"""The share of an output's range by which it may always differ."""
_SENSITIVITY_FACTOR = 3
"""It may also differ by this many times what a slight change of the inputs does to the reference's own answer.
Rounding is amplified just as much, in a quantized network or by a choice among nearly equal scores."""
_QUANTIZATION_STEPS = 2
"""And by this many steps, if it is quantized."""


def check_agreement(driver: Driver, program: Program, source: ModelSource, recipe: Recipe) -> None:
    """Raise UnsupportedModelError if samples get other answers from the driver's reference, if that is installed."""
    for name in driver.checked_against:
        if reference := _compile_reference(name, source):
            with closing(reference):
                if difference := _difference(program, reference, _tolerance(recipe)):
                    raise UnsupportedModelError(
                        f"{recipe.device.name} computes this model wrongly: {difference}; use {name}"
                    )
            return


def _tolerance(recipe: Recipe) -> float:
    """Some accelerators have no float32 arithmetic."""
    settings = recipe.device.settings
    reduced = recipe.options.mixed_precision or settings.target or settings.options
    return _REDUCED_PRECISION if reduced else _FULL_PRECISION


def _compile_reference(name: str, source: ModelSource) -> Program | None:
    with suppress(DeviceUnavailableError, InvalidModelError, UnsupportedModelError):
        if driver_class(name).recognizes(source):
            return open_device(DeviceRecipe(name, name, DeviceSettings())).compile(
                source, CompileOptions(), None
            )
    return None


def _difference(program: Program, reference: Program, tolerance: float) -> str:
    signature = reference.signatures[0]
    with (
        closing(ManagedInstance(program, 0, shared=False)) as ours,
        closing(ManagedInstance(reference, 0, shared=False)) as theirs,
    ):
        for shapes in samples.shapes_to_try(signature):
            compared = False
            for values in (samples.FRACTIONS, samples.SIGNED, samples.PIXELS):
                inputs = samples.make_inputs(signature, shapes, values)
                if (expected := answer(theirs, inputs)) is None or (actual := answer(ours, inputs)) is None:
                    continue
                compared = True
                if len(actual) != len(expected):
                    return f"it has {len(actual)} outputs, not {len(expected)}"
                nudged = None
                for index, port in enumerate(signature.outputs):
                    found = deviation(actual[index], expected[index])
                    if found > tolerance and not _within_steps(port, actual[index], expected[index]):
                        nudged = nudged or answer(theirs, _nudge(signature.inputs, inputs)) or expected
                        if found > _SENSITIVITY_FACTOR * deviation(nudged[index], expected[index]):
                            return f"on a sample, output {port.name!r} is off by {found:.0%} of its range"
            if compared:
                break
    return ""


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
