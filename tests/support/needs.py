"""What a test may need from the machine. Each function skips, with the reason, when it is missing."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
_BESIDE_THE_CHECKOUT = ROOT.parent / "shared" / "corpus"
CORPUS = Path(
    os.environ.get("TENSORD_CORPUS")
    or (_BESIDE_THE_CHECKOUT if _BESIDE_THE_CHECKOUT.is_dir() else ROOT / "corpus")
)


def corpus(name):
    """The path of a corpus file, such as "images/parrot.jpg"."""
    path = CORPUS / name
    if not path.exists():
        pytest.skip(f"{name} is not in the corpus; `make corpus` downloads it")
    return path


def corpus_names(pattern):
    """Names to parametrize over. Without the corpus, the pattern itself, which `corpus` then skips."""
    return sorted(str(path.relative_to(CORPUS)) for path in CORPUS.glob(pattern)) or [pattern]


def program(name):
    """The path of a system program."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")
