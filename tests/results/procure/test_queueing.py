from pathlib import Path

import numpy as np
import pytest

from harness.buying.request import procure
from results.columns import COLUMNS
from results.procure.assessment import Configuration, speed_of
from results.procure.estimate import estimated_capacity
from results.procure.load import Demand, Terms
from results.procure.server import Speed, serve, utilization
from results.procure.simulation import frame_p99_ms, latencies, meets_limits
from results.procure.sizing import Allocation
from tests.support.purchases import full_simulations as full_simulations
from tests.support.purchases import short_simulations as short_simulations
from tests.support.purchases import stock, timed
from tests.support.queues import event_frame_p99, event_p99s, pipeline, served, workers_p99

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    "one",
    [
        served(0.6, 8, 10, copies=0.6),
        served(0.6, 1, 10, lanes=3, copies=0.2),
        served(0.7, 1, 10, 4),
        served(0.7, 8, 10, 40, copies=0.6),
    ],
)
@pytest.mark.usefixtures("full_simulations")
def test_the_estimate_is_that_of_the_workers_server(one):
    assert latencies((one,))[0].total_ms == pytest.approx(workers_p99(*one, 12_000), rel=0.1)


@pytest.mark.usefixtures("full_simulations")
def test_two_models_are_near_an_event_simulation():
    work = served(0.3, 1, 2, copies=0.5), served(0.3, 8, 30, copies=0.5)
    for estimate, p99 in zip(latencies(work), event_p99s(work, 20_000), strict=True):
        assert 0.9 < estimate.total_ms / p99 < 1.2


@pytest.mark.parametrize("work", [pipeline(0.4, 3, 4), pipeline(0.7, 1 / 5, 4, 5, True, 0.3)])
@pytest.mark.usefixtures("full_simulations")
def test_a_pipeline_is_near_an_event_simulation(work):
    assert frame_p99_ms(work) == pytest.approx(event_frame_p99(work), rel=0.1)


@pytest.mark.usefixtures("full_simulations")
def test_the_estimated_capacity_is_where_the_workers_server_reaches_the_limit():
    _, speed = served(1, 8, 10, copies=0.6)
    rows = [
        dict.fromkeys(COLUMNS) | timed(ms, size.batch, h2d_ms=copy_in, d2h_ms=copy_out)
        for size in speed.sizes
        for copy_in, ms, copy_out, _ in [size.steps]
    ]
    rate = estimated_capacity(rows, 40)
    below, above = (workers_p99(Demand("m", f * rate), speed, 12_000) for f in (0.93, 1.07))
    assert below < 40 < above and estimated_capacity(rows, 6) == 0


@pytest.mark.parametrize(("beside_ms", "rate"), [(None, 1000), (1.25, 1600)])
def test_streams_gain_only_what_a_row_shows(beside_ms, rate):
    rows = [timed(1), *([timed(beside_ms, streams=2)] if beside_ms else [])]
    found = estimated_capacity([dict.fromkeys(COLUMNS) | row for row in rows], 1000, streams=2)
    assert found == pytest.approx(rate, rel=0.02)


@pytest.mark.parametrize(("streams", "each_ms"), [(1, 0.05), (2, 0.065 / 2), (3, 0.065 / 3)])
def test_the_simulation_drains_a_queue_at_the_stated_rate(streams, each_ms):
    row = timed(0.03, streams=streams, h2d_ms=0.01, d2h_ms=0.005)
    speed = speed_of([dict.fromkeys(COLUMNS) | row])
    [(answered_ms, _)] = serve([np.zeros(600)], [speed])
    assert [answered_ms.max() / 600, 1000 / speed.rate] == pytest.approx([each_ms] * 2, rel=0.01)


def test_a_lone_source_never_waits():
    assert latencies((served(0.79, 1, 20, sources=1),))[0].total_ms == pytest.approx(20)


@pytest.mark.usefixtures("full_simulations")
def test_a_rare_model_waits_for_a_common_one():
    common, rare = latencies((served(0.7, 1, 10), served(1e-7, 1, 1)))
    assert rare.wait_ms == pytest.approx(common.wait_ms, rel=0.05)


@pytest.mark.parametrize(("sources", "limit"), [(None, 14), (60, 8), (60, 3)])
def test_the_search_finds_what_counting_up_finds(sources, limit):
    config = Configuration((dict.fromkeys(COLUMNS) | timed(4, 2),), Speed(2, 500, 4))
    allocation = Allocation((Demand("m", 900, sources, limit),), (config,), Terms(), 0.2)

    def enough(units):
        work = allocation.work(units)
        grown = work if sources else ((Demand("m", 900 / units / 0.8, None, limit), config.speed),)
        return limit >= 4 and utilization(work) <= 0.8 and meets_limits(grown)

    assert allocation.units == next(filter(enough, range(1, 61)), None)


@pytest.mark.parametrize(("run", "fewest", "most"), [("5af985", 6, 10), ("8fd838", 3, 4)])
@pytest.mark.usefixtures("full_simulations")
def test_the_h100_rows_need_few_cards(run, fewest, most):
    [offer] = procure(EXAMPLES / "h100-shapes", run=run, rate=20000, p99="2ms")
    assert fewest <= offer["units"] <= most


def test_a_light_load_does_not_wait_for_a_batch_to_fill():
    store = EXAMPLES / "h100-store"
    [offer] = procure(store, model="resnet50", where="batch=8", rate=500, p99="20ms")
    assert offer["units"] == 1 and offer["estimated_p99_ms"] < 2.5


@pytest.mark.parametrize(("engine", "service_ms"), [("same", 1), ("other", 4)])
def test_partial_batches_run_only_on_the_same_engine(cli, engine, service_ms):
    stock(timed(1, engine_hash=engine, profile="one"), timed(4, 16, engine_hash="same"))
    [offer] = procure(Path("trtfleet-store"), sources=1, fps=30)
    assert (offer["batch"], offer["service_ms"]) == (16, service_ms)
