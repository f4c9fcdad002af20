"""A compiled model as the daemon knows it, and compiling it again after a restart."""

from typing import Any

from tensord._link.connection import ControlConnection
from tensord._link.control_thread import Handle
from tensord._link.session import DaemonSession
from tensord._result import Meaning
from tensord_shm.errors import InvalidStateError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control
from tensord_shm.specs import Cost, Shape, same_ports


class ModelHandle:
    """The daemon keeps the model for as long as a CompiledModel or an executor holds this."""

    def __init__(
        self, session: DaemonSession, handle: Handle, compiled: control.Compiled, origin: Descriptor | str
    ) -> None:
        self.compiled = compiled
        self.stateful = compiled.stateful
        self.meanings = [Meaning(compiled, index) for index in range(len(compiled.signatures))]
        self.number = handle.number
        self._session = session
        self._handle = handle
        self._origin = origin
        """The daemon's own sealed copy of the files, or the name that it serves the model under."""
        self._costs: dict[tuple[int, tuple[Shape, ...]], Cost] = {}

    def restore(self, connection: ControlConnection) -> None:
        if self._handle.known_to is connection:
            return
        old, number = self.compiled, self.number
        if isinstance(self._origin, str):
            opening = control.Open(model=number, name=self._origin, statement=old.statement)
            new, _ = connection.call(opening, control.Compiled)
        else:
            request = control.Compile(
                model=number, parts=old.parts, config=old.config, statement=old.statement
            )
            new, (self._origin,) = connection.call(request, control.Compiled, [self._origin])
        changed_meaning = isinstance(self._origin, str) and new.metadata != old.metadata
        if changed_meaning or new.stateful != old.stateful or not same_ports(old.signatures, new.signatures):
            connection.release(number)
            raise InvalidStateError(
                "the daemon has restarted with another version of this model; open it again"
            )
        self._handle.known_to = connection

    def request(self, request: Any, expected: type[Any]) -> tuple[Any, list[Descriptor]]:
        def work(connection: ControlConnection) -> tuple[Any, list[Descriptor]]:
            self.restore(connection)
            return connection.call(request, expected)

        return self._session.call(work)

    def cost(self, signature: int, shapes: tuple[Shape, ...]) -> Cost:
        costs = self._costs  # Another thread may replace it.
        if (signature, shapes) not in costs:
            request = control.Measure(model=self.number, signature=signature, shapes=shapes)
            costs = self._costs = {(signature, shapes): self.request(request, control.Measured)[0].cost}
        return costs[signature, shapes]
