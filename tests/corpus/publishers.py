"""Downloads a file from where its publisher put it."""

import csv
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from urllib.parse import quote
from urllib.request import urlopen

GITHUB = "https://github.com"
_KEYWORD_LABELS = "samples/kws01/y_labels.csv"


class Publishers:
    def __init__(self, corpus, scratch, github=GITHUB):
        self._corpus, self._scratch, self._github = corpus, scratch, github

    def download(self, file):
        site, _, project = file.source.partition(":")
        if site == "pypi":
            with zipfile.ZipFile(self._wheel(project, file.revision)) as wheel:
                return wheel.read(file.path)
        if "*" in file.path:
            return self._keyword_samples(project, file)
        return self._from_github(project, file.revision, file.path)

    def _from_github(self, repository, commit, path):
        # This address also leads to the content of a file that is kept in Git LFS.
        with urlopen(f"{self._github}/{repository}/raw/{commit}/{quote(path)}", timeout=60) as response:
            return response.read()

    def _keyword_samples(self, repository, file):
        """MLPerf Tiny publishes a thousand small files. The corpus has them as one, in the order of their labels."""
        with (self._corpus / _KEYWORD_LABELS).open() as labels:
            paths = [str(PurePosixPath(file.path).with_name(row[0])) for row in csv.reader(labels)]
        with ThreadPoolExecutor(4) as pool:
            return b"".join(pool.map(lambda path: self._from_github(repository, file.revision, path), paths))

    def _wheel(self, package, version):
        """Only data is taken from it, so one platform's wheel does for every machine. Nothing in it is run."""
        folder = Path(self._scratch, package)
        if not any(folder.glob("*.whl")):
            pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "download"]
            choice = ["--only-binary=:all:", "--platform=manylinux_2_28_x86_64", "--python-version=3.11"]
            subprocess.run(
                [*pip, *choice, "--no-deps", "--dest", folder, f"{package}=={version}"], check=True
            )
        return next(folder.glob("*.whl"))
