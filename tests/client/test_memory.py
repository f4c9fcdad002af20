import fcntl
import mmap
import os
import secrets

import numpy as np
import posix_ipc
import psutil
import pytest

import tensord
from tensord_shm import linux
from tests.support import fake
from tests.support.waiting import wait_until


@pytest.fixture
def executor(runtime, journal):
    return runtime.compile(fake.model(add=1, journal=journal)).create_executor()


@pytest.fixture
def segment():
    made = posix_ipc.SharedMemory(f"/tensord-test-{secrets.token_hex(8)}", posix_ipc.O_CREX, size=4096)
    yield made
    made.close_fd()
    made.unlink()


def memfd(nbytes, seals=0):
    fd = linux.memfd_create("foreign")
    os.ftruncate(fd, nbytes)
    fcntl.fcntl(fd, linux.F_ADD_SEALS, seals)
    return fd


def words(buffer):
    return np.frombuffer(buffer, np.int32)


def test_buffers_alternate_without_mixing(executor):
    pairs = [(executor.allocate_input_memory("data"), executor.allocate_output_memory(0)) for _ in range(70)]
    for step in range(1000):  # More sets than the worker keeps bound.
        source, target = pairs[step % (2 if step < 500 else 70)]
        words(source.array)[...] = step
        executor.set_input_with_memory("data", source)
        executor.set_output_with_memory(0, target)
        executor.run()
        assert words(target.array).tolist() == executor.get_output().tolist() == [step + 1] * 4


def test_one_executors_output_is_anothers_input(runtime, executor):
    second = runtime.compile(fake.model(add=10)).create_executor()
    link = executor.allocate_output_memory(0)
    executor.set_output_with_memory(0, link)
    second.set_input_with_memory("data", link)
    fake.run(executor, 5)
    second.run()
    assert second.get_output()[0] == 16


def test_a_run_is_refused_while_another_writes_its_memory(runtime, executor, journal):
    reader = runtime.compile(fake.model(add=10)).create_executor()
    link = executor.allocate_output_memory(0)
    executor.set_output_with_memory(0, link)
    reader.set_input_with_memory("data", link)
    future = fake.prepare(executor, 5, fake.GATE).submit()
    journal.await_run(5)
    with pytest.raises(tensord.BusyError, match="writing"):
        reader.run()

    future.cancel()
    executor.close()  # Abandoned and closed, the run is writing all the same.
    with pytest.raises(tensord.BusyError, match="writing"):
        reader.run()
    journal.open_gate()
    wait_until(lambda: not reader.submit().exception())
    assert reader.get_output()[0] == 16


def test_an_output_cannot_overwrite_its_own_input(executor):
    memory = executor.allocate_input_memory("data")
    executor.set_input_with_memory("data", memory)
    executor.set_output_with_memory(0, memory)
    with pytest.raises(tensord.InvalidArgumentError, match="overlaps"):
        executor.run()


def test_closed_memory_is_refused_but_its_run_and_its_arrays_go_on(executor, journal):
    memory = executor.allocate_input_memory("data")
    kept = words(memory.array)
    executor.set_input_with_memory("data", memory)
    future = fake.prepare(executor, 5, fake.GATE).submit()
    journal.await_run(5)
    memory.close()
    journal.open_gate()
    future.result()
    assert (executor.get_output()[0], kept[0]) == (6, 5)
    with pytest.raises(tensord.InvalidStateError, match="memory is closed"):
        executor.run()
    executor.set_input("data", [7] * 4)
    executor.run()
    assert executor.get_output()[0] == 8


def test_memory_that_is_too_small_or_anothers_is_refused(runtime, shared_daemon, executor):
    with pytest.raises(tensord.BufferTooSmallError, match=r"needs 16 bytes.*has 15"):
        executor.set_input_with_memory("data", runtime.allocate_memory(15))
    with pytest.raises(tensord.BufferTooSmallError):
        executor.set_output_with_memory(0, runtime.allocate_memory(15))
    with tensord.connect(shared_daemon.runtime_dir) as other, pytest.raises(tensord.InvalidArgumentError):
        executor.set_input_with_memory("data", other.allocate_memory(16))
    assert fake.run(executor, 1) == 2


