import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import tensord
from tests.support import fake, needs
from tests.support.processes import freeze
from tests.support.waiting import wait_until

CLIENT = """
import os, sys, tensord
from tests.support import fake
runtime = tensord.connect()
executor = runtime.compile(fake.model(journal=sys.argv[1])).create_executor()
"""


def test_without_a_daemon_the_error_names_the_path(tmp_path):
    with pytest.raises(tensord.DaemonUnavailableError, match=f"{tmp_path}/control.sock.*tensord serve"):
        tensord.connect(tmp_path)


def test_without_permission_the_error_is_another(start_daemon):
    daemon = start_daemon()
    (daemon.runtime_dir / "control.sock").chmod(0)
    drop_root = "os.geteuid() or os.setuid(65534)"
    code = f"import os, tensord\n{drop_root}\ntry: tensord.connect()\nexcept tensord.Error as e: print(e.code, e)"
    assert daemon.python(code).communicate()[0].startswith("permission_denied no permission to open")


def test_the_sessions_directory_is_tried_when_none_is_named(shared_daemon, tmp_path, monkeypatch):
    (tmp_path / "tensord").symlink_to(shared_daemon.runtime_dir)
    monkeypatch.delenv("TENSORD_RUNTIME_DIR")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    with tensord.connect() as runtime:
        assert runtime.status().pid == shared_daemon.process.pid


def test_a_private_daemon_ends_with_its_block_and_leaves_nothing():
    with tensord.launch() as runtime:
        supervisor = psutil.Process(runtime.status().pid)
        workers = wait_until(supervisor.children)
    assert not any(process.is_running() for process in (supervisor, *workers))
    assert not runtime.runtime_dir.exists()
    with pytest.raises(tensord.InvalidStateError, match="closed"):
        runtime.devices()


def test_a_private_daemon_ends_with_its_killed_owner():
    code = "import tensord; r = tensord.launch(); print(r.runtime_dir, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        folder = owner.stdout.readline().strip()
        owner.kill()
    wait_until(lambda: not os.path.exists(folder))  # noqa: PTH110


def test_a_private_daemon_reports_a_bad_configuration(tmp_path):
    (tmp_path / "bad.toml").write_text("[servce]")
    with pytest.raises(tensord.ConfigError, match="did you mean 'service'"):
        tensord.launch(config=tmp_path / "bad.toml")


