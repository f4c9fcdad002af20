"""Arithmetic on sizes, some of which are not known until a run."""

from collections.abc import Iterable, Sequence

from tensord_drivers.model.refusals import MalformedError
from tensord_shm.specs import DYNAMIC, Shape


class _Unknown(int):
    """Like NaN, it absorbs arithmetic and is neither less nor greater than anything. It equals DYNAMIC."""

    def _absorb(self, other: object) -> "_Unknown":
        return self

    def _unordered(self, other: object) -> bool:
        return False

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _absorb
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _absorb
    __lt__ = __le__ = __gt__ = __ge__ = _unordered


UNKNOWN: int = _Unknown(DYNAMIC)
"""Test for it with `is`, which tells it from a -1 that a constant holds."""


def with_unknowns(shape: Shape) -> Shape:
    return tuple(UNKNOWN if size == DYNAMIC else size for size in shape)


def is_known(sizes: Iterable[int]) -> bool:
    return _Unknown not in map(type, sizes)


def differ(a: int, b: int) -> bool:
    """Whether two sizes are known to be unequal."""
    return a < b or a > b


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def exact_div(a: int, b: int, what: str) -> int:
    if b < 1 or a % b > 0:
        raise MalformedError(f"{what}, {a}, is not a multiple of {b}")
    return a // b


def agree(a: Shape, b: Shape) -> Shape:
    """The shape that both describe."""
    if len(a) != len(b) or any(map(differ, a, b)):
        raise MalformedError(f"the shapes {a} and {b} must be equal")
    return tuple(y if x is UNKNOWN else x for x, y in zip(a, b, strict=True))


def broadcast(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        fixed = {size for size in sizes if size is not UNKNOWN and size != 1}
        if len(fixed) > 1:
            raise MalformedError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(fixed.pop() if fixed else 1 if is_known(sizes) else UNKNOWN)
    return tuple(result)


def of_rank(shape: Shape, rank: int, what: str = "the input") -> Shape:
    if len(shape) != rank:
        raise MalformedError(f"{what} must have {rank} dimensions, but has the shape {shape}")
    return shape


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that counts from the start."""
    if not -rank <= axis < rank:
        raise MalformedError(f"there is no axis {axis} among {rank} dimensions")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    positive = tuple(axis_of(axis, rank) for axis in axes)
    if len(set(positive)) != len(positive):
        raise MalformedError(f"the axes {tuple(axes)} name one axis twice")
    return positive


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with any number of sizes in place of one."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def inserted(shape: Shape, axis: int, size: int) -> Shape:
    axis = axis_of(axis, len(shape) + 1)
    return (*shape[:axis], size, *shape[axis:])
