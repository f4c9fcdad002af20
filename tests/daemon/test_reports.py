"""status, top, devices, inspect, bench and the metrics."""

import io
import json
import subprocess
import urllib.request

import psutil
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

import tensord
from tensord_daemon.cli.status import view
from tensord_shm.protocol.status import Activity, Percentiles
from tensord_shm.text import size
from tests.support import fake, needs
from tests.support.daemon import Daemon
from tests.support.ports import reserved_port
from tests.support.waiting import wait_until

HOSTILE = 'a\x1b[2J\n[bold]"b'


@pytest.fixture(scope="module")
def port():
    with reserved_port() as reserved:
        yield reserved


@pytest.fixture(scope="module")
def busy_daemon(port, tmp_path_factory):
    """It has made 20 runs of 10 ms and one that failed, of a model whose name tries to steer the terminal."""
    path = tmp_path_factory.mktemp("model") / HOSTILE
    path.write_bytes(fake.model())
    with Daemon(f"[metrics]\nport = {port}") as daemon:
        executor = daemon.connect().compile(path).create_executor()
        for _ in range(20):
            fake.run(executor, 1, fake.SLEEP, 10)
        with pytest.raises(tensord.RunFailedError):
            fake.run(executor, 1, fake.FAIL)
        yield daemon


def test_the_status_counts_runs_by_model_and_by_client(busy_daemon):
    status = json.loads(busy_daemon.cli("status", "--json").stdout)
    (model,), client = status["models"], status["clients"][0]
    assert (model["name"], model["backend"], model["state"], client["pid"]) == (
        HOSTILE,
        "a fake",
        "ready",
        psutil.Process().pid,
    )
    for activity in (model["activity"], client["activity"]):
        assert (activity["runs"], activity["failed"], activity["dropped"], activity["copies"]) == (
            20,
            1,
            0,
            0,
        )
        assert 10 <= activity["run_ms"]["p50"] <= activity["run_ms"]["p99"] <= activity["busy_seconds"] * 1e3


def test_the_status_says_which_models_each_client_holds(start_daemon, tmp_path):
    for add, name in enumerate(("served.fake", "own.fake")):
        (tmp_path / name).write_bytes(fake.model(add=add))
    daemon = start_daemon(f'[models.door]\nmodel_path = "{tmp_path}/served.fake"')
    opener, compiler = daemon.connect(), daemon.connect()
    with opener.open("door") as model:
        executor = model.create_executor()
    sources = tmp_path / "served.fake", tmp_path / "own.fake", fake.model(add=2)
    held = [compiler.compile(source) for source in sources]
    status = opener.status()
    assert [client.models for client in status.clients if client.models] == [
        ("door",),
        ("door", "own.fake", status.models[-1].digest[:12]),
    ]
    Console(file=(screen := io.StringIO()), width=200).print(view(status))
    assert "door, own.fake and 1 more" in screen.getvalue()
    for each in (executor, *held):
        each.close()
    wait_until(lambda: not any(client.models for client in opener.status().clients))


@pytest.mark.system
def test_the_status_shows_a_devices_busy_share_and_a_clients_rate(start_daemon):
    daemon = start_daemon("[service]\nthreads = 1")
    runtime = daemon.connect()
    executor = runtime.compile(fake.model()).create_executor()

    def half_busy():
        fake.run(executor, 1, fake.SLEEP, 400)  # Long beside the pauses between runs, even on a slow machine.
        status = runtime.status()
        return status.devices[0].busy > 0.5 and 0 < status.clients[0].activity.rate <= 2.5

    wait_until(half_busy)


@pytest.mark.parametrize(
    "words", [["status"], ["top", "--count", "2", "--interval", "0.01"]], ids=lambda words: words[0]
)
def test_a_name_stays_text_in_the_terminal_and_the_log(busy_daemon, words):
    shown = busy_daemon.cli(*words).stdout
    # Each view has it as a model, and among a client's models.
    assert shown.count(r'a\x1b[2J\n[bold]"b') == (4 if words[0] == "top" else 2)
    assert "\x1b" not in shown + busy_daemon.log()


@pytest.mark.parametrize("width", [60, 80, 200])
def test_a_narrow_terminal_splits_the_tables_but_no_word_or_number(busy_daemon, width):
    now = busy_daemon.status()
    activity = Activity(runs=123456789, failed=4321, run_ms=Percentiles(p50=123.45, p99=678.91))
    model = replace(now.models[0], name="mobilenet_v2_uint8.tflite", device="onnxruntime", activity=activity)
    console = Console(width=width, file=io.StringIO())
    console.print(view(replace(now, models=(model,))))
    rows = [line.split()[1:] for line in console.file.getvalue().splitlines() if line.startswith(model.name)]
    assert " ".join(word for row in rows for word in row) == (
        f"onnxruntime ready {size(model.memory_bytes)} 0.0 123456789 4321 0 0.00/0.00 123.45/678.91 0"
    )
    assert (len(rows) == 1) == (width == 200)


def test_a_reason_of_several_lines_keeps_them_and_needs_no_utf_8_locale(start_daemon):
    daemon = start_daemon('[models.lost]\nmodel_path = "caf\\u00e9\\n  second line"')
    wait_until(lambda: daemon.status().models[0].reason)
    daemon.env["PYTHONIOENCODING"] = "ascii"
    assert "caf\\xe9\n  second line" in daemon.cli("status").stdout
    assert "café" in json.loads(daemon.cli("status", "--json").stdout)["models"][0]["reason"]
    assert "café | second line" in daemon.log()


