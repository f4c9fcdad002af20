"""A model that the daemon has compiled."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord._executor import DEFAULT_TIMEOUT, Executor
from tensord._link.connection import Connection
from tensord._link.session import Handle, Session
from tensord._owner import Owner
from tensord._ports import Key, Port, find, ports_of
from tensord._stream import Stream
from tensord_shm.errors import InvalidArgumentError, InvalidStateError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.specs import Cost, Metadata, Priority, Shape, same_ports


class ModelHandle:
    """The daemon keeps the model for as long as a CompiledModel or an executor holds this."""

    def __init__(
        self, session: Session, handle: Handle, compiled: control.Compiled, origin: Descriptor | str
    ) -> None:
        self.compiled = compiled
        self.stateful = compiled.stateful
        self.number = handle.number
        self._session = session
        self._handle = handle
        self._origin = origin
        """The daemon's own sealed copy of the files, or the name that it serves the model under."""
        self._costs: dict[tuple[int, tuple[Shape, ...]], Cost] = {}

    def restore(self, connection: Connection) -> None:
        if self._handle.known_to is connection:
            return
        old, number = self.compiled, self.number
        if isinstance(self._origin, str):
            new, _ = connection.call(
                control.Open(model=number, name=self._origin), control.Compiled, restoring=number
            )
        else:
            request = control.Compile(model=number, parts=old.parts, config=old.config)
            new, (self._origin,) = connection.call(
                request, control.Compiled, [self._origin], restoring=number
            )
        changed_meaning = isinstance(self._origin, str) and new.metadata != old.metadata
        if changed_meaning or new.stateful != old.stateful or not same_ports(old.signatures, new.signatures):
            connection.send(0, control.Release(handle=number))
            raise InvalidStateError(
                "the daemon has restarted with another version of this model; open it again"
            )
        self._handle.known_to = connection

    def request(self, request: Any, expected: type[Any]) -> tuple[Any, list[Descriptor]]:
        def work(connection: Connection) -> tuple[Any, list[Descriptor]]:
            self.restore(connection)
            return connection.call(request, expected)

        return self._session.call(work)

    def cost(self, signature: int, shapes: tuple[Shape, ...]) -> Cost:
        if (signature, shapes) not in self._costs:
            request = control.Measure(model=self.number, signature=signature, shapes=shapes)
            self._costs = {(signature, shapes): self.request(request, control.Measured)[0].cost}
        return self._costs[signature, shapes]


class CompiledModel(Owner):
    """A model on a device. Runtime makes it."""

    def __init__(self, session: Session, handle: ModelHandle) -> None:
        compiled = handle.compiled
        self.inputs: tuple[Port, ...] = ports_of(compiled.signatures[0].inputs)
        self.outputs: tuple[Port, ...] = ports_of(compiled.signatures[0].outputs)
        self.signatures: tuple[str, ...] = tuple(signature.name for signature in compiled.signatures)
        """The names of its entry points. `inputs` and `outputs` are those of the first."""
        self.device: str = compiled.config.device
        self.metadata: Metadata = compiled.metadata
        self._session = session
        self._handle: ModelHandle | None = handle
        self._backend = compiled.backend
        self._calling = threading.Lock()
        self._executor: Executor | None = None
        session.adopt(self)

    def input(self, key: Key = None) -> Port:
        return _pick(self.inputs, key, "input")

    def output(self, key: Key = None) -> Port:
        return _pick(self.outputs, key, "output")

    def create_executor(
        self, *, priority: Priority = "medium", burst: bool = False, signature: Key = None
    ) -> Executor:
        """Buffers of its own, and for a model with state, state of its own. It may outlive this object."""
        return Executor(
            self._session, self._open(), find(self.signatures, signature, "signature"), priority, bool(burst)
        )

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
        **conversion: Any,
    ) -> Stream:
        """A loop for one camera. Further keywords are those of `Executor.set_input_frame`."""
        layout = FrameLayout.create(
            width, height, format, stride=stride, matrix=matrix, full_range=full_range
        )
        return Stream(self._session, self._open(), layout, priority, timeout, conversion)

    def export(self) -> bytes:
        """One blob for `Runtime.import_model`, here or on another board."""
        handle = self._open()
        return bytes(handle.request(control.Export(model=handle.number), control.Done)[1][0].view())

    def __call__(self, *arrays: ArrayLike) -> list[NDArray[Any]]:
        """The easy way to run: copies the inputs in, and returns copies of the outputs. Threads take turns."""
        self._open()
        if len(arrays) != len(self.inputs):
            names = ", ".join(repr(port.name) for port in self.inputs)
            raise InvalidArgumentError(
                f"the model takes {len(self.inputs)} inputs ({names}), not {len(arrays)}"
            )
        with self._calling:
            executor = self._executor = self._executor or self.create_executor()
            for index, array in enumerate(arrays):
                executor.set_input(index, array)
            executor.run()
            return [np.array(executor.get_output(index)) for index in range(len(self.outputs))]

    def close(self) -> None:
        """Executors that were created from it go on working."""
        executor, self._executor, self._handle = self._executor, None, None
        if executor:
            executor.close()

    def __repr__(self) -> str:
        return f"<tensord.CompiledModel on {self.device}: {self._backend}>"

    def _open(self) -> ModelHandle:
        self._session.check_open()
        if (handle := self._handle) is None:
            raise InvalidStateError("the model is closed")
        return handle


def _pick(ports: Sequence[Port], key: Key, side: str) -> Port:
    names = [port.name for port in ports]
    if key is None and len(ports) != 1:
        raise InvalidArgumentError(
            f"the model has {len(ports)} {side}s, so say which: {', '.join(map(repr, names))}"
        )
    return ports[find(names, key, side)]
