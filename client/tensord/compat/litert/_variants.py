"""The daemon's side of one Interpreter: its compiled models, and an executor for each subgraph that it runs."""

import os
from collections.abc import Mapping

from tensord._executor import Executor
from tensord._model import CompiledModel
from tensord.compat._daemon import DeviceChoice
from tensord.compat._unsupported import unsupported
from tensord.compat.litert._file import ModelFile
from tensord_shm.specs import Shape, Signature

_KEPT_VARIANTS = 4

_Reshaping = tuple[int, tuple[tuple[int, Shape], ...]] | None
"""A subgraph, and the shapes that its inputs have in a copy of the file. None for the file as it is."""


class Variant:
    """One compiled model. Its executors share the model's variables, as an Interpreter's signatures do."""

    def __init__(self, file: ModelFile, model: CompiledModel) -> None:
        self.model = model
        self.stateful = model._open().compiled.stateful
        self._entry_points = [signature.subgraph for signature in file.signatures] or [0]
        self._executors: dict[int, Executor] = {}

    def executor(self, subgraph: int) -> Executor:
        if subgraph not in self._executors:
            first = next(iter(self._executors.values()), None) if self.stateful else None
            position = self._position(subgraph)
            self._executors[subgraph] = self.model.create_executor(
                burst=True, signature=position, state_of=first
            )
        return self._executors[subgraph]

    def spare_executor(self, subgraph: int) -> Executor:
        """One whose runs leave the Interpreter's tensors and state alone."""
        return self.model.create_executor(burst=True, signature=self._position(subgraph))

    def ports(self, subgraph: int) -> Signature:
        return self.model._open().compiled.signatures[self._position(subgraph)]

    def _position(self, subgraph: int) -> int:
        if subgraph not in self._entry_points:
            raise unsupported("running a subgraph that none of the model's signatures names")
        return self._entry_points.index(subgraph)


class Variants:
    """LiteRT lets a program resize what the file fixes. The daemon does not, so it then gets an edited copy."""

    def __init__(self, file: ModelFile, placement: DeviceChoice) -> None:
        self._file = file
        self._placement = placement
        self._process = os.getpid()
        self._kept: dict[_Reshaping, Variant] = {}
        self._holds_state: Variant | None = None
        """The one whose runs have changed the model's state."""

    def for_shapes(self, subgraph: int, shapes: Mapping[int, Shape]) -> Variant:
        if self._process != os.getpid():
            self._kept = {}
            self._process = os.getpid()
        tensors = self._file.subgraphs[subgraph].tensors
        fits = all(tensors[index].takes(shape) for index, shape in shapes.items())
        key = None if fits else (subgraph, tuple(shapes.items()))
        if key not in self._kept:
            source = self._file.source() if fits else self._file.with_shapes(subgraph, shapes)
            variant = Variant(self._file, self._placement.compile(source))
            self._kept = dict([*self._kept.items(), (key, variant)][-_KEPT_VARIANTS:])
        return self._kept[key]

    def claim_state(self, variant: Variant) -> None:
        """Call before a run. State lives in the daemon, and cannot move to another variant."""
        if variant.stateful and self._holds_state is not variant:
            if self._holds_state:
                raise unsupported(
                    "keeping a model's state across a fork, or a resize of a fixed dimension; make a new Interpreter"
                )
            self._holds_state = variant

    def release_state(self) -> None:
        """Call once the state is the initial one again."""
        self._holds_state = None
