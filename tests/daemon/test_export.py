"""Export, import and the compile cache."""

import errno
import hashlib
import os
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensord
from tensord_daemon.supervisor.models.cache import Cache
from tests.support import fake, needs
from tests.support.drivers import assert_same
from tests.support.engine.makers import make_case
from tests.support.graphs import Sketch
from tests.support.waiting import wait_until

FIXTURES = Path(__file__).parent / "fixtures"


def entries(daemon):
    return list((daemon.folder / "cache/tensord/compiled").iterdir())


def test_an_export_skips_the_compilation_only_on_the_daemon_that_signed_it(start_daemon, journal):
    daemon = start_daemon()
    with daemon.connect().compile(fake.model(add=1, journal=journal), num_workers=1) as model:
        blob = model.export()
    for entry in entries(daemon):
        entry.unlink()
    daemon.restart()
    assert fake.run(daemon.connect().import_model(blob).create_executor(), 1) == 2
    assert journal.lines().count("compile") == 1
    assert (daemon.folder / "state/tensord/export.key").stat().st_mode & 0o777 == 0o600

    assert fake.run(start_daemon().connect().import_model(blob).create_executor(), 1) == 2
    assert journal.lines().count("compile") == 2


def test_an_export_from_another_boards_device_is_rebuilt_here(start_daemon, runtime):
    other = start_daemon('[devices.stick]\ndriver = "fake"\ntarget = "usb"').connect()
    blob = other.compile(fake.model(add=5), device="stick").export()
    model = runtime.import_model(blob)
    assert (model.device, fake.run(model.create_executor(), 1)) == ("fake", 6)
    with pytest.raises(tensord.NotFoundError):
        runtime.import_model(blob, device="stick")


@pytest.mark.parametrize(
    ("name", "device", "module"),
    [
        ("tflite/mlperf_kws_dscnn_int8.tflite", "native", "tensord"),
        ("tflite/mlperf_kws_dscnn_int8.tflite", "litert", "ai_edge_litert"),
        ("onnx/mnist_float.onnx", "onnxruntime", "onnxruntime"),
    ],
)
def test_a_real_model_gives_the_same_bytes_after_the_round_trip(runtime, name, device, module):
    pytest.importorskip(module)
    with runtime.compile(needs.corpus(name), device=device) as model:
        port = model.input()
        data = np.random.default_rng(0).integers(0, 100, np.abs(port.shape)).astype(port.dtype)
        expected, blob = model(data), model.export()
    imported = runtime.import_model(blob)
    assert imported.device == device
    np.testing.assert_array_equal(imported(data), expected)


def test_a_compiled_part_that_a_client_made_is_never_used(start_daemon, journal):
    """Its author mends the sizes and the checksum, which need no key."""
    daemon = start_daemon()
    runtime = daemon.connect()
    with runtime.compile(fake.model(add=1, journal=journal), device="fake") as model:
        blob = model.export()
    for entry in entries(daemon):
        entry.unlink()
    (nbytes,) = struct.unpack_from("<Q", blob, 24)
    forged = blob[:24] + struct.pack("<Q", nbytes + 6) + blob[32:-32] + b"forged"
    assert fake.run(runtime.import_model(forged + hashlib.sha256(forged).digest()).create_executor(), 1) == 2
    assert journal.lines().count("compile") == 2


def test_a_native_export_holds_no_plan_and_runs_on_another_kind_of_cpu(runtime, start_daemon):
    case = make_case("split_block", 0)
    blob = runtime.compile(case.model, device="native", threads=2).export()
    assert struct.unpack_from("<QQ", blob, 16) == (len(case.model), 0)
    plain = '[devices.plain]\ndriver = "native"\noptions = { instruction_set = "portable" }'
    other = start_daemon(f"[service]\nthreads = 1\n{plain}").connect()
    assert_same(other.import_model(blob)(*case.inputs), case.expected())
    blob = other.compile(case.model, device="plain").export()
    assert_same(runtime.import_model(blob)(*case.inputs), case.expected())


@pytest.mark.system
@pytest.mark.parametrize("fate", ["damaged", "deleted", "off"])
def test_a_native_model_outlives_its_worker_whatever_became_of_its_cached_plans(start_daemon, fate):
    daemon = start_daemon("[service]\ncache_size = 0" if fate == "off" else "")
    case = make_case("split_block", 0)
    model = daemon.connect(timeout=60).compile(case.model, device="native")
    for entry in () if fate == "off" else entries(daemon):
        if fate == "damaged":
            entry.write_bytes(entry.read_bytes()[:-500] + bytes([255]) * 500)
        else:
            entry.unlink()
    for outage in (lambda: None, daemon.kill_worker, daemon.restart):
        outage()
        assert_same(model(*case.inputs), case.expected())


