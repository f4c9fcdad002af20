import ctypes
import fcntl
import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensord_drivers import DeviceUnavailableError, RunFailedError, UnsupportedModelError
from tensord_drivers.model.description import Tensor
from tensord_drivers.runtimes.litert import runtime
from tensord_shm.specs import QuantParams
from tests.support.delegates import build_delegate, negation
from tests.support.drivers import (
    Bound,
    assert_same,
    compile_model,
    open_driver,
    random_tensor,
    run_once,
    source_of,
)
from tests.support.needs import ROOT
from tests.support.subjects import (
    BIAS,
    DEPTH,
    UNITS,
    WEIGHTS,
    constant,
    dense,
    sample,
    tflite_dense,
    tflite_model,
)


@pytest.fixture
def driver():
    return open_driver("litert")


def floats(*shape, name=""):
    return Tensor(name=name, dtype="float32", shape=shape)


def test_a_plain_model_loads_no_interpreter_and_neither_path_prints():
    open_driver("litert")
    script = """
from tests.support.drivers import *
from tests.support.subjects import *
run_once(compile_model(open_driver("litert"), tflite_dense()), sample(0, "float32"))
assert "libpywrap" not in Path("/proc/self/maps").read_text()
from tensord_drivers.runtimes.litert import runtime
runtime.c_library = lambda package: None
run_once(compile_model(open_driver("litert"), tflite_dense()), sample(0, "float32"))
"""
    end_of_life = "-Wignore:ai-edge-litert support for Python:FutureWarning"
    command = [sys.executable, end_of_life, "-c", script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "float16"])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_it_carries_each_dtype_and_rank_0(driver, dtype, shape):
    tensors = [Tensor(dtype=dtype, shape=shape), floats(*shape)]
    program = compile_model(driver, tflite_model(tensors, [("CAST", [0], [1])], (0,), (1,)))
    x = random_tensor(np.random.default_rng(0), dtype, shape)
    assert_same(run_once(program, x), [x.astype(np.float32)])
    assert program.signatures[0].inputs[0].zero_copy


def test_an_output_sized_by_values_has_its_real_shape_after_each_run(driver):
    tensors = [Tensor(dtype="bool", shape=(6,)), Tensor(dtype="int64", shape=(1, 1))]
    program = compile_model(driver, tflite_model(tensors, [("WHERE", [0], [1])], (0,), (1,)))
    [port] = program.signatures[0].outputs
    assert port.dynamic and not port.zero_copy
    bound = Bound(program.instantiate(0), program.signatures[0], [np.zeros(6, bool)], room=3 * 8)
    for count in (0, 1, 3, 4, 0, 2):
        mask = np.arange(6) >= 6 - count
        assert_same(bound.run(mask), [np.argwhere(mask)])


def test_a_shape_computed_from_shapes_follows_each_resize(driver):
    sizes = Tensor(dtype="int32", shape=(2,))
    tensors = [floats(-1, 4), floats(-1, 2, 2), sizes, floats(-1, 4), floats(-1, 4)]
    operations = [("SHAPE", [0], [2], {"out_type": "INT32"}), ("RESHAPE", [1, 2], [3]), ("ADD", [0, 3], [4])]
    program = compile_model(driver, tflite_model(tensors, operations, (0, 1), (4,)))
    assert not program.signatures[0].outputs[0].zero_copy
    instance = program.instantiate(0)
    for batch in (3, 1, 5):
        x = np.arange(4 * batch, dtype=np.float32).reshape(batch, 4)
        bound = Bound(instance, program.signatures[0], [x, x.reshape(-1, 2, 2)], room=256)
        assert_same(bound.run(), [2 * x])


