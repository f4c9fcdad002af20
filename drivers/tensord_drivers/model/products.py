"""How many multiply-adds each kind of product takes.

The table of operators counts with these, and so do the drivers that cost a runtime's own graph, which may have
operators that the table lacks. Each of those only says which operand is which.
"""

import math
from collections.abc import Iterable, Sequence

from tensord_shm.specs import Shape


def convolution(image: Shape, weights: Shape) -> int:
    """`image` is the result, or for a transposed convolution the input. The weights' first axis is its channels."""
    return math.prod(image) * math.prod(weights[1:])


def matrix_product(a: Shape, result: Shape, *, transpose_a: bool) -> int:
    return math.prod(result) * math.prod(a[-2:-1] if transpose_a else a[-1:])


def recurrence(x: Shape, matrices: Iterable[Shape]) -> int:
    """Each row of x goes through each matrix."""
    return math.prod(x[:-1]) * sum(map(math.prod, matrices))


def attention(queries: Shape, keys: Iterable[Shape], result: Shape) -> int:
    """Each query meets every key, and each result every value. The keys may come in parts, as past and present."""
    return (math.prod(queries) + math.prod(result)) * sum(part[-2] for part in keys if len(part) > 1)


def einsum(equation: str, operands: Sequence[Shape]) -> int:
    """One for each combination of the indices. A single operand is only rearranged or summed."""
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str | None, int] = {}
    for term, shape in zip(terms, operands, strict=False):
        head, _, tail = term.partition("...")
        sizes |= zip(head, shape, strict=False)
        sizes |= zip(reversed(tail), reversed(shape), strict=False)
        sizes[None] = max(sizes.get(None, 1), math.prod(shape[len(head) : len(shape) - len(tail)]))
    return math.prod(sizes.values()) if len(operands) > 1 else 0
