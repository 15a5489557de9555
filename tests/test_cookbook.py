import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import pytest
from jobs_support import USUAL, add_version, commission
from pytest import approx  # noqa: PT013
from scipy.stats import norm, wasserstein_distance
from test_store_support import decision, rows

from normalworld.records import Changeover, Label, Measurement, Run
from normalworld.store import catalog
from normalworld.store.cookbook import Query, queries
from normalworld.store.store import Store

DOCS = Path(__file__).parents[1] / "docs"
HOUR = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=2)
DAY = HOUR.replace(hour=0)
SPREAD = np.std(USUAL)


def at(seconds):
    return HOUR + timedelta(seconds=seconds)


def part(number, **changes):
    """Scores run from 0.025 to 2.5 (accepted), then 2.75, 3.25 and 3.75 (rejected)."""
    score = number / 40 if number <= 100 else (number - 95.5) / 2
    fields = {
        "score": score,
        "threshold": 2.5,
        "verdict": "reject" if score > 2.5 else "accept",
        "branch": "patch",
        "energies": {"patch": float(number)},
        "brightness": 0.5,
        "sharpness": number / 1000,
        "tags": {"lot": "A" if number <= 80 else "B"},
        "decided_at": at(number),
    }
    return decision(number, **fields | changes)


def measured(measures, **changes):
    fields = {"line": "caps", "image_key": "", "decided_at": HOUR, "tags": {}, "baseline_version": 1}
    return [
        Measurement(
            **fields | changes, image_id=str(number), measures=dict(zip(measures, values, strict=True))
        )
        for number, values in enumerate(zip(*measures.values(), strict=True))
    ]


def label(number, mark, seconds):
    image = {"image_key": part(number).key, "image_id": str(number), "kept": True}
    return Label(line="caps", **image, label=mark, recorded_by="ann", reason="seen", recorded_at=at(seconds))


def run(job, outcome, reason, version, seconds):
    times = {"started_at": at(seconds), "recorded_at": at(seconds)}
    return Run(line="caps", job=job, outcome=outcome, reason=reason, version=version, **times)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("cookbook") / "store") as store:
        commission(store)
        store.models.activate(
            "caps", add_version(store, made_by="refit"), by="refit", reason="ok", kind="promotion"
        )
        add_version(store, made_by="recalibrate", threshold=2.9)
        blank = {"score": None, "brightness": None, "sharpness": None, "energies": {}}
        store.inspections.append(
            [
                *map(part, range(1, 104)),
                part(104, verdict="error", reason="empty", **blank),
                part(105, decided_at=HOUR - timedelta(days=40)),
            ]
        )
        usual = np.array(USUAL * 5)
        logs = store.logs
        logs.measurements.add(
            measured({"score": usual + 1, "row 1, column 1": usual, "row 2, column 3": usual - 9})
        )
        # The second label was taken back by a host whose clock was behind.
        logs.labels.add([label(101, "good", 1), label(102, "good", 9), label(103, "defective", 3)])
        logs.labels.add([label(102, "none", 2)])
        logs.job_runs.add(
            [
                run("refit", "promoted", "all checks passed", 2, 1),
                run("recalibrate", "unchanged", "too few", None, 2),
                run("recalibrate", "held", "too loose", 3, 3),
            ]
        )
        logs.changeovers.add([Changeover(line="caps", source="cam", recorded_by="bo", reason="order 7")])
        for name in ("drift", "held", "silent"):
            logs.alerts.open("caps", name, f"about {name}")
        logs.alerts.acknowledge("caps", "held", "bo")
        logs.alerts.clear("caps", "silent", "back")
        yield store


class Anything:
    def __eq__(self, other):
        return other is not None


def psi(values):
    borders = [-np.inf, *((USUAL[rank] + USUAL[rank - 1]) / 2 for rank in range(2, 20, 2)), np.inf]
    found = (np.histogram(values, borders)[0] + 0.5) / (len(values) + 5)
    return float(((found - 0.1) * np.log(found / 0.1)).sum())


SCORE_PSI, REGION_PSI = (approx(psi(np.array(USUAL * 5) + shift)) for shift in (1, -9))
ONE, NINE = approx(1 / SPREAD), approx(9 / SPREAD)
ANSWERS = {
    "Yield and error rate by hour": [("caps", HOUR, 104, 100 / 104, 3 / 104, 1 / 104)],
    "Yield by lot": [("caps", "A", 80, 1.0), ("caps", "B", 24, 20 / 24)],
    "Why pictures could not be scored": [("caps", "empty", 1, at(104))],
    "The latest rejects, and where to look": [
        ("caps", str(number), at(number), score, 2.5, "patch", "centre")
        for number, score in [(103, 3.75), (102, 3.25), (101, 2.75)]
    ],
    "Score quantiles by day": [("caps", DAY, 103, 0.15, 1.3, 2.45, 3.25)],
    "Quantiles of one energy by hour": [("caps", HOUR, 103, 6, 52, approx(98, rel=0.01))],
    "Drift of the score from the approved baseline": [("caps", DAY, 1, 100, SCORE_PSI, ONE, ONE)],
    "What has moved most in the last day": [
        ("caps", DAY, "row 2, column 3", 100, NINE, approx(-9 / SPREAD), REGION_PSI),
        ("caps", DAY, "score", 100, ONE, ONE, SCORE_PSI),
        ("caps", DAY, "row 1, column 1", 100, approx(0), approx(0), approx(0)),
    ],
    "Which region moved": [("caps", DAY, "row 2, column 3", 100, NINE, approx(-9 / SPREAD))],
    "Brightness and sharpness by hour": [("caps", HOUR, 103, 0.5, approx(0.052))],
    "What a threshold of 3 would have rejected": [("caps", DAY, 103, 3, 2, 0, 1)],
    "Model history, and why a version was promoted or held": [
        ("caps", 3, "held", "recalibrate", 2.9, "too loose", None, None),
        ("caps", 2, "live", "refit", 2.5, "all checks passed", "refit", "ok"),
        ("caps", 1, "retired", "fit", 2.5, None, "ann", "fit"),
    ],
    "Alerts that are not cleared": [
        ("caps", "drift", "open", Anything(), "about drift", None),
        ("caps", "held", "acknowledged", Anything(), "about held", "bo"),
    ],
    "Where operators disagreed with the verdict": [
        ("caps", "101", "reject", "good", 2.75, 2.5, "ann", "seen")
    ],
    "The latest run of each job": [
        ("recalibrate", "caps", at(3), "held", "too loose"),
        ("refit", "caps", at(1), "promoted", "all checks passed"),
    ],
}
ON_THE_PAGE = [
    Query(*found)
    for found in re.findall(
        r"## ([^\n]+)\n[^#]*?```sql\n(.*?)\n```", (DOCS / "cookbook.md").read_text(), re.DOTALL
    )
]


