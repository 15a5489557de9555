-- The 20 ranks at which a baseline gives each measure: 2.5%, 7.5% ... 97.5%.
CREATE OR REPLACE MACRO _ranks() AS list_transform(range(20), lambda i: (i + 0.5::DOUBLE) / 20);

-- The borders of ten bins: the baseline's deciles, and no bound at either end.
CREATE OR REPLACE MACRO _borders(twenty) AS
['-infinity'::DOUBLE] || list_transform(range(1, 10), lambda i: (twenty[2 * i] + twenty[2 * i + 1]) / 2)
|| ['infinity'::DOUBLE];

-- A binary search of a sorted list.
CREATE OR REPLACE MACRO _count_up_to(sorted, bound) AS list_reduce(
    list_transform(range(ceil(log2(len(sorted)))::BIGINT, -1, -1), lambda power: 1::BIGINT << power),
    lambda reached, step: CASE WHEN sorted[reached + step] <= bound THEN reached + step ELSE reached END,
    0::BIGINT
);

-- An effect size gains little from more pictures than this, so larger groups are thinned by their hash.
CREATE OR REPLACE MACRO _measured(width, wanted, earliest, latest, most) AS TABLE
WITH
    chosen AS NOT MATERIALIZED (
        SELECT *, _period(decided_at, width) AS start, _tag(tags, wanted) AS tag_value
        FROM measurements
        WHERE decided_at >= earliest::TIMESTAMPTZ AND decided_at < latest::TIMESTAMPTZ
    ),
    sizes AS (SELECT line, baseline_version, start, tag_value, count(*) AS n FROM chosen GROUP BY ALL)
SELECT c.line, c.baseline_version, c.start, c.tag_value, c.measures
FROM chosen AS c JOIN sizes AS s
    ON c.line = s.line AND c.baseline_version = s.baseline_version AND c.start = s.start
    AND c.tag_value IS NOT DISTINCT FROM s.tag_value
WHERE hash(c.decided_at, c.image_id) % s.n::UBIGINT < most;

CREATE OR REPLACE MACRO drift(
    bucket := '1 day', tag := NULL, since := '-infinity', until := 'infinity', sample := 500
) AS TABLE
WITH
    seen AS (
        SELECT line, baseline_version AS version, start, tag_value, measure, list_sort(list(x)) AS xs
        FROM (
            SELECT * EXCLUDE (measures), unnest(map_keys(measures)) AS measure, unnest(map_values(measures)) AS x
            FROM _measured(bucket, tag, since, until, sample)
        )
        GROUP BY ALL
    ),
    compared AS (
        SELECT
            line, version, start, tag_value, measure, usual, spread, len(xs) AS pictures, list_avg(xs) AS mean,
            list_transform(_ranks(), lambda r: xs[ceil(r * len(xs))::INT]) AS now,
            _borders(usual) AS borders,
            list_transform(borders, lambda b: _count_up_to(xs, b)) AS below,
            list_transform(borders, lambda b: _count_up_to(usual, b)) AS usually_below
        FROM seen JOIN baselines USING (line, version, measure)
    ),
    -- Half a picture in each bin, on both sides, keeps an empty bin from making the PSI infinite.
    binned AS (
        SELECT
            * EXCLUDE (borders, below, usually_below),
            list_transform(range(1, 11), lambda i: {
                'found': (below[i + 1] - below[i] + 0.5::DOUBLE) / (pictures + 5),
                'due': ((usually_below[i + 1] - usually_below[i]) * pictures / 20 + 0.5) / (pictures + 5)
            }) AS shares
        FROM compared
    )
SELECT
    line, _in_utc(start) AS period, tag_value, version AS baseline_version, measure, pictures,
    list_sum(list_transform(shares, lambda s: (s.found - s.due) * ln(s.found / s.due))) AS psi,
    list_avg(list_transform(now, lambda q, i: abs(q - usual[i]))) / nullif(spread, 0) AS wasserstein,
    (list_avg(now) - list_avg(usual)) / nullif(spread, 0) AS shift,
    mean, list_avg(usual) AS usual_mean
FROM binned;

CREATE OR REPLACE MACRO region_drift(
    bucket := '1 day', tag := NULL, since := '-infinity', until := 'infinity', sample := 500
) AS TABLE
SELECT
    line, period, tag_value, baseline_version, measure AS region,
    regexp_extract(measure, 'row (\d+)', 1)::INT AS cell_row,
    regexp_extract(measure, 'column (\d+)', 1)::INT AS cell_column,
    pictures, psi, wasserstein, shift,
    rank() OVER (PARTITION BY line, period, tag_value, baseline_version ORDER BY wasserstein DESC) AS place
FROM drift(bucket, tag, since, until, sample)
WHERE measure LIKE 'row %';
