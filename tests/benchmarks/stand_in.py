"""A model that does next to nothing, so that a benchmark measures only the way to it."""

import numpy as np

import tensord


def first_element(shape, dtype="int8"):
    """Its output is the first element of its input."""
    graph = tensord.Graph()
    data = graph.add_tensor(dtype, shape)
    rank = len(shape)
    begin, size = (graph.add_tensor("int32", (rank,), data=np.full(rank, each, np.int32)) for each in (0, 1))
    result = graph.add_tensor(dtype, (1,) * rank)
    graph.add_operation("SLICE", [data, begin, size], [result])
    graph.specify_inputs_and_outputs([data], [result])
    graph.finish()
    return graph
