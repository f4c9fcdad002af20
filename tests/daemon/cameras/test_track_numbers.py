import itertools
import shutil
import time

import pytest

from tensord_daemon.cameras.process.track_numbers import FILE_NAME, TrackNumbers
from tests.support import needs


def test_no_number_comes_twice_on_a_board_that_always_starts_in_1970(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 5.0)
    first, second = TrackNumbers(tmp_path / "state"), TrackNumbers(tmp_path / "state")
    numbers = [next(each) for _ in range(25_000) for each in (first, second)]
    numbers += itertools.islice(TrackNumbers(tmp_path / "state"), 10)
    assert len(set(numbers)) == len(numbers) and min(numbers) == 1


def test_the_clock_covers_for_a_folder_that_is_lost(tmp_path, monkeypatch):
    earlier = list(itertools.islice(TrackNumbers(tmp_path / "one"), 100))
    later = time.time() + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert next(TrackNumbers(tmp_path / "two")) > max(earlier)


def test_a_file_of_version_1_is_followed(tmp_path):
    shutil.copy(needs.ROOT / "tests/daemon/fixtures/track-numbers-1.json", tmp_path / FILE_NAME)
    assert next(TrackNumbers(tmp_path)) == 70_000_000_000_000


@pytest.mark.parametrize("content", ["", '{"version": 2, "next": 5}'])
def test_without_a_usable_file_numbers_are_random_and_the_file_is_left_alone(tmp_path, content):
    (tmp_path / FILE_NAME).write_text(content)
    numbers = {next(TrackNumbers(tmp_path)) for _ in range(5)}
    assert len(numbers) == 5 and all(2**52 <= number < 2**53 for number in numbers)
    assert (tmp_path / FILE_NAME).read_text() == content
