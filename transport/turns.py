"""A queue of images in which the lines take turns."""

import zlib
from collections import Counter, OrderedDict, deque

from normalworld.transport.base import Delivery

# What a small picture, or one sent by reference, counts as. It bounds their number.
_LEAST_BYTES = 32 * 2**10


def lane_of(delivery: Delivery) -> int:
    """A number for the image's line, or else its camera or topic. Two that share one only share turns."""
    image = delivery.image
    name = image.line or image.tags.get("camera") or delivery.topic or ""
    return zlib.crc32(name.encode(errors="surrogatepass"))


def _weight(delivery: Delivery) -> int:
    return max(len(delivery.image.data), _LEAST_BYTES)


class Turns:
    """Each lane's images leave in the order they came. Its owner holds the lock."""

    def __init__(self) -> None:
        self.lanes: OrderedDict[int, deque[Delivery]] = OrderedDict()
        # In bytes, by lane and in all.
        self.loads: Counter[int] = Counter()
        self.load = 0

    def put(self, lane: int, delivery: Delivery) -> None:
        self.lanes.setdefault(lane, deque()).append(delivery)
        self.loads[lane] += _weight(delivery)
        self.load += _weight(delivery)

    def take(self, limit: int) -> list[Delivery]:
        taken: list[Delivery] = []
        while self.lanes and len(taken) < limit:
            lane, queue = next(iter(self.lanes.items()))
            taken.append(delivery := queue.popleft())
            self.loads[lane] -= _weight(delivery)
            self.load -= _weight(delivery)
            if queue:
                self.lanes.move_to_end(lane)
            else:
                del self.lanes[lane], self.loads[lane]
        return taken
