"""What every driver must do, checked at the driver interface on the real runtime."""

import ctypes
import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tensord_drivers import DeviceUnavailableError, InvalidModelError, UnsupportedModelError
from tests.support.drivers import (
    Bound,
    assert_same,
    compile_model,
    driver_class,
    open_driver,
    run_once,
    source_of,
)
from tests.support.subjects import DEPTH, SUBJECTS, UNITS, dense, sample

DEVICES = sorted({subject.device for subject in SUBJECTS})


@pytest.fixture(params=SUBJECTS, ids=str)
def subject(request):
    return request.param


@pytest.fixture
def driver(subject):
    return open_driver(subject.device)


@pytest.fixture
def program(subject, driver):
    program = compile_model(driver, subject.model)
    yield program
    program.close()


def bound_to(program, x, instance=None, room=4096):
    return Bound(instance or program.instantiate(0), program.signatures[0], [x], room)


def test_importing_the_drivers_loads_no_runtime():
    script = """
import importlib.metadata, sys
for entry in importlib.metadata.entry_points(group="tensord.drivers"):
    if entry.name in sys.argv:
        entry.load()
print(*{"ai_edge_litert", "MNN", "onnx", "onnxruntime", "openvino", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script, *DEVICES], text=True).strip() == ""


def test_it_describes_the_model(subject, driver, program):
    [signature] = program.signatures
    [x], [y] = signature.inputs, signature.outputs
    assert (x.name, x.dtype, x.shape) == ("x", subject.dtype, (-1, DEPTH))
    assert (y.dtype, y.shape) == (subject.dtype, (-1, UNITS))
    assert y.default_shape == (x.default_shape[0], UNITS)
    assert (x.quantization is not None) == (subject.dtype == "int8")
    assert driver.version and program.backend and program.weight_bytes >= 0
    assert not (program.stateful or program.on_fallback or program.warnings)


def test_it_recognizes_its_format_and_nothing_foreign(subject, driver):
    assert driver.recognizes(source_of(subject.model))
    for foreign in (b"", b"\x08", bytes(64), b"\x89PNG\r\n\x1a\n" + bytes(64), b"some text\n" * 20):
        assert not driver.recognizes(source_of(foreign))


def test_a_run_sees_the_bytes_that_are_in_the_buffer_now(subject, program):
    bound = bound_to(program, sample(0, subject.dtype))
    for seed in range(5):
        x = sample(seed, subject.dtype)
        assert_same(bound.run(x), [dense(x)])
        assert_same(bound.inputs, [x])


def test_a_run_defines_every_byte_of_its_outputs(subject, program):
    assert program.defines_outputs
    x = sample(0, subject.dtype, 3)
    bound = bound_to(program, x)
    for poison in (0xFF, 0x55):
        assert_same(bound.poison(poison).run(), [dense(x)])


def test_zero_copy_is_claimed_only_for_an_output_written_in_place(subject, program):
    bound = bound_to(program, sample(0, subject.dtype))
    [y] = bound.run()
    assert program.signatures[0].outputs[0].zero_copy == subject.zero_copy
    if subject.zero_copy:
        assert bound.in_place == [True]
        assert bound.binding.run() is bound.binding.run()
    assert not bound.buffers[0][y.nbytes :].any()


def test_bindings_alternate_and_outlive_each_other(subject, program):
    instance = program.instantiate(0)
    first, second = (bound_to(program, sample(0, subject.dtype), instance) for _ in range(2))
    for seed in range(1000):
        bound, other = (first, second) if seed % 2 else (second, first)
        before = other.buffers[0].copy()
        x = sample(seed, subject.dtype)
        assert np.array_equal(bound.run(x)[0], dense(x))
        assert np.array_equal(other.buffers[0], before)
    first.binding.close()
    del first, bound, other
    gc.collect()  # Which unmaps the first one's buffers.
    x = sample(1, subject.dtype)
    assert_same(second.run(x), [dense(x)])


def test_a_closed_binding_holds_on_to_no_buffer(subject, program):
    instance = program.instantiate(0)
    bound = bound_to(program, sample(0, subject.dtype), instance)
    bound.run()
    mappings = [bound.inputs[0].base.base.obj, bound.buffers[0].base.obj]
    bound.binding.close()
    del bound
    for mapping in mappings:
        mapping.close()  # Raises while any array is left on it.
    x = sample(1, subject.dtype)
    assert_same(bound_to(program, x, instance).run(), [dense(x)])


def test_bindings_of_different_shapes_alternate(subject, program):
    instance = program.instantiate(0)
    bounds = [bound_to(program, sample(0, subject.dtype, batch), instance) for batch in (3, 1, 17)]
    for seed in range(9):
        bound = bounds[seed % 3]
        x = sample(seed, subject.dtype, len(bound.inputs[0]))
        assert_same(bound.run(x), [dense(x)])


def test_an_output_too_large_for_its_buffer_comes_back_whole(subject, program):
    bound = bound_to(program, sample(0, subject.dtype, 40), room=64)
    for seed in range(3):
        x = sample(seed, subject.dtype, 40)
        assert_same(bound.run(x), [dense(x)])
        assert bound.in_place == [False]


def test_instances_are_made_and_run_on_several_threads_at_once(subject, program):
    def work(seed):
        instance = program.instantiate(0)
        bound = bound_to(program, sample(0, subject.dtype, 8), instance)
        inputs = [sample(100 * seed + step, subject.dtype, 8) for step in range(30)]
        right = all(np.array_equal(bound.run(x)[0], dense(x)) for x in inputs)
        bound.binding.close()
        instance.close()
        return right

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(12)))


def test_a_run_releases_the_gil(subject, program):
    bound = bound_to(program, sample(0, subject.dtype))
    bound.run()
    running, seen = threading.Event(), threading.Event()

    def work():
        running.set()
        deadline = time.monotonic() + 30
        while not seen.is_set() and time.monotonic() < deadline:
            bound.binding.run()
        return seen.is_set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # So that the other thread gives up the GIL only of its own accord.
    try:
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(work)
            running.wait()
            seen.set()
    finally:
        sys.setswitchinterval(interval)
    assert outcome.result()


def test_an_instance_moves_between_threads(subject, program):
    bound = bound_to(program, sample(0, subject.dtype))
    for seed in range(3):
        x = sample(seed, subject.dtype)
        with ThreadPoolExecutor(1) as pool:
            assert_same(pool.submit(bound.run, x).result(), [dense(x)])


def test_the_cost_follows_the_shape(subject, driver, program):
    small, large = program.cost(0, [(2, DEPTH)]), program.cost(0, [(64, DEPTH)])
    # Some count the bias or the activation as well.
    assert small.flops == pytest.approx(2 * 2 * DEPTH * UNITS, rel=0.1)
    assert large.flops == pytest.approx(32 * small.flops, rel=0.01)
    assert 0 <= small.working_bytes <= large.working_bytes


def test_the_cost_is_estimated_with_no_device_and_no_compiling(subject, driver, program, monkeypatch):
    usual = [(32, DEPTH)], program.cost(0, [(32, DEPTH)])
    large = program.cost(0, [(64, DEPTH)])
    for method in ("__init__", "compile"):
        monkeypatch.setattr(type(driver), method, None)
    estimate = type(driver).estimate_cost(source_of(subject.model), 0, [(64, DEPTH)], usual)
    assert estimate.flops == large.flops
    assert estimate.working_bytes == pytest.approx(large.working_bytes, rel=0.5)


def test_an_export_compiles_to_the_same_program(subject, driver, program):
    restored = compile_model(driver, subject.model, exported=program.export())
    assert restored.signatures == program.signatures
    assert restored.cost(0, [(5, DEPTH)]) == program.cost(0, [(5, DEPTH)])
    x = sample(0, subject.dtype, 5)
    assert_same(run_once(restored, x), [dense(x)])
    again = compile_model(driver, subject.model, exported=restored.export())
    assert_same(run_once(again, x), [dense(x)])


@pytest.mark.parametrize("options", [{"threads": 2}, *({"optimization_level": n} for n in range(4))], ids=str)
def test_options_leave_the_answer_alone(subject, driver, options):
    x = sample(0, subject.dtype, 2)
    assert_same(run_once(compile_model(driver, subject.model, **options), x), [dense(x)])


def test_all_operations_of_a_model_that_compiles_are_supported(subject, driver):
    operations = driver.operations(source_of(subject.model))
    assert operations and all(name and supported for name, supported in operations)
    assert not driver.companions(source_of(subject.model))


@pytest.mark.parametrize("subject", [s for s in SUBJECTS if s.build_unsupported], ids=str)
def test_an_unknown_operator_is_refused_by_name(subject, driver):
    model = subject.build_unsupported()
    with pytest.raises(UnsupportedModelError, match="Unheard"):
        compile_model(driver, model)
    *known, (name, supported) = driver.operations(source_of(model))
    assert "Unheard" in name and not supported
    assert known and all(supported for _, supported in known)


@pytest.mark.parametrize("kept", [0.05, 0.5, 0.9])
def test_a_truncated_file_is_refused(subject, driver, kept):
    with pytest.raises(InvalidModelError):
        compile_model(driver, subject.model[: int(len(subject.model) * kept)])


def open_files():
    """Without sockets and the like, which the clients of other tests open in the background."""
    return sum(link.is_file() for link in Path("/proc/self/fd").iterdir())


@pytest.mark.system
def test_it_prints_nothing_and_closes_its_descriptors(subject, driver, capfd):
    def use():
        program = compile_model(driver, subject.model)
        run_once(program, sample(0, subject.dtype))
        program.export()
        program.close()
        del program
        gc.collect()
        return open_files()

    # What earlier tests left in C's buffers, or to the collector, is not this one's.
    gc.collect()
    ctypes.CDLL(None).fflush(None)
    capfd.readouterr()
    assert use() >= use()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("device", DEVICES)
def test_an_absent_target_is_named(device):
    open_driver(device)
    with pytest.raises(DeviceUnavailableError, match="nonesuch"):
        open_driver(device, target="nonesuch")


@pytest.mark.parametrize("subject", [s for s in SUBJECTS if s.device != "native"], ids=str)
def test_the_cpu_stands_in_for_an_absent_target_only_visibly(subject):
    program = compile_model(open_driver(subject.device, target="nonesuch", cpu_fallback=True), subject.model)
    assert program.on_fallback
    assert any("CPU" in warning and "nonesuch" in warning for warning in program.warnings)
    x = sample(0, subject.dtype)
    assert_same(run_once(program, x), [dense(x)])


def test_auto_tries_the_drivers_in_the_documented_order():
    order = ["native", "litert", "onnxruntime", "openvino", "mnn", "torch"]
    assert sorted(order, key=lambda name: driver_class(name).auto_rank) == order
    assert [name for name in order if driver_class(name).executes_code] == ["torch"]
