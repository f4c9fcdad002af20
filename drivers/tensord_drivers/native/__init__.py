"""Our own engine for quantized TFLite models: the reference kernels' results, on every CPU."""

from tensord_drivers.native.driver import NativeDriver
from tensord_drivers.native.profile import Layer, profile_layers

__all__ = ["Layer", "NativeDriver", "profile_layers"]
