"""The search for the highest rate, on made-up devices."""

import itertools
import math

import numpy as np
import pytest

from agents.worker.bench import window_size
from agents.worker.contract import Capacity, Target
from agents.worker.settings import Budget
from agents.worker.timing import server
from agents.worker.timing.highest_rate import highest_rate, p99_ms
from agents.worker.timing.paced import poisson_arrivals
from tests.support.servers import MadeUpBench, MadeUpDevice

BATCHING = {size: (0.01 * size, 0.2 + 0.01 * size, 0.01) for size in (1, 4, 8, 12, 16, 20)}


@pytest.fixture
def many_requests(monkeypatch):
    """The windows stand for a fast device's, which would take long to make up."""
    monkeypatch.setattr("agents.worker.timing.highest_rate._FEW_REQUESTS", 0)


def long_run_p99(times_ms, rate):
    served = MadeUpDevice(times_ms).serve(poisson_arrivals(40_000, rate, 999), 40_000 / rate)
    return np.percentile(served.latencies_ms, 99) if served.kept_up else math.inf


@pytest.mark.usefixtures("many_requests")
def test_a_long_run_is_within_the_limit_just_below_the_capacity_and_not_above_it():
    found = highest_rate(MadeUpBench(BATCHING, requests=1500), 1)
    assert found.low < found.rate < found.high < 1.25 * found.low
    assert p99_ms(found.held) <= 1
    assert long_run_p99(BATCHING, 0.95 * found.rate) < 1 < long_run_p99(BATCHING, 1.1 * found.rate)
    assert (found.streams, found.settled) == (1, None)


@pytest.mark.parametrize(
    ("times_ms", "limit_ms", "requests", "held"),
    # The rates are M/D/1's, at which 1% of the requests wait for the rest of the limit.
    [({1: 400}, 1000, 15, 0.53), ({1: 1, 32: 1}, 1.5, 200, 20)],
)
def test_few_requests_in_a_window_do_not_move_the_capacity(times_ms, limit_ms, requests, held):
    found = highest_rate(MadeUpBench(times_ms, requests=requests), limit_ms)
    assert found.low < held < found.high < 1.5 * held
    assert 0.85 * held < found.rate < 1.06 * held


@pytest.mark.parametrize(
    ("rate", "size"), [(5000, (5000, 1)), (500, (1000, 2)), (3, (30, 10)), (0.001, (1, 10))]
)
def test_a_window_grows_for_a_low_rate_but_not_without_end(rate, size):
    assert window_size(rate, 1, 10, share=1) == size


def test_a_device_that_misses_the_limit_at_any_load_has_no_capacity():
    bench = MadeUpBench({1: 3}, requests=100)
    found = highest_rate(bench, 2)
    assert (found.rate, found.high, found.held) == (0, 0, ())
    assert len(bench.offered) <= 16


@pytest.mark.usefixtures("many_requests")
@pytest.mark.parametrize(
    ("cold_c", "time_constant_s", "jetson"), [(40, 60, False), (70, 120, False), (76, 300, True)]
)
def test_the_rate_is_that_of_the_hot_device_however_slowly_it_warms(
    cold_c, time_constant_s, jetson
):
    rise_s = Capacity(10, 8, {}).rise_s(Budget(), Target("gpu", "", shares_module=jetson))

    def heat(seconds):
        celsius = 85 - (85 - cold_c) * math.exp(-seconds / time_constant_s)
        return round(celsius), 1.5 if celsius > 80 else 1

    cold = highest_rate(MadeUpBench({8: 1}, requests=250), 10)
    hot = highest_rate(MadeUpBench({8: 1}, heat=heat, requests=250), 10, rise_s=rise_s)
    assert hot.settled
    assert hot.rate == pytest.approx(cold.rate / 1.5, rel=0.06)


@pytest.mark.usefixtures("many_requests")
def test_the_interval_spans_a_spell_in_which_the_host_was_slower():
    bench = MadeUpBench({8: 1}, heat=lambda s: (60, 1.15 if 10 <= s < 16 else 1), requests=500)
    found, quiet = highest_rate(bench, 10), highest_rate(MadeUpBench({8: 1}, requests=500), 10)
    assert found.low < 0.95 * quiet.low < quiet.rate < found.high


@pytest.mark.usefixtures("many_requests")
def test_stalls_while_a_rate_is_held_lower_it_by_small_steps():
    bench = MadeUpBench({8: 1}, heat=lambda s: (60, 50 if 30 <= s < 38 else 1), requests=200)
    highest_rate(bench, 10)
    rates = [rate for _, rate in bench.offered[31:]]
    assert 1.1 < max(before / after for before, after in itertools.pairwise(rates)) < 1.14


@pytest.mark.parametrize(("s_a_degree", "rise_s"), [(5, 24), (15, 24), (80, 120)])
def test_a_device_that_never_stops_warming_is_not_called_settled(s_a_degree, rise_s):
    bench = MadeUpBench({8: 1}, heat=lambda seconds: (seconds // s_a_degree, 1), requests=10)
    assert highest_rate(bench, 10, rise_s=rise_s).settled is False


@pytest.mark.usefixtures("many_requests")
def test_a_device_without_sensors_is_warmed_for_as_long_as_asked():
    bench = MadeUpBench({1: 1}, heat=lambda seconds: (None, 2 if seconds > 90 else 1), requests=50)
    assert 400 < highest_rate(bench, 100, warming_s=120).rate < 500


@pytest.mark.usefixtures("many_requests")
def test_streams_are_added_while_they_gain_and_skipped_once_they_cannot():
    bench = MadeUpBench({4: 1}, most_streams=4, requests=500)
    alone = bench.throughput
    bench.throughput = lambda streams: alone(streams) if streams <= 2 else 0.9 * alone(2)
    found = highest_rate(bench, 10)
    assert (found.streams, found.rate) == (2, pytest.approx(8000, rel=0.08))
    assert {streams for streams, _ in bench.offered} == {1, 2}


def test_the_servers_work_does_not_grow_with_the_requests_in_a_batch():
    polls = []

    class Counted(MadeUpDevice):
        def pause(self, until, busy):
            polls.append(until)
            super().pause(self.clock + 1e-4, busy)

    served = Counted({1000: 1}).serve(poisson_arrivals(90_000, 900_000, 0), 0.1)
    assert served.kept_up
    assert len(polls) < 2000


def test_a_server_gives_up_on_a_queue_that_has_outgrown_its_patience():
    device = MadeUpDevice({1: 1})
    assert not device.serve(poisson_arrivals(100_000, 10_000, 0), 10, patience_s=0.05).kept_up
    assert device.clock < 0.1


def test_a_nap_never_sleeps_past_the_end_of_a_batch_for_long(monkeypatch):
    slept = []
    monkeypatch.setattr(server.time, "sleep", slept.append)
    server.nap(math.inf, True)
    server.spin(math.inf, True)
    assert slept == [0.0001]
