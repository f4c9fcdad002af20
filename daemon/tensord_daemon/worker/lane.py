"""What a thread does with a run, outside the dispatcher's lock: preprocess, call the driver, deliver."""

import contextlib
import logging
from collections.abc import Iterator
from time import monotonic_ns

import msgspec
import numpy as np

from tensord_daemon.worker.buffers import RunBuffers, private_plan
from tensord_daemon.worker.executor import Executor
from tensord_daemon.worker.instances import LoadedModel, Outcome, Slot, deliver
from tensord_native.frames import Converter
from tensord_shm.errors import (
    DeadlineExceededError,
    DeviceUnavailableError,
    Error,
    InvalidArgumentError,
    RunCancelledError,
    RunFailedError,
)
from tensord_shm.protocol import runs
from tensord_shm.protocol.control import Failure

log = logging.getLogger(__name__)

_STAGING_PLANS = 16


def failed(error: Error, *, dropped: bool = False) -> Outcome:
    return Outcome(runs.FAILED, msgspec.json.encode(Failure.of(error)), dropped=dropped)


EXPIRED = failed(
    DeadlineExceededError("the deadline passed while the run was waiting; it was not executed"), dropped=True
)
CANCELLED = failed(RunCancelledError("the run was cancelled before it started"), dropped=True)


class Lane:
    """Belongs to one thread."""

    def __init__(self, board_row: memoryview) -> None:
        self.device_lost: DeviceUnavailableError | None = None
        self.waited = 0
        """Nanoseconds at the gate of an accelerator, for the dispatcher to take."""
        self._row = board_row
        self._converter = Converter()

    def run(self, executor: Executor) -> Outcome:
        plan, pool = executor.plan, executor.run_pool
        assert plan is not None
        try:
            if executor.collecting:
                assert executor.held is not None
                return deliver(executor.held, plan, pool.signature)
            if executor.frames or plan.dma_bufs or pool.model.gated:
                with self._prepared(executor), self._through_gate(pool.model):
                    return _too_late(executor) or self._call(executor, plan)
            return self._call(executor, plan)
        except Exception as error:
            return self._failure(error)

    def run_merged(self, batch: list[Executor]) -> list[Outcome]:
        """Run all as one. If that fails, run each alone, so that nobody fails for another's input."""
        pool = batch[0].run_pool
        try:
            with contextlib.ExitStack() as stack:
                for executor in batch:
                    stack.enter_context(self._prepared(executor))
                stack.enter_context(self._through_gate(pool.model))
                late = [_too_late(executor) for executor in batch]
                plans = [
                    executor.plan
                    for executor, outcome in zip(batch, late, strict=True)
                    if executor.plan and not outcome
                ]
                slot = pool.idle.pop()
                stack.callback(pool.idle.append, slot)
                self._row[0] = pool.model.id
                self._row[1] = monotonic_ns()
                stack.callback(self._row.__setitem__, 1, 0)
                merged = iter(_merge(slot, plans) if plans else ())
                return [outcome or next(merged) for outcome in late]
        except Exception as error:
            log.warning("runs could not be merged and go one by one: %s", error)
            return [self.run(executor) for executor in batch]

    def _call(self, executor: Executor, plan: RunBuffers) -> Outcome:
        pool, row = executor.run_pool, self._row
        slot = pool.idle.pop()
        row[0] = pool.model.id
        row[1] = monotonic_ns()
        try:
            return slot.run(plan)
        finally:
            row[1] = 0
            pool.idle.append(slot)

    @contextlib.contextmanager
    def _through_gate(self, model: LoadedModel) -> Iterator[None]:
        arrived = monotonic_ns()
        with model.gate:
            self.waited += monotonic_ns() - arrived
            yield

    @contextlib.contextmanager
    def _prepared(self, executor: Executor) -> Iterator[None]:
        """The inputs hold the frames, and the CPU owns any dma-buf."""
        assert executor.plan is not None
        frames = executor.frames or ()
        dma_bufs = {*executor.plan.dma_bufs, *(frame.source for frame in frames if frame.source.dma_buf)}
        for mapping in dma_bufs:
            mapping.sync(end=False)
        try:
            for record, source, target in frames:
                try:
                    self._converter.convert(
                        record, source.address, source.nbytes, target.ctypes.data, target.nbytes
                    )
                except ValueError as error:
                    raise InvalidArgumentError(f"cannot convert the frame: {error}") from None
            yield
        finally:
            for mapping in dma_bufs:
                mapping.sync(end=True)

    def _failure(self, error: Exception) -> Outcome:
        if isinstance(error, DeviceUnavailableError):
            self.device_lost = error
        if isinstance(error, Error):
            return failed(error)
        log.warning("a driver raised %r", error, exc_info=error)
        return failed(RunFailedError(f"the run failed in the driver: {error!r}"))


def _too_late(executor: Executor) -> Outcome | None:
    """Preprocessing, and waiting for an accelerator, come after the scheduler has started a run."""
    return CANCELLED if executor.cancelled else EXPIRED if monotonic_ns() >= executor.deadline else None


def _merge(slot: Slot, plans: list[RunBuffers]) -> list[Outcome]:
    signature = slot.signature
    rows = [plan.inputs[0].shape[0] for plan in plans]
    total = sum(rows)
    shapes = tuple((total, *array.shape[1:]) for array in plans[0].inputs)
    if shapes not in slot.staging:
        if len(slot.staging) >= _STAGING_PLANS:
            slot.forget([slot.staging.pop(next(iter(slot.staging)))])
        room = [sum(plan.outputs[index].nbytes for plan in plans) for index in range(len(signature.outputs))]
        slot.staging[shapes] = private_plan(signature, shapes, room)
    staging = slot.staging[shapes]
    for index, merged in enumerate(staging.inputs):
        np.concatenate([plan.inputs[index] for plan in plans], out=merged)

    with slot.results(staging) as results:
        if any(result.shape[:1] != (total,) for result in results):
            raise RunFailedError("an output does not have one row for each row of the inputs")
        outcomes = []
        start = 0
        for plan, count in zip(plans, rows, strict=True):
            outcome = deliver([result[start : start + count] for result in results], plan, signature)
            outcome.copies += len(plan.inputs)
            outcomes.append(outcome)
            start += count
        return outcomes
