-- Times go in and out as plain microseconds: the calendar library is many times slower.
CREATE OR REPLACE MACRO _period(moment, width) AS time_bucket(width::INTERVAL, make_timestamp(epoch_us(moment)));
CREATE OR REPLACE MACRO _in_utc(moment) AS make_timestamptz(epoch_us(moment));
-- Without a name, this folds to NULL and the tags are not read.
CREATE OR REPLACE MACRO _tag(pairs, wanted) AS CASE WHEN wanted IS NOT NULL THEN pairs[wanted::VARCHAR] END;

CREATE OR REPLACE MACRO _parts(width, wanted, earliest, latest) AS TABLE
SELECT *, _period(decided_at, width) AS start, _tag(tags, wanted) AS tag_value
FROM inspections
WHERE decided_at >= earliest::TIMESTAMPTZ AND decided_at < latest::TIMESTAMPTZ;

CREATE OR REPLACE MACRO yields(bucket := '1 hour', tag := NULL, since := '-infinity', until := 'infinity') AS TABLE
SELECT
    line, _in_utc(start) AS period, tag_value,
    sum(n)::BIGINT AS parts,
    sum(if(verdict = 'accept', n, 0))::BIGINT AS accepted,
    sum(if(verdict = 'reject', n, 0))::BIGINT AS rejected,
    sum(if(verdict = 'error', n, 0))::BIGINT AS errors,
    accepted / parts AS yield, rejected / parts AS reject_rate, errors / parts AS error_rate
FROM (SELECT line, start, tag_value, verdict, count(*) AS n FROM _parts(bucket, tag, since, until) GROUP BY ALL)
GROUP BY line, start, tag_value;

-- Values are counted in bins, each of which stands for its mean. A score's bins are 0.02 wide, and another
-- measure's 1% of its value. That is several times faster than `approx_quantile`, and repeatable.
CREATE OR REPLACE MACRO quantiles(
    measure := 'score', bucket := '1 hour', tag := NULL, since := '-infinity', until := 'infinity'
) AS TABLE
WITH
    picked AS (
        SELECT line, start, tag_value, COLUMNS(lambda c: c = measure) AS x FROM _parts(bucket, tag, since, until)
    ),
    bins AS (
        SELECT line, start, tag_value, count(*) AS n, sum(x) AS total
        FROM picked WHERE x IS NOT NULL
        GROUP BY
            line, start, tag_value,
            CASE WHEN measure = 'score' THEN floor(x * 50) ELSE floor(ln(abs(x) + 1e-30) * 100) * 2 + (x < 0)::INT END
    ),
    ranked AS (
        SELECT *, total / n AS x, sum(n) OVER (same ORDER BY total / n ROWS UNBOUNDED PRECEDING) / sum(n) OVER same AS share
        FROM bins WINDOW same AS (PARTITION BY line, start, tag_value)
    )
SELECT
    line, _in_utc(start) AS period, tag_value, sum(n)::BIGINT AS parts, sum(total) / sum(n) AS mean,
    min(x) FILTER (share >= 0.05) AS p05, min(x) FILTER (share >= 0.25) AS p25,
    min(x) FILTER (share >= 0.5) AS p50, min(x) FILTER (share >= 0.75) AS p75,
    min(x) FILTER (share >= 0.95) AS p95, min(x) FILTER (share >= 0.99) AS p99
FROM ranked GROUP BY line, start, tag_value;

CREATE OR REPLACE MACRO lighting(bucket := '1 hour', tag := NULL, since := '-infinity', until := 'infinity') AS TABLE
SELECT
    line, _in_utc(start) AS period, tag_value, count(*) AS parts,
    avg(p.brightness) AS brightness, stddev_pop(p.brightness) AS brightness_spread,
    avg(p.sharpness) AS sharpness, stddev_pop(p.sharpness) AS sharpness_spread
FROM _parts(bucket, tag, since, until) AS p WHERE p.brightness IS NOT NULL
GROUP BY line, start, tag_value;

CREATE OR REPLACE MACRO at_threshold(
    other, bucket := '1 hour', tag := NULL, since := '-infinity', until := 'infinity'
) AS TABLE
SELECT
    line, _in_utc(start) AS period, tag_value,
    sum(n)::BIGINT AS parts,
    sum(if(verdict = 'reject', n, 0))::BIGINT AS rejected,
    sum(if(above, n, 0))::BIGINT AS would_reject,
    sum(if(above AND verdict = 'accept', n, 0))::BIGINT AS newly_rejected,
    sum(if(NOT above AND verdict = 'reject', n, 0))::BIGINT AS newly_accepted
FROM (
    SELECT line, start, tag_value, verdict, score > other AS above, count(*) AS n
    FROM _parts(bucket, tag, since, until) WHERE score IS NOT NULL GROUP BY ALL
)
GROUP BY line, start, tag_value;
