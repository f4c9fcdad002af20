"""Carries out the supervisor's trial commands."""

import contextlib
import functools
import io
import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from tensord_daemon import worker_protocol
from tensord_daemon.batch_cost import BatchCost
from tensord_daemon.worker.devices import (
    driver_class,
    driver_classes,
    driver_for,
    open_device,
    source_of,
    sources_of,
)
from tensord_daemon.worker.instances import ManagedInstance
from tensord_daemon.worker.programs import with_options, with_state
from tensord_daemon.worker.state.carrying import Carried
from tensord_daemon.worker.trials import samples
from tensord_daemon.worker.trials.agreement import check_agreement
from tensord_daemon.worker.trials.isolation import keeps_state_in_outputs, merging_obstacle
from tensord_daemon.worker_protocol import Response
from tensord_drivers import Driver, ModelSource, Program
from tensord_drivers.adapters import checked_signature
from tensord_shm import memory
from tensord_shm.errors import UnsupportedModelError
from tensord_shm.graph import is_serialized_graph
from tensord_shm.memory import Descriptor
from tensord_shm.model_files import ModelFiles
from tensord_shm.protocol.control import Done, Measured, NeedFiles, Operations
from tensord_shm.protocol.framing import Message
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import Cost, Shape, Signature

_TIMING_SECONDS = 0.3


def run_trial(command: worker_protocol.TrialCommand, descriptors: list[Descriptor]) -> Response:
    match command:
        case worker_protocol.ProbeDevice():
            return worker_protocol.Probed(version=open_device(command.device).version), ()
        case worker_protocol.RankDrivers():
            ranks = {
                name: kind.auto_rank for name, kind in driver_classes().items() if kind.auto_rank is not None
            }
            return worker_protocol.Ranking(drivers=tuple(sorted(ranks, key=ranks.__getitem__))), ()
        case worker_protocol.SettleMetadata():
            from tensord_daemon.worker.meaning.settling import settle

            settled = settle(command.facts, command.caller, command.configuration)
            return worker_protocol.MetadataSettled(settled=settled), ()
        case worker_protocol.LowerGraph():
            from tensord_drivers.formats.graph import lower

            return Done(), [memory.immutable([lower(descriptors[0].view())])]

    recipe = command.recipe
    source, second = sources_of(recipe, descriptors)
    if isinstance(command, worker_protocol.CheckOperations) and is_serialized_graph(source.data):
        return _check_graph_operations(recipe, source), ()
    if not driver_class(recipe.device.driver).recognizes(source):
        readers = tuple(name for name, kind in driver_classes().items() if kind.recognizes(source))
        return worker_protocol.Unrecognised(readers=readers), ()
    if isinstance(command, worker_protocol.MeasureCost):
        return _measure(command, source), ()
    driver = driver_for(recipe)
    if not set(names := tuple(dict.fromkeys(driver.companions(source)))) <= source.companions.keys():
        return NeedFiles(names=names), ()
    if isinstance(command, worker_protocol.CheckOperations):
        return _check_operations(driver, source, recipe), ()

    exported = second if isinstance(command, worker_protocol.CheckMerging) else None
    with contextlib.closing(_compile(driver, source, recipe, exported)) as compiled:
        for signature in compiled.signatures:
            checked_signature(signature.inputs, signature.outputs)
        program = with_options(compiled, recipe.options)
        match command:
            case worker_protocol.TryModel():
                check_agreement(driver, compiled, source, recipe)
                return _try(driver, program, source, with_state(compiled, recipe.options))
            case worker_protocol.CheckMerging():
                obstacles = (
                    merging_obstacle(program, n, command.rows) for n in range(len(program.signatures))
                )
                return worker_protocol.Merging(obstacle=next(filter(None, obstacles), "")), ()
            case worker_protocol.TimeModel():
                return _time(program, command, second)


def _compile(
    driver: Driver, source: ModelSource, recipe: worker_protocol.Recipe, exported: ModelSource | None
) -> Program:
    try:
        return driver.compile(source, recipe.options, exported)
    except UnsupportedModelError as refusal:
        from tensord_drivers.formats.tflite.foreign_operators import what_it_needs

        # A runtime only knows that it lacks an operator, and may advise another device that lacks it too.
        if need := what_it_needs(source.data, recipe.device.settings.target or ""):
            raise UnsupportedModelError(need) from refusal
        raise


def _measure(command: worker_protocol.MeasureCost, source: ModelSource) -> Message:
    recipe = command.recipe
    carried = Carried.of(command.ports, recipe.options.state)
    shapes = carried.all_shapes(command.shapes)
    cost: Cost | None
    if command.compiling:
        with contextlib.closing(driver_for(recipe).compile(source, recipe.options, None)) as program:
            cost = program.cost(command.signature, shapes)
    else:
        default = command.default_cost
        usual = (
            [port.default_shape for port in command.ports.inputs],
            replace(default, working_bytes=default.working_bytes - carried.nbytes),
        )
        cost = driver_class(recipe.device.driver).estimate_cost(source, command.signature, shapes, usual)
    return Done() if cost is None else Measured(cost=carried.added_to(cost))


