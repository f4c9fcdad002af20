"""Building small models that have variables."""

import pytest

from tensord_drivers.formats.tflite.writer import write_model
from tests.support.engine.case import Case
from tests.support.subjects import tflite_operation


class Stateful(Case):
    """A model of int32 vectors, and the subgraph that gives its variables their first values."""

    def __init__(self, **first_values):
        super().__init__(0)
        self.initializer = Case(0)
        for name, values in first_values.items():
            self.assign(name, self.initializer.constant(values), self.initializer)
        self.graph.operations.append(tflite_operation("CALL_ONCE", [], [], init_subgraph_index=1))

    @property
    def model(self):
        return write_model(self.graph, self.initializer.graph)

    def handle(self, name, case):
        handle = case.tensor("resource", ())
        case.graph.operations.append(tflite_operation("VAR_HANDLE", [], [handle], shared_name=name))
        return handle

    def assign(self, name, value, case=None):
        case = case or self
        case.graph.operations.append(
            tflite_operation("ASSIGN_VARIABLE", [self.handle(name, case), value], [])
        )

    def read(self, name, final=False):
        value = self.apply("READ_VARIABLE", [self.handle(name, self)], "int32", final=final)
        self.graph.tensors[value].shape = (2,)
        return value


def store_and_apply():
    """Two signatures on one variable, which starts at ones: `store` writes x to it, and `apply` multiplies x by it."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    flatbuffers = pytest.importorskip("flatbuffers")
    apply, store = (Stateful(gain=[1, 1]) for _ in range(2))
    for case in (apply, store):
        case.graph.inputs = (case.tensor("int32", (2,)),)
    apply.apply("MUL", [apply.graph.inputs[0], apply.read("gain")], "int32")
    store.assign("gain", store.graph.inputs[0])
    store.apply("ADD", 2 * store.graph.inputs, "int32")
    model = schema.ModelT.InitFromPackedBuf(write_model(apply.graph, apply.initializer.graph, store.graph))

    def ports(name, indices):
        entry = schema.TensorMapT()
        entry.name, [entry.tensorIndex] = name, indices
        return [entry]

    model.signatureDefs = []
    for name, index, case in (("apply", 0, apply), ("store", 2, store)):
        signature = schema.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = name, index
        signature.inputs, signature.outputs = ports("x", case.graph.inputs), ports("y", case.graph.outputs)
        model.signatureDefs.append(signature)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
