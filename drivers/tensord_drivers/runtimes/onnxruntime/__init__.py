"""ONNX Runtime, on the CPU or on an execution provider."""

from tensord_drivers.runtimes.onnxruntime.driver import OnnxRuntimeDriver

__all__ = ["OnnxRuntimeDriver"]
