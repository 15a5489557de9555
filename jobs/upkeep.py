"""The jobs that keep the store small. Verdicts, versions that were live and the records of people stay."""

from collections.abc import Callable, Iterable
from functools import partial

from normalworld.errors import StoreError
from normalworld.records import Result
from normalworld.settings import Settings
from normalworld.store.samples import limits
from normalworld.store.store import Store


def compact(store: Store, settings: Settings) -> Result:
    """Merge what writers have left, and delete what was merged at least a grace period ago."""
    store.sweep_drafts()  # It also lets merged files come of age in a store that is idle.
    before = store.count_log_files()
    failures = [failure for log in store.logs.all() for failure in log.compactor.compact()]
    failures += _each_line(store, store.model_rows.digest)
    return _result(f"the logs have {store.count_log_files():,} files, and had {before:,}", failures)


def expire(store: Store, settings: Settings) -> Result:
    kept = limits(settings.token_sample)
    samples = candidates = 0

    def expire_line(line: str) -> None:
        nonlocal samples, candidates
        samples += sum(store.samples.expire(line, kind, keep) for kind, keep in kept.items())
        for version in _replaced_candidates(store, line):
            store.models.discard(line, version)
            candidates += 1

    drafts = store.sweep_drafts()
    failures = _each_line(store, expire_line)
    return _result(
        f"expired samples: {samples:,}, replaced candidates: {candidates:,}, stale drafts: {drafts:,}",
        failures,
    )


def _replaced_candidates(store: Store, line: str) -> list[int]:
    """The versions that a job made and held, but for the newest. What a person has fitted stays."""
    models = store.models
    versions, used = models.versions(line), {each.version for each in models.history(line)}
    unused = [version for version in versions[:-1] if version not in used]
    card = partial(store.model_rows.card, line)
    doomed = [version for version in unused if card(version).get("made_by") in ("recalibrate", "refit")]
    # A version's files may lie in the folder of an earlier one.
    later = [version for version in versions if doomed and version > doomed[0] and version not in doomed]
    lenders = {lender for version in later for lender in models.manifest(line, version).borrowed.values()}
    return [version for version in doomed if version not in lenders]


def _each_line(store: Store, work: Callable[[str], None]) -> list[StoreError]:
    failures = []
    for line in store.models.lines():
        try:
            work(line)
        except StoreError as error:
            failures.append(error)
    return failures


def _result(done: str, failures: Iterable[StoreError]) -> Result:
    if causes := "; ".join(map(str, failures)):
        return Result(outcome="failed", reason=f"{causes}; otherwise {done}")
    return Result(outcome="done", reason=done)
