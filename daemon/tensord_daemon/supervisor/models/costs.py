"""What a run of a loaded model takes. Its worker is not asked, so no choice of shapes can hold up or crash that."""

from msgspec.structs import replace

from tensord_daemon.supervisor.budgets import Owner
from tensord_daemon.supervisor.models.model import StoredModel
from tensord_daemon.supervisor.models.trials import Trials
from tensord_daemon.supervisor.processes.trial_process import CrashError
from tensord_daemon.worker_protocol import MeasureCost
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.control import Measured
from tensord_shm.specs import Cost, Shape

_KEPT_COSTS = 64


async def cost_at(
    model: StoredModel, signature: int, shapes: tuple[Shape, ...], trials: Trials, owner: Owner
) -> Cost:
    """What the trial's report does not tell, a throwaway works out, once for all clients."""
    report, tried = model.report, model.tried
    if shapes == tuple(port.default_shape for port in report.signatures[signature].inputs):
        return report.costs[signature]
    batch = report.batch_costs[signature] if report.batch_costs else None
    if batch and (cost := batch.at(report.signatures[signature], shapes)):
        return cost
    if cost := model.costs.get((signature, shapes)):
        return cost
    command = MeasureCost(
        recipe=model.source.recipe(tried.device, tried.options),
        signature=signature,
        shapes=shapes,
        ports=(report.with_state or report.signatures)[signature],
        default_cost=report.costs[signature],
    )
    async with trials.turn(owner, model.memory_bytes) as trial:
        try:
            answer, _ = await trial.ask(command, [model.source.files.file])
        except CrashError as error:
            raise InvalidArgumentError(f"cannot work out the cost for the shapes {shapes}: {error}") from None
        if not isinstance(answer, Measured):
            answer, _ = await trials.ask(trial, model.source, tried.device, replace(command, compiling=True))
    assert isinstance(answer, Measured)
    if len(model.costs) >= _KEPT_COSTS:
        del model.costs[next(iter(model.costs))]
    model.costs[signature, shapes] = answer.cost
    return answer.cost
