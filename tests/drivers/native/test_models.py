"""Whole models from their publishers."""

import csv

import numpy as np
import pytest

from tensord_drivers.formats.tflite.reader import read_model
from tensord_drivers.formats.tflite.writer import write_model
from tensord_drivers.runtimes.native.profile import profile_layers
from tensord_shm.errors import RunFailedError, UnsupportedModelError
from tests.support.drivers import Bound, assert_same, compile_model, random_tensor, run_once, source_of
from tests.support.engine.case import reference
from tests.support.engine.models import DETECTORS, MODELS, SEANET_LAYERS, example, model_bytes, seanet_example
from tests.support.needs import corpus, corpus_names

MOBILENETS_V2 = [name for name in MODELS if name.startswith("mobilenet_v2")]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_equals_the_reference(each_driver, name):
    for kind, threads in (("photo", 1), ("noise", 3)):
        inputs, expected = example(name, kind)
        program = compile_model(each_driver, model_bytes(name), threads=threads)
        assert_same(run_once(program, *inputs), expected)


@pytest.mark.parametrize(
    "name", [DETECTORS[0], *(pytest.param(name, marks=pytest.mark.system) for name in DETECTORS[1:])]
)
def test_so_does_a_yolo(each_driver, name):
    inputs, expected = example(name, "photo")
    assert_same(run_once(compile_model(each_driver, model_bytes(name), threads=2), *inputs), expected)


@pytest.mark.parametrize("name", ["mobilenet_v1_0.25_224_uint8_metadata", "mlperf_resnet8_cifar10_int8"])
def test_so_does_every_tensor_inside_it(each_driver, name):
    graph = read_model(memoryview(model_bytes(name))).subgraphs[0]
    graph.outputs = tuple(operation.outputs[0] for operation in graph.operations)
    model, (inputs, _) = write_model(graph), example(name, "noise")
    assert_same(run_once(compile_model(each_driver, model), *inputs), reference(model, inputs))


@pytest.mark.parametrize("layer", SEANET_LAYERS)
def test_a_seanet_layer_gives_its_golden_output(each_driver, layer):
    model, inputs, golden = seanet_example(layer)
    [y] = run_once(compile_model(each_driver, model), *inputs)
    assert_same([y.ravel()], [golden])


def test_it_gets_mlperfs_901_keywords_singly_and_in_one_batch(driver):
    features = np.fromfile(corpus("samples/kws01/features_1000x49x10_int8.bin"), np.int8).reshape(
        -1, 49, 10, 1
    )
    with corpus("samples/kws01/y_labels.csv").open() as file:
        labels = [int(row[-1]) for row in csv.reader(file)]
    program = compile_model(driver, model_bytes("mlperf_kws_dscnn_int8"), threads=2)
    bound = Bound(program.instantiate(0), program.signatures[0], [features[:1]])
    scores = np.concatenate([bound.run(x)[0] for x in features])
    assert (scores.argmax(1) == labels).sum() == 901
    assert_same(run_once(program, features), [scores])


@pytest.mark.parametrize("name", ["mlperf_vww_96_int8", "derived_mlperf_resnet8_cifar10_int16x8"])
def test_another_batch_size_shares_the_packed_weights(driver, name):
    program = compile_model(driver, model_bytes(name))
    [port] = program.signatures[0].inputs
    x = random_tensor(np.random.default_rng(0), port.dtype, (3, *port.shape[1:]))
    assert_same(run_once(program, x), reference(model_bytes(name), [x]))
    assert program.planner.constants.nbytes == program.weight_bytes


def test_each_signature_has_its_own_ports_and_answer(driver):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    model = model_bytes("multi_signature_int8")
    oracle = litert.Interpreter(
        model_content=model, experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF
    )
    program = compile_model(driver, model)
    assert [signature.name for signature in program.signatures] == ["add", "multiply"]
    x = np.arange(-128, 128, dtype=np.int8)
    for index, signature in enumerate(program.signatures):
        expected = oracle.get_signature_runner(signature.name)(**{signature.inputs[0].name: x})
        assert_same(run_once(program, x, signature=index), [expected[signature.outputs[0].name]])


def test_an_input_that_gives_a_shape_is_read_for_each_run(driver):
    model, (sizes, x), golden = seanet_example("transpose_conv4")
    program = compile_model(driver, model)
    bound = Bound(program.instantiate(0), program.signatures[0], [sizes, x])
    for absurd in ([0, 0, 0, 0], [1, 2**31 - 1, 162, 8], [1, 4, 162, 9]):
        with pytest.raises(RunFailedError, match=str(absurd[1])):
            bound.run(np.array(absurd))
    wider = sizes + np.array([0, 0, 1, 0], np.int32)
    assert_same(bound.run(wider), reference(model, [wider, x]))
    assert_same([bound.run(sizes)[0].ravel()], [golden])


@pytest.mark.parametrize("name", corpus_names("tflite/*.tflite"))
def test_it_compiles_exactly_when_all_operations_are_supported_and_names_the_rest(driver, name):
    source = source_of(corpus(name))
    missing = {operation for operation, supported in driver.operations(source) if not supported}
    if not missing:
        assert compile_model(driver, source).signatures
        return
    assert not any(model in name for model in MODELS)
    with pytest.raises(UnsupportedModelError) as caught:
        compile_model(driver, source)
    assert "it is float" in str(caught.value) or all(operation in str(caught.value) for operation in missing)


@pytest.mark.parametrize("name", MOBILENETS_V2)
def test_mobilenet_v2_needs_at_most_3_mb_and_counts_its_multiplications(each_driver, name):
    model = model_bytes(name)
    program = compile_model(each_driver, model)
    cost = program.cost(0, [program.signatures[0].inputs[0].shape])
    assert 224 * 224 * 3 < cost.working_bytes <= 3_000_000
    assert cost.flops == pytest.approx(2 * 300e6, rel=0.02)
    assert len(model) * 0.8 < program.weight_bytes < len(model) * 3


def test_the_shapes_that_a_post_process_leaves_open_are_inferred(driver):
    program = compile_model(driver, model_bytes("ssd_mobilenet_v1_coco_uint8_postprocess"))
    assert [port.shape for port in program.signatures[0].outputs] == [(1, 10, 4), (1, 10), (1, 10), (1,)]


def test_a_profile_gives_each_layers_time_and_multiplications():
    layers = profile_layers(memoryview(model_bytes("mlperf_kws_dscnn_int8")), threads=1, seconds=0)
    assert [layer.operator for layer in layers[:2]] == ["CONV_2D", "DEPTHWISE_CONV_2D"]
    assert (layers[0].shape, layers[0].macs) == ((1, 25, 5, 64), 25 * 5 * 64 * 10 * 4)
    assert layers[-1].operator == "SOFTMAX"
    assert all(layer.median_ms > 0 for layer in layers)


def test_a_profile_does_not_call_a_file_of_another_format_damaged():
    with pytest.raises(UnsupportedModelError, match="only TFLite"):
        profile_layers(memoryview(b"PK\x03\x04archive/data.pkl"), threads=1, seconds=0)
