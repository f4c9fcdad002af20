"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest

from tensord_daemon import config
from tests.corpus.listing import listed_files
from tests.corpus.publishers import GITHUB
from tests.support import needs

PAGES = [needs.ROOT / "README.md", needs.ROOT / "CHANGELOG.md", *sorted(needs.ROOT.glob("docs/**/*.md"))]
PAGES_WITH_CAMERAS = ("docs/guide/cameras.md", "docs/reference/cameras.md")
"""Their examples need a daemon with the page's own configuration."""


def name(page):
    return str(page.relative_to(needs.ROOT))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=name)


def downloads():
    """From each name under which the manual saves a download, to the file of the corpus that has that address."""
    published = {
        f"{GITHUB}/{file.source.removeprefix('github:')}/raw/{file.revision}/{file.path}": file.name
        for file in listed_files()
    }
    return {
        saved_as: published[address]
        for page in PAGES
        for saved_as, address in re.findall(r"^curl -fLo (\S+) (\S+)", page.read_text(), re.MULTILINE)
    }


@pytest.fixture
def folder(tmp_path):
    """A reader's working folder, with the manual's downloads and the corpus files that its examples name."""
    for kind in ("tflite", "onnx", "images", "labels", "video"):
        for path in needs.corpus(kind).iterdir():
            (tmp_path / path.name).symlink_to(path)
    for saved_as, original in downloads().items():
        (tmp_path / saved_as).unlink(missing_ok=True)
        (tmp_path / saved_as).symlink_to(needs.corpus(original))
    return tmp_path


@pytest.fixture
def page_daemon(page, folder, shared_daemon, start_daemon):
    if name(page) not in PAGES_WITH_CAMERAS:
        return shared_daemon
    pytest.importorskip("av")
    return start_daemon(re.sub(r'"(?=[\w.-]+\.(tflite|mp4)")', f'"{folder}/', blocks(page, "toml")[0]))


def test_each_download_has_the_address_of_a_file_of_the_corpus():
    assert downloads()["yolo11n.tflite"] == "detectors/yolo11n_416_int8.tflite"


@pages_with("python")
@pytest.mark.system
def test_the_python_examples_run(page, page_daemon, folder):
    for runtime in ("ai_edge_litert", "onnxruntime"):
        pytest.importorskip(runtime)
    script = folder / "examples.py"
    script.write_text("\n".join(blocks(page, "python")))
    result = subprocess.run(
        [sys.executable, script], cwd=folder, env=page_daemon.env, capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stderr


def made_brief(words):
    """A command of the guide, with a clip in the place of each camera, and with an early end."""
    words = ["people.mp4" if word.startswith(("/dev/video", "rtsp://")) else word for word in words]
    endings = {"run": ["--frames", "2"], "watch": ["--count", "1"], "bench": ["--seconds", "0.1"]}
    return words if "pets.jpg" in words else words + endings.get(words[0], [])


@pytest.mark.system
@pytest.mark.parametrize(
    "page",
    [needs.ROOT / each for each in ("README.md", "docs/guide/getting-started.md", "docs/guide/cameras.md")],
    ids=name,
)
def test_the_commands_run(page, page_daemon, folder):
    pytest.importorskip("av")
    lines = re.findall(r"^tensord (?!serve)(.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    assert lines
    printed = ""
    for line in lines:
        result = page_daemon.cli(*made_brief(shlex.split(line, comments=True)), cwd=folder)
        assert result.returncode == 0, result.stderr
        assert result.stdout, line
        printed += result.stdout
    for shown in blocks(page, "text"):
        assert shown in printed


def test_the_index_lists_every_page():
    index = needs.ROOT / "docs/README.md"
    listed = {
        (index.parent / target).resolve() for target in re.findall(r"\]\(([\w./-]+)\)", index.read_text())
    }
    assert set(PAGES) - listed == {needs.ROOT / "README.md", index}


@pages_with("toml")
def test_the_configurations_are_valid(page, tmp_path):
    for block in blocks(page, "toml"):
        if not block.startswith(("[project", "[build-system")):
            (tmp_path / "tensord.toml").write_text(block)
            assert config.load(tmp_path / "tensord.toml") != config.Config()


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ], anchor
