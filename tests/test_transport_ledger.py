"""The ledger against a partition in a list: lines take turns, and a commit never skips unfinished work."""

import random

import pytest
from transport_support import NOON

from normalworld.messages import Image
from normalworld.transport import ledger
from normalworld.transport.base import Delivery
from normalworld.transport.bookmark import Bookmark

PLACE = "images", 0


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(ledger, "_AHEAD_BYTES", 8 * 2**15)
    monkeypatch.setattr(ledger, "_SLOW_SECONDS", -1)


class Owner:
    """Does what the fetching threads do, one step at a time."""

    def __init__(self, lines, bookmark=Bookmark(0, {})):  # noqa: B008
        self.log = [Delivery(Image(line, str(n), b""), NOON, 0, n, "images") for n, line in enumerate(lines)]
        self.ledger = ledger.Ledger()
        self.ledger.begin(PLACE, Bookmark.read(bookmark.offset, bookmark.metadata))

    def fetch(self):
        start = self.ledger.positions()[PLACE]
        if (found := self.log[start : start + 3]) and self.ledger.wait_for_room(0):
            self.ledger.add(PLACE, found, start + len(found))

    def refetch(self, deleted=0):
        if not (wanted := self.ledger.wanted(0)):
            return 0
        span = range(wanted[1][PLACE], max(wanted[1][PLACE], deleted) + 3)
        found = {each.offset: each for each in self.log[max(span.start, deleted) : span.stop]}
        return self.ledger.refill(wanted[0], PLACE, span, found)


def test_a_line_passes_anothers_backlog_which_stays_in_the_topic_and_is_counted_if_it_is_deleted():
    owner = Owner(["busy"] * 300 + ["quiet"])
    for _ in range(101):
        owner.fetch()
    held = owner.ledger.take(1000, 0)
    assert (held[1].image.line, len(held), owner.ledger.unfinished()) == ("quiet", 10, 301)
    owner.ledger.finish(held)
    assert owner.refetch(deleted=200) == 200 - 9
    assert owner.ledger.bookmarks()[PLACE].offset == 200


@pytest.mark.parametrize("seed", range(30))
def test_through_any_handovers_every_image_is_finished_and_none_twice(seed):
    rng = random.Random(seed)
    lines = rng.choices("abcd", [20, 5, 2, 1], k=300)
    owner, in_hand, finished = Owner(lines), [], []
    for _ in range(20_000):
        step = rng.random()
        if step < 0.4:
            owner.fetch()
        elif step < 0.6:
            owner.refetch()
        elif step < 0.8:
            in_hand += owner.ledger.take(2, 0)
        elif step < 0.99:
            owner.ledger.finish(in_hand[:3])
            finished, in_hand = finished + [each.offset for each in in_hand[:3]], in_hand[3:]
        else:
            owner, in_hand = Owner(lines, owner.ledger.release(0)[PLACE]), []
        if owner.ledger.bookmarks()[PLACE].offset == 300:
            break
    assert sorted(finished) == list(range(300))


def test_a_bookmark_of_many_lanes_fits_a_commit_and_claims_no_more_than_is_done():
    behind = {2**32 - lane: 10**18 + lane for lane in range(1, 500)}
    bookmark = Bookmark.of(2 * 10**18, behind)
    assert len(bookmark.metadata) <= 4096
    assert Bookmark.read(10**18 + 1, bookmark.metadata) == bookmark
    assert not any(bookmark.is_done(lane, offset) for lane, offset in behind.items())


@pytest.mark.parametrize("metadata", [None, "", "another client's", "normalworld-1 90 7:50"])
def test_metadata_that_does_not_belong_to_the_offset_claims_nothing(metadata):
    assert Bookmark.read(10, metadata) == Bookmark(10, {})
