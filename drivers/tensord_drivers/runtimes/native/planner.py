"""A model's plans, made as shapes are asked for."""

import math
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from tensord_drivers.interface import ModelSource
from tensord_drivers.model.description import ABSENT, Origin, Subgraph
from tensord_drivers.model.ports import default_shapes, starting_from
from tensord_drivers.model.refusals import MalformedError, RefusalError, UnsupportedOperationError
from tensord_drivers.model.shapes import infer
from tensord_drivers.passes.variables import initializers, thread_variables, variables_of
from tensord_drivers.runtimes.native.compiler import Attempt, is_float, plan_subgraph, prepare, size_inputs
from tensord_drivers.runtimes.native.reading import IT_IS_FLOAT, read
from tensord_drivers.runtimes.native.runnable import Block, RunnablePlan
from tensord_drivers.runtimes.native.steps.builder import Builder, Constants
from tensord_drivers.runtimes.native.steps.plan import EnginePlan
from tensord_native import engine
from tensord_shm.errors import InvalidArgumentError, InvalidModelError, RunFailedError, UnsupportedModelError
from tensord_shm.specs import DYNAMIC, Shape

SPARE_CONSTANT_BYTES = 256 << 20
_CACHED_PLANS = 16
_MAX_SIGNATURES = 64
_MAX_NAMED_REFUSALS = 40
_LONG_SIZES = (1024, 16384)
"""To try for a model whose windows are too long for its default shapes, as those of audio are."""
_MOST_ELEMENTS_TRIED = 1 << 22


class Planner:
    """Plans a model's subgraphs, which share their packed weights. Any thread may call it."""

    def __init__(
        self,
        data: memoryview,
        instruction_set: str,
        threads: int,
        companions: Mapping[str, memoryview] | None = None,
        shapes: Mapping[str, Shape] | None = None,
    ) -> None:
        source = ModelSource("", data, "", companions or {})
        self.model = starting_from(read(source), shapes or {})
        if len(self.model.entry_points) > _MAX_SIGNATURES:
            raise UnsupportedModelError(f"native runs models of at most {_MAX_SIGNATURES} signatures")
        called = sorted({entry.subgraph for entry in self.model.entry_points})
        initial = initializers(self.model)
        self.variables = list(variables_of(initial).values())
        """Their first values. The last inputs and outputs of every subgraph, and so of its plans, are theirs."""
        self._unprepared: dict[int, Subgraph] = {}
        """The subgraphs that no shapes are known to fit. Each is prepared at the first that do."""
        self.subgraphs: dict[int, Subgraph] = {}
        """Those that can be called, after the passes."""
        for index in called:
            graph = thread_variables(self.model.subgraphs[index], initial)
            fitting = _fitting_shapes(graph)
            self.subgraphs[index] = prepare(_usually(graph, fitting or ()))
            if fitting is None:
                self._unprepared[index] = graph
        if any(map(is_float, self.subgraphs.values())) or any(
            map(_has_float_weights, self._unprepared.values())
        ):
            raise UnsupportedModelError(IT_IS_FLOAT)
        file_bytes = len(data) + sum(map(len, source.companions.values()))
        self._file_bytes = file_bytes
        self.constants = self._new_constants()
        self._instruction_set = engine.all_instruction_sets()[instruction_set]
        self._threads = min(threads, engine.MAX_THREADS)
        self._lock = threading.Lock()
        self._recent: OrderedDict[object, Attempt] = OrderedDict()

    @property
    def weight_bytes(self) -> int:
        """Until every subgraph is prepared, the file's size stands for the weights that are yet to be packed."""
        return self.constants.nbytes + (self._file_bytes if self._unprepared else 0)

    @property
    def initial_state(self) -> Sequence[Block]:
        return [Block(variable.array.ravel().view("uint8").data) for variable in self.variables]

    def only_plan(self, signature: int) -> None:
        """A planner makes a plan for whatever shapes are bound."""

    def size_inputs(self, signature: int, shapes: Sequence[Shape]) -> Sequence[int]:
        subgraph = self.model.entry_points[signature].subgraph
        if subgraph in self._unprepared:
            self.plan(subgraph, shapes)
        graph = self.subgraphs[subgraph]
        return [graph.inputs.index(tensor) for tensor in size_inputs(graph)]

    def runnable(self, signature: int, shapes: Sequence[Shape], sizes: Mapping[int, Shape]) -> RunnablePlan:
        subgraph = self.model.entry_points[signature].subgraph
        inputs = self.subgraphs[subgraph].inputs
        return self.plan(
            subgraph, shapes, {inputs[position]: size for position, size in sizes.items()}
        ).runnable

    def attempt(
        self, subgraph: int, shapes: Sequence[Shape] | None = None, sizes: Mapping[int, Shape] | None = None
    ) -> Attempt:
        graph = self.subgraphs[subgraph]
        if shapes is None:
            shapes = [graph.tensors[index].usual_shape for index in self.model.subgraphs[subgraph].inputs]
        key = (subgraph, tuple(shapes), tuple((sizes or {}).items()))
        with self._lock:
            if key not in self._recent:
                self._recent[key] = self._attempt(subgraph, shapes, sizes or {})
                if len(self._recent) > _CACHED_PLANS:
                    self._recent.popitem(last=False)
            self._recent.move_to_end(key)
            return self._recent[key]

    def _attempt(self, subgraph: int, shapes: Sequence[Shape], sizes: Mapping[int, Shape]) -> Attempt:
        with_state = [*shapes, *(variable.shape for variable in self.variables)]

        def plan_with(graph: Subgraph, constants: Constants) -> Attempt:
            builder = Builder(self._instruction_set, self._threads, constants, subgraph)
            return self._keeping_state(plan_subgraph(graph, with_state, sizes, builder))

        if unprepared := self._unprepared.get(subgraph):
            graph = prepare(_usually(unprepared, with_state))
            # Constants are known by their place in a prepared subgraph, so one that is not kept must leave none.
            if (rehearsal := plan_with(graph, self._new_constants())).plan is None:
                return rehearsal
            self.subgraphs[subgraph] = graph
            del self._unprepared[subgraph]
        return plan_with(self.subgraphs[subgraph], self.constants)

    def _new_constants(self) -> Constants:
        return Constants(limit=SPARE_CONSTANT_BYTES + 8 * self._file_bytes)

    def _keeping_state(self, attempt: Attempt) -> Attempt:
        """The same, unless a run would leave a variable with another shape or type."""
        results = reversed(attempt.plan.outputs if attempt.plan else ())
        for before, after in zip(reversed(self.variables), results, strict=False):
            if (before.dtype, before.shape) != (after.dtype, after.shape):
                change = f"a variable of {before.dtype} {before.shape} becomes {after.dtype} {after.shape}"
                return Attempt(None, {None: UnsupportedOperationError(change)})
        return attempt

    def refusals(self, subgraph: int) -> Mapping[Origin | None, RefusalError]:
        """Why it cannot run. That its shapes do not fit says nothing of a subgraph that waits for real ones."""
        waits = subgraph in self._unprepared
        found = self.attempt(subgraph).refusals.items()
        return {origin: why for origin, why in found if not (waits and isinstance(why, MalformedError))}

    def check(self) -> None:
        """Raise unless every signature runs, as far as that can be known without real shapes."""
        refused = [(index, *each) for index in self.subgraphs for each in self.refusals(index).items()]
        if not refused:
            return
        subgraph, origin, refusal = refused[0]
        # A model with dynamic inputs may be sound, and only take other sizes than those that were tried.
        if isinstance(refusal, MalformedError) and not self.subgraphs[subgraph].resizable:
            where = "" if origin is None else f"operation {origin.position}, "
            raise InvalidModelError(
                f"the model is damaged at {where}{_describe(origin, refusal)}. Download or convert it again"
            )
        # Of the operators that are refused for one reason, the first stands for all.
        causes: dict[object, str] = {}
        for _, origin, refusal in refused:
            causes.setdefault((origin and origin.kind, str(refusal)), _describe(origin, refusal))
        named = ", ".join(list(causes.values())[:_MAX_NAMED_REFUSALS])
        raise UnsupportedModelError(f"native does not run {named}. Use another device for this model")

    def plan(
        self, subgraph: int, shapes: Sequence[Shape], sizes: Mapping[int, Shape] | None = None
    ) -> EnginePlan:
        """For a subgraph that has passed `check`."""
        attempt = self.attempt(subgraph, shapes, sizes)
        if attempt.plan is not None:
            return attempt.plan
        cause = _describe(*next(iter(attempt.refusals.items())))
        if sizes:
            raise RunFailedError(f"the model cannot give the shapes {list(sizes.values())}: {cause}")
        raise InvalidArgumentError(f"native cannot run the model on inputs of shapes {list(shapes)}: {cause}")


