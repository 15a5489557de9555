-- Activations and changeovers are events without being written twice, so a crash cannot lose one.
CREATE OR REPLACE VIEW events AS
SELECT key, line, recorded_at, kind, name, message, recorded_by, version
FROM recorded_events
UNION ALL
SELECT
    md5(line || '/' || number), line, activated_at, kind, NULL,
    'version ' || version || ' is live: ' || reason, activated_by, version
FROM activations
UNION ALL
SELECT
    key, line, recorded_at, 'changeover', NULL,
    source || ' now feeds ' || coalesce(line, 'no line') || coalesce(': ' || nullif(reason, ''), ''),
    recorded_by, NULL
FROM changeovers;

-- The key of an event that follows an alert, as `messages.key_of` makes it.
CREATE OR REPLACE MACRO _follower(opener, what) AS left(sha256('["' || opener || '", "' || what || '"]'), 32);

CREATE OR REPLACE VIEW alerts AS
SELECT
    opened.key, opened.line, opened.name,
    CASE WHEN gone.key IS NOT NULL THEN 'cleared' WHEN seen.key IS NOT NULL THEN 'acknowledged' ELSE 'open' END
        AS state,
    opened.message, opened.version, opened.recorded_at AS opened_at,
    seen.recorded_at AS acknowledged_at, seen.recorded_by AS acknowledged_by,
    gone.recorded_at AS cleared_at, gone.message AS cleared_because
FROM recorded_events AS opened
LEFT JOIN recorded_events AS seen ON seen.key = _follower(opened.key, 'acknowledged')
LEFT JOIN recorded_events AS gone ON gone.key = _follower(opened.key, 'cleared')
WHERE opened.kind = 'alert';

CREATE OR REPLACE VIEW labels_in_force AS
SELECT * EXCLUDE (place)
FROM labels
QUALIFY place = max(place) OVER (PARTITION BY image_key) AND label <> 'none';

CREATE OR REPLACE VIEW model_history AS
WITH
    made AS (
        SELECT line, version, arg_min({'outcome': outcome, 'reason': reason}, recorded_at) AS run
        FROM job_runs WHERE outcome IN ('promoted', 'held') GROUP BY line, version
    ),
    used AS (SELECT line, version, arg_max(a, number) AS latest FROM activations AS a GROUP BY line, version)
SELECT
    line, version,
    CASE
        WHEN live THEN 'live'
        WHEN latest IS NOT NULL THEN 'retired'
        WHEN version = max(version) OVER (PARTITION BY line) THEN 'held'
        ELSE 'replaced'
    END AS state,
    created_at, made_by, parent_version, threshold, pictures, run.outcome AS outcome, run.reason AS why,
    latest.activated_at AS activated_at, latest.activated_by AS activated_by, latest.kind AS kind,
    latest.reason AS reason, latest.baseline_version AS baseline_version
FROM models LEFT JOIN made USING (line, version) LEFT JOIN used USING (line, version);
