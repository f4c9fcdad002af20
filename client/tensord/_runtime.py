"""The application's connection to the daemon."""

from __future__ import annotations

import contextlib
import operator
import os
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tensord import _memory
from tensord._cameras.feed import Feed
from tensord._cameras.records import Event
from tensord._cameras.subscription import Subscription, subscribe_to_events, subscribe_to_results
from tensord._frame_result import Result
from tensord._graph import Graph
from tensord._link.connection import ControlConnection, LostError
from tensord._link.launch import PrivateDaemon
from tensord._link.model_handle import ModelHandle
from tensord._link.session import DaemonSession
from tensord._memory import Frame, Memory
from tensord._model import CompiledModel
from tensord._owner import Closeable
from tensord._statement import KEYWORDS, statement_of
from tensord_shm import memory
from tensord_shm.errors import (
    BudgetExceededError,
    DaemonUnavailableError,
    InvalidArgumentError,
    InvalidModelError,
    NotFoundError,
    typed_system_errors,
)
from tensord_shm.memory import Descriptor
from tensord_shm.model_files import ModelFiles
from tensord_shm.protocol import control
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.protocol.framing import Message
from tensord_shm.protocol.metadata import read_sidecar
from tensord_shm.protocol.status import Camera, Device, Status
from tensord_shm.specs import ModelConfig
from tensord_shm.text import choices, size

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Graph

DEFAULT_PATIENCE = 10.0
_OPTIONS = [name for name in ModelConfig.__struct_fields__ if name != "model_path"]

_T = TypeVar("_T")


def connect(
    runtime_dir: str | os.PathLike[str] | None = None, *, timeout: float = DEFAULT_PATIENCE
) -> Runtime:
    """Connect to the daemon in `runtime_dir`, $TENSORD_RUNTIME_DIR, $XDG_RUNTIME_DIR/tensord or /run/tensord.

    `timeout` is how many seconds any later call bears with a daemon that is silent or restarting.
    """
    if not isinstance(timeout, int | float) or not 2 * control.KEEPALIVE_SECONDS <= timeout <= 86400:
        raise InvalidArgumentError(
            f"timeout must be from {2 * control.KEEPALIVE_SECONDS} to 86400 seconds, not {timeout!r}"
        )
    absences = []
    for folder in control.runtime_dirs(runtime_dir):
        try:
            return Runtime(DaemonSession(folder, timeout))
        except LostError as error:
            absences.append(str(error))
    raise DaemonUnavailableError(
        f"{'; '.join(absences)}. Start one with `tensord serve`, or use tensord.launch() for a private one"
    )


def launch(*, config: str | os.PathLike[str] | None = None) -> Runtime:
    """Start a private daemon, which ends when the runtime is closed or this process dies."""
    with typed_system_errors():
        daemon = PrivateDaemon(config)
    try:
        return Runtime(DaemonSession(daemon.runtime_dir, DEFAULT_PATIENCE), daemon)
    except BaseException:
        daemon.close()
        raise


