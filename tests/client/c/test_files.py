"""Finding the daemon, and sending it a model's files."""

import os

import numpy as np
import psutil
import pytest

import tensord
from tensord_shm import memory
from tests.support import fake, needs
from tests.support.subjects import onnx_model

TABLE = np.float32([1, 2, 3])


def test_the_daemon_is_sought_where_python_seeks_it(c, puppet, tmp_path, monkeypatch):
    def connect():
        with c.handle("runtime", "connect", None):
            return puppet.requests.pop()["type"]

    (tmp_path / "tensord").symlink_to(puppet.runtime_dir)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("TENSORD_RUNTIME_DIR", "")
    assert connect() == "Hello"
    monkeypatch.setenv("TENSORD_RUNTIME_DIR", str(tmp_path / "absent"))
    with pytest.raises(tensord.DaemonUnavailableError, match=r"absent/control\.sock.*tensord serve"):
        connect()
    monkeypatch.setenv("TENSORD_RUNTIME_DIR", str(tmp_path / ("long" * 30)))
    with pytest.raises(tensord.DaemonUnavailableError, match="too long"):
        connect()


def test_a_relative_runtime_directory_survives_a_change_of_directory(c, puppet, tmp_path, monkeypatch):
    monkeypatch.chdir(puppet.runtime_dir.parent)
    with c.runtime(puppet.runtime_dir.name) as runtime:
        monkeypatch.chdir(tmp_path)
        puppet.hang_up()
        with c.handle("memory", "allocate_memory", runtime, 64):
            assert [request["type"] for request in puppet.requests] == ["Hello", "Hello", "Allocate"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model" / "weights").mkdir(parents=True)
    (tmp_path / "model-secrets").mkdir()
    TABLE.tofile(tmp_path / "model-secrets" / "table")
    (tmp_path / "model" / "link").symlink_to(tmp_path / "model-secrets" / "table")
    os.mkfifo(tmp_path / "model" / "pipe")
    return tmp_path / "model"


@pytest.mark.system
def test_external_data_is_sent_with_the_model(c, shared_daemon, folder):
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    model = onnx_model("(float[3] x) => (float[3] y) { y = Add(x, t) }", t=TABLE)
    path = folder / os.fsdecode(b"caf\xe9.onnx")
    onnx.save(
        model, folder / "model.onnx", save_as_external_data=True, location="weights/table", size_threshold=0
    )
    (folder / "model.onnx").rename(path)
    with c.runtime(shared_daemon.runtime_dir) as runtime:
        with c.executor(runtime, path) as executor:
            c.array(executor, "input")[...] = 10
            c.executor_run(executor, -1)
            assert c.array(executor, "output").tolist() == [11, 12, 13]
        with (
            pytest.raises(tensord.InvalidModelError, match="pass its path"),
            c.executor(runtime, path.read_bytes()),
        ):
            pass


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("../model-secrets/table", tensord.PermissionDeniedError),
        ("{folder}/model.onnx", tensord.PermissionDeniedError),
        ("link", tensord.PermissionDeniedError),
        ("model.onnx\0", tensord.PermissionDeniedError),
        ("absent", tensord.NotFoundError),
        ("pipe", tensord.InvalidModelError),
        ("weights/../model.onnx", tensord.ProtocolError),  # It is sent, and the puppet asks for it again.
    ],
)
def test_further_files_are_confined_to_the_models_folder(name, error, c, puppet, folder):
    path = folder / "model.onnx"
    path.write_bytes(b"model")
    puppet.compiled = {"type": "NeedFiles", "names": [name.format(folder=folder)]}
    with c.runtime(puppet.runtime_dir) as runtime, pytest.raises(error), c.executor(runtime, path):
        pass
    with tensord.connect(puppet.runtime_dir) as runtime, pytest.raises(error):
        runtime.compile(path)


def test_a_download_cache_may_link_every_file_into_one_folder(c, puppet, folder):
    (folder.parent / "model-secrets" / "blob").write_bytes(b"model")
    (folder / "model.onnx").symlink_to("../model-secrets/blob")
    puppet.compiled = {"type": "NeedFiles", "names": ["link"]}
    with (
        c.runtime(puppet.runtime_dir) as runtime,
        pytest.raises(tensord.ProtocolError),
        c.executor(runtime, folder / "model.onnx"),
    ):
        pass
    assert puppet.requests[-1]["parts"] == [
        {"name": "model.onnx", "offset": 0, "nbytes": 5},
        {"name": "link", "offset": 65536, "nbytes": 12},
    ]


def test_a_signature_is_chosen_by_its_name(c, runtime):
    path = needs.corpus("tflite/multi_signature_int8.tflite")
    model = runtime.compile(path)
    results = []
    with c.runtime(runtime.runtime_dir) as c_runtime:
        for name in model.signatures:
            expected = model.create_executor(signature=name)
            with c.executor(c_runtime, path, signature=c.ffi.new("char[]", name.encode())) as executor:
                for index in range(len(expected.inputs)):
                    expected.get_input(index)[...] = c.array(executor, "input", index)[...] = 5 + index
                expected.run()
                c.executor_run(executor, -1)
                results.append(c.array(executor, "output").tobytes())
                assert results[-1] == expected.get_output().tobytes()
    assert len(set(results)) > 1


def test_a_model_over_the_budget_is_refused_before_it_is_copied(c, start_daemon, tmp_path):
    limits = '[limits]\nmodel_memory = "{0}"\n[limits.client]\nmodel_memory = "{0}"'.format
    daemon, large = start_daemon(limits("8MiB")), fake.model().ljust(9 << 20)
    (tmp_path / "large").write_bytes(large)
    with c.runtime(daemon.runtime_dir) as runtime:
        written = psutil.Process().io_counters().write_chars
        for source in (tmp_path / "large", large):
            with (
                pytest.raises(tensord.BudgetExceededError, match="limit is 8388608"),
                c.executor(runtime, source),
            ):
                pass
        assert psutil.Process().io_counters().write_chars - written < 1 << 20
        daemon.reload(limits("64MiB"))
        with c.executor(runtime, large) as executor:
            c.executor_run(executor, -1)


def test_write_sealed_memory_is_mapped_privately_as_linux_before_6_7_demands(c, shared_daemon):
    file = memory.immutable([b"sealed"])
    with (
        c.runtime(shared_daemon.runtime_dir) as runtime,
        c.handle("memory", "import_memory", runtime, file.fileno(), 6, 0) as imported,
    ):
        data = c.raw.tensord_memory_get_info(imported).data
        start = f"{int(c.ffi.cast('uintptr_t', data)):x}-"
        (mapping,) = (each for each in psutil.Process().memory_maps(False) if each.addr.startswith(start))
        assert (mapping.perms, c.ffi.buffer(data, 6)[:]) == ("r--p", b"sealed")
