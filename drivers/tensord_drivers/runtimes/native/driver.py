"""The driver interface, over the planner and the engine."""

from collections.abc import Sequence
from importlib import metadata

from tensord_drivers.formats.tflite.reader import is_tflite
from tensord_drivers.interface import Driver, ModelSource, Program
from tensord_drivers.model.cost import estimate_cost
from tensord_drivers.model.description import EntryPoint
from tensord_drivers.model.ports import default_shapes, guessed_outputs, signature_of
from tensord_drivers.model.refusals import MalformedError
from tensord_drivers.runtimes.native import reading
from tensord_drivers.runtimes.native.instance import NativeInstance, state_bytes
from tensord_drivers.runtimes.native.planner import Planner
from tensord_drivers.runtimes.native.standing import may_be_slower
from tensord_native import engine
from tensord_shm.errors import DeviceUnavailableError, UnsupportedModelError
from tensord_shm.specs import CompileOptions, Cost, DeviceSettings, Shape, Signature


class NativeDriver(Driver):
    auto_rank = 10

    def __init__(self, settings: DeviceSettings) -> None:
        if settings.target is not None:
            raise DeviceUnavailableError(
                f"native runs on the CPU only, so it cannot use the target {settings.target!r}. "
                f"Remove the target, or choose the driver that it belongs to"
            )
        if unknown := sorted(settings.options.keys() - {"instruction_set"}):
            raise DeviceUnavailableError(
                f"native has no option {unknown[0]!r}; its only one is instruction_set"
            )
        try:
            available = engine.instruction_sets()
        except OSError as error:
            raise DeviceUnavailableError(f"cannot load the engine: {error}. Reinstall tensord") from error
        self.instruction_set = str(settings.options.get("instruction_set", available[0]))
        if self.instruction_set not in available:
            raise DeviceUnavailableError(
                f"this CPU does not run the instruction set {self.instruction_set!r}; "
                f"choose from {', '.join(available)}"
            )
        self.version = f"{metadata.version('tensord')} ({self.instruction_set})"

    @classmethod
    def recognizes(cls, source: ModelSource) -> bool:
        return is_tflite(source.data) or reading.is_onnx(source)

    def companions(self, source: ModelSource) -> Sequence[str]:
        return reading.companions(source)

    def operations(self, source: ModelSource) -> Sequence[tuple[str, bool]]:
        try:
            planner = Planner(source.data, self.instruction_set, 1, source.companions)
        except UnsupportedModelError:
            return [(origin.kind, False) for origin in reading.origins(source)]
        verdicts = []
        for index, graph in planner.subgraphs.items():
            refusals = planner.refusals(index)
            verdicts += [
                (origin.kind, refusals.keys().isdisjoint((origin, None))) for origin in graph.origins
            ]
        return verdicts

    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        return NativeProgram(source, self.instruction_set, options)


class NativeProgram(Program):
    defines_outputs = True

    def __init__(self, source: ModelSource, instruction_set: str, options: CompileOptions) -> None:
        planner = Planner(source.data, instruction_set, options.threads, source.companions, options.shapes)
        planner.check()
        self._planner: Planner | None = planner
        """None once closed, since it holds views of the source, which cannot be unmapped while they live."""
        self.signatures = [
            reading.with_file_ports(_signature(planner, entry), source)
            for entry in planner.model.entry_points
        ]
        self.backend = f"native ({instruction_set})"
        self.weight_bytes = planner.weight_bytes
        self.stateful = bool(planner.variables)
        default_plan = planner.attempt(planner.model.entry_points[0].subgraph).plan
        self.may_be_slower = default_plan is not None and may_be_slower(default_plan)
        self.warnings = _warnings(options)

    @property
    def planner(self) -> Planner:
        assert self._planner is not None
        return self._planner

    def instantiate(self, signature: int) -> NativeInstance:
        return NativeInstance(self.planner, self.planner.model.entry_points[signature].subgraph)

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        model, subgraph = self.planner.model, self.planner.model.entry_points[signature].subgraph
        estimate = estimate_cost(model, subgraph, shapes)
        refusals = self.planner.attempt(subgraph, shapes).refusals.values()
        # Shapes that the model does not take, as its default ones may be, have only an estimate.
        unfit = any(isinstance(refusal, MalformedError) for refusal in refusals)
        working_bytes = (estimate if unfit else self.planner.plan(subgraph, shapes)).working_bytes
        return Cost(
            flops=estimate.flops, working_bytes=working_bytes + 2 * state_bytes(self.planner.variables)
        )

    def close(self) -> None:
        self._planner = None


def _signature(planner: Planner, entry: EntryPoint) -> Signature:
    graph = planner.model.subgraphs[entry.subgraph]
    inputs = default_shapes(graph)
    if plan := planner.attempt(entry.subgraph, inputs).plan:
        outputs = [value.shape for value in plan.outputs[: len(entry.output_names)]]
    else:
        outputs = guessed_outputs(graph, inputs)
    return signature_of(graph, entry, inputs, outputs, zero_copy=True)


def _warnings(options: CompileOptions) -> list[str]:
    ignored = {
        "mixed_precision": options.mixed_precision,
        "compile_mode": options.compile_mode != "none",
        "optimization_level": options.optimization_level is not None,
    }
    warnings = [
        f"{name} has no effect on native, which always computes the exact integer result as fast as it can"
        for name, given in ignored.items()
        if given
    ]
    if options.threads > engine.MAX_THREADS:
        warnings.append(f"native uses at most {engine.MAX_THREADS} threads, not {options.threads}")
    return warnings
