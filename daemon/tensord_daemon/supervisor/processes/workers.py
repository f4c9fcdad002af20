"""All workers, and the one thread budget that those on the CPU share."""

import asyncio
from collections.abc import Iterator

from tensord_daemon.supervisor.processes.worker import Worker, WorkerContext
from tensord_daemon.supervisor.tasks import spawn

CPU = "cpu"
_ACCELERATOR_LANES = 2
"""One preprocesses while the other has the device."""


class Workers:
    def __init__(self, context: WorkerContext, threads: int) -> None:
        self.context = context
        self.threads = threads
        self._shared: dict[str, Worker] = {}
        self._isolated: list[Worker] = []

    def __iter__(self) -> Iterator[Worker]:
        return iter([*self._shared.values(), *self._isolated])

    def of(self, hardware: str) -> Worker:
        if hardware not in self._shared:
            lanes = self.threads if hardware == CPU else _ACCELERATOR_LANES
            self._shared[hardware] = Worker(hardware, self.context, lanes, accelerator=hardware != CPU)
        return self._shared[hardware]

    def isolated(self, model: str, hardware: str, lanes: int) -> Worker:
        """The worker of a served model. Its versions share it, so that executors can move between them."""
        name = f"{hardware}:{model}"
        lanes = min(lanes, self.threads) if hardware == CPU else _ACCELERATOR_LANES
        for worker in self._isolated:
            if (worker.name, worker.max_lanes) == (name, lanes):
                return worker
        self._isolated.append(Worker(name, self.context, lanes, accelerator=hardware != CPU))
        self.configure()
        return self._isolated[-1]

    def dismiss(self, worker: Worker) -> None:
        """Call when its last model has gone. Only an isolated worker ends."""
        if worker in self._isolated:
            self._isolated.remove(worker)
            self.configure()
            spawn(worker.stop())

    def configure(self) -> None:
        """Give the shared CPU worker the lanes that isolated ones leave, and all of them the present settings."""
        taken = sum(worker.max_lanes for worker in self._isolated if not worker.accelerator)
        for worker in self:
            worker.configure(max(self.threads - taken, 1) if worker.name == CPU else None)

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self))
