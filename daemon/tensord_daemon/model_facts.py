"""What a trial finds out about a model's meaning. Its metadata is settled from this and from what others say."""

import msgspec

from tensord_shm.protocol.metadata import Head, OutputFacts, Statement
from tensord_shm.specs import PortSpec, Shape


class PictureInput(msgspec.Struct, frozen=True, kw_only=True):
    """The input that takes a picture."""

    port: PortSpec
    shape: Shape
    """With a batch of one, and DYNAMIC only for a side."""
    tried_shape: Shape
    """The one that the outputs' shapes are for."""


class ModelFacts(msgspec.Struct, frozen=True, kw_only=True):
    """Of the first signature."""

    statements: tuple[tuple[str, Statement], ...] = ()
    """The file's own, each with where it comes from, the strongest first."""
    picture: PictureInput | None = None
    outputs: tuple[OutputFacts, ...] | None = None
    """None if their shapes are dynamic, and no run has shown them."""
    head: Head = Head()
    """As the shapes, the graph and a run on a blank picture show it."""
    gives_mask: bool = False
    """Whether a sigmoid gives a value for each element of an input, as a denoiser's does."""
