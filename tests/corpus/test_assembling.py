"""`make corpus`, against a server on loopback that stands in for the publishers."""

import hashlib
import http.server
import io
import threading
import zipfile
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

from tests.corpus.assembling import assemble
from tests.corpus.listing import MADE, File, listed_files
from tests.support import expected
from tests.support.engine.case import reference
from tests.support.needs import CORPUS, corpus

CIFAR_CAT = 3


class Publisher(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if (content := self.server.pages.get(unquote(self.path))) is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", len(content) + (self.path in self.server.breaks_off))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.pages, server.asked, server.breaks_off = {}, [], set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name in ("PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_CONSTRAINT"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
        monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/simple")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def published(server, name, content):
    server.pages[f"/owner/project/raw/abc/data/{name}"] = content
    return File(
        name, "MIT", "github:owner/project", "abc", f"data/{name}", hashlib.sha256(content).hexdigest()
    )


def publish_wheel(server, package, version, members):
    stem, content = f"{package.replace('-', '_')}-{version}", io.BytesIO()
    with zipfile.ZipFile(content, "w") as wheel:
        wheel.writestr(
            f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        )
        wheel.writestr(
            f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        for path, data in members.items():
            wheel.writestr(path, data)
    server.pages[f"/{stem}-py3-none-any.whl"] = content.getvalue()
    server.pages[f"/simple/{package}/"] = f'<a href="/{stem}-py3-none-any.whl">wheel</a>'.encode()


def test_only_what_is_missing_or_damaged_is_downloaded(server, tmp_path):
    files = [published(server, f"photos/{name} 1.jpg", name.encode()) for name in ("kept", "lost", "damaged")]
    assert assemble(files, tmp_path, github=server.url) == []
    (tmp_path / files[1].name).unlink()
    (tmp_path / files[2].name).write_text("other bytes")
    server.asked.clear()
    assert assemble(files, tmp_path, github=server.url) == []
    assert len(server.asked) == 2
    assert [(tmp_path / file.name).read_text() for file in files] == ["kept", "lost", "damaged"]


def test_a_file_that_is_gone_changed_or_cut_short_is_named_and_not_kept(server, tmp_path):
    files = [published(server, name, b"content") for name in ("gone", "changed", "cut", "good")]
    del server.pages["/owner/project/raw/abc/data/gone"]
    server.pages["/owner/project/raw/abc/data/changed"] = b"other"
    server.breaks_off.add("/owner/project/raw/abc/data/cut")
    gone, changed, cut, made = assemble([*files, listed_files()[-1]], tmp_path, github=server.url)
    assert gone.startswith("gone could not be had from github:owner/project: HTTP Error 404")
    assert changed.startswith("changed from github:owner/project does not have its checksum")
    assert cut.startswith("cut could not be had")
    assert "waits for them" in made
    assert [path.name for path in tmp_path.iterdir()] == ["good"]


def test_every_model_photo_and_clip_of_the_corpus_is_listed_with_its_checksum():
    corpus("images")
    files = listed_files()
    present = {
        str(path.relative_to(CORPUS))
        for folder in ("images", "video", "samples", "onnx", "tflite", "detectors")
        for path in (CORPUS / folder).rglob("*.*")
        if path.suffix != ".tsv"
    }
    assert present <= {file.name for file in files}
    assert [
        file.name for file in files if not (file.licence and file.is_intact(corpus(file.name).read_bytes()))
    ] == []


@pytest.mark.system
def test_the_whole_corpus_is_assembled_and_its_detectors_find_the_same(server, tmp_path):
    for module in ("ai_edge_litert", "cv2", "onnx", "onnxruntime"):
        pytest.importorskip(module)
    files, wheels = listed_files(), {}
    for file in (file for file in files if file.source != MADE):
        (site, project), data = file.source.split(":"), corpus(file.name).read_bytes()
        if site == "pypi":
            wheels.setdefault((project, file.revision), {})[file.path] = data
        elif "*" in file.path:
            names = np.loadtxt(corpus("samples/kws01/y_labels.csv"), str, delimiter=",", usecols=0)
            for name, sample in zip(names, np.frombuffer(data, "B").reshape(len(names), -1), strict=True):
                server.pages[f"/{project}/raw/{file.revision}/datasets/kws01/{name}"] = sample.tobytes()
        else:
            server.pages[f"/{project}/raw/{file.revision}/{file.path}"] = data
    for (package, version), members in wheels.items():
        publish_wheel(server, package, version, members)

    assert assemble(files, tmp_path, github=server.url) == []

    assert all((tmp_path / file.name).stat().st_size for file in files)
    pixels = np.asarray(Image.open(corpus("images/cat.bmp")).resize((32, 32)), np.int16)[None]
    for path, x in (
        ("tflite/mlperf_resnet8_cifar10_int8.tflite", np.int8(pixels - 128)),
        ("tflite/derived_mlperf_resnet8_cifar10_int16x8.tflite", pixels * 128),
    ):
        assert reference((tmp_path / path).read_bytes(), [x])[0].argmax() == CIFAR_CAT
    made = expected.rows(tmp_path / expected.TABLE)
    for ours, known in zip(made, expected.rows(corpus(expected.TABLE)), strict=True):
        assert (ours["model"], ours["image"]) == (known["model"], known["image"])
        found = [{"label": None} | each for each in ours["found"]]
        expected.assert_matches(found, known["found"], corpus(known["image"]))
