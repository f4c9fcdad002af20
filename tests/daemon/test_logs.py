import logging
import os
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from tensord_daemon.logs import BURST, SECONDS_PER_LINE, RateLimit


class Log:
    def __init__(self):
        self.now = 0.0
        self._limit = RateLimit(lambda: self.now)

    def __call__(self, text="text", *, line=1, error=None):
        """What would be written, or None."""
        info = error and (type(error), error, None)
        record = logging.LogRecord("test", logging.ERROR, "file.py", line, "%s", (text,), info)
        return logging.Formatter().format(record) if self._limit.filter(record) else None


def test_a_flood_is_cut_and_counted_and_hides_no_other_message():
    log = Log()
    assert [log() for _ in range(1000)] == ["text"] * BURST + [None] * (1000 - BURST)
    assert log("other", line=2) == "other"
    log.now += SECONDS_PER_LINE
    assert log() == f"text ({1000 - BURST} similar lines were suppressed)"
    assert log() is None


@given(st.lists(st.floats(0, 200), max_size=300))
def test_no_timing_gets_past_the_rate(pauses):
    log, written = Log(), 0
    for pause in pauses:
        log.now += pause
        written += sum(log() is not None for _ in range(5))
    assert written <= BURST + log.now / SECONDS_PER_LINE + 1e-6


def test_a_long_silence_saves_up_one_burst_only():
    log = Log()
    log()
    log.now += 365 * 86400
    assert sum(log() is not None for _ in range(1000)) == BURST


@given(st.text(st.characters()))
def test_a_clients_text_can_neither_forge_an_entry_nor_steer_a_terminal(text):
    text += "\n<0>tensord: forged \x1b[2J %s \udcff"
    first, *further = Log()(text, error=ValueError(text)).split("\n")
    assert all(line.isprintable() for line in (first, *further))
    assert further and all(line.startswith("  | ") for line in further)


def test_an_entry_has_a_bounded_size():
    huge = ("x" * 10_000 + "\n") * 1000
    assert len(Log()(huge, error=ValueError(huge))) < 130_000


def test_without_systemd_python_the_journal_still_learns_each_lines_priority(tmp_path):
    code = """
import logging, sys
from tensord_daemon import logs
sys.modules["systemd"] = None
logs.configure("info")
logging.debug("hidden")
logging.info("fine")
logging.critical("bad", exc_info=ValueError("why"))
"""

    def written(inode_offset):
        with (tmp_path / "log").open("w") as log:
            info = os.fstat(log.fileno())
            env = os.environ | {"JOURNAL_STREAM": f"{info.st_dev}:{info.st_ino + inode_offset}"}
            subprocess.run([sys.executable, "-c", code], stderr=log, env=env, check=True)
        return (tmp_path / "log").read_text().splitlines()

    assert written(0) == ["<6>fine", "<2>bad", "<2>  | ValueError: why"]
    # A child of a service inherits the variable, though its standard error may lead elsewhere.
    assert written(1)[0] == "tensord: INFO: fine"
