"""Brings a folder to the state that the listing describes."""

import http.client
import subprocess
import tempfile

from tests.corpus.listing import MADE
from tests.corpus.publishers import GITHUB, Publishers


def assemble(files, folder, *, github=GITHUB):
    """Gets what is missing or damaged, and returns a sentence for each file that it could not get.

    A file takes its name only when it is whole and verified, so an interrupted call is simply repeated.
    """
    problems = []
    with tempfile.TemporaryDirectory() as scratch:
        publishers = Publishers(folder, scratch, github)
        for file in files:
            path = folder / file.name
            if path.exists() and file.is_intact(path.read_bytes()):
                continue
            if file.source == MADE and problems:
                problems.append(f"{file.name} is made from the other files, and waits for them")
                continue
            print(file.name, flush=True)
            try:
                data = _make(file, folder) if file.source == MADE else publishers.download(file)
            except (OSError, KeyError, http.client.HTTPException, subprocess.CalledProcessError) as error:
                problems.append(f"{file.name} could not be had from {file.source}: {error}")
                continue
            if file.is_intact(data):
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = path.with_name(f".{path.name}.partial")
                partial.write_bytes(data)
                partial.replace(path)
            else:
                problems.append(
                    f"{file.name} from {file.source} does not have its checksum, and was not kept"
                )
    return problems


def _make(file, folder):
    from tests.corpus.recipes import RECIPES  # Only these need the runtimes.

    return RECIPES[file.name](folder)
