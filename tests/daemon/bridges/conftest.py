import contextlib

import pytest

from tests.support.bridges import Bridge


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


@pytest.fixture
def start_bridge(stack):
    return lambda *arguments, **keywords: stack.enter_context(Bridge(*arguments, **keywords))
