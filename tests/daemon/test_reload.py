import threading

import pytest

import tensord
from tests.support import fake
from tests.support.waiting import wait_until


class Served:
    """A daemon that serves one file as "echo"."""

    def __init__(self, start_daemon, folder, source, extra=""):
        self.path = folder / "echo.model"
        self.path.write_bytes(source)
        self.daemon = start_daemon(f'[models.echo]\nmodel_path = "{self.path}"\ndevice = "fake"\n{extra}')
        self.runtime = self.daemon.connect(timeout=60)
        self.model = self.runtime.open("echo")

    def status(self):
        return next(model for model in self.daemon.status().models if model.served)

    def swap(self, source):
        before = self.status()
        self.path.write_bytes(source)
        self.daemon.reload()
        wait_until(lambda: (now := self.status()).digest != before.digest or now.reason != before.reason)


@pytest.fixture
def serve(start_daemon, tmp_path):
    return lambda source, extra="": Served(start_daemon, tmp_path, source, extra)


@pytest.mark.parametrize("extra", ["", "isolate = true"])
def test_versions_are_swapped_under_traffic_without_one_failed_run(serve, extra):
    served = serve(fake.model(add=0), extra)
    stop = threading.Event()
    seen = [[0], [0], [0]]
    errors = []

    def traffic(versions, burst):
        try:
            executor = served.model.create_executor(burst=burst)
            while not stop.is_set():
                if (version := fake.run(executor, 100, fake.SLEEP, 1) - 100) != versions[-1]:
                    versions.append(version)
        except tensord.Error as error:
            errors.append(error)

    threads = [threading.Thread(target=traffic, args=(each, index == 0)) for index, each in enumerate(seen)]
    for thread in threads:
        thread.start()
    for version in (1, 2, 3):
        served.swap(fake.model(add=version))
        wait_until(lambda version=version: errors or all(each[-1] == version for each in seen))
    stop.set()
    for thread in threads:
        thread.join()
    assert (errors, seen) == ([], [[0, 1, 2, 3]] * 3)
    wait_until(lambda: served.daemon.used("models") == 1)


def test_a_handle_with_keywords_of_its_own_moves_too_and_keeps_them(serve):
    served = serve(fake.model(add=0), "export = true")
    model = served.runtime.open("echo", fit="top_left")
    executor = model.create_executor()
    served.swap(fake.model(add=100))
    wait_until(lambda: fake.run(executor, 0) == 100)
    assert served.runtime.import_model(model.export()).metadata.fit == "top_left"


@pytest.mark.parametrize(
    ("old", "new"),
    [({}, {"shape": (8,)}), ({"stateful": True}, {"stateful": True})],
    ids=["other ports", "state"],
)
def test_an_executor_that_cannot_move_keeps_the_old_version(serve, old, new):
    served = serve(fake.model(**old))
    executor = served.model.create_executor()
    served.swap(fake.model(add=100, **new))
    assert fake.run(served.runtime.open("echo").create_executor(), 0) >= 100
    served.daemon.kill_worker()
    assert fake.run(executor, 0) < 100
    executor.close()
    served.model.close()
    wait_until(lambda: served.daemon.used("models") == 1)


def test_a_bad_file_or_configuration_leaves_the_old_one_serving(serve):
    served = serve(fake.model(add=1))
    executor = served.model.create_executor()
    served.swap(b"not a model")
    assert (served.status().state, "not a model" in served.status().reason) == ("ready", True)
    served.daemon.reload("[modles.echo]")
    assert "did you mean 'models'" in served.daemon.status().config_error
    assert fake.run(executor, 1) == fake.run(served.runtime.open("echo").create_executor(), 1) == 2


def test_a_model_that_is_no_longer_served_runs_for_those_who_hold_it(serve):
    served = serve(fake.model(add=1))
    served.daemon.reload("")
    with pytest.raises(tensord.NotFoundError, match="serves no model 'echo'"):
        served.runtime.open("echo")
    assert fake.run(served.model.create_executor(), 1) == 2


def test_a_restart_with_other_ports_is_an_error_and_not_a_wrong_answer(serve):
    served = serve(fake.model())
    executor = served.model.create_executor()
    served.path.write_bytes(fake.model(dtype="float32"))
    served.daemon.restart()
    with pytest.raises(tensord.InvalidStateError, match="open it again"):
        executor.run()
    assert fake.run(served.runtime.open("echo").create_executor(), 2) == 2


def test_broken_models_and_absent_devices_do_not_stop_the_others(start_daemon, tmp_path):
    files = {"good": fake.model(), "corrupt": b"junk", "crashing": fake.model(on_load="crash")}
    for name, source in files.items():
        (tmp_path / name).write_bytes(source)
    tables = [f'[models.{name}]\nmodel_path = "{tmp_path / name}"' for name in (*files, "missing")]
    tables.append(f'[models.lost]\nmodel_path = "{tmp_path}/good"\ndevice = "coral"')
    daemon = start_daemon("\n".join(tables))
    assert fake.run(daemon.connect().open("good").create_executor(), 1) == 1
    wait_until(lambda: [model.state for model in daemon.status().models] == ["ready"] + ["failed"] * 4)
    with pytest.raises(tensord.NotFoundError, match="no device 'coral'"):
        daemon.connect().open("lost")
    with pytest.raises(tensord.NotFoundError, match="did you mean 'good'"):
        daemon.connect().open("god")


def test_the_configuration_adds_metadata_and_may_load_code(tmp_path, start_daemon):
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    (tmp_path / "code").write_bytes(source := fake.model(magic=b"CODE"))
    daemon = start_daemon(f"""
        [models.code]
        model_path = "{tmp_path}/code"
        labels = "{tmp_path}/labels.txt"
        mean = 127.5
        scale = [1, 2, 3]
        channel_order = "BGR"
        export = true
    """)
    runtime = daemon.connect()
    model = runtime.open("code")
    assert model.metadata == tensord.Metadata(
        labels=("cat", "dog"), mean=(127.5,), scale=(1, 2, 3), channel_order="bgr"
    )
    for attempt in (lambda: runtime.compile(source), lambda: runtime.import_model(model.export())):
        with pytest.raises(tensord.PermissionDeniedError, match="execute code"):
            attempt()
