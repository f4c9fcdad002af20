from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tensord_drivers.adapters import (
    MemoryFile,
    Target,
    checked_signature,
    has_float16_arithmetic,
    operation_support,
    reason,
    unhonoured,
)
from tensord_drivers.formats.tflite import survey
from tensord_drivers.formats.tflite.operators import subgraphs_named
from tensord_drivers.formats.tflite.reader import is_tflite, main_entry_point, read_model
from tensord_drivers.formats.tflite.survey import SurveyedEntry
from tensord_drivers.formats.tflite.writer import write_model
from tensord_drivers.interface import CostAtShapes, Driver, Instance, ModelSource, Program
from tensord_drivers.model.cost import estimate_cost
from tensord_drivers.model.description import ABSENT, Model, Subgraph
from tensord_drivers.model.operators import Opaque
from tensord_drivers.model.ports import ROOMY, guessed_outputs, shapes_with, signature_of, starting_from
from tensord_drivers.runtimes.litert import capi, runtime
from tensord_drivers.runtimes.litert.delegates import DelegateLibrary
from tensord_drivers.runtimes.litert.in_place import InPlaceModel
from tensord_drivers.runtimes.litert.interpreter import InterpreterInstance, ShapesRefusedError
from tensord_drivers.runtimes.litert.padding import padded_tensors, with_padded_tensors_as_inputs
from tensord_drivers.vendor_caches import with_private_caches
from tensord_shm.errors import DeviceUnavailableError, Error, RunFailedError, UnsupportedModelError
from tensord_shm.specs import ITEM_SIZES, CompileOptions, Cost, DeviceSettings, Shape, Signature

_KERNELS = {0: "reference", 1: "builtin", 2: "xnnpack", 3: "xnnpack", None: "xnnpack"}
"""By optimization level."""
_KERNEL_NAMES = {"reference": "reference kernels", "builtin": "built-in kernels", "xnnpack": "XNNPACK"}
_FLOAT16_FLAGS = 0b111
"""XNNPACK's: its usual two, for signed and unsigned quantized operators, and the one that forces float16."""


class LiteRtDriver(Driver):
    auto_rank = 20

    def __init__(self, settings: DeviceSettings) -> None:
        self._delegate_options = {
            key: str(value).lower() if isinstance(value, bool) else str(value)
            for key, value in settings.options.items()
        }
        wanted = self._delegate_options.pop("package", None)
        package = runtime.package() if settings.target is None else runtime.package_for_delegate(wanted)
        self._package = package
        self.version = f"{package.name} {package.version}"
        self._keeps_hardware_open: Any = None
        """A delegate object that runs no model. Those of the models share the hardware that it has opened."""
        self._target = None
        if settings.target is not None:
            self._delegates = DelegateLibrary(runtime.interpreter_module(package), settings.target)
            self._target = Target(settings, self._open_hardware)
        elif settings.options:
            raise DeviceUnavailableError(
                "litert's options are for a delegate; name its library as the target"
            )
        elif runtime.c_library(package) is None:
            runtime.interpreter_module(package)

    @classmethod
    def recognizes(cls, source: ModelSource) -> bool:
        return is_tflite(source.data)

    def operations(self, source: ModelSource) -> Sequence[tuple[str, bool]]:
        places = [(g, step) for g in read_model(source.data).subgraphs for step in range(len(g.operations))]
        return operation_support(
            [graph.operations[step].origin.kind for graph, step in places],
            lambda: self.compile(source, CompileOptions(), None).close(),
            lambda index: _runs_alone(self._package, *places[index]),
        )

    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        def new_delegate(entry: SurveyedEntry) -> Any:
            own_options = with_private_caches(self._delegate_options, source, entry.point.subgraph)
            return self._delegates.new_object(own_options)

        def on_delegate() -> Program:
            program = _TfliteProgram(self._package, source, options)
            program.use_delegate(new_delegate, self._delegates.name)
            try:
                program.run_once()
            except DeviceUnavailableError as failure:
                self._open_hardware()  # This raises if the hardware is at fault. If not, the model is.
                raise UnsupportedModelError(
                    f"the delegate {self._delegates.name} failed at the model's first run, which is when some "
                    f"delegates compile it: {reason(failure.__cause__)}"
                ) from failure
            return program

        def on_cpu() -> Program:
            program = _TfliteProgram(self._package, source, options)
            program.use_cpu(exported)
            return program

        return self._target.compile(on_delegate, on_cpu) if self._target else on_cpu()

    @classmethod
    def estimate_cost(
        cls, source: ModelSource, signature: int, shapes: Sequence[Shape], usual: CostAtShapes
    ) -> Cost:
        model = read_model(source.data)
        return estimate_cost(model, model.entry_points[signature].subgraph, shapes)

    def _open_hardware(self) -> None:
        self._keeps_hardware_open = None
        self._keeps_hardware_open = self._delegates.open_hardware(self._delegate_options)
        runtime.try_delegate(self._package, self._delegates.new_object(self._delegate_options))


