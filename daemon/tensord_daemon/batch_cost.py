"""A model's cost at any batch size, from two that its trial measures. For runtimes that must load a model to tell."""

from collections.abc import Callable, Sequence

import msgspec

from tensord_shm.specs import DYNAMIC, Cost, Shape, Signature

_MAX_FIGURE = 2**63 - 1
_NEARLY = 0.95


class BatchCost(msgspec.Struct, frozen=True, kw_only=True):
    """Of a signature whose arithmetic is proportional to the first size of its inputs."""

    one_row: Cost
    bytes_per_row: int
    """What each further row adds to the working memory."""

    @classmethod
    def measure(
        cls,
        signature: Signature,
        default: Cost,
        cost_at: Callable[[Sequence[Shape]], Cost],
        *,
        counts_weights: bool,
    ) -> "BatchCost | None":
        """None if there is no batch, or if its rows are not equal work, as in attention along the first axis.

        `counts_weights` says that the working memory includes the weights. Otherwise, memory that does not grow with
        the batch is a passing peak, such as a normalised copy of a weight, which hides how fast the rest grows.
        """
        rows = _rows(signature, [port.default_shape for port in signature.inputs])
        if not rows or not default.flops:
            return None
        if rows > 1:
            one, many = cost_at(_with_rows(signature, 1)), default
        else:
            one, many, rows = default, cost_at(_with_rows(signature, 2)), 2
        if abs(many.flops - rows * one.flops) > rows:  # A runtime may round its figures.
            return None
        if not counts_weights and many.working_bytes < _NEARLY * rows * one.working_bytes:
            return None
        return cls(one_row=one, bytes_per_row=max(many.working_bytes - one.working_bytes, 0) // (rows - 1))

    def at(self, signature: Signature, shapes: Sequence[Shape]) -> Cost | None:
        """None unless the shapes differ from the default ones in the batch alone."""
        if not (rows := _rows(signature, shapes)):
            return None
        return Cost(
            flops=min(rows * self.one_row.flops, _MAX_FIGURE),
            working_bytes=min(self.one_row.working_bytes + (rows - 1) * self.bytes_per_row, _MAX_FIGURE),
        )


def _with_rows(signature: Signature, rows: int) -> list[Shape]:
    return [
        (rows, *port.default_shape[1:]) if port.shape[:1] == (DYNAMIC,) else port.default_shape
        for port in signature.inputs
    ]


def _rows(signature: Signature, shapes: Sequence[Shape]) -> int:
    """The number for which `_with_rows` gives these shapes, or 0."""
    firsts = (
        shape[0]
        for port, shape in zip(signature.inputs, shapes, strict=True)
        if shape and port.shape[:1] == (DYNAMIC,)
    )
    rows = next(firsts, 0)
    return rows if _with_rows(signature, rows) == list(shapes) else 0
