"""Tables for the terminal. Names come from users, so no cell is ever read as markup or as an escape code."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from tensord_shm.status import Activity, Status
from tensord_shm.text import printable, size

_ACTIVITY = (">runs/s", ">runs", ">failed", ">dropped", ">queue ms\np50/p99", ">run ms\np50/p99", ">copies")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A title that begins with ">" marks a column of numbers."""
    made = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        numeric = title.startswith(">")
        made.add_column(
            title.lstrip(">"), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
        )
    for row in rows:
        made.add_row(*(line(cell) for cell in row))
    return made


def line(value: object) -> Text:
    return Text(printable(str(value)))


def show(*parts: RenderableType) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 400  # A pipe wants whole lines.
    console.print(Group(*parts))


def status_view(status: Status) -> Group:
    budgets = ", ".join(
        f"{name.replace('_', ' ')} {_amount(name, usage.used)} of {_amount(name, usage.limit)}"
        for name, usage in status.budgets.items()
    )
    workers = table(
        ("worker", ">pid", ">lanes", ">queued", ">restarts", "last time it"),
        (
            (each.name, each.pid or "-", each.lanes, each.queued, each.restarts, each.last_death)
            for each in status.workers
        ),
    )
    devices = table(
        ("device", ">busy", "running on"),
        ((each.name, f"{each.busy:.0%}", _backends(status, each.name)) for each in status.devices),
    )
    models = table(
        ("model", "device", "state", ">memory", *_ACTIVITY),
        (
            (
                each.name or each.digest[:12],
                each.device,
                each.state,
                size(each.memory_bytes),
                *_cells(each.activity),
            )
            for each in status.models
        ),
    )
    clients = table(
        ("client", ">pid", ">memory", *_ACTIVITY),
        (
            (each.name, each.pid, size(each.shared_memory_bytes), *_cells(each.activity))
            for each in status.clients
        ),
    )
    problems = [f"{model.name}: {model.reason}" for model in status.models if model.reason]
    if status.config_error:
        problems.append(f"the last reload was refused: {status.config_error}")
    parts: list[RenderableType] = [
        line(
            f"tensord {status.version}, pid {status.pid}, up {timedelta(seconds=int(status.uptime_seconds))}"
        ),
        line(budgets),
    ]
    for part in (workers, devices, models, clients):
        if part.row_count:
            parts += ["", part]
    return Group(*parts, *([""] if problems else []), *map(line, problems))


def _backends(status: Status, device: str) -> str:
    names = (
        model.backend + (" (FALLBACK to the CPU)" if model.on_fallback else "")
        for model in status.models
        if model.device == device
    )
    return "; ".join(dict.fromkeys(names))


def _cells(activity: Activity) -> tuple[object, ...]:
    queue, run = (f"{times.p50:.2f}/{times.p99:.2f}" for times in (activity.queue_ms, activity.run_ms))
    return (
        f"{activity.rate:.1f}",
        activity.runs,
        activity.failed,
        activity.dropped,
        queue,
        run,
        activity.copies,
    )


def _amount(resource: str, amount: int) -> str:
    return size(amount) if resource.endswith("memory") else str(amount)
