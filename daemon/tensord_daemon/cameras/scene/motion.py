"""Tells whether a picture is worth running the model on.

A picture is compared with the one that the model saw last, not with the one before it, so that a slow change adds up.
The comparison is between the mean brightnesses of small cells, in which a sensor's noise cancels out.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensord_daemon.cameras.scene.regions import Polygon, contains
from tensord_daemon.cameras.scene.tracker import Box
from tensord_native.frames import coarsen

REFRESH_SECONDS = 10.0
"""A still scene is looked at again after this long."""

_CELLS_ALONG_LONG_SIDE = 160
_SMALLEST_CELL_SIDE = 4
_CHANGED_LEVELS = 12
_CHANGED_CELLS = 2


class MotionGate:
    def __init__(self, ignore: Sequence[Polygon] = (), crop: Box = (0, 0, 1, 1)) -> None:
        """Nothing counts within `ignore`, where a clock may tick, or outside `crop`. Both are in fractions."""
        self._ignore, self._crop = ignore, crop
        self._seen: NDArray[np.int16] | None = None
        self._seen_at = 0.0
        self._watched = np.zeros((0, 0), bool)

    def admits(self, luma: NDArray[np.uint8], time: float, *, anyway: bool = False) -> bool:
        """Whether the model should see this picture. If so, later ones are compared with it."""
        cells = _cells(luma)
        if self._seen is None or self._seen.shape != cells.shape:
            self._watched = self._watched_cells(*cells.shape)
        elif not anyway and 0 <= time - self._seen_at < REFRESH_SECONDS:
            changed = (np.abs(cells - self._seen) >= _CHANGED_LEVELS) & self._watched
            if np.count_nonzero(changed) < _CHANGED_CELLS:
                return False
        self._seen, self._seen_at = cells, time
        return True

    def _watched_cells(self, rows: int, columns: int) -> NDArray[np.bool_]:
        x, y = (np.arange(columns) + 0.5) / columns, (np.arange(rows)[:, None] + 0.5) / rows
        x0, y0, x1, y1 = self._crop
        watched: NDArray[np.bool_] = (x0 <= x) & (x < x1) & (y0 <= y) & (y < y1)
        for polygon in self._ignore:
            watched &= ~contains(polygon, x, y)
        return watched


def _cells(luma: NDArray[np.uint8]) -> NDArray[np.int16]:
    if luma.ndim == 3:  # RGB or BGR. These weights are near enough to those of luma, in either order.
        first, green, last = (_cells(luma[..., channel]) for channel in range(3))
        return (first + 2 * green + last) // 4
    side = max(max(luma.shape) // _CELLS_ALONG_LONG_SIDE, _SMALLEST_CELL_SIDE)
    return coarsen(luma, min(side, *luma.shape)).astype(np.int16)
