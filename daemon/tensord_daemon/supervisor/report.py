"""Gathers the status. A worker that does not answer at once is left out, so that the status always comes."""

import asyncio
import os
import time
from typing import TYPE_CHECKING

from tensord_daemon import __version__, worker_protocol
from tensord_daemon.supervisor.models.store import Model
from tensord_shm.protocol.status import Activity, ClientStatus, DeviceStatus, ModelStatus, Status

if TYPE_CHECKING:
    from tensord_daemon.supervisor.main import Supervisor

_PATIENCE = 1.0
_COUNTS = ("runs", "failed", "dropped", "copies", "busy_seconds", "rate")


async def report(daemon: "Supervisor") -> Status:
    asked = {
        worker: worker.life.child.tell(worker_protocol.ReportActivity())
        for worker in daemon.workers
        if worker.life
    }
    if asked:
        await asyncio.wait(asked.values(), timeout=_PATIENCE)
    answers = {
        worker: message
        for worker, answer in asked.items()
        if answer.done() and not answer.exception()
        if isinstance(message := answer.result().message, worker_protocol.Activities)
    }
    reports = answers.values()
    by_model = {number: activity for entry in reports for number, activity in entry.models.items()}

    busy: dict[str, float] = {model.config.device: 0.0 for model in daemon.models.by_id.values()}
    for worker in daemon.workers:
        for device, share in worker.busy.items():
            busy[device] = max(busy.get(device, 0.0), share)
    return Status(
        version=__version__,
        pid=os.getpid(),
        uptime_seconds=time.monotonic() - daemon.started,
        config_error=daemon.config_error,
        budgets=daemon.budgets.usage(),
        workers=tuple(
            worker.status(answers[worker].queued if worker in answers else 0) for worker in daemon.workers
        ),
        devices=tuple(DeviceStatus(name=name, busy=share) for name, share in sorted(busy.items())),
        models=tuple(_models(daemon, by_model)),
        clients=tuple(
            ClientStatus(
                name=session.name or "",
                pid=session.pid,
                uid=session.uid,
                shared_memory_bytes=sum(memory.nbytes for memory in session.resources.memories.values()),
                executors=len(session.resources.executors),
                activity=_combine(
                    [entry.clients[session.id] for entry in reports if session.id in entry.clients]
                ),
            )
            for session in sorted(daemon.sessions, key=lambda session: session.id)
        ),
    )


def _models(daemon: "Supervisor", activities: dict[int, Activity]) -> list[ModelStatus]:
    def loaded(model: Model, name: str, *, served: bool, reason: str = "") -> ModelStatus:
        set_aside = daemon.models.why_set_aside(model)
        failure = model.load_error
        return ModelStatus(
            name=name,
            served=served,
            state="set_aside"
            if set_aside
            else "failed"
            if failure
            else "ready"
            if model.is_loaded
            else "loading",
            reason=set_aside or failure or reason,
            digest=model.source.digest,
            device=model.config.device,
            backend=model.report.backend,
            on_fallback=model.report.on_fallback,
            worker=model.worker.name,
            memory_bytes=model.memory_bytes,
            executors=model.executors,
            activity=activities.get(model.id, Activity()),
        )

    rows = []
    others = dict(daemon.models.by_id)
    for name, served in daemon.served.by_name.items():
        reason = str(served.error or "")
        if served.version:
            others.pop(served.version.model.id, None)
            rows.append(loaded(served.version.model, name, served=True, reason=reason))
        else:
            rows.append(
                ModelStatus(name=name, served=True, state="failed" if reason else "loading", reason=reason)
            )
    return rows + [loaded(model, model.source.files.name, served=False) for model in others.values()]


def _combine(activities: list[Activity]) -> Activity:
    """Percentiles do not add up: a client of several workers gets those of the one that it uses most."""
    busiest = max(activities, key=lambda activity: activity.rate, default=Activity())
    totals = {name: sum(getattr(activity, name) for activity in activities) for name in _COUNTS}
    return Activity(queue_ms=busiest.queue_ms, run_ms=busiest.run_ms, **totals)
