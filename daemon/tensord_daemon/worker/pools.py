"""A loaded model and its instances: one for each lane if it has no state, one for each executor if it has."""

import contextlib
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakValueDictionary

from tensord_daemon import worker_protocol
from tensord_daemon.worker.activity import RunTally
from tensord_daemon.worker.buffers import RunBuffers
from tensord_daemon.worker.cores import at_home
from tensord_daemon.worker.instances import ManagedInstance
from tensord_daemon.worker.scheduler import Group
from tensord_daemon.worker.state.sharing import SharedState
from tensord_drivers import ModelSource, Program

_SLACK = 2
"""An instance keeps its working memory while runs have at least half the input bytes of its largest."""


class InstancePool:
    """Interchangeable instances of one signature. There are never fewer than runs that can use them at once."""

    def __init__(
        self, model: "LoadedModel", signature: int, capacity: int, state: SharedState | None = None
    ) -> None:
        self._state = state
        self.model = model
        self.index = signature
        self.signature = model.program.signatures[signature]
        self.idle: list[ManagedInstance] = []
        """A lane takes the last, whose memory is likeliest to be in the cache, and appends it again."""
        self._instances: list[ManagedInstance] = []
        self._capacity = capacity
        self._users = self._high_users = 0
        self._changing = threading.Lock()
        """Held while instances are made or closed. It is taken before the accelerator's lock."""
        self._default_input_bytes = sum(port.nbytes(port.default_shape) for port in self.signature.inputs)
        self._latest_input_bytes = self._default_input_bytes
        self._recent_input_bytes = 0
        """The most that a run has had since the last `shrink`."""

    def take(self, input_bytes: int) -> ManagedInstance:
        """For a lane, which appends it to `idle` after the run."""
        if input_bytes != self._latest_input_bytes:
            self._latest_input_bytes = input_bytes
            self._recent_input_bytes = max(self._recent_input_bytes, input_bytes)
            self.model.on_demand_changed()
        return self.idle.pop()

    def join(self, *, high: bool = False) -> None:
        """Make sure of an instance for one more executor. A high one's runs can overtake those of every lane."""
        model = self.model
        with self._changing, at_home(model.group.width):
            if len(self._instances) < self._needed(self._users + 1, self._high_users + high):
                instance = ManagedInstance(
                    model.program,
                    self.index,
                    shared=not model.stateful,
                    accelerator_lock=model.accelerator_lock,
                    state=self._state,
                )
                if not model.stateful:
                    instance.warm_up()
                self._instances = [*self._instances, instance]
                self.idle.append(instance)
            self._users += 1
            self._high_users += high

    def leave(self, others_input_bytes: int = 0, *, high: bool = False) -> None:
        """Call once the executor's last run has ended, with the most input bytes that any other may send."""
        if self.model.stateful:
            self.close()
            return
        with self._changing:
            self._users -= 1
            self._high_users -= high
            self._renew_larger_than(others_input_bytes * self.model.group.batch_size)
        self.model.on_demand_changed()

    def shrink(self) -> bool:
        """Give back the instances and the working memory that the runs since the last call did not need."""
        recent, self._recent_input_bytes = self._recent_input_bytes, self._latest_input_bytes
        if recent > self._latest_input_bytes:
            self.model.on_demand_changed()  # The next call may find that the larger runs have stopped.
        with self._changing:
            closed = False
            with contextlib.suppress(IndexError):
                while len(self._instances) > max(self._needed(self._users, self._high_users), 1):
                    surplus = self.idle.pop(0)
                    self._instances = [instance for instance in self._instances if instance is not surplus]
                    surplus.close()
                    closed = True
            return self._renew_larger_than(_SLACK * recent * self.model.group.batch_size) or closed

    def retire(self, all_buffers: Collection[RunBuffers]) -> None:
        """These will not run again. Never blocks."""
        for instance in self._instances:
            instance.retire(all_buffers)

    def settle(self) -> None:
        """Wait until no instance is bound to buffers that were retired."""
        for instance in self._instances:
            instance.settle()

    def close(self) -> None:
        with self._changing:
            self.idle.clear()
            instances, self._instances = self._instances, []
            for instance in instances:
                instance.close()

    def _needed(self, users: int, high_users: int) -> int:
        overtakers = 0 if self.model.accelerator_lock else min(high_users, self._capacity)
        return min(users, self._capacity + overtakers, self.model.group.limit)

    def _renew_larger_than(self, input_bytes: int) -> bool:
        limit = max(input_bytes, self._default_input_bytes * self.model.group.batch_size)
        oversized = [instance for instance in self._instances if instance.largest_input_bytes > limit]
        for instance in oversized:
            with at_home(self.model.group.width):
                instance.renew()
        return bool(oversized)


class LoadedModel:
    def __init__(
        self,
        command: worker_protocol.Load,
        program: Program,
        sources: Sequence[ModelSource | None],
        *,
        lanes: int,
        accelerator_lock: "threading.RLock | None",
        on_demand_changed: Callable[[], None],
    ) -> None:
        """`on_demand_changed` asks for the pools to be shrunk soon."""
        self.id = command.model
        self.device = command.recipe.device.name
        self.pin_memory = command.pin_memory
        self.stateful = command.stateful
        self.program = program
        self.accelerator_lock = accelerator_lock
        self.hardware_lock: AbstractContextManager[Any] = accelerator_lock or contextlib.nullcontext()
        self.on_demand_changed = on_demand_changed
        self.group = Group(
            command.num_workers or 2 * lanes, command.recipe.options.threads, command.batch_size
        )
        self.closed_executors = RunTally()
        """What the executors that have since been closed did."""
        self._sources = sources
        """They must stay valid until the program is closed."""
        self._states: WeakValueDictionary[tuple[int, int], SharedState] = WeakValueDictionary()
        self._finding_state = threading.Lock()
        capacity = 1 if accelerator_lock else min(self.group.limit, lanes)
        self.shared_pools = [InstancePool(self, index, capacity) for index in range(len(program.signatures))]

    def state(self, client: int, number: int, *, reset: bool) -> SharedState | None:
        """The one that this connection's executors share under that number. Number 0 is never shared."""
        if not (self.stateful and number):
            return None
        with self._finding_state:
            state = self._states.setdefault(
                (client, number), SharedState(self.program, self.accelerator_lock)
            )
        if reset:
            with state.lock:
                state.reset()
        return state

    def join(self, signature: int, state: SharedState | None = None, *, high: bool = False) -> InstancePool:
        """The instances for one more executor. Slow: it may make one."""
        pool = InstancePool(self, signature, 1, state) if self.stateful else self.shared_pools[signature]
        pool.join(high=high)
        return pool

    def close(self) -> None:
        pools, self.shared_pools = self.shared_pools, []
        for pool in pools:
            pool.close()
        with self.hardware_lock:
            self.program.close()
        self._sources = ()
