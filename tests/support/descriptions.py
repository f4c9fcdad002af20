"""Small descriptions of models, built an operation at a time."""

import numpy as np

from tensord_drivers.model.description import Operation, Origin, Subgraph, Tensor
from tensord_drivers.model.ports import default_shapes
from tensord_drivers.passes.settling import settle_shapes


class Described:
    def __init__(self):
        self.graph = Subgraph()

    def _add(self, tensor):
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, shape, dtype="float32", quantization=None):
        self.graph.inputs += (self._add(Tensor(dtype=dtype, shape=shape, quantization=quantization)),)
        return self.graph.inputs[-1]

    def constant(self, values, dtype="int32", quantization=None):
        return self._add(Tensor.constant(np.array(values, dtype), quantization))

    def apply(self, operator, *inputs, shape=(), **changes):
        """The output is like the first input but for `changes`, and claims to have `shape`."""
        first = self.graph.tensors[inputs[0]]
        output = self._add(
            Tensor(shape=shape, **{"dtype": first.dtype, "quantization": first.quantization} | changes)
        )
        origin = Origin(len(self.graph.operations), type(operator).__name__)
        self.graph.operations.append(Operation(operator, inputs, (output,), origin))
        return output

    def settled(self, *outputs):
        self.graph.outputs = outputs
        return settle_shapes(self.graph, default_shapes(self.graph))


def applied(rewrite, graph):
    """The result of a pass, which must have left its argument and the ports as they were."""
    before = repr(graph)
    result = rewrite(graph)
    assert repr(graph) == before
    assert (result.inputs, result.outputs) == (graph.inputs, graph.outputs)
    return result


def kinds(graph):
    return [type(operation.operator).__name__ for operation in graph.operations]
