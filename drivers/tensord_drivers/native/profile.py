"""Where a model's time goes, layer by layer."""

import statistics
import time
from collections import defaultdict
from contextlib import closing

import msgspec
import numpy as np

from tensord_drivers.interface import ModelSource
from tensord_drivers.native.driver import NativeDriver, NativeProgram
from tensord_drivers.native.values import aligned_bytes
from tensord_shm.specs import CompileOptions, DeviceSettings, Shape

_MIN_RUNS = 3


class Layer(msgspec.Struct, frozen=True, kw_only=True):
    index: int
    """Of the operation in the file."""
    operator: str
    name: str
    """Of its first output."""
    shape: Shape
    macs: int
    """Multiply-adds."""
    seconds: float
    """The median over the runs."""


def profile_layers(
    source: ModelSource, *, threads: int = 1, seconds: float = 1.0, settings: DeviceSettings | None = None
) -> list[Layer]:
    """Run the default signature on random inputs for about `seconds`, in this process.

    An operation that needs no step of its own is left out: a reshape, or a pointwise convolution that is fused
    with the depthwise one after it, which then has the time and multiply-adds of both.
    """
    instruction_set = NativeDriver(settings or DeviceSettings()).instruction_set
    program = NativeProgram(source, instruction_set, CompileOptions(threads=threads))
    with closing(program), closing(program.instantiate(0)) as instance:
        ports = program.signatures[0]
        graph = program.planner.model.subgraphs[program.planner.entries[0].subgraph]
        random = np.random.default_rng(0)
        inputs = [random.integers(-128, 128, port.default_shape).astype(port.dtype) for port in ports.inputs]
        binding = instance.join(inputs, [aligned_bytes(0)] * len(ports.outputs))
        runs: list[list[float]] = []
        end = time.monotonic() + seconds
        while len(runs) < _MIN_RUNS or time.monotonic() < end:
            runs.append(binding.job.run_timed())

        positions = defaultdict(list)
        for position, step in enumerate(binding.plan.steps):
            positions[step.operation].append(position)
        layers = []
        for index, steps in positions.items() if graph.operations else ():
            output = graph.tensors[graph.operations[index].outputs[0]]
            layers.append(
                Layer(
                    index=index,
                    operator=graph.operations[index].op,
                    name=output.name,
                    shape=output.default_shape or output.shape,
                    macs=sum(binding.plan.steps[position].macs for position in steps),
                    seconds=statistics.median(sum(run[position] for position in steps) for run in runs),
                )
            )
        return layers
