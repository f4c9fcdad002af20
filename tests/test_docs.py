"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tensord_daemon import config
from tests.support import needs

PAGES = [needs.ROOT / "README.md", *sorted(needs.ROOT.glob("docs/**/*.md"))]


def name(page):
    return str(page.relative_to(needs.ROOT))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=name)


@pages_with("python")
def test_the_python_examples_run(page, shared_daemon, start_daemon, tmp_path):
    for runtime in ("ai_edge_litert", "onnxruntime"):
        pytest.importorskip(runtime)
    for folder in ("tflite", "onnx", "images", "labels", "video"):
        for path in needs.corpus(folder).iterdir():
            (tmp_path / path.name).symlink_to(path)
    daemon = shared_daemon
    if name(page) == "docs/guide/cameras.md":
        pytest.importorskip("av")
        configuration = re.sub(r'"(?=[\w.-]+\.(tflite|mp4)")', f'"{tmp_path}/', blocks(page, "toml")[0])
        daemon = start_daemon(configuration)
    script = tmp_path / "examples.py"
    script.write_text("\n".join(blocks(page, "python")))
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=daemon.env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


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
