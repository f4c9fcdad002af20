"""What the native driver does beyond the conformance suite: settings, threads, and the client's memory."""

import contextlib
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from tensord_drivers.runtimes.native.steps import builder
from tensord_native import engine
from tensord_shm.errors import DeviceUnavailableError, InvalidArgumentError, RunFailedError
from tests.support.drivers import Bound, assert_same, compile_model, open_driver, run_once
from tests.support.engine.case import Case, floats_allowed, reference
from tests.support.engine.makers import MAKERS, make_case
from tests.support.subjects import dense, sample, tflite_dense
from tests.support.waiting import wait_until


def helper_threads():
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            if (task / "comm").read_text() == "tensord-native\n":
                yield task


def test_the_fastest_instruction_set_that_the_cpu_reports_is_the_default(driver):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512_vnni", "avx512vbmi"},
        "avxvnni": {"avx2", "avx_vnni"},
        "avx2": {"avx2"},
        "neoni8mm": {"asimddp", "i8mm"},
        "neondot": {"asimddp"},
        "neon": {"asimd"},
    }
    assert engine.instruction_sets() == (
        *(name for name, needed in needs.items() if needed <= flags),
        "portable",
    )
    assert compile_model(driver, tflite_dense("int8")).backend == f"native ({engine.instruction_sets()[0]})"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"target": "libedgetpu.so", "cpu_fallback": True}, "libedgetpu.so"),
        ({"options": {"instruction_set": "mmx"}}, "'mmx'.*portable"),
        ({"options": {"turbo": True}}, "turbo"),
    ],
)
def test_a_setting_that_it_cannot_honour_is_an_error(settings, named):
    with pytest.raises(DeviceUnavailableError, match=named):
        open_driver("native", **settings)


@pytest.mark.parametrize(
    "option",
    [{"mixed_precision": True}, {"compile_mode": "default"}, {"optimization_level": 0}, {"threads": 65}],
)
def test_an_option_that_it_cannot_honour_is_a_warning(driver, option):
    [warning] = compile_model(driver, tflite_dense("int8"), **option).warnings
    assert next(iter(option)) in warning


def test_helpers_sleep_between_runs_and_end_with_their_instance(driver):
    before = set(helper_threads())
    program = compile_model(driver, tflite_dense("int8"), threads=3)
    instance, x = program.instantiate(0), sample(0, "int8", batch=5000)
    Bound(instance, program.signatures[0], [x[:1]]).run()
    assert set(helper_threads()) <= before, "a tiny run needs no help"

    bound = Bound(instance, program.signatures[0], [x])
    helpers = set(helper_threads()) - before
    assert len(helpers) == 2
    for _ in range(200):
        assert_same(bound.run(), [dense(x)])
    for helper in helpers:
        wait_until(lambda helper=helper: psutil.Process(int(helper.name)).status() == psutil.STATUS_SLEEPING)
    bound.binding.close()
    instance.close()
    wait_until(lambda: not any(helper.exists() for helper in helpers))


def test_a_shape_that_cannot_run_is_refused_and_the_next_one_works(driver):
    program = compile_model(driver, tflite_dense("int8"))
    instance = program.instantiate(0)
    with pytest.raises(InvalidArgumentError, match=r"\(0, 48\)"):
        Bound(instance, program.signatures[0], [sample(0, "int8", batch=0)])
    with pytest.raises(InvalidArgumentError, match="limit"):
        program.cost(0, [(2**30, 48)])
    for batch in range(1, 40):
        x = sample(batch, "int8", batch)
        assert_same(Bound(instance, program.signatures[0], [x]).run(), [dense(x)])


def test_the_engine_is_handed_the_clients_own_addresses(driver, monkeypatch):
    handed = []
    job = engine.EngineJob
    monkeypatch.setattr(
        engine, "EngineJob", lambda *arguments: handed.append(arguments[1]) or job(*arguments)
    )
    program = compile_model(driver, tflite_dense("int8"))
    bound = Bound(program.instantiate(0), program.signatures[0], [sample(0, "int8")])
    assert handed[0][:2] == [bound.inputs[0].ctypes.data, bound.buffers[0].ctypes.data]
    assert "copy" not in [step.kind for step in program.planner.attempt(0).plan.steps]


def test_no_step_reads_an_output_back_or_writes_an_input(driver):
    case = Case(1)
    x = case.input("int8", (4, 16))
    first = case.apply("RELU", [x])
    case.apply("ADD", [first, first])
    case.graph.outputs += (first, case.graph.inputs[0], case.constant(np.arange(3, dtype=np.int8)))
    program = compile_model(driver, case.model)
    plan = program.planner.attempt(0).plan
    assert not any(y.buffer in step.reads for y in plan.outputs for step in plan.steps)
    assert not any(x.buffer in step.writes for x in plan.inputs for step in plan.steps)
    assert_same(run_once(program, *case.inputs), reference(case.model, case.inputs))


@pytest.mark.parametrize("name", MAKERS)
def test_a_client_that_scribbles_during_runs_spoils_only_those_runs(driver, name, monkeypatch):
    monkeypatch.setattr(builder, "MIN_TASK_WORK", 1)
    case = make_case(name, 3)
    with floats_allowed():
        program = compile_model(driver, case.model, threads=2)

    def run_often():
        for _ in range(10):
            with contextlib.suppress(RunFailedError):  # A scribbled index or divisor.
                bound.binding.run()

    with contextlib.closing(program.instantiate(0)) as instance:
        bound = Bound(instance, program.signatures[0], case.inputs)
        expected = bound.run()
        runner = threading.Thread(target=run_often)
        runner.start()
        while runner.is_alive():
            for array in (*bound.inputs, *bound.buffers):
                array.reshape(-1).view(np.uint8)[...] = case.elements("uint8", array.nbytes)
            runner.join(0.0001)
        assert_same(bound.run(*case.inputs), expected)
