"""Running a PyTorch module. It reads its inputs in place, and its outputs are copied."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from tensord_drivers.adapters import CopyingInstance, checked_signature, deliver, reason, unhonoured
from tensord_drivers.interface import Instance, ModelSource, Program
from tensord_drivers.runtimes.torch.cost import counted_run
from tensord_drivers.runtimes.torch.loading import dtype_name, load
from tensord_shm.errors import RunFailedError, UnsupportedModelError
from tensord_shm.specs import DYNAMIC, CompileOptions, Cost, PortSpec, Shape


class TorchProgram(Program):
    defines_outputs = True

    def __init__(self, source: ModelSource, options: CompileOptions, device: str) -> None:
        self._loaded = loaded = load(source, device)
        self._module = loaded.module
        self._options = options
        self._device = torch.device(device)
        self.weight_bytes = sum(tensor.nbytes for tensor in _state(loaded.module))
        self.backend = f"PyTorch {torch.__version__}, {device}"

        # Only a run shows the outputs, and whether the module writes to its inputs or to itself.
        self._writes_inputs = self.stateful = True
        if loaded.examples is None:
            self.stateful = loaded.sets_attributes or any(True for _ in loaded.module.buffers())
            unknown = PortSpec(name="", dtype="float32", shape=(DYNAMIC,), default_shape=(1,))
            outputs = [unknown] * loaded.output_count
        else:
            outputs = self._observe(loaded.examples)
        in_place = self._device.type == "cpu" and not self._writes_inputs
        self.signatures = [
            checked_signature(
                [msgspec.structs.replace(port, zero_copy=in_place) for port in loaded.inputs],
                [msgspec.structs.replace(port, name=f"output_{n}") for n, port in enumerate(outputs)],
            )
        ]
        self.warnings = self._optimise()

    def _observe(self, examples: list[torch.Tensor]) -> list[PortSpec]:
        module = _twin(self._module)
        inputs = [example.to(self._device, copy=True) for example in examples]
        state = _state(module)
        versions = [tensor._version for tensor in (*inputs, *state)]
        try:
            with torch.no_grad():
                results = self._loaded.call(module, inputs)
        except Exception as error:
            raise UnsupportedModelError(f"the model fails on its example inputs: {reason(error)}") from error
        written = [
            tensor._version != before for tensor, before in zip((*inputs, *state), versions, strict=True)
        ]
        self._writes_inputs = any(written[: len(inputs)])
        self.stateful = any(written[len(inputs) :]) or self._loaded.sets_attributes
        shapes = self._loaded.output_shapes
        if shapes is None or len(shapes) != len(results):
            shapes = [(DYNAMIC, *result.shape[1:])[: result.ndim] for result in results]
        return [
            PortSpec(name="", dtype=dtype_name(result), shape=shape, default_shape=tuple(result.shape))
            for result, shape in zip(results, shapes, strict=True)
        ]

    def _optimise(self) -> list[str]:
        """Apply the options that fit the format, and return warnings about the rest."""
        options, module = self._options, self._module
        self._prepare: Callable[[Any], Any] = lambda module: module
        if isinstance(module, torch.jit.ScriptModule):
            if self.stateful or not options.optimization_level or options.optimization_level < 2:
                ignored = ("compile_mode", "optimization_level") if self.stateful else ("compile_mode",)
                return unhonoured(options, "this TorchScript module", *ignored)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                optimise = (
                    torch.jit.freeze if options.optimization_level == 2 else torch.jit.optimize_for_inference
                )
                self._module = optimise(_twin(module))
            self.backend += ", frozen"
            return unhonoured(options, "TorchScript", "compile_mode")

        notes = unhonoured(options, "an exported program", "optimization_level")
        if options.compile_mode != "none" and self._loaded.examples is not None:
            mode = options.compile_mode.replace("_", "-")
            compiled = torch.compile(_twin(module) if self.stateful else module, mode=mode)
            try:
                # It compiles lazily.
                self.run(compiled, [example.clone() for example in self._loaded.examples])
            except RunFailedError as error:
                return [*notes, f"torch.compile failed, so the model runs eagerly: {reason(error.__cause__)}"]
            self.backend += f", torch.compile in mode {mode}"
            if self.stateful:
                self._prepare = lambda module: torch.compile(module, mode=mode)
            else:
                self._module = compiled
        return notes

    def run(self, module: Any, inputs: Sequence[torch.Tensor]) -> list[NDArray[Any]]:
        options, device = self._options, self._device
        if torch.get_num_threads() != options.threads:  # OpenMP keeps the count for each thread.
            torch.set_num_threads(options.threads)
        half = torch.bfloat16 if device.type == "cpu" else torch.float16
        ports = self.signatures[0].outputs
        try:
            with (
                torch.no_grad(),
                torch.autocast(device.type, half, enabled=options.mixed_precision),
                torch.jit.optimized_execution(options.optimization_level != 0),
            ):
                results = self._loaded.call(
                    module, [tensor.to(device, copy=self._writes_inputs) for tensor in inputs]
                )
            arrays = []
            for result, port in zip(results, ports, strict=True):
                if options.mixed_precision and result.dtype == half:
                    result = result.to(getattr(torch, port.dtype))
                if dtype_name(result) != port.dtype:
                    raise TypeError(
                        f"{port.name} is not {port.dtype}; trace or export the model to declare that"
                    )
                arrays.append(result.numpy(force=True))
        except Exception as error:  # The model is code, and can raise anything.
            raise RunFailedError(f"PyTorch failed on these inputs: {reason(error)}") from error
        return arrays

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        module = _twin(self._loaded.module) if self.stateful else self._loaded.module
        return counted_run(self._loaded, module, shapes, str(self._device))

    def instantiate(self, signature: int) -> Instance:
        return _Module(self, self._prepare(_twin(self._module)) if self.stateful else self._module)

    def close(self) -> None:
        del self._loaded, self._module


def _twin(module: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch trips over deprecations of its own.
        return copy.deepcopy(module)


def _state(module: Any) -> list[torch.Tensor]:
    attributes = (value for part in module.modules() for value in vars(part).values())
    return [*module.parameters(), *module.buffers(), *(v for v in attributes if isinstance(v, torch.Tensor))]


class _Module(CopyingInstance):
    def __init__(self, program: TorchProgram, module: Any) -> None:
        self._program = program
        self._module = module

    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> list[NDArray[Any]]:
        results = self._program.run(self._module, [torch.from_numpy(array) for array in inputs])
        return [deliver(result, buffer) for result, buffer in zip(results, outputs, strict=True)]

    def close(self) -> None:
        self._module = None
