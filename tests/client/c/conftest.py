import os

import pytest

from tests.client.c.library import Library
from tests.client.c.puppet import Puppet
from tests.support import c_library


@pytest.fixture(scope="session")
def c(tmp_path_factory):
    """libtensord in this process. test_installed.py runs these tests again with the variable set."""
    folder = os.environ.get("TENSORD_TEST_LIBRARY_FOLDER") or c_library.build(tmp_path_factory).folder
    return Library(f"{folder}/libtensord.so")


@pytest.fixture
def puppet():
    with Puppet() as made:
        yield made
