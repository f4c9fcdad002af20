"""The driver interface, over the planner and the engine."""

from collections.abc import Mapping, Sequence
from importlib import metadata

from tensord_drivers.formats.tflite.metadata import read_metadata
from tensord_drivers.formats.tflite.reader import TfliteSignature, is_tflite
from tensord_drivers.interface import Driver, ModelSource, Program
from tensord_drivers.runtimes.native.instance import NativeInstance
from tensord_drivers.runtimes.native.lowering import Lowered
from tensord_drivers.runtimes.native.planner import Planner
from tensord_native import engine
from tensord_shm.errors import DeviceUnavailableError
from tensord_shm.graph import GraphForm
from tensord_shm.specs import DYNAMIC, CompileOptions, Cost, DeviceSettings, PortSpec, Shape, Signature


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
        return is_tflite(source.data)

    def operations(self, source: ModelSource) -> Sequence[tuple[str, bool]]:
        planner = Planner(source.data, self.instruction_set, threads=1)
        verdicts = []
        for subgraph in planner.subgraphs:
            refusals = planner.lower(subgraph).refusals
            verdicts += [
                (operation.op, index not in refusals and None not in refusals)
                for index, operation in enumerate(planner.model.subgraphs[subgraph].operations)
            ]
        return verdicts

    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        return NativeProgram(source, self.instruction_set, options)


class NativeProgram(Program):
    defines_outputs = True

    def __init__(self, source: ModelSource, instruction_set: str, options: CompileOptions) -> None:
        self.planner = Planner(source.data, instruction_set, options.threads)
        self.planner.check()
        self.signatures = [
            _signature(
                entry, self.planner.model.subgraphs[entry.subgraph], self.planner.lower(entry.subgraph)
            )
            for entry in self.planner.entries
        ]
        self.backend = f"native ({instruction_set})"
        self.weight_bytes = self.planner.constants.nbytes
        self.metadata = read_metadata(source.data)
        self.warnings = _warnings(options)

    def instantiate(self, signature: int) -> NativeInstance:
        return NativeInstance(self.planner, self.planner.entries[signature].subgraph)

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        plan = self.planner.plan(self.planner.entries[signature].subgraph, shapes)
        return Cost(flops=2 * plan.macs, working_bytes=plan.working_bytes)

    def close(self) -> None:
        # The planner holds views of the source, which cannot be unmapped while they live.
        vars(self).pop("planner", None)


def _signature(entry: TfliteSignature, graph: GraphForm, lowered: Lowered) -> Signature:
    """Ports are in the subgraph's order, under the signature's names."""
    assert lowered.plan is not None
    resizable = any(DYNAMIC in graph.tensors[index].shape for index in graph.inputs)

    def port(names: Mapping[str, int], index: int, shape: Shape, default_shape: Shape) -> PortSpec:
        tensor = graph.tensors[index]
        return PortSpec(
            name=next((name for name, named in names.items() if named == index), tensor.name),
            dtype=tensor.dtype,
            shape=shape,
            default_shape=default_shape,
            quantization=tensor.quantization,
            zero_copy=True,
        )

    def output_shape(declared: Shape, planned: Shape) -> Shape:
        if lowered.size_inputs or (resizable and len(declared) != len(planned)):
            return (DYNAMIC,) * len(planned)
        if not resizable:
            return planned
        return tuple(
            DYNAMIC if mark == DYNAMIC else size for mark, size in zip(declared, planned, strict=True)
        )

    return Signature(
        name=entry.name,
        inputs=tuple(
            port(entry.inputs, index, graph.tensors[index].shape, value.shape)
            for index, value in zip(graph.inputs, lowered.plan.inputs, strict=True)
        ),
        outputs=tuple(
            port(entry.outputs, index, output_shape(graph.tensors[index].shape, value.shape), value.shape)
            for index, value in zip(graph.outputs, lowered.plan.outputs, strict=True)
        ),
    )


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
