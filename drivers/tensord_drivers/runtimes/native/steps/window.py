"""The geometry of convolutions and pooling."""

from typing import NamedTuple

from tensord_shm.specs import Shape


class Axis(NamedTuple):
    """Output position i covers the inputs i * stride - before + k * dilation, for k below `kernel`."""

    size: int
    output: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def span(self, outputs: int) -> int:
        """The padded input positions under this many outputs."""
        return (outputs - 1) * self.stride + self.reach

    @property
    def padded(self) -> bool:
        return self.before != 0 or self.span(self.output) > self.size


class Window(NamedTuple):
    batch: int
    y: Axis
    x: Axis
    channels: int

    @property
    def pointwise(self) -> bool:
        return all(axis == Axis(axis.size, axis.size) for axis in (self.y, self.x))

    def output_shape(self, channels: int) -> Shape:
        return self.batch, self.y.output, self.x.output, channels

    def encode(self) -> tuple[int, ...]:
        """A td_window."""
        y, x = self.y, self.x
        sizes = (self.batch, y.size, x.size, self.channels, y.output, x.output)
        return (*sizes, y.kernel, x.kernel, y.stride, x.stride, y.dilation, x.dilation, y.before, x.before)