def _check_operations(driver: Driver, source: ModelSource, recipe: worker_protocol.Recipe) -> Operations:
    """Raises for a model whose operations the device has, but which it would refuse for computing it wrongly."""
    found = driver.operations(source)
    supported = tuple(able for _, able in found)
    if driver.checked_against and all(supported):
        with contextlib.closing(driver.compile(source, recipe.options, None)) as program:
            check_agreement(driver, program, source, recipe)
    return Operations(names=tuple(name for name, _ in found), supported=supported)


def _check_graph_operations(recipe: worker_protocol.Recipe, graph: ModelSource) -> Operations:
    from tensord_drivers.formats.graph import supported_operations
    from tensord_drivers.formats.tflite.reader import read_model

    driver = driver_for(recipe)

    def supports(tflite: bytes) -> Sequence[bool]:
        source = source_of(ModelFiles.from_bytes(tflite))
        if not driver.recognizes(source):
            return [False] * len(read_model(source.data).subgraphs[0].operations)
        return [able for _, able in driver.operations(source)]

    return Operations(names=(), supported=tuple(supported_operations(graph.data, supports)))


def _try(driver: Driver, program: Program, source: ModelSource, whole: Sequence[Signature]) -> Response:
    # These load the client and the vision library, which a worker that serves has no use for.
    from tensord_daemon.worker.meaning.settling import settle
    from tensord_daemon.worker.meaning.studying import study

    costs, batch_costs = [], []
    for index, signature in enumerate(program.signatures):
        with contextlib.closing(ManagedInstance(program, index, shared=False)) as instance:
            instance.warm_up()
        costs.append(program.cost(index, [port.default_shape for port in signature.inputs]))
        if driver.estimate_loads_model:
            cost_at = functools.partial(program.cost, index)
            batch_costs.append(
                BatchCost.measure(signature, costs[-1], cost_at, counts_weights=not program.weight_bytes)
            )
    with contextlib.closing(ManagedInstance(program, 0, shared=False)) as instance:
        facts = study(program, source, functools.partial(samples.answer, instance))
    exported = program.export()
    # This comes last, because it clears arrays that may turn out to be the program's weights.
    stateful = program.stateful or any(keeps_state_in_outputs(program, n) for n in range(len(costs)))
    report = worker_protocol.TrialReport(
        version=driver.version,
        executes_code=driver.executes_code,
        signatures=tuple(program.signatures),
        costs=tuple(costs),
        facts=facts,
        settled=settle(facts, Statement(), Statement()),
        stateful=stateful,
        backend=program.backend,
        on_fallback=program.on_fallback,
        copies_weights=program.copies_weights,
        may_be_slower=program.may_be_slower,
        compiles_quickly=driver.compiles_quickly,
        weight_bytes=program.weight_bytes,
        warnings=tuple(program.warnings),
        with_state=tuple(whole),
        batch_costs=tuple(batch_costs),
    )
    return report, [memory.immutable([exported])] if exported else []


def _time(program: Program, command: worker_protocol.TimeModel, rival: ModelSource | None) -> Response:
    """`rival` has the outputs that another device gave for the same inputs."""
    signature = program.signatures[0]
    with contextlib.closing(ManagedInstance(program, 0, shared=False)) as instance:
        shapes = command.shapes or _shapes_taken(program, instance, command.recipe.options.shapes)
        buffers = samples.buffers_holding(signature, samples.make_inputs(signature, shapes, samples.PLAIN))
        with instance.results(buffers) as results:
            outputs = [np.array(result) for result in results]
        durations: list[float] = []
        while len(durations) < 5 or sum(durations) < _TIMING_SECONDS:
            start = time.perf_counter()
            instance.run(buffers)
            durations.append(max(time.perf_counter() - start, 1e-5))

    deviation = 0.0
    if rival:
        references = list(np.load(io.BytesIO(rival.data)).values())
        deviation = 1.0
        if len(references) == len(outputs):
            deviation = max(map(samples.deviation, outputs, references), default=0.0)
    saved = io.BytesIO()
    np.savez(saved, *outputs)
    timing = worker_protocol.Timing(shapes=shapes, seconds=statistics.median(durations), deviation=deviation)
    return timing, [memory.immutable([saved.getbuffer()])]


def _shapes_taken(
    program: Program, instance: ManagedInstance, stated: Mapping[str, Shape]
) -> tuple[Shape, ...]:
    """The default shapes are the last resort, since they may be a single pixel."""
    for shapes in samples.shapes_to_time(program, stated):
        if samples.answer(instance, samples.make_inputs(instance.signature, shapes, samples.PLAIN)):
            return shapes
    return tuple(port.default_shape for port in instance.signature.inputs)
