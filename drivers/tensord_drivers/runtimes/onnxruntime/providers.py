"""Execution providers other than the CPU: finding one, and learning why it does not start."""

import importlib
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from tensord_drivers.adapters import captured_output, reason
from tensord_drivers.runtimes.onnxruntime.sessions import FATAL_ONLY, open_session, runtime
from tensord_shm.errors import DeviceUnavailableError, UnsupportedModelError

_BUILDS = {
    "CUDAExecutionProvider": "onnxruntime-gpu",
    "TensorrtExecutionProvider": "onnxruntime-gpu",
    "MIGraphXExecutionProvider": "onnxruntime-migraphx",
    "OpenVINOExecutionProvider": "onnxruntime-openvino",
}
"""Vendors' builds of the whole runtime. They install into the same folder as `onnxruntime`."""
_PLUG_INS = {
    "QNNExecutionProvider": "onnxruntime_qnn",
    "OpenVINOExecutionProvider": "onnxruntime_ep_openvino",
    "WebGpuExecutionProvider": "onnxruntime_ep_webgpu",
}
"""Packages that add a provider to any build, as they are imported."""

_STDERR = 2
_WARNINGS = 2
_NO_REASON = "it gives no reason"
_LOG_LINE = re.compile(rb"\[[EW]:onnxruntime:[^\]]*\] ([^\x1b\n]*)")
_PLACE_IN_THE_SOURCE = re.compile(r".*\[ONNXRuntimeError\] : \d+ : \w+ : ", re.DOTALL)


class Provider:
    def __init__(self, name: str, plug_in: str | None) -> None:
        """`plug_in` is a package that has the provider, where that is none of the known ones."""
        self.name = name
        self._plug_in = plug_in
        self._plug_in_devices: list[Any] = []

    def open(self, options: Mapping[str, str]) -> None:
        """A build lists its providers whether or not their libraries and hardware are there, so this starts it."""
        self._find()
        try:
            self.open_session(_empty_model(), options, level=0)
        except UnsupportedModelError as refusal:
            raise DeviceUnavailableError(f"{refusal}; check its libraries and its hardware") from refusal

    def open_session(self, model: bytes, options: Mapping[str, str], **keywords: Any) -> Any:
        """As `sessions.open_session`. A provider that fails to start is left out with just a line in the log."""
        try:
            with _listening() as logged:
                session = self._open(model, options, **keywords)
        except UnsupportedModelError as refusal:
            said = [*logged, _PLACE_IN_THE_SOURCE.sub("", str(refusal.__cause__))]
            raise UnsupportedModelError(f"{self.name} failed: {_joined(said)}") from refusal.__cause__
        if self.name not in session.get_providers():
            raise UnsupportedModelError(f"{self.name} did not start: {_joined(logged) or _NO_REASON}")
        return session

    def why_idle(self, model: bytes, options: Mapping[str, str]) -> str:
        """Why it takes no node. It tells only the session's own log, which is silent in a session that will run."""
        with _listening() as logged:
            self._open(model, options, level=0, log_severity=_WARNINGS)
        return _joined(logged) or _NO_REASON

    def _open(self, model: bytes, options: Mapping[str, str], **keywords: Any) -> Any:
        devices = self._plug_in_devices
        return open_session(
            model, provider=self.name, provider_options=options, plug_in_devices=devices, **keywords
        )

    def _find(self) -> None:
        ort, package = runtime(), self._plug_in or _PLUG_INS.get(self.name)
        if package and (self._plug_in or importlib.util.find_spec(package)):
            _register(package, self.name)
            self._plug_in_devices = [device for device in ort.get_ep_devices() if device.ep_name == self.name]
            if not self._plug_in_devices:
                raise DeviceUnavailableError(
                    f"the plug-in {package} finds no hardware for {self.name}; check its kernel driver"
                )
        elif self.name not in (available := ort.get_available_providers()):
            raise DeviceUnavailableError(
                f"this onnxruntime has no {self.name}, only {', '.join(available)}; {_how_to_get(self.name)}"
            )


@cache
def _register(package: str, provider: str) -> None:
    """Some plug-ins call their provider by the name under which they were registered."""
    try:
        library = importlib.import_module(package).get_library_path()
        runtime().register_execution_provider_library(provider, library)
    except Exception as error:  # The runtime's exceptions have no base class of their own.
        raise DeviceUnavailableError(
            f"cannot register the plug-in {package} with onnxruntime {runtime().__version__}: {reason(error)}"
        ) from error


def _how_to_get(provider: str) -> str:
    build = _BUILDS.get(provider)
    if build and any(importlib.metadata.distributions(name=build)):
        return (
            f"another build has overwritten the files of {build}. Uninstall both, install {build} again, and "
            "take tensord's extra [onnx-reader] instead of [onnx] or [standard]"
        )
    if provider in _PLUG_INS:
        return f"install {_PLUG_INS[provider].replace('_', '-')}"
    if build:
        return f"install {build} in its place: uninstall onnxruntime first"
    return 'install a build that has it, or name its plug-in with options = { package = "NAME" }'


@contextmanager
def _listening() -> Iterator[list[str]]:
    """Afterwards the list has the errors and warnings that the runtime logged, which reach no other log."""
    ort, messages = runtime(), list[str]()
    lines: list[bytes] = []
    ort.set_default_logger_severity(_WARNINGS)
    try:
        with captured_output(_STDERR, noise=(b"\x1b[",)) as lines:
            yield messages
    finally:
        ort.set_default_logger_severity(FATAL_ONLY)
        for message in _LOG_LINE.findall(b"".join(lines)):
            messages.append(_PLACE_IN_THE_SOURCE.sub("", message.decode(errors="replace")))


def _joined(messages: list[str]) -> str:
    return reason(". ".join(dict.fromkeys(message.strip().rstrip(".") for message in messages)))


def _empty_model() -> bytes:
    """It has no node, so no provider spends time on compiling it."""
    from onnx import TensorProto, helper

    port = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    graph = helper.make_graph([], "empty", [port], [port])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    return bytes(model.SerializeToString())
