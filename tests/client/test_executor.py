import asyncio
import concurrent.futures
import gc
import threading

import numpy as np
import pytest

import tensord
from tensord_shm.specs import ITEM_SIZES
from tests.support import fake
from tests.support.waiting import wait_until


@pytest.fixture(params=[False, True], ids=["zeromq", "burst"])
def create(request, runtime):
    """Makes executors of fake models. Both transports have to pass the same tests."""
    return lambda **model: runtime.compile(fake.model(**model)).create_executor(burst=request.param)


def test_an_input_written_in_place_comes_back(create):
    executor = create(add=1)
    assert not executor.has_run
    for value in range(100):
        assert fake.run(executor, value) == value + 1
    assert executor.has_run


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_every_dtype_passes_unchanged(runtime, dtype):
    data = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 100, (2, 3)).astype(dtype)
    (echo,) = runtime.compile(fake.model(shape=(2, 3), dtype=dtype, commands=False))(data)
    np.testing.assert_array_equal(echo, data, strict=True)


def test_what_other_runtimes_take_as_an_input_gets_advice_that_works(runtime):
    model = runtime.compile(fake.model(shape=(1, 4, 4, 3), dtype="float32", commands=False))
    for value, advice in (
        (np.zeros((4, 4, 3), np.uint8), "give a picture as a frame"),
        (np.zeros((1, 4, 4, 3)), r"not float64; try array\.astype"),
        ({"data": np.zeros((1, 4, 4, 3), np.float32)}, r"call model\(\*\*inputs\)"),
        (None, "takes an array, not NoneType"),
    ):
        with pytest.raises(tensord.InvalidArgumentError, match=advice):
            model(value)


def test_a_port_of_rank_zero_takes_a_python_number(runtime):
    (echo,) = runtime.compile(fake.model(shape=(), add=1, commands=False))(41)
    assert (echo.shape, echo.item()) == ((), 42)


def test_a_dynamic_input_follows_its_array(create):
    executor = create(shape=(-1,))
    for length in (1, 5000, 0, 3, 100_000, 7):
        executor.set_input("data", np.arange(length, dtype=np.int32))
        executor.run()
        np.testing.assert_array_equal(executor.get_output(), np.arange(length))
        assert executor.flops == 2 * length


def test_a_cost_is_worked_out_once_for_all_handles(runtime, tmp_path):
    journal, executors = tmp_path / "journal", []
    for _ in range(2):
        executors.append(runtime.compile(fake.model(shape=(1, -1), journal=str(journal))).create_executor())
        executors[-1].set_input("data", np.ones((1, 5), np.int32))
    before = journal.read_text()
    assert executors[0].flops == 10
    after = journal.read_text()
    assert executors[1].flops == 10
    assert before != after == journal.read_text()  # This driver has no estimate, so it compiled.


def test_the_cost_of_another_batch_takes_no_loading(runtime, journal):
    executor = runtime.compile(fake.model(shape=(-1, 3), journal=journal)).create_executor()
    executor.set_input("data", np.ones((5, 3), np.int32))
    before = journal.lines()
    assert executor.flops == 30
    assert journal.lines() == before


def test_an_output_that_outgrows_its_memory_comes_whole_from_one_run(create):
    executor = create(shape=(-1,), stateful=True)
    for runs, rows in enumerate((0, 1, 1024, 1025, 50_000, 2), 1):
        fake.prepare(executor, 0, fake.ROWS, rows).run()
        np.testing.assert_array_equal(executor.get_output(), np.arange(rows) + runs)


def test_an_output_that_outgrows_given_memory_names_both_sizes(create):
    executor = create(shape=(-1,))
    executor.set_output_with_memory(0, executor.allocate_output_memory(0, 40))
    with pytest.raises(tensord.BufferTooSmallError, match=r"needs 44 bytes.*has 40"):
        fake.run(executor, 0, fake.ROWS, 11)
    fake.prepare(executor, 0, fake.ROWS, 10).run()
    assert executor.get_output().tolist() == list(range(10))


