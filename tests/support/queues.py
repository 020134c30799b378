"""Servers that share no code with `procure`'s simulation, to hold it against."""

import heapq
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from results.procure.load import Demand
from results.procure.server import Speed, Steps
from tests.support.servers import MadeUpDevice


def served(share, batch, batch_ms, sources=None, lanes=1, copies=0):
    """Return a load that is `share` of the server's throughput, and the server's speed.

    Smaller batches are powers of two, and half of a full batch's compute is fixed. A full batch's
    copy in takes `copies` times as long as its compute, and its copy out a quarter of that.
    """

    def speed(size):
        compute, copy_in = batch_ms * (1 + size / batch) / 2, copies * batch_ms * size / batch
        steps = Steps(copy_in, compute, copy_in / 4, compute / lanes)
        return Speed(size, steps.rate(size, lanes), sum(steps[:3]), (), lanes, steps)

    *smaller, full = (speed(2**n) for n in range(batch.bit_length()))
    return Demand("m", share * full.rate, sources), replace(full, smaller=tuple(smaller))


def pipeline(share, crops, batch, sources=None, spread=False, copies=0):
    """Return a detector and a classifier, whose busiest device has that share of its time taken."""
    detector, classifier = (served(1, *own, copies=copies)[1] for own in ((1, 10), (batch, 4)))
    needs = (1 / detector.rate, crops / classifier.rate)
    frames = share / (max(needs) if spread else sum(needs))
    return (
        (Demand("detector", frames, sources, None, 1e3), detector),
        (
            Demand("classifier", frames * crops, sources, None, 1e3),
            replace(classifier, device="dla0" if spread else ""),
        ),
    )


def workers_p99(demand, speed, samples=40_000):
    """Run the worker's server on a made-up clock. Steady sources get many passes and phases."""
    random, seen = np.random.default_rng(7), []
    length = 20 * (demand.sources + speed.batch) if demand.sources else samples
    times = {size.batch: tuple(size.steps[:3]) for size in speed.sizes}
    for _ in range(samples // length):
        device, seconds = (
            MadeUpDevice(times, max(2, speed.lanes), speed.lanes),
            length / demand.rate,
        )
        arrivals = np.sort(_arrivals(demand, 1000 * seconds, random), axis=None) / 1000
        seen += device.serve(arrivals, seconds).latencies_ms.tolist()
    return float(np.percentile(seen, 99))


def event_p99s(work, samples=40_000):
    """Return each model's p99 under random arrivals, on one device."""
    random, events = np.random.default_rng(7), _Events(work)
    span_ms = 1000 * samples / sum(demand.rate for demand, _ in work)
    seen = [[] for _ in work]
    for model, (demand, _) in enumerate(work):
        for moment in _arrivals(demand, span_ms, random).ravel().tolist():

            def note(model=model, moment=moment):
                seen[model].append(events.now - moment)

            events.at(moment, events.submit, model, [note])
    events.run()
    return [float(np.percentile(ms, 99)) for ms in seen]


def event_frame_p99(work, frames=20_000):
    """Return a pipeline's p99. Steady sources get many passes, each with other phases."""
    random, first, seen = np.random.default_rng(7), work[0][0], []
    length = 24 * first.sources if first.sources else frames
    for _ in range(frames // length):
        events, span_ms = _Events(work), 1000 * length / first.rate

        def advance(arrived, number, stage, events=events, span_ms=span_ms):
            if stage == len(work):
                return seen.extend([events.now - arrived] * (arrived > span_ms / 10))
            ratio = work[stage][0].rate / first.rate
            count = round(ratio) if ratio >= 1 else int(number % round(1 / ratio) == 0)
            if not count:
                return advance(arrived, number, stage + 1)
            answers = itertools.count(1)

            def answer():
                if next(answers) == count:
                    advance(arrived, number, stage + 1)

            return events.submit(stage, [answer] * count)

        for source in _arrivals(first, span_ms, random).tolist():
            for number, moment in enumerate(source, random.integers(1000)):
                events.at(moment, advance, moment, number, 0)
        events.run()
    return float(np.percentile(seen, 99))


@dataclass
class _Device:
    waiting: list = field(default_factory=list)
    under_way: int = 0
    busy_until: list = field(default_factory=lambda: [0.0] * 3)  # Copy in, compute and copy out.


class _Events:
    """Devices of one stream, which look at their queues again after every event."""

    def __init__(self, work):
        self.speeds, self.devices = [speed for _, speed in work], defaultdict(_Device)
        self.now, self._heap, self._order = 0.0, [], itertools.count()

    def at(self, moment, action, *arguments):
        heapq.heappush(self._heap, (moment, next(self._order), action, arguments))

    def submit(self, model, callbacks):
        self.devices[self.speeds[model].device].waiting += [(model, done) for done in callbacks]

    def run(self):
        while self._heap:
            self.now, _, action, arguments = heapq.heappop(self._heap)
            action(*arguments)
            for device in self.devices.values():
                while device.waiting and device.under_way < 2 and self._send(device):
                    pass

    def _send(self, device):
        model = device.waiting[0][0]
        speed = self.speeds[model]
        batch = [request for request in device.waiting if request[0] == model][: speed.batch]
        steps = next(size.steps for size in speed.sizes if size.batch >= len(batch))
        if len(batch) < speed.batch and self.now < (due := device.busy_until[1] - steps.copy_in_ms):
            self.at(due, lambda: None)
            return False
        for request in batch:
            device.waiting.remove(request)
        device.under_way, end = device.under_way + 1, self.now
        for step, ms in enumerate(steps[:3]):
            device.busy_until[step] = end = max(end, device.busy_until[step]) + ms
        self.at(end, self._finish, device, batch)
        return True

    def _finish(self, device, batch):
        device.under_way -= 1
        for _, done in batch:
            done()


def _arrivals(demand, span_ms, random):
    """Return a row of times for each source."""
    if demand.sources is None:
        return np.sort(random.uniform(0, span_ms, (1, int(demand.rate * span_ms / 1000))))
    period = 1000 * demand.sources / demand.rate
    phases = random.uniform(0, period, (demand.sources, 1))
    return phases + period * np.arange(math.floor(span_ms / period))