def test_a_blob_of_format_version_1_still_opens(runtime):
    model = runtime.import_model((FIXTURES / "export-v1.tensord").read_bytes())
    assert model(np.array([1, 2, 3, 4], np.int8))[0].tolist() == [11, 22, 33, 44]


def test_a_damaged_blob_is_refused_with_the_reason(runtime):
    blob = runtime.compile(fake.model()).export()
    cases = {
        b"": "not a model that tensord exported",
        fake.model(): "use compile",
        blob[:12]: "truncated",
        blob[:-1]: "truncated",
        blob + b"\n": "altered",
        blob[:100] + bytes([blob[100] ^ 1]) + blob[101:]: "checksum",
        blob[:8] + struct.pack("<I", 2) + blob[12:]: "version 2, and this daemon reads version 1",
    }
    for damaged, words in cases.items():
        with pytest.raises(tensord.InvalidModelError, match=words):
            runtime.import_model(damaged)


def test_a_served_model_is_exported_only_if_everybody_may_read_it_or_its_table_says_so(start_daemon):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        (folder / "closed").mkdir(0o750)
        for path, mode in {"public": 0o644, "private": 0o640, "closed/public": 0o644}.items():
            (folder / path).write_bytes(fake.model(add=3))  # One content, so that all share one loaded model.
            (folder / path).chmod(mode)
        (folder / "link").symlink_to("closed/public")
        folder.chmod(0o755)

        def configuration(**tables):
            return "".join(
                f'[models.{name}]\nmodel_path = "{folder / path}"\n{more}\n'
                for name, (path, more) in tables.items()
            )

        def exports(model):
            try:
                return fake.run(runtime.import_model(model.export()).create_executor(), 1) == 4
            except tensord.PermissionDeniedError as error:
                assert "export = true" in str(error)
                return False

        tables = {
            "public": ("public", ""),
            "allowed": ("private", "export = true"),
            "private": ("private", ""),
            "hidden": ("closed/public", ""),
            "linked": ("link", ""),
            "forbidden": ("public", "export = false"),
        }
        daemon = start_daemon(configuration(**tables))
        runtime = daemon.connect()
        models = {name: runtime.open(name) for name in tables}
        assert [name for name, model in models.items() if exports(model)] == ["public", "allowed"]
        daemon.reload(
            configuration(allowed=("private", "mean = 1"))
        )  # The open handle keeps the old version.
        wait_until(lambda: not exports(models["allowed"]))


@pytest.mark.system
def test_the_cache_outlives_the_daemon_and_is_rebuilt_when_damaged_or_outdated(start_daemon, journal):
    daemon = start_daemon()

    def compilations():
        with tensord.connect(daemon.runtime_dir) as runtime:
            assert fake.run(runtime.compile(fake.model(journal=journal)).create_executor(), 1) == 1
        daemon.restart()
        return journal.lines().count("compile")

    assert [compilations(), compilations()] == [1, 1]
    for entry in entries(daemon):
        entry.write_bytes(entry.read_bytes()[:-1])
    daemon.env["FAKE_VERSION"] = "2"  # From the restart after the next compilation on.
    assert [compilations(), compilations(), compilations()] == [2, 3, 3]


def test_a_graph_is_lowered_once_for_each_content(start_daemon):
    daemon = start_daemon()
    runtime = daemon.connect()

    def lowered(addend):
        sketch = Sketch()
        total = sketch.op("ADD", [sketch.input([1]), sketch.constant([addend], "float32")], [1])
        return runtime.lower(sketch.finish(total))

    first = lowered(1.0)
    (entry,) = entries(daemon)
    written = entry.stat().st_ino
    assert lowered(1.0) == first
    assert entry.stat().st_ino == written
    assert lowered(2.0) != first


def test_the_cache_drops_what_was_used_longest_ago(tmp_path):
    cache = Cache(tmp_path, 3500)
    for age, key in enumerate("abc"):
        cache.put(key, [key.encode() * 1000])
        os.utime(tmp_path / "compiled" / key, (age, age))
    assert cache.get("a") == b"a" * 1000
    cache.put("d", [b"d" * 1000])
    cache.put("huge", [bytes(4000)])
    assert sorted(path.name for path in (tmp_path / "compiled").iterdir()) == ["a", "c", "d"]


def test_a_read_only_cache_is_still_read(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    cache = Cache(tmp_path, 100)
    cache.put("key", [b"value"])
    monkeypatch.setattr(os, "utime", refuse)
    assert cache.get("key") == b"value"


def test_a_cache_that_cannot_be_written_costs_only_time(start_daemon):
    daemon = start_daemon(env={"XDG_CACHE_HOME": "/proc/nowhere", "XDG_STATE_HOME": "/proc/nowhere"})
    runtime = daemon.connect()
    assert fake.run(runtime.import_model(runtime.compile(fake.model()).export()).create_executor(), 1) == 1
    assert "cannot write to the cache" in daemon.log()
