"""The log of inspections: one order for all lines and all writers, with each image in it once."""

import os
from collections.abc import Mapping, Sequence

from normalworld.messages import Decision
from normalworld.store import rows
from normalworld.store.compaction import Compactor, commit_label
from normalworld.store.disk import Disk, exists, store_errors, sync, write_synced
from normalworld.store.index import KeyIndex
from normalworld.store.spans import Span


class Inspections:
    """Writers take no locks, so one that is paused blocks nobody. Safe to share between threads."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._index = KeyIndex(disk.inspections)
        self._compactor = Compactor(disk)

    @store_errors()
    def stored(self, keys: Sequence[str]) -> dict[str, Decision]:
        """The decisions already stored under any of `keys`, marked as replayed. Never waits for `append`."""
        found, _ = self._index.find(keys)
        if found:
            # Their writer may have died between linking its file and syncing the folder.
            sync(self._disk.inspections)
        return found

    @store_errors()
    def append(self, decisions: Sequence[Decision]) -> list[Decision]:
        """Make the decisions durable, and return for each, in order, the one that the store holds.

        Where an image was stored before, or comes earlier in this batch, that is the first decision on it,
        marked as replayed.
        """
        if not decisions:
            return []
        self._disk.prepare()
        keys = [decision.key for decision in decisions]
        fresh: dict[str, Decision] = {}
        for key, decision in zip(keys, decisions, strict=True):
            fresh.setdefault(key, decision)

        held: dict[str, Decision] = {}
        while True:
            found, next_commit = self._index.find(fresh)
            held |= found
            fresh = {key: decision for key, decision in fresh.items() if key not in found}
            if not fresh or self._commit(fresh, next_commit):
                break
        sync(self._disk.inspections)
        self._compactor.wake()

        answers = []
        for key in keys:
            if key in fresh:
                held[key] = fresh.pop(key)
                answers.append(held[key])
            else:
                answers.append(held[key].model_copy(update={"replayed": True}))
        return answers

    def close(self) -> None:
        """Finish the merges that are due, and stop the thread that makes them."""
        self._compactor.close()

    def _commit(self, fresh: Mapping[str, Decision], earliest: int) -> bool:
        """Publish the rows under the next free number, unless the log has moved on in a way that matters.

        The draft exists before the number is checked, and compaction removes such a draft before it deletes
        a file of that number. So a writer that is paused for any time cannot take a number a second time.
        """
        with self._disk.draft(commit_label(earliest)) as draft:
            write_synced(draft, rows.encode(fresh))
            while True:
                found, number = self._index.find(fresh)
                if found:
                    return False
                try:
                    os.link(draft, self._disk.inspections / Span(number, number).name)
                except FileExistsError:
                    continue
                except FileNotFoundError:
                    if exists(draft):
                        raise
                    return False
                self._index.note(number, fresh)
                return True
