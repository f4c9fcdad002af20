"""The plans that a trial exports, as a worker runs them: with no model file."""

import mmap

import numpy as np
import pytest
from msgspec.structs import replace

from tensord_drivers.runtimes.native import driver as driver_module
from tensord_drivers.runtimes.native.saved import SavedProgram
from tensord_native import libraries
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.specs import DeviceSettings
from tests.support.drivers import Bound, assert_same, compile_model, run_once
from tests.support.engine.case import shrink_thresholds
from tests.support.engine.makers import MAKERS, make_case
from tests.support.engine.variables import Stateful
from tests.support.subjects import tflite_dense


def saved(driver, program):
    return compile_model(driver, b"no model", exported=program.export())


def test_every_operator_gives_the_same_from_an_export(driver, monkeypatch):
    exported = 0
    for seed, name in enumerate(MAKERS):
        shrink_thresholds(monkeypatch, seed)
        case = make_case(name, seed)
        program = compile_model(driver, case.model, threads=1 + seed % 3)
        assert program.copies_weights == (program.export() is not None)
        if program.copies_weights:
            restored, shapes = saved(driver, program), [x.shape for x in case.inputs]
            assert (restored.signatures, restored.cost(0, shapes)) == (
                program.signatures,
                program.cost(0, shapes),
            )
            assert_same(run_once(restored, *case.inputs), case.expected())
            assert restored.export() == program.export()
            exported += 1
    assert exported > len(MAKERS) / 2


def adder():
    case = Stateful(total=[0, 100])
    case.assign("total", case.apply("ADD", [case.read("total"), case.input("int32", (2,))]))
    return case.model


def test_each_instance_starts_from_the_variables_first_values(driver):
    program, x = saved(driver, compile_model(driver, adder())), np.array([1, 2], np.int32)
    one, other = (Bound(program.instantiate(0), program.signatures[0], [x]) for _ in range(2))
    assert program.stateful
    assert [each.run()[0].tolist() for each in (one, one, other)] == [[1, 102], [2, 104], [1, 102]]


def test_inputs_of_another_shape_never_reach_the_engine(driver):
    program = saved(driver, compile_model(driver, adder()))
    with pytest.raises(InvalidArgumentError, match=r"shapes \[\(1,\)\]"):
        program.instantiate(0).bind([np.zeros(1, np.int32)], [np.zeros(8, np.uint8)])


def test_addresses_are_bound_to_a_saved_plan_that_has_the_declared_ports(driver):
    program = saved(driver, compile_model(driver, adder()))
    x, y = np.array([1, 2], np.int32), np.zeros(2, np.int32)
    instance = program.instantiate(0)
    binding = instance.bind_addresses([x.ctypes.data], [y.ctypes.data])
    assert [binding.run(), binding.run(), y.tolist()] == [[], [], [2, 104]]


@pytest.mark.parametrize("change", [{"shape": (1,)}, {"shape": (-1,)}, {"dtype": "int8"}])
def test_no_addresses_are_bound_for_an_output_whose_buffer_could_be_too_small(driver, change):
    plans = saved(driver, compile_model(driver, adder())).saved
    [signature] = plans.signatures
    declared = replace(signature, outputs=(replace(signature.outputs[0], **change),))
    program = SavedProgram(memoryview(replace(plans, signatures=[declared]).pack()))
    assert program.instantiate(0).bind_addresses([0], [0]) is None


def test_a_model_that_takes_several_shapes_is_not_exported(driver):
    program = compile_model(driver, tflite_dense("int8"))
    assert program.export() is None and not program.copies_weights


def test_the_weights_are_used_where_they_lie_until_the_program_is_closed(driver):
    case = make_case("split_block", 0)
    exported = compile_model(driver, case.model).export()
    memory = mmap.mmap(-1, len(exported))
    memory.write(exported)
    program = SavedProgram(memoryview(memory))
    instance = program.instantiate(0)
    bound = Bound(instance, program.signatures[0], case.inputs)
    with pytest.raises(BufferError):
        memory.close()
    for each in (bound.binding, instance, program):
        each.close()
    memory.close()


def test_another_build_has_another_version_so_its_plans_are_not_taken(driver, monkeypatch, tmp_path):
    (tmp_path / "engine.so").write_bytes(libraries.path_of("engine").read_bytes() + b"\0")
    monkeypatch.setattr(libraries, "path_of", lambda _: tmp_path / "engine.so")
    monkeypatch.setattr(driver_module, "_build", driver_module._build.__wrapped__)
    assert type(driver)(DeviceSettings()).version != driver.version
