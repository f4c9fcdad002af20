"""Outputs that become the next run's inputs, and executors that share a state."""

import numpy as np
import pytest

import tensord
from tests.support import fake, needs
from tests.support.drivers import compile_model, open_driver, run_once
from tests.support.engine.variables import store_and_apply
from tests.support.subjects import onnx_model

SUM = "(float[2] x, float[2] sum) => (float[2] next, float[2] y) { next = Add(x, sum) y = Neg(next) }"


def onnx_bytes(text):
    open_driver("onnxruntime")
    return onnx_model(text).SerializeToString()


def step(executor, *values):
    executor.set_input("x", list(values))
    executor.run()
    return executor.get_output("y").tolist()


@pytest.mark.parametrize("device", ["onnxruntime", pytest.param("openvino", marks=pytest.mark.system)])
def test_an_output_becomes_the_next_input_of_its_own_executor_with_no_copy(runtime, device):
    open_driver(device)
    model = runtime.compile(onnx_bytes(SUM), device=device, state={"next": "sum"})
    assert (model.input().name, model.output().name) == ("x", "y")
    first, second = model.create_executor(), model.create_executor()
    assert [step(first, 1, 2) for _ in range(5)] == [[-n, -2 * n] for n in range(1, 6)]
    assert step(second, 1, 1) == [-1, -1]
    first.reset_state()
    assert (step(first, 1, 2), step(second, 1, 1)) == ([-1, -2], [-2, -2])
    [status] = [each for each in runtime.status().models if (each.device, each.activity.runs) == (device, 8)]
    assert status.activity.copies == 0


def test_the_cost_at_another_shape_counts_the_state(runtime):
    text = """(float[S, 8] past, float[N, 8] x) => (float[S, 8] next, float[N, S] y)
        { next = Neg(past) turned = Transpose(past) y = MatMul(x, turned) }"""
    model = runtime.compile(onnx_bytes(text), state={"next": "past"}, shapes={"past": (100, 8)})
    executor = model.create_executor()
    small = executor.memory_usage
    executor.set_input("x", np.zeros((3, 8), np.float32))
    assert executor.flops == 2 * 3 * 100 * 8
    assert small > 2 * 100 * 8 * 4 and executor.memory_usage > small


def test_state_may_grow_and_a_run_that_fails_leaves_it_alone(runtime):
    text = """(int64[1] x, int64[N] past) => (int64[M] y, int64[M] present) <int64[3] table = {10, 11, 12}>
        { new = Gather(table, x) present = Concat<axis = 0>(past, new) y = Neg(present) }"""
    model = runtime.compile(onnx_bytes(text), state={"present": "past"}, shapes={"past": (0,)})
    executor = model.create_executor()
    assert [step(executor, index) for index in (2, 0)] == [[-12], [-12, -10]]
    with pytest.raises(tensord.RunFailedError):
        step(executor, 7)
    for _ in range(30):
        result = step(executor, 1)
    assert result == [-12, -10] + [-11] * 30
    assert executor.memory_usage > 0


@pytest.mark.system
def test_state_that_grows_without_end_is_stopped(runtime):
    text = """(uint8[1] x, uint8[N] past) => (uint8[1] y, uint8[M] twice)
        { y = Identity(x) twice = Concat<axis = 0>(past, past) }"""
    model = runtime.compile(onnx_bytes(text), state={"twice": "past"}, shapes={"past": (20 << 20,)})
    executor = model.create_executor()
    for _ in range(2):
        assert [step(executor, 1), step(executor, 2)] == [[1], [2]]
        with pytest.raises(tensord.BudgetExceededError, match="reset_state"):
            executor.run()
        executor.reset_state()


@pytest.mark.system
def test_state_with_a_default_starts_from_it(runtime):
    data = onnx_bytes(SUM.replace("{ next", "<float[2] sum = {10, 20}> { next"))
    executor = runtime.compile(data, state={"next": "sum"}).create_executor()
    assert [step(executor, 1, 1) for _ in range(4)] == [[-10 - n, -20 - n] for n in range(1, 5)]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"sum": "next"}, "from output to input"),
        ({"nxt": "sum"}, "did you mean 'next'"),
        ({"next": "sum", "y": "sum"}, "two outputs"),
    ],
)
@pytest.mark.system
def test_wrong_state_is_named(runtime, state, words):
    with pytest.raises(tensord.InvalidArgumentError, match=words):
        runtime.compile(onnx_bytes(SUM), device="onnxruntime", state=state)


