"""Our own engine for quantized TFLite models: the reference kernels' results, on every CPU."""

from tensord_drivers.runtimes.native.driver import NativeDriver

__all__ = ["NativeDriver"]
