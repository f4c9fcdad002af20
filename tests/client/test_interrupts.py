"""Whatever call a KeyboardInterrupt cuts short, and wherever, the same objects go on giving right answers."""

import contextlib
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from tests.support import fake
from tests.support.graphs import Sketch
from tests.support.interrupts import Interrupter
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

values = itertools.count(1)
each_opcode_or_line = pytest.mark.parametrize(
    "unit", ["line", pytest.param("opcode", marks=pytest.mark.system)]
)
slow = pytest.mark.system
each_line = pytest.mark.parametrize("unit", ["line"])


@pytest.fixture
def unit():
    return "opcode"


@pytest.fixture
def everywhere(unit):
    """Interrupts `action` at each place in turn. `check` follows on another thread, which no lock would spare."""

    def sweep(action, check, prepare=lambda: None):
        interrupter = Interrupter(unit)
        while True:
            prepare()
            interrupt = interrupter.attempt(action)  # Its traceback stays alive, as at a prompt.
            try:
                other_thread.submit(check).result(60)
            except Exception as failure:
                raise failure from interrupt
            if not interrupt:
                break
        assert len(interrupter.places) > 10

    other_thread = ThreadPoolExecutor(1)
    yield sweep
    other_thread.shutdown(wait=False)


def echoes(executor):
    value = next(values)
    executor.set_input("command", [fake.ECHO, 0])
    executor.set_input("data", [value] * 4)
    executor.run(timeout=30)
    assert executor.get_output().tolist() == [value] * 4


def ignoring(error, call, *arguments, **keywords):
    def action():
        with contextlib.suppress(error):
            call(*arguments, **keywords)

    return action


@pytest.fixture
def model(runtime):
    return runtime.compile(fake.model(shape=(-1,)))


@pytest.fixture
def executor(model):
    return model.create_executor()


@pytest.mark.parametrize("burst", [False, True])
def test_a_run(model, everywhere, burst):
    executor = model.create_executor(burst=burst)
    everywhere(executor.run, lambda: echoes(executor))


@each_opcode_or_line
def test_a_run_that_fails(executor, everywhere):
    everywhere(
        ignoring(tensord.RunFailedError, executor.run),
        lambda: echoes(executor),
        lambda: fake.prepare(executor, 0, fake.FAIL),
    )


@each_opcode_or_line
@pytest.mark.parametrize("after_another", [False, True])
def test_a_run_that_times_out(executor, everywhere, after_another):
    hasty_run = ignoring(tensord.DeadlineExceededError, executor.run, timeout=0)
    everywhere(hasty_run, lambda: echoes(executor), hasty_run if after_another else lambda: None)


def test_a_submitted_run(executor, everywhere):
    def check():
        wait_until(lambda: not executor._core.runner.turns.line)  # The future may have been on its way to us.
        executor.submit().result()
        echoes(executor)

    everywhere(executor.submit, check)


@each_opcode_or_line
@pytest.mark.parametrize("call", ["run", "submit"])
def test_a_run_that_is_refused(runtime, everywhere, journal, call):
    executor = runtime.compile(fake.model(journal=journal)).create_executor()
    future = fake.prepare(executor, 7, fake.GATE).submit()
    everywhere(ignoring(tensord.BusyError, getattr(executor, call)), lambda: None)
    journal.open_gate()
    future.result()
    assert executor.get_output()[0] == 7
    echoes(executor)


@each_opcode_or_line
def test_a_run_on_memory_that_another_executor_uses_too(model, executor, everywhere):
    reader, link = model.create_executor(), executor.allocate_output_memory(0, 16)
    executor.set_output_with_memory(0, link)
    reader.set_input_with_memory("data", link, shape=(4,))

    def is_free():
        with contextlib.suppress(tensord.BusyError):  # Until the worker has answered the interrupted run.
            reader.run()
            return True

    def check():
        wait_until(is_free)
        echoes(executor)
        reader.run()
        assert reader.get_output().tolist() == executor.get_output().tolist()

    everywhere(executor.run, check)


@slow
@each_line
def test_inputs_and_outputs_that_grow(model, everywhere):
    executors, long = [], np.arange(2000, dtype=np.int32)

    def action():
        executors[-1].set_input("data", long)
        executors[-1].run()

    def check():
        with executors[-1] as executor:
            executor.run()
            np.testing.assert_array_equal(executor.get_output(), executor.get_input("data"))
            action()
            np.testing.assert_array_equal(executor.get_output(), long)

    everywhere(action, check, lambda: executors.append(model.create_executor(burst=True)))


@each_opcode_or_line
def test_binding_memory(runtime, executor, everywhere):
    source, target, copy = runtime.allocate_memory(16), runtime.allocate_memory(16), np.zeros(4, np.int32)
    source.array[...] = 1

    def action():
        executor.set_input_with_memory("data", source, shape=(4,))
        executor.set_output_with_memory(0, target)
        executor.set_output(0, copy)

    def check():
        executor.run()
        assert executor.get_output().tolist() == executor.get_input("data").tolist()
        executor.set_output(0, None)
        echoes(executor)

    everywhere(action, check, lambda: echoes(executor))


