"""Variables, which keep their values from run to run."""

import numpy as np
import pytest

from tensord_drivers.formats.tflite.reader import read_model
from tensord_drivers.formats.tflite.writer import write_model
from tensord_shm.errors import InvalidModelError, RunFailedError, UnsupportedModelError
from tests.support.drivers import Bound, assert_same, compile_model
from tests.support.engine.case import reference_runs
from tests.support.engine.models import WAKE_WORD, model_bytes
from tests.support.engine.mutations import mutated_bytes, plan_or_refusal
from tests.support.engine.variables import Stateful


def bound(program, *inputs):
    return Bound(program.instantiate(0), program.signatures[0], inputs)


def test_a_wake_word_follows_the_reference_through_a_stream(each_driver):
    graph, initializer = read_model(memoryview(model_bytes(WAKE_WORD))).subgraphs
    # Noise leaves its score at 0, so what it assigns to its variables is compared as well.
    graph.outputs += tuple(
        each.inputs[1] for each in graph.operations if each.origin.kind == "ASSIGN_VARIABLE"
    )
    model = write_model(graph, initializer)
    program = compile_model(each_driver, model)
    [port] = program.signatures[0].inputs
    assert program.stateful and len(program.signatures[0].outputs) == 7
    stream = [[x] for x in np.random.default_rng(0).integers(-128, 128, (60, *port.shape), np.int8)]
    first, second = bound(program, *stream[0]), bound(program, *stream[0])
    for inputs, wanted in zip(stream, reference_runs(model, stream), strict=True):
        assert_same(first.run(*inputs), wanted)
        second.run(~inputs[0])


def test_reads_and_assignments_keep_their_order(driver):
    case = Stateful(a=[1, 2], b=[30, 40], untouched=[5, 6])
    x, a, b = case.input("int32", (2,)), case.read("a", final=True), case.read("b")
    case.assign("a", b)
    case.assign("b", case.apply("ADD", [a, x]))
    case.assign("temporary", case.read("a", final=True))
    case.apply("SUB", [case.read("temporary"), case.read("untouched")])
    stream = [[np.array([step, -step], np.int32)] for step in range(5)]
    runner = bound(compile_model(driver, case.model), *stream[0])
    for inputs, wanted in zip(stream, reference_runs(case.model, stream), strict=True):
        assert_same(runner.run(*inputs), wanted)


def test_bindings_share_their_instances_state_and_a_failed_run_leaves_it(driver):
    case = Stateful(total=[100, 1000])
    case.assign("total", case.apply("DIV", [case.read("total"), case.input("int32", (2,))]))
    program, x = compile_model(driver, case.model), np.array([2, 5], np.int32)
    instance = program.instantiate(0)
    first, second = (Bound(instance, program.signatures[0], [x]) for _ in range(2))
    assert first.run()[0].tolist() == [50, 200]
    with pytest.raises(RunFailedError, match="by zero"):
        first.run(0 * x)
    assert second.run()[0].tolist() == [25, 40]
    assert bound(program, x).run()[0].tolist() == [50, 200]


def grows(case):
    case.assign("a", case.apply("CONCATENATION", [case.read("a"), case.input("int32", (2,))]))


def is_never_assigned(case):
    case.read("b", final=True)


def is_computed_at_first(case):
    case.assign(
        "b", case.initializer.apply("NEG", [case.initializer.constant([1, 2])], final=False), case.initializer
    )
    case.read("b", final=True)


def has_no_handle(case):
    case.apply("READ_VARIABLE", [case.input("int32", (1,))])


@pytest.mark.parametrize(
    ("extend", "error", "reason"),
    [
        (grows, UnsupportedModelError, r"int32 \(2,\) becomes int32 \(4,\)"),
        (is_never_assigned, UnsupportedModelError, "no constant to begin with"),
        (is_computed_at_first, UnsupportedModelError, "CALL_ONCE .it does more than"),
        (has_no_handle, InvalidModelError, "names no variable"),
    ],
)
def test_a_variable_that_cannot_be_followed_is_refused(driver, extend, error, reason):
    extend(case := Stateful(a=[1, 2]))
    with pytest.raises(error, match=reason):
        compile_model(driver, case.model)


def test_mutated_files_get_a_plan_or_a_typed_error():
    case = Stateful(a=[1, 2], b=[3, 4])
    case.assign("a", case.apply("ADD", [case.read("b"), case.input("int32", (2,))]))
    plans = [plan_or_refusal(mutated_bytes(case.model, seed), "neon") is not None for seed in range(200)]
    assert 0.05 < np.mean(plans) < 0.8
