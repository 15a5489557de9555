import csv
import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import duckdb
import pytest
from test_store_support import MODEL, START, commit_each, compact, decision, rows, sample, stored_numbers

from normalworld.errors import DamageError, QueryError, StoreError
from normalworld.store import views
from normalworld.store.limits import Limits
from normalworld.store.store import Store

PATIENT = Limits(seconds=120)
VIEWS = ["activations", "events", "inspections", "model_history", "models", "tokens"]


def fill(store, line):
    store.inspections.append([decision(1, line=line)])
    store.samples.add([sample(1, line=line)], keep=1)
    store.models.activate(line, store.models.add(line, MODEL), by=line, reason=line)


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store") as opened:
        fill(opened, "caps")
        yield opened


def exported(store, sql, form):
    out = io.StringIO()
    store.export(sql, form, out)
    return out.getvalue()


def test_a_store_that_does_not_exist_has_empty_views_of_the_same_columns(store, tmp_path):
    with Store(tmp_path / "absent") as empty:
        listed = [name for (name,) in rows(empty, "SHOW TABLES")]
        assert set(VIEWS) < set(listed)
        for name in listed:
            table = empty.query(f"FROM {name}")
            assert (table.num_rows, table.schema) == (0, store.query(f"FROM {name}").schema)
        assert empty.inspections.stored([decision(1).key]) == {}
        assert empty.inspections.append([]) == empty.models.lines() == empty.models.versions("caps") == []
    assert not empty.root.exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("format.json", '{"format": 2}', "has format 2 and this release reads format 1"),
        ("format.json", "{", "format.json is damaged"),
        ("holiday.jpg", "", "not a store"),
    ],
)
def test_a_folder_that_is_no_store_of_this_format_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(StoreError, match=cause):
        Store(tmp_path)


def test_a_file_is_not_a_store():
    with pytest.raises(StoreError, match="Not a directory"):
        Store(Path(__file__))


def test_line_names_and_the_stores_path_escape_into_neither_paths_nor_sql(tmp_path):
    lines = ["../x", "a/b", "..", "CON", "Caps", "caps", "%43aps", "'); --", '"\\', "*", "é" * 40, "line=1"]
    with Store(tmp_path / "line=7" / "my 'store' [1]?\"x") as neighbour:
        fill(neighbour, "neighbour")
    with Store(tmp_path / "line=7" / "my 'store' [1]?\"*") as store:
        for line in lines:
            fill(store, line)
    assert store.models.lines() == sorted(lines)
    assert len({path.name.lower() for path in (store.root / "models").iterdir()}) == len(lines)
    assert set(store.root.parent.iterdir()) == {store.root, neighbour.root}
    with duckdb.connect() as plain:
        plain.execute(store.view_sql())
        for name in VIEWS:
            sql = f"SELECT line FROM {name} ORDER BY line"
            assert rows(store, sql) == plain.execute(sql).fetchall() == [(line,) for line in sorted(lines)]


def test_nested_columns_and_times_can_be_queried(store):
    sql = "SELECT tags['lot'], regions[1].name, energies.cls = cls, received_at, hour(received_at)"
    assert rows(store, f"{sql}, day FROM Inspections;") == [("7", "centre", True, START, 8, START.date())]


@pytest.mark.parametrize(
    "sql",
    [
        "COPY (SELECT 1) TO '{path}'",
        "WITH written AS (COPY (SELECT 1) TO '{path}') FROM written",
        "EXPLAIN ANALYZE COPY (SELECT 1) TO '{path}'",
        "SELECT 1; COPY (SELECT 1) TO '{path}'",
        "DELETE FROM inspections",
        "",
    ],
)
def test_only_one_read_statement_is_run(store, sql):
    path = store.root / "format.json"
    before = path.read_bytes()
    with pytest.raises(QueryError):
        store.query(sql.format(path=path))
    assert path.read_bytes() == before


def test_a_mistake_gets_duckdbs_message_and_prints_nothing(store):
    out = io.StringIO()
    with pytest.raises(QueryError, match=r'(?s)"scor" not found.*"score"') as caught:
        store.export("SELECT scor FROM inspections", "csv", out)
    assert "query(" not in str(caught.value)
    assert out.getvalue() == ""


