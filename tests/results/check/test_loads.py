"""A series goes on when its paced load or its timing's load changes, and its work does not."""

import pytest

from results.check.runs import accept_run
from tests.support.nights import NEW, OLD, SIDES, judged, measured, nights, write
from tests.support.purchases import paced

pytestmark = pytest.mark.usefixtures("cli")
STREAMS = {"timing": '{"streams": 4}', "memory_mb": 900.0}


def served(sources, p99=3.0, **columns):
    return paced(sources, p99, paced_samples_per_s=30.0 * sources) | columns


@pytest.mark.parametrize(
    ("load", "status"),
    [
        (served(4), 0),
        (served(80, 30.0), 0),
        (served(80, paced_kept_up=False), 0),
        (served(8, 30.0, paced_arrivals="poisson"), 0),
        (served(8, paced_samples_per_s=120.0), 3),
        (served(4, 30.0), 3),
        (served(4, paced_kept_up=False), 3),
    ],
)
def test_a_paced_load_is_held_only_to_one_that_was_no_lighter(load, status):
    write(*nights([1] * 8, **served(8)), measured(1, 9, **load))
    assert judged()[0] == status
    write(measured(1, 10, campaign="d", **OLD, **served(8)))
    write(measured(1, 10, campaign="d", **NEW, **load))
    assert judged(**SIDES)[0] == status


@pytest.mark.parametrize("ms", [1.1, 2])
def test_more_streams_are_no_regression_and_no_pass_until_accepted(ms):
    store = write(*nights([1] * 8, memory_mb=300.0), *nights([ms] * 3, 9, **STREAMS))
    for options in ({"run": "run9"}, {}, {"baseline": "run8"}):
        status, records = judged(**options)
        assert (status, {record["verdict"] for record in records}) == (1, {"unclear"})
    accept_run(store.path, "run9")
    assert judged()[0] == 0


@pytest.mark.parametrize(("ms", "memory", "check"), [(1.5, 300.0, "latency"), (1, 800.0, "memory")])
def test_nights_with_more_streams_hide_no_rise_with_one(ms, memory, check):
    write(*nights([2] * 8, **STREAMS), *nights([1] * 4, 9, memory_mb=300.0))
    write(measured(ms, 13, memory_mb=memory))
    status, [record, *_] = judged()
    assert (status, record["check"], record["nights"]) == (3, check, 4)
