"""What waits for a camera's thread while that is busy, or is still opening its models."""

import itertools

from tensord_daemon.cameras.process.ring import Ring
from tensord_daemon.cameras.process.shots import Inbox, Interruption, Moment, Shot
from tensord_shm.protocol.frames import FrameLayout

LAYOUT = FrameLayout.create(8, 8, "gray")


def picture(number):
    return Shot(Moment(number, number, number, number), LAYOUT, Ring())


def test_the_newest_picture_is_never_lost_and_no_interruption_goes_unnoticed():
    for are_pictures in itertools.product([True, False], repeat=7):
        given = [picture(n) if is_one else Interruption(OSError(n)) for n, is_one in enumerate(are_pictures)]
        inbox, taken = Inbox(), []
        for item in given:
            inbox.put(item)
        while given[-1] not in taken:
            taken.append(inbox.take())

        places = list(map(given.index, taken))
        pictures = [place for place in places if are_pictures[place]]
        assert places == sorted(places) and len(places) <= 3
        assert pictures[-1:] == [place for place, is_one in enumerate(are_pictures) if is_one][-1:]
        assert len(pictures) + inbox.overtaken == sum(are_pictures)
        for before, place in itertools.pairwise([-1, *places]):
            assert not are_pictures[place] or all(are_pictures[before + 1 : place])