class _TfliteProgram(Program):
    """Complete once one of the `use_` methods has returned."""

    defines_outputs = True

    def __init__(self, package: runtime.Package, source: ModelSource, options: CompileOptions) -> None:
        self._package = package
        self._source = source
        self._options = options
        self._kernels = _KERNELS[options.optimization_level]
        self._model = starting_from(read_model(source.data), options.shapes)
        self._entries = survey.entries(self._model)
        # The ports' types are checked before any runtime sees them.
        for entry in self._entries:
            _signature(entry, entry.default_shapes, [()] * len(entry.graph.outputs), zero_copy=False)
        self._factories: list[Callable[[], Instance]] = []
        self._warm: list[Instance] = []
        """The instance of `run_once`, until somebody asks for one. Making another may take the delegate long."""
        self._weights: ModelSource | MemoryFile | None = None
        self._edited_file: MemoryFile | None = None
        self.stateful = survey.is_stateful(self._model)
        tensors = (tensor for graph in self._model.subgraphs for tensor in graph.tensors)
        self._constant_bytes = sum(len(tensor.data) for tensor in tensors if tensor.data)

    def use_cpu(self, exported: ModelSource | None) -> None:
        library = runtime.c_library(self._package)
        if library is not None and all(map(_can_run_in_place, self._entries)):
            wants_float16 = self._options.mixed_precision and self._kernels == "xnnpack"
            for float16 in (True, False) if wants_float16 and has_float16_arithmetic() else (False,):
                # What the C API refuses goes to the Interpreter, which either runs it or says why not.
                with suppress(RunFailedError):
                    self._use_c_api(library, exported, float16=float16)
                    return
        self._use_interpreter()
        self.backend = f"{self._package}, {_KERNEL_NAMES[self._kernels]}, through the Interpreter"
        if library is None and self._package.name == "ai_edge_litert":
            advice = f"install ai-edge-litert {capi.RELEASES[-1]} to avoid that"
            self.warnings = [*self.warnings, f"with {self._package} every tensor is copied; {advice}"]

    def use_delegate(self, new_delegate: Callable[[SurveyedEntry], Any], library: str) -> None:
        delegated = self._use_interpreter(new_delegate)
        if not delegated:
            raise UnsupportedModelError(
                f"the delegate {library} takes none of the model's operations; was the model compiled for it?"
            )
        self.backend = f"{self._package}, {Path(library).name}"
        if left := len(self._model.subgraphs[0].operations) - delegated:
            self.warnings = [*self.warnings, f"{library} leaves {left} of the model's operations to the CPU"]

    def run_once(self) -> None:
        """Raises DeviceUnavailableError if the delegate fails."""
        instance = self._factories[0]()
        assert isinstance(instance, InterpreterInstance)
        with ExitStack() as closer:
            closer.callback(instance.close)
            with suppress(RunFailedError):  # Some models refuse zeros.
                instance.run_on_zeros()
            if not self.stateful:
                self._warm.append(instance)
                closer.pop_all()

    def _use_c_api(self, library: capi.Library, exported: ModelSource | None, *, float16: bool) -> None:
        settings = f'kernel_mode = "{self._kernels}"\nnum_threads = {self._options.threads}\n'
        packs = self._kernels == "xnnpack"
        model = InPlaceModel(
            library,
            self._source.path,
            self._entries,
            settings + (f"flags = {_FLOAT16_FLAGS}\n" if float16 else ""),
            # The cache aborts on weights that XNNPACK has converted to float16.
            share_weights=packs and not float16 and not survey.reuses_quantized_weights(self._model),
            exported=exported,
        )
        self.signatures = [
            _signature(entry, entry.default_shapes, shapes, zero_copy=True)
            for entry, shapes in zip(self._entries, model.output_shapes, strict=True)
        ]
        self._factories = [partial(model.instantiate, index) for index in range(len(self._entries))]
        self._weights = weights = model.weights
        if weights is None:
            self.weight_bytes = self._constant_bytes if packs else 0
        else:
            self.weight_bytes = weights.size if isinstance(weights, MemoryFile) else len(weights.data)
        self.backend = f"{self._package}, {_KERNEL_NAMES[self._kernels]}{' in float16' if float16 else ''}"
        ignored = ("compile_mode",) if float16 else ("compile_mode", "mixed_precision")
        self.warnings = unhonoured(self._options, "LiteRT with this model and processor", *ignored)

    def _use_interpreter(self, new_delegate: Callable[[SurveyedEntry], Any] | None = None) -> int:
        """Returns how many operations the delegate took."""
        subgraphs = self._model.subgraphs
        called = set(range(len(subgraphs))) - {entry.point.subgraph for entry in self._entries}
        if any(padded_tensors(subgraphs[index]) for index in called):
            raise UnsupportedModelError(
                "LiteRT leaves rows of a detection post-process in a branch or loop undefined"
            )
        if any(map(padded_tensors, subgraphs)):
            self._edited_file = with_padded_tensors_as_inputs(self._source.data, subgraphs)
        signatures, self._factories, delegated = [], [], 0
        for entry in self._entries:
            create = partial(
                InterpreterInstance,
                runtime.interpreter_module(self._package),
                (self._edited_file or self._source).path,
                self._entries,
                entry,
                kernels=self._kernels,
                threads=self._options.threads,
                new_delegate=partial(new_delegate, entry) if new_delegate else None,
            )
            instance, shapes = _at_fitting_shapes(create, entry)
            with closing(instance):
                inputs = entry.default_shapes if shapes is None else shapes
                outputs = guessed_outputs(entry.graph, inputs) if shapes is None else instance.output_shapes()
                signatures.append(_signature(entry, inputs, outputs, zero_copy=False))
                delegated = instance.delegated
            self._factories.append(partial(create, shapes))
        self.signatures = signatures
        self.weight_bytes = self._constant_bytes if self._kernels == "xnnpack" else 0
        self.weight_bytes += self._edited_file.size if self._edited_file else 0
        self.warnings = unhonoured(self._options, "LiteRT's Interpreter", "compile_mode", "mixed_precision")
        return delegated

    def instantiate(self, signature: int) -> Instance:
        return self._warm.pop() if self._warm and signature == 0 else self._factories[signature]()

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        return estimate_cost(self._model, self._entries[signature].point.subgraph, shapes)

    def export(self) -> bytes | None:
        if isinstance(self._weights, ModelSource):
            return bytes(self._weights.data)
        return None if self._weights is None else self._weights.read()

    def close(self) -> None:
        self._warm.clear()
        # The graphs hold views of the source, which cannot be unmapped while they live.
        self._factories, self._entries, self._weights, self._edited_file = [], [], None, None
        del self._model


