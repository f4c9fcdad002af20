"""Logging that cannot wear out an SD card, and in which a client's text stays text."""

import importlib.util
import logging
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from tensord_shm.text import printable

BURST = 20
"""Lines that one place in the code may log at once."""
SECONDS_PER_LINE = 60
"""What it may log after that."""


@dataclass
class _Bucket:
    lines: float
    updated: float
    suppressed: int = 0


class RateLimit(logging.Filter):
    """A token bucket for each place that logs. The next line that passes says how many did not."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._buckets: dict[tuple[str, int], _Bucket] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        now = self._clock()
        bucket = self._buckets.setdefault((record.pathname, record.lineno), _Bucket(BURST, now))
        bucket.lines = min(BURST, bucket.lines + (now - bucket.updated) / SECONDS_PER_LINE)
        bucket.updated = now
        if bucket.lines < 1:
            bucket.suppressed += 1
            return False
        bucket.lines -= 1
        note = f" ({bucket.suppressed} similar lines were suppressed)" if bucket.suppressed else ""
        record.msg, record.args = printable(record.getMessage()[:2000]) + note, ()
        bucket.suppressed = 0
        return True


def configure(level: str) -> None:
    handler: logging.Handler
    if _stderr_is_journal() and importlib.util.find_spec("systemd"):
        from systemd.journal import JournalHandler

        # What `extra=` names, such as TENSORD_MODEL, becomes a field of the entry.
        handler = JournalHandler(SYSLOG_IDENTIFIER="tensord")
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("tensord: %(levelname)s: %(message)s"))
    handler.addFilter(RateLimit())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)


def _stderr_is_journal() -> bool:
    info = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{info.st_dev}:{info.st_ino}"
