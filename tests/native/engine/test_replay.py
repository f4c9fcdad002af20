"""The C engine where Python cannot watch it: under sanitizers, and on emulated CPUs."""

import functools
import platform
from pathlib import Path

import numpy as np
import pytest

from tensord_drivers.runtimes.native.planner import Planner
from tensord_native import engine
from tests.support.drivers import assert_same, compile_model, open_driver, run_once
from tests.support.engine.case import floats_allowed, shrink_thresholds
from tests.support.engine.makers import MAKERS, make_case
from tests.support.engine.models import MODELS, SEANET_LAYERS, WAKE_WORD, example, model_bytes, seanet_example
from tests.support.engine.mutations import is_quick, mutated_bytes, mutated_graph, plan_or_refusal
from tests.support.engine.onnx_makers import (
    ONNX_MAKERS,
    make_onnx_case,
    mutated_onnx_bytes,
    mutated_onnx_graph,
)
from tests.support.engine.replay import Replayer, build_replay
from tests.support.engine.rounding import even_layer
from tests.support.engine.unusual import with_unusual_floats
from tests.support.needs import program

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

INSTRUMENTED = "-Og -g1 -Dalways_inline=unused"
"""With their tiles inlined and unrolled, instrumented kernels would take minutes to build."""
SANITIZE = f"{INSTRUMENTED} -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


@pytest.fixture(scope="module")
def release_build(tmp_path_factory):
    return functools.cache(lambda machine: build_replay(tmp_path_factory.mktemp(machine), machine, "-O3"))


def check_operators(replayer, instruction_sets, monkeypatch):
    check_unusual_floats(replayer, instruction_sets)
    for name in MAKERS:
        for seed in range(1000, 1060 if "convolution" in name else 1015):
            case = make_case(name, seed)
            expected = case.expected()
            with monkeypatch.context() as patch:
                shrink_thresholds(patch, seed)
                for instruction_set in instruction_sets:
                    print(name, seed, instruction_set)  # The last line names a failure.
                    threads = 1 if seed % 5 else 2
                    assert_same(replayer.run(case.model, case.inputs, instruction_set, threads), expected)
    for seed in range(30):
        with monkeypatch.context() as patch:
            shrink_thresholds(patch, seed)
            for instruction_set in instruction_sets:
                print("rounding to even", seed, instruction_set)
                plan, x, expected = even_layer(seed, instruction_set)
                assert_same(replayer.run_plan(plan, [x]), [expected])


def check_unusual_floats(replayer, instruction_sets):
    """CPUs differ in the NaNs that they make, and in what a maximum or a conversion makes of one."""
    for name, case in with_unusual_floats(range(1000, 1040)):
        with floats_allowed():
            expected = run_once(compile_model(open_driver("native"), case.model), *case.inputs)
            for instruction_set in instruction_sets:
                actual = replayer.run(case.model, case.inputs, instruction_set)
                assert [y.tobytes() for y in actual] == [y.tobytes() for y in expected], (name, case.seed)


def check_onnx_operators(replayer, instruction_sets, monkeypatch):
    """The quick tests hold this machine's own results to ONNX Runtime's."""
    for name in ONNX_MAKERS:
        for seed in range(1000, 1030 if "conv" in name else 1008):
            case = make_onnx_case(name, seed)
            expected = run_once(compile_model(open_driver("native"), case.model), *case.inputs)
            with monkeypatch.context() as patch:
                shrink_thresholds(patch, seed)
                for instruction_set in instruction_sets:
                    print(name, seed, instruction_set)
                    assert_same(
                        replayer.run(case.model, case.inputs, instruction_set, 1 + seed % 2), expected
                    )


def check_models(replayer, instruction_set, names, threads=1):
    for name in names:
        inputs, expected = example(name, "photo")
        assert_same(replayer.run(model_bytes(name), inputs, instruction_set, threads), expected)
    for layer in SEANET_LAYERS:
        model, inputs, golden = seanet_example(layer)
        plan = Planner(memoryview(model), instruction_set, threads).attempt(0).plan
        assert_same([replayer.run_plan(plan, inputs)[0].ravel()], [golden])


def check_mutations(replayer, instruction_sets, models):
    rng, ran = np.random.default_rng(0), 0
    for seed, model in enumerate(models):
        plan = plan_or_refusal(model, instruction_sets[seed % len(instruction_sets)])
        if plan is not None and is_quick(plan):
            print("mutation", seed)
            replayer.run_plan(plan, [rng.integers(0, 256, x.buffer.nbytes, np.uint8) for x in plan.inputs])
            ran += 1
    assert ran > seed / 20


