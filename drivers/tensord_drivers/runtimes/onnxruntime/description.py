"""What the driver knows about a model beyond its session. It travels inside the exported model."""

import msgspec

from tensord_shm.specs import Cost, Signature

METADATA_KEY = "tensord.description"

InputAxis = tuple[int, int]
"""The size of an input, by its index, along an axis."""


class SessionFacts(msgspec.Struct, frozen=True, kw_only=True):
    signature: Signature
    formulas: tuple[tuple[int | InputAxis, ...] | None, ...]
    """Each output's shape in terms of the inputs' shapes, where the model claims to know it."""
    unbindable: frozenset[int]
    """The outputs that the runtime must allocate, mostly as their shapes depend on the inputs' values."""
    default_cost: Cost
    weight_bytes: int
