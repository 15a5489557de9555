"""A person's say over which version is live."""

from normalworld.errors import ModelError
from normalworld.store.models import Activation
from normalworld.store.store import Store

# The alert that a candidate is waiting.
HELD = "held"


def waiting(store: Store, line: str) -> int | None:
    """The line's newest version, if it has never been live."""
    newest = max(store.models.versions(line), default=None)
    return None if any(each.version == newest for each in store.models.history(line)) else newest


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
    return store.models.rollback(line, by=by, reason=reason)
