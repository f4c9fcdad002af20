"""LiteRT, or its predecessor tflite-runtime, on the CPU or on an external delegate."""

from tensord_drivers.runtimes.litert.driver import LiteRtDriver

__all__ = ["LiteRtDriver"]
