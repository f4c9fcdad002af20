import json
from typing import NamedTuple

import pytest

from tensord_daemon import cli
from tests.support.needs import corpus


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def run(shared_daemon, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*words):
        status = cli.main(["run", *map(str, words), "--runtime-dir", str(shared_daemon.runtime_dir)])
        return Outcome(status, *capsys.readouterr())

    return command


@pytest.fixture
def ssd():
    pytest.importorskip("ai_edge_litert")
    return corpus("tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite")


@pytest.fixture
def av():
    return pytest.importorskip("av")
