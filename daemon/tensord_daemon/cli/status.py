"""`tensord status`."""

import argparse
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

from rich.console import Group, RenderableType
from rich.text import Text

import tensord
from tensord_daemon.cli.common import add_json, add_runtime_dir, model_name, print_json
from tensord_daemon.cli.tables import WideTable, line, show, table
from tensord_daemon.logs import printable_lines
from tensord_shm.protocol.status import Activity, Camera, Percentiles, Status
from tensord_shm.text import size

_MOST_NAMES = 2
_ACTIVITY = (">runs/s", ">runs", ">failed", ">dropped", ">queue ms\np50/p99", ">run ms\np50/p99", ">copies")
_CAMERA = (
    *("camera", "state", "picture", "model", ">results/s", ">results", ">still", ">failed", ">dropped"),
    *(">events", ">outages", ">subscribers"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runtime_dir(parser)
    add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    with tensord.connect(arguments.runtime_dir) as runtime:
        status = runtime.status()
    if arguments.json:
        print_json(status)
    else:
        show(view(status))
    return 0


def view(status: Status) -> Group:
    uptime = timedelta(seconds=int(status.uptime_seconds))
    budgets = ", ".join(
        f"{name.replace('_', ' ')} {_amount(name, usage.used)} of {_amount(name, usage.limit)}"
        for name, usage in status.budgets.items()
    )
    problems = [f"{model_name(model)}: {model.reason}" for model in status.models if model.reason]
    problems += [text for camera in status.cameras for text in (camera.error, camera.notice) if text]
    if status.config_error:
        problems.append(f"the last reload was refused: {status.config_error}")

    workers = [
        (each.name, each.pid or "-", each.lanes, each.queued, each.restarts, each.last_death)
        for each in status.workers
    ]
    devices = [(each.name, f"{each.busy:.0%}", _backends(status, each.name)) for each in status.devices]
    models = [
        (model_name(each), each.device, each.state, size(each.memory_bytes), *_cells(each.activity))
        for each in status.models
    ]
    cameras = list(map(_camera_cells, status.cameras))
    totals = [row for camera in status.cameras for row in _total_rows(camera)]
    clients = [
        (each.name, each.pid, _listed(each.models), size(each.shared_memory_bytes), *_cells(each.activity))
        for each in status.clients
    ]
    parts: list[RenderableType] = [
        line(f"tensord {status.version}, pid {status.pid}, up {uptime}"),
        line(budgets),
    ]
    for rows, part in (
        # These come first, because `top` cuts off what does not fit on the screen.
        (problems, Text("\n".join("\n  ".join(printable_lines(problem)) for problem in problems))),
        (workers, table(("worker", ">pid", ">lanes", ">queued", ">restarts", "last death"), workers)),
        (devices, table(("device", ">busy", "running on"), devices)),
        (models, WideTable(("model", "device", "state", ">memory", *_ACTIVITY), models)),
        (cameras, WideTable(_CAMERA, cameras)),
        (totals, table(("camera", "zone or line", "event", ">total", "by class"), totals)),
        (clients, WideTable(("client", ">pid", "models", ">memory", *_ACTIVITY), clients)),
    ):
        if rows:
            parts += ["", part]
    return Group(*parts)


def _backends(status: Status, device: str) -> str:
    names = (
        model.backend + (" (FALLBACK to the CPU)" if model.on_fallback else "")
        for model in status.models
        if model.device == device
    )
    return "; ".join(dict.fromkeys(names))


def _listed(names: tuple[str, ...]) -> str:
    shown, others = ", ".join(names[:_MOST_NAMES]), len(names) - _MOST_NAMES
    return f"{shown} and {others} more" if others > 0 else shown or "-"


def _cells(activity: Activity) -> tuple[object, ...]:
    timed = activity.run_ms != Percentiles()
    queue, run = (
        f"{times.p50:.2f}/{times.p99:.2f}" if timed else "-" for times in (activity.queue_ms, activity.run_ms)
    )
    return (
        f"{activity.rate:.1f}",
        activity.runs,
        activity.failed,
        activity.dropped,
        queue,
        run,
        activity.copies,
    )


def _camera_cells(camera: Camera) -> tuple[object, ...]:
    return (
        camera.name,
        camera.state,
        f"{camera.width}x{camera.height} {camera.format}" if camera.width else "-",
        camera.model or "-",
        f"{camera.rate:.1f}",
        camera.results,
        camera.still,
        camera.failed,
        camera.dropped,
        camera.events,
        camera.outages,
        camera.subscribers,
    )


def _total_rows(camera: Camera) -> Iterator[tuple[object, ...]]:
    for zone, count in camera.entries.items():
        shares = {label: own[zone] for label, own in camera.entries_by_class.items()}
        yield camera.name, zone, "entered", count, _largest_first(shares)
    for name, counts in camera.crossings.items():
        for direction, count in counts.items():
            shares = {label: own[name][direction] for label, own in camera.crossings_by_class.items()}
            yield camera.name, name, f"crossed going {direction}", count, _largest_first(shares)


def _largest_first(counts: dict[str, int]) -> str:
    return ", ".join(f"{label} {count}" for label, count in Counter(counts).most_common() if count)


def _amount(resource: str, amount: int) -> str:
    return size(amount) if resource.endswith("memory") else str(amount)
