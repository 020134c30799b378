"""How `procure`'s simulated p99 compares with that of servers that share no code with it.

One model is served by the worker's own server, on a made-up clock. Several models and pipelines
are served by a plain event simulation. Both have seeds of their own.

From the repository's root: python -m benchmarks.queueing
"""

import itertools
import time
from functools import partial

import numpy as np

from results.procure.simulation import frame_p99_ms, is_pipeline, latencies
from tests.support.queues import event_frame_p99, event_p99s, pipeline, served, workers_p99

SHARES, BATCHES, COPIES, SAMPLES = (0.1, 0.5, 0.8), (1, 8, 32), (0, 0.6), 40_000


def cases():
    for share, batch, copies in itertools.product(SHARES, BATCHES, COPIES):
        load = partial(served, batch_ms=10, copies=copies)
        for name, one in (
            ("random arrivals", load(share, batch)),
            ("steady sources", load(share, batch, sources=4)),
            ("steady sources", load(share, batch, sources=40)),
            ("three streams", load(share, batch, lanes=3)),
        ):
            yield name, (one,), [workers_p99(*one, SAMPLES)]
        work = (load(share / 2, batch), load(share / 2, 4, batch_ms=30))
        yield "two models", work, event_p99s(work, SAMPLES)
    for share, crops, sources, spread in itertools.product(
        SHARES, (3, 1 / 5), (None, 5), (False, True)
    ):
        work = pipeline(share, crops, 4, sources, spread, copies=0.3)
        name = f"pipeline on {'two devices' if spread else 'one device'}"
        yield name, work, [event_frame_p99(work, SAMPLES // 2)]


def estimates(work):
    if is_pipeline(work):
        return [frame_p99_ms(work)]
    return [latency.total_ms for latency in latencies(work)]


def main():
    ratios, seconds = {}, []
    for name, work, references in cases():
        start = time.process_time()
        pairs = zip(estimates(work), references, strict=True)
        seconds.append(time.process_time() - start)
        ratios.setdefault(name, []).extend(estimate / p99 for estimate, p99 in pairs)
    print("estimate / reference     cases  lowest  median  highest")
    for name, found in ratios.items():
        low, middle, high = np.percentile(found, [0, 50, 100])
        print(f"{name:24} {len(found):5} {low:7.2f} {middle:7.2f} {high:8.2f}")
    print(f"One simulation takes {1000 * np.median(seconds):.0f} ms at the median.")


if __name__ == "__main__":
    main()
