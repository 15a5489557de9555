"""All views and macros, and the ones among them that a query needs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files as package_files
from pathlib import Path
from typing import NamedTuple

from normalworld.store.views import View

# In each file, a statement uses only what comes before it.
_FILES = ("records.sql", "quality.sql", "drift.sql")
# A query with one of these may list or reach a view that it does not name.
_LOOKS_AROUND = re.compile(r"show|information_schema|duckdb_\w+|query|query_table")


class Derived(NamedTuple):
    """A view or macro that is written in SQL."""

    name: str
    statement: str


class Binding(NamedTuple):
    statements: str
    files: list[Path]


@cache
def derived() -> list[Derived]:
    text = "".join((package_files(__package__) / name).read_text(encoding="utf-8") for name in _FILES)
    found = re.finditer(r"CREATE OR REPLACE \w+ (\w+).*?;\n", re.sub(r" *--.*\n", "", text), re.DOTALL)
    return [Derived(each[1], each[0]) for each in found]


def bind(views: Sequence[View], sql: str, *, newest_first: bool = False) -> Binding:
    """Define what the query names and what that reads in turn, so that no other folder is listed."""
    words = _words(sql)
    everything = any(map(_LOOKS_AROUND.fullmatch, words))
    needed = []
    for each in reversed(derived()):
        if each.name in words:
            words |= _words(each.statement)
        if each.name in words or everything:
            needed.append(each.statement)
    files = {view.name: view.files()[:: -1 if newest_first else 1] for view in views if view.name in words}
    return Binding(
        "".join([*_base(views, files, everything), *reversed(needed)]),
        [path for listed in files.values() for path in listed],
    )


def whole(views: Sequence[View]) -> str:
    return bind(views, " ".join([view.name for view in views] + [each.name for each in derived()])).statements


def _base(views: Sequence[View], files: Mapping[str, list[Path]], everything: bool) -> Iterator[str]:
    for view in views:
        if view.name in files:
            yield view.define(files[view.name])
        elif everything:
            yield view.declare()


def _words(sql: str) -> set[str]:
    return set(re.findall(r"\w+", sql.lower()))
