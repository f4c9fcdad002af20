"""Work on a camera frame's pixels: the binding of native/frames/frames.h."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensord_native import libraries

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_LARGEST_CELL_SIDE = 1024


def instruction_sets() -> tuple[str, ...]:
    """Those that this CPU runs, fastest first. All give the same bytes."""
    ffi, library = libraries.load("frames")
    names: list[str] = []
    while name := library.tensord_frames_instruction_set(len(names)):
        names.append(ffi.string(name).decode())
    return tuple(names)


class Converter:
    """Carries out conversion records. It keeps scratch memory, so each thread needs its own."""

    def __init__(self, instruction_set: str | None = None) -> None:
        self._ffi, library = libraries.load("frames")
        index = 0 if instruction_set is None else instruction_sets().index(instruction_set)
        handle = library.tensord_converter_create(index)
        if not handle:
            raise MemoryError("no memory for a frame converter")
        self._handle = self._ffi.gc(handle, library.tensord_converter_destroy)
        self._run = library.tensord_converter_run

    def convert(
        self, record: bytes, source_address: int, source_nbytes: int, target_address: int, target_nbytes: int
    ) -> None:
        """Fill the target from the frame, without the GIL. The record need not be trustworthy.

        Raises ValueError, with the target untouched, if the record is unsound or does not fit the memory.
        """
        refusal = self._run(
            self._handle, record, len(record), source_address, source_nbytes, target_address, target_nbytes
        )
        if refusal:
            raise ValueError(self._ffi.string(refusal).decode())


def coarsen(luma: NDArray[np.uint8], cell_side: int) -> NDArray[np.uint8]:
    """The mean brightness of each whole square of `cell_side` pixels. `luma` may have any strides."""
    import numpy as np  # Not at the top, since a worker needs only the converter.

    if luma.dtype != np.uint8 or luma.ndim != 2 or not 0 < cell_side <= _LARGEST_CELL_SIDE:
        raise ValueError(f"cannot coarsen {luma.dtype} of shape {luma.shape} by {cell_side}")
    ffi, library = libraries.load("frames")
    cells = np.empty([side // cell_side for side in luma.shape], np.uint8)
    source, target = (ffi.cast("uint8_t *", array.ctypes.data) for array in (luma, cells))
    library.tensord_coarsen(source, *luma.strides, cell_side, target, *cells.shape)
    return cells
