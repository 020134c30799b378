"""The order of a pass's work on a card, and that it changes none of its findings."""

import re
import sys
from dataclasses import replace

import pytest

from agents.steps import run_step
from tests.support.jobs import for_worker

COMPARED = ("median_ms", "h2d_ms", "d2h_ms", "memory_mb")


def timed(job):
    outcome = run_step("time", job, sys.executable, 60)
    assert (outcome.error, outcome.case_errors) == (None, {}), outcome.log
    return outcome, [int(batch) for batch in re.findall(r"bound \S+ as \[(\d+)", outcome.log)]


@pytest.mark.parametrize(("version", "compiled"), [("8.6.0", []), ("11.0.0-rtx", [1, 2, 3])])
def test_shapes_are_compiled_before_the_timing_and_checked_after(faked, convnet, version, compiled):
    job = for_worker(convnet, faked(version), batch_sizes=[1, 2, 3])
    engine = run_step("build", job, sys.executable, 60).facts["engine"]
    job = replace(job, engine=engine, checking=True)
    (ours, order), (plain, plain_order) = timed(job), timed(replace(job, overlapped=False))
    assert (order, plain_order) == ([*compiled, 1, 2, 3, 1, 2], [1, 2, 3])
    assert ours.checks == plain.checks
    assert len(ours.checks) == 3
    for case, expected in plain.passes.items():
        found = [ours.passes[case][key] for key in COMPARED]
        assert found == pytest.approx([expected[key] for key in COMPARED])


def test_a_pass_takes_the_samples_that_it_owes(faked, convnet):
    job = for_worker(convnet, faked(), batch_sizes=1)
    engine = run_step("build", job, sys.executable, 60).facts["engine"]
    outcome, _ = timed(replace(job, engine=engine, tail_samples={job.cases[0].id: 150}))
    assert [len(report["samples_ms"]) for report in outcome.passes.values()] == [150]
