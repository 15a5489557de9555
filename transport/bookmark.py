"""How far a partition is done, when some of its lines are ahead of others."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# Their text must fit in a commit's metadata, for which brokers allow 4,096 characters by default.
_MOST_LANES = 100
_NUMBER = "[0-9]{1,19}"
_TEXT = re.compile(rf"normalworld-1 ({_NUMBER})((?: {_NUMBER}:{_NUMBER})*)")


class Bookmark(NamedTuple):
    """Every image before `through` is done, but for those of each lane in `behind` from its offset on."""

    through: int
    behind: Mapping[int, int]

    @classmethod
    def of(cls, through: int, behind: Mapping[int, int]) -> Bookmark:
        """With too many lanes, it claims less than is done."""
        offsets = sorted(behind.values())
        through = min([through, *offsets[_MOST_LANES:]])
        return cls(through, {lane: offset for lane, offset in behind.items() if offset < through})

    @classmethod
    def read(cls, offset: int, metadata: str | None) -> Bookmark:
        """From a commit. Metadata that is not ours, or that belongs to another offset, claims nothing."""
        if match := _TEXT.fullmatch(metadata or ""):
            pairs = (pair.split(":") for pair in match[2].split())
            bookmark = cls(int(match[1]), {int(lane): int(first) for lane, first in pairs})
            if bookmark.offset == offset:
                return bookmark
        return cls(offset, {})

    @property
    def offset(self) -> int:
        """The offset to commit: everything before it is done."""
        return min([self.through, *self.behind.values()])

    @property
    def metadata(self) -> str:
        pairs = (f" {lane}:{offset}" for lane, offset in sorted(self.behind.items()))
        return f"normalworld-1 {self.through}{''.join(pairs)}" if self.behind else ""

    def is_done(self, lane: int, offset: int) -> bool:
        return offset < self.behind.get(lane, self.through)
