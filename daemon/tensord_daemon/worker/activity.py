"""Counts and recent timings. Recording is a few additions; the arithmetic waits until somebody asks."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensord_shm.protocol.status import Activity, Percentiles

_SAMPLES = 256
_WINDOW_NS = 5 * 10**9


@dataclass(eq=False, slots=True)
class RunTally:
    runs: int = 0
    failed: int = 0
    dropped: int = 0
    copies: int = 0
    busy: int = 0
    """Nanoseconds of lane time."""
    recent: deque[tuple[int, int, int]] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    """When the latest runs were queued, started and finished."""

    def add(self, other: "RunTally") -> None:
        self.runs += other.runs
        self.failed += other.failed
        self.dropped += other.dropped
        self.copies += other.copies
        self.busy += other.busy


def summarise(tallies: Iterable[RunTally], now: int) -> Activity:
    total = RunTally()
    samples: list[tuple[int, int, int]] = []
    rate = 0.0
    for tally in tallies:
        total.add(tally)
        recent = tally.recent.copy()
        samples += recent
        ends = [finished for _, _, finished in recent if finished > now - _WINDOW_NS]
        if len(ends) > 1:
            rate += (len(ends) - 1) * 1e9 / max(now - ends[0], 1)
    return Activity(
        runs=total.runs,
        failed=total.failed,
        dropped=total.dropped,
        copies=total.copies,
        busy_seconds=total.busy / 1e9,
        rate=rate,
        queue_ms=_percentiles([started - queued for queued, started, _ in samples]),
        run_ms=_percentiles([finished - started for _, started, finished in samples]),
    )


def _percentiles(nanoseconds: list[int]) -> Percentiles:
    if not nanoseconds:
        return Percentiles()
    nanoseconds.sort()
    count = len(nanoseconds)
    return Percentiles(p50=nanoseconds[count // 2] / 1e6, p99=nanoseconds[count * 99 // 100] / 1e6)
