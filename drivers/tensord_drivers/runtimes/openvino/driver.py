import io
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensord_drivers.adapters import Target, support_by_message, unhonoured, view_of
from tensord_drivers.interface import Binding, CostAtShapes, Driver, Instance, ModelSource, Program
from tensord_drivers.runtimes.openvino import faults, reading
from tensord_drivers.runtimes.openvino.cost import constant_bytes, cost
from tensord_drivers.runtimes.openvino.reading import explain, import_openvino
from tensord_shm.errors import DeviceUnavailableError, RunFailedError, UnsupportedModelError
from tensord_shm.specs import DYNAMIC, CompileOptions, Cost, DeviceSettings, Shape, Signature

_CPU = "CPU"
_VIRTUAL_DEVICES = ("AUTO", "BATCH", "HETERO", "MULTI")


class _ExportHeader(msgspec.Struct, frozen=True, kw_only=True):
    """An export is this as a line of JSON, then OpenVINO's own blob."""

    signature: Signature
    default_cost: Cost
    weight_bytes: int
    stateful: bool


class OpenVinoDriver(Driver):
    auto_rank = 40
    checked_against = ("litert", "native", "onnxruntime")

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
        return support_by_message(names, lambda: self.compile(source, CompileOptions(), None).close())

    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        configured = partial(self._build, self._device, source, options, exported)
        if self._target is None:
            return configured()
        # A fallback is never exported, so an export is for the target.
        return self._target.compile(configured, partial(self._build, _CPU, source, options, None))

    @classmethod
    def estimate_cost(
        cls, source: ModelSource, signature: int, shapes: Sequence[Shape], usual: CostAtShapes
    ) -> Cost:
        return cost(reading.resized(reading.read(import_openvino().Core(), source), tuple(shapes)))

    def _build(
        self, device: str, source: ModelSource, options: CompileOptions, exported: ModelSource | None
    ) -> Program:
        def restore(blob: bytes) -> Any:
            return self._core.import_model(io.BytesIO(blob), device, self._properties(device, options))

        read = partial(reading.read, self._core, source)
        compiled = None
        if exported is not None:
            line, _, blob = bytes(exported.data).partition(b"\n")
            description = msgspec.json.decode(line, type=_ExportHeader)
            # The device's own driver can change under an unchanged OpenVINO, and refuse the blob.
            with suppress(RuntimeError):
                compiled = restore(blob)
        if compiled is None:
            model = read()
            faults.check_model(model)
            if device == _CPU:
                faults.avoid_saturation(model)
            compiled = self._compile_on(device, model, options)
            signature = reading.signature(model, source, in_place=device == _CPU)
            defaults = tuple(port.default_shape for port in signature.inputs)
            description = _ExportHeader(
                signature=signature,
                default_cost=cost(reading.resized(model, defaults)),
                weight_bytes=constant_bytes(model),
                stateful=bool(model.get_variables()),
            )
        return _OpenVinoProgram(compiled, description, options, read=read, restore=restore)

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
        if not options.mixed_precision:
            properties |= _in_float32(device)
        if device == _CPU:
            # A stream serves one run at a time, and the streams of a model share its weights.
            streams = max(len(os.sched_getaffinity(0)) // options.threads, 1)
            properties["NUM_STREAMS"] = str(streams)
            properties["INFERENCE_NUM_THREADS"] = str(streams * options.threads)
            properties["ENABLE_CPU_PINNING"] = "NO"
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"  # Or it rounds float activations to int8.
            abilities = self._core.get_property(_CPU, "OPTIMIZATION_CAPABILITIES")
            if options.mixed_precision and "BF16" in abilities:
                properties["INFERENCE_PRECISION_HINT"] = "bf16"
        if device == self._device:
            for key, value in self._settings.options.items():
                properties[key] = ("YES" if value else "NO") if isinstance(value, bool) else str(value)
        return properties


def _in_float32(device: str) -> dict[str, Any]:
    """An NPU refuses this hint, also where a virtual device such as HETERO:NPU,CPU passes it on."""
    hint = {"INFERENCE_PRECISION_HINT": "f32"}
    members = re.findall(r"(?<![-\w])[A-Z]+(?:\.\d+)?", device.rpartition(":")[2])  # "-NPU" leaves one out.
    others = [name for name in members if not name.startswith("NPU")]
    if others == members:
        return hint
    return {"DEVICE_PROPERTIES": dict.fromkeys(others, hint)} if others else {}


def _devices(compiled: Any) -> list[str]:
    """AUTO puts the name in brackets while that device only fills in for another."""
    names = compiled.get_property("EXECUTION_DEVICES")
    return [re.sub(r"[()]", "", name) for name in ([names] if isinstance(names, str) else names)]


def _agree(compiled: Any, restored: Any, signature: Signature) -> bool:
    """Whether a sample shows no difference. A blob can lack attributes, as those of a rotary embedding."""
    rng = np.random.default_rng(0)
    inputs = []
    for port in signature.inputs:
        # A size of 1 would hide what depends on positions. Wide integers are indices, so they stay small.
        sizes = zip(port.shape, port.default_shape, strict=True)
        shape = [max(default, 2) if size == DYNAMIC else size for size, default in sizes]
        inputs.append(rng.uniform(0, 128 if port.dtype.endswith("int8") else 2, shape).astype(port.dtype))

    def answer(model: Any) -> Any:
        # Unless it shares them, OpenVINO copies dynamic inputs into the last run's buffers, which are gone.
        return model.create_infer_request().infer(inputs, share_inputs=True).to_tuple()

    try:
        expected = answer(compiled)
    except RuntimeError:
        return True  # The model refuses the sample.
    try:
        actual = answer(restored)
    except RuntimeError:
        return False
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(actual, expected, strict=True))


