"""The worker's control path: keeps its models, memory and executors as the supervisor commands.

Commands take effect in the order they arrive. A method that has to wait, for a runtime or for a run to end,
returns the rest of its work as a function, which gets a thread of its own.
"""

import contextlib
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakValueDictionary

from tensord_daemon import heap, worker_protocol
from tensord_daemon.running_table import RunningTable
from tensord_daemon.worker.activity import RunTally, summarise
from tensord_daemon.worker.cores import at_home
from tensord_daemon.worker.devices import driver_for, sources_of
from tensord_daemon.worker.dispatcher import Dispatcher
from tensord_daemon.worker.executor import WorkerExecutor
from tensord_daemon.worker.mapping import Mapping
from tensord_daemon.worker.pools import InstancePool, LoadedModel
from tensord_daemon.worker.programs import with_options
from tensord_daemon.worker.scheduler import Account
from tensord_shm.memory import Descriptor
from tensord_shm.protocol.control import Done
from tensord_shm.protocol.framing import Message

log = logging.getLogger(__name__)

Later = Callable[[], Message]

_KEPT_HEAP_BYTES = 128 << 20
_SHRINK_DELAY_SECONDS = 1.0
"""How long working memory that runs have stopped using is kept, in case they come back to it."""


class WorkerService:
    def __init__(self, command: worker_protocol.Serve, running_table: Descriptor) -> None:
        heap.keep_freed_memory(_KEPT_HEAP_BYTES)
        self.running_table = RunningTable(running_table)
        self._accelerator_lock = threading.RLock() if command.one_run_at_a_time else None
        self.hardware_lock: AbstractContextManager[Any] = self._accelerator_lock or contextlib.nullcontext()
        """Held for every call of a driver on an accelerator: its libraries may be unsafe with two threads."""
        self._max_lanes = command.max_lanes
        self._dispatcher = Dispatcher(command, self.running_table)
        self._lock = self._dispatcher.lock
        self._executors = self._dispatcher.executors
        self._models: dict[int, LoadedModel] = {}
        self._memories: dict[int, dict[int, Mapping]] = {}
        """By client, and then by handle."""
        self._accounts: WeakValueDictionary[int, Account] = WeakValueDictionary()
        self._closed_executors_busy: Counter[str] = Counter()
        """The lane time, by device, of the executors that have been closed."""
        self._demand_changed = threading.Event()
        threading.Thread(target=self._shrink_pools_when_asked, name="shrinker", daemon=True).start()

    def obey(self, command: Message, descriptors: list[Descriptor]) -> Message | Later:
        match command:
            case worker_protocol.Load():
                return lambda: self._load(command, descriptors)
            case worker_protocol.Unload():
                return lambda: self._unload(command)
            case worker_protocol.Attach():
                return lambda: self._attach(command, descriptors)
            case worker_protocol.Move():
                return lambda: self._move(command)
            case worker_protocol.ReportActivity():
                return self._report_activity
            case worker_protocol.Map():
                mapping = Mapping(descriptors[0], command.offset, command.nbytes)
                with self._lock:
                    self._memories.setdefault(command.client, {})[command.memory] = mapping
                return Done()
        with self._lock:
            match command:
                case worker_protocol.Ping():
                    return self._pong()
                case worker_protocol.Unmap():
                    return self._unmap(command)
                case worker_protocol.Detach():
                    return self._detach(command)
                case worker_protocol.Configure():
                    self._dispatcher.configure(command)
                case worker_protocol.AllowInputBytes():
                    self._executors[command.token].allowed_input_bytes = command.input_bytes
        return Done()

    def _load(self, command: worker_protocol.Load, descriptors: list[Descriptor]) -> Message:
        source, exported = sources = sources_of(command.recipe, descriptors)
        with self.hardware_lock, at_home(command.recipe.options.threads):
            driver = driver_for(command.recipe)
            if driver.version != command.version:
                return worker_protocol.Stale()
            program = driver.compile(source, command.recipe.options, exported)
            if program.on_fallback != command.on_fallback:
                program.close()
                return worker_protocol.Stale()
        model = LoadedModel(
            command,
            with_options(program, command.recipe.options),
            (source,) if program.copies_weights else sources,
            lanes=self._max_lanes,
            accelerator_lock=self._accelerator_lock,
            on_demand_changed=self._demand_changed.set,
        )
        try:
            model.join(0).leave()  # This makes and warms up the first instance before any client needs it.
        except BaseException:
            model.close()
            raise
        finally:
            heap.give_back_freed_memory()
        with self._lock:
            self._models[command.model] = model
        return Done()

    def _unload(self, command: worker_protocol.Unload) -> Message:
        with self._lock:
            model = self._models.pop(command.model)
        model.close()
        del model
        heap.give_back_freed_memory()
        return Done()

    def _attach(self, command: worker_protocol.Attach, descriptors: list[Descriptor]) -> Message:
        model = self._models[command.model]
        state = model.state(command.client, command.state, reset=command.reset_state)
        pool = model.join(command.signature, state, high=command.priority == "high")
        with self._lock:
            account = self._accounts.setdefault(command.process, Account())
            executor = WorkerExecutor(command, account, pool, self._memories.setdefault(command.client, {}))
            self._dispatcher.add(executor, descriptors[0] if descriptors else None)
        return Done()

    def _detach(self, command: worker_protocol.Detach) -> Later:
        executor = self._executors[command.token]
        self._dispatcher.remove(executor)
        self._forget_client_if_gone(executor.client)
        leave = self._prepare_to_leave_pool(executor)

        def finish() -> Message:
            try:
                leave()
            finally:
                with self._lock:
                    self._dispatcher.forget(executor)
                    executor.pool.model.closed_executors.add(executor.tally)
                    self._closed_executors_busy[executor.pool.model.device] += executor.tally.busy
            return Done()

        return finish

    def _move(self, command: worker_protocol.Move) -> Message:
        executor = self._executors[command.token]
        new_pool = self._models[command.model].join(executor.pool.index, high=not executor.level)
        with self._lock:
            leave = self._prepare_to_leave_pool(executor)
            executor.pool = new_pool
        leave()
        return Done()

    def _prepare_to_leave_pool(self, executor: WorkerExecutor) -> Callable[[], None]:
        """Needs the lock. Returns the slow part, which must be called without it."""
        pool, idle, all_buffers = executor.pool, executor.when_idle(), executor.drop_buffers()

        def leave() -> None:
            idle.wait()
            pool.retire(all_buffers)
            pool.settle()
            with self._lock:
                others = [other for other in self._executors.values() if other.pool is pool]
            pool.leave(
                max((other.allowed_input_bytes for other in others), default=0), high=not executor.level
            )
            heap.give_back_freed_memory()

        return leave

    def _unmap(self, command: worker_protocol.Unmap) -> Later:
        mapping = self._memories[command.client].pop(command.memory)
        self._forget_client_if_gone(command.client)
        users = []
        for executor in self._executors.values():
            if executor.client == command.client:
                stale = executor.drop_buffers(mapping)
                frames = (executor.run and executor.run.frames) or ()
                in_use = stale or any(frame.source is mapping for frame in frames)
                users.append((executor.when_idle() if in_use else None, executor.pool, stale))

        def finish() -> Message:
            while users:
                idle, pool, stale = users.pop()
                if idle:
                    idle.wait()
                pool.retire(stale)
                pool.settle()  # Also for buffers in this memory that the executor had retired earlier.
            return Done()

        return finish

    def _forget_client_if_gone(self, client: int) -> None:
        if not self._memories[client] and all(
            executor.client != client for executor in self._executors.values()
        ):
            del self._memories[client]

    def _shrink_pools_when_asked(self) -> None:
        self.running_table.enter_command()
        while self._demand_changed.wait():
            time.sleep(_SHRINK_DELAY_SECONDS)
            self._demand_changed.clear()
            if sum(map(_shrink, self._shared_pools())):
                heap.give_back_freed_memory()

    def _shared_pools(self) -> list[InstancePool]:
        with self._lock:
            return [pool for model in self._models.values() for pool in model.shared_pools]

    def _pong(self) -> Message:
        busy = self._closed_executors_busy.copy()
        for executor in self._executors.values():
            busy[executor.pool.model.device] += executor.tally.busy
        return worker_protocol.Pong(
            busy_seconds={device: nanoseconds / 1e9 for device, nanoseconds in busy.items()}
        )

    def _report_activity(self) -> Message:
        clients: dict[int, list[RunTally]] = defaultdict(list)
        with self._lock:
            models = {number: [model.closed_executors] for number, model in self._models.items()}
            for executor in self._executors.values():
                models[executor.pool.model.id].append(executor.tally)
                clients[executor.client].append(executor.tally)
            queued = self._dispatcher.queued
        now = time.monotonic_ns()
        return worker_protocol.Activities(
            models={number: summarise(tallies, now) for number, tallies in models.items()},
            clients={number: summarise(tallies, now) for number, tallies in clients.items()},
            queued=queued,
        )


def _shrink(pool: InstancePool) -> bool:
    """A driver that fails here keeps the instance that it has."""
    try:
        return pool.shrink()
    except Exception as error:
        log.warning("cannot give back a model's working memory: %r", error)
        return False