@pytest.mark.system
def test_top_reports_a_restart_and_goes_on(start_daemon):
    daemon = start_daemon()
    with daemon.python(
        "from tensord_daemon.cli import main; main(['top', '--json', '--interval=0.01'])"
    ) as top:
        try:
            updates = map(json.loads, top.stdout)
            assert any(each.get("pid") == daemon.process.pid for each in updates)
            daemon.stop()
            assert next(each for each in updates if "error" in each)["error"]["code"] == "daemon_unavailable"
            daemon.start()
            assert any(each.get("pid") == daemon.process.pid for each in updates)
        finally:
            top.kill()


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
        return response.read().decode()


def test_prometheus_finds_no_fault_with_the_metrics(busy_daemon, port):
    command = [needs.program("promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=scrape(port), capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


def test_metrics_are_on_loopback_and_off_by_default(busy_daemon, shared_daemon, port):
    def listening(daemon):
        return [
            each.laddr
            for each in psutil.Process(daemon.process.pid).net_connections()
            if each.status == "LISTEN"
        ]

    assert (listening(busy_daemon), listening(shared_daemon)) == ([("127.0.0.1", port)], [])
    families = text_string_to_metric_families(scrape(port))
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert (samples["tensord_model_runs_total"].value, samples["tensord_model_failed_total"].value) == (20, 1)
    assert (samples["tensord_model_on_fallback"].value, samples["tensord_config_refused"].value) == (0, 0)
    assert (
        0.01
        <= samples["tensord_model_run_p50_seconds"].value
        <= samples["tensord_model_run_p99_seconds"].value
    )
    assert samples["tensord_budget_used_bytes"].labels["resource"].endswith("_memory")
    assert samples["tensord_model_ready"].labels["model"] == r'a\x1b[2J\n[bold]"b'


def test_a_metrics_port_that_is_taken_does_not_stop_the_daemon(busy_daemon, start_daemon, port):
    assert "metrics: cannot listen" in start_daemon(f"[metrics]\nport = {port}").log()


def test_a_device_cannot_be_chosen_for_a_served_name(shared_daemon):
    result = shared_daemon.cli("inspect", "door", "--device", "native")
    assert result.returncode == 1 and "no model file door, and --device needs one" in result.stderr


def test_without_a_daemon_status_says_so_and_inspect_starts_its_own(shared_daemon, monkeypatch, tmp_path):
    monkeypatch.setitem(shared_daemon.env, "TENSORD_RUNTIME_DIR", str(tmp_path))
    status = shared_daemon.cli("status")
    assert (status.returncode, "no daemon listens" in status.stderr) == (1, True)
    assert "is not a model" in shared_daemon.cli("inspect", __file__).stderr


def test_devices_lists_the_unavailable_with_the_reason(start_daemon):
    daemon = start_daemon(
        '[devices.stick]\ndriver = "fake"\ntarget = "usb"\noptions.present = "/nonexistent"'
    )
    devices = {device["name"]: device for device in json.loads(daemon.cli("devices", "--json").stdout)}
    assert (devices["native"]["available"], devices["stick"]["available"]) == (True, False)
    assert "unavailable: the fake device is not plugged in" in daemon.cli("devices").stdout


@pytest.mark.system
def test_inspect_shows_ports_operators_cost_and_devices(shared_daemon):
    path = needs.corpus("tflite/mlperf_kws_dscnn_int8.tflite")
    report = json.loads(shared_daemon.cli("inspect", path, "--json").stdout)
    (signature,) = report["signatures"]
    assert (signature["inputs"][0]["shape"], signature["inputs"][0]["quantization"]["zero_points"]) == (
        [-1, 49, 10, 1],
        [83],
    )
    assert signature["flops"] == pytest.approx(2 * 2.66e6, rel=0.02)  # MLPerf Tiny's DS-CNN.
    assert signature["input_shapes"] == [[1, 49, 10, 1]]
    assert (report["operators"]["CONV_2D"], report["devices"]["native"]) == (5, None)
    assert "does not read this format" in report["devices"]["fake"]


def test_inspect_takes_a_served_name(start_daemon, tmp_path):
    (tmp_path / "model").write_bytes(fake.model())
    daemon = start_daemon(f'[models.echo]\nmodel_path = "{tmp_path}/model"')
    assert daemon.cli("inspect", "echo").stdout.startswith("8 FLOPs and 112 B on fake")
    assert "did you mean 'echo'" in daemon.cli("inspect", "ecoh").stderr


def test_bench_compares_the_able_devices_and_profiles_layers(shared_daemon):
    path = needs.corpus("tflite/mlperf_kws_dscnn_int8.tflite")
    words = ["bench", path, "--seconds", "0.05"]
    report = json.loads(shared_daemon.cli(*words, "--device", "native", "--device", "fake", "--json").stdout)
    assert ([each["device"] for each in report["devices"]], list(report["unable"])) == (["native"], ["fake"])
    assert report["devices"][0]["runs"] >= 10
    assert "DEPTHWISE_CONV_2D" in shared_daemon.cli(*words, "--layers").stdout
