"""What the daemon knows of an executor, and telling it again after a worker or the daemon has died."""

import itertools

from tensord._calls import Call
from tensord._link.connection import ControlConnection
from tensord._link.control_thread import Handle
from tensord._link.model_handle import ModelHandle
from tensord._link.session import DaemonSession
from tensord._runs.channel import BurstChannel, Channel
from tensord_shm.errors import InvalidStateError
from tensord_shm.protocol import control
from tensord_shm.specs import Priority, Shape


class Attachment:
    """One executor in one life of a worker, and the way to it. A model's state lasts as long as this does."""

    def __init__(self, handle: Handle, connection: ControlConnection, channel: Channel, token: bytes) -> None:
        self.handle = handle
        self.connection = connection
        self.channel = channel
        self.token = token
        self.closed = False

    def close(self) -> None:
        self.closed = True
        self.channel.close()
        self.handle.release()


class ModelState:
    """Names the state of one executor, and of any that were created with `state_of` it."""

    _numbers = itertools.count(1)

    def __init__(self) -> None:
        self.number = next(self._numbers)
        self.is_shared = False


class Registration:
    """But for `release`, it changes only in jobs, and so on the control thread."""

    def __init__(
        self,
        session: DaemonSession,
        model: ModelHandle,
        signature: int,
        state: ModelState,
        priority: Priority,
        burst: bool,
        caller: str,
    ) -> None:
        self.signature = signature
        self.state = state
        self.resets_state = False
        """Whether the next attachment puts a shared state back to how it began. Any call may set it."""
        self._model: ModelHandle | None = model
        self._session = session
        self._priority = priority
        self._burst = burst
        self._caller = caller
        self._latest: Attachment | None = None
        """Kept for the next call, if the call that asked for it has given up."""
        self._admitted: tuple[Shape, ...] = ()
        self._admitted_bytes = 0

    @property
    def model(self) -> ModelHandle:
        if (model := self._model) is None:
            raise InvalidStateError("the executor is closed")
        return model

    def release(self) -> None:
        self._model = self._latest = None

    def attach(self, call: Call) -> Attachment:
        """An executor in the daemon, with a new state unless it shares one. Close the former one first."""
        return self._session.call(self._attach, call)

    def admit(self, shapes: tuple[Shape, ...], nbytes: int, call: Call) -> None:
        """Have the daemon budget for inputs of these shapes, unless it has done so for larger ones."""

        def work(connection: ControlConnection) -> None:
            if attachment := self._open_on(connection):  # Otherwise the next attachment will ask.
                connection.call(
                    control.Resize(executor=attachment.handle.number, shapes=shapes), control.Done
                )
            if nbytes > self._admitted_bytes:
                self._admitted, self._admitted_bytes = shapes, nbytes

        if nbytes > self._admitted_bytes:
            self._session.call(work, call)

    def _open_on(self, connection: ControlConnection) -> Attachment | None:
        latest = self._latest
        return latest if latest and not latest.closed and latest.connection is connection else None

    def _attach(self, connection: ControlConnection) -> Attachment:
        attachment = self._open_on(connection) or self._create(connection)
        if self._model:  # Otherwise it was released meanwhile, and nobody will come for this.
            self._latest = attachment
        return attachment

    def _create(self, connection: ControlConnection) -> Attachment:
        session, model = self._session, self.model
        for reference in session.memories.valuerefs():
            if memory := reference():
                memory.restore(connection)
        model.restore(connection)
        handle = session.control.new_handle()
        request = control.CreateExecutor(
            executor=handle.number,
            model=model.number,
            signature=self.signature,
            state=self.state.number if model.stateful else 0,
            reset_state=model.stateful and (self.resets_state or not self.state.is_shared),
            priority=self._priority,
            burst=self._burst,
            caller=self._caller,
        )
        attached, ends = connection.call(request, control.Attached)
        self.resets_state = False
        if self._admitted:
            connection.call(control.Resize(executor=handle.number, shapes=self._admitted), control.Done)
        channel: Channel
        if self._burst:
            channel = BurstChannel(ends[1], ends[0])
        else:
            from tensord._runs.zmq_channel import ZmqChannel

            channel = ZmqChannel(session.runtime_dir / attached.endpoint, ends[0])
        return Attachment(handle, connection, channel, bytes.fromhex(attached.token))
