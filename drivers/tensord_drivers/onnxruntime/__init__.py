"""ONNX Runtime, on the CPU or on an execution provider."""

from tensord_drivers.onnxruntime.driver import OnnxRuntimeDriver

__all__ = ["OnnxRuntimeDriver"]
