"""What `tensord run` prints: results on standard output, progress and failures on standard error."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typing_extensions import Self

import tensord
from tensord_daemon.cli.common import print_json
from tensord_daemon.cli.run.findings import Findings, as_json, describe
from tensord_shm.text import printable

_LISTED_VALUES = 1024
"""An output with more is only described in JSON. --output has it in full."""


class RunReport:
    """Any thread may use it. The bars show only on a terminal."""

    def __init__(self, *, as_json: bool) -> None:
        self.failed = False
        self._as_json = as_json
        self._lock = threading.Lock()
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if sys.stderr.isatty():
            self._bars.stop()

    @contextlib.contextmanager
    def progress(self, name: str, total: int | None, *, shown: bool = True) -> Iterator[Callable[[], None]]:
        """Gives the function that counts one more as done."""
        task = self._bars.add_task(printable(name), total=total, visible=shown)
        try:
            yield lambda: self._bars.advance(task)
        finally:
            self._bars.remove_task(task)

    def picture(self, name: str, findings: Findings) -> None:
        lines = [f"  {describe(answer)}" for answer in findings.answers] or ["  nothing found"]
        self._result(name, self._fields(findings), [name, *lines])

    def frame(self, name: str, number: int, time: float, findings: Findings) -> None:
        answers = "; ".join(describe(answer).lstrip() for answer in findings.answers) or "nothing found"
        fields = {"frame": number, "time": time, **self._fields(findings)}
        self._result(name, fields, [f"{name} frame {number}: {answers}"])

    def tensors(self, name: str, outputs: Mapping[str, NDArray[Any]]) -> None:
        described, lines = [], [name]
        for key, array in outputs.items():
            listed = array.size <= _LISTED_VALUES and array.dtype.kind != "c"
            values = array.tolist() if listed else None
            described.append({"name": key, "dtype": array.dtype.name, "shape": array.shape, "values": values})
            glimpse = np.array2string(array.ravel(), max_line_width=sys.maxsize, precision=4, threshold=12)
            lines.append(f"  {key}: {array.dtype} {array.shape} {glimpse}")
        self._result(name, {"outputs": described}, lines)

    def failure(self, name: str, error: tensord.Error) -> None:
        self.failed = True
        self._error(name, error, "")

    def outage(self, name: str, error: tensord.Error) -> None:
        self._error(name, error, "; trying again")

    def note(self, text: str) -> None:
        with self._lock:
            print(printable(text), file=sys.stderr)

    def _fields(self, findings: Findings) -> dict[str, Any]:
        if not self._as_json:
            return {}
        names = {"keypoint_names": findings.keypoint_names} if any(findings.keypoint_names) else {}
        return {findings.kind: list(map(as_json, findings.answers)), **names}

    def _error(self, name: str, error: tensord.Error, sequel: str) -> None:
        """In JSON it is a line among the results too, so that a reader cannot miss it."""
        if self._as_json:
            self._result(name, {"error": {"code": error.code, "message": printable(str(error))}}, [])
        self.note(f"tensord: {name}: {error}{sequel}")

    def _result(self, name: str, fields: dict[str, Any], lines: list[str]) -> None:
        with self._lock:
            if self._as_json:
                # A file's name need not be UTF-8, but JSON must.
                print_json({"source": name.encode(errors="backslashreplace").decode(), **fields})
            else:
                print("\n".join(map(printable, lines)), flush=True)
