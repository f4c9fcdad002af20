"""What is quantized, and over which ranges. The rules are the same for every format."""

import enum
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

ValueRange = tuple[float, float]
TensorKey = int | str
"""What the format calls a tensor by."""

_EVERYTHING = (-math.inf, math.inf)
_SIGMOID_FLOOR = -8.0
"""Below this a sigmoid is under a tenth of an 8-bit step."""


class Role(enum.Enum):
    WEIGHS = enum.auto()
    """A convolution or matrix product with constant weights. Each begins a layer."""
    MOVES = enum.auto()
    """Each element of its outputs is one of its input's."""
    JOINS = enum.auto()
    SIGMOID = enum.auto()
    RELU = enum.auto()
    MULTIPLIES = enum.auto()
    COMPUTES = enum.auto()
    """Any other operator that has an integer form."""
    SOFTMAX = enum.auto()
    FLOAT_ONLY = enum.auto()


class FileOperator(NamedTuple):
    """An operator of the file. Only tensors of floats that are computed during a run are listed."""

    name: str
    kind: str
    role: Role
    inputs: tuple[TensorKey, ...]
    outputs: tuple[TensorKey, ...]


class Layers:
    """A layer is an operator with weights and those after it, up to the next weights. It goes by its first node.

    Nothing after the last weights belongs to a layer. That is where a detector turns its raw numbers into boxes and
    scores, and joins pixels with probabilities in one tensor, which no 8-bit scale can hold.
    """

    def __init__(self, nodes: Sequence[FileOperator]) -> None:
        """`nodes` are in the order in which they run."""
        self.nodes = nodes
        self._producers = {key: index for index, node in enumerate(nodes) for key in node.outputs}
        self._readers: dict[TensorKey, list[int]] = defaultdict(list)
        for index, node in enumerate(nodes):
            for key in node.inputs:
                self._readers[key].append(index)
        self.all = [
            index for index, node in enumerate(nodes) if node.role is Role.WEIGHS and not self._decodes(node)
        ]
        self._body = set(self.all)
        for index in reversed(range(len(nodes))):
            if not self._body.isdisjoint(self._followers(index)):
                self._body.add(index)
        self._layer_of = {index: index for index in self.all}
        for index in sorted(self._body.difference(self.all)):
            earlier = (self._layer_of.get(self._producers.get(key, -1), -1) for key in nodes[index].inputs)
            if (latest := max(earlier, default=-1)) >= 0:
                self._layer_of[index] = latest

    def integer_nodes(self, layers: Collection[int]) -> set[int]:
        """The operators that are quantized if these layers are."""
        wanted = set(layers)
        chosen = {
            index
            for index, layer in self._layer_of.items()
            if layer in wanted and self._has_integer_form(index)
        }
        # What only rearranges the input before the first layer is quicker on bytes, and as exact.
        for index in sorted(self._body.difference(self._layer_of), reverse=True):
            if self.nodes[index].role in (Role.MOVES, Role.JOINS) and chosen.issuperset(
                self._followers(index)
            ):
                chosen.add(index)
        return chosen

    def tensors(self) -> list[TensorKey]:
        """Those that may be quantized, and so need a range."""
        nodes = (self.nodes[index] for index in sorted(self.integer_nodes(self.all)))
        return list(dict.fromkeys(key for node in nodes for key in (*node.inputs, *node.outputs)))

    def float_only_kinds(self) -> list[str]:
        """Of the operators between layers that have no integer form."""
        return sorted(
            {self.nodes[index].kind for index in self._layer_of if not self._has_integer_form(index)}
        )

    def useful_ranges(
        self, seen: Mapping[TensorKey, ValueRange], outputs: Collection[TensorKey]
    ) -> dict[TensorKey, ValueRange]:
        """The ranges to quantize to, from those that the samples showed. `outputs` are the model's.

        Steps spent on values that no reader tells apart are wasted, and before a sigmoid those are most of them.
        """
        needs = dict.fromkeys(outputs, _EVERYTHING)
        for node in reversed(self.nodes):
            for key in node.inputs:
                needs[key] = _hull([self._need(node, key, needs), *([needs[key]] if key in needs else [])])
        ranges = {}
        for key, (low, high) in seen.items():
            low, high = min(max(low, needs.get(key, _EVERYTHING)[0]), 0.0), max(high, 0.0)
            ranges[key] = (low, high) if high > low else (0.0, 1.0)
        # A tensor that is only joined with others is rounded once, straight to their common scale.
        for index in sorted(self.integer_nodes(self.all), reverse=True):
            if (node := self.nodes[index]).role is Role.JOINS:
                for key in node.inputs:
                    if self._readers[key] == [index] and key not in outputs:
                        ranges[key] = ranges[node.outputs[0]]
        return ranges

    def _need(self, node: FileOperator, key: TensorKey, needs: Mapping[TensorKey, ValueRange]) -> ValueRange:
        """The values of an input beyond which the node's results no longer change."""
        if node.role in (Role.MOVES, Role.JOINS):
            return _hull([needs.get(output, _EVERYTHING) for output in node.outputs])
        if node.role is Role.RELU:
            return 0.0, math.inf
        factors = (self._producer(each) for each in node.inputs if node.role is Role.MULTIPLIES)
        is_silu = any(each and each.role is Role.SIGMOID and each.inputs == (key,) for each in factors)
        return (_SIGMOID_FLOOR, math.inf) if node.role is Role.SIGMOID or is_silu else _EVERYTHING

    def _decodes(self, node: FileOperator) -> bool:
        """Whether it weighs the results of a softmax, as YOLOv8 does to turn a distribution into a distance."""
        source = self._producer(node.inputs[0])
        while source and source.role is Role.MOVES:
            source = self._producer(source.inputs[0])
        return source is not None and source.role is Role.SOFTMAX

    def _has_integer_form(self, index: int) -> bool:
        return self.nodes[index].role not in (Role.SOFTMAX, Role.FLOAT_ONLY)

    def _producer(self, key: TensorKey) -> FileOperator | None:
        return self.nodes[self._producers[key]] if key in self._producers else None

    def _followers(self, index: int) -> list[int]:
        return [reader for key in self.nodes[index].outputs for reader in self._readers[key]]


def _hull(ranges: Sequence[ValueRange]) -> ValueRange:
    return min(low for low, _ in ranges), max(high for _, high in ranges)
