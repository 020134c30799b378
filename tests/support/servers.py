"""A made-up device on a made-up clock, under the worker's real server."""

import math

from agents.worker.timing.highest_rate import Window
from agents.worker.timing.paced import poisson_arrivals, serve_paced, thinned
from agents.worker.timing.server import BatchTimes, Server, serve


class MadeUpDevice:
    """`times_ms` has each batch size's compute, or its copy in, compute and copy out.

    Copies in run one after another, and so do copies out. Streams do not slow each other.
    """

    def __init__(self, times_ms, slots=2, streams=1):
        stages = {n: ms if isinstance(ms, tuple) else (0, ms, 0) for n, ms in times_ms.items()}
        self.times = {n: BatchTimes(*(ms / 1000 for ms in own)) for n, own in stages.items()}
        self.slots, self.streams = [_Slot(self) for _ in range(slots)], streams
        self.clock = self.copied_in = self.copied_out = 0.0
        self.slowed = 1

    def now(self):
        return self.clock

    def pause(self, until, busy):
        ends = (slot.done for slot in self.slots if slot.done > self.clock)
        self.clock = min([until, *ends])
        assert self.clock < math.inf, "the server waits for nothing"

    def server(self):
        return Server(self.slots, self.times, self.streams)

    def serve(self, arrivals, span_s, patience_s=math.inf):
        return serve(self.server(), arrivals, span_s, patience_s, self.now, self.pause)

    def paced(self, pace):
        return serve_paced(self.server(), pace, self.now, self.pause)


class _Slot:
    def __init__(self, device):
        self.device, self.computed, self.done = device, 0.0, 0.0

    def send(self, size, after):
        device, times = self.device, self.device.times[size]
        device.copied_in = max(device.copied_in, device.clock) + times.copy_in
        self.computed = max(device.copied_in, after.computed if after else 0)
        self.computed += times.compute * device.slowed
        self.done = self.computed + times.copy_out
        if after:
            self.done = device.copied_out = max(self.done, device.copied_out + times.copy_out)

    def is_done(self):
        return self.done <= self.device.clock


class MadeUpBench:
    """`heat` gives the temperature and the slowdown after so many seconds."""

    def __init__(self, times_ms, most_streams=1, heat=lambda seconds: (None, 1), requests=2000):
        self.times_ms, self.most_streams, self.heat = times_ms, most_streams, heat
        self.requests, self.seconds, self.offered = requests, 0, []
        self.times = MadeUpDevice(times_ms).times

    def throughput(self, streams):
        if streams > self.most_streams:
            return None
        size, times = max(self.times.items())
        return streams * size / max(times)

    def window(self, streams, rate, brief):
        device = MadeUpDevice(self.times_ms, max(2, streams), streams)
        self.seconds += 1
        self.offered.append((streams, rate))
        celsius, device.slowed = self.heat(self.seconds)
        arrivals = poisson_arrivals(self.requests, rate, self.seconds)
        served = device.serve(arrivals, self.requests / rate)
        latencies = thinned(served.latencies_ms)
        readings = {"temperature_c": celsius}
        return Window(rate, 1, latencies, served.mean_batch, readings, self.seconds, self.requests)