def test_a_slice_of_a_dynamic_batch_runs(driver):
    tensors = [floats(-1, 4), constant(np.int32([0, 1])), constant(np.int32([-1, 2])), floats(-1, 2)]
    program = compile_model(driver, tflite_model(tensors, [("SLICE", [0, 1, 2], [3])], (0,), (3,)))
    for batch in (1, 3):
        x = np.arange(4 * batch, dtype=np.float32).reshape(batch, 4)
        assert_same(run_once(program, x), [x[:, 1:3]])


def test_an_output_that_the_file_wrongly_calls_static_is_dynamic(driver):
    model = tflite_model(
        [floats(-1, 2), floats(1, 2), floats(3), floats(3)],
        [("ABS", [0], [1]), ("ABS", [2], [3])],
        (0, 2),
        (1, 3),
    )
    assert [port.dynamic for port in compile_model(driver, model).signatures[0].outputs] == [True, False]


def test_outputs_that_no_operator_writes_are_right(driver):
    table = np.float32([1, 2, 3])
    tensors = [floats(3), constant(table), floats(3)]
    program = compile_model(driver, tflite_model(tensors, [("ADD", [0, 1], [2])], (0,), (2, 0, 1, 2)))
    assert len({port.name for port in program.signatures[0].outputs}) == 4
    x = np.float32([5, 6, 7])
    assert_same(run_once(program, x), [x + table, x, table, x + table])


def test_a_failed_run_says_why_and_the_next_one_works(driver):
    tensors = [constant(np.float32([10, 20])), Tensor(dtype="int32", shape=(1,)), floats(1)]
    program = compile_model(driver, tflite_model(tensors, [("GATHER", [0, 1], [2])], (1,), (2,)))
    bound = Bound(program.instantiate(0), program.signatures[0], [np.int32([7])])
    with pytest.raises(RunFailedError, match="GATHER"):
        bound.run()
    assert_same(bound.run(np.int32([1])), [np.float32([20])])


def test_shapes_that_do_not_fit_fail_and_spoil_no_other_binding(driver):
    model = tflite_model([floats(-1), floats(-1), floats(-1)], [("ADD", [0, 1], [2])], (0, 1), (2,))
    program = compile_model(driver, model)
    instance, x = program.instantiate(0), np.float32([1, 2])
    good = Bound(instance, program.signatures[0], [x, x], room=64)
    with pytest.raises(RunFailedError):
        Bound(instance, program.signatures[0], [x, np.float32([1, 2, 3])], room=64).run()
    assert_same(good.run(), [2 * x])


def test_an_operator_that_refuses_its_types_is_found(driver):
    words = [Tensor(dtype="uint64", shape=(2,)) for _ in range(2)]
    operations = [("ABS", [0], [1]), ("COS", [2], [3]), ("ABS", [1], [4])]
    model = tflite_model([floats(2), floats(2), *words, floats(2)], operations, (0, 2), (3, 4))
    with pytest.raises(UnsupportedModelError, match="COS"):
        compile_model(driver, model)
    assert driver.operations(source_of(model)) == [("ABS", True), ("COS", False), ("ABS", True)]


def test_instances_map_one_copy_of_the_packed_weights(driver):
    def cache_mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split()[4] for line in lines if "xnnpack-weights" in line]

    gc.collect()
    before = cache_mappings()
    program = compile_model(driver, tflite_dense())
    instances = [program.instantiate(0) for _ in range(3)]
    inodes = [inode for inode in cache_mappings() if inode not in before]
    assert len(inodes) == len(instances) and len(set(inodes)) == 1
    assert program.weight_bytes == len(program.export()) > WEIGHTS.nbytes


def test_the_exported_weights_are_the_ones_that_run(driver):
    exported = compile_model(driver, tflite_dense()).export()
    negated = tflite_dense().replace(WEIGHTS.tobytes(), (-WEIGHTS).tobytes())
    x = sample(0, "float32")
    assert_same(run_once(compile_model(driver, negated, exported=exported), x), [dense(x)])


