"""Where each fetched image stands: waiting for the worker, left in the topic for later, in hand, or done.

Lines share partitions, so one line's backlog lies in front of the others' images. When the worker cannot keep
up, reading goes on regardless: a line that holds its share of the memory has only its offsets noted, and its
pictures are fetched a second time when their turn nears.
"""

import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from normalworld.transport.base import Delivery, Place
from normalworld.transport.bookmark import Bookmark
from normalworld.transport.turns import Turns, lane_of

# The lanes share this much. One that comes late may find it taken, so twice this is the limit.
_AHEAD_BYTES = 32 * 2**20
# A worker that takes less than this to get through it is about as fast as reading ahead would be.
_SLOW_SECONDS = 0.5
# An offset costs 40 bytes.
_MOST_LEFT = 500_000
_MOST_LANES_LEFT = 100


@dataclass
class _Partition:
    # What its last owner had done.
    inherited: Bookmark
    # The first offset not yet read.
    next: int
    # The lane of each image that waits or is in hand, by offset.
    open: dict[int, int] = field(default_factory=dict)
    in_hand: set[int] = field(default_factory=set)


class Ledger:
    """Shared by the two threads that fetch, the one that polls and the one that commits."""

    def __init__(self) -> None:
        self._partitions: dict[Place, _Partition] = {}
        self._waiting = Turns()
        # By lane and partition, the offsets of the images that were left in the topic.
        self._left: dict[int, dict[Place, deque[int]]] = {}
        self._releasing = False
        self._closed = False
        lock = threading.Lock()
        self._changed = threading.Condition(lock)
        self._hungry = threading.Condition(lock)

    def begin(self, place: Place, bookmark: Bookmark) -> None:
        """Take on a partition, or start it afresh."""
        with self._changed:
            self._partitions[place] = _Partition(bookmark, bookmark.offset)
            for lane in list(self._left):
                self._forget(lane, place)

    def positions(self) -> dict[Place, int]:
        """By partition, the first offset not yet read."""
        with self._changed:
            return {place: partition.next for place, partition in self._partitions.items()}

    def unfinished(self) -> int:
        with self._changed:
            return self._count_left() + sum(len(each.open) for each in self._partitions.values())

    def wait_for_room(self, timeout: float) -> bool:
        """Whether to read on."""
        with self._changed:
            return self._changed.wait_for(self._has_room, timeout)

    def add(self, place: Place, deliveries: Sequence[Delivery], end: int) -> None:
        """Take in all that a partition holds from its position to `end`."""
        with self._changed:
            partition, crowded = self._partitions[place], self._is_stuck()
            for delivery in deliveries:
                lane = lane_of(delivery)
                if partition.inherited.is_done(lane, delivery.offset):
                    continue
                if lane in self._left or (
                    crowded and len(self._left) < _MOST_LANES_LEFT and not self._is_short(lane)
                ):
                    self._left.setdefault(lane, {}).setdefault(place, deque()).append(delivery.offset)
                else:
                    self._admit(lane, delivery)
            partition.next = end
            self._notify()

    def wanted(self, timeout: float) -> tuple[int, dict[Place, int]] | None:
        """A lane that is running short, and where its oldest images were left."""
        with self._hungry:
            if not self._hungry.wait_for(self._hungry_lanes, timeout):
                return None
            lane = min(self._hungry_lanes(), key=lambda lane: self._waiting.loads[lane])
            self._left[lane] = self._left.pop(lane)  # Of lanes that are equally short, it is now the last.
            return lane, {place: offsets[0] for place, offsets in self._left[lane].items()}

    def refill(self, wanted: int, place: Place, span: range, found: Mapping[int, Delivery]) -> int:
        """Take in all that a partition still holds in `span`. Returns how many images it no longer has."""
        lost = 0
        with self._changed:
            for lane in [] if self._releasing else list(self._left):
                offsets = self._left[lane].get(place)
                while offsets and offsets[0] in span and (lane == wanted or self._is_short(lane)):
                    if delivery := found.get(offsets.popleft()):
                        self._admit(lane, delivery)
                    else:
                        lost += 1
                if not offsets:
                    self._forget(lane, place)
            self._notify()
        return lost

    def take(self, limit: int, timeout: float) -> list[Delivery]:
        with self._changed:
            if not self._changed.wait_for(lambda: limit and self._waiting.load, timeout):
                return []
            deliveries = self._waiting.take(limit)
            for delivery in deliveries:
                self._partitions[delivery.place].in_hand.add(delivery.offset)
            self._notify()
            return deliveries

    def finish(self, deliveries: Sequence[Delivery]) -> None:
        """Mark deliveries as done. One from before the last `release` counts only if it was taken again."""
        with self._changed:
            for delivery in deliveries:
                partition = self._partitions.get(delivery.place)
                if partition and delivery.offset in partition.in_hand:
                    partition.in_hand.remove(delivery.offset)
                    partition.open.pop(delivery.offset, None)
            if self._releasing:
                self._changed.notify_all()

    def bookmarks(self) -> dict[Place, Bookmark]:
        with self._changed:
            return self._bookmarks()

    def release(self, timeout: float) -> dict[Place, Bookmark]:
        """Give up every partition, after waiting for the images in hand. Returns `bookmarks`."""
        with self._changed:
            self._waiting, self._releasing = Turns(), True
            self._changed.wait_for(
                lambda: self._closed or not any(each.in_hand for each in self._partitions.values()), timeout
            )
            bookmarks = self._bookmarks()
            self._partitions, self._left, self._releasing = {}, {}, False
            return bookmarks

    def close(self) -> None:
        """The worker will finish nothing more, so no `release` waits for it."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _admit(self, lane: int, delivery: Delivery) -> None:
        self._waiting.put(lane, delivery)
        self._partitions[delivery.place].open[delivery.offset] = lane

    def _forget(self, lane: int, place: Place) -> None:
        self._left[lane].pop(place, None)
        if not self._left[lane]:
            del self._left[lane]

    def _notify(self) -> None:
        self._changed.notify_all()
        if self._left:
            self._hungry.notify()

    def _count_left(self) -> int:
        return sum(len(offsets) for places in self._left.values() for offsets in places.values())

    def _has_room(self) -> bool:
        if self._waiting.load >= 2 * _AHEAD_BYTES or self._count_left() >= _MOST_LEFT:
            return False
        return self._waiting.load < _AHEAD_BYTES or self._is_stuck()

    def _is_stuck(self) -> bool:
        if self._waiting.load < _AHEAD_BYTES:
            return False
        oldest = min(queue[0].fetched for queue in self._waiting.lanes.values())
        return bool(self._left) or time.monotonic() - oldest > _SLOW_SECONDS

    def _is_short(self, lane: int) -> bool:
        return self._waiting.loads[lane] * max(len(self._waiting.lanes), len(self._left)) < _AHEAD_BYTES

    def _hungry_lanes(self) -> list[int]:
        if self._releasing or self._waiting.load >= 2 * _AHEAD_BYTES:
            return []
        return [lane for lane in self._left if self._is_short(lane)]

    def _bookmarks(self) -> dict[Place, Bookmark]:
        bookmarks = {}
        for place, partition in self._partitions.items():
            inherited = partition.inherited
            firsts = [(max(offset, partition.next), lane) for lane, offset in inherited.behind.items()]
            firsts += [(places[place][0], lane) for lane, places in self._left.items() if place in places]
            firsts += partition.open.items()
            behind = {lane: offset for offset, lane in sorted(firsts, reverse=True)}
            bookmarks[place] = Bookmark.of(max(partition.next, inherited.through), behind)
        return bookmarks
