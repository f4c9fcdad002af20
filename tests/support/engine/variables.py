"""Building small models that have variables."""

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
