-- Yield and error rate by hour
SELECT line, period, parts, yield, reject_rate, error_rate
FROM yields('1 hour', since := now() - INTERVAL 1 DAY)
ORDER BY line, period;

-- Yield by lot
SELECT line, tag_value AS lot, sum(parts)::BIGINT AS parts, sum(accepted) / sum(parts) AS yield
FROM yields('1 day', tag := 'lot', since := now() - INTERVAL 7 DAY)
GROUP BY ALL ORDER BY line, lot;

-- Why pictures could not be scored
SELECT line, reason, count(*) AS parts, max(decided_at) AS latest
FROM inspections
WHERE verdict = 'error' AND decided_at >= now() - INTERVAL 1 DAY
GROUP BY ALL ORDER BY parts DESC, line, reason LIMIT 20;

-- The latest rejects, and where to look
SELECT line, image_id, decided_at, score, threshold, branch, regions[1].name AS region
FROM inspections
WHERE verdict = 'reject' AND decided_at >= now() - INTERVAL 1 DAY
ORDER BY decided_at DESC LIMIT 20;

-- Score quantiles by day
SELECT line, period, parts, p05, p50, p95, p99
FROM quantiles('score', '1 day', since := now() - INTERVAL 30 DAY)
ORDER BY line, period;

-- Quantiles of one energy by hour
SELECT line, period, parts, p05, p50, p95
FROM quantiles('patch', '1 hour', since := now() - INTERVAL 1 DAY)
ORDER BY line, period;

-- Drift of the score from the approved baseline
SELECT line, period, baseline_version, pictures, psi, wasserstein, shift
FROM drift('1 day', since := now() - INTERVAL 7 DAY)
WHERE measure = 'score'
ORDER BY line, period, baseline_version;

-- What has moved most in the last day
SELECT line, period, measure, pictures, wasserstein, shift, psi
FROM drift('1 day', since := now() - INTERVAL 1 DAY)
ORDER BY wasserstein DESC, line, period, measure LIMIT 20;

-- Which region moved
SELECT line, period, region, pictures, wasserstein, shift
FROM region_drift('1 day', since := now() - INTERVAL 7 DAY)
WHERE place = 1
ORDER BY line, period, region;

-- Brightness and sharpness by hour
SELECT line, period, parts, brightness, sharpness
FROM lighting('1 hour', since := now() - INTERVAL 1 DAY)
ORDER BY line, period;

-- What a threshold of 3 would have rejected
SELECT line, period, parts, rejected, would_reject, newly_rejected, newly_accepted
FROM at_threshold(3, '1 day', since := now() - INTERVAL 7 DAY)
ORDER BY line, period;

-- Model history, and why a version was promoted or held
SELECT line, version, state, made_by, threshold, why, activated_by, reason
FROM model_history
ORDER BY created_at DESC, line, version DESC LIMIT 100;

-- Alerts that are not cleared
SELECT line, name, state, opened_at, message, acknowledged_by
FROM alerts
WHERE state <> 'cleared'
ORDER BY opened_at;

-- Where operators disagreed with the verdict
SELECT line, l.image_id, verdict, label, score, threshold, recorded_by, l.reason
FROM labels_in_force AS l JOIN inspections AS i USING (line)
WHERE i.key = l.image_key AND (verdict = 'accept') <> (label = 'good')
    AND decided_at >= now() - INTERVAL 1 DAY
ORDER BY recorded_at DESC LIMIT 100;

-- The latest run of each job
SELECT job, line, recorded_at, outcome, reason
FROM job_runs
WHERE recorded_at >= now() - INTERVAL 7 DAY
QUALIFY row_number() OVER (PARTITION BY job, line ORDER BY recorded_at DESC) = 1
ORDER BY job, line;
