"""A model as the compiler has it, which can be planned for any shapes that it takes."""

from collections.abc import Sequence

from tensord_drivers.adapters import TYPICAL_SIZE, enlarged, unhonoured
from tensord_drivers.interface import ModelSource, Program
from tensord_drivers.model.cost import estimate_cost
from tensord_drivers.model.description import EntryPoint
from tensord_drivers.model.ports import default_shapes, guessed_outputs, signature_of
from tensord_drivers.model.refusals import MalformedError
from tensord_drivers.runtimes.native import reading
from tensord_drivers.runtimes.native.instance import NativeInstance
from tensord_drivers.runtimes.native.planner import Planner
from tensord_drivers.runtimes.native.runnable import aligned_offsets
from tensord_drivers.runtimes.native.saved import SavedPlans
from tensord_drivers.runtimes.native.standing import may_be_slower
from tensord_native import engine
from tensord_shm.errors import UnsupportedModelError
from tensord_shm.specs import DYNAMIC, CompileOptions, Cost, Shape, Signature


def operations(source: ModelSource, instruction_set: str) -> Sequence[tuple[str, bool]]:
    try:
        planner = Planner(source.data, instruction_set, 1, source.companions)
    except UnsupportedModelError:
        return [(origin.kind, False) for origin in reading.origins(source)]
    support = []
    for index, graph in planner.subgraphs.items():
        refusals = planner.refusals(index)
        support += [(origin.kind, refusals.keys().isdisjoint((origin, None))) for origin in graph.origins]
    return support


class NativeProgram(Program):
    defines_outputs = True

    def __init__(self, source: ModelSource, instruction_set: str, options: CompileOptions) -> None:
        planner = Planner(source.data, instruction_set, options.threads, source.companions, options.shapes)
        planner.check()
        self._planner: Planner | None = planner
        """None once closed, since it holds views of the source, which cannot be unmapped while they live."""
        self.signatures = [
            reading.with_file_ports(
                _signature(planner, entry), planner.model.subgraphs[entry.subgraph], source
            )
            for entry in planner.model.entry_points
        ]
        self.backend = f"native ({instruction_set})"
        self.weight_bytes = planner.weight_bytes
        self.stateful = bool(planner.variables)
        self.may_be_slower = _may_be_slower(planner, self.signatures[0], options)
        self.warnings = _warnings(options)
        self._has_fixed_plans = all(
            _has_one_plan(planner, index, signature) for index, signature in enumerate(self.signatures)
        )
        self.copies_weights = self._has_fixed_plans  # The worker then runs the export, and reads no file.

    @property
    def planner(self) -> Planner:
        assert self._planner is not None
        return self._planner

    def instantiate(self, signature: int) -> NativeInstance:
        return NativeInstance(self.planner, signature)

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        model, subgraph = self.planner.model, self.planner.model.entry_points[signature].subgraph
        estimate = estimate_cost(model, subgraph, shapes)
        refusals = self.planner.attempt(subgraph, shapes).refusals.values()
        # Shapes that the model does not take, as its default ones may be, have only an estimate.
        unfit = any(isinstance(refusal, MalformedError) for refusal in refusals)
        working_bytes = (estimate if unfit else self.planner.plan(subgraph, shapes)).working_bytes
        state_bytes = aligned_offsets(self.planner.initial_state)[-1]
        return Cost(flops=estimate.flops, working_bytes=working_bytes + 2 * state_bytes)

    def export(self) -> bytes | None:
        if not self._has_fixed_plans:
            return None
        shapes = [[port.shape for port in signature.inputs] for signature in self.signatures]
        return SavedPlans(
            signatures=self.signatures,
            plans=[self.planner.runnable(index, each, {}) for index, each in enumerate(shapes)],
            costs=[self.cost(index, each) for index, each in enumerate(shapes)],
            initial_state=self.planner.initial_state,
            backend=self.backend,
            may_be_slower=self.may_be_slower,
            warnings=self.warnings,
        ).pack()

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


def _may_be_slower(planner: Planner, first: Signature, options: CompileOptions) -> bool:
    subgraph = planner.model.entry_points[0].subgraph
    if (plan := planner.attempt(subgraph).plan) is None:
        return False
    typical = [enlarged(port, options.shapes, TYPICAL_SIZE) for port in first.inputs]
    if typical == [port.default_shape for port in first.inputs]:
        return may_be_slower(plan)
    return may_be_slower(plan, estimate_cost(planner.model, subgraph, typical).flops // 2)


def _has_one_plan(planner: Planner, index: int, signature: Signature) -> bool:
    shapes = [port.shape for port in signature.inputs]
    return not any(DYNAMIC in shape for shape in shapes) and not planner.size_inputs(index, shapes)


def _warnings(options: CompileOptions) -> list[str]:
    runtime = "native, which always computes the exact integer result as fast as it can"
    warnings = unhonoured(options, runtime, "mixed_precision", "compile_mode", "optimization_level")
    if options.threads > engine.MAX_THREADS:
        warnings.append(f"native uses at most {engine.MAX_THREADS} threads, not {options.threads}")
    return warnings
