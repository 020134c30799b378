import itertools

import numpy as np
import pytest

from agents.worker.contract import Budget
from agents.worker.timing.loop import Lane, time_lanes
from agents.worker.timing.stopping import sample


def sampled(latency_ms, **budget):
    """Run the stopping rule on a clock that only inferences advance. Returns their numbers."""
    clock = [0]

    def inferences():
        for number in itertools.count():
            clock[0] += latency_ms
            yield number

    return sample(inferences(), Budget(**budget), lambda: clock[0] / 1000)


def test_the_stopping_rule():
    assert sampled(125, warmup_s=0.25, seconds=1) == list(range(2, 10))
    assert sampled(4000, warmup_s=0.25, seconds=1) == [1, 2, 3, 4, 5]
    assert len(sampled(1, warmup_s=0, seconds=60, max_iterations=50)) == 50


class Gpu:
    """A stream on which a plain launch takes 3 ms, and a replay 1 ms."""

    no_graph_reason = None

    def __init__(self, replay_writes):
        self.now, self.output, self.replay_writes = 0, 0.0, replay_writes

    def enqueue(self):
        self.now, self.output = self.now + 3, 7.0

    def capture(self, enqueue):
        def replay():
            self.now += 1
            self.output = 7.0 if self.replay_writes else self.output

        return replay

    def outputs(self):
        return {"y": np.array([self.output])}

    def clear_outputs(self):
        self.output = 0.0

    def new_event(self):
        return []

    def record(self, event):
        event[:] = [self.now]

    def elapsed_ms(self, start, end):
        return end[0] - start[0]


@pytest.mark.parametrize(("replay_writes", "ms"), [(True, 1), (False, 3)])
def test_a_graph_is_timed_only_if_it_does_the_work(replay_writes, ms):
    gpu = Gpu(replay_writes)
    budget = Budget(0, 0, min_iterations=100)
    [timed] = time_lanes([Lane(gpu, gpu, budget)], budget)
    assert (timed["cuda_graph"], timed["samples_ms"]) == (replay_writes, [ms] * 100)
    assert ("no_graph_reason" in timed) != replay_writes
