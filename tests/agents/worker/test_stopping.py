"""The stopping rules, on a clock that only inferences advance."""

import math
import random
import statistics

import pytest
from scipy import stats

from agents.worker.settings import Budget
from agents.worker.timing.stopping import (
    NO_SAMPLES,
    pass_median,
    sample,
    student_t,
    tail_samples,
    warm_up,
    why_enough,
)
from harness.campaign.timing import Timing


class Device:
    def __init__(self, latency_ms, noise=0.0):
        self.seconds, self.latency_ms, self.noise = 0.0, latency_ms, noise
        self.random = random.Random(0)

    def __next__(self):
        ms = self.latency_ms(self.seconds) if callable(self.latency_ms) else self.latency_ms
        ms *= math.exp(self.random.gauss(0, self.noise))
        self.seconds += ms / 1000
        return ms

    def run(self, budget=None, rested_s=0, least=0, keeps_level=False, **settings):
        budget = budget or Budget(**settings)
        level = warm_up(self, budget, lambda: self.seconds, rested_s)
        self.settled, self.warmup_s = level is not None, self.seconds
        head = level if keeps_level else NO_SAMPLES
        return sample(self, budget, lambda: self.seconds, head, least)


def test_fixed_times_and_bounds():
    device = Device(125)
    assert (device.run(warmup_s=0.25, seconds=1).drawn, device.warmup_s) == (8, 0.25)
    assert Device(4000).run(warmup_s=0.25, seconds=1).drawn == 5
    assert Device(1).run(warmup_s=0, seconds=60, max_iterations=50).drawn == 50


def test_a_steady_device_is_done_in_a_fifth_of_a_second():
    device = Device(0.7, noise=0.002)
    assert device.run().drawn >= 100
    assert device.settled
    assert device.seconds < 0.2


@pytest.mark.parametrize(("excess", "time_constant_s"), [(1, 0.02), (0.3, 0.1), (0.05, 0.1)])
def test_warm_up_outlasts_a_ramp(excess, time_constant_s):
    device = Device(lambda at: 1 + excess * math.exp(-at / time_constant_s), noise=0.002)
    assert statistics.median(device.run().samples_ms) == pytest.approx(1, abs=0.005)


def test_a_warm_up_counts_as_sampling_only_if_it_was_level_from_the_start():
    steady = Device(0.7, noise=0.002)
    sampled = steady.run(keeps_level=True)
    assert (sampled.seconds, steady.seconds) == pytest.approx((0.1, 0.13), abs=0.002)
    assert sum(sampled.samples_ms) == pytest.approx(1000 * sampled.seconds)
    late = Device(lambda at: 1.02 if at < 0.03 else 1)
    sampled = late.run(keeps_level=True)
    assert set(sampled.samples_ms) == {1}
    assert late.seconds == pytest.approx(late.warmup_s + sampled.seconds)


@pytest.mark.parametrize(("ms", "drawn", "tail_s"), [(2, 100, 0), (190, 100, 18.05), (210, 5, 0)])
def test_a_p99_gets_its_samples_if_they_fit_in_a_minute(ms, drawn, tail_s):
    sampled = Device(ms).run(least=100)
    assert (len(sampled.samples_ms), sampled.tail_s) == (drawn, pytest.approx(tail_s))


def test_a_stall_does_not_cost_the_p99_and_a_slowdown_does_not_cost_an_hour():
    assert Device(lambda at: 3000 if at == 0 else 100).run(warmup_s=0, least=100).drawn == 100
    slowing = Device(lambda at: 100 if at < 2 else 5000).run(warmup_s=0, least=100)
    assert slowing.tail_s == pytest.approx(40, abs=5)


def test_the_passes_that_are_certain_share_the_samples_of_a_p99():
    def owed(done=0, graph=True, builds=1, on_cpu=False, **settings):
        passes = [{"cuda_graph": graph}] * done
        return tail_samples(passes, Timing(**settings).budget(), builds, on_cpu)

    assert [owed(done) for done in range(4)] == [100, 100, 100, 0]
    assert owed(on_cpu=True) == owed(4, graph=False) == owed(preset="thorough") == 60
    assert (owed(passes=2), owed(builds=4), owed(streams=2)) == (150, 25, 50)
    assert owed(preset="quick") == owed(seconds=1) == owed(max_iterations=50) == 0


def test_the_flat_steps_of_a_rested_gpu_are_not_taken_for_its_level():
    def h100(at):
        return 1.033 if at < 0.18 else 1.008 if at < 0.28 else 1

    assert Device(h100).run().samples_ms[0] == 1.033
    assert set(Device(h100).run(rested_s=math.inf).samples_ms) == {1}


