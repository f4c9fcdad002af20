"""ONNX Runtime's exceptions, which it has in `onnxruntime.capi.onnxruntime_pybind11_state`."""

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]


class Fail(Exception): ...


class InvalidArgument(Exception): ...


class NoSuchFile(Exception): ...


class NoModel(Exception): ...


class EngineError(Exception): ...


class RuntimeException(Exception): ...


class InvalidProtobuf(Exception): ...


class ModelLoaded(Exception): ...


class NotImplemented(Exception): ...


class InvalidGraph(Exception): ...


class EPFail(Exception): ...


class LoadFailed(Fail, InvalidArgument, InvalidGraph, NotImplemented, RuntimeException):
    """The daemon does not pass on which of these the runtime raised, so a handler for any of them gets it."""


class RunFailed(Fail, InvalidArgument, RuntimeException):
    """As with LoadFailed."""
