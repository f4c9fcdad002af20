"""Models for the fake driver in fake_site/, which every daemon of the tests has installed."""

import json
import os
from pathlib import Path

from tests.support.waiting import wait_until

ECHO, SLEEP, GATE, HANG, CRASH, FAIL, ROWS, CRASH_ELSEWHERE = range(8)
"""Commands. SLEEP takes milliseconds, GATE a gate's number, and ROWS the length of the output.

HANG holds the GIL, and GATE does not. CRASH_ELSEWHERE aborts in a thread that the runtime started for itself.
"""


def model(
    *,
    shape=(4,),
    dtype="int32",
    add=0,
    commands=True,
    stateful=False,
    delay_ms=0,
    on_load=None,
    refuses_zeros=False,
    weight_bytes=0,
    careless=None,
    journal=None,
    magic=b"FAKE",
):
    """Its output is the input "data" plus `add`, and if it is stateful plus the number of its runs.

    A `careless` one makes no promise about its outputs. It copies only the elements that are not zero, "in place"
    or "in its own array", or else returns the row "from a table" that the first element names.
    """
    fields = locals() | {"journal": journal and os.fspath(journal), "magic": None}
    return magic + json.dumps(fields).encode()


def prepare(executor, value, command=ECHO, argument=0):
    executor.get_input("data")[...] = value
    executor.get_input("command")[...] = command, argument
    return executor


def run(executor, value, command=ECHO, argument=0, **keywords):
    """The first element of the output."""
    prepare(executor, value, command, argument).run(**keywords)
    return int(executor.get_output().flat[0])


class Journal:
    """What a fake model did: "compile", "load", and "run FIRST of ROWS" for inputs that are not all zero."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def __fspath__(self):
        return str(self.path)

    def lines(self):
        return self.path.read_text().splitlines()

    def runs(self):
        """The first element of each run's input, in the order they started."""
        return [int(line.split()[1]) for line in self.lines() if line.startswith("run")]

    def await_run(self, value):
        wait_until(lambda: value in self.runs())

    def open_gate(self, number=0):
        Path(f"{self.path}.gate{number}").touch()
