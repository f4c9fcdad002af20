"""The members of ONNX Runtime's InferenceSession."""

import copy
import mmap
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord._executor import Executor
from tensord.compat._daemon import DeviceChoice, place, raising, run
from tensord.compat._unsupported import StandIn, unsupported
from tensord.compat.onnxruntime import errors
from tensord.compat.onnxruntime._file import (
    Declarations,
    ModelMetadata,
    NodeArg,
    read_declarations,
    with_inferred_sizes,
)
from tensord.compat.onnxruntime._options import RunOptions, SessionOptions, optimization_level
from tensord.compat.onnxruntime._providers import CPU, DRIVER, Options, Providers, accelerator_for
from tensord_shm.errors import Error, InvalidArgumentError
from tensord_shm.protocol.status import Device

_ORT_FORMAT = b"ORTM"


class _DaemonModel:
    """The model as one process has it in the daemon."""

    def __init__(self, source: Path | bytes, accelerator: Device | None, placement: DeviceChoice) -> None:
        self.accelerator = accelerator
        self.placement = placement
        self.model = model = placement.compile(source)
        self.process = os.getpid()
        self.inputs = {port.name: port for port in (*model.inputs, *model.optional_inputs)}
        self.idle: list[Executor] = []
        """Each run takes one, so that threads run at once."""


class InferenceSession(StandIn):
    """ONNX Runtime's session, with the model in the daemon. `device` names one of the daemon's, or "auto"."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Options] | None = None,
        *,
        device: str | None = None,
        **further: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        for name in ("disabled_optimizers", "read_config_from_model"):  # ONNX Runtime lets unknown ones pass.
            if further.get(name):
                raise unsupported(name)
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        self._options = sess_options or SessionOptions()
        self._device = device
        self._declared = declared = _read(self._source)
        self.set_providers(providers, provider_options)
        self._required = {each.name for each in declared.inputs}
        self._outputs = [
            with_inferred_sizes(each, self._loaded.model.output(each.name)) for each in declared.outputs
        ]
        self._output_names = [each.name for each in declared.outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[NDArray[Any]]:
        """Any number of threads may call it at once."""
        if isinstance(output_names, str):
            raise TypeError("output_names is a list of names, or None for all")
        if absent := self._required.difference(input_feed):
            raise ValueError(f"the inputs {sorted(absent)} are missing from those given, {list(input_feed)}")
        for name in output_names or ():
            if name not in self._output_names:
                raise errors.InvalidArgument(f"the model has no output {name!r}, only {self._output_names}")
        if run_options and run_options.terminate:
            raise errors.Fail("the run options say to terminate")
        try:
            loaded = self._own()
            arrays: dict[str, NDArray[Any] | None] = {
                port.name: None for port in loaded.model.optional_inputs
            }
            arrays.update((name, self._as_array(loaded, name, value)) for name, value in input_feed.items())
            try:
                executor = loaded.idle.pop()
            except IndexError:
                executor = loaded.model.create_executor(burst=True)
            try:
                for name, array in arrays.items():
                    executor.set_input(name, array)
                run(executor)
                return [executor.get_output(name).copy() for name in output_names or self._output_names]
            finally:
                loaded.idle.append(executor)
        except InvalidArgumentError as error:
            raise errors.InvalidArgument(str(error)) from error
        except Error as error:
            raise errors.RunFailed(str(error)) from error

    def get_inputs(self) -> list[NodeArg]:
        return _copies(self._declared.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _copies(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copies(self._declared.inputs_with_defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._declared.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Those of the daemon's configuration."""
        if (device := self._loaded.accelerator) is None:
            return {CPU: {}}
        return {str(device.target): {key: str(value) for key, value in device.options.items()}, CPU: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Options] | None = None
    ) -> None:
        level, threads = optimization_level(self._options), max(self._options.intra_op_num_threads, 0)
        with raising(errors.LoadFailed):
            accelerator = accelerator_for(providers, provider_options)
            placement = place(DRIVER, accelerator, self._device, threads, level)
            self._loaded = _DaemonModel(self._source, accelerator, placement)

    def disable_fallback(self) -> None:
        """It is never on: only the daemon's configuration lets a model move to the CPU."""

    def _own(self) -> _DaemonModel:
        """A forked child loads the model for itself."""
        loaded = self._loaded
        if loaded.process != os.getpid():
            loaded = self._loaded = _DaemonModel(self._source, loaded.accelerator, loaded.placement)
        return loaded

    def _as_array(self, loaded: _DaemonModel, name: str, value: object) -> NDArray[Any]:
        if (port := loaded.inputs.get(name)) is None:
            if any(each.name == name for each in self._declared.inputs_with_defaults):
                raise unsupported(
                    f"setting {name!r}, which has a default, on the device {loaded.model.device!r}"
                )
            raise errors.InvalidArgument(f"the model has no input {name!r}, only {list(loaded.inputs)}")
        if isinstance(value, list):
            value = np.array(value, port.dtype)
        if not isinstance(value, np.ndarray):
            raise RuntimeError(f"input {name!r} must be an array or a list, not {type(value).__name__}")
        # ONNX Runtime checks no shape for a scalar, and programs do pass one as [x].
        return value.reshape(()) if port.shape == () and value.size == 1 else value


def _copies(arguments: list[NodeArg]) -> list[NodeArg]:
    """Programs write their own sizes into the shapes that they get."""
    return [NodeArg(each.name, each.type, list(each.shape)) for each in arguments]


def _read(source: Path | bytes) -> Declarations:
    data = memoryview(source) if isinstance(source, bytes) else _map(source)
    name = "the model" if isinstance(source, bytes) else source
    if data[4:8] == _ORT_FORMAT:
        raise unsupported("models in the .ort format; give the .onnx file")
    try:
        declared = read_declarations(data)
    except ValueError as error:
        raise errors.InvalidProtobuf(f"{name} is no ONNX file: {error}") from None
    if declared is None:
        raise errors.LoadFailed(f"{name} is no ONNX file: it has no graph")
    return declared


def _map(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            empty = not os.fstat(file.fileno()).st_size
            return memoryview(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except FileNotFoundError:
        raise errors.NoSuchFile(f"there is no file {path}") from None
    except OSError as error:
        raise errors.Fail(f"cannot read {path}: {error.strerror}") from None
