"""What the last operations of a graph tell about an output."""

from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple

from tensord_shm.specs import Shape

Effect = Literal["keeps", "squashes", "normalizes", "weighs", "other"]
"""What an operation does to values. It `keeps` them if it only moves or converts those of one tensor,
or adds a constant to them. It `squashes` each into a probability, `normalizes` them into probabilities that add
up to one, or `weighs` them into logits."""

_LONGEST_ENDING = 32


class Producer(NamedTuple):
    """The operation that writes a tensor."""

    role: Effect
    source: Hashable = None
    """The tensor whose values it keeps."""
    quantization_step: float = 0
    """Of the integers that it dequantizes."""
    shifts: bool = False
    """Whether it adds a constant, after which probabilities may no longer be any."""


class Ending(NamedTuple):
    logits: bool | None = None
    hidden_step: float = 0
    """Of the integers that its values last were."""
    squashed: bool = False
    """Whether each value is a probability by itself, as after a sigmoid."""


class GraphFacts(NamedTuple):
    endings: Mapping[str, Ending]
    """By the output's name."""
    class_count: int | None = None
    """Of a detector whose last operation states it."""
    picture_shape: Shape | None = None
    """Where the first convolution has the channels of an input that states none of its sizes."""


def trace_ending(steps: Mapping[Hashable, Producer], output: Hashable) -> Ending:
    hidden_step, shifted = 0.0, False
    for _ in range(_LONGEST_ENDING):
        step = steps.get(output, Producer("other"))
        if step.role != "keeps":
            probable = step.role in ("squashes", "normalizes") and not shifted
            logits = True if step.role == "weighs" else False if probable else None
            return Ending(logits, hidden_step, probable and step.role == "squashes")
        hidden_step, shifted = hidden_step or step.quantization_step, shifted or step.shifts
        output = step.source
    return Ending()