def test_state_belongs_to_the_executor_and_the_warm_up_leaves_none(runtime):
    model = runtime.compile(fake.model(stateful=True))
    first, second = model.create_executor(), model.create_executor()
    assert [fake.run(first, 0), fake.run(first, 0), fake.run(second, 0), fake.run(first, 0)] == [1, 2, 1, 3]
    first.reset_state()
    assert [fake.run(first, 0), fake.run(second, 0)] == [1, 2]


def test_a_model_that_refuses_its_warm_up_loads(create):
    assert fake.run(create(refuses_zeros=True), 3) == 3


def test_a_failed_run_leaves_no_output_and_the_next_one_works(create):
    executor = create()
    with pytest.raises(tensord.InvalidStateError):
        executor.get_output()
    assert fake.run(executor, 1) == 1
    with pytest.raises(tensord.RunFailedError, match="refuses"):
        fake.run(executor, 2, fake.FAIL)
    with pytest.raises(tensord.InvalidStateError):
        executor.get_output()
    assert fake.run(executor, 3) == 3


def test_set_output_fills_an_array_after_each_run(create):
    executor = create()
    target = np.zeros(8, np.int32)
    executor.set_output("echo", target[::2])
    fake.run(executor, 7)
    assert target.tolist() == [7, 0] * 4
    executor.set_output("echo", None)
    fake.run(executor, 8)
    assert target[0] == 7


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda e: e.get_input("dato"), tensord.NotFoundError, "did you mean 'data'"),
        (lambda e: e.get_input(2), tensord.NotFoundError, "no input 2"),
        (lambda e: e.get_input(1.5), tensord.InvalidArgumentError, "index or its name"),
        (lambda e: e.set_input(0, np.zeros(4)), tensord.InvalidArgumentError, "takes int32, not float64"),
        (lambda e: e.set_input(0, [0.5] * 4), tensord.InvalidArgumentError, "cannot hold"),
        (
            lambda e: e.set_input(0, np.zeros(5, np.int32)),
            tensord.InvalidArgumentError,
            r"\(4,\), not \(5,\)",
        ),
        (lambda e: e.set_output(0, np.zeros(4)), tensord.InvalidArgumentError, "writable int32"),
        (lambda e: e.allocate_input_memory(0, 15), tensord.BufferTooSmallError, "needs 16 bytes"),
        (lambda e: e.set_input_with_memory(0, b"x" * 16), tensord.InvalidArgumentError, "Memory"),
        (lambda e: e.run(timeout=-1), tensord.InvalidArgumentError, "timeout"),
        (lambda e: e.run(timeout=float("nan")), tensord.InvalidArgumentError, "timeout"),
    ],
)
def test_misuse_is_named_and_the_next_run_works(runtime, misuse, error, words):
    executor = runtime.compile(fake.model()).create_executor()
    with pytest.raises(error, match=words):
        misuse(executor)
    assert fake.run(executor, 5) == 5


def test_a_second_run_while_one_is_in_flight_is_refused(create, journal):
    executor = create(journal=journal)
    future = fake.prepare(executor, 1, fake.GATE).submit()
    for call in (executor.run, executor.submit, lambda: executor.set_input(0, [1, 2, 3, 4])):
        with pytest.raises(tensord.BusyError):
            call()
    journal.open_gate()
    future.result()
    assert executor.get_output()[0] == 1


def test_a_pipeline_of_submitted_runs_keeps_each_result_with_its_frame(create):
    executors = [create() for _ in range(4)]
    futures = {}
    for frame in range(1000):
        executor = executors[frame % 4]
        if frame >= 4:
            futures.pop(frame - 4).result()
            assert executor.get_output()[0] == frame - 4
        futures[frame] = fake.prepare(executor, frame).submit()


def test_a_callback_can_submit_the_next_run(create):
    executor = create()
    seen, finished = [], threading.Event()

    def step(_):
        seen.append(int(executor.get_output()[0]))
        if len(seen) < 20:
            fake.prepare(executor, len(seen)).submit().add_done_callback(step)
        else:
            finished.set()

    fake.prepare(executor, 0).submit().add_done_callback(step)
    assert finished.wait(60)
    assert seen == list(range(20))


