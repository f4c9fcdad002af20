"""Finds the layers that quantizing hurts most, without measuring each."""

import heapq
from collections.abc import Callable, Iterator, Sequence

_FIRST_GROUPS = 8


def worst_first(layers: Sequence[int], damage: Callable[[Sequence[int]], float]) -> Iterator[int]:
    """`damage` measures a model in which only the given layers are quantized. It is called as late as can be.

    A group of layers does about as much damage as its worst one, or more. So the worst group is halved until it is a
    single layer, which is then the worst of all, and the harmless groups are never looked into.
    """
    queue: list[tuple[float, Sequence[int]]] = []

    def divide(group: Sequence[int], parts: int) -> None:
        size = -(-len(group) // parts)
        for start in range(0, len(group), size):
            part = group[start : start + size]
            heapq.heappush(queue, (-damage(part), part))

    divide(layers, _FIRST_GROUPS)
    while queue:
        _, group = heapq.heappop(queue)
        if len(group) == 1:
            yield group[0]
        else:
            divide(group, 2)