class Runtime(Closeable):
    """Made by `connect` or `launch`. Any thread may use it; a forked child must make its own."""

    def __init__(self, session: DaemonSession, daemon: PrivateDaemon | None = None) -> None:
        self.runtime_dir: Path = session.runtime_dir
        """What other processes pass to `connect`, to share this daemon."""
        self._session = session
        session.private_daemon = daemon

    def devices(self) -> list[Device]:
        """Every device, also those that are unavailable, with the reason."""
        return list(self._session.request(control.ListDevices(), control.Devices)[0].devices)

    def status(self) -> Status:
        """The daemon's workers, models, clients and budgets, as `tensord status --json` prints them."""
        return self._session.request(control.GetStatus(), control.StatusReport)[0].status

    def compile(self, source: Source, *, device: str = "auto", **config: Any) -> CompiledModel:
        """Compile a model file, its bytes or a Graph.

        The keywords are the fields of ModelConfig, and those that say what the model wants: `labels`, which is
        a list or a path, `mean`, `scale`, `channel_order`, `fit`, `pad` and `decoder`.
        """
        options = _model_config(device=device, **{key: config[key] for key in config.keys() - KEYWORDS})
        statement = statement_of(
            config, read_sidecar(source) if isinstance(source, str | os.PathLike) else None
        )

        def attempt(files: ModelFiles) -> CompiledModel | control.NeedFiles:
            request = partial(control.Compile, parts=files.parts, config=options, statement=statement)
            return self._load(lambda number: request(model=number), files.file)

        _refuse_a_served_name(source)
        return _warn(_with_companions(self._session, source, attempt))

    def open(self, name: str, **wishes: Any) -> CompiledModel:
        """A model that the daemon's configuration serves. The keywords say what it wants, as in `compile`."""
        for key in wishes.keys() - KEYWORDS:
            raise InvalidArgumentError(f"open has no option {key!r}; {choices(key, KEYWORDS)}")
        request = partial(control.Open, name=_text("name", name), statement=statement_of(wishes))
        return _warn(self._load_whole(lambda number: request(model=number)))

    def import_model(
        self, blob: bytes | bytearray | memoryview, *, device: str | None = None
    ) -> CompiledModel:
        """Restore what `CompiledModel.export` returned: by default on the device it had, if that is here."""
        if not isinstance(blob, bytes | bytearray | memoryview):
            raise InvalidArgumentError(
                f"import_model takes the bytes that export returned, not {type(blob).__name__}"
            )
        device = None if device is None else _text("device", device)
        file = _sealed_copy(self._session, blob)
        return _warn(self._load_whole(lambda number: control.ImportModel(model=number, device=device), file))

    def lower(self, graph: Graph) -> bytes:
        """The graph as a TFLite file."""
        if not isinstance(graph, Graph):
            raise InvalidArgumentError(f"lower takes a Graph, not {type(graph).__name__}")
        file = _sealed_copy(self._session, graph._serialize())
        _, (lowered,) = self._session.request(control.Lower(), control.Done, file)
        with typed_system_errors():
            return bytes(lowered.view())

    def available_operations(self, graph: Source, device: str) -> list[bool]:
        """Whether the device runs each operation of a graph or model file. It compiles if all are true."""
        return list(list_operations(self, graph, device).supported)

    def allocate_memory(self, nbytes: int) -> Memory:
        return _memory.allocate(self._session, nbytes)

    def import_memory(self, fd_or_name: int | str, nbytes: int, *, offset: int = 0) -> Memory:
        """Use a memfd, a dma-buf or a POSIX segment. A descriptor stays the caller's to close."""
        return _memory.import_memory(self._session, fd_or_name, nbytes, offset)

    def allocate_frame(
        self,
        width: int,
        height: int,
        format: str,
        *,
        stride: int | None = None,
        matrix: str = "bt601",
        full_range: bool = False,
    ) -> Frame:
        layout = FrameLayout.create(
            width, height, format, stride=stride, matrix=matrix, full_range=full_range
        )
        return Frame(self.allocate_memory(layout.nbytes), layout, owns_memory=True)

    def import_frame(
        self,
        memory: Memory,
        width: int,
        height: int,
        format: str,
        *,
        strides: Sequence[int] | None = None,
        offsets: Sequence[int] | None = None,
        matrix: str = "bt601",
        full_range: bool = False,
    ) -> Frame:
        """Read memory as a frame. `strides` and `offsets` are in bytes, one for each plane."""
        if not isinstance(memory, Memory):
            raise InvalidArgumentError(
                f"import_frame takes a Memory, from import_memory, not {type(memory).__name__}"
            )
        layout = FrameLayout.create(
            width, height, format, strides=strides, offsets=offsets, matrix=matrix, full_range=full_range
        )
        return Frame(memory, layout, owns_memory=False)

    def cameras(self) -> list[Camera]:
        """The cameras of the daemon's configuration that this process may see."""
        return list(self._session.request(control.ListCameras(), control.Cameras)[0].cameras)

    def subscribe(self, *names: str, frames: bool = True, backlog: int = 1) -> Subscription[Result]:
        """The results of these cameras, or of all. Of each camera, the newest `backlog` wait to be taken."""
        return subscribe_to_results(self._session, _camera_names(names), bool(frames), backlog)

    def events(self, *names: str, jpegs: bool = True) -> Subscription[Event]:
        """The events of these cameras, or of all, in order. Without `jpegs`, a camera need not encode any."""
        return subscribe_to_events(self._session, _camera_names(names), bool(jpegs))

    def feed(
        self,
        name: str,
        width: int,
        height: int,
        format: str,
        *,
        stride: int | None = None,
        matrix: str = "bt601",
        full_range: bool = False,
    ) -> Feed:
        """Deliver the pictures of a camera whose source is "program"."""
        layout = FrameLayout.create(
            width, height, format, stride=stride, matrix=matrix, full_range=full_range
        )
        return Feed(self._session, _camera_names([name])[0], layout)

    def close(self) -> None:
        """Close everything that came from this runtime. Arrays that were handed out stay valid."""
        self._session.close()

    def _load(
        self, request_for: Callable[[int], Message], *files: Descriptor
    ) -> CompiledModel | control.NeedFiles:
        session = self._session

        def work(connection: ControlConnection) -> ModelHandle | control.NeedFiles:
            handle = session.control.new_handle()
            expected: tuple[type[Any], ...] = (control.Compiled, control.NeedFiles)
            request = request_for(handle.number)
            reply, copies = connection.call(request, expected, files)
            if isinstance(reply, control.NeedFiles):
                return reply
            handle.known_to = connection
            origin = request.name if isinstance(request, control.Open) else copies[0]
            return ModelHandle(session, handle, reply, origin)

        answer = session.call(work)
        return CompiledModel(session, answer) if isinstance(answer, ModelHandle) else answer

    def _load_whole(self, request_for: Callable[[int], Message], *files: Descriptor) -> CompiledModel:
        model = self._load(request_for, *files)
        if isinstance(model, control.NeedFiles):
            raise InvalidModelError(
                f"the model lacks files that it refers to: {', '.join(map(repr, model.names))}"
            )
        return model