def test_a_view_whose_name_is_computed_fails_and_never_seems_empty(store):
    with pytest.raises(QueryError, match="write the name tokens out"):
        store.query("SELECT count(*) FROM query_table('tok' || 'ens')")


@pytest.mark.parametrize("form", ["arrow", "csv"])
def test_a_query_whose_files_are_deleted_runs_again(store, monkeypatch, form):
    commit_each(store, range(2, 16))
    live_spans = views.live_spans

    def list_then_merge(folder):
        listed = live_spans(folder)
        commit_each(store, [16])
        compact(store.root)
        return listed

    monkeypatch.setattr(views, "live_spans", list_then_merge)
    if form == "arrow":
        assert stored_numbers(store) == list(range(1, 17))
    else:
        lines = exported(store, "SELECT image_id FROM inspections", form).split()
        assert sorted(lines) == sorted(["image_id", *map(str, range(1, 17))])


def test_json_lines_are_strict_json_in_order(store):
    sql = """SELECT range AS "a ""b", 0 / 0 AS nan, tags, received_at
             FROM range(3000), inspections ORDER BY 1"""
    found = [json.loads(line) for line in exported(store, sql, "json").splitlines()]
    rest = {"nan": None, "tags": {"lot": "7"}, "received_at": "2026-03-01 08:00:00+00"}
    assert found == [{'a "b': number, **rest} for number in range(3000)]


def test_csv_quotes_text_and_disarms_formulas(store):
    text = exported(store, "SELECT '=1+1' AS a, -1.5 AS b, 'x,' || chr(10) AS c, NULL AS d", "csv")
    assert list(csv.reader(io.StringIO(text))) == [["a", "b", "c", "d"], ["'=1+1", "-1.5", "x,\n", ""]]


def test_a_table_is_aligned_and_holds_no_control_characters(store):
    sql = "FROM (VALUES ('a' || chr(27) || 'b', 1 / 3), (NULL, 10)) AS t(id, score)"
    assert exported(store, sql, "table") == "id       score\n----  --------\na b   0.333333\nNULL        10\n"
    assert exported(store, "SELECT repeat('x', 999)", "table").endswith("\n" + "x" * 79 + "…\n")
    assert exported(store, "SELECT line FROM inspections LIMIT 0", "table") == "line\n----\n"