def test_operators_that_share_quantized_weights_keep_their_own_scales(driver):
    def quantized(size, scale):
        return Tensor(dtype="int8", shape=(1, size), quantization=QuantParams((scale,), (0,)))

    weights = constant(WEIGHTS.astype(np.int8), QuantParams((1.0,), (0,)))
    bias = constant(BIAS.astype(np.int32), QuantParams((1.0,), (0,), 32))
    tensors = [quantized(DEPTH, 1), weights, bias, quantized(UNITS, 1), quantized(UNITS, 0.5)]
    operations = [
        ("FULLY_CONNECTED", [0, 1, 2], [out], {"fused_activation_function": "RELU"}) for out in (3, 4)
    ]
    x = sample(0, "int8")
    program = compile_model(driver, tflite_model(tensors, operations, (0,), (3, 4)))
    assert_same(run_once(program, x), [dense(x), 2 * dense(x)])


def test_an_unknown_release_goes_through_the_interpreter_and_says_so(driver, monkeypatch):
    later = runtime.package()._replace(version="9.0.0")
    monkeypatch.setattr(runtime, "package", lambda: later)
    program = compile_model(open_driver("litert"), tflite_dense())
    assert not program.signatures[0].inputs[0].zero_copy
    assert "9.0.0 every tensor is copied" in program.warnings[0]
    x = sample(0, "float32", 3)
    assert_same(run_once(program, x), [dense(x)])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return str(build_delegate(tmp_path_factory.mktemp("delegate")))


