"""The stand-in for LiteRT's Interpreter, with the real one as the oracle."""

import inspect
import itertools

import numpy as np
import pytest

from tensord import compat
from tensord_drivers.model.description import Tensor
from tests.support import needs
from tests.support.engine.variables import store_and_apply
from tests.support.interrupts import Interrupter
from tests.support.subjects import DEPTH, dense, sample, tflite_dense, tflite_model
from tests.support.twins import Twins, assert_same, noise

pytestmark = pytest.mark.usefixtures("found")


@pytest.fixture
def modules():
    return Twins(compat.litert, pytest.importorskip("ai_edge_litert.interpreter"))


@pytest.fixture
def load(modules):
    def load(model, **keywords):
        source = {"model_content": model} if isinstance(model, bytes) else {"model_path": needs.corpus(model)}
        return modules.make(lambda module: module.Interpreter(**source, **keywords))

    return load


def ports(interpreter):
    return interpreter.get_input_details(), interpreter.get_output_details()


def run(interpreter, seed=0):
    for port in interpreter.get_input_details():
        interpreter.set_tensor(port["index"], noise(port["dtype"], port["shape"], seed))
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def allocate(interpreter):
    return interpreter.allocate_tensors()


def test_the_members_take_the_same_arguments(modules):
    def members(module):
        named = [(name, getattr(module.Interpreter, name)) for name in dir(module.Interpreter)]
        functions = [(name, each) for name, each in named if inspect.isfunction(each) and name[0] != "_"]
        return {
            name: [(each.name, each.default) for each in inspect.signature(function).parameters.values()]
            for name, function in [*functions, ("load_delegate", module.load_delegate)]
        }

    modules.agree(members)
    modules.agree(lambda module: {each.name: each.value for each in module.OpResolverType})


def test_a_quantized_model_has_the_same_details_and_numbers(load):
    twins = load("tflite/mlperf_kws_dscnn_int8.tflite", num_threads=64)
    twins.agree(ports)
    details = twins.agree(lambda it: it.get_tensor_details())
    twins.agree(lambda it: (it.num_subgraphs(), it.get_signature_list(), allocate(it)))
    twins.agree(ports)
    twins.agree(run)
    weights = next(each["index"] for each in details if each["quantization_parameters"]["scales"].size > 1)
    twins.agree(lambda it: it.get_tensor(weights))


@pytest.mark.system
@pytest.mark.parametrize(
    "name",
    [
        "blazeface_short_range_float16",
        "derived_mlperf_resnet8_cifar10_int16x8",
        "mobilenet_v1_0.25_224_uint8_metadata",
        "movenet_lightning_int8",
        "ssd_mobilenet_v1_coco_uint8_postprocess",
    ],
)
def test_real_models_have_the_same_details_and_numbers(load, name):
    twins = load(f"tflite/{name}.tflite")
    twins.agree(allocate)
    twins.agree(ports)
    twins.agree(lambda it: it.get_signature_list())
    ours, real = run(twins.ours), run(twins.real)
    if "postprocess" in name:  # LiteRT leaves the rows after the count undefined.
        ours, real = ([each[:, : int(outputs[3][0])] for each in outputs[:3]] for outputs in (ours, real))
    assert_same(ours, real)


@pytest.mark.system
@pytest.mark.parametrize("kernels", ["BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"])
def test_the_resolver_type_chooses_the_kernels(modules, kernels):
    path = needs.corpus("tflite/mlperf_ad_autoencoder_float.tflite")
    twins = modules.make(
        lambda m: m.Interpreter(path, experimental_op_resolver_type=m.OpResolverType[kernels])
    )
    twins.agree(allocate)
    twins.agree(run)


def test_misuse_raises_the_same_kinds_of_exception(modules, load, tmp_path):
    model, x = tflite_dense(), sample(0, "float32")
    (tmp_path / "empty").touch()
    for keywords in (
        {},
        {"model_path": tmp_path / "absent"},
        {"model_path": tmp_path / "empty"},
        {"model_path": tmp_path},
        {"model_content": b"not a model at all"},
        {"model_content": model[:40]},
        {"model_content": model, "model_path": "both"},
        {"model_content": model, "num_threads": 0},
        {"model_content": model, "num_threads": 1.5},
        {"model_content": model, "experimental_op_resolver_type": 1},
        {"model_content": model, "colour": True},
    ):
        modules.refuse(lambda module, keywords=keywords: module.Interpreter(**keywords))

    twins = load(model)
    for too_early in (lambda it: it.set_tensor(0, x), lambda it: it.get_tensor(3), lambda it: it.invoke()):
        twins.refuse(too_early)
    twins.refuse(lambda it: it.tensor(0)())
    twins.agree(lambda it: it.reset_all_variables())
    twins.agree(allocate)
    for wrong in (x.astype(np.float64), x.tolist(), x[0], x[:, 1:], np.vstack([x, x]), "text"):
        twins.refuse(lambda it, wrong=wrong: it.set_tensor(0, wrong))
    for index in (-1, 99, "x"):
        twins.refuse(lambda it, index=index: it.set_tensor(index, x))
        twins.refuse(lambda it, index=index: it.get_tensor(index))
        twins.refuse(lambda it, index=index: it.resize_tensor_input(index, [1, DEPTH]))
    for shape in ([1, DEPTH + 1], [DEPTH], [[1, DEPTH]]):
        twins.refuse(lambda it, shape=shape: it.resize_tensor_input(0, shape, strict=True))
    twins.refuse(lambda it: it.get_tensor_details(1))
    twins.refuse(lambda it: it.get_signature_runner())
    twins.agree(run)

    tensors = [Tensor(dtype="float32", shape=(1,)) for _ in range(2)]
    load(tflite_model(tensors, [("CUSTOM:Unknown", [0], [1])], (0,), (1,))).refuse(allocate)


