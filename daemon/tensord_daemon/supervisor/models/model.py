"""The supervisor's record of one compiled model."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field

from tensord_daemon import worker_protocol
from tensord_daemon.supervisor.blame import ModelIdentity
from tensord_daemon.supervisor.budgets import Charge
from tensord_daemon.supervisor.models.sources import ReceivedModel
from tensord_daemon.supervisor.models.trials import Tried
from tensord_daemon.supervisor.processes.worker import Worker
from tensord_shm import memory
from tensord_shm.protocol.control import Compiled
from tensord_shm.protocol.metadata import Settled
from tensord_shm.specs import Cost, ModelConfig, Shape


@dataclass(eq=False)
class StoredModel:
    id: int
    identity: ModelIdentity
    source: ReceivedModel
    config: ModelConfig
    """With the device that was chosen."""
    tried: Tried
    worker: Worker
    merging_obstacle: str
    """Why its runs are not merged although `batch_size` asks for that, or ""."""
    keys: list[Hashable] = field(default_factory=list)
    """Under which the store finds it."""
    holders: int = 0
    executors: int = 0
    charge: Charge = field(default_factory=Charge)
    load_error: str = ""
    """Why its worker could not load it last time."""
    was_loaded: bool = False
    """In any process of its worker."""
    costs: dict[tuple[int, tuple[Shape, ...]], Cost] = field(default_factory=dict)
    """The latest that were asked for, by signature and input shapes."""
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_loaded(self) -> bool:
        load = self.worker.process.loads.get(self.id) if self.worker.process else None
        return load is not None and load.done()

    @property
    def report(self) -> worker_protocol.TrialReport:
        return self.tried.report

    @property
    def num_workers(self) -> int:
        return self.config.num_workers or self.worker.max_lanes

    @property
    def instances(self) -> int:
        """How many a signature without state can have."""
        return 1 if self.worker.accelerator else min(self.num_workers, self.worker.max_lanes)

    @property
    def memory_bytes(self) -> int:
        """The files in RAM, the weights and the shared instances. An instance with state is its executor's."""
        source, exported = self.source.files.file, self.tried.exported
        files = source.size() if memory.is_in_ram(source) else 0
        if exported and not self.report.copies_weights:
            files += exported.size()
        working = sum(cost.working_bytes for cost in self.report.costs) * self.batch_size
        return files + self.report.weight_bytes + (0 if self.report.stateful else working * self.instances)

    @property
    def batch_size(self) -> int:
        return 1 if self.merging_obstacle else self.config.batch_size

    def describe(self, settled: Settled) -> Compiled:
        report = self.report
        warnings = [*report.warnings, *settled.warnings]
        if self.merging_obstacle:
            warnings.append(f"batch_size has no effect: {self.merging_obstacle}")
        if self.num_workers > self.worker.max_lanes:
            warnings.append(
                f"num_workers is {self.num_workers}, but the device has {self.worker.max_lanes} lanes"
            )
        return Compiled(
            config=self.config,
            parts=self.source.files.parts,
            signatures=report.signatures,
            metadata=settled.metadata,
            stateful=report.stateful,
            backend=report.backend,
            weight_bytes=report.weight_bytes,
            warnings=tuple(warnings),
            origins=settled.origins,
            head=settled.head,
            statement=settled.statement,
        )