@pytest.mark.parametrize(
    ("seals", "offset", "zero_copy"),
    [
        (linux.F_SEAL_SHRINK, 0, True),
        (linux.F_SEAL_SHRINK, 4160, True),
        (linux.F_SEAL_SHRINK, 4, False),
        (0, 0, False),
    ],
)
def test_foreign_memory_works_both_ways_and_says_whether_it_is_copied(
    runtime, executor, seals, offset, zero_copy
):
    fd = memfd(8192, seals)
    theirs = words(mmap.mmap(fd, 0))[offset // 4 :]
    source, target = (runtime.import_memory(fd, 16, offset=offset + start) for start in (0, 64))
    os.close(fd)
    executor.set_input_with_memory("data", source)
    executor.set_output_with_memory(0, target)
    for value in (3, 30):
        theirs[:4] = value
        executor.run()
        assert theirs[16:21].tolist() == [value + 1] * 4 + [0]
    assert source.zero_copy is zero_copy


def test_read_only_memory_is_an_input_only(runtime, executor):
    fd = memfd(0)
    os.write(fd, np.full(4, 8, np.int32).tobytes())
    fcntl.fcntl(fd, linux.F_ADD_SEALS, linux.F_SEAL_SHRINK | linux.F_SEAL_WRITE)
    memory = runtime.import_memory(fd, 16)
    os.close(fd)
    start = f"{memory.array.ctypes.data:x}-"
    (mapping,) = (each for each in psutil.Process().memory_maps(False) if each.addr.startswith(start))
    assert mapping.perms == "r--p", "Linux before 6.7 refuses a shared mapping of it"
    with pytest.raises(tensord.InvalidArgumentError, match="read-only"):
        executor.set_output_with_memory(0, memory)
    executor.set_input_with_memory("data", memory)
    executor.run()
    assert executor.get_output()[0] == 9


def test_a_posix_segment_that_shrinks_harms_nobody(runtime, executor, segment):
    memory = runtime.import_memory(segment.name, 16)
    executor.set_input_with_memory("data", memory)
    os.pwrite(segment.fd, np.full(4, 4, np.int32).tobytes(), 0)
    executor.run()
    assert (executor.get_output()[0], memory.zero_copy) == (5, False)
    os.ftruncate(segment.fd, 0)
    with pytest.raises(tensord.BufferTooSmallError, match="shrunk"):
        executor.run()


def test_a_foreign_output_that_cannot_be_written_is_a_typed_error(runtime, executor):
    fd = memfd(16)
    executor.set_output_with_memory(0, runtime.import_memory(fd, 16))
    os.ftruncate(fd, 0)
    fcntl.fcntl(fd, linux.F_ADD_SEALS, linux.F_SEAL_GROW)
    os.close(fd)
    with pytest.raises(tensord.BudgetExceededError, match="cannot write an output"):
        executor.run()


def test_the_configuration_can_trust_posix_segments(start_daemon, segment):
    daemon = start_daemon("[service]\ntrust_unsealed_memory = true")
    runtime = daemon.connect()
    executor = runtime.compile(fake.model(add=1)).create_executor()
    memory = runtime.import_memory(segment.name.lstrip("/"), 16)
    executor.set_input_with_memory("data", memory)
    assert (fake.run(executor, 4), memory.zero_copy) == (5, True)
    assert any(segment.name in mapping.path for mapping in daemon.worker().memory_maps())


def test_what_is_not_memory_is_refused(runtime):
    small = memfd(8, linux.F_SEAL_SHRINK)
    reading, writing = os.pipe()
    for source, nbytes, error in [
        (small, 9, tensord.BufferTooSmallError),
        (small, 0, tensord.InvalidArgumentError),
        (reading, 8, tensord.InvalidArgumentError),
        (2**30, 8, tensord.InvalidArgumentError),
        ("/tensord-test-absent", 8, tensord.NotFoundError),
    ]:
        with pytest.raises(error):
            runtime.import_memory(source, nbytes)
    for fd in (small, reading, writing):
        os.close(fd)


def test_the_daemons_memory_is_nameless_and_cannot_be_resized(runtime):
    memory = runtime.allocate_memory(4096)
    file = memory._open()._file.fileno()
    assert os.readlink(f"/proc/self/fd/{file}").startswith("/memfd:")  # noqa: PTH115
    assert os.fstat(file).st_blocks * 512 >= 4096
    for size in (0, 8192):
        with pytest.raises(PermissionError):
            os.ftruncate(file, size)
