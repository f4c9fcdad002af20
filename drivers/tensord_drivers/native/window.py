"""The geometry of convolutions and pooling."""

from typing import NamedTuple

from tensord_drivers.native.node import Node
from tensord_drivers.native.values import UnsupportedError, require
from tensord_shm.specs import Shape

_MAX_REACH = 1 << 24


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

    def output_shape(self, channels: int) -> Shape:
        return self.batch, self.y.output, self.x.output, channels

    def encode(self) -> tuple[int, ...]:
        """A td_window."""
        y, x = self.y, self.x
        sizes = (self.batch, y.size, x.size, self.channels, y.output, x.output)
        return (*sizes, y.kernel, x.kernel, y.stride, x.stride, y.dilation, x.dilation, y.before, x.before)


def slide(node: Node, shape: Shape, kernel: Shape, dilation: Shape = (1, 1)) -> Window:
    """The window that a node's padding and strides give over NHWC images."""
    padding = node.attribute("padding", None)
    require(padding in ("SAME", "VALID"), f"its padding is {padding}")
    axes = []
    for size, taps, name, spacing in zip(shape[1:3], kernel, ("stride_h", "stride_w"), dilation, strict=True):
        axis = Axis(size, 0, taps, node.setting(name), spacing)
        if axis.reach > _MAX_REACH:
            raise UnsupportedError(f"its window spans {axis.reach:,} pixels")
        output = (size - (1 if padding == "SAME" else axis.reach)) // axis.stride + 1
        if output < 1:
            raise UnsupportedError(f"its window of {axis.reach} does not fit an input of shape {shape}")
        axes.append(axis._replace(output=output, before=max(axis.span(output) - size, 0) // 2))
    return Window(shape[0], axes[0], axes[1], shape[3])
