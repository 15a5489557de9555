"""The short form of benchmarks/adaptation.py."""

import numpy as np
from adaptation_support import PLATES, RATE, line, plates_store  # noqa: F401
from scenarios import Conditions

from normalworld.jobs import approval

# ruff: noqa: F811


def rejected(line, pictures):
    return np.mean([decision.verdict == "reject" for decision in line.decide(line.name, pictures)])


def test_a_steady_line_keeps_its_rate_where_the_literal_rule_does_not_and_a_burst_changes_nothing(line):
    for _ in range(6):
        line.run(Conditions())
    assert 0.5 * RATE < line.false_rejects(slice(2, None)) < 1.5 * RATE
    assert line.false_rejects(slice(-2, None), "literal") > 3 * RATE
    assert "drift" not in line.alerts()

    for _ in range(3):
        line.run(Conditions(defects=0.3))
    assert line.recall(slice(None)) == 1
    assert "rejects" in line.alerts()
    assert line.false_rejects(slice(-2, None)) > 0.2 * RATE


def test_slow_dimming_is_followed_and_stays_visible_and_the_old_light_is_not_forgotten(line):
    for light in (0.76, 0.72, 0.68, 0.65, 0.625, 0.61, 0.61):
        line.run(Conditions(light=light))
    end = slice(-3, None)
    assert line.false_rejects(end, "frozen") > 0.2
    assert line.false_rejects(end) < 2 * RATE
    assert line.recall(end) == 1
    assert "drift" in line.alerts()
    store = line.inspector.store
    assert store.models.in_force(line.name).baseline_version == 1
    assert rejected(line, [PLATES.streamed(10**5 + n, False, Conditions()) for n in range(60)]) < 4 * RATE


def test_a_creeping_fault_stops_adaptation_and_is_still_rejected(line):
    for stain in (0.02, 0.026, 0.032, 0.045, 0.06, 0.08):
        line.run(Conditions(stain=stain))
    assert {"drift", "held"} <= {*line.alerts()}
    assert line.promotions(slice(-2, None)) == 0
    assert any("as with a growing fault" in run.reason for run in line.rounds[-1].runs)
    assert line.false_rejects(slice(-1, None)) > 0.98
    changes = [(each.activated_by, each.version) for each in line.inspector.store.models.history(line.name)]
    assert changes[1] == ("refit", 2)
    assert changes[-1] == ("drift", 1)


def test_a_sudden_change_is_held_until_an_operator_confirms_a_few_pictures(line):
    line.run(Conditions())
    line.run(Conditions(light=0.45))
    assert line.false_rejects(slice(-1, None)) > 0.8
    assert line.promotions(slice(-1, None)) == 0
    assert {"rejects", "drift", "held"} <= {*line.alerts()}

    assert line.confirm(5).outcome == "promoted"
    store = line.inspector.store
    assert (line.name, approval.HELD) not in store.logs.alerts.current()
    for _ in range(2):
        line.run(Conditions(light=0.45))
    assert line.false_rejects(slice(-2, None)) < 2 * RATE
    assert line.recall(slice(-2, None)) == 1
