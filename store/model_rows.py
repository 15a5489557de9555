"""The rows of the views on models. A line's digest spares a query the reading of thousands of small files."""

import json
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from normalworld.errors import StoreError
from normalworld.messages import key_of
from normalworld.store import columns
from normalworld.store.disk import Disk, store_errors
from normalworld.store.models import Models
from normalworld.store.notes import Notes

Row = dict[str, Any]


class ModelRows:
    def __init__(self, disk: Disk) -> None:
        self._models = Models(disk)
        self._notes = Notes(disk)

    def versions(self) -> Iterator[Row]:
        for line in self._models.lines():
            live = self._models.live(line)
            for row in self._versions(line):
                yield row | {"live": row["version"] == live}

    def activations(self) -> Iterator[Row]:
        for line in self._models.lines():
            yield from self._activations(line)

    def baselines(self) -> Iterator[Row]:
        for line in self._models.running_lines():
            approved = [row["baseline_version"] for row in self._last_of_baselines(line)]
            for version in sorted(approved):
                for measure, usual in self.card(line, version).get("usual", {}).items():
                    yield {
                        "line": line,
                        "version": version,
                        "in_force": version == approved[-1],
                        "measure": measure,
                        "usual": usual,
                        "spread": spread(usual),
                    }

    def card(self, line: str, version: int) -> Row:
        try:
            return dict(json.loads(self._models.read(line, version, ["model.json"])["model.json"]))
        except (ValueError, TypeError) as error:
            raise StoreError(f"model.json of version {version} of {line!r} is no JSON object") from error

    @store_errors()
    def digest(self, line: str) -> None:
        digests = {
            "version": self._versions,
            "number": self._activations,
            "baseline": self._last_of_baselines,
        }
        for name, gather in digests.items():
            rows = gather(line)
            if rows != self._notes.read(_digest(line, name)):
                self._notes.write(_digest(line, name), rows)

    def _versions(self, line: str) -> list[Row]:
        def read(version: int) -> Row:
            facts = self.card(line, version) | {
                "line": line,
                "version": version,
                "created_at": self._models.manifest(line, version).created_at.isoformat(),
            }
            return {name: facts.get(name) for name in columns.MODEL}

        numbers = self._models.versions(line)
        try:
            return self._rows(line, "version", numbers, read)
        except StoreError:
            if numbers == self._models.versions(line):
                raise
            return self._versions(line)  # A candidate was discarded meanwhile.

    def _activations(self, line: str) -> list[Row]:
        return self._rows(line, "number", self._numbers(line), partial(self._activation, line))

    def _last_of_baselines(self, line: str) -> list[Row]:
        """In order, the last activation under each baseline. They are few, where all may be thousands."""
        rows, numbers = self._notes.read(_digest(line, "baseline")), self._numbers(line)
        if rows and (last := rows[-1]["number"]) in numbers and rows[-1] == self._activation(line, last):
            rows += [self._activation(line, number) for number in numbers[last:]]
        else:
            rows = self._activations(line)
        return sorted({row["baseline_version"]: row for row in rows}.values(), key=itemgetter("number"))

    def _numbers(self, line: str) -> range:
        latest = self._models.in_force(line)
        return range(1, latest.number + 1 if latest else 1)

    def _activation(self, line: str, number: int) -> Row:
        return {"line": line, **self._models.activation(line, number).model_dump(mode="json")}

    def _rows(self, line: str, name: str, numbers: Sequence[int], read: Callable[[int], Row]) -> list[Row]:
        known = {row[name]: row for row in self._notes.read(_digest(line, name)) or ()}
        newest = max(known.keys() & numbers, default=None)
        # The digest may be that of another release, or of a history that a restored backup has undone.
        if newest is not None and known[newest] != read(newest):
            known = {}
        return [known.get(number) or read(number) for number in numbers]


def spread(usual: Sequence[float]) -> float:
    """The standard deviation of a measure, from its quantiles."""
    if min(usual) == max(usual):
        return 0.0
    mean = statistics.fmean(usual)
    return math.sqrt(statistics.fmean((value - mean) ** 2 for value in usual))


def _digest(line: str, name: str) -> str:
    return f"digest-{key_of(line, name)}"
