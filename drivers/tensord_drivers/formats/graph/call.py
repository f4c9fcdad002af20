"""What a recipe is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensord_drivers.formats.builder import Encoding, GraphBuilder, Operand
from tensord_drivers.model import operators as ops


@dataclass(frozen=True)
class GraphOperation:
    """An operation of the built graph, as its recipe sees it."""

    inputs: Sequence[Operand]
    targets: Sequence[Encoding]
    """What the graph declares for each output. A recipe's results are converted to these."""
    attributes: Mapping[str, Any]
    """By tag, with the defaults filled in."""

    def __getitem__(self, tag: str) -> Any:
        return self.attributes[tag]

    @property
    def target(self) -> Encoding:
        return self.targets[0]

    @property
    def bounds(self) -> ops.Bounds:
        """Of the fused activation."""
        name = self.attributes.get("activation_type") or self.attributes.get("activationtype", "none")
        return {"none": ops.UNBOUNDED, "relu": ops.RELU, "relu6": ops.RELU6}[name]


GraphRecipe = Callable[[GraphBuilder, GraphOperation], Operand | list[Operand]]
"""Emits an operation and returns its results. Raises MalformedError or UnsupportedError."""
