"""What the soak holds against the guarantee: during the run, and at its end."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from normalworld.errors import NormalworldError
from normalworld.messages import Decision
from normalworld.store.store import Store
from normalworld.transport.base import Reader

_COMPARED = ("line", "content_hash", "verdict", "score", "threshold", "model_version", "reason", "decided_at")
_COUNTS = "SELECT count(*) AS rows, count(DISTINCT image_id) AS images FROM inspections"


class Witness:
    """Reads the decisions as a gate would, and queries the store meanwhile."""

    def __init__(self, store: Store, reader: Reader) -> None:
        self.decisions = self.queries = 0
        self._store = store
        self._reader = reader
        self._said: dict[str, set[tuple[Any, ...]]] = defaultdict(set)
        self._findings: Counter[str] = Counter()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def audit(self, sent: Mapping[str, str | None], published: int) -> Counter[str]:
        """How often each promise was broken. `sent` has the cause of the error that each image must get."""
        self.stop()
        while self.decisions < published:
            self._hear(self._reader.poll(1))
        rows = defaultdict(list)
        for row in self._store.query(f"SELECT image_id, {', '.join(_COMPARED)} FROM inspections").to_pylist():
            rows[row["image_id"]].append(row)
        found = self._findings + Counter({"row for no picture": len(rows.keys() - sent.keys())})
        for image_id, cause in sent.items():
            stored, said = rows[image_id], self._said[image_id]
            told = {tuple(row[name] for name in _COMPARED) for row in stored}
            found += Counter(
                {
                    "picture with no row": not stored,
                    "picture with several rows": len(stored) > 1,
                    "picture with no decision": not said,
                    "decisions that disagree": len(said) > 1,
                    "decision that disagrees with its row": bool(stored and said - told),
                    "wrong verdict": not all(_is_right(row, cause) for row in stored),
                }
            )
        return found

    def _hear(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            self.decisions += 1
            self._said[decision.image_id].add(tuple(getattr(decision, name) for name in _COMPARED))

    def _run(self) -> None:
        before = 0
        while not self._stop.wait(0.5):
            try:
                self._hear(self._reader.poll(0))
                (counts,) = self._store.query(_COUNTS).to_pylist()
            except NormalworldError as error:
                self._findings[f"query that failed: {error}"] += 1
                continue
            self.queries += 1
            self._findings["query that saw a row twice"] += counts["rows"] > counts["images"]
            # Whatever the gate has heard of was stored first.
            self._findings["query that missed a row"] += counts["images"] < max(before, len(self._said))
            before = counts["images"]


def _is_right(row: Mapping[str, Any], cause: str | None) -> bool:
    if cause or row["score"] is None:
        return bool(cause and row["verdict"] == "error" and cause in row["reason"])
    return bool(row["verdict"] == ("accept" if row["score"] <= row["threshold"] else "reject"))