def test_printing_a_query_imports_nothing_heavy(store):
    script = (
        "import sys; from pathlib import Path; from normalworld.store.store import Store;"
        "Store(Path(sys.argv[1])).export('SELECT count(*) n FROM inspections', 'json', sys.stdout);"
        "print(*{'numpy', 'pandas', 'pyarrow', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, store.root], text=True) == '{"n":1}\n\n'


def test_csv_disarms_headers_and_cells_that_begin_after_a_semicolon(store):
    text = exported(store, """SELECT 'a;=1' AS "@h", ' +1' AS b, '=1'::BLOB AS c, 'a-b' AS d""", "csv")
    assert list(csv.reader(io.StringIO(text))) == [["'@h", "b", "c", "d"], ["a;'=1", "' +1", "'=1", "a-b"]]


def test_any_text_can_be_a_literal(store):
    text = "a'\0\"\u00a0;--"
    assert rows(store, f"SELECT {views.literal(text)}") == [(text,)]
    with pytest.raises(QueryError, match="NUL"):
        store.query("SELECT 1\0")


def test_a_query_lists_only_the_folders_that_it_reads(store):
    (store.root / "labels" / "000000000001-000000000001.parquet").touch()
    assert rows(store, "SELECT parts FROM yields()") == [(1,)]
    with pytest.raises(StoreError, match="labels"):
        store.query("FROM labels_in_force")


def test_a_macro_names_a_damaged_file(store):
    (path,) = (store.root / "inspections").iterdir()
    path.write_bytes(b"nonsense" * 9)
    for limits in (None, PATIENT):
        with pytest.raises(DamageError, match=path.name):
            store.query("FROM yields()", limits=limits)


def test_a_digest_gives_the_same_rows_without_the_files_that_it_covers(store):
    for _ in range(3):
        store.models.activate("caps", store.models.add("caps", MODEL), by="job", reason="", kind="promotion")
    store.model_rows.digest("caps")
    store.models.add("caps", MODEL)
    store.models.add("caps", MODEL)
    store.models.discard("caps", 5)
    store.models.rollback("caps", by="ann", reason="worse")
    sql = "FROM model_history ORDER BY version"
    digested = rows(store, sql)
    assert [row[1:3] for row in digested] == [
        (1, "retired"),
        (2, "retired"),
        (3, "live"),
        (4, "retired"),
        (6, "held"),
    ]
    notes = (store.root / "notes").rename(store.root / "aside")
    assert rows(store, sql) == digested
    notes.rename(store.root / "notes")
    (store.root / "models/line-caps/versions/000002/model.json").unlink()
    assert rows(store, sql) == digested


def test_baselines_follow_approvals_and_rollbacks_since_their_digest(store):
    def approve():
        version = store.models.add("caps", {"model.json": b'{"usual": {"score": [0, 1]}}'})
        store.models.activate("caps", version, by="ann", reason="")

    sql = "SELECT version, in_force FROM baselines WHERE line = 'caps' ORDER BY version"
    approve()
    store.model_rows.digest("caps")
    approve()
    assert rows(store, sql) == [(2, False), (3, True)]
    store.model_rows.digest("caps")
    store.models.rollback("caps", by="ann", reason="worse")
    assert rows(store, sql) == [(2, True), (3, False)]


def test_a_digest_of_another_history_is_not_believed(store, tmp_path):
    store.model_rows.digest("caps")
    with Store(tmp_path / "restored") as other:
        other.models.activate("caps", other.models.add("caps", MODEL), by="bo", reason="")
        (store.root / "notes").rename(other.root / "notes")
        assert rows(other, "SELECT activated_by FROM activations") == [("bo",)]


def test_a_limited_query_reads_views_and_macros_wherever_the_store_is(tmp_path):
    with Store(tmp_path / "my 'store' [1]") as store:
        fill(store, "caps")
        sql, out = (
            "SELECT parts, version, range FROM yields() JOIN models USING (line), range(1);",
            io.StringIO(),
        )
        assert store.query(sql, limits=PATIENT).to_pylist() == [{"parts": 1, "version": 1, "range": 0}]
        store.export(sql, "csv", out, limits=PATIENT)
    assert out.getvalue() == "parts,version,range\r\n1,1,0\r\n"


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("FROM '{file}'", "Permission"),
        ("SELECT (FROM (SELECT content FROM read_text('{file}')))", r"read_text\(\) cannot"),
        ("FROM query('FROM range(1)')", r"query\(\) cannot"),
        ("SET threads = 1", "only one SELECT"),
        ("SELECT getenv('PATH')", "getenv"),
        ("FROM range(11)", "more than 10 rows"),
        ("SELECT repeat('x', 2000)", "more than 1,000 bytes"),
        ("SELECT len(list(range)) FROM range(1000000000)", "(?i)memory"),
        ("SELECT count(DISTINCT md5(range::VARCHAR)) FROM range(100000000)", "max_temp_directory_size"),
    ],
)
def test_a_limited_query_is_refused_beyond_its_limits(store, tmp_path, sql, cause):
    (tmp_path / "own.csv").write_text("a\n1\n")
    limits = replace(PATIENT, rows=10, answer_bytes=1000, memory_bytes=2**26, spill_bytes=2**20)
    with pytest.raises(QueryError, match=cause):
        store.export(sql.format(file=tmp_path / "own.csv"), "csv", io.StringIO(), limits=limits)


def test_a_limited_query_is_cut_or_stopped(store):
    assert store.query("FROM range(99)", limits=replace(PATIENT, rows=10, truncate=True)).num_rows == 10
    with pytest.raises(QueryError, match="stopped after 1 s"):
        store.query("SELECT sum(hash(range)) FROM range(1e15::BIGINT)", limits=Limits(seconds=1))
    with pytest.raises(QueryError, match="100,000 are allowed"):
        store.query("SELECT 1" + " " * 100_000, limits=PATIENT)
