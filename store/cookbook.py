"""Ready queries, which the console offers and the manual prints."""

import re
from importlib.resources import files
from typing import NamedTuple


class Query(NamedTuple):
    title: str
    sql: str


def queries() -> list[Query]:
    text = (files(__package__) / "cookbook.sql").read_text(encoding="utf-8")
    return [Query(*found) for found in re.findall(r"^-- (.*?)\n(.*?);$", text, re.DOTALL | re.MULTILINE)]
