"""The columns of each table, in DuckDB's types. Columns may be added; none is ever renamed or retyped."""

from normalworld import messages

TAGS = "MAP(VARCHAR, VARCHAR)"
MEASURES = "MAP(VARCHAR, DOUBLE)"
REGIONS = "STRUCT(name VARCHAR, box DOUBLE[], share DOUBLE)[]"

DECISION = {
    "key": "VARCHAR",
    "image_id": "VARCHAR",
    "line": "VARCHAR",
    "source": "VARCHAR",
    "content_hash": "VARCHAR",
    "verdict": "VARCHAR",
    "score": "DOUBLE",
    "threshold": "DOUBLE",
    "model_version": "BIGINT",
    "branch": "VARCHAR",
    "regions": REGIONS,
    "reason": "VARCHAR",
    "tags": TAGS,
    "brightness": "DOUBLE",
    "sharpness": "DOUBLE",
    "captured_at": "TIMESTAMPTZ",
    "sent_at": "TIMESTAMPTZ",
    "received_at": "TIMESTAMPTZ",
    "decided_at": "TIMESTAMPTZ",
    "late": "BOOLEAN",
}

SAMPLE = {
    "key": "VARCHAR",
    "line": "VARCHAR",
    "image_id": "VARCHAR",
    "model_version": "BIGINT",
    "verdict": "VARCHAR",
    "decided_at": "TIMESTAMPTZ",
    "tags": TAGS,
    "kind": "VARCHAR",
    "rows": "INTEGER",
    "columns": "INTEGER",
    "dim": "INTEGER",
    "tokens": "BLOB",
    "picture": "BLOB",
}

MODEL = {
    "line": "VARCHAR",
    "version": "BIGINT",
    "created_at": "TIMESTAMPTZ",
    "live": "BOOLEAN",
    "preset": "VARCHAR",
    "threshold": "DOUBLE",
    "false_reject_rate": "DOUBLE",
    "pictures": "BIGINT",
    "made_by": "VARCHAR",
    "parent_version": "BIGINT",
}

BASELINE = {
    "line": "VARCHAR",
    "version": "BIGINT",
    "in_force": "BOOLEAN",
    "measure": "VARCHAR",
    "usual": "DOUBLE[]",
    "spread": "DOUBLE",
}

ACTIVATION = {
    "line": "VARCHAR",
    "number": "BIGINT",
    "version": "BIGINT",
    "previous_version": "BIGINT",
    "activated_at": "TIMESTAMPTZ",
    "activated_by": "VARCHAR",
    "reason": "VARCHAR",
    "kind": "VARCHAR",
    "baseline_version": "BIGINT",
}

_RECORD = {"key": "VARCHAR", "line": "VARCHAR", "recorded_at": "TIMESTAMPTZ"}

# By the name of each journal's folder.
JOURNALS = {
    "events": _RECORD
    | {
        "kind": "VARCHAR",
        "name": "VARCHAR",
        "message": "VARCHAR",
        "recorded_by": "VARCHAR",
        "version": "BIGINT",
    },
    "labels": _RECORD
    | {
        "image_key": "VARCHAR",
        "image_id": "VARCHAR",
        "label": "VARCHAR",
        "recorded_by": "VARCHAR",
        "reason": "VARCHAR",
        "kept": "BOOLEAN",
    },
    "job_runs": _RECORD
    | {
        "job": "VARCHAR",
        "started_at": "TIMESTAMPTZ",
        "outcome": "VARCHAR",
        "reason": "VARCHAR",
        "version": "BIGINT",
    },
    "measurements": _RECORD
    | {
        "image_key": "VARCHAR",
        "image_id": "VARCHAR",
        "decided_at": "TIMESTAMPTZ",
        "tags": TAGS,
        "baseline_version": "BIGINT",
        "measures": MEASURES,
    },
    "changeovers": _RECORD | {"source": "VARCHAR", "recorded_by": "VARCHAR", "reason": "VARCHAR"},
}


def inspection() -> dict[str, str]:
    return DECISION | dict.fromkeys(messages.ENERGIES, "DOUBLE")