def test_the_page_holds_the_queries_that_the_console_offers():
    assert queries() == ON_THE_PAGE
    assert [query.title for query in ON_THE_PAGE] == list(ANSWERS)


@pytest.mark.parametrize("query", ON_THE_PAGE, ids=lambda query: query.title)
def test_each_query_on_the_page_gives_the_right_rows(store, query):
    assert rows(store, query.sql) == ANSWERS[query.title]


def test_plain_duckdb_gets_the_macros_too(store):
    with duckdb.connect() as plain:
        plain.execute("SET TimeZone = 'Asia/Kolkata';" + store.view_sql())
        for title, sql in ON_THE_PAGE:
            found = plain.sql(sql).to_arrow_table().to_pylist()
            assert [tuple(row.values()) for row in found] == ANSWERS[title]


def test_the_manual_names_every_view_macro_and_column(store):
    named = set(re.findall(r"`(\w+)[`(]", (DOCS / "tables.md").read_text()))
    views = [name for (name,) in rows(store, "SHOW TABLES")]
    macros = [name for name, _ in catalog.derived() if name not in views and name[0] != "_"]
    assert {*views, *macros} <= named
    for source in [*views, *(f"{name}({'1' * (name == 'at_threshold')})" for name in macros)]:
        assert set(store.query(f"FROM {source}").column_names) <= named, source


def test_events_include_activations_and_changeovers(store):
    found = rows(
        store, "SELECT kind, message, recorded_by, version FROM events WHERE name IS NULL ORDER BY 1"
    )
    assert found == [
        ("changeover", "cam now feeds caps: order 7", "bo", None),
        ("fit", "version 1 is live: fit", "ann", 1),
        ("promotion", "version 2 is live: ok", "refit", 2),
    ]
    assert rows(store, "SELECT name, cleared_because FROM alerts WHERE state = 'cleared'") == [
        ("silent", "back")
    ]


def test_periods_begin_on_calendar_borders_and_until_is_excluded(store):
    sql = f"SELECT period, parts FROM yields('1 month', since := '{HOUR}', until := '{at(11)}')"
    assert rows(store, sql) == [(DAY.replace(day=1), 10)]
    assert rows(store, "SELECT sum(parts), count(DISTINCT period) FROM yields()") == [(105, 2)]


def test_binned_quantiles_are_as_close_as_the_manual_says(tmp_path):
    values = np.random.default_rng(0).normal(size=3000)
    with Store(tmp_path) as store:
        store.inspections.append(
            [
                decision(number, score=value, energies={"cls": value / 1e4})
                for number, value in enumerate(values)
            ]
        )
        exact = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95, 0.99], method="inverted_cdf")
        sql = "SELECT p05, p25, p50, p75, p95, p99 FROM quantiles('{}')"
        assert rows(store, sql.format("score")) == [approx(tuple(exact), abs=0.02)]
        assert rows(store, sql.format("cls")) == [approx(tuple(exact / 1e4), rel=0.01)]


def test_drift_is_by_tag_and_baseline_and_agrees_with_scipy(tmp_path):
    wide = np.random.default_rng(0).normal(0, 2, 3000)
    with Store(tmp_path) as store:
        commission(store)
        commission(store, usual={"score": [0.0] * 20})
        store.logs.measurements.add(
            measured({"score": wide}, tags={"lot": "wide"})
            + measured({"score": USUAL})
            + measured({"score": [0.0] * 30}, baseline_version=2)
        )
        sql = "SELECT baseline_version, tag_value, pictures, wasserstein, psi FROM drift({}) ORDER BY 1, 2"
        distance = wasserstein_distance(wide, norm.ppf(np.linspace(0.001, 0.999, 999)))
        assert rows(store, sql.format("tag := 'lot', sample := 9999")) == [
            (1, "wide", 3000, approx(distance, rel=0.05), approx(psi(wide))),
            (1, None, 20, approx(0), approx(0)),
            (2, None, 30, None, approx(0)),
        ]
        thinned = rows(store, sql.format("tag := 'lot'"))[0]
        assert thinned[2:4] == (approx(500, abs=70), approx(distance, rel=0.2))
        assert rows(store, "SELECT DISTINCT version FROM baselines WHERE in_force") == [(2,)]
