"""A model's plans, made as shapes are asked for."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from tensord_drivers.interface import ModelSource
from tensord_drivers.model.description import Origin
from tensord_drivers.model.refusals import MalformedError, RefusalError, UnsupportedError
from tensord_drivers.passes.variables import initializers, thread_variables, variables_of
from tensord_drivers.runtimes.native.compiler import Attempt, is_float, plan_subgraph, prepare
from tensord_drivers.runtimes.native.reading import IT_IS_FLOAT, read
from tensord_drivers.runtimes.native.steps.builder import Builder, Constants
from tensord_drivers.runtimes.native.steps.plan import Plan
from tensord_native import engine
from tensord_shm.errors import InvalidArgumentError, InvalidModelError, RunFailedError, UnsupportedModelError
from tensord_shm.specs import Shape

SPARE_CONSTANT_BYTES = 256 << 20
_CACHED_PLANS = 16
_MAX_SIGNATURES = 64
_MAX_NAMED_REFUSALS = 40


class Planner:
    """Plans a model's subgraphs, which share their packed weights. Any thread may call it."""

    def __init__(
        self,
        data: memoryview,
        instruction_set: str,
        threads: int,
        companions: Mapping[str, memoryview] | None = None,
    ) -> None:
        source = ModelSource("", data, "", companions or {})
        self.model = read(source)
        if len(self.model.entry_points) > _MAX_SIGNATURES:
            raise UnsupportedModelError(f"native runs models of at most {_MAX_SIGNATURES} signatures")
        called = sorted({entry.subgraph for entry in self.model.entry_points})
        initial = initializers(self.model)
        self.variables = list(variables_of(initial).values())
        """Their first values. The last inputs and outputs of every subgraph, and so of its plans, are theirs."""
        self.subgraphs = {
            index: prepare(thread_variables(self.model.subgraphs[index], initial)) for index in called
        }
        """Those that can be called, after the passes."""
        if any(map(is_float, self.subgraphs.values())):
            raise UnsupportedModelError(IT_IS_FLOAT)
        file_bytes = len(data) + sum(map(len, source.companions.values()))
        self.constants = Constants(limit=SPARE_CONSTANT_BYTES + 8 * file_bytes)
        self._instruction_set = engine.all_instruction_sets()[instruction_set]
        self._threads = min(threads, engine.MAX_THREADS)
        self._lock = threading.Lock()
        self._recent: OrderedDict[object, Attempt] = OrderedDict()

    def attempt(
        self, subgraph: int, shapes: Sequence[Shape] | None = None, sizes: Mapping[int, Shape] | None = None
    ) -> Attempt:
        graph = self.subgraphs[subgraph]
        if shapes is None:
            shapes = [graph.tensors[index].usual_shape for index in self.model.subgraphs[subgraph].inputs]
        key = (subgraph, tuple(shapes), tuple((sizes or {}).items()))
        with self._lock:
            if key not in self._recent:
                builder = Builder(self._instruction_set, self._threads, self.constants, subgraph)
                with_state = [*shapes, *(variable.shape for variable in self.variables)]
                self._recent[key] = self._keeping_state(
                    plan_subgraph(graph, with_state, sizes or {}, builder)
                )
                if len(self._recent) > _CACHED_PLANS:
                    self._recent.popitem(last=False)
            self._recent.move_to_end(key)
            return self._recent[key]

    def _keeping_state(self, attempt: Attempt) -> Attempt:
        """The same, unless a run would leave a variable with another shape or type."""
        results = reversed(attempt.plan.outputs if attempt.plan else ())
        for before, after in zip(reversed(self.variables), results, strict=False):
            if (before.dtype, before.shape) != (after.dtype, after.shape):
                change = f"a variable of {before.dtype} {before.shape} becomes {after.dtype} {after.shape}"
                return Attempt(None, {None: UnsupportedError(change)})
        return attempt

    def check(self) -> None:
        """Raise unless every signature runs at its default shapes."""
        refused = [
            (index, *each) for index in self.subgraphs for each in self.attempt(index).refusals.items()
        ]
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

    def plan(self, subgraph: int, shapes: Sequence[Shape], sizes: Mapping[int, Shape] | None = None) -> Plan:
        """For a subgraph that is known to run at its default shapes."""
        attempt = self.attempt(subgraph, shapes, sizes)
        if attempt.plan is not None:
            return attempt.plan
        cause = _describe(*next(iter(attempt.refusals.items())))
        if sizes:
            raise RunFailedError(f"the model cannot give the shapes {list(sizes.values())}: {cause}")
        raise InvalidArgumentError(f"native cannot run the model on inputs of shapes {list(shapes)}: {cause}")


def _describe(origin: Origin | None, refusal: RefusalError) -> str:
    name = "the graph" if origin is None else origin.kind
    name = name[:80] if name.isprintable() else repr(name[:80])
    name += f" {origin.name[:80]!r}" if origin and origin.name else ""
    return f"{name} ({refusal})" if str(refusal) else name