def test_no_model_makes_a_kernel_leave_its_buffers(tmp_path, monkeypatch):
    executable, _ = build_replay(tmp_path, platform.machine(), SANITIZE)
    with Replayer(executable) as replayer:
        sets = replayer.instruction_sets
        check_operators(replayer, sets, monkeypatch)
        check_models(replayer, sets[-1], MODELS)
        check_mutations(replayer, sets, map(mutated_graph, range(2000, 9000)))
        check_onnx_operators(replayer, sets, monkeypatch)
        for mutated in (mutated_onnx_graph, mutated_onnx_bytes):
            check_mutations(replayer, sets, map(mutated, range(400, 2400)))
        for name in (
            "micro_speech_int8",
            "mlperf_kws_dscnn_int8",
            "derived_mlperf_resnet8_cifar10_int16x8",
            WAKE_WORD,
        ):
            model = model_bytes(name)
            check_mutations(replayer, sets, (mutated_bytes(model, seed) for seed in range(300)))


def test_nor_does_a_masked_access_which_the_sanitizer_cannot_see(release_build, monkeypatch):
    with Replayer(release_build(platform.machine())[0]) as replayer:
        check_operators(replayer, replayer.instruction_sets[-1:], monkeypatch)


def test_threads_do_not_race(tmp_path, monkeypatch):
    executable, _ = build_replay(tmp_path, platform.machine(), f"{INSTRUMENTED} -fsanitize=thread")
    # ThreadSanitizer's shadow memory does not survive the address randomization of recent kernels.
    with Replayer(program("setarch"), "--addr-no-randomize", executable) as replayer:
        names = ("mlperf_vww_96_int8", "mlperf_resnet8_cifar10_int8", "ssd_slim_face_120x160_int8")
        check_models(replayer, replayer.instruction_sets[-1], names, threads=3)
        for seed in range(12):  # Here a task reads what other tasks of its step have written.
            shrink_thresholds(monkeypatch, seed)
            case = make_case("letterbox_block", seed)
            assert_same(
                replayer.run(case.model, case.inputs, replayer.instruction_sets[-1], 3), case.expected()
            )


@pytest.mark.parametrize(
    ("cpu", "sets"),
    [
        ("cortex-a53", ["portable", "neon"]),
        ("cortex-a76", ["portable", "neon", "neondot"]),
        ("max", ["portable", "neon", "neondot", "neoni8mm"]),
    ],
)
def test_arm_boards_give_the_references_bytes(release_build, monkeypatch, cpu, sets):
    executable, root = release_build("aarch64")
    with Replayer(program("qemu-aarch64"), "-cpu", cpu, "-L", root, executable) as replayer:
        assert replayer.instruction_sets == sets
        check_operators(replayer, sets if cpu == "cortex-a53" else sets[-1:], monkeypatch)
        check_onnx_operators(replayer, sets[-1:], monkeypatch)
        check_models(replayer, sets[-1], MODELS)
        check_mutations(replayer, sets[-1:], map(mutated_graph, range(9000, 10_000)))


def test_so_do_the_x86_kernels_that_qemu_lacks_when_their_instructions_are_emulated(tmp_path, monkeypatch):
    if "avx2" not in engine.instruction_sets() or not Path("/usr/include/simde").exists():
        pytest.skip("the emulation needs AVX2, and SIMDe (libsimde-dev) is not installed")
    executable, _ = build_replay(tmp_path, "x86_64", "-O1", emulate_x86=True)
    with Replayer(executable) as replayer:
        sets = ["avxvnni", "avx512"]
        assert replayer.instruction_sets[-2:] == sets
        check_operators(replayer, sets, monkeypatch)
        for instruction_set in sets:
            check_models(
                replayer, instruction_set, ("mlperf_resnet8_cifar10_int8", "mobilenet_v1_0.25_128_uint8")
            )


def test_older_x86_cpus_fall_back_to_what_they_have(release_build):
    executable, root = release_build("x86_64")
    for cpu, sets in (("Nehalem", ["portable"]), ("Haswell", ["portable", "avx2"])):
        with Replayer(program("qemu-x86_64"), "-cpu", cpu, "-L", root, executable) as replayer:
            assert replayer.instruction_sets == sets
            check_models(replayer, sets[-1], ("mlperf_resnet8_cifar10_int8", "mobilenet_v1_0.25_128_uint8"))
