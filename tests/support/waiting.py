import time


def wait_until(condition, timeout=60):
    """The condition's first true value. The timeout is generous: it only ends a test that has failed."""
    deadline = time.monotonic() + timeout
    pause = 0.001
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return value
