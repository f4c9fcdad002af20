"""The worker's control path: keeps its models, memory and executors as the supervisor commands.

Commands take effect in the order they arrive. A method that has to wait, for a runtime or for a run to end,
returns the rest of its work as a function, which gets a thread of its own.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from weakref import WeakValueDictionary

from tensord_daemon import worker_protocol
from tensord_daemon.running_table import RunningTable
from tensord_daemon.worker.activity import Tally, summarise
from tensord_daemon.worker.buffers import RunBuffers
from tensord_daemon.worker.devices import open_for, sources_of
from tensord_daemon.worker.dispatcher import Dispatcher
from tensord_daemon.worker.executor import Executor
from tensord_daemon.worker.instances import LoadedModel, Pool
from tensord_daemon.worker.mapping import Mapping
from tensord_daemon.worker.scheduler import Account
from tensord_shm.memory import Descriptor
from tensord_shm.protocol.control import Done
from tensord_shm.protocol.framing import Message

Later = Callable[[], Message]


class Service:
    def __init__(self, command: worker_protocol.Serve, running_table: Descriptor) -> None:
        self.gate = threading.Lock() if command.one_run_at_a_time else None
        self._max_lanes = command.max_lanes
        self._dispatcher = Dispatcher(command, RunningTable(running_table))
        self._lock = self._dispatcher.lock
        self._executors = self._dispatcher.executors
        self._models: dict[int, LoadedModel] = {}
        self._sources: dict[int, object] = {}
        self._memories: dict[int, dict[int, Mapping]] = {}
        self._accounts: WeakValueDictionary[int, Account] = WeakValueDictionary()
        self._departed_busy: Counter[str] = Counter()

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
                return self._report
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
                    self._dispatcher.tune(command)
                case worker_protocol.AllowInputBytes():
                    self._executors[command.token].input_bytes = command.input_bytes
        return Done()

    def _load(self, command: worker_protocol.Load, descriptors: list[Descriptor]) -> Message:
        driver = open_for(command.recipe)
        if driver.version != command.version:
            return worker_protocol.Stale()
        source, exported = sources = sources_of(command.recipe, descriptors)
        program = driver.compile(source, command.recipe.options, exported)
        if program.on_fallback != command.on_fallback:
            program.close()
            return worker_protocol.Stale()
        model = LoadedModel(command, program, self.gate, self._max_lanes)
        try:
            model.join(0).leave()  # Ready means warm.
        except BaseException:
            model.close()
            raise
        with self._lock:
            self._models[command.model] = model
            self._sources[command.model] = sources
        return Done()

    def _unload(self, command: worker_protocol.Unload) -> Message:
        with self._lock:
            model = self._models.pop(command.model)
        with model.gate:
            model.close()
        del self._sources[command.model]
        return Done()

    def _attach(self, command: worker_protocol.Attach, descriptors: list[Descriptor]) -> Message:
        burst = descriptors[0] if descriptors else None
        pool = self._models[command.model].join(command.signature)
        with self._lock:
            account = self._accounts.setdefault(command.process, Account())
            self._dispatcher.add(
                Executor(command, account, pool, self._memories.setdefault(command.client, {}), burst)
            )
        return Done()

    def _detach(self, command: worker_protocol.Detach) -> Later:
        executor = self._executors[command.token]
        self._dispatcher.remove(executor)
        self._tidy(executor.client)
        idle = executor.when_idle()
        plans = list(executor.plans.values())
        executor.plans.clear()

        def finish() -> Message:
            self._leave(executor.pool, plans, idle)
            with self._lock:
                self._dispatcher.forget(executor)
                executor.pool.model.departed.add(executor.tally)
                self._departed_busy[executor.pool.model.device] += executor.tally.busy
            return Done()

        return finish

    def _move(self, command: worker_protocol.Move) -> Message:
        executor = self._executors[command.token]
        new = self._models[command.model].join(executor.pool.index)
        with self._lock:
            old, executor.pool = executor.pool, new
            idle = executor.when_idle()
            plans = list(executor.plans.values())
            executor.plans.clear()
        self._leave(old, plans, idle)
        return Done()

    def _leave(self, pool: Pool, plans: list[RunBuffers], idle: threading.Event) -> None:
        idle.wait()
        for forgotten in pool.forget(plans):
            forgotten.wait()
        pool.leave()

    def _unmap(self, command: worker_protocol.Unmap) -> Later:
        mapping = self._memories[command.client].pop(command.memory)
        self._tidy(command.client)
        waits = []
        for executor in self._executors.values():
            if executor.client == command.client:
                stale = [ports for ports, plan in executor.plans.items() if mapping in plan.mappings]
                if stale or any(frame.source is mapping for frame in executor.frames or ()):
                    waits.append(
                        (executor.when_idle(), executor.pool, [executor.plans.pop(ports) for ports in stale])
                    )

        def finish() -> Message:
            while waits:
                idle, pool, plans = waits.pop()
                idle.wait()
                for forgotten in pool.forget(plans):
                    forgotten.wait()
            return Done()

        return finish

    def _tidy(self, client: int) -> None:
        if not self._memories[client] and all(
            executor.client != client for executor in self._executors.values()
        ):
            del self._memories[client]

    def _pong(self) -> Message:
        busy = self._departed_busy.copy()
        for executor in self._executors.values():
            busy[executor.pool.model.device] += executor.tally.busy
        return worker_protocol.Pong(
            busy_seconds={device: nanoseconds / 1e9 for device, nanoseconds in busy.items()}
        )

    def _report(self) -> Message:
        clients: dict[int, list[Tally]] = defaultdict(list)
        with self._lock:
            models = {number: [model.departed] for number, model in self._models.items()}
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
