"""Running a session on shared memory through an IOBinding.

An output can be bound only with its exact shape. Where that is not static it is predicted, from an earlier
run with the same input shapes or else from the names of the dimensions. The runtime checks the prediction,
and a run that it refuses is repeated with outputs of its own, which is safe as a session has no state.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_drivers.adapters import reason, view_of
from tensord_drivers.interface import Binding, Instance
from tensord_drivers.runtimes.onnxruntime.description import SessionFacts
from tensord_shm.errors import RunFailedError
from tensord_shm.specs import Shape

_REMEMBERED_SIZES = 256


class ShapePredictor:
    """The output shapes that input shapes lead to. Shared by a program's instances, on any thread."""

    def __init__(self, description: SessionFacts) -> None:
        self._formulas = description.formulas
        self._unpredictable = set(description.unbindable)
        self._seen: dict[tuple[Shape, ...], Sequence[Shape]] = {}
        self._lock = threading.Lock()

    def predict(self, inputs: tuple[Shape, ...]) -> list[Shape | None]:
        shapes: Sequence[Shape | None] = self._seen.get(inputs) or [
            None if sizes is None else tuple(n if isinstance(n, int) else inputs[n[0]][n[1]] for n in sizes)
            for sizes in self._formulas
        ]
        return [None if index in self._unpredictable else shape for index, shape in enumerate(shapes)]

    def give_up(self) -> None:
        self._unpredictable.update(range(len(self._formulas)))

    def learn(self, inputs: tuple[Shape, ...], outputs: Sequence[Shape]) -> None:
        with self._lock:
            before = self._seen.pop(inputs, outputs)
            self._unpredictable.update(index for index, shape in enumerate(outputs) if shape != before[index])
            self._seen[inputs] = outputs
            if len(self._seen) > _REMEMBERED_SIZES:
                del self._seen[next(iter(self._seen))]


class SessionInstance(Instance):
    """A session is thread-safe, and each run allocates its working memory, so an instance has nothing of its own."""

    def __init__(self, session: Any, description: SessionFacts, predictor: ShapePredictor) -> None:
        self.session = session
        self.signature = description.signature
        self.predictor = predictor

    def bind(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[np.uint8]]) -> Binding:
        return _SessionBinding(self, inputs, outputs, {})

    def bind_optional(
        self,
        inputs: Sequence[NDArray[Any]],
        outputs: Sequence[NDArray[np.uint8]],
        optional_inputs: Mapping[str, NDArray[Any]],
    ) -> Binding:
        return _SessionBinding(self, inputs, outputs, optional_inputs)


class _SessionBinding(Binding):
    def __init__(
        self,
        instance: SessionInstance,
        inputs: Sequence[NDArray[Any]],
        outputs: Sequence[NDArray[np.uint8]],
        optional_inputs: Mapping[str, NDArray[Any]],
    ) -> None:
        self._session = instance.session
        self._signature = instance.signature
        self._predictor = instance.predictor
        names = (port.name for port in self._signature.inputs)
        self._inputs = {**dict(zip(names, inputs, strict=True)), **optional_inputs}
        self._buffers = outputs
        self._shapes = tuple(array.shape for array in inputs)
        self._io = self._session.io_binding()
        # A provider with memory of its own copies an input when it is bound, not when it is used.
        self._may_settle = all(port.zero_copy for port in self._signature.inputs)
        self._settled: list[NDArray[Any]] | None = None
        """The outputs, once a run has shown that the runtime writes them all in place."""

    def run(self) -> Sequence[NDArray[Any]]:
        try:
            if self._settled is not None:
                try:
                    self._session.run_with_iobinding(self._io)
                except RuntimeError:
                    self._settled = None
                    return self._run_into([None] * len(self._buffers))
                return self._settled
            predicted = self._predictor.predict(self._shapes)
            try:
                return self._run_into(predicted)
            except RuntimeError:
                if all(shape is None for shape in predicted):
                    raise
                results = self._run_into([None] * len(predicted))
                if predicted == self._predictor.predict(self._shapes):
                    self._predictor.give_up()  # The shapes were right, so every run would go twice.
                return results
        except Exception as error:  # The runtime's exceptions have no base class of their own.
            raise RunFailedError(f"ONNX Runtime failed on these inputs: {reason(error)}") from error

    def _run_into(self, shapes: Sequence[Shape | None]) -> list[NDArray[Any]]:
        """Bind everything afresh and run. The runtime allocates an output without a shape or without room."""
        io = self._io
        for name, array in self._inputs.items():
            io.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        io.clear_binding_outputs()
        views = {}
        for port, buffer, shape in zip(self._signature.outputs, self._buffers, shapes, strict=True):
            view = view_of(buffer, port.dtype, shape) if shape is not None else None
            views[port.name] = view
            if view is None:
                io.bind_output(port.name, "cpu")
            else:
                io.bind_output(port.name, "cpu", 0, view.dtype, view.shape, view.ctypes.data)
        self._session.run_with_iobinding(io)

        arrays = {
            name: view if view is not None and value.data_ptr() == view.ctypes.data else value.numpy()
            for (name, view), value in zip(views.items(), io.get_outputs(), strict=True)
        }
        results = [arrays[port.name] for port in self._signature.outputs]
        self._predictor.learn(self._shapes, [array.shape for array in results])
        if self._may_settle and all(arrays[name] is view for name, view in views.items()):
            self._settled = results
        else:
            io.clear_binding_outputs()  # Or the outputs that the runtime allocated would stay until the next run.
        return results

    def close(self) -> None:
        self._io = self._settled = None
        self._inputs, self._buffers = {}, ()
