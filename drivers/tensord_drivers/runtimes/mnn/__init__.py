"""MNN, on the CPU or on one of its other backends."""

from tensord_drivers.runtimes.mnn.driver import MnnDriver

__all__ = ["MnnDriver"]
