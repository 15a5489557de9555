"""A line's model versions, and where each came from."""

import json
from datetime import datetime
from typing import Any, NamedTuple

from normalworld.console.flow import rows
from normalworld.jobs.approval import waiting
from normalworld.store.store import Store
from normalworld.store.views import literal

_VERSIONS = 20
_RUNS = 10


class Version(NamedTuple):
    version: int
    created_at: datetime
    threshold: float
    false_reject_rate: float
    pictures: int
    reason: str


def facts(store: Store, line: str, before: int | None) -> dict[str, Any]:
    """What the page of models shows, with the latest versions below `before`."""
    history, held = store.models.history(line), waiting(store, line)
    numbers = [each for each in reversed(store.models.versions(line)) if before is None or each < before]
    live = history[-1].version if history else None
    wanted = {number for number in (*numbers[:_VERSIONS], live, held) if number}
    of_line = f"FROM job_runs WHERE line = {literal(line)} AND job IN ('recalibrate', 'refit')"
    made = rows(
        store,
        f"""SELECT version, job || ': ' || reason AS reason {of_line} AND outcome IN ('promoted', 'held')
            AND version IN ({", ".join(map(str, wanted))}) ORDER BY recorded_at DESC""",
    )
    reasons = {run["version"]: run["reason"] for run in made}
    fitted = {each.version for each in history if each.kind == "fit"}

    def describe(number: int) -> Version:
        card = json.loads(store.models.read(line, number, ["model.json"])["model.json"])
        origin = f"{card['made_by']}: {card['pictures']} pictures, preset {card['preset']}"
        if card["made_by"] == "fit" and number not in fitted:
            origin += "; it caught too few artificial defects to go live unasked"
        return Version(
            number,
            store.models.manifest(line, number).created_at,
            card["threshold"],
            card["false_reject_rate"],
            card["pictures"],
            reasons.get(number, origin),
        )

    versions = {number: describe(number) for number in wanted}
    return {
        "versions": [versions[number] for number in numbers[:_VERSIONS]],
        "more": len(numbers) > _VERSIONS,
        "live": versions.get(live or 0),
        "held": versions.get(held or 0),
        "history": history,
        "can_roll_back": len(store.models.undoable(line)) > 1,
        "runs": rows(store, f"{of_line} ORDER BY recorded_at DESC LIMIT {_RUNS}"),
    }