class TestDelegate:
    @pytest.fixture
    def settings(self, library, tmp_path):
        (tmp_path / "device").touch()
        return {"target": library, "options": {"device": str(tmp_path / "device"), "offset": 0.5}}

    def test_it_is_opened_once_for_all_models_and_gets_its_options(self, settings):
        driver = open_driver("litert", **settings)
        for size in (3, 5):
            program = compile_model(driver, negation(size))
            x = np.arange(size, dtype=np.float32)
            assert_same(run_once(program, x), [0.5 - x])
            assert "libaccelerator.so" in program.backend and not program.warnings
        assert len(Path(settings["options"]["device"]).read_text().split()) == 1

    def test_hardware_that_another_process_holds_is_unavailable(self, settings):
        with Path(settings["options"]["device"]).open() as device:
            fcntl.flock(device, fcntl.LOCK_EX)
            with pytest.raises(DeviceUnavailableError, match="in use"):
                open_driver("litert", **settings)

    @pytest.mark.parametrize("caches", [False, True])
    def test_one_model_disturbs_no_other_and_takes_its_delegate_with_it(self, settings, tmp_path, caches):
        settings["options"] |= {"cache_dir": str(tmp_path / "cache")} if caches else {}
        driver = open_driver("litert", **settings)
        gc.collect()
        objects = ctypes.c_int.in_dll(ctypes.CDLL(settings["target"]), "test_delegate_objects")
        before = objects.value
        inputs = [np.arange(size, dtype=np.float32) for size in (5, 3, 7)]
        programs = [compile_model(driver, negation(len(x))) for x in inputs]
        instances = [program.instantiate(0) for program in programs]
        for program, instance, x in zip(programs, instances, inputs, strict=True):
            assert_same(Bound(instance, program.signatures[0], [x]).run(), [0.5 - x])
            instance.close()
        assert objects.value == before
        assert len(list(tmp_path.glob("cache/*/0"))) == 3 * caches

    def test_what_it_leaves_to_the_cpu_is_counted(self, settings):
        program = compile_model(open_driver("litert", **settings), tflite_dense(batch=1, then="NEG"))
        x = sample(0, "float32")
        assert_same(run_once(program, x), [0.5 - dense(x)])
        assert "leaves 1 of the model's operations" in program.warnings[0] and not program.on_fallback

    def test_taking_nothing_is_a_refusal(self, settings):
        with pytest.raises(UnsupportedModelError, match=r"takes none.*cpu_fallback"):
            compile_model(open_driver("litert", **settings), tflite_dense())

    def test_taking_nothing_is_a_visible_fallback_where_allowed(self, settings):
        program = compile_model(open_driver("litert", cpu_fallback=True, **settings), tflite_dense())
        assert program.on_fallback and "takes none" in program.warnings[0]

    def test_unplugged_hardware_is_reported_in_its_own_words(self, settings):
        Path(settings["options"]["device"]).unlink()
        with pytest.raises(DeviceUnavailableError, match="no accelerator is plugged in"):
            open_driver("litert", **settings)

    def test_a_bad_input_is_not_taken_for_lost_hardware(self, settings):
        tensors = [constant(np.float32([10, 20])), Tensor(dtype="int32", shape=(1,)), floats(1), floats(1)]
        model = tflite_model(tensors, [("GATHER", [0, 1], [2]), ("NEG", [2], [3])], (1,), (3,))
        program = compile_model(open_driver("litert", **settings), model)
        with pytest.raises(RunFailedError, match="GATHER"):
            run_once(program, np.int32([7]))
        Path(settings["options"]["device"]).unlink()
        with pytest.raises(DeviceUnavailableError, match="plugged in"):
            run_once(program, np.int32([1]))

    def test_hardware_that_returns_takes_over_from_the_cpu(self, settings):
        device = Path(settings["options"]["device"])
        device.unlink()
        driver = open_driver("litert", cpu_fallback=True, **settings)
        assert compile_model(driver, negation(2)).on_fallback
        device.touch()
        assert not compile_model(driver, negation(2)).on_fallback

    def test_a_model_that_only_the_absent_hardware_runs_is_not_blamed_by_the_fallback(self, settings):
        Path(settings["options"]["device"]).unlink()
        driver = open_driver("litert", cpu_fallback=True, **settings)
        with pytest.raises(
            DeviceUnavailableError, match=r"plugged in.*CPU cannot stand in.*edgetpu-custom-op"
        ):
            compile_model(driver, tflite_dense(then="CUSTOM:edgetpu-custom-op"))

    def test_a_model_that_fails_at_its_first_run_is_refused_and_is_not_taken_for_lost_hardware(
        self, settings
    ):
        settings["options"]["max_size"] = 4
        driver = open_driver("litert", **settings)
        with pytest.raises(UnsupportedModelError, match="first run"):
            compile_model(driver, negation(5))
        assert_same(run_once(compile_model(driver, negation(1)), np.float32([1])), [np.float32([-0.5])])
        assert compile_model(open_driver("litert", cpu_fallback=True, **settings), negation(5)).on_fallback

    def test_it_gets_the_vendors_runtime_unless_the_device_names_another(self, settings, tmp_path):
        """The vendor's package is a stand-in, which borrows the installed Interpreter."""
        open_driver("litert")
        for name, text in {
            "tflite_runtime/__init__.py": "",
            "tflite_runtime/interpreter.py": "from ai_edge_litert.interpreter import *",
            "tflite_runtime-2.15.0.dist-info/METADATA": "Name: tflite-runtime\nVersion: 2.15.0\n",
        }.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        named = settings | {"options": settings["options"] | {"package": "ai-edge-litert"}}
        script = f"""
import sys; sys.path.append({str(tmp_path)!r})
from tests.support.delegates import *
from tests.support.drivers import *
for settings in {[settings, named, {}]}:
    print(compile_model(open_driver("litert", **settings), negation(2)).backend.split()[0])
"""
        done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
        assert done.stdout.split() == ["tflite-runtime", "LiteRT", "LiteRT"], done.stderr
        with pytest.raises(DeviceUnavailableError, match="did you mean 'tflite_runtime'"):
            open_driver("litert", target=settings["target"], options={"package": "tflite_runtim"})

    def test_a_library_that_is_no_delegate_is_named(self):
        with pytest.raises(DeviceUnavailableError, match=r"libm\.so\.6"):
            open_driver("litert", target="libm.so.6")
