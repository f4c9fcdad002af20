"""Runs a model in this process, through the drivers and the vision library, exactly as the daemon would."""

import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord._answers import RunArrays, fitting
from tensord._answers.reader import AnswerReader
from tensord_daemon.quantize.formats.interface import Arrays
from tensord_daemon.worker.buffers import RunBuffers, private_buffers
from tensord_daemon.worker.devices import driver_class
from tensord_daemon.worker.instances import ManagedInstance
from tensord_daemon.worker.meaning.settling import settle
from tensord_daemon.worker.meaning.studying import study
from tensord_daemon.worker.trials.samples import answer
from tensord_drivers import Driver, ModelSource
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import CompileOptions, DeviceSettings

_TIMING_SECONDS = 1.0
_FEWEST_ROUNDS = 5


@functools.cache
def open_driver(name: str) -> Driver:
    return driver_class(name)(DeviceSettings())


class SampleRunner:
    """A model's first signature, on one thread."""

    def __init__(self, device: str, source: ModelSource, statement: Statement) -> None:
        self._source = source  # The program reads it for as long as it lives.
        self._program = open_driver(device).compile(source, CompileOptions(), None)
        self._instance = ManagedInstance(self._program, 0, shared=False)
        self._buffers: RunBuffers | None = None
        self.signature = self._program.signatures[0]
        self.stateful = self._program.stateful
        facts = study(self._program, source, functools.partial(answer, self._instance))
        settled = settle(facts, statement, Statement())
        self.metadata, self.head, self.picture = settled.metadata, settled.head, facts.picture
        self.reader = AnswerReader(self.signature.outputs, self.head, ())

    def outputs(self, inputs: Arrays) -> list[NDArray[Any]]:
        with self._instance.results(self._holding(inputs)) as results:
            return [np.array(result) for result in results]

    def as_run(self, inputs: Arrays, outputs: Arrays) -> RunArrays:
        """For the reader. Its answers are in the input's pixels."""
        if self.picture is None:
            return RunArrays(outputs, None)
        shape = inputs[self.signature.inputs.index(self.picture.port)].shape
        return RunArrays(outputs, fitting.image_of(self.picture.port, shape))

    def seconds(self, inputs: Arrays) -> float:
        buffers = self._holding(inputs)
        start = time.thread_time()  # Unlike the clock on the wall, it leaves out what other programs take.
        self._instance.run(buffers)
        return time.thread_time() - start

    def close(self) -> None:
        self._instance.close()
        self._program.close()

    def _holding(self, inputs: Arrays) -> RunBuffers:
        shapes = [array.shape for array in inputs]
        if self._buffers is None or shapes != [region.shape for region in self._buffers.inputs]:
            self._instance.retire([self._buffers] if self._buffers else [])
            self._buffers = private_buffers(self.signature, shapes)
        for target, array in zip(self._buffers.inputs, inputs, strict=True):
            target.array[...] = array
        return self._buffers


def median_milliseconds(runners: Sequence[SampleRunner], inputs: Arrays) -> list[float]:
    """The runners take turns, so that a board that heats up slows them all."""
    rounds: list[list[float]] = []
    end = time.monotonic() + _TIMING_SECONDS
    while len(rounds) < _FEWEST_ROUNDS or time.monotonic() < end:
        rounds.append([runner.seconds(inputs) for runner in runners])
    return [1e3 * statistics.median(laps) for laps in zip(*rounds, strict=True)]
