"""A person's say over which version is live."""

from normalworld.errors import ModelError
from normalworld.store.models import Activation
from normalworld.store.store import Store

# The alert that a candidate is waiting.
HELD = "held"


def waiting(store: Store, line: str) -> int | None:
    """The newest version, if it is a fit that never went live, or a candidate that is still on offer."""
    newest = max(store.models.versions(line), default=None)
    if newest is None or any(each.version == newest for each in store.models.history(line)):
        return None
    parent = store.model_rows.card(line, newest).get("parent_version")
    offered = parent == store.models.live(line) and (line, HELD) in store.logs.alerts.current()
    return newest if parent is None or offered else None


def approve(store: Store, line: str, version: int | None, *, by: str, reason: str) -> Activation:
    """Make a version, by default the one that is waiting, live and the baseline."""
    store.models.check_known(line)
    if version is None and (version := waiting(store, line)) is None:
        raise ModelError(
            f"no version of line {line!r} is held: name the one to approve, as `models` lists it"
        )
    activation = store.models.activate(line, version, by=by, reason=reason)
    store.logs.alerts.clear(line, HELD, f"{by} approved version {version}")
    return activation


def rollback(store: Store, line: str, *, by: str, reason: str) -> Activation:
    """Undo the latest promotion or approval. Jobs then promote nothing until a person approves a version."""
    store.models.check_known(line)
    activation = store.models.rollback(line, by=by, reason=reason)
    store.logs.alerts.clear(line, HELD, f"{by} rolled back the version that the candidate was made from")
    return activation
