"""What the corpus consists of, as files.tsv lists it."""

import csv
import hashlib
from dataclasses import dataclass
from pathlib import Path

MADE = "made"


@dataclass(frozen=True)
class File:
    name: str
    """Its path in the corpus."""
    licence: str
    source: str
    """`github:OWNER/REPOSITORY`, `pypi:PACKAGE`, or `made` for a file that a recipe makes from earlier ones."""
    revision: str
    """The commit, or the package's version."""
    path: str
    """Its path in the repository or in the wheel."""
    sha256: str
    """Empty for a file that is made, since its bytes depend on the releases of the tools."""

    def is_intact(self, data):
        return self.source == MADE or hashlib.sha256(data).hexdigest() == self.sha256


def listed_files():
    with Path(__file__).with_name("files.tsv").open(encoding="utf-8") as table:
        return [File(**row) for row in csv.DictReader(table, delimiter="\t", restval="")]
