"""The log of inspections: one order for all lines and all writers, with each image in it once."""

from collections.abc import Sequence

from normalworld.messages import Decision
from normalworld.store import rows
from normalworld.store.disk import Disk
from normalworld.store.log import Log


class Inspections:
    def __init__(self, disk: Disk) -> None:
        self.log = Log(disk, disk.inspections, rows.encode, rows.decode)

    def stored(self, keys: Sequence[str]) -> dict[str, Decision]:
        """The decisions already stored under any of `keys`, marked as replayed. Never waits for `append`."""
        return self.log.stored(keys)

    def append(self, decisions: Sequence[Decision]) -> list[Decision]:
        """Make the decisions durable, and return for each, in order, the one that the store holds.

        Where an image was stored before, or comes earlier in this batch, that is the first decision on it,
        marked as replayed.
        """
        keys = [decision.key for decision in decisions]
        fresh: dict[str, Decision] = {}
        for key, decision in zip(keys, decisions, strict=True):
            fresh.setdefault(key, decision)
        held = self.log.append(fresh)
        answers = []
        for key in keys:
            if key in held:
                answers.append(held[key].model_copy(update={"replayed": True}))
            else:
                held[key] = fresh[key]
                answers.append(fresh[key])
        return answers
