"""Where a model's time goes, layer by layer."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import closing

import msgspec
import numpy as np

from tensord_drivers.interface import ModelSource
from tensord_drivers.runtimes.native.instance import NativeInstance
from tensord_drivers.runtimes.native.planner import Planner
from tensord_drivers.runtimes.native.reading import recognizes
from tensord_drivers.runtimes.native.steps.values import aligned_bytes
from tensord_native import engine
from tensord_shm.errors import InvalidArgumentError, UnsupportedModelError
from tensord_shm.specs import Shape

_MIN_RUNS, _KEPT_RUNS = 3, 10_000


class LayerProfile(msgspec.Struct, frozen=True, kw_only=True):
    index: int
    """Of the operation in the file."""
    operator: str
    name: str
    """Of its first output."""
    shape: Shape
    macs: int
    """Multiply-adds."""
    median_ms: float


def _checked_planner(model: memoryview, threads: int, shapes: Mapping[str, Shape]) -> Planner:
    if not recognizes(ModelSource("", model, "")):
        raise UnsupportedModelError(
            "layers are timed on the native engine, which reads only TFLite and ONNX files"
        )
    planner = Planner(model, engine.instruction_sets()[0], threads, shapes=shapes)
    planner.check()
    return planner


def _input_shapes(planner: Planner, wanted: Mapping[str, Shape]) -> dict[str, Shape]:
    entry = planner.model.entry_points[0]
    graph = planner.subgraphs[entry.subgraph]
    usual = {
        name: graph.tensors[i].usual_shape for name, i in zip(entry.input_names, graph.inputs, strict=False)
    }
    for name, shape in wanted.items():
        if usual.get(name) != shape:
            raise InvalidArgumentError(
                f"the model takes no input {name!r} of shape {shape}; it takes {usual}"
            )
    return usual


def input_shapes(model: memoryview, wanted: Mapping[str, Shape]) -> dict[str, Shape]:
    """Those that `profile_layers` times when it is given these."""
    return _input_shapes(_checked_planner(model, 1, wanted), wanted)


def profile_layers(
    model: memoryview, *, threads: int, seconds: float, shapes: Mapping[str, Shape] | None = None
) -> list[LayerProfile]:
    """Run the default signature on random inputs for about `seconds`, in this process.

    An operation that needs no step of its own is left out: a reshape, or a pointwise convolution that is fused
    with the depthwise one after it, which then has the time and multiply-adds of both.
    """
    planner = _checked_planner(model, threads, shapes or {})
    entry = planner.model.entry_points[0]
    subgraph = entry.subgraph
    graph = planner.subgraphs[subgraph]
    plan = planner.plan(subgraph, list(_input_shapes(planner, shapes or {}).values()))

    random = np.random.default_rng(0)
    inputs = [
        random.integers(-128, 128, x.shape).astype(x.dtype) for x in plan.inputs[: len(entry.input_names)]
    ]
    outputs = [aligned_bytes(y.buffer.nbytes) for y in plan.outputs[: len(entry.output_names)]]
    runs: deque[list[float]] = deque(maxlen=_KEPT_RUNS)
    with closing(NativeInstance(planner, 0)) as instance:
        binding = instance.join(inputs, outputs)
        end = time.monotonic() + seconds
        while len(runs) < _MIN_RUNS or time.monotonic() < end:
            runs.append(binding.job.run_timed())
    milliseconds = 1e3 * np.array(runs)

    positions = defaultdict(list)
    for position, step in enumerate(plan.steps):
        positions[step.operation].append(position)
    layers = []
    for index, steps in positions.items() if graph.operations else ():
        operation = graph.operations[index]
        output = graph.tensors[operation.outputs[0]]
        layers.append(
            LayerProfile(
                index=operation.origin.position,
                operator=operation.origin.kind,
                name=output.name,
                shape=output.usual_shape,
                macs=plan.multiply_adds(plan.steps[position] for position in steps),
                median_ms=float(np.median(milliseconds[:, steps].sum(1))),
            )
        )
    return layers