def _at_fitting_shapes(
    create: Callable[[tuple[Shape, ...] | None], InterpreterInstance], entry: SurveyedEntry
) -> tuple[InterpreterInstance, tuple[Shape, ...] | None]:
    """An instance and its input shapes. With None it waits for real ones, since no small ones fit."""
    if not entry.graph.resizable:
        return create(entry.default_shapes), entry.default_shapes
    for shapes in dict.fromkeys((entry.default_shapes, shapes_with(entry.graph, ROOMY))):
        with suppress(ShapesRefusedError):
            return create(shapes), shapes
    return create(None), None


def _can_run_in_place(entry: SurveyedEntry) -> bool:
    return entry.bindable and set(padded_tensors(entry.graph)) <= set(entry.graph.outputs)


def _signature(
    entry: SurveyedEntry, inputs: tuple[Shape, ...], outputs: list[Shape], *, zero_copy: bool
) -> Signature:
    signature = signature_of(entry.graph, entry.point, inputs, outputs, zero_copy=zero_copy)
    return checked_signature(signature.inputs, signature.outputs, signature.name)


def _runs_alone(package: runtime.Package, graph: Subgraph, step: int) -> bool:
    """Whether the Interpreter takes a model that has this operation and no other."""
    operation = graph.operations[step]
    used = [i for i in (*operation.inputs, *operation.outputs, *operation.intermediates) if i != ABSENT]
    tensors = {index: graph.tensors[index] for index in used}
    calls = isinstance(operator := operation.operator, Opaque) and subgraphs_named(
        operator.name, operator.options
    )
    if calls or any(tensor.dtype not in ITEM_SIZES or tensor.sparse for tensor in tensors.values()):
        return not operation.origin.kind.startswith("CUSTOM:")  # It cannot be taken out of its model.
    position = {index: place for place, index in enumerate(tensors)} | {ABSENT: ABSENT}
    fed = [i for i in dict.fromkeys(operation.inputs) if i != ABSENT and tensors[i].data is None]
    moved = {
        field: tuple(position[index] for index in getattr(operation, field))
        for field in ("inputs", "outputs", "intermediates")
    }
    alone = Subgraph(
        tensors=list(tensors.values()),
        operations=[msgspec.structs.replace(operation, **moved)],
        inputs=tuple(position[index] for index in fed if not tensors[index].variable),
        outputs=moved["outputs"],
    )
    [entry] = survey.entries(Model(subgraphs=(alone,), entry_points=(main_entry_point(alone),)))
    try:
        file = MemoryFile("tflite", write_model(alone))
        module = runtime.interpreter_module(package)
        InterpreterInstance(
            module, file.path, [entry], entry, entry.default_shapes, kernels="xnnpack", threads=1
        ).close()
    except Error:
        return False
    return True
