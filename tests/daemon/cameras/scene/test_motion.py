import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensord_daemon.cameras.scene.motion import REFRESH_SECONDS, MotionGate
from tensord_native.frames import coarsen

SCENE = np.random.default_rng(0).integers(40, 200, (45, 80)).repeat(16, 0).repeat(16, 1)


def picture(seed=0, *, brighter=0, object_at=None):
    """720p, with the noise of a sensor at dusk."""
    pixels = SCENE + brighter + np.random.default_rng(seed).integers(-12, 13, SCENE.shape)
    if object_at:
        x, y = object_at
        pixels[y : y + 24, x : x + 12] = 255
    return pixels.astype(np.uint8)


@given(st.integers(1, 20), st.integers(0, 70), st.integers(0, 2500), st.sampled_from([1, 2, 3, -1]))
def test_cells_are_the_means_of_their_sampled_rows(side, height, width, step):
    luma = np.random.default_rng(width).integers(0, 256, (height, width * abs(step)), np.uint8)[::-1, ::step]
    rows, columns, samples = height // side, width // side, min(side, 4)
    squares = luma[: rows * side, : columns * side].reshape(rows, side, columns, side)
    means = squares[:, np.arange(samples) * side // samples].mean(axis=(1, 3))
    assert coarsen(luma, side) == pytest.approx(means, abs=0.501)


def test_noise_is_no_motion_and_a_small_object_is():
    gate = MotionGate()
    assert [gate.admits(picture(seed), seed / 5) for seed in range(4)] == [True, False, False, False]
    assert gate.admits(picture(object_at=(603, 301)), 1)
    assert not gate.admits(picture(1, object_at=(603, 301)), 2)


def test_a_slow_change_adds_up():
    gate = MotionGate()
    assert sum(gate.admits(picture(brighter=4 * step), step) for step in range(7)) == 3


def test_a_still_scene_is_looked_at_now_and_then_or_on_demand_or_at_another_size():
    gate, still = MotionGate(), picture()
    assert [gate.admits(still, time) for time in (0, REFRESH_SECONDS - 1, REFRESH_SECONDS)] == [
        True,
        False,
        True,
    ]
    assert gate.admits(still, REFRESH_SECONDS, anyway=True)
    assert gate.admits(still[:3, :2], REFRESH_SECONDS)


def test_nothing_counts_where_the_camera_is_told_not_to_look():
    gate = MotionGate(ignore=[[(0, 0), (0.3, 0), (0.3, 0.1), (0, 0.1)]], crop=(0, 0, 0.5, 1))
    places = [None, (100, 20), (900, 300), (100, 300)]
    assert [gate.admits(picture(object_at=place), 0) for place in places] == [True, False, False, True]
