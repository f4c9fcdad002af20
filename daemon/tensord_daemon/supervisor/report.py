"""Gathers the status. A worker that does not answer at once is left out, so that the status always comes."""

import asyncio
import os
import time
from collections.abc import Collection

from tensord_daemon import __version__, worker_protocol
from tensord_daemon.supervisor.clients.session import ClientSession
from tensord_daemon.supervisor.models.model import StoredModel
from tensord_daemon.supervisor.services import Services
from tensord_shm.protocol.status import Activity, ClientStatus, DeviceStatus, ModelStatus, Status

_PATIENCE = 1.0
_COUNTS = ("runs", "failed", "dropped", "copies", "busy_seconds", "rate")


async def report(services: Services, sessions: Collection[ClientSession]) -> Status:
    asked = {
        worker: worker.process.child.tell(worker_protocol.ReportActivity())
        for worker in services.workers
        if worker.process
    }
    cameras = await services.cameras.describe()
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

    busy: dict[str, float] = {model.config.device: 0.0 for model in services.models.by_id.values()}
    for worker in services.workers:
        for device, share in worker.busy.items():
            busy[device] = max(busy.get(device, 0.0), share)
    served_names = {
        served.version.model.id: name for name, served in services.served.by_name.items() if served.version
    }
    return Status(
        version=__version__,
        pid=os.getpid(),
        uptime_seconds=time.monotonic() - services.started,
        config_error=services.config_error,
        budgets=services.budgets.usage(),
        workers=tuple(
            worker.status(answers[worker].queued if worker in answers else 0) for worker in services.workers
        ),
        devices=tuple(DeviceStatus(name=name, busy=share) for name, share in sorted(busy.items())),
        models=tuple(_models(services, by_model)),
        cameras=tuple(cameras),
        clients=tuple(
            ClientStatus(
                name=session.name or "",
                pid=session.peer.pid,
                uid=session.peer.uid,
                shared_memory_bytes=sum(memory.nbytes for memory in session.resources.memories.values()),
                executors=len(session.resources.executors),
                models=_models_of(session, served_names),
                activity=_combine(
                    [
                        entry.clients[session.peer.connection]
                        for entry in reports
                        if session.peer.connection in entry.clients
                    ]
                ),
            )
            for session in sorted(sessions, key=lambda session: session.peer.connection)
        ),
    )


def _models(services: Services, activities: dict[int, Activity]) -> list[ModelStatus]:
    def loaded(model: StoredModel, name: str, *, served: bool, reason: str = "") -> ModelStatus:
        set_aside = services.strikes.why_set_aside(model.identity)
        failure = model.load_error
        if pids := [suspect.sender for suspect in services.strikes.refused(model.identity)]:
            reason = (
                reason or f"set aside for the programs whose inputs ended its worker: pid {', '.join(pids)}"
            )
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
    others = dict(services.models.by_id)
    for name, served in services.served.by_name.items():
        reason = str(served.error or "")
        if served.version:
            others.pop(served.version.model.id, None)
            rows.append(loaded(served.version.model, name, served=True, reason=reason))
        else:
            rows.append(
                ModelStatus(name=name, served=True, state="failed" if reason else "loading", reason=reason)
            )
    return rows + [loaded(model, model.source.files.name, served=False) for model in others.values()]


def _models_of(session: ClientSession, served_names: dict[int, str]) -> tuple[str, ...]:
    """As the list of models names them: a client that compiles a served model's file shares that model."""
    names = (
        opened_as or served_names.get(model.id) or model.source.files.name or model.source.digest[:12]
        for model, opened_as in session.resources.models
    )
    return tuple(dict.fromkeys(names))


def _combine(activities: list[Activity]) -> Activity:
    """Percentiles do not add up: a client of several workers gets those of the one that it uses most."""
    busiest = max(activities, key=lambda activity: activity.rate, default=Activity())
    totals = {name: sum(getattr(activity, name) for activity in activities) for name in _COUNTS}
    return Activity(queue_ms=busiest.queue_ms, run_ms=busiest.run_ms, **totals)
