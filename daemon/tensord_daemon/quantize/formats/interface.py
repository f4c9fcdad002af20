"""What quantizing needs of a format."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from tensord_daemon.quantize.layers import FileOperator, TensorKey, ValueRange
from tensord_shm.specs import Shape

Arrays = Sequence[NDArray[Any]]

ALREADY_QUANTIZED = "the model is already quantized, so there is nothing to do; `tensord bench` times it"


class FloatModel(Protocol):
    """A model in plain float32, whatever its weights were stored in."""

    nodes: list[FileOperator]
    outputs: Collection[TensorKey]

    def prepare_for(self, shapes: Collection[tuple[Shape, ...]]) -> None:
        """Takes the shapes that the samples give the inputs. It may fix the inputs to them, and change `nodes`."""

    def observer(self, tensors: Sequence[TensorKey]) -> Callable[[Arrays], list[ValueRange]]:
        """A function from the model's inputs to the least and the greatest value of each of these tensors."""

    def quantized(self, nodes: Collection[int], ranges: Mapping[TensorKey, ValueRange]) -> bytes:
        """A file with the same ports, in which these nodes compute on 8-bit integers."""