@pytest.mark.parametrize("rested_s", [0.01, 0.025, 0.05, 0.2])
def test_no_sample_is_kept_from_a_step_as_long_as_the_rest(rested_s):
    device = Device(lambda at: 1.033 if at < rested_s else 1)
    assert set(device.run(rested_s=rested_s, keeps_level=True).samples_ms) == {1}


@pytest.mark.parametrize(
    ("rested_s", "settings", "warmup_s"),
    [(0.02, {}, 0.09), (0.1, {}, 0.16), (5, {}, 0.34), (5, {"warmup_s": 0.1}, 0.1)],
)
def test_the_lead_in_follows_the_rest_unless_warm_up_is_fixed(rested_s, settings, warmup_s):
    device = Device(0.5)
    device.run(rested_s=rested_s, **settings)
    assert device.warmup_s == pytest.approx(warmup_s, abs=0.003)


def test_a_trend_that_never_ends_is_reported():
    device = Device(lambda at: 1 + at / 5)
    assert device.run().seconds == pytest.approx(0.5, abs=0.002)
    assert (device.settled, device.warmup_s) == (False, pytest.approx(1, abs=0.002))


def test_noise_is_no_trend_but_takes_more_samples():
    device = Device(1, noise=0.1)
    assert device.run().seconds == pytest.approx(0.5, abs=0.002)
    assert device.settled
    assert device.warmup_s < 0.3


def test_a_slow_model_is_warmed_up_once():
    device = Device(4000)
    assert (device.run().drawn, device.warmup_s, device.settled) == (5, 4, True)


def test_a_sustained_pass_is_thinned_evenly_and_tells_its_drift():
    sampled = Device(lambda at: 1 if at < 60 else 1.1).run(Timing(preset="sustained").budget())
    assert (sampled.drawn, len(sampled.samples_ms)) == pytest.approx((114_545, 57_273), rel=1e-3)
    assert sampled.samples_ms.count(1) / len(sampled.samples_ms) == pytest.approx(0.523, abs=1e-3)
    assert sampled.drift_pct == pytest.approx(10)
    assert Device(lambda at: 1 + at).run().drift_pct is None


def passes(*medians, graph=True, spent_s=1):
    return [{"median_ms": ms, "cuda_graph": graph, "spent_s": spent_s} for ms in medians]


@pytest.mark.parametrize(
    ("done", "settings", "why"),
    [
        (passes(1, 1), {}, None),
        (passes(1, 1.002, 0.998), {}, "interval"),  # 4.303 * 0.2% / sqrt(3) is 0.497%.
        (passes(1, 1.004, 0.996), {}, None),
        (passes(1, 1.004, 0.996, spent_s=4), {}, "interval"),
        (passes(1, 1.008, 0.992, 1.008, 0.992), {}, "interval"),  # 2.776 * 0.8% / sqrt(5)
        (passes(1, 1.0081, 0.9919, 1.0081, 0.9919), {}, None),
        (passes(1, 1, 1, 1, graph=False), {}, None),
        (passes(1, 1, 1, 1, 1, graph=False), {}, "interval"),
        (passes(1, 1.1, 0.9, spent_s=4), {}, "time limit"),
        (passes(1, 1.1, spent_s=60), {}, None),
        (passes(1, 1.1, 0.9), {"limit_s": 0}, "passes"),
        (passes(1, 1.1), {"passes": 2}, "passes"),
        (passes(1, 1, 1), {"passes": 4}, None),
    ],
)
def test_when_a_measurement_has_its_passes(done, settings, why):
    assert why_enough(done, Budget(**settings)) == why


def test_every_build_gets_its_passes():
    assert [why_enough(passes(*[1] * n), Budget(), 2) for n in (5, 6)] == [None, "passes"]


def test_the_quantiles_are_scipys():
    freedoms = [*range(1, 40), 999]
    assert list(map(student_t, freedoms)) == pytest.approx(stats.t.ppf(0.975, freedoms), rel=2e-4)


@pytest.mark.parametrize("true_us", [20.0, 20.3, 50.7])
def test_a_median_lies_between_the_ticks_of_a_coarse_clock(true_us):
    tick, phases = 1.024, [n / 1000 for n in range(1000)]
    samples = [int(phase + true_us / tick) * tick / 1000 for phase in phases]
    assert pass_median(samples) * 1000 == pytest.approx(true_us, abs=0.1)
    assert abs(statistics.median(samples) * 1000 - true_us) > 0.15


def test_an_outlier_is_no_tick():
    assert pass_median([1.0] * 99 + [30.0]) == pass_median([1.0]) == 1


def test_a_most_below_the_usual_least_holds():
    assert Device(1).run(Timing(max_iterations=2).budget()).drawn == 2
