"""Memory as the worker knows it: by address, and as an array only for a driver that needs one.

So a worker that runs only the native engine's saved plans never imports numpy, which would take 9 MB.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from tensord_shm.specs import PortSpec, Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Pages:
    """Stands for mapped memory. Every region and every array in it refers to this object, and so keeps it mapped."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.address = address
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, False),
        }


class MappedRegion:
    """Flat bytes, unless it has a dtype and a shape."""

    def __init__(
        self, pages: Pages, address: int, nbytes: int, dtype: str = "uint8", shape: Shape | None = None
    ) -> None:
        self.address = address
        self.nbytes = nbytes
        self.shape = (nbytes,) if shape is None else shape
        self._pages = pages
        self._dtype = dtype

    def part(self, offset: int, nbytes: int) -> MappedRegion:
        assert offset + nbytes <= self.nbytes
        return MappedRegion(self._pages, self.address + offset, nbytes)

    def tensor(self, spec: PortSpec, shape: Shape) -> MappedRegion:
        """At the start of this region."""
        assert spec.nbytes(shape) <= self.nbytes
        return MappedRegion(self._pages, self.address, spec.nbytes(shape), spec.dtype, shape)

    def overlaps(self, other: MappedRegion) -> bool:
        return max(self.address, other.address) < min(
            self.address + self.nbytes, other.address + other.nbytes
        )

    @functools.cached_property
    def array(self) -> NDArray[Any]:
        import numpy as np

        start = self.address - self._pages.address
        return np.asarray(self._pages)[start : start + self.nbytes].view(self._dtype).reshape(self.shape)