class _OpenVinoProgram(Program):
    defines_outputs = True
    copies_weights = True

    def __init__(
        self,
        compiled: Any,
        description: _ExportHeader,
        options: CompileOptions,
        *,
        read: Callable[[], Any],
        restore: Callable[[bytes], Any],
    ) -> None:
        """`read` gives the model as it was before compiling, and `restore` a compiled model from its blob."""
        self._read = read
        self._restore = restore
        self._compiled = compiled
        self._description = description
        self._release_wanted = threading.Event()
        self.signatures = [description.signature]
        self.weight_bytes = description.weight_bytes
        self.stateful = description.stateful
        precision = ""
        if "INFERENCE_PRECISION_HINT" in compiled.get_property("SUPPORTED_PROPERTIES"):
            precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        release = import_openvino().get_version().partition("-")[0]
        self.backend = f"OpenVINO {release}, {' and '.join(_devices(compiled))} {precision}".rstrip()
        ignored = ["optimization_level", "compile_mode", *(["mixed_precision"] if precision == "f32" else [])]
        self.warnings = unhonoured(options, self.backend, *ignored)

    def instantiate(self, signature: int) -> Instance:
        return _InferRequest(self._compiled, self._description.signature, self._release_wanted)

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        if list(shapes) == [port.default_shape for port in self._description.signature.inputs]:
            return self._description.default_cost
        return cost(reading.resized(self._read(), tuple(shapes)))

    def export(self) -> bytes | None:
        if self.on_fallback:
            return None
        stream = io.BytesIO()
        try:
            self._compiled.export_model(stream)
            restored = self._restore(stream.getvalue())
        except RuntimeError:
            return None  # Not every device can.
        if not _agree(self._compiled, restored, self._description.signature):
            return None
        return msgspec.json.encode(self._description) + b"\n" + stream.getvalue()

    def close(self) -> None:
        self._compiled = None
        del self._read


class _InferRequest(Instance):
    def __init__(self, compiled: Any, signature: Signature, release_wanted: threading.Event) -> None:
        """`release_wanted` is shared by the requests of one compiled model."""
        self._compiled = compiled
        self._release_wanted = release_wanted
        self.request = compiled.create_infer_request()
        self.signature = signature
        self.attached: object = None
        """The binding whose buffers the request points at."""

    def bind(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> Binding:
        views = [
            None if port.dynamic else view_of(buffer, port.dtype, port.shape)
            for port, buffer in zip(self.signature.outputs, outputs, strict=True)
        ]
        return _SharedTensors(self, inputs, views)

    def release_memory_if_wanted(self) -> None:
        """Working memory is the compiled model's, which refuses to free it while another request is running."""
        if self._release_wanted.is_set():
            with suppress(RuntimeError):
                self._compiled.release_memory()
                self._release_wanted.clear()

    def close(self) -> None:
        self.request = self.attached = None
        if any(port.dynamic for port in (*self.signature.inputs, *self.signature.outputs)):
            self._release_wanted.set()
            self.release_memory_if_wanted()
        self._compiled = None


class _SharedTensors(Binding):
    def __init__(self, instance: _InferRequest, inputs: Sequence[NDArray[Any]], views: list[Any]) -> None:
        """`views` has None for a dynamic output, which stays in a tensor of the request's."""
        tensor = import_openvino().Tensor
        self._instance = instance
        self._inputs = [tensor(array, shared_memory=True) for array in inputs]
        self._outputs = {n: tensor(v, shared_memory=True) for n, v in enumerate(views) if v is not None}
        self._views = views
        self._wide_inputs = faults.wide_inputs(inputs)

    def run(self) -> Sequence[NDArray[Any]]:
        request = self._instance.request
        self._instance.release_memory_if_wanted()
        for array in self._wide_inputs:
            faults.check_fits_int32(array)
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
        self._inputs, self._outputs, self._views, self._wide_inputs = [], {}, [], []
