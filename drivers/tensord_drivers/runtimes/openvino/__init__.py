"""OpenVINO, on the CPU or on one of its other devices."""

from tensord_drivers.runtimes.openvino.driver import OpenVinoDriver
from tensord_drivers.runtimes.openvino.reading import import_openvino

__all__ = ["OpenVinoDriver", "import_openvino"]