@each_opcode_or_line
def test_calling_a_model(model, everywhere):
    def check():
        value = next(values)
        assert model([value] * 3, [0, 0])[0].tolist() == [value] * 3

    everywhere(lambda: model([0] * 4, [0, 0]), check, check)


@slow
@each_line
def test_resetting_state(runtime, everywhere):
    executor = runtime.compile(fake.model(stateful=True)).create_executor(burst=True)

    def check():
        with contextlib.suppress(tensord.StateLostError):
            assert fake.run(executor, 0) in (1, 3)  # It was reset, or not at all.
        executor.reset_state()
        assert (fake.run(executor, 0), fake.run(executor, 0)) == (1, 2)

    fake.run(executor, 0), fake.run(executor, 0)
    everywhere(executor.reset_state, check)


@slow
@each_line
def test_a_run_that_has_to_connect_again(runtime, executor, everywhere):
    def lose_the_connection():
        runtime._session.control._connection.interrupt()
        runtime.devices()

    everywhere(executor.run, lambda: echoes(executor), lose_the_connection)


@slow
@each_line
def test_making_and_closing_things_leaks_nothing(start_daemon, everywhere):
    daemon = start_daemon()
    runtime = daemon.connect()
    bystander = runtime.compile(fake.model()).create_executor()
    before = {name: daemon.used(name) for name in ("shared_memory", "executors", "models")}
    threads = threading.active_count()

    def action():
        with runtime.compile(fake.model()) as model, model.create_executor(burst=True) as executor:
            executor.allocate_input_memory(0).close()

    everywhere(action, lambda: echoes(bystander))
    gc.collect()
    wait_until(lambda: all(daemon.used(name) == used for name, used in before.items()))
    assert threading.active_count() <= threads + 1  # That of the checks.


@slow
@each_line
def test_connecting_and_closing_a_runtime(shared_daemon, executor, everywhere):
    opened = []

    def action():
        opened.append(tensord.connect(shared_daemon.runtime_dir))
        opened[-1].close()

    def check():
        while opened:
            opened.pop().close()
        echoes(executor)

    clients = len(shared_daemon.status().clients)
    everywhere(action, check)
    wait_until(lambda: gc.collect() >= 0 and len(shared_daemon.status().clients) <= clients)


@slow
@each_line
def test_reading_a_frame_as_classes(runtime, everywhere):
    sketch, unit_steps = Sketch(), tensord.QuantParams([1 / 255], [0])
    image = sketch.input([1, 4, 4, 1], "uint8", quantization=unit_steps)
    graph = sketch.finish(sketch.op("FLATTEN", [image], [1, 16], "uint8", quantization=unit_steps))
    executor = runtime.compile(graph).create_executor()
    frames = [runtime.allocate_frame(4, 4, "gray", full_range=True) for _ in range(2)]

    def classify(frame):
        executor.set_input_frame(frame)
        executor.run()
        return executor.top_k(1)[0].index

    def check():
        brightest = next(values) % 16
        frames[1].array[...] = 0
        frames[1].array.flat[brightest] = 255
        assert classify(frames[1]) == brightest

    check()  # This imports the vision library, and an import is Python's own to finish or undo.
    everywhere(lambda: classify(frames[0]), check)


@pytest.fixture
def new_stream(runtime):
    model = runtime.compile(fake.model(shape=(1, 4, 4, 1), dtype="uint8", commands=False))
    return lambda: model.create_stream(4, 4, "gray", full_range=True)


def picture(level):
    return np.full((4, 4), level % 256, np.uint8)


@each_opcode_or_line
def test_feeding_and_reading_a_stream(new_stream, everywhere):
    stream = new_stream()

    def action():
        for _ in range(2):
            stream.put(picture(stream.submitted))
        stream.get(timeout=0.001)

    def check():
        sequence = stream.put(picture(stream.submitted))
        for result in stream:
            assert (result.outputs[0] == result.sequence % 256).all()
            if result.sequence == sequence:
                break
        assert stream.done + stream.dropped == stream.submitted

    everywhere(action, check)
    everywhere(stream.get, check, lambda: stream.put(picture(stream.submitted)))


@slow
@each_line
@pytest.mark.parametrize("ending", ["finish", "close"])
def test_ending_a_stream(new_stream, everywhere, ending):
    streams = []

    def check():
        with streams.pop() as stream:
            getattr(stream, ending)()
            assert list(stream) == []

    everywhere(lambda: getattr(streams[-1], ending)(), check, lambda: streams.append(new_stream()))
    wait_until(lambda: "tensord-stream" not in [thread.name for thread in threading.enumerate()])


def test_a_future_whose_lock_was_left_taken_holds_up_no_later_run(runtime, journal):
    executor = runtime.compile(fake.model(journal=journal)).create_executor()
    future = fake.prepare(executor, 1, fake.GATE).submit()
    with future._condition:  # As an interrupt in `future.result()` can leave it.
        journal.open_gate()
        wait_until(lambda: executor.has_run and not executor._core.runner.turns.line)
        fake.prepare(executor, 2).submit().result(60)
    assert executor.get_output()[0] == 2


def test_a_signal_handler_can_end_a_stream_in_the_middle_of_a_change(new_stream):
    stream = new_stream()
    stream._monitor.hold(stream.close)
    assert stream.get() is None
