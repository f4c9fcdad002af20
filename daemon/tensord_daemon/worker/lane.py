"""What a thread does with a run, outside the dispatcher's lock: preprocess, call the driver, deliver."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from itertools import accumulate
from time import monotonic_ns

from tensord_daemon.running_table import EXECUTOR, MAY_COMPILE, MODEL, SEVERAL_EXECUTORS, SINCE
from tensord_daemon.worker.buffers import RunBuffers
from tensord_daemon.worker.instances import ManagedInstance
from tensord_daemon.worker.outcome import CANCELLED, EXPIRED, Outcome, deliver, failed
from tensord_daemon.worker.pools import InstancePool, LoadedModel
from tensord_daemon.worker.run_request import RunRequest
from tensord_native.frames import Converter
from tensord_shm.errors import DeviceUnavailableError, Error, InvalidArgumentError, RunFailedError
from tensord_shm.specs import Shape

log = logging.getLogger(__name__)


class Lane:
    """Belongs to one thread."""

    def __init__(self, row: memoryview) -> None:
        """`row` is the thread's in the running table."""
        self.device_lost: DeviceUnavailableError | None = None
        self.waited = 0
        """Nanoseconds spent waiting for an accelerator, for the dispatcher to read and reset."""
        self.thread = threading.get_native_id()
        self.current: RunRequest | None = None
        """The run that it executes, or the first of a batch. The dispatcher sets it."""
        self._row = row
        self._converter = Converter()

    def execute(self, batch: list[RunRequest]) -> None:
        """Give each run its outcome. If a batch fails, each goes alone, so that none fails for another."""
        if len(batch) > 1:
            try:
                self._execute_merged(batch)
                return
            except Exception as error:
                log.warning("runs could not be merged and go one by one: %s", error)
        for run in batch:
            try:
                if run.collects is not None:
                    run.outcome = deliver(run.collects, run.buffers, run.pool.signature)
                elif run.dma_bufs or run.pool.model.accelerator_lock:
                    with self._prepared(run), self._holding_hardware(run.pool.model):
                        run.outcome = _dropped_late(run) or self._call_driver(run)
                elif run.frames:
                    self._convert_frames(run)
                    run.outcome = _dropped_late(run) or self._call_driver(run)
                else:
                    run.outcome = self._call_driver(run)
            except Exception as error:
                run.outcome = self._failure(error)

    def _execute_merged(self, batch: list[RunRequest]) -> None:
        pool = batch[0].pool
        with contextlib.ExitStack() as stack:
            for run in batch:
                stack.enter_context(self._prepared(run))
            stack.enter_context(self._holding_hardware(pool.model))
            dropped = [_dropped_late(run) for run in batch]
            kept = [run.buffers for run, outcome in zip(batch, dropped, strict=True) if not outcome]
            merged = iter(self._call_driver_merged(pool, kept) if kept else ())
            for run, outcome in zip(batch, dropped, strict=True):
                run.outcome = outcome or next(merged)

    def _call_driver(self, run: RunRequest) -> Outcome:
        pool, buffers, row = run.pool, run.buffers, self._row
        instance = pool.take(buffers.input_bytes)
        row[MODEL] = pool.model.id
        row[EXECUTOR] = run.executor_number
        if pool.model.accelerator_lock:
            row[MAY_COMPILE] = instance.meets(tuple(region.shape for region in buffers.inputs))
        row[SINCE] = monotonic_ns()
        try:
            return instance.run(buffers)
        finally:
            row[SINCE] = 0
            pool.idle.append(instance)

    def _call_driver_merged(self, pool: InstancePool, all_buffers: list[RunBuffers]) -> list[Outcome]:
        row = self._row
        instance = pool.take(max(buffers.input_bytes for buffers in all_buffers))
        row[MODEL] = pool.model.id
        row[EXECUTOR] = SEVERAL_EXECUTORS
        if pool.model.accelerator_lock:
            row[MAY_COMPILE] = instance.meets(_merged_shapes(all_buffers))
        row[SINCE] = monotonic_ns()
        try:
            return _run_merged(instance, all_buffers)
        finally:
            row[SINCE] = 0
            pool.idle.append(instance)

    @contextlib.contextmanager
    def _holding_hardware(self, model: LoadedModel) -> Iterator[None]:
        arrived = monotonic_ns()
        with model.hardware_lock:
            self.waited += monotonic_ns() - arrived
            yield

    @contextlib.contextmanager
    def _prepared(self, run: RunRequest) -> Iterator[None]:
        """Within the block the inputs hold the run's frames, and the CPU owns any dma-buf."""
        for mapping in run.dma_bufs:
            mapping.sync(end=False)
        try:
            self._convert_frames(run)
            yield
        finally:
            for mapping in run.dma_bufs:
                mapping.sync(end=True)

    def _convert_frames(self, run: RunRequest) -> None:
        for frame in run.frames:
            source, target = frame.source, run.buffers.inputs[frame.port]
            try:
                self._converter.convert(
                    frame.record, source.address, source.nbytes, target.address, target.nbytes
                )
            except ValueError as error:
                raise InvalidArgumentError(f"cannot convert the frame: {error}") from None

    def _failure(self, error: Exception) -> Outcome:
        if isinstance(error, DeviceUnavailableError):
            self.device_lost = error
        if isinstance(error, Error):
            return failed(error)
        log.warning("a driver raised %r", error, exc_info=error)
        return failed(RunFailedError(f"the run failed in the driver: {error!r}"))


def _dropped_late(run: RunRequest) -> Outcome | None:
    """A run that the scheduler has started can still be dropped, after preprocessing or waiting for an accelerator."""
    return CANCELLED if run.cancelled else EXPIRED if monotonic_ns() >= run.deadline else None


def _merged_shapes(all_buffers: list[RunBuffers]) -> tuple[Shape, ...]:
    rows = sum(buffers.inputs[0].shape[0] for buffers in all_buffers)
    return tuple((rows, *region.shape[1:]) for region in all_buffers[0].inputs)


def _run_merged(instance: ManagedInstance, all_buffers: list[RunBuffers]) -> list[Outcome]:
    """Stack the inputs' rows, run once, and give each run its own rows of the outputs."""
    signature = instance.signature
    row_counts = [buffers.inputs[0].shape[0] for buffers in all_buffers]
    total = sum(row_counts)
    merged = instance.merged_buffers(
        _merged_shapes(all_buffers),
        [sum(buffers.outputs[n].nbytes for buffers in all_buffers) for n in range(len(signature.outputs))],
    )
    rows = [slice(end - count, end) for end, count in zip(accumulate(row_counts), row_counts, strict=True)]
    for buffers, own_rows in zip(all_buffers, rows, strict=True):
        for stacked, region in zip(merged.inputs, buffers.inputs, strict=True):
            stacked.array[own_rows] = region.array

    with instance.results(merged) as results:
        if any(result.shape[:1] != (total,) for result in results):
            raise RunFailedError("an output does not have one row for each row of the inputs")
        outcomes = []
        for buffers, own_rows in zip(all_buffers, rows, strict=True):
            outcome = deliver([result[own_rows] for result in results], buffers, signature)
            outcome.copies += len(buffers.inputs)
            outcomes.append(outcome)
        return outcomes
