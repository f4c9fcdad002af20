"""Decides whether a model's runs may be merged. They may only if no caller's values can change another's answer."""

import asyncio

from tensord_daemon import worker_protocol
from tensord_daemon.supervisor.models.sources import ReceivedModel
from tensord_daemon.supervisor.models.trials import Trials, Tried, cache_key
from tensord_daemon.supervisor.processes.trial_process import TrialProcess
from tensord_shm.errors import BudgetExceededError, InvalidModelError
from tensord_shm.specs import DYNAMIC

_MOST_ROWS_TRIED = 8


async def recall_obstacle(trials: Trials, source: ReceivedModel, tried: Tried, batch_size: int) -> str | None:
    """Why runs must not be merged, or "" if they may. None if only `find_obstacle` can tell."""
    if batch_size == 1:
        return ""
    ports = [port for entry in tried.report.signatures for port in (*entry.inputs, *entry.outputs)]
    if tried.report.stateful or any(port.shape[:1] != (DYNAMIC,) for port in ports):
        return "only a model without state, whose ports all have a dynamic first dimension, can merge runs"
    cached = await asyncio.to_thread(trials.cache.get, _key(source, tried, batch_size))
    return None if cached is None else str(cached, "utf-8")


async def find_obstacle(
    trials: Trials, trial: TrialProcess, source: ReceivedModel, tried: Tried, batch_size: int
) -> str:
    if (obstacle := await recall_obstacle(trials, source, tried, batch_size)) is not None:
        return obstacle
    recipe = source.recipe(tried.device, tried.options)
    command = worker_protocol.CheckMerging(recipe=recipe, rows=min(batch_size, _MOST_ROWS_TRIED))
    try:
        answer, _ = await trials.ask(trial, source, tried.device, command, *filter(None, [tried.exported]))
    except (BudgetExceededError, InvalidModelError) as error:
        return f"a batch could not be tried: {error}"
    assert isinstance(answer, worker_protocol.Merging)
    await asyncio.to_thread(trials.cache.put, _key(source, tried, batch_size), [answer.obstacle.encode()])
    return answer.obstacle


def _key(source: ReceivedModel, tried: Tried, batch_size: int) -> str:
    runtime = tried.device.recipe, tried.report.version, tried.report.on_fallback
    return cache_key(source, ["merging", runtime, min(batch_size, _MOST_ROWS_TRIED)], tried.options)