@pytest.mark.parametrize("batch", [-1, 1], ids=["dynamic", "fixed"])
def test_resizing(load, batch):
    twins = load(tflite_dense(batch=batch))
    for size in (3, 1, 3):
        twins.agree(lambda it, size=size: it.resize_tensor_input(0, (size, DEPTH), strict=batch == -1))
        twins.agree(ports)
        twins.refuse(lambda it: it.invoke())
        twins.agree(allocate)
        twins.agree(ports)
        twins.agree(run)
    twins.agree(lambda it: it.resize_tensor_input(0, [3, DEPTH]))  # The same shape needs no new allocation.
    twins.agree(run)


def test_tensor_gives_the_memory_itself_and_get_tensor_a_copy(load):
    def use(interpreter):
        source, result = interpreter.tensor(0), interpreter.tensor(3)
        interpreter.allocate_tensors()
        copies = []
        for seed in (1, 2):
            source()[:] = sample(seed, "float32")
            interpreter.invoke()
            copies += [interpreter.get_tensor(3), interpreter.get_tensor(0), result().copy()]
        interpreter.allocate_tensors()
        return [*copies, source().copy()]

    assert np.array_equal(load(tflite_dense()).agree(use)[0], dense(sample(1, "float32")))


def test_the_file_may_be_deleted_once_the_interpreter_is_made(modules, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(tflite_dense())
    twins = modules.make(lambda module: module.Interpreter(str(path)))
    path.unlink()
    twins.agree(allocate)
    twins.agree(run)


def test_signatures(load):
    twins = load("tflite/multi_signature_float.tflite")
    for key in twins.agree(lambda it: it.get_signature_list()):
        runners = twins.make(lambda it, key=key: it.get_signature_runner(key))
        details = runners.agree(lambda runner: (runner.get_input_details(), runner.get_output_details()))
        for batch in (1, 3):
            arrays = {
                name: noise("float32", (batch, *port["shape"][1:])) for name, port in details[0].items()
            }
            runners.agree(lambda runner, arrays=arrays: runner(**arrays))
            runners.agree(lambda runner: (runner.get_input_details(), runner.get_output_details()))
    name, x = next(iter(arrays.items()))
    for wrong in ({}, {"other": x}, arrays | {"other": x}, arrays | {name: x > 0}, arrays | {name: [1.0]}):
        runners.refuse(lambda runner, wrong=wrong: runner(**wrong))
    for key in (None, "", "divide"):
        twins.refuse(lambda it, key=key: it.get_signature_runner(key))


@pytest.mark.parametrize("name", ["dtln_lstm_int8", "microwakeword_okay_nabu_int8_stateful"])
def test_state_lasts_and_is_reset_as_in_litert(load, name):
    """The first has variable tensors, which `reset_all_variables` resets, and the second resource variables."""
    twins = load(f"tflite/{name}.tflite")
    twins.agree(allocate)
    for between in (allocate, lambda it: it.reset_all_variables(), allocate):
        twins.agree(lambda it: [run(it, seed) for seed in range(30)])
        twins.agree(between)


def test_signatures_share_their_variables(load):
    def use(interpreter):
        store, apply = (interpreter.get_signature_runner(key) for key in ("store", "apply"))
        (stored,), (applied,) = store.get_input_details(), apply.get_input_details()
        before = apply(**{applied: np.int32([2, 2])})
        store(**{stored: np.int32([5, 7])})
        return [*before.values(), *apply(**{applied: np.int32([2, 2])}).values()]

    assert [each.tolist() for each in load(bytes(store_and_apply())).agree(use)] == [[2, 2], [10, 14]]


def test_what_is_not_supported_says_so():
    model = tflite_dense(then="ABS")
    interpreter = compat.Interpreter(model_content=model)
    for action in (
        lambda: compat.Interpreter(model_content=model, experimental_preserve_all_tensors=True),
        lambda: compat.Interpreter(model_content=model, experimental_disable_delegate_clustering=True),
        lambda: compat.Interpreter(model_content=model, experimental_delegates=[object()]),
        lambda: compat.litert.InterpreterWithCustomOps(model_content=model),
        lambda: interpreter._native_handle(),
        lambda: interpreter.get_tensor(3),
        lambda: interpreter.set_tensor(1, np.zeros(1)),
    ):
        with pytest.raises(NotImplementedError, match="tensord's stand-in does not support"):
            action()
    assert not hasattr(interpreter, "_get_ops_details")


@pytest.mark.system
def test_an_interrupt_at_any_line_leaves_the_interpreter_usable():
    interpreter = compat.Interpreter(model_content=tflite_dense())
    sizes = itertools.cycle((2, 3))

    def use():
        x = sample(size := next(sizes), "float32", size)
        interpreter.resize_tensor_input(0, x.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        assert np.array_equal(interpreter.get_tensor(3), dense(x))

    use()
    interrupter = Interrupter("line")
    while interrupter.attempt(use):
        use()
    assert len(interrupter.places) > 100