@pytest.mark.parametrize(
    ("source", "options", "error", "words"),
    [
        (b"", {}, tensord.InvalidModelError, "empty"),
        (b"<!DOCTYPE html><p>404", {}, tensord.InvalidModelError, "not a model.*DOCTYPE"),
        (b"\x1c\0\0\0TFL3\0\0\0\0", {}, tensord.InvalidModelError, "damaged|truncated"),
        ("/nonexistent/model.tflite", {}, tensord.NotFoundError, "/nonexistent/model.tflite"),
        ("a\0b", {}, tensord.NotFoundError, "not a valid path"),
        ("/", {}, tensord.InvalidModelError, "not a regular file"),
        (7, {}, tensord.InvalidArgumentError, "path, bytes or a Graph"),
        (fake.model(on_load="refuse"), {}, tensord.UnsupportedModelError, "lacks ECHO"),
        (fake.model(), {"device": "native"}, tensord.UnsupportedModelError, "these do: fake"),
        (fake.model(), {"device": "nativ"}, tensord.NotFoundError, "did you mean 'native'.*'litert'"),
        (fake.model(), {"batchsize": 2}, tensord.InvalidArgumentError, "did you mean 'batch_size'"),
        (fake.model(), {"optimization_level": 4}, tensord.InvalidArgumentError, "from 0 to 3"),
        (fake.model(), {"threads": 3}, tensord.InvalidArgumentError, "from 1 to 2"),
        (fake.model(), {"compile_mode": "fast"}, tensord.InvalidArgumentError, "max_autotune"),
        (fake.model(), {"pin_memory": "yes"}, tensord.InvalidArgumentError, "pin_memory"),
        (fake.model(magic=b"CODE"), {}, tensord.PermissionDeniedError, "execute code"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_compiled_is_refused_with_the_cause(runtime, source, options, error, words):
    with pytest.raises(error, match=words):
        runtime.compile(source, **options)
    assert runtime.allocate_memory(1).nbytes == 1


def test_a_truncated_real_model_is_refused(runtime):
    whole = needs.corpus("tflite/mlperf_kws_dscnn_int8.tflite").read_bytes()
    with pytest.raises(tensord.InvalidModelError):
        runtime.compile(whole[: len(whole) // 2])


def test_a_runtime_that_is_not_installed_says_what_to_install(start_daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(onnxruntime=None, openvino=None)"
    )
    runtime = start_daemon(env={"PYTHONPATH": str(tmp_path)}).connect()
    with pytest.raises(tensord.DeviceUnavailableError, match=r"install.*\[onnx\]"):
        runtime.compile(needs.corpus("onnx/mnist_float.onnx"))


def test_ports_are_found_by_name_or_index_and_never_guessed(runtime):
    model = runtime.compile(fake.model(shape=(-1, 2)))
    assert model.input("command") == model.input(1) == model.inputs[1]
    assert model.output() == tensord.Port("echo", 0, np.dtype("int32"), (-1, 2), None, True)
    assert model.device == "fake"
    with pytest.raises(tensord.InvalidArgumentError, match="2 inputs, so say which"):
        model.input()


def test_a_device_that_reads_no_tflite_supports_no_operation_of_a_graph(runtime):
    graph = tensord.Graph()
    data, result = (graph.add_tensor("float32", (2,)) for _ in range(2))
    graph.add_operation("RELU", [data], [result])
    graph.specify_inputs_and_outputs([data], [result])
    graph.finish()
    assert runtime.available_operations(graph, "fake") == [False]


def test_several_programs_at_once_classify_real_photos(shared_daemon):
    code = """
import sys, tensord
from PIL import Image
executor = tensord.connect().compile(sys.argv[1]).create_executor()
executor.get_input()[...] = Image.open(sys.argv[2]).convert("RGB").resize((224, 224), Image.BILINEAR)
print(flush=True)
input()
print(*{executor.run() or executor.top_k(1)[0].label for _ in range(20)})
"""
    model = needs.corpus("tflite/mobilenet_v2_1.0_224_uint8.tflite")
    photos = {"parrot.jpg": "macaw", "hot_dog.jpg": "hotdog", "bird.bmp": "chickadee"}
    programs = [shared_daemon.python(code, model, needs.corpus(f"images/{name}")) for name in photos]
    for program in programs:
        program.stdout.readline()
    for program in programs:
        print(file=program.stdin, flush=True)
    for program, label in zip(programs, photos.values(), strict=True):
        assert program.communicate(timeout=60)[0].split(",")[0].strip() == label


def test_clients_share_one_compiled_model(shared_daemon, journal):
    source = fake.model(journal=journal)
    runtimes = [tensord.connect(shared_daemon.runtime_dir) for _ in range(10)]
    executors = [runtime.compile(source).create_executor() for runtime in runtimes]
    assert journal.lines() == ["compile", "load"]
    assert len({os.fstat(executor._model._origin.fileno()).st_ino for executor in executors}) == 1
    other = runtimes[0].compile(source, optimization_level=0)
    assert (other.device, journal.lines()) == ("fake", ["compile", "load"] * 2)
    for runtime in runtimes:
        runtime.close()


def test_a_stopped_daemon_hangs_no_call_and_the_client_resumes_with_it(start_daemon):
    daemon = start_daemon()
    runtime = daemon.connect(timeout=1)
    memory = runtime.allocate_memory(64)
    freeze(daemon.process.pid)
    with pytest.raises(tensord.DaemonUnavailableError, match="has not answered for 1 s"):
        runtime.allocate_memory(1000)
    memory.close()
    daemon.process.send_signal(signal.SIGCONT)
    wait_until(lambda: daemon.used("shared_memory") == 0)
    assert runtime.allocate_memory(5).nbytes == 5


def test_a_slow_load_outlasts_the_clients_timeout(shared_daemon, journal):
    with tensord.connect(shared_daemon.runtime_dir, timeout=1.5) as runtime:
        start = time.monotonic()
        model = runtime.compile(fake.model(delay_ms=1000, journal=journal))  # Two warm-ups.
        assert (model.device, time.monotonic() - start > 1.5) == ("fake", True)


@pytest.mark.parametrize("wait", ["executor.run()", "executor.submit().result()"])
def test_ctrl_c_ends_a_client_that_waits_for_a_run(shared_daemon, journal, wait):
    code = CLIENT + f"fake.prepare(executor, 1, fake.GATE)\n{wait}"
    client = shared_daemon.python(code, journal.path, stderr=subprocess.PIPE)
    journal.await_run(1)
    client.send_signal(signal.SIGINT)
    assert client.communicate(timeout=60)[1].strip().endswith("KeyboardInterrupt")


def test_a_signal_handler_can_close_the_runtime_under_a_run(shared_daemon, journal):
    code = f"""{CLIENT}
import signal
signal.signal(signal.SIGTERM, lambda *_: runtime.close())
try:
    fake.run(executor, 1, fake.GATE)
except tensord.RunCancelledError:
    print("cancelled")
"""
    client = shared_daemon.python(code, journal.path)
    journal.await_run(1)
    client.terminate()
    assert client.communicate(timeout=60)[0] == "cancelled\n"


SHORT_OF_DESCRIPTORS = """
import os, resource, sys, tensord
from tensord_shm import memory
from tests.support import fake

def with_fewest_descriptors(call):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in range(3, 100):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
        try:
            return call()
        except tensord.BudgetExceededError as error:
            assert "open files" in str(error), error
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

def first_run(model, **options):
    executor = model.create_executor(**options)
    assert fake.run(executor, 0, timeout=30) == 1
    return executor

runtime = with_fewest_descriptors(tensord.connect)
model = with_fewest_descriptors(lambda: runtime.compile(sys.argv[1]))
witness = with_fewest_descriptors(lambda: first_run(model, burst=True))
for _ in range(2):  # The first starts ZeroMQ's threads.
    kept = with_fewest_descriptors(lambda: first_run(model))
blob = with_fewest_descriptors(model.export)
with_fewest_descriptors(lambda: runtime.import_model(blob))
foreign = memory.allocate(64)
for offset in (0, 1):
    with_fewest_descriptors(lambda: runtime.import_memory(foreign.fileno(), 8, offset=offset))
assert fake.run(witness, 0) == 2, "its state has outlasted all that"
"""


def test_a_client_short_of_descriptors_gets_typed_errors_and_then_works(shared_daemon, tmp_path):
    (tmp_path / "model").write_bytes(fake.model(stateful=True))
    assert shared_daemon.python(SHORT_OF_DESCRIPTORS, tmp_path / "model").wait(100) == 0


def test_a_model_over_the_budget_is_refused_before_it_is_copied(start_daemon, tmp_path):
    limits = '[limits]\nmodel_memory = "{0}"\n[limits.client]\nmodel_memory = "{0}"'.format
    daemon = start_daemon(limits("8MiB"))
    runtime, large = daemon.connect(), fake.model().ljust(9 << 20)
    (tmp_path / "large").write_bytes(large)
    written = psutil.Process().io_counters().write_chars
    for call, source in [
        (runtime.compile, tmp_path / "large"),
        (runtime.compile, large),
        (runtime.import_model, large),
    ]:
        with pytest.raises(tensord.BudgetExceededError, match="model_memory limit is 8"):
            call(source)
    assert psutil.Process().io_counters().write_chars - written < 1 << 20
    daemon.reload(limits("64MiB"))
    assert runtime.compile(large).device == "fake"


def test_a_runtime_that_is_closed_or_forgotten_leaves_no_thread(shared_daemon):
    before = set(threading.enumerate())
    closed, forgotten = (tensord.connect(shared_daemon.runtime_dir) for _ in range(2))
    for runtime in (closed, forgotten):
        runtime.compile(fake.model()).create_executor().submit().result()
    closed.close()
    del runtime, forgotten
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_client_that_closes_nothing_exits_in_silence(shared_daemon, journal):
    code = CLIENT + "kept = executor.get_input()\nfake.prepare(executor, 1, fake.GATE).submit()"
    client = shared_daemon.python(code, journal.path, stderr=subprocess.PIPE)
    assert (client.communicate(timeout=60)[1], client.returncode) == ("", 0)


def test_a_forked_child_is_told_to_connect_again_and_spares_its_parent(shared_daemon, journal):
    code = f"""{CLIENT}
import warnings
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # Python 3.12 warns of any fork beside a thread.
executor.submit().result()
for child in range(1, 5):
    if not os.fork():
        for call in (executor.run, executor.submit, runtime.devices):
            try:
                call()
            except tensord.InvalidStateError as error:
                assert "after fork" in str(error)
            else:
                sys.exit(1)
        executor.close()
        own = tensord.connect().compile(fake.model(journal=sys.argv[1])).create_executor()
        sys.exit(fake.run(own, child) - child)
    print(os.wait()[1], fake.run(executor, child))
    sys.stdout.flush()
"""
    client = shared_daemon.python(code, journal.path, stderr=subprocess.PIPE)
    assert client.communicate(timeout=100) == ("0 1\n0 2\n0 3\n0 4\n", "")


def test_every_error_is_exported_under_a_code_of_its_own():
    kinds = tensord.Error.__subclasses__()
    public = [kind for kind in kinds if kind.__module__ == "tensord_shm.errors"]
    assert {kind.__name__ for kind in public} <= set(tensord.__all__)
    assert len({kind.code for kind in public}) == len(public)


def test_a_name_that_is_given_for_a_file_points_to_open(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tensord.NotFoundError, match=r"no model file door; .* call open\('door'\)"):
        runtime.compile("door")
    (tmp_path / "door").write_bytes(fake.model(add=3))
    assert fake.run(runtime.compile("door").create_executor(), 1) == 4
