"""Logging that cannot wear out an SD card, and in which a client's text stays text."""

import logging
import os
import sys
import syslog
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TextIO

from tensord_shm.text import printable

BURST = 20
"""Lines that one place in the code may log at once."""
SECONDS_PER_LINE = 60
"""What it may log after that."""

_LINE_LENGTH = 2000
_TRACEBACK_LINES = 60
_PRIORITIES = {
    logging.DEBUG: syslog.LOG_DEBUG,
    logging.INFO: syslog.LOG_INFO,
    logging.WARNING: syslog.LOG_WARNING,
    logging.ERROR: syslog.LOG_ERR,
}


def printable_lines(message: str) -> list[str]:
    """Our own messages indent their further lines. Any other line break came from a user's text."""
    return [printable(line) for line in message.split("\n  ")]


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
        record.msg, record.args = " | ".join(printable_lines(record.getMessage()[:_LINE_LENGTH])) + note, ()
        bucket.suppressed = 0
        if record.exc_info:
            # An exception can quote a client. Indented, its lines cannot pass for entries of their own.
            lines = logging.Formatter().formatException(record.exc_info).split("\n")[-_TRACEBACK_LINES:]
            record.msg += "".join(f"\n  | {printable(line[:_LINE_LENGTH])}" for line in lines)
            record.exc_info = None
        return True


class _PriorityPrefix(logging.Formatter):
    """The journal takes a line's priority from a leading <N>."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_PRIORITIES.get(record.levelno, syslog.LOG_CRIT)}>"
        return prefix + record.getMessage().replace("\n", f"\n{prefix}")


def configure(level: str) -> None:
    handler = _handler()
    handler.addFilter(RateLimit())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)


def _handler() -> logging.Handler:
    handler: logging.Handler = logging.StreamHandler()
    if not is_journal(sys.stderr):
        handler.setFormatter(logging.Formatter("tensord: %(levelname)s: %(message)s"))
        return handler
    try:
        from systemd.journal import JournalHandler
    except ImportError:
        handler.setFormatter(_PriorityPrefix())
        return handler
    # What `extra=` names, such as TENSORD_MODEL, becomes a field of the entry.
    handler = JournalHandler(SYSLOG_IDENTIFIER="tensord")
    handler.setFormatter(logging.Formatter())
    return handler


def is_journal(stream: TextIO) -> bool:
    info = os.fstat(stream.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{info.st_dev}:{info.st_ino}"
