"""`tensord quantize`."""

import argparse
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import rich.progress
from rich.console import Console

from tensord._statement import statement_of
from tensord_daemon.cli.common import add_json, print_json
from tensord_daemon.cli.model_options import METADATA, add_answers, add_conversion, count, fraction, given
from tensord_daemon.cli.tables import line, show, table
from tensord_daemon.quantize.job import QuantizeReport, QuantizeRequest, quantize
from tensord_shm.protocol.metadata import read_sidecar
from tensord_shm.text import size

_Item = TypeVar("_Item")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX or TFLite file that computes in float")
    add(
        "samples",
        nargs="+",
        type=Path,
        metavar="SAMPLES",
        help="photos, clips, .npy or .npz files, or folders of them, from where the model will work",
    )
    add("--output", required=True, type=Path, metavar="FILE", help="the int8 model to write")
    add(
        "--agreement",
        type=_percentage,
        metavar="PERCENT",
        help="write nothing that agrees less with the float model (default: 90, or 99 for raw outputs)",
    )
    add(
        "--max-samples",
        type=count,
        metavar="N",
        help="use at most so many (default: what takes 512 MiB on disk, from 32 to 1,000)",
    )
    add_json(parser)
    add_conversion(parser)
    add_answers(parser).add_argument(
        "--threshold", type=fraction, help="the least score of the objects that are compared (default: 0.5)"
    )


def main(arguments: argparse.Namespace) -> int:
    request = QuantizeRequest(
        statement=statement_of(given(arguments, METADATA), read_sidecar(arguments.model)),
        **given(
            arguments,
            ("model", "samples", "output", "agreement", "threshold", "max_samples", "filter", "size"),
        ),
    )
    for ending in (signal.SIGTERM, signal.SIGHUP):  # So that the samples on disk are removed then too.
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    report = quantize(request, _progress)
    if arguments.json:
        print_json(report)
    else:
        _show(report)
    return 0


def _progress(items: Iterable[_Item], stage: str, total: int) -> Iterable[_Item]:
    console = Console(stderr=True)
    if console.is_terminal:
        return rich.progress.track(items, stage, total, console=console)
    print(f"{stage} ({total})", file=sys.stderr)
    return items


def _show(report: QuantizeReport) -> None:
    rows = [
        (each.path, size(each.bytes), each.device, f"{each.median_ms:.3f}")
        for each in (report.before, report.after)
    ]
    held_out, stock = report.held_out, report.on_stock_runtime
    notes = [
        f"speed-up: {report.speed_up:.2f}× on one thread",
        f"agreement: {held_out} on {held_out.samples} samples, calibrated on {report.calibration_samples} others",
        f"on {report.before.device}: {stock} on all {stock.samples}",
        f"in int8: {report.layers - len(report.float_layers)} of {report.layers} layers",
    ]
    if left := [*report.float_layers, *(f"each {kind}" for kind in report.float_operators)]:
        notes.append(f"left in float: {', '.join(left)}")
    show(table(("model", ">size", "device", ">median ms"), rows), "", *map(line, notes))


def _percentage(text: str) -> float:
    """Takes 90, 90% and 0.9 alike."""
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = -1
    if not 0 <= value <= 100:
        raise argparse.ArgumentTypeError(f"expected a percentage from 0 to 100, not {text!r}")
    return value / 100 if value > 1 or text.endswith("%") else value
