"""From a built graph to a TFLite file, which every driver that reads TFLite can then run.

Each operation has a recipe that emits TFLite operators through a GraphBuilder, which infers and checks
their shapes. Where TFLite has no integer kernel for a quantized operation, the recipe computes in float32.
"""

from tensord_drivers.formats.graph.translation import lower, supported_operations

__all__ = ["lower", "supported_operations"]
