"""`make corpus`: downloads and verifies the models, photos and clips that the tests and benchmarks use."""

import sys

from tests.corpus.assembling import assemble
from tests.corpus.listing import listed_files
from tests.support.needs import CORPUS

if problems := assemble(listed_files(), CORPUS):
    sys.exit("\n".join(problems))
print(
    f"The corpus in {CORPUS} is complete. Mind the licences in tests/corpus/files.tsv before you pass any of it on."
)
