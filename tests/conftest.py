import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

pytest_plugins = ["tests.support.daemon"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # For the tests that import ONNX Runtime as their oracle.

# A shell starts background jobs with SIGINT ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Seeded, so that a failure comes back, and without deadlines, so that a busy machine fails nothing.
settings.register_profile(
    "tensord", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("tensord")
# Hypothesis also draws literals from whichever of our modules are imported, which depends on the order of the tests.
providers.is_local_module_file = lambda path: False


def forbid_skip(report):
    """CI installs everything, so there a skip means that something went untested by accident."""
    if report.skipped and os.environ.get("TENSORD_FORBID_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, which TENSORD_FORBID_SKIPS forbids: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip((yield))