def _fitting_shapes(graph: Subgraph) -> Sequence[Shape] | None:
    """Input shapes to prepare the subgraph at. None if it has dynamic inputs and takes none of those tried."""
    stated = [graph.tensors[index].shape for index in graph.inputs]

    def lengthened(shape: Shape, length: int) -> Shape:
        """The first of several dynamic sizes is a batch."""
        batch = shape.index(DYNAMIC) if shape.count(DYNAMIC) > 1 else None
        return tuple(
            size if size != DYNAMIC else 1 if axis == batch else length for axis, size in enumerate(shape)
        )

    usual = default_shapes(graph)
    if not graph.resizable or not infer(graph, usual).failures:
        return usual
    for length in _LONG_SIZES:
        shapes = [lengthened(shape, length) for shape in stated]
        if sum(map(math.prod, shapes)) <= _MOST_ELEMENTS_TRIED and not infer(graph, shapes).failures:
            return shapes
    return None


def _usually(graph: Subgraph, shapes: Sequence[Shape]) -> Subgraph:
    tensors = list(graph.tensors)
    for index, shape in zip(graph.inputs, shapes, strict=False):
        tensors[index] = replace(tensors[index], default_shape=tuple(shape))
    return replace(graph, tensors=tensors)


def _has_float_weights(graph: Subgraph) -> bool:
    """`is_float` needs shapes that fit."""
    operands = (graph.tensors[i] for operation in graph.operations for i in operation.inputs if i != ABSENT)
    return any(
        x.data is not None and x.dtype.startswith("float") and sum(size > 1 for size in x.shape) > 1
        for x in operands
    )


def _describe(origin: Origin | None, refusal: RefusalError) -> str:
    name = "the graph" if origin is None else origin.kind
    name = name[:80] if name.isprintable() else repr(name[:80])
    name += f" {origin.name[:80]!r}" if origin and origin.name else ""
    return f"{name} ({refusal})" if str(refusal) else name