@pytest.mark.system
def test_silero_gives_what_it_does_with_its_state_fed_back_by_hand(runtime):
    onnxruntime = pytest.importorskip("onnxruntime")
    path = needs.corpus("onnx/silero_vad_multi_io_stateful.onnx")
    model = runtime.compile(path, shapes={"input": (1, 576)}, state={"stateN": "state"})
    session, state, rate = (
        onnxruntime.InferenceSession(path),
        np.zeros((2, 1, 128), np.float32),
        np.array(16000),
    )
    for chunk in np.random.default_rng(0).normal(0, 0.3, (6, 1, 576)).astype(np.float32):
        expected, state = session.run(None, {"input": chunk, "state": state, "sr": rate})
        np.testing.assert_allclose(model(input=chunk, sr=rate)[0], expected, atol=1e-6)


@pytest.mark.parametrize("device", ["native", "litert"])
def test_two_signatures_share_their_variables(runtime, device):
    open_driver(device)
    model = runtime.compile(store_and_apply(), device=device)
    store = model.create_executor(signature="store")
    apply = model.create_executor(signature="apply", state_of=store)
    stranger = model.create_executor(signature="apply")
    assert step(apply, 2, 2) == [2, 2]
    step(store, 5, 7)
    assert (step(apply, 2, 2), step(stranger, 2, 2)) == ([10, 14], [2, 2])
    store.reset_state()
    assert step(apply, 2, 2) == [2, 2]
    step(store, 3, 4)
    store.close()
    assert step(apply, 2, 2) == [6, 8]


def test_so_do_those_of_the_interpreter(monkeypatch):
    driver = open_driver("litert")
    monkeypatch.setattr("tensord_drivers.runtimes.litert.runtime.c_library", lambda package: None)
    program = compile_model(driver, store_and_apply())
    assert "Interpreter" in program.backend
    names = [signature.name for signature in program.signatures]
    store = program.instantiate(names.index("store"))
    apply = store.sibling(names.index("apply"))
    store.bind([np.int32([5, 7])], [np.zeros(8, np.uint8)]).run()
    assert apply.bind([np.int32([2, 2])], [np.zeros(8, np.uint8)]).run()[0].tolist() == [10, 14]
    assert run_once(program, np.int32([2, 2]), signature=names.index("apply"))[0].tolist() == [2, 2]


def test_state_of_takes_only_an_open_executor_of_the_same_model(runtime):
    model, other = (runtime.compile(fake.model(stateful=True), device="fake") for _ in range(2))
    executor = other.create_executor()
    with pytest.raises(tensord.InvalidArgumentError, match="same model"):
        model.create_executor(state_of=executor)
    executor.close()
    with pytest.raises(tensord.InvalidStateError):
        other.create_executor(state_of=executor)


@pytest.mark.system
def test_a_lost_state_is_reported_to_all_who_share_it_and_is_then_shared_again(start_daemon, tmp_path):
    (tmp_path / "sum.onnx").write_bytes(onnx_bytes(SUM.replace("[2] x", "[N] x")))
    served = f'model_path = "{tmp_path}/sum.onnx"\nstate = {{ next = "sum" }}\nshapes = {{ x = [2] }}'
    daemon = start_daemon(f'[models.sum]\ndevice = "onnxruntime"\n{served}')
    with daemon.connect() as runtime:
        model = runtime.open("sum")
        first = model.create_executor()
        second = model.create_executor(state_of=first)
        assert first.get_input().shape == (2,)
        assert [step(first, 1, 1), step(first, 1, 1)] == [[-1, -1], [-2, -2]]
        daemon.kill_worker()
        for executor in (first, second):
            with pytest.raises(tensord.StateLostError):
                executor.run()
        assert [step(first, 1, 1), step(second, 1, 1)] == [[-1, -1], [-2, -2]]
