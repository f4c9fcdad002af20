import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensord_drivers.adapters import Target, unhonoured, verdicts_by_message, view_of
from tensord_drivers.interface import Binding, Driver, Instance, ModelSource, Program
from tensord_drivers.openvino import reading
from tensord_drivers.openvino.cost import constant_bytes, cost
from tensord_drivers.openvino.reading import explain, import_openvino
from tensord_drivers.tflite.metadata import read_metadata
from tensord_drivers.tflite.reader import is_tflite
from tensord_shm.errors import DeviceUnavailableError, RunFailedError, UnsupportedModelError
from tensord_shm.specs import CompileOptions, Cost, DeviceSettings, Shape, Signature

_CPU = "CPU"
_VIRTUAL_DEVICES = ("AUTO", "BATCH", "HETERO", "MULTI")


class _Description(msgspec.Struct, frozen=True, kw_only=True):
    """An export is this as a line of JSON, then OpenVINO's own blob."""

    signature: Signature
    default_cost: Cost
    weight_bytes: int
    stateful: bool


class OpenVinoDriver(Driver):
    auto_rank = 40

    def __init__(self, settings: DeviceSettings) -> None:
        ov = import_openvino()
        self.version = ov.get_version()
        self._core = ov.Core()
        self._settings = settings
        self._device = settings.target or _CPU
        self._target = None if self._device == _CPU else Target(settings, self._find_device)

    def _find_device(self) -> None:
        if self._device.partition(":")[0] in _VIRTUAL_DEVICES:
            return
        available = self._core.available_devices
        if not any(self._device in (name, name.partition(".")[0], f"{name}.0") for name in available):
            raise DeviceUnavailableError(
                f"OpenVINO finds no device {self._device}, only {', '.join(available)}; "
                f"check its kernel driver, and that the daemon may open it in /dev/dri or /dev/accel"
            )

    @classmethod
    def recognizes(cls, source: ModelSource) -> bool:
        return reading.recognizes(source)

    def companions(self, source: ModelSource) -> Sequence[str]:
        return reading.companions(source)

    def operations(self, source: ModelSource) -> Sequence[tuple[str, bool]]:
        names = reading.operation_names(source)
        return verdicts_by_message(names, lambda: self.compile(source, CompileOptions(), None).close())

    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        configured = partial(self._build, self._device, source, options, exported)
        if self._target is None:
            return configured()
        # A fallback is never exported, so an export is for the target.
        return self._target.compile(configured, partial(self._build, _CPU, source, options, None))

    def _build(
        self, device: str, source: ModelSource, options: CompileOptions, exported: ModelSource | None
    ) -> Program:
        if exported is not None:
            stream = io.BytesIO(exported.data)
            description = msgspec.json.decode(stream.readline(), type=_Description)
            # The device's own driver can change under an unchanged OpenVINO, and refuse the blob.
            with suppress(RuntimeError):
                blob = io.BytesIO(stream.read())
                compiled = self._core.import_model(blob, device, self._properties(device, options))
                return _OpenVinoProgram(self._core, source, options, compiled, description)

        model = reading.read(self._core, source)
        compiled = self._compile_on(device, model, options)
        signature = reading.signature(model, source, in_place=device == _CPU)
        description = _Description(
            signature=signature,
            default_cost=cost(reading.resized(model, tuple(port.default_shape for port in signature.inputs))),
            weight_bytes=constant_bytes(model),
            stateful=bool(model.get_variables()),
        )
        return _OpenVinoProgram(self._core, source, options, compiled, description)

    def _compile_on(self, device: str, model: Any, options: CompileOptions) -> Any:
        try:
            compiled = self._core.compile_model(model, device, self._properties(device, options))
        except RuntimeError as error:
            raise UnsupportedModelError(f"OpenVINO's {device} refuses the model: {explain(error)}") from error
        if device != _CPU and _devices(compiled) == [_CPU]:
            raise UnsupportedModelError(f"OpenVINO's {device} put the whole model on the CPU")
        return compiled

    def _properties(self, device: str, options: CompileOptions) -> dict[str, Any]:
        properties: dict[str, Any] = {}
        if device == _CPU:
            # A stream serves one run at a time, and the streams of a model share its weights.
            streams = max(len(os.sched_getaffinity(0)) // options.threads, 1)
            properties = {
                "NUM_STREAMS": str(streams),
                "INFERENCE_NUM_THREADS": str(streams * options.threads),
                "ENABLE_CPU_PINNING": "NO",
            }
        if not options.mixed_precision and not device.startswith("NPU"):
            properties["INFERENCE_PRECISION_HINT"] = "f32"
        if device == _CPU:
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "32" if options.mixed_precision else "0"
            if options.mixed_precision and "BF16" in self._core.get_property(
                _CPU, "OPTIMIZATION_CAPABILITIES"
            ):
                properties["INFERENCE_PRECISION_HINT"] = "bf16"
        if device == self._device:
            for key, value in self._settings.options.items():
                properties[key] = ("YES" if value else "NO") if isinstance(value, bool) else str(value)
        return properties


def _devices(compiled: Any) -> list[str]:
    """AUTO puts the name in brackets while that device only fills in for another."""
    names = compiled.get_property("EXECUTION_DEVICES")
    return [re.sub(r"[()]", "", name) for name in ([names] if isinstance(names, str) else names)]


class _OpenVinoProgram(Program):
    def __init__(
        self,
        core: Any,
        source: ModelSource,
        options: CompileOptions,
        compiled: Any,
        description: _Description,
    ) -> None:
        self._compiled = compiled
        self._description = description
        self.signatures = [description.signature]
        self.weight_bytes = description.weight_bytes
        self.stateful = description.stateful
        if is_tflite(source.data):
            self.metadata = read_metadata(source.data)
        precision = ""
        if "INFERENCE_PRECISION_HINT" in compiled.get_property("SUPPORTED_PROPERTIES"):
            precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        release = import_openvino().get_version().partition("-")[0]
        self.backend = f"OpenVINO {release}, {' and '.join(_devices(compiled))} {precision}".rstrip()
        ignored = ["optimization_level", "compile_mode", *(["mixed_precision"] if precision == "f32" else [])]
        self.warnings = unhonoured(options, self.backend, *ignored)

        @lru_cache(maxsize=64)
        def cost_at(shapes: tuple[Shape, ...]) -> Cost:
            if shapes == tuple(port.default_shape for port in description.signature.inputs):
                return description.default_cost
            return cost(reading.resized(reading.read(core, source), shapes))

        self._cost_at = cost_at

    def instantiate(self, signature: int) -> Instance:
        return _Request(self._compiled.create_infer_request(), self._description.signature)

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        return self._cost_at(tuple(map(tuple, shapes)))

    def export(self) -> bytes | None:
        if self.on_fallback:
            return None
        stream = io.BytesIO()
        try:
            self._compiled.export_model(stream)
        except RuntimeError:
            return None  # Not every device can.
        return msgspec.json.encode(self._description) + b"\n" + stream.getvalue()

    def close(self) -> None:
        self._compiled = None
        del self._cost_at


class _Request(Instance):
    def __init__(self, request: Any, signature: Signature) -> None:
        self.request = request
        self.signature = signature
        self.attached: object = None
        """The binding whose buffers the request points at."""

    def bind(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> Binding:
        views = [
            None if port.dynamic else view_of(buffer, port.dtype, port.shape)
            for port, buffer in zip(self.signature.outputs, outputs, strict=True)
        ]
        return _SharedTensors(self, inputs, views)

    def close(self) -> None:
        self.request = self.attached = None


class _SharedTensors(Binding):
    def __init__(self, instance: _Request, inputs: Sequence[NDArray[Any]], views: list[Any]) -> None:
        """`views` has None for a dynamic output, which stays in a tensor of the request's."""
        tensor = import_openvino().Tensor
        self._instance = instance
        self._inputs = [tensor(array, shared_memory=True) for array in inputs]
        self._outputs = {n: tensor(v, shared_memory=True) for n, v in enumerate(views) if v is not None}
        self._views = views

    def run(self) -> Sequence[NDArray[Any]]:
        request = self._instance.request
        try:
            if self._instance.attached is not self:
                self._instance.attached = None
                for index, tensor in enumerate(self._inputs):
                    request.set_input_tensor(index, tensor)
                for index, tensor in self._outputs.items():
                    request.set_output_tensor(index, tensor)
                self._instance.attached = self
            # A synchronous run picks its stream by the calling thread, so two lanes could queue for one.
            request.start_async()
            request.wait()
        except RuntimeError as error:
            raise RunFailedError(f"OpenVINO failed on these inputs: {explain(error)}") from error
        if len(self._outputs) == len(self._views):
            return self._views
        return [request.get_output_tensor(n).data if v is None else v for n, v in enumerate(self._views)]

    def close(self) -> None:
        self._inputs, self._outputs, self._views = [], {}, []
