import pytest

from tensord_native import engine
from tests.support.drivers import open_driver


@pytest.fixture(params=engine.instruction_sets())
def each_driver(request):
    """The driver, once for each instruction set of this CPU."""
    return open_driver("native", options={"instruction_set": request.param})


@pytest.fixture
def driver():
    return open_driver("native")
