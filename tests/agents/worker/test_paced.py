"""Paced serving on a fake clock, against the queueing arithmetic."""

import numpy as np
import pytest

from agents.worker.settings import Pace
from tests.support.servers import MadeUpDevice


@pytest.fixture(params=[1, 2], ids=["a CPU", "a GPU"])
def served(request):
    def serve(service_ms, *load, **more):
        return MadeUpDevice(service_ms, slots=request.param).paced(Pace(*load, **more))

    return serve


def test_staggered_requests_never_wait_below_capacity(served):
    found = served({1: 0.8}, 40, 30)
    assert found["samples_ms"] == pytest.approx([0.8] * 5400)
    assert (found["kept_up"], found["samples_per_s"], found["mean_batch"]) == (True, 1200, 1)


def test_synchronised_requests_queue_behind_each_other(served):
    found = served({1: 2}, 10, 30, "synchronised")
    assert found["samples_ms"] == pytest.approx(np.repeat(range(2, 22, 2), 135))


def test_a_partial_batch_is_padded_to_the_next_size(served):
    found = served({1: 1, 4: 2, 8: 3}, 11, 30, "synchronised")
    assert found["samples_ms"] == pytest.approx(np.repeat([3, 5], [8 * 135, 3 * 135]))
    assert found["mean_batch"] == 5.5


@pytest.mark.parametrize("load", [0.3, 0.6])
def test_poisson_arrivals_wait_as_in_an_md1_queue(served, load):
    found = served({1: 1}, 10, 100 * load, "poisson", seconds=50)
    assert np.mean(found["samples_ms"]) == pytest.approx(1 + load / 2 / (1 - load), rel=0.02)


@pytest.mark.parametrize("arrivals", ["staggered", "synchronised", "poisson"])
@pytest.mark.parametrize("overload", [1.001, 1.5, 1000])
def test_a_device_that_falls_behind_has_a_rate_and_no_latency(served, arrivals, overload):
    found = served({8: 80 * overload}, 10, 10, arrivals)
    assert (found["kept_up"], "samples_ms" in found) == (False, False)
    assert found["samples_per_s"] <= 100 / overload


def test_batching_keeps_up_where_single_requests_do_not(served):
    assert not served({1: 2}, 40, 30)["kept_up"]
    assert served({1: 2, 8: 4}, 40, 30)["kept_up"]


def test_copies_overlap_the_compute_of_the_batch_before():
    stages, pace = {1: (0.8, 1, 0.1)}, Pace(30, 30)
    assert not MadeUpDevice(stages, slots=1).paced(pace)["kept_up"]
    assert MadeUpDevice(stages).paced(pace)["samples_ms"] == pytest.approx([1.9] * 4050)


def test_a_batch_is_formed_as_late_as_its_copy_allows():
    # The first computes from 1 to 11 ms, so the second is sent at 10, with what has come by then.
    arrivals = np.array([0, 1, 9.9, 10.1]) / 1000
    served = MadeUpDevice({4: (1, 10, 0)}).serve(arrivals, 0.02)
    assert served.latencies_ms == pytest.approx([11, 21 - 1, 21 - 9.9, 31 - 10.1])