def list_operations(runtime: Runtime, source: Source, device: str) -> control.Operations:
    """`Runtime.available_operations` with the operations' names, which `tensord inspect` shows."""

    def attempt(files: ModelFiles) -> Any:
        request = control.ListOperations(parts=files.parts, device=_text("device", device))
        expected = (control.Operations, control.NeedFiles)
        return runtime._session.call(lambda connection: connection.call(request, expected, [files.file]))[0]

    found: control.Operations = _with_companions(runtime._session, source, attempt)
    return found


def _refuse_a_served_name(source: object) -> None:
    """The command line takes a served model's name where it takes a file, so people try that here too."""
    if isinstance(source, str) and re.fullmatch(r"[\w-]{1,64}", source) and not os.path.lexists(source):
        raise NotFoundError(
            f"there is no model file {source}; for a model that the configuration serves, call open({source!r})"
        )


def _with_companions(
    session: DaemonSession, source: object, attempt: Callable[[ModelFiles], _T | control.NeedFiles]
) -> _T:
    """Send a model, and again with the further files that the daemon asks for."""
    if isinstance(source, Graph):
        source = source._serialize()
    if isinstance(source, bytes | bytearray | memoryview):
        answer = attempt(ModelFiles.whole(_sealed_copy(session, source)))
        if isinstance(answer, control.NeedFiles):
            raise InvalidModelError(
                f"the model refers to other files, such as {answer.names[0]!r}; pass its path"
            )
        return answer
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgumentError(f"a model is a path, bytes or a Graph, not {type(source).__name__}")

    def copy(names: tuple[str, ...]) -> ModelFiles:
        with typed_system_errors():
            return ModelFiles.from_path(Path(source), names, partial(_check_model_size, session))

    names: tuple[str, ...] = ()
    while isinstance(answer := attempt(copy(names)), control.NeedFiles):
        names = answer.added_to(names)
    return answer


def _sealed_copy(session: DaemonSession, data: bytes | bytearray | memoryview) -> Descriptor:
    _check_model_size(session, memoryview(data).nbytes)
    with typed_system_errors():
        return memory.immutable([bytes(data)])


def _check_model_size(session: DaemonSession, nbytes: int) -> None:
    """Refuse what the daemon would, before a copy of it has filled the board's memory."""
    if 0 < session.control.welcome.max_model_bytes < nbytes:
        session.call(session.control.greet)  # A reload may have raised the limit.
    if 0 < (limit := session.control.welcome.max_model_bytes) < nbytes:
        raise BudgetExceededError(
            f"the model has {size(nbytes)}, but the daemon's model_memory limit is {size(limit)}; "
            "raise it under [limits] in the configuration"
        )


def _model_config(**options: Any) -> ModelConfig:
    for name in options.keys() - set(_OPTIONS):
        raise InvalidArgumentError(f"compile has no option {name!r}; {choices(name, [*_OPTIONS, *KEYWORDS])}")
    for name in ("shapes", "state"):
        if options.get(name, {}) is None:
            del options[name]
    with contextlib.suppress(
        TypeError, AttributeError
    ):  # Sizes that numpy has computed are its own integers.
        options["shapes"] = {
            name: tuple(map(operator.index, shape)) for name, shape in options.get("shapes", {}).items()
        }
    with contextlib.suppress(TypeError):
        ModelConfig(**options)  # Its own errors name the valid values; msgspec's name the wrong type.
    try:
        return msgspec.convert(options, ModelConfig)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"cannot compile with these options: {error}") from None


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.isprintable() or len(value) > 1024:
        raise InvalidArgumentError(f"{name} must be a short line of text, not {value!r:.100}")
    return value


def _camera_names(names: Sequence[object]) -> list[str]:
    return [_text("a camera's name", name) for name in names]


def _warn(model: CompiledModel) -> CompiledModel:
    for warning in model._open().compiled.warnings:
        warnings.warn(warning, RuntimeWarning, stacklevel=3)
    return model