def test_asyncio_runs_overlap_and_can_be_cancelled(create, journal):
    blocked, free = create(journal=journal), create(journal=journal)

    async def main():
        task = asyncio.create_task(fake.prepare(blocked, 1, fake.GATE).run_async())
        await fake.prepare(free, 2).run_async()
        assert free.get_output()[0] == 2
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        journal.open_gate()
        await fake.prepare(blocked, 3).run_async()
        assert blocked.get_output()[0] == 3

    asyncio.run(main())


def test_a_late_reply_never_answers_a_later_run(create, journal):
    executor = create(journal=journal)
    future = fake.prepare(executor, 1, fake.GATE).submit()
    journal.await_run(1)
    executor.cancel()
    with pytest.raises(tensord.RunCancelledError):
        future.result()
    with pytest.raises(tensord.DeadlineExceededError, match="abandoned run"):
        fake.run(executor, 2, timeout=0.02)
    journal.open_gate()
    assert fake.run(executor, 3) == 3
    assert journal.runs() == [1, 3]


def test_a_run_that_takes_too_long_times_out(create, journal):
    executor = create(journal=journal)
    with pytest.raises(TimeoutError):
        fake.run(executor, 1, fake.GATE, timeout=0.05)
    journal.open_gate()
    assert fake.run(executor, 2) == 2


def test_threads_share_a_runtime(runtime):
    model = runtime.compile(fake.model(add=1))

    def work(base):
        with model.create_executor() as executor:
            own = all(fake.run(executor, base + step) == base + step + 1 for step in range(100))
        return own and model([base] * 4, [0, 0])[0][0] == base + 1

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(0, 16000, 1000)))


def test_closing_an_executor_ends_its_run(create, journal):
    executor = create(journal=journal)
    future = fake.prepare(executor, 1, fake.GATE).submit()
    journal.await_run(1)
    executor.close()
    with pytest.raises(tensord.RunCancelledError):
        future.result()
    with pytest.raises(tensord.InvalidStateError, match="closed"):
        executor.run()


def test_a_closed_executor_holds_nothing_although_a_traceback_refers_to_it(start_daemon):
    daemon = start_daemon()
    with daemon.connect().compile(fake.model()) as model, model.create_executor() as executor:
        error = fake.prepare(executor, 1, fake.FAIL).submit().exception()
    wait_until(lambda: not any(map(daemon.used, ("executors", "shared_memory", "models"))))
    assert error.__traceback__


def test_an_executor_outlives_its_model(runtime):
    with runtime.compile(fake.model(add=2)) as model:
        executor = model.create_executor()
    with pytest.raises(tensord.InvalidStateError):
        model.create_executor()
    assert fake.run(executor, 1) == 3


def test_an_array_outlives_everything(shared_daemon):
    with tensord.connect(shared_daemon.runtime_dir) as runtime:
        executor = runtime.compile(fake.model()).create_executor()
        fake.run(executor, 9)
        kept = executor.get_output()[1:]
    del executor, runtime
    gc.collect()
    kept += 1
    assert kept.tolist() == [10] * 3


def test_an_empty_tensor_of_absurd_sizes_is_refused(runtime):
    executor = runtime.compile(fake.model(shape=(-1, -1, -1))).create_executor()
    with pytest.raises(tensord.InvalidArgumentError, match="takes the shape"):
        executor.set_input_with_memory(0, runtime.allocate_memory(64), shape=(0, 2**31 - 1, 2**31 - 1))


def test_an_abandoned_run_is_waited_for_even_if_the_connection_was_lost(
    create, runtime, shared_daemon, journal
):
    executor = create(journal=journal)
    future = fake.prepare(executor, 1, fake.GATE).submit()
    journal.await_run(1)
    future.cancel()
    runtime._session.control._connection.interrupt()  # The daemon lets go of the executor, but the worker lives on.
    assert runtime.status().pid == shared_daemon.process.pid
    with pytest.raises(tensord.DeadlineExceededError, match="abandoned run"):
        fake.run(executor, 2, timeout=0.1)
    journal.open_gate()
    assert fake.run(executor, 3) == 3


def test_a_closed_executor_says_so_to_every_call(runtime):
    executor = runtime.compile(fake.model()).create_executor()
    executor.close()
    for call in (
        executor.submit,
        executor.reset_state,
        executor.get_input,
        executor.top_k,
        lambda: executor.flops,
    ):
        with pytest.raises(tensord.InvalidStateError):
            call()
