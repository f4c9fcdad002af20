from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensord import ConfigError
from tensord_daemon import config
from tensord_daemon.machine_limits import usable_memory
from tensord_daemon.supervisor.main import read_config

FIXTURE = Path(__file__).parent / "fixtures/config-v1.toml"


def load(folder, content):
    path = folder / "tensord.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(path)[0]


def test_a_file_of_format_version_1_opens_whole():
    loaded = config.load(FIXTURE)
    assert loaded.service == config.ServiceTable(
        threads=3,
        run_timeout=5,
        load_timeout=60,
        priority_floor=0.1,
        batch_delay_ms=4,
        trust_unsealed_memory=True,
        cache_size=10**9,
    )
    counts = {"buffers": 1, "models": 2, "executors": 3, "connections": 4}
    client = config.ClientLimits(shared_memory=4096, model_memory=1536, **counts)
    assert loaded.limits == config.Limits(shared_memory=2**28, model_memory=2**30, client=client, **counts)
    assert loaded.metrics == config.Metrics(port=9000, address="::1")
    assert loaded.devices == {
        "coral": config.DeviceTable(
            driver="litert",
            target="libedgetpu.so.1",
            options={"device": "usb"},
            cpu_fallback=True,
            hardware="usb0",
            exclusive=False,
        )
    }
    assert loaded.models == {
        "birds": config.ServedModel(
            model_path=str(FIXTURE.parent / "models/birds.tflite"),
            device="coral",
            batch_size=2,
            num_workers=1,
            threads=2,
            pin_memory=True,
            mixed_precision=True,
            compile_mode="default",
            optimization_level=1,
            isolate=True,
            labels="/srv/birds.txt",
            mean=127.5,
            scale=(0.5, 0.25, 1),
            channel_order="bgr",
        )
    }


def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    clean = FIXTURE.read_text()
    assert load(tmp_path, "\ufeff\r\n" + clean.replace("\n", " \r\n\r\n")) == load(tmp_path, clean)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[Service]", "unknown key Service; did you mean 'service'"),
        ("[limits.client]\nexecuters = 1", "unknown key limits.client.executers; did you mean 'executors'"),
        ("[models.a]\nmodelpath = 'x'", "models.a.modelpath; did you mean 'model_path'"),
        ("[models.a]\ndevice = 'auto'", "models.a: model_path is missing"),
        ("[models.a]\nmodel_path = 'x'\nbatch_size = 0", "models.a: batch_size must be from 1 to 256"),
        ("[models.a]\ncompile_mode = 'max-autotune'", "models.a.compile_mode: .*did you mean 'max_autotune'"),
        ("[models.'a b']\nmodel_path = 'x'", "a name has up to 64"),
        ("[[models]]\nmodel_path = 'x'", "models: expected a table, got an array"),
        ("[service]\nthreads = 'two'", "service.threads: expected a whole number, got text in quotes"),
        ("[models.a]\nscale = '1/255'", "models.a.scale: expected a decimal number or an array, got text"),
        ("threads = 2", r"unknown key threads; .* move it under \[service] or under \[models.NAME]"),
        ("[service]\nversion = 1", "unknown key service.version; .* move it to the top level"),
        ("[models.a]\nmean = [1, inf, 3]", "models.a.mean: inf is not a finite number"),
        ("[devices.x]\noptions.gain = nan", "devices.x.options: nan is not a finite number"),
        ('[models.a]\nmodel_path = "~\\u0000"', "models.a.model_path: .* has a null character"),
        ("[metrics]\naddress = '10.0..1'", "metrics: '10.0..1' does not appear to be an IPv4 or IPv6"),
        ("[limits]\nshared_memory = 0.5", "limits.shared_memory: 0.5 is not a size"),
        ("[service]\nrun_timeout = nan", "service.run_timeout: nan is not a finite number"),
        ("[limits]\nshared_memory = 'lots'", "limits.shared_memory: 'lots' is not a size"),
        ("[devices.x]\ndriver = 'lite'", "devices.x.driver: .*did you mean 'litert'"),
        ("[devices.x]\ntarget = 'usb'", "devices.x: Missing required argument 'driver'"),
        ("[devices.native]\ndriver = 'native'", "name is taken"),
        ("version = 2\n[future]", "version 2, and this tensord reads version 1"),
        ("threads = ", "not valid TOML"),
        ("a = " + "[\n" * 5000, "not valid TOML"),
        ("\n" + "a." * 400_000 + "a = 1", "line 2 is over the limit"),
        ("#" * (2 << 20), "over the limit"),
        ("[service]".encode("utf-16"), "save the file as UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_names_the_file_the_key_and_the_nearest_valid_one(tmp_path, content, words):
    with pytest.raises(ConfigError, match=f"^{tmp_path}/tensord.toml: .*{words}"):
        load(tmp_path, content)


def test_the_default_budgets_follow_the_tightest_memory_limit_above_the_daemon(tmp_path):
    (tmp_path / "slice/service").mkdir(parents=True)
    (tmp_path / "self").write_text("0::/slice/service\n")
    (tmp_path / "slice/service/memory.max").write_text("max\n")
    assert usable_memory(tmp_path, tmp_path / "self") == psutil.virtual_memory().total
    (tmp_path / "slice/memory.max").write_text("268435456\n")
    assert usable_memory(tmp_path, tmp_path / "self") == 256 << 20


LINES = FIXTURE.read_text().splitlines()
VALUES = [
    "0",
    "-1",
    "1e400",
    "true",
    "''",
    "'x'",
    '"\\u0000"',
    "[]",
    "[[1]]",
    "{}",
    "{a = 1}",
    "1979-05-27",
    "9" * 30,
]


@given(st.lists(st.tuples(st.integers(0, len(LINES) - 1), st.sampled_from(VALUES)), min_size=1, max_size=2))
def test_any_value_in_any_place_is_read_or_refused_as_a_configuration_error(tmp_path, changes):
    lines = LINES.copy()
    for index, value in changes:
        lines[index] = f"{lines[index].partition('=')[0].strip('[]')} = {value}"
    try:
        assert isinstance(load(tmp_path, "\n".join(lines)), config.Config)
    except ConfigError as error:
        assert str(error).startswith(str(tmp_path))
