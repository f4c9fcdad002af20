"""Turns a model's variables into ports, so that no later pass needs to know of state.

A subgraph gets one more input for each variable's value before a run, and one more output for its value afterwards.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from msgspec.structs import replace

from tensord_drivers.model.description import ABSENT, Model, Operation, Subgraph, Tensor
from tensord_drivers.model.operators import Identity, Opaque
from tensord_drivers.model.refusals import RefusalError, UnsupportedOperationError, require
from tensord_drivers.passes.rewriting import refused

Variables = Mapping[Hashable, Tensor]
"""The constant with which each begins, by its name."""

_PORTS = {"CALL_ONCE": (0, 0), "VAR_HANDLE": (0, 1), "READ_VARIABLE": (1, 1), "ASSIGN_VARIABLE": (2, 0)}
"""How many inputs and outputs each of the operators has."""


def _kind_of(operation: Operation) -> tuple[str, Mapping[str, Any]]:
    """The name and the options of a well-formed operation that concerns variables. Others have no name."""
    operator, ports = operation.operator, (len(operation.inputs), len(operation.outputs))
    if isinstance(operator, Opaque) and _PORTS.get(operator.name) == ports and ABSENT not in operation.inputs:
        return operator.name, operator.options
    return "", {}


def _variable_named(options: Mapping[str, Any]) -> Hashable:
    return options.get("container") or b"", options.get("shared_name") or b""


def _assigned_by(graph: Subgraph) -> Variables | None:
    """None unless assigning constants is all that the subgraph does."""
    handles: dict[int, Hashable] = {}
    values = {}
    for operation in graph.operations:
        kind, options = _kind_of(operation)
        if kind == "VAR_HANDLE":
            handles[operation.outputs[0]] = _variable_named(options)
        elif kind == "ASSIGN_VARIABLE" and operation.inputs[0] in handles:
            values[handles[operation.inputs[0]]] = graph.tensors[operation.inputs[1]]
        else:
            return None
    return None if any(value.data is None or value.sparse for value in values.values()) else values


def initializers(model: Model) -> dict[int, Variables]:
    """What each subgraph that is called once assigns, if that is only constants."""
    called = {
        options.get("init_subgraph_index", 0)
        for graph in model.subgraphs
        for kind, options in map(_kind_of, graph.operations)
        if kind == "CALL_ONCE"
    }
    assigned = {index: _assigned_by(model.subgraphs[index]) for index in sorted(called)}
    return {index: values for index, values in assigned.items() if values is not None}


def variables_of(initial: Mapping[int, Variables]) -> Variables:
    """Those of the whole model. All its subgraphs have ports for them all, in this order."""
    return {name: tensor for values in initial.values() for name, tensor in values.items()}


def thread_variables(graph: Subgraph, initial: Mapping[int, Variables]) -> Subgraph:
    """A read becomes the tensor that was last assigned. An operation that cannot be followed stays opaque."""
    variables, tensors, operations = variables_of(initial), list(graph.tensors), []
    handles: dict[int, Hashable] = {}

    def computed_like(tensor: Tensor) -> int:
        tensors.append(replace(tensor, data=None, variable=False))
        return len(tensors) - 1

    def passed_on(operation: Operation, source: int, target: int) -> Operation:
        if tensors[source].dtype != tensors[target].dtype:
            raise UnsupportedOperationError(
                f"its variable is both {tensors[source].dtype} and {tensors[target].dtype}"
            )
        return replace(operation, operator=Identity(), inputs=(source,), outputs=(target,))

    def access(operation: Operation) -> Operation:
        require(operation.inputs[0] in handles, "its first input names no variable")
        name = handles[operation.inputs[0]]
        if operation.outputs:
            if name not in latest:
                raise UnsupportedOperationError("its variable has no constant to begin with")
            return passed_on(operation, latest[name], operation.outputs[0])
        latest[name] = computed_like(tensors[operation.inputs[1]])
        return passed_on(operation, operation.inputs[1], latest[name])

    latest = {name: computed_like(tensor) for name, tensor in variables.items()}
    inputs = (*graph.inputs, *latest.values())
    for operation in graph.operations:
        kind, options = _kind_of(operation)
        try:
            if kind == "VAR_HANDLE":
                handles[operation.outputs[0]] = _variable_named(options)
            elif kind != "CALL_ONCE":
                operations.append(access(operation) if kind else operation)
            elif options.get("init_subgraph_index", 0) not in initial:
                raise UnsupportedOperationError("it does more than give variables constants")
        except RefusalError as refusal:
            operations.append(refused(operation, refusal))
    outputs = (*graph.outputs, *(latest[name] for name in variables))
    return replace(graph, tensors=tensors, operations=operations, inputs=inputs, outputs=outputs)
