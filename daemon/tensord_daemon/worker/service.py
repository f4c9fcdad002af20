"""The worker's control path: keeps its models, memory and executors as the supervisor orders.

Orders take effect in the order they arrive. A method that has to wait, for a runtime or for a run to end,
returns the rest of its work as a function, which gets a thread of its own.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from weakref import WeakValueDictionary

from tensord_daemon import orders
from tensord_daemon.board import Board
from tensord_daemon.worker.activity import Tally, summarise
from tensord_daemon.worker.devices import open_for, sources_of
from tensord_daemon.worker.dispatcher import Dispatcher
from tensord_daemon.worker.instances import LoadedModel, Pool
from tensord_daemon.worker.mapping import Mapping
from tensord_daemon.worker.plan import Plan
from tensord_daemon.worker.scheduler import Account
from tensord_daemon.worker.seat import Seat
from tensord_shm.control import Done
from tensord_shm.framing import Message
from tensord_shm.memory import Descriptor

Later = Callable[[], Message]


class Service:
    def __init__(self, order: orders.Serve, board: Descriptor) -> None:
        self.gate = threading.Lock() if order.one_run_at_a_time else None
        self._max_lanes = order.max_lanes
        self._dispatcher = Dispatcher(order, Board(board))
        self._lock = self._dispatcher.lock
        self._seats = self._dispatcher.seats
        self._models: dict[int, LoadedModel] = {}
        self._sources: dict[int, object] = {}
        self._memories: dict[int, dict[int, Mapping]] = {}
        self._accounts: WeakValueDictionary[int, Account] = WeakValueDictionary()
        self._departed_busy: Counter[str] = Counter()

    def obey(self, order: Message, descriptors: list[Descriptor]) -> Message | Later:
        match order:
            case orders.Load():
                return lambda: self._load(order, descriptors)
            case orders.Unload():
                return lambda: self._unload(order)
            case orders.Attach():
                return lambda: self._attach(order, descriptors)
            case orders.Move():
                return lambda: self._move(order)
            case orders.Report():
                return self._report
            case orders.Map():
                mapping = Mapping(descriptors[0], order.offset, order.nbytes)
                with self._lock:
                    self._memories.setdefault(order.client, {})[order.memory] = mapping
                return Done()
        with self._lock:
            match order:
                case orders.Ping():
                    return self._pong()
                case orders.Unmap():
                    return self._unmap(order)
                case orders.Detach():
                    return self._detach(order)
                case orders.Tune():
                    self._dispatcher.tune(order)
                case orders.Admit():
                    self._seats[order.token].input_bytes = order.input_bytes
        return Done()

    def _load(self, order: orders.Load, descriptors: list[Descriptor]) -> Message:
        driver = open_for(order.recipe)
        if driver.version != order.version:
            return orders.Stale()
        source, exported = sources = sources_of(order.recipe, descriptors)
        program = driver.compile(source, order.recipe.options, exported)
        if program.on_fallback != order.on_fallback:
            program.close()
            return orders.Stale()
        model = LoadedModel(order, program, self.gate, self._max_lanes)
        try:
            model.join(0).leave()  # Ready means warm.
        except BaseException:
            model.close()
            raise
        with self._lock:
            self._models[order.model] = model
            self._sources[order.model] = sources
        return Done()

    def _unload(self, order: orders.Unload) -> Message:
        with self._lock:
            model = self._models.pop(order.model)
        with model.gate:
            model.close()
        del self._sources[order.model]
        return Done()

    def _attach(self, order: orders.Attach, descriptors: list[Descriptor]) -> Message:
        burst = descriptors[0] if descriptors else None
        pool = self._models[order.model].join(order.signature)
        with self._lock:
            account = self._accounts.setdefault(order.process, Account())
            self._dispatcher.add(
                Seat(order, account, pool, self._memories.setdefault(order.client, {}), burst)
            )
        return Done()

    def _detach(self, order: orders.Detach) -> Later:
        seat = self._seats[order.token]
        self._dispatcher.remove(seat)
        self._tidy(seat.client)
        idle = seat.when_idle()
        plans = list(seat.plans.values())
        seat.plans.clear()

        def finish() -> Message:
            self._leave(seat.pool, plans, idle)
            with self._lock:
                self._dispatcher.forget(seat)
                seat.pool.model.departed.add(seat.tally)
                self._departed_busy[seat.pool.model.device] += seat.tally.busy
            return Done()

        return finish

    def _move(self, order: orders.Move) -> Message:
        seat = self._seats[order.token]
        new = self._models[order.model].join(seat.pool.index)
        with self._lock:
            old, seat.pool = seat.pool, new
            idle = seat.when_idle()
            plans = list(seat.plans.values())
            seat.plans.clear()
        self._leave(old, plans, idle)
        return Done()

    def _leave(self, pool: Pool, plans: list[Plan], idle: threading.Event) -> None:
        idle.wait()
        for forgotten in pool.forget(plans):
            forgotten.wait()
        pool.leave()

    def _unmap(self, order: orders.Unmap) -> Later:
        mapping = self._memories[order.client].pop(order.memory)
        self._tidy(order.client)
        waits = []
        for seat in self._seats.values():
            if seat.client == order.client:
                stale = [ports for ports, plan in seat.plans.items() if mapping in plan.mappings]
                if stale or any(frame.source is mapping for frame in seat.frames or ()):
                    waits.append((seat.when_idle(), seat.pool, [seat.plans.pop(ports) for ports in stale]))

        def finish() -> Message:
            while waits:
                idle, pool, plans = waits.pop()
                idle.wait()
                for forgotten in pool.forget(plans):
                    forgotten.wait()
            return Done()

        return finish

    def _tidy(self, client: int) -> None:
        if not self._memories[client] and all(seat.client != client for seat in self._seats.values()):
            del self._memories[client]

    def _pong(self) -> Message:
        busy = self._departed_busy.copy()
        for seat in self._seats.values():
            busy[seat.pool.model.device] += seat.tally.busy
        return orders.Pong(busy_seconds={device: nanoseconds / 1e9 for device, nanoseconds in busy.items()})

    def _report(self) -> Message:
        clients: dict[int, list[Tally]] = defaultdict(list)
        with self._lock:
            models = {number: [model.departed] for number, model in self._models.items()}
            for seat in self._seats.values():
                models[seat.pool.model.id].append(seat.tally)
                clients[seat.client].append(seat.tally)
            queued = self._dispatcher.queued
        now = time.monotonic_ns()
        return orders.Activities(
            models={number: summarise(tallies, now) for number, tallies in models.items()},
            clients={number: summarise(tallies, now) for number, tallies in clients.items()},
            queued=queued,
        )
