"""A model that the daemon has compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray

from tensord._calls import Call, CallQueue
from tensord._executor import DEFAULT_TIMEOUT, Executor, share_state
from tensord._link.model_handle import ModelHandle
from tensord._link.session import DaemonSession
from tensord._owner import Closeable
from tensord._ports import Key, Port, find, ports_of
from tensord._result import Meaning
from tensord._stream import Stream
from tensord_shm.errors import InvalidArgumentError, InvalidStateError, typed_system_errors
from tensord_shm.protocol import control
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.specs import Metadata, Priority


class CompiledModel(Closeable):
    """A model on a device. Runtime makes it."""

    def __init__(self, session: DaemonSession, handle: ModelHandle) -> None:
        compiled = handle.compiled
        self.inputs: tuple[Port, ...] = ports_of(compiled.signatures[0].inputs)
        self.outputs: tuple[Port, ...] = ports_of(compiled.signatures[0].outputs)
        self.optional_inputs: tuple[Port, ...] = ports_of(
            compiled.signatures[0].optional_inputs, len(self.inputs)
        )
        """Inputs with a default. Their indices follow those of `inputs`."""
        self.signatures: tuple[str, ...] = tuple(signature.name for signature in compiled.signatures)
        """The names of its entry points. `inputs` and `outputs` are those of the first."""
        self.device: str = compiled.config.device
        self.metadata: Metadata = compiled.metadata
        self._session = session
        self._handle: ModelHandle | None = handle
        self._backend = compiled.backend
        self._calling = CallQueue()
        self._executor: Executor | None = None
        session.adopt(self)

    def input(self, key: Key = None) -> Port:
        return _pick(self.inputs, key, "input")

    def output(self, key: Key = None) -> Port:
        return _pick(self.outputs, key, "output")

    def create_executor(
        self,
        *,
        priority: Priority = "medium",
        burst: bool = False,
        signature: Key = None,
        state_of: Executor | None = None,
    ) -> Executor:
        """Buffers of its own, and for a model with state, state of its own or that of `state_of`.

        It may outlive this object.
        """
        index = find(self.signatures, signature, "signature")
        handle = self._open()
        state = None if state_of is None else share_state(state_of, handle)
        return Executor(self._session, handle, index, priority, bool(burst), Call(), state=state)

    def create_stream(
        self,
        width: int,
        height: int,
        format: str,
        *,
        stride: int | None = None,
        matrix: str = "bt601",
        full_range: bool = False,
        priority: Priority = "medium",
        timeout: float | None = DEFAULT_TIMEOUT,
        keep_frames: bool = False,
        **conversion: Any,
    ) -> Stream:
        """A loop for one camera. Further keywords are those of `Executor.set_input_frame`."""
        layout = FrameLayout.create(
            width, height, format, stride=stride, matrix=matrix, full_range=full_range
        )
        return Stream(self._session, self._open(), layout, priority, timeout, bool(keep_frames), conversion)

    def export(self) -> bytes:
        """One blob for `Runtime.import_model`, here or on another board."""
        handle = self._open()
        _, (blob,) = handle.request(control.Export(model=handle.number), control.Done)
        with typed_system_errors():
            return bytes(blob.view())

    def __call__(self, /, *in_order: ArrayLike, **by_name: ArrayLike) -> list[NDArray[Any]]:
        """The easy way to run: copies the inputs in, and returns copies of the outputs. Threads take turns."""
        self._open()
        arrays = self._by_index(in_order, by_name)
        call = Call()
        return self._calling.take(call, self._run_on_copies, arrays, call)

    def close(self) -> None:
        """Executors that were created from it go on working."""
        self._handle = None
        if executor := self._executor:
            executor.close()

    def __repr__(self) -> str:
        return f"<tensord.CompiledModel on {self.device}: {self._backend}>"

    def _by_index(
        self, in_order: Sequence[ArrayLike], by_name: Mapping[str, ArrayLike]
    ) -> dict[int, ArrayLike]:
        arrays, count = dict(enumerate(in_order)), len(self.inputs)
        if len(arrays) > count or (len(arrays) < count and not by_name):
            listed = ", ".join(repr(port.name) for port in self.inputs)
            raise InvalidArgumentError(f"the model takes {count} inputs ({listed}), not {len(arrays)}")
        if by_name:
            names = [port.name for port in (*self.inputs, *self.optional_inputs)]
            for name, array in by_name.items():
                if (index := find(names, name, "input")) in arrays:
                    raise InvalidArgumentError(f"input {name!r} is given twice, in order and by name")
                arrays[index] = array
            if missing := [repr(port.name) for port in self.inputs if port.index not in arrays]:
                raise InvalidArgumentError(f"the model also needs {', '.join(missing)}")
        return arrays

    def _run_on_copies(self, arrays: Mapping[int, ArrayLike], call: Call) -> list[NDArray[Any]]:
        handle = self._open()
        executor = self._executor = self._executor or Executor(
            self._session, handle, 0, "medium", burst=True, call=call
        )
        return executor._run_on_copies(arrays, call.started)

    def _open(self) -> ModelHandle:
        self._session.check_open()
        if (handle := self._handle) is None:
            raise InvalidStateError("the model is closed")
        return handle


def executor_for(caller: str, model: CompiledModel, priority: Priority) -> Executor:
    """For the bridges: a burst whose inputs, should they end the worker, are blamed on this caller alone."""
    return Executor(model._session, model._open(), 0, priority, burst=True, call=Call(), caller=caller)


def meaning_of(model: CompiledModel) -> Meaning:
    """For the daemon's own programs, which read outputs by rules of their own or report on them."""
    return model._open().meanings[0]


def _pick(ports: Sequence[Port], key: Key, side: str) -> Port:
    names = [port.name for port in ports]
    if key is None and len(ports) != 1:
        raise InvalidArgumentError(
            f"the model has {len(ports)} {side}s, so say which: {', '.join(map(repr, names))}"
        )
    return ports[find(names, key, side)]
